//! How two ports get a link. The same handshake runs on the service thread over a Unix socket or TCP.
//!
//! 1. `Hello`: the dialler says who it is, and whom it wants.
//! 2. `Challenge`: the acceptor says who it is.
//! 3. `Commit`: the dialler proves the secret, and on shm passes the pair's memory and its doorbell.
//! 4. `Welcome`: the acceptor proves the secret, and on shm passes its doorbell.
//!
//! The secret is the acceptor's incarnation, unless the address was plain, followed by the key if one is set.
//! A pair has one link. The side with the lower identity sees to that, so simultaneous calls lose nothing.
//!
//! A link's later rails, and a rail's further sockets, come from the same four steps.
//! Either end may call, and proves a secret from the first handshake.
//!
//! Only the dialler tries again, and only it gives up on a peer. So the acceptor may hang up on a slow caller at any
//! time before its `Welcome`, and the dialler on a slow acceptor before its `Commit`.

mod accept;
mod attempt;
mod binding;
mod call;
mod candidates;
mod dial;
mod directory;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod join;
mod listener;
mod local_port;
mod message;
mod permits;
mod resume;
mod route;
mod search;
mod source;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths};
use selvedge_wire::{Address, PeerInfo};

pub use binding::{Binding, PortOptions};
pub(crate) use call::{Call, Connection};
pub(crate) use dial::{FORGOTTEN, dial};
pub(crate) use join::join;
pub use listener::{ConnectRequest, Listener};
pub(crate) use local_port::{LinkClaim, LocalPort};
pub use message::CONNECT_DATA_MAX;
use message::{Header, Message};
pub(crate) use resume::{Joined, NotJoined, Resumption, Turn};
pub(crate) use route::Route;
pub use source::check_source;

use crate::interfaces::Advert;
use crate::shm::{Doorbell, Memory, ShmRail, Terms};
use crate::{Socket, tcp};

/// A finished handshake.
pub struct Handshake {
    /// What was learnt of the peer.
    pub info: PeerInfo,
    /// What came with the acceptance of a connection.
    pub data: Vec<u8>,
    /// Whether it is a connection, and not the one link between two ports.
    pub connection: bool,
    pub(crate) medium: Medium,
    /// The interfaces of a peer that is reached over a network.
    pub(crate) adverts: Vec<Advert>,
    pub(crate) claim: Option<LinkClaim>,
    /// The serial of the peer's claim on a new link, or zero.
    pub(crate) serial: u64,
    /// A port's link to itself has none.
    pub(crate) turn: Option<Turn>,
}

#[expect(clippy::large_enum_variant, reason = "it lives for a moment")]
pub(crate) enum Medium {
    Loopback,
    Shm(ShmRail),
    /// A TCP socket, and the paths that both sides allow.
    Network(Socket, Paths),
}

/// What goes with a local socket.
struct Shared {
    memory: Memory,
    their_doorbell: Doorbell,
    our_bell: u8,
    dialled: bool,
}

fn open_doorbell(message: &mut Message) -> Result<Doorbell> {
    Doorbell::open(std::mem::take(&mut message.descriptors).first().ok_or(Error::Malformed("no doorbell came"))?)
}

impl Handshake {
    /// Makes the link from the peer's `Commit` or `Welcome`. `ends` are ours and the peer's.
    fn conclude(
        port: &LocalPort,
        socket: Socket,
        theirs: Message,
        shared: Option<Shared>,
        ends: (SocketAddr, SocketAddr),
    ) -> Result<Self> {
        let Message { header, data, adverts, .. } = theirs;
        let addresses: Vec<_> = adverts.iter().map(|advert| advert.ip).collect();
        let address = Address::from_bytes(&header.address)?.public();
        let (seen, everywhere) = (shared.is_none().then_some(ends.1), header.has(Header::EVERYWHERE));
        let aliases = port.aliases(address.port(), &addresses, everywhere, seen);
        let candidates = candidates::learnt(address.port(), &addresses, everywhere, seen);
        let info = PeerInfo { address, aliases, candidates, ends, pid: None, path: Path::Tcp };
        let Some(Shared { memory, their_doorbell, our_bell, dialled }) = shared else {
            tcp::keep_alive(&socket, port.settings.silence_timeout(), Duration::from_secs(header.timeout_s.into()));
            let paths = Paths::from_bits(header.paths & port.paths.bits());
            return Ok(Self { serial: header.rail, adverts, ..Self::new(info, data, Medium::Network(socket, paths)) });
        };
        let pid = socket.local_peer().ok().flatten();
        let direct = port.flags & header.flags & Header::DIRECT != 0;
        let terms = Terms { dialled, their_bell: header.bell % crate::shm::BELLS, our_bell, direct, pid };
        let rail = ShmRail::new(socket, memory, their_doorbell, terms);
        Ok(Self {
            serial: header.rail,
            ..Self::new(PeerInfo { pid, path: Path::Shm, ..info }, data, Medium::Shm(rail))
        })
    }

    pub(crate) fn with_itself(port: &LocalPort) -> Self {
        let (address, end) = (port.address.public(), port.address.socket_addr());
        let everywhere = port.flags & Header::EVERYWHERE != 0;
        let info = PeerInfo {
            address,
            aliases: port.aliases(address.port(), &port.ips, everywhere, None),
            candidates: candidates::learnt(address.port(), &port.ips, everywhere, None),
            ends: (end, end),
            pid: Some(std::process::id()),
            path: Path::Loopback,
        };
        Self::new(info, Vec::new(), Medium::Loopback)
    }

    fn new(info: PeerInfo, data: Vec<u8>, medium: Medium) -> Self {
        Self { info, data, medium, adverts: Vec::new(), claim: None, serial: 0, turn: None, connection: false }
    }
}
