//! Descriptors to sleep on.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::process::Descriptor;
use selvedge_engine::Face;
use selvedge_transport::service::{open_event, timespec};

use crate::Worker;

/// A waker that makes a descriptor readable.
pub struct Signal {
    event: Arc<Event>,
    pub waker: Waker,
}

struct Event(Descriptor);

impl Wake for Event {
    fn wake(self: Arc<Self>) {
        if !self.0.is_inherited() {
            _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
        }
    }
}

impl Signal {
    pub fn new() -> Result<Self> {
        let event = Arc::new(Event(open_event().map_err(Error::system("opening a descriptor to wait on"))?));
        Ok(Self { waker: event.clone().into(), event })
    }

    pub fn clear(&self) -> bool {
        !self.event.0.is_inherited() && rustix::io::read(&self.event.0, &mut [0; 8]).is_ok()
    }

    /// Sleeps until it is woken, `other` is readable, or the deadline has come.
    pub fn sleep(&self, other: BorrowedFd, deadline: Option<Instant>) {
        let mut watched = [PollFd::new(&self.event.0, PollFlags::IN), PollFd::new(&other, PollFlags::IN)];
        if sleep_on(&mut watched, deadline) && !watched[0].revents().is_empty() {
            self.clear();
        }
    }
}

fn sleep_on(watched: &mut [PollFd], deadline: Option<Instant>) -> bool {
    let timeout = deadline.map(|deadline| timespec(deadline.saturating_duration_since(Instant::now())));
    rustix::event::poll(watched, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

/// One descriptor that is readable when one of its armed workers has news, or its waker has been woken.
pub struct WaitSet {
    epoll: Descriptor,
    signal: Signal,
}

impl WaitSet {
    /// A set without workers.
    pub fn new() -> Result<Self> {
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let set = Self { epoll: epoll.map_err(Error::system("opening a wait set"))?, signal: Signal::new()? };
        set.watch(set.signal.event.0.as_fd())?;
        Ok(set)
    }

    /// Adds a worker, unless it is there already. It leaves the set when it is dropped.
    pub fn add<F: Face>(&self, worker: &Worker<F>) -> Result<()> {
        if self.epoll.is_inherited() || worker.shared.gate.is_abandoned() {
            return Err(Error::Forked);
        }
        self.watch(worker.shared.mailbox.as_fd())
    }

    fn watch(&self, descriptor: BorrowedFd) -> Result<()> {
        match epoll::add(&self.epoll, descriptor, EventData::new_u64(0), EventFlags::IN) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(Error::system("adding to a wait set")(error)),
        }
    }

    /// What to arm its workers with. Waking it makes the descriptor readable.
    pub fn waker(&self) -> &Waker {
        &self.signal.waker
    }

    /// Forgets earlier wake-ups, and says whether there were any. Call it before arming.
    pub fn clear(&self) -> bool {
        self.signal.clear()
    }

    /// Sleeps until the descriptor is readable, and says whether it is. A signal handler also ends the sleep.
    pub fn wait(&self, deadline: Option<Instant>) -> bool {
        self.epoll.is_inherited() || sleep_on(&mut [PollFd::new(&self.epoll, PollFlags::IN)], deadline)
    }
}

impl AsFd for WaitSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
