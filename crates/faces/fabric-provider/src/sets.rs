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

    unsafe fn control(self: &Arc<Self>, _own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the argument suits the command.
        unsafe { self.waiting.control(command, argument) }
    }
}

pub unsafe extern "C" fn open_wait_set(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    static OPS: fi_ops_wait = fi_ops_wait { size: size_of::<fi_ops_wait>(), wait };
    status(|| {
        // SAFETY: the fabric's table led here, and `attr` and `out` are null or valid.
        let (attr, out, fabric) = unsafe { (required(attr)?, required_mut(out)?, own::<Fabric>(fabric)) };
        // SAFETY: the set may be null.
        let waiting = unsafe { Waiting::new(attr.wait_obj, ptr::null_mut()) }?;
        waiting.check_blocking()?;
        let fabric = fabric?.clone();
        let set = SharedWait { _fabric: fabric, waiting, members: Mutex::default(), bell: Bell::default() };
        let head = fid_wait { fid: fid_for::<SharedWait>(FI_CLASS_WAIT, ptr::null_mut()), ops: &OPS };
        *out = publish(head, Arc::new(set));
        Ok(())
    })
}

unsafe extern "C" fn wait(set: *mut fid_wait, timeout: c_int) -> c_int {
    status(|| {
        // SAFETY: the set's table led here.
        let set = unsafe { own::<SharedWait>(set) }?;
        let stirred = Cell::new(false);
        let attempt = || Ok((stirred.get() || set.has_news()?).then_some(()));
        let arm = |sleeper: &Sleeper| set.arm(sleeper).inspect(|armed| stirred.set(!armed));
        set.waiting.block(timeout, attempt, arm)?.ok_or(Errno(FI_ETIMEDOUT))
    })
}

fn waitable(object: AnyObject<'_>) -> Result<&dyn Waitable> {
    fn cast<T: Object + Waitable + 'static>(object: AnyObject<'_>) -> Option<&dyn Waitable> {
        Some(object.downcast::<T>()?.as_ref())
    }
    let found = match object.class()? {
        FI_CLASS_CQ => cast::<CompletionQueue>(object),
        FI_CLASS_CNTR => cast::<Counter>(object),
        FI_CLASS_EQ => cast::<EventQueue>(object),
        _ => cast::<SharedWait>(object),
    };
    found.map_or_else(|| refuse(FI_EINVAL, "only queues, counters and wait sets can be waited for"), Ok)
}

pub unsafe extern "C" fn trywait(_fabric: *mut fid_fabric, objects: *mut fid_t, count: c_int) -> c_int {
    status(|| {
        // SAFETY: the array has `count` objects, each of which is null or open.
        let objects =
            unsafe { array(objects, count as usize, c_int::MAX as usize)?.iter().map(|&it| AnyObject::new(it)) };
        for object in objects {
            if !wait::try_wait(waitable(object)?)? {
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
        // SAFETY: the domain's table led here, and `out` is null or valid.
        let (out, domain) = unsafe { (required_mut(out)?, own::<Domain>(domain)?) };
        let set = PollSet { _domain: domain.clone(), members: Mutex::default() };
        *out = publish(fid_poll { fid: fid_for::<PollSet>(FI_CLASS_POLL, ptr::null_mut()), ops: &OPS }, Arc::new(set));
        Ok(())
    })
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int {
    counted(|| {
        // SAFETY: the set's table led here, and the array has room for `count` contexts.
        let (contexts, set) =
            unsafe { (array_out(contexts, count as usize, c_int::MAX as usize)?, own::<PollSet>(set)?) };
        let mut members = lock(&set.members);
        let (mut found, mut seen) = (0, 0);
        while found < contexts.len() && seen < members.len() {
            let (object, member) = &members[seen];
            if member.has_news()? {
                // SAFETY: a member cannot close while the set holds it.
                contexts[found].write(unsafe { (*ptr::with_exposed_provenance::<fid>(*object)).context });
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
        // SAFETY: the set's table led here, and the object is null or open.
        let (set, member) = unsafe { (own::<PollSet>(set), AnyObject::new(object)) };
        let member: Arc<dyn Waitable> = match member.downcast::<Counter>() {
            Some(counter) => counter.clone(),
            None => member.expect::<CompletionQueue>()?.clone(),
        };
        let mut members = lock(&set?.members);
        members.retain(|(other, _)| *other != object.addr());
        members.push((object.expose_provenance(), member));
        Ok(())
    })
}

unsafe extern "C" fn poll_del(set: *mut fid_poll, object: fid_t, _flags: u64) -> c_int {
    status(|| {
        // SAFETY: the set's table led here.
        let set = unsafe { own::<PollSet>(set) }?;
        let mut members = lock(&set.members);
        match members.iter().position(|(other, _)| *other == object.addr()) {
            Some(at) => drop(members.remove(at)),
            None => return refuse(FI_EINVAL, "the object is not in the poll set"),
        }
        Ok(())
    })
}
