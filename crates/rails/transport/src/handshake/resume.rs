//! Lets either end of a link call the other for a new rail. Any listening socket of the process takes such a call.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use selvedge_base::system::{Singleton, lock};
use selvedge_wire::LinkId;
use selvedge_wire::replay::Arbiter;

use super::local_port::LocalPort;
use super::message::{Header, Prover};
use crate::Mailbox;

/// One end of a link, as handshakes see it. It can be called while it exists.
pub struct Resumable {
    /// Both ends derive these from their first handshake.
    pub(super) name: u64,
    secret: [u8; 32],
    /// Whether this end numbers the rails. The first dialler does.
    pub leads: bool,
    /// A link within a host keeps nothing to send again, so its rails are all of shared memory. Another's are none.
    pub is_local: bool,
    pub port: Arc<LocalPort>,
    pub(super) mailbox: Weak<Mailbox>,
    /// Its place in the worker, once it has one.
    pub id: OnceLock<LinkId>,
    arbiter: Mutex<Arbiter>,
    directory: Arc<Directory>,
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

/// The links of this process, by their names and whether they lead. Both ends of one may be here.
#[derive(Default)]
struct Directory(Mutex<HashMap<(u64, bool), Weak<Resumable>>>);

impl Directory {
    fn get() -> Arc<Self> {
        static DIRECTORY: Singleton<Directory> = Singleton::new();
        let Ok(directory) = DIRECTORY.get_or_make(|| Ok::<_, Infallible>(Self::default()));
        directory
    }
}

impl Resumable {
    /// The turn of a new link's first rail.
    pub(super) fn open(
        prover: &Prover,
        leads: bool,
        is_local: bool,
        port: &Arc<LocalPort>,
        mailbox: &Arc<Mailbox>,
    ) -> Turn {
        let name = u64::from_le_bytes(*prover.derive(b"name").first_chunk().expect("a hash is longer than a word"));
        let link = Arc::new(Self {
            name,
            secret: prover.derive(b"secret"),
            leads,
            is_local,
            port: port.clone(),
            mailbox: Arc::downgrade(mailbox),
            id: OnceLock::new(),
            arbiter: Mutex::default(),
            directory: Directory::get(),
        });
        lock(&link.directory.0).insert((name, leads), Arc::downgrade(&link));
        Turn { link, number: 0 }
    }

    /// The end that a caller wants.
    pub(super) fn find(hello: &Header) -> Option<Arc<Self>> {
        lock(&Directory::get().0).get(&(hello.link, !hello.has(Header::LEADS)))?.upgrade()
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

impl Drop for Resumable {
    fn drop(&mut self) {
        lock(&self.directory.0).remove(&(self.name, self.leads));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&self.link.arbiter).release(self.number);
    }
}
