//! One port, as its handshakes see it.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use selvedge_base::settings::{Path, Paths, Settings};
use selvedge_base::system::lock;
use selvedge_wire::{Address, Identity, Incarnation, PortId};

use super::message::{Header, Message, Step};
use super::permits::AllPermits;
use crate::Interface;
use crate::interfaces::{Advert, needs_scope};

pub struct LocalPort {
    pub settings: Settings,
    /// The paths that the settings allow and that this machine has.
    pub paths: Paths,
    pub incarnation: Incarnation,
    pub identity: Identity,
    pub address: Address,
    /// Every IP address at which it may be called, best first. Its address holds only some.
    pub ips: Vec<IpAddr>,
    pub key: Vec<u8>,
    pub admits_anyone: bool,
    /// The flags that each of its messages has.
    pub flags: u8,
    /// Every address of this machine, also those that the settings do not let it use.
    pub interfaces: Vec<Interface>,
    pub(super) permits: Arc<AllPermits>,
    /// The peers with a higher identity that have a link with it, or are about to.
    pub claimed: Mutex<HashSet<Identity>>,
    /// What its worker calls it, once it has one.
    pub id: OnceLock<PortId>,
    pub is_closing: AtomicBool,
    /// Keeps open the listener at which its links are resumed, if it does not listen itself.
    pub(super) _resume_listener: Option<Arc<dyn Send + Sync>>,
}

/// A peer's right to the one link with a port. The link keeps it.
pub struct LinkClaim {
    port: Arc<LocalPort>,
    peer: Identity,
    /// A later claim has a higher one, by which the peer knows a handshake that was overtaken.
    pub(super) serial: u64,
}

/// Whether any of `paths` meets over TCP.
pub fn uses_network(paths: Paths) -> bool {
    paths.iter().any(|path| !matches!(path, Path::Loopback | Path::Shm))
}

impl LocalPort {
    /// A `Commit` or `Welcome` that says who and where we are.
    pub(super) fn introduction(&self, step: Step, data: &[u8]) -> Message {
        let mut header = Header::new(step);
        (header.flags, header.paths) = (self.flags, self.paths.bits());
        (header.identity, header.address) = (self.identity.0, self.address.public().to_bytes());
        header.timeout_s = self.settings.silence_timeout().as_secs().try_into().unwrap_or(u32::MAX);
        let advert = |&ip: &IpAddr| {
            let interface = self.interfaces.iter().find(|it| it.ip == ip);
            interface.map_or(Advert { ip, nic: None, speed: None }, Interface::advert)
        };
        Message { adverts: self.ips.iter().map(advert).collect(), ..Message::new(header, data) }
    }

    /// Claims the one link with a peer, if it is for us to decide. `Err` means that another link has it.
    pub(super) fn claim(self: &Arc<Self>, peer: Identity) -> Result<Option<LinkClaim>, ()> {
        if self.identity > peer {
            return Ok(None);
        }
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let free = lock(&self.claimed).insert(peer);
        free.then(|| Some(LinkClaim { port: self.clone(), peer, serial: SERIAL.fetch_add(1, Relaxed) })).ok_or(())
    }

    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || ip.is_unspecified() || self.interfaces.iter().any(|it| it.ip == ip)
    }

    /// The socket addresses that, dialled from here, would reach a peer that listens on `port` of `theirs`, or
    /// `everywhere`. `seen` is where it called or answered from.
    pub(super) fn aliases(
        &self,
        port: u16,
        theirs: &[IpAddr],
        everywhere: bool,
        seen: Option<SocketAddr>,
    ) -> Vec<SocketAddr> {
        let remote = seen.map(|seen| seen.ip()).filter(|&ip| !self.is_local(ip));
        let mut ips: Vec<IpAddr> = remote.filter(|_| everywhere).into_iter().collect();
        ips.extend(theirs.iter().filter(|&&ip| remote.is_none() || !self.is_local(ip)));
        if everywhere && remote.is_none() {
            ips.extend(self.interfaces.iter().map(|it| it.ip).filter(|&ip| !needs_scope(ip)));
            ips.extend([Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED].map(IpAddr::V4));
            ips.extend([Ipv6Addr::LOCALHOST, Ipv6Addr::UNSPECIFIED].map(IpAddr::V6));
        }
        let mut known = HashSet::new();
        ips.retain(|&ip| port != 0 && known.insert(ip));
        ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect()
    }
}

impl Drop for LinkClaim {
    fn drop(&mut self) {
        lock(&self.port.claimed).remove(&self.peer);
    }
}
