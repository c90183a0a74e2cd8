//! One port, as its handshakes see it.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use selvedge_settings::{Path, Paths, Settings};
use selvedge_system::lock;
use selvedge_wire::{Address, Identity, Incarnation};

use super::greeting::{Greeting, Step};

pub struct Host {
    pub settings: Settings,
    /// The paths that the settings allow and that this machine has.
    pub paths: Paths,
    pub incarnation: Incarnation,
    pub identity: Identity,
    pub address: Address,
    pub key: Vec<u8>,
    pub admits_anyone: bool,
    /// The flags that each of its greetings has.
    pub flags: u8,
    /// Every address of this machine, also those that the settings do not let it use.
    pub local_ips: Vec<IpAddr>,
    /// The peers with a higher identity that have a link with it, or are about to.
    pub seated: Mutex<HashSet<Identity>>,
}

/// A peer's right to the one link with a port. The link keeps it.
pub struct Seat(Arc<Host>, Identity);

/// Whether any of `paths` meets over TCP.
pub fn uses_network(paths: Paths) -> bool {
    paths.iter().any(|path| !matches!(path, Path::Loopback | Path::Shm))
}

impl Host {
    pub(super) fn greeting(&self, step: Step) -> Greeting {
        let mut greeting = Greeting::new(step);
        (greeting.flags, greeting.paths) = (self.flags, self.paths.bits());
        (greeting.identity, greeting.address) = (self.identity.0, self.address.public().to_bytes());
        greeting
    }

    /// Takes the peer's seat if it is for us to decide. `Err` means that another link has it.
    pub(super) fn seat(self: &Arc<Self>, peer: Identity) -> Result<Option<Seat>, ()> {
        if self.identity > peer {
            return Ok(None);
        }
        let free = lock(&self.seated).insert(peer);
        free.then(|| Some(Seat(self.clone(), peer))).ok_or(())
    }

    pub(super) fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || ip.is_unspecified() || self.local_ips.contains(&ip)
    }

    /// The socket addresses that, dialled from here, would reach a peer. `seen` is where it called or answered from.
    pub(super) fn aliases(&self, peer: &Address, everywhere: bool, seen: Option<SocketAddr>) -> Vec<SocketAddr> {
        let remote = seen.map(|seen| seen.ip()).filter(|&ip| !self.is_local(ip));
        let mut ips: Vec<IpAddr> = remote.filter(|_| everywhere).into_iter().collect();
        ips.extend(peer.hosts().filter(|&ip| remote.is_none() || !self.is_local(ip)));
        if everywhere && remote.is_none() {
            ips.extend(&self.local_ips);
            ips.extend([Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED].map(IpAddr::V4));
            ips.extend([Ipv6Addr::LOCALHOST, Ipv6Addr::UNSPECIFIED].map(IpAddr::V6));
        }
        let mut known = HashSet::new();
        ips.retain(|&ip| peer.port() != 0 && known.insert(ip));
        ips.into_iter().map(|ip| SocketAddr::new(ip, peer.port())).collect()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.0.seated).remove(&self.1);
    }
}
