//! Sleeping until a queue or a counter has news (`fi_poll(3)`).

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::abi::*;
use selvedge_worker::{WaitSet, has_spun_enough};

use crate::call::*;
use crate::completion_table::CompletionTable;
use crate::domain::Owner;
use crate::object::*;
use crate::sets::SharedWait;

/// Wakes those who wait for something that happens outside any worker. Listen first, then look.
#[derive(Default)]
pub struct Bell {
    listening: AtomicBool,
    listeners: Mutex<Vec<Waker>>,
}

impl Bell {
    /// Asks to hear the next ring.
    pub fn listen(&self, waker: &Waker) {
        let mut listeners = lock(&self.listeners);
        if !listeners.iter().any(|other| other.will_wake(waker)) {
            listeners.push(waker.clone());
        }
        self.listening.store(true, SeqCst);
    }

    pub fn ring(&self) {
        if self.listening.load(SeqCst) {
            let mut listeners = lock(&self.listeners);
            self.listening.store(false, SeqCst);
            listeners.drain(..).for_each(Waker::wake);
        }
    }
}

/// One descriptor to sleep on.
pub struct Sleeper {
    set: WaitSet,
    added: Mutex<BTreeSet<u64>>,
}

impl Sleeper {
    fn new() -> Result<Self> {
        Ok(Self { set: WaitSet::new()?, added: Mutex::default() })
    }

    pub fn waker(&self) -> &Waker {
        self.set.waker()
    }

    /// Arranges to wake on a worker's news. False means that it has some, or that `is_ready` found some.
    pub fn watch(&self, owner: &Owner, is_ready: impl FnOnce(&mut CompletionTable) -> bool) -> Result<bool> {
        let mut added = lock(&self.added);
        if !added.contains(&owner.id) {
            self.set.add(owner)?;
            added.insert(owner.id);
        }
        drop(added);
        let mut session = owner.enter()?;
        if session.progress() {
            // Leaving wakes this sleeper if it watches the worker already, for another member of a wait set.
            drop(session);
            session = owner.enter()?;
        }
        Ok(!is_ready(session.face()) && session.arm(self.waker()))
    }
}

/// A queue, a counter or a set of them.
pub trait Waitable: Send + Sync {
    fn waiting(&self) -> &Waiting;

    /// Makes progress, and says whether there is something to read.
    fn has_news(&self) -> Result<bool>;

    /// Arranges for news to wake `sleeper`. False means that there may be some already, and counts as telling of it.
    fn arm(&self, sleeper: &Sleeper) -> Result<bool>;
}

/// How the caller chose to wait for one object.
pub struct Waiting {
    kind: u32,
    /// The descriptor that `FI_GETWAIT` gives.
    exposed: Option<Sleeper>,
    /// Each blocked thread has a sleeper to itself, so that none can swallow another's wake.
    spare: Mutex<Vec<Sleeper>>,
    set: Option<Arc<SharedWait>>,
}

impl Waiting {
    /// # Safety
    /// With `FI_WAIT_SET`, `set` is null or an open object. Otherwise it may be anything.
    pub unsafe fn new(kind: u32, set: *mut fid_wait) -> Result<Self> {
        let (exposed, set) = match kind {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => (None, None),
            FI_WAIT_FD | FI_WAIT_POLLFD => (Some(Sleeper::new()?), None),
            // SAFETY: the caller's promise.
            FI_WAIT_SET => (None, Some(unsafe { expect::<SharedWait>(set) }?.clone())),
            FI_WAIT_MUTEX_COND => return refuse(FI_ENOSYS, "FI_WAIT_MUTEX_COND is not supported"),
            _ => return refuse(FI_EINVAL, "the wait object is unknown"),
        };
        Ok(Self { kind, exposed, spare: Mutex::default(), set })
    }

    /// Repeats `attempt` until it gives a value, or for `timeout` milliseconds if that is not negative.
    pub fn block<R>(
        &self,
        timeout: c_int,
        mut attempt: impl FnMut() -> Result<Option<R>>,
        mut arm: impl FnMut(&Sleeper) -> Result<bool>,
    ) -> Result<Option<R>> {
        let mut awake_since = Instant::now();
        let deadline = u64::try_from(timeout).ok().map(|millis| awake_since + Duration::from_millis(millis));
        loop {
            let (found, now) = (attempt()?, Instant::now());
            if found.is_some() || deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(found);
            }
            if has_spun_enough(awake_since) {
                let spare = lock(&self.spare).pop();
                let sleeper = spare.map_or_else(Sleeper::new, Ok)?;
                sleeper.set.clear();
                if arm(&sleeper)? {
                    sleeper.set.wait(deadline);
                }
                lock(&self.spare).push(sleeper);
                awake_since = Instant::now();
            }
        }
    }

    /// Fails unless the caller asked for a wait object of the object's own.
    pub fn check_blocking(&self) -> Result {
        match self.kind {
            FI_WAIT_NONE | FI_WAIT_SET => refuse(FI_EINVAL, "the object was opened without a wait object of its own"),
            _ => Ok(()),
        }
    }

    /// `FI_GETWAIT` and `FI_GETWAITOBJ`.
    ///
    /// # Safety
    /// As [`Object::control`].
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        match (command, self.exposed.as_ref().map(|sleeper| sleeper.set.as_fd().as_raw_fd())) {
            // SAFETY: the argument is null or an `enum fi_wait_obj`.
            (FI_GETWAITOBJ, _) => *unsafe { required_mut(argument.cast()) }? = self.kind,
            // SAFETY: with `FI_WAIT_FD`, the argument is null or an `int`.
            (FI_GETWAIT, Some(fd)) if self.kind == FI_WAIT_FD => *unsafe { required_mut(argument.cast()) }? = fd,
            (FI_GETWAIT, Some(fd)) => {
                // SAFETY: with `FI_WAIT_POLLFD`, the argument is null or an `fi_wait_pollfd`.
                let list = unsafe { required_mut(argument.cast::<fi_wait_pollfd>()) }?;
                list.change_index = 1;
                if std::mem::replace(&mut list.nfds, 1) == 0 {
                    return Err(Errno(FI_ETOOSMALL));
                }
                // SAFETY: `fd` is null or has room for the `nfds` that came in, which was not zero.
                *unsafe { required_mut(list.fd) }? = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            }
            (FI_GETWAIT, None) => return refuse(FI_ENODATA, "the object was opened without a wait descriptor"),
            _ => return Err(Errno(FI_ENOSYS)),
        }
        Ok(())
    }
}

/// Readies a new object for waiting.
pub fn share<T: Waitable + 'static>(object: T) -> Arc<T> {
    let object = Arc::new(object);
    if let Some(set) = &object.waiting().set {
        set.add(Arc::<T>::downgrade(&object));
    }
    object
}

/// Whether an object may close. Its wait set holds it only for moments, which do not count.
pub fn may_close<T: Waitable>(object: &Arc<T>) -> Result {
    match &object.waiting().set {
        Some(set) => set.remove_if_unshared(object),
        None => unshared(object),
    }
}

/// Whether the caller may now sleep on the object's descriptor.
pub fn try_wait(object: &dyn Waitable) -> Result<bool> {
    match (&object.waiting().exposed, &object.waiting().set) {
        (Some(sleeper), _) => {
            sleeper.set.clear();
            object.arm(sleeper)
        }
        (None, Some(set)) => try_wait(set.as_ref()),
        (None, None) => object.waiting().check_blocking().and_then(|()| Ok(!object.has_news()?)),
    }
}
