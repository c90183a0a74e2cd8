//! Lets either end of a link call the other for a new rail.

use std::sync::{Arc, Mutex, OnceLock};

use selvedge_base::system::lock;
use selvedge_wire::LinkId;
use selvedge_wire::replay::Arbiter;

use super::local_port::LocalPort;
use super::message::{Header, Prover};
use crate::Socket;

/// One end of a link, as handshakes see it. It can be called while it exists.
pub struct Resumable {
    /// Dropping it takes the link out of the directory.
    _listing: Box<dyn Send + Sync>,
    /// Both ends derive these from their first handshake.
    pub(super) name: u64,
    secret: [u8; 32],
    /// Whether this end numbers the rails. The first dialler does.
    pub leads: bool,
    /// A link within a host keeps nothing to send again, so its rails are all of shared memory. Another's are none.
    pub is_local: bool,
    pub port: Arc<LocalPort>,
    /// Its place in the worker, once it has one.
    pub id: OnceLock<LinkId>,
    arbiter: Mutex<Arbiter>,
}

/// A call for a link's next rail.
#[derive(Clone)]
pub struct Resumption {
    pub link: Arc<Resumable>,
    /// The number of the last rail that we had.
    pub last: u64,
    /// Whether the peer's kernel closed that in good order, as it does for a process that has ended.
    pub hung_up: bool,
}

/// The right to be a link's rail. While it exists, the leader makes no other unless the peer has lost this one.
pub struct Turn {
    pub link: Arc<Resumable>,
    pub number: u64,
}

/// How a call for a further socket has ended.
pub struct Joined {
    pub link: Arc<Resumable>,
    /// The number of the rail that it was for.
    pub rail: u64,
    pub socket: Result<Socket, NotJoined>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NotJoined {
    /// Whoever answered does not have the link.
    Forgotten,
    Failed,
}

impl Resumable {
    /// The name of the link that a first handshake makes.
    pub(super) fn name_from(prover: &Prover) -> u64 {
        u64::from_le_bytes(*prover.derive(b"name").first_chunk().expect("a hash is longer than a word"))
    }

    pub(super) fn new(
        name: u64,
        prover: &Prover,
        leads: bool,
        is_local: bool,
        port: &Arc<LocalPort>,
        listing: Box<dyn Send + Sync>,
    ) -> Self {
        Self {
            _listing: listing,
            name,
            secret: prover.derive(b"secret"),
            leads,
            is_local,
            port: port.clone(),
            id: OnceLock::new(),
            arbiter: Mutex::default(),
        }
    }

    pub(super) fn prover(&self, hello: &Header, challenge: &Header) -> Prover {
        Prover::new(None, &self.secret, hello, challenge)
    }

    /// The leader's turn for the rail after `last`. `None` means that a newer one exists, or is being made.
    pub(super) fn grant(self: &Arc<Self>, last: u64) -> Option<Turn> {
        let number = lock(&self.arbiter).grant(last)?;
        Some(Turn { link: self.clone(), number })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&self.link.arbiter).release(self.number);
    }
}
