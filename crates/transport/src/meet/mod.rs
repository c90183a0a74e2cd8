//! How two ports meet. The same handshake runs on the service thread over a Unix socket or TCP.
//!
//! 1. `Hello`: the dialler says who it is, and whom it wants.
//! 2. `Challenge`: the acceptor says who it is.
//! 3. `Commit`: the dialler proves the secret, and on shm passes the pair's memory and its doorbell.
//! 4. `Welcome`: the acceptor proves the secret, and on shm passes its doorbell.
//!
//! The secret is the acceptor's incarnation, unless the address was plain, followed by the key if one is set.
//! A pair has one link. The side with the lower identity sees to that, so simultaneous calls lose nothing.

mod answer;
mod binding;
mod dial;
mod greeting;
mod host;
mod listener;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use selvedge_error::{Error, Result};
use selvedge_settings::{Path, Paths};
use selvedge_wire::{Address, PeerInfo};

pub use binding::{Binding, PortOptions};
pub(crate) use dial::{Call, dial};
pub use greeting::CONNECT_DATA_MAX;
use greeting::{Greeting, Message};
pub(crate) use host::{Host, Seat};
pub use listener::{ConnectRequest, Listener};

use crate::Socket;
use crate::link::Link;
use crate::shm::{Doorbell, Memory, ShmLink, Terms};

/// A finished handshake.
pub struct Meeting {
    /// What was learnt of the peer.
    pub info: PeerInfo,
    /// What came with the acceptance of a connection.
    pub data: Vec<u8>,
    /// Whether it is a connection, and not the one link between two ports.
    pub connection: bool,
    pub(crate) medium: Medium,
    pub(crate) seat: Option<Seat>,
}

#[expect(clippy::large_enum_variant, reason = "it lives for a moment")]
pub(crate) enum Medium {
    Ready(Link),
    /// A TCP socket, and the paths that both sides allow.
    Network(Socket, Paths),
}

/// The memory and the bit of our doorbell that go with a local socket.
struct Local {
    memory: Memory,
    bell: u8,
    dialled: bool,
}

impl Meeting {
    /// Makes the link from the peer's `Commit` or `Welcome`. `nominal` stands for the ends of a local socket.
    fn conclude(
        host: &Host,
        socket: Socket,
        theirs: Message,
        local: Option<Local>,
        nominal: (SocketAddr, SocketAddr),
    ) -> Result<Self> {
        let Message { greeting, data, descriptors } = theirs;
        let address = Address::from_bytes(&greeting.address)?.public();
        let Some(Local { memory, bell, dialled }) = local else {
            let ends = socket.ends();
            let aliases = host.aliases(&address, greeting.has(Greeting::EVERYWHERE), Some(ends.1));
            let info = PeerInfo { address, aliases, ends, pid: None, path: Path::Tcp };
            let paths = Paths::from_bits(greeting.paths & host.paths.bits());
            return Ok(Self { info, data, medium: Medium::Network(socket, paths), seat: None, connection: false });
        };
        let doorbell = Doorbell::open(descriptors.first().ok_or(Error::Malformed("no doorbell came"))?)?;
        let both = |flag| host.flags & greeting.flags & flag != 0;
        let pid = socket.local_peer().ok().flatten();
        let (fenced, direct) = (!both(Greeting::BARRIER), both(Greeting::DIRECT));
        let terms =
            Terms { dialled, their_bell: greeting.bell % crate::shm::BELLS, our_bell: bell, fenced, direct, pid };
        let aliases = host.aliases(&address, greeting.has(Greeting::EVERYWHERE), None);
        let info = PeerInfo { address, aliases, ends: nominal, pid, path: Path::Shm };
        let link = Link::Shm(ShmLink::new(socket, memory, doorbell, terms));
        Ok(Self { info, data, medium: Medium::Ready(link), seat: None, connection: false })
    }

    pub(crate) fn with_itself(host: &Host) -> Self {
        let (address, end) = (host.address.public(), host.address.socket_addr());
        let aliases = host.aliases(&address, host.flags & Greeting::EVERYWHERE != 0, None);
        let info = PeerInfo { address, aliases, ends: (end, end), pid: Some(std::process::id()), path: Path::Loopback };
        Self {
            info,
            data: Vec::new(),
            medium: Medium::Ready(Link::Loopback(Box::default())),
            seat: None,
            connection: false,
        }
    }
}
