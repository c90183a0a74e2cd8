//! Event queues (`fi_eq(3)`). Reading one enters no worker: the service thread drives connections.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::discovery::read_prefix;

use crate::call::*;
use crate::events::Events;
pub use crate::events::{Event, Subject};
use crate::fabric::Fabric;
use crate::object::*;
use crate::report::{self, ErrorBuffer};
use crate::wait::{self, Bell, Sleeper, Waitable, Waiting};

pub struct EventQueue {
    fabric: Arc<Fabric>,
    events: Mutex<Events>,
    waiting: Waiting,
    bell: Bell,
    error_buffer: ErrorBuffer,
}

impl EventQueue {
    pub fn push(&self, about: usize, event: Event) {
        lock(&self.events).push(about, event);
        self.bell.ring();
    }

    /// Drops the events of an object that is closing.
    pub fn forget(&self, object: usize) {
        // Dropping a request rejects it, which is no work to do under the lock.
        let _dropped = lock(&self.events).take_all_about(object);
    }

    /// # Safety
    /// `kind` is null or writable, and `buffer` is null or has `room` writable bytes.
    unsafe fn read(&self, kind: *mut u32, buffer: *mut c_void, room: usize, flags: u64) -> Result<usize> {
        let mut events = lock(&self.events);
        let (about, event) = events.first().ok_or(Errno(FI_EAGAIN))?;
        let least = match event {
            Event::Failure(..) => return Err(Errno(FI_EAVAIL)),
            Event::Written(_, bytes) => bytes.len(),
            Event::Connection(..) | Event::Request(_) => size_of::<fi_eq_cm_entry>(),
        };
        if room < least {
            return Err(Errno(FI_ETOOSMALL));
        }
        // SAFETY: the caller's promise.
        let (kind, buffer) = (unsafe { required_mut(kind) }?, non_null(buffer)?);
        let entry = |info: usize, data: &[u8]| [&about.to_ne_bytes(), &info.to_ne_bytes(), data].concat();
        let bytes;
        (*kind, bytes) = match event {
            Event::Connection(kind, data) => (*kind, entry(0, data)),
            Event::Request(offer) => (FI_CONNREQ, entry(offer.publish()?, offer.data())),
            Event::Written(kind, bytes) => (*kind, bytes.clone()),
            Event::Failure(..) => unreachable!("a failure returned above"),
        };
        let len = bytes.len().min(room);
        // SAFETY: `len` is within the room.
        unsafe { ptr::copy(bytes.as_ptr(), buffer.cast().as_ptr(), len) };
        if flags & FI_PEEK == 0 {
            events.drop_first();
        }
        Ok(len)
    }
}

impl Waitable for EventQueue {
    fn waiting(&self) -> &Waiting {
        &self.waiting
    }

    fn has_news(&self) -> Result<bool> {
        Ok(!lock(&self.events).is_empty())
    }

    fn arm(&self, sleeper: &Sleeper) -> Result<bool> {
        self.bell.listen(sleeper.waker());
        Ok(!self.has_news()?)
    }
}

impl Object for EventQueue {
    type Head = fid_eq;
    const CLASSES: &[usize] = &[FI_CLASS_EQ];

    fn may_close(self: &Arc<Self>) -> Result {
        wait::may_close(self)
    }

    unsafe fn control(self: &Arc<Self>, _own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the argument suits the command.
        unsafe { self.waiting.control(command, argument) }
    }
}

static OPS: fi_ops_eq =
    fi_ops_eq { size: size_of::<fi_ops_eq>(), read, readerr, write, sread, strerror: report::strerror };

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the fabric's table led here, and `attr` and `out` are null or valid.
        let (attr, out, fabric) = unsafe { (required(attr)?, required_mut(out)?, own::<Fabric>(fabric)) };
        if attr.flags & !(FI_WRITE | FI_AFFINITY) != 0 {
            return refuse(FI_EINVAL, "the event queue has a flag that is not supported");
        }
        let queue = EventQueue {
            fabric: fabric?.clone(),
            events: Mutex::default(),
            // SAFETY: with `FI_WAIT_SET`, the attributes name an open wait set.
            waiting: unsafe { Waiting::new(attr.wait_obj, attr.wait_set) }?,
            bell: Bell::default(),
            error_buffer: ErrorBuffer::default(),
        };
        *out = publish(fid_eq { fid: fid_for::<EventQueue>(FI_CLASS_EQ, context), ops: &OPS }, wait::share(queue));
        Ok(())
    })
}

unsafe extern "C" fn read(queue: *mut fid_eq, kind: *mut u32, buffer: *mut c_void, len: usize, flags: u64) -> isize {
    // SAFETY: the queue's table led here, and the buffer has `len` bytes.
    counted(|| unsafe { own::<EventQueue>(queue)?.read(kind, buffer, len, flags) })
}

unsafe extern "C" fn sread(
    queue: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    counted(|| {
        // SAFETY: the queue's table led here.
        let queue = unsafe { own::<EventQueue>(queue) }?;
        // SAFETY: `kind` is null or writable, and the buffer has `len` bytes.
        let attempt = || match unsafe { queue.read(kind, buffer, len, flags) } {
            Err(Errno(FI_EAGAIN)) => Ok(None),
            found => found.map(Some),
        };
        queue.waiting.check_blocking()?;
        queue.waiting.block(timeout, attempt, |sleeper| queue.arm(sleeper))?.ok_or(Errno(FI_EAGAIN))
    })
}

unsafe extern "C" fn write(queue: *mut fid_eq, kind: u32, bytes: *const c_void, len: usize, _flags: u64) -> isize {
    counted(|| {
        // SAFETY: the queue's table led here, and the event has `len` bytes.
        let (bytes, queue) =
            unsafe { (array(bytes.cast::<u8>(), len, isize::MAX as usize)?, own::<EventQueue>(queue)?) };
        queue.push(0, Event::Written(kind, bytes.to_vec()));
        Ok(len)
    })
}

unsafe extern "C" fn readerr(queue: *mut fid_eq, out: *mut fi_eq_err_entry, _flags: u64) -> isize {
    counted(|| {
        // SAFETY: the queue's table led here.
        let queue = unsafe { own::<EventQueue>(queue) }?;
        non_null(out)?;
        let (fid, context, report) = lock(&queue.events).take_failure().ok_or(Errno(FI_EAGAIN))?;
        // Before 1.5 the entry had its size too, but only as an output.
        let inputs = if queue.fabric.api_version < api_version(1, 5) {
            offset_of!(fi_eq_err_entry, err_data)
        } else {
            size_of::<fi_eq_err_entry>()
        };
        // SAFETY: `out` is a whole entry.
        let fi_eq_err_entry { mut err_data, mut err_data_size, .. } = unsafe { read_prefix(out, inputs) };
        // SAFETY: an entry's `err_data` is null or has room for its `err_data_size`.
        let prov_errno = unsafe { queue.error_buffer.deliver(&report, &mut err_data, &mut err_data_size) };
        let err = report.err;
        // SAFETY: `out` is a whole entry.
        unsafe { out.write(fi_eq_err_entry { fid, context, data: 0, err, prov_errno, err_data, err_data_size }) };
        Ok(size_of::<fi_eq_err_entry>())
    })
}
