//! Sleeping until a worker has news.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::abi::*;
use rustix::event::epoll;
use selvedge_base::error::Error;
use selvedge_worker::WaitSet;

use crate::export::{Out, Record};
use crate::fault::{Result, Status, invalid, unsupported};
use crate::progress::Engine;
use crate::worker::Worker;

/// The part of a worker that any thread may touch.
pub struct Wakeup {
    /// A listener has a connection waiting.
    knocked: AtomicBool,
    interrupt: Box<dyn Fn() + Send + Sync>,
    signalled: AtomicBool,
    /// Present with `UCP_FEATURE_WAKEUP`.
    waits: Option<WaitSet>,
    /// Whether events go to the caller's own epoll set.
    external: bool,
}

impl Wakeup {
    pub fn new(engine: &Engine, features: u64, params: &Record<ucp_worker_params_t>) -> Result<Self> {
        let waits = (features & UCP_FEATURE_WAKEUP != 0).then(WaitSet::new).transpose()?;
        let external = given!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD);
        if let Some(waits) = &waits {
            waits.add(engine)?;
            if let Some(set) = external {
                join(set, waits, params)?;
            }
        }
        let interrupt = Box::new(engine.interrupter());
        Ok(Self { knocked: false.into(), interrupt, signalled: false.into(), waits, external: external.is_some() })
    }

    pub fn is_wanted(&self) -> bool {
        self.waits.is_some()
    }

    pub fn knock(&self) {
        self.knocked.store(true, SeqCst);
        (self.interrupt)();
        if let Some(waits) = &self.waits {
            waits.waker().wake_by_ref();
        }
    }

    #[inline(always)]
    pub fn was_knocked(&self) -> bool {
        self.knocked.load(Relaxed)
    }

    pub fn take_knock(&self) -> bool {
        self.was_knocked() && self.knocked.swap(false, SeqCst)
    }

    fn waits(&self) -> Result<&WaitSet> {
        self.waits.as_ref().ok_or(invalid("the context was made without UCP_FEATURE_WAKEUP"))
    }
}

/// Adds `waits` to the caller's epoll set.
fn join(set: i32, waits: &WaitSet, params: &Record<ucp_worker_params_t>) -> Result<()> {
    if set < 0 {
        return Err(invalid("`event_fd` is not a descriptor"));
    }
    let user_data = given!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or(ptr::null_mut());
    let mut flags = epoll::EventFlags::IN;
    if given!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).is_some_and(|events| events & UCP_WAKEUP_EDGE != 0) {
        flags |= epoll::EventFlags::ET;
    }
    // SAFETY: the caller keeps its descriptor open during the call.
    let set = unsafe { BorrowedFd::borrow_raw(set) };
    let added = epoll::add(set, waits, epoll::EventData::new_ptr(user_data), flags);
    Ok(added.map_err(Error::system("add the worker to `event_fd`"))?)
}

impl Worker {
    /// Whether the caller may sleep. If not, it has news to take first.
    fn arm(&self) -> Result<bool> {
        let waits = self.wakeup.waits()?;
        let _held = self.hold();
        let mut session = self.engine.enter()?;
        // Whoever wakes us raises its flag first, so a wake that this forgets is seen below.
        waits.clear();
        if self.wakeup.signalled.swap(false, SeqCst) || self.has_news(&mut session) {
            return Ok(false);
        }
        Ok(session.arm(waits.waker()))
    }
}

exports! {
    fn ucp_worker_get_efd(worker: &Worker, fd: Out<i32>) -> Status {
        let waits = worker.wakeup.waits()?;
        if worker.wakeup.external {
            return Err(unsupported("the worker reports to the caller's `event_fd`"));
        }
        fd.set(waits.as_fd().as_raw_fd());
        Ok(UCS_OK)
    }

    fn ucp_worker_arm(worker: &Worker) -> Status {
        let armed = worker.arm()?;
        if armed {
            selvedge_worker::note_armed();
        }
        Ok(if armed { UCS_OK } else { UCS_ERR_BUSY })
    }

    fn ucp_worker_wait(worker: &Worker) -> Status {
        if worker.arm()? {
            worker.wakeup.waits()?.wait(None);
        }
        Ok(UCS_OK)
    }

    fn ucp_worker_wait_mem(_worker: &Worker, _address: Opaque) {
        // A peer's plain store wakes nobody, so there is nothing to sleep on.
        std::hint::spin_loop();
        Ok(())
    }

    fn ucp_worker_signal(worker: &Worker) -> Status {
        let waits = worker.wakeup.waits()?;
        worker.wakeup.signalled.store(true, SeqCst);
        waits.waker().wake_by_ref();
        Ok(UCS_OK)
    }
}
