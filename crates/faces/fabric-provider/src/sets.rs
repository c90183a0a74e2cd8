//! Wait sets, poll sets and `fi_trywait` (`fi_poll(3)`).

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use crate::abi::*;

use crate::call::*;
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::domain::Domain;
use crate::eq::EventQueue;
use crate::fabric::Fabric;
use crate::object::*;
use crate::wait::{self, Bell, Sleeper, Waitable, Waiting};

/// A wait set.
pub struct SharedWait {
    _fabric: Arc<Fabric>,
    waiting: Waiting,
    members: Mutex<Vec<Weak<dyn Waitable>>>,
    /// Rings when a member joins.
    bell: Bell,
}

impl SharedWait {
    pub fn add(&self, member: Weak<dyn Waitable>) {
        lock(&self.members).push(member);
        self.bell.ring();
    }

    pub fn remove_if_unshared<T>(&self, member: &Arc<T>) -> Result {
        let mut members = lock(&self.members);
        unshared(member)?;
        members.retain(|other| !ptr::addr_eq(other.as_ptr(), Arc::as_ptr(member)));
        Ok(())
    }
}

impl Waitable for SharedWait {
    fn waiting(&self) -> &Waiting {
        &self.waiting
    }

    fn has_news(&self) -> Result<bool> {
        let members = lock(&self.members);
        members.iter().filter_map(Weak::upgrade).try_fold(false, |news, member| Ok(member.has_news()? || news))
    }

    fn arm(&self, sleeper: &Sleeper) -> Result<bool> {
        self.bell.listen(sleeper.waker());
        let members = lock(&self.members);
        members.iter().filter_map(Weak::upgrade).try_fold(true, |armed, member| Ok(armed && member.arm(sleeper)?))
    }
}

impl Object for SharedWait {
    type Head = fid_wait;
    const CLASSES: &[usize] = &[FI_CLASS_WAIT];

    unsafe fn control(self: &Arc<Self>, _own: fid_t, command: c_int, argument: *mut c_void) -> Result {
        self.waiting.control(command, argument)
    }
}

pub unsafe extern "C" fn open_wait_set(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    static OPS: fi_ops_wait = fi_ops_wait { size: size_of::<fi_ops_wait>(), wait };
    status(|| {
        let (attr, out) = (required(attr)?, required_mut(out)?);
        let waiting = Waiting::new(attr.wait_obj, ptr::null_mut())?;
        waiting.check_blocking()?;
        let fabric = own::<Fabric>(fabric)?.clone();
        let set = SharedWait { _fabric: fabric, waiting, members: Mutex::default(), bell: Bell::default() };
        let head = fid_wait { fid: fid_for::<SharedWait>(FI_CLASS_WAIT, ptr::null_mut()), ops: &OPS };
        *out = publish(head, Arc::new(set));
        Ok(())
    })
}

unsafe extern "C" fn wait(set: *mut fid_wait, timeout: c_int) -> c_int {
    status(|| {
        let set = own::<SharedWait>(set)?;
        let stirred = Cell::new(false);
        let attempt = || Ok((stirred.get() || set.has_news()?).then_some(()));
        let arm = |sleeper: &Sleeper| set.arm(sleeper).inspect(|armed| stirred.set(!armed));
        set.waiting.block(timeout, attempt, arm)?.ok_or(Errno(FI_ETIMEDOUT))
    })
}

pub unsafe extern "C" fn trywait(_fabric: *mut fid_fabric, objects: *mut fid_t, count: c_int) -> c_int {
    status(|| {
        for &object in array(objects, count as usize, c_int::MAX as usize)? {
            let waitable: &dyn Waitable = match required(object)?.fclass {
                FI_CLASS_CQ => this::<CompletionQueue>(object.cast()).as_ref(),
                FI_CLASS_CNTR => this::<Counter>(object.cast()).as_ref(),
                FI_CLASS_EQ => this::<EventQueue>(object.cast()).as_ref(),
                FI_CLASS_WAIT => this::<SharedWait>(object.cast()).as_ref(),
                _ => return refuse(FI_EINVAL, "only queues, counters and wait sets can be waited for"),
            };
            if !wait::try_wait(waitable)? {
                return Err(Errno(FI_EAGAIN));
            }
        }
        Ok(())
    })
}

struct PollSet {
    _domain: Arc<Domain>,
    /// Each member with the address of its `fid`.
    members: Mutex<Vec<(usize, Arc<dyn Waitable>)>>,
}

impl Object for PollSet {
    type Head = fid_poll;
    const CLASSES: &[usize] = &[FI_CLASS_POLL];
}

pub unsafe extern "C" fn open_poll_set(
    domain: *mut fid_domain,
    _attr: *mut fi_poll_attr,
    out: *mut *mut fid_poll,
) -> c_int {
    static OPS: fi_ops_poll = fi_ops_poll { size: size_of::<fi_ops_poll>(), poll, poll_add, poll_del };
    status(|| {
        let out = required_mut(out)?;
        let set = PollSet { _domain: own::<Domain>(domain)?.clone(), members: Mutex::default() };
        *out = publish(fid_poll { fid: fid_for::<PollSet>(FI_CLASS_POLL, ptr::null_mut()), ops: &OPS }, Arc::new(set));
        Ok(())
    })
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int {
    counted(|| {
        let room = array(contexts, count as usize, c_int::MAX as usize)?.len();
        let mut members = lock(&own::<PollSet>(set)?.members);
        let (mut found, mut seen) = (0, 0);
        while found < room && seen < members.len() {
            let (object, member) = &members[seen];
            if member.has_news()? {
                contexts.add(found).write((*ptr::with_exposed_provenance::<fid>(*object)).context);
                found += 1;
            }
            seen += 1;
        }
        // Those that were left out come first next time.
        members.rotate_left(seen);
        Ok(found)
    }) as c_int
}

unsafe extern "C" fn poll_add(set: *mut fid_poll, object: fid_t, _flags: u64) -> c_int {
    status(|| {
        let member: Arc<dyn Waitable> = match downcast::<Counter>(object) {
            Some(counter) => counter.clone(),
            None => expect::<CompletionQueue>(object.cast())?.clone(),
        };
        let mut members = lock(&own::<PollSet>(set)?.members);
        members.retain(|(other, _)| *other != object.addr());
        members.push((object.expose_provenance(), member));
        Ok(())
    })
}

unsafe extern "C" fn poll_del(set: *mut fid_poll, object: fid_t, _flags: u64) -> c_int {
    status(|| {
        let mut members = lock(&own::<PollSet>(set)?.members);
        match members.iter().position(|(other, _)| *other == object.addr()) {
            Some(at) => drop(members.remove(at)),
            None => return refuse(FI_EINVAL, "the object is not in the poll set"),
        }
        Ok(())
    })
}
