//! What a worker's links share with the service thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, epoll};
use selvedge_base::error::{Error, Result};
use selvedge_base::system::lock;
use selvedge_base::system::process::Descriptor;
use selvedge_wire::{Identity, LinkId};

use crate::Handshake;
use crate::handshake::{Joined, LocalPort};
use crate::service::timespec;
use crate::shm::{BELLS, Doorbell, HOUSEKEEPING, SOCKETS};

/// Names one attempt to make a link, so that a late answer is not taken for the next attempt's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct AttemptId {
    pub link: LinkId,
    pub serial: u64,
}

/// How a handshake ended.
pub(crate) enum Ending {
    Connected(Box<Handshake>),
    /// A link has a new rail.
    Resumed(Box<Handshake>),
    /// A call for a further socket has ended.
    Joined(Joined),
    /// A caller was turned away, since it has a link with us already.
    Doubted(Identity),
    /// The endpoint that answered has a link with us already.
    Linked(Identity),
    Failed(Error, Vec<u8>),
}

pub(crate) struct Mail {
    pub local: Arc<LocalPort>,
    /// `None` if the peer called us.
    pub attempt: Option<AttemptId>,
    pub ending: Ending,
}

/// The part of a worker's links that any thread may use. Its descriptor is readable when a socket has news.
pub struct Mailbox {
    pub(crate) epoll: Descriptor,
    pub(crate) doorbell: Doorbell,
    pub(crate) doorbell_file: Descriptor,
    bells_given: AtomicU32,
    mail: Mutex<Vec<Mail>>,
    /// Whether something must happen within a millisecond, even if the owner stays away.
    urgent: AtomicBool,
    /// Whether the background task looks that often anyway.
    ticks_fast: AtomicBool,
    background_task: Mutex<Option<Waker>>,
}

impl Mailbox {
    pub(crate) fn new() -> Result<Self> {
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let (doorbell, doorbell_file) = Doorbell::create()?;
        Ok(Self {
            epoll: epoll.map_err(Error::system("opening a worker"))?,
            doorbell,
            doorbell_file,
            bells_given: 0.into(),
            mail: Mutex::default(),
            urgent: false.into(),
            ticks_fast: false.into(),
            background_task: Mutex::default(),
        })
    }

    /// Makes the descriptor readable while a link's socket is.
    pub(crate) fn watch(&self, socket: BorrowedFd, link: LinkId) -> Result<()> {
        let added = epoll::add(&self.epoll, socket, epoll::EventData::new_u64(link.into()), epoll::EventFlags::IN);
        added.map_err(Error::system("watching a link"))
    }

    pub(crate) fn next_bell(&self) -> u8 {
        (self.bells_given.fetch_add(1, Relaxed) % u32::from(BELLS)) as u8
    }

    pub(crate) fn post(&self, mail: Mail) {
        lock(&self.mail).push(mail);
        self.alert();
    }

    /// Has the worker do its slow work at once, even if its owner stays away.
    pub(crate) fn alert(&self) {
        self.ask_for_housekeeping();
        self.urgent.store(true, SeqCst);
        self.poke();
    }

    pub(crate) fn collect(&self) -> Vec<Mail> {
        std::mem::take(&mut lock(&self.mail))
    }

    /// Makes the next poll look at the mail and the clock.
    pub fn ask_for_housekeeping(&self) {
        self.doorbell.ring(HOUSEKEEPING);
    }

    /// Says whether a socket has news, and if so makes the next poll look at every socket.
    pub fn check_sockets(&self) -> bool {
        let mut watched = [PollFd::new(&self.epoll, PollFlags::IN)];
        let news = rustix::event::poll(&mut watched, Some(&timespec(Duration::ZERO))) != Ok(0);
        if news {
            self.doorbell.ring(SOCKETS);
        }
        news
    }

    /// Says that the worker needs a poll within about a millisecond.
    #[inline]
    pub fn hurry(&self) {
        if !self.urgent.load(SeqCst) {
            self.urgent.store(true, SeqCst);
            if !self.ticks_fast.load(SeqCst) {
                self.poke();
            }
        }
    }

    /// Whether [`hurry`](Self::hurry) was called since the last call. `ticks_fast` promises another within 1 ms.
    pub fn take_urgency(&self, ticks_fast: bool) -> bool {
        self.ticks_fast.store(ticks_fast, SeqCst);
        self.urgent.swap(false, SeqCst)
    }

    /// Names the task that stands in for the owner.
    pub fn appoint(&self, background_task: Waker) {
        *lock(&self.background_task) = Some(background_task);
    }

    /// Makes that task run.
    pub fn poke(&self) {
        if let Some(task) = &*lock(&self.background_task) {
            task.wake_by_ref();
        }
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
