//! Finds the link that a caller names, and its worker. So any listening socket of the process can take the call.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};

use selvedge_base::system::{Singleton, lock};

use super::local_port::LocalPort;
use super::message::{Header, Prover};
use super::resume::{Resumable, Turn};
use crate::Mailbox;

/// A link's name, and whether this end leads. Both ends of one may be in a process.
type Key = (u64, bool);

/// The links of this process.
#[derive(Default)]
struct Directory(Mutex<HashMap<Key, Entry>>);

struct Entry {
    link: Weak<Resumable>,
    mailbox: Weak<Mailbox>,
}

/// Keeps an entry in the directory. Its link holds it.
struct Listing {
    directory: Arc<Directory>,
    key: Key,
}

/// One end of a link, and the worker that is to hear of a call for it.
pub struct Found {
    pub link: Arc<Resumable>,
    pub mailbox: Weak<Mailbox>,
}

impl Directory {
    fn get() -> Arc<Self> {
        static DIRECTORY: Singleton<Directory> = Singleton::new();
        let Ok(directory) = DIRECTORY.get_or_make(|| Ok::<_, Infallible>(Self::default()));
        directory
    }
}

/// Lists a new link, and returns the turn of its first rail.
pub fn open(prover: &Prover, leads: bool, is_local: bool, port: &Arc<LocalPort>, mailbox: &Arc<Mailbox>) -> Turn {
    let (directory, name) = (Directory::get(), Resumable::name_from(prover));
    let listing = Box::new(Listing { directory: directory.clone(), key: (name, leads) });
    let link = Arc::new(Resumable::new(name, prover, leads, is_local, port, listing));
    let entry = Entry { link: Arc::downgrade(&link), mailbox: Arc::downgrade(mailbox) };
    lock(&directory.0).insert((name, leads), entry);
    Turn { link, number: 0 }
}

/// The end that a caller wants.
pub fn find(hello: &Header) -> Option<Found> {
    let directory = Directory::get();
    let entries = lock(&directory.0);
    let entry = entries.get(&(hello.link, !hello.has(Header::LEADS)))?;
    Some(Found { link: entry.link.upgrade()?, mailbox: entry.mailbox.clone() })
}

impl Drop for Listing {
    fn drop(&mut self) {
        lock(&self.directory.0).remove(&self.key);
    }
}
