//! How a Rust value becomes a `struct fid`, and is found again behind one.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use crate::abi::*;
use selvedge_base::system::process;
use selvedge_worker::Error;

use crate::call::*;

/// Something that a caller opens and closes. Whatever is bound to it holds a reference, which keeps it from closing.
pub trait Object: Sized + Send + Sync {
    /// The struct that C sees. It starts with a `fid`.
    type Head;
    /// The values of `fclass` that mean this type.
    const CLASSES: &[usize];

    /// Says whether `fi_close` may let go of the object.
    fn may_close(self: &Arc<Self>) -> Result {
        unshared(self)
    }

    /// `fi_*_bind`. `other` is not null.
    unsafe fn bind(self: &Arc<Self>, _other: fid_t, _flags: u64) -> Result {
        Err(Errno(FI_ENOSYS))
    }

    /// `fi_control`.
    unsafe fn control(self: &Arc<Self>, _own: fid_t, _command: c_int, _argument: *mut c_void) -> Result {
        Err(Errno(FI_ENOSYS))
    }
}

pub fn unshared<T>(object: &Arc<T>) -> Result {
    if Arc::strong_count(object) == 1 { Ok(()) } else { refuse(FI_EBUSY, "other objects still use this one") }
}

/// The caller may write to the head, so no reference ever covers it.
#[repr(C)]
struct Shell<T: Object> {
    head: T::Head,
    body: Arc<T>,
    life: u32,
}

/// The start of a head.
pub fn fid_for<T: Object>(fclass: usize, context: *mut c_void) -> fid {
    let ops = const {
        &fi_ops {
            size: size_of::<fi_ops>(),
            close: close::<T>,
            bind: bind::<T>,
            control: control::<T>,
            ops_open: extension,
            tostr,
            ops_set: set_extension,
        }
    };
    fid { fclass, context, ops }
}

/// Gives an object to C, until `fi_close`.
pub fn publish<T: Object>(head: T::Head, body: Arc<T>) -> *mut T::Head {
    Box::into_raw(Box::new(Shell { head, body, life: process::watch_life() })).cast()
}

/// The object on which a call was made. Its table led here, so its type is certain.
#[inline(always)]
pub unsafe fn this<'a, T: Object>(head: *mut T::Head) -> &'a Arc<T> {
    &(*head.cast::<Shell<T>>()).body
}

/// Whether the object was opened before a `fork`. Threads that this process does not have may hold its locks.
unsafe fn is_inherited<T: Object>(head: *mut T::Head) -> bool {
    (*head.cast::<Shell<T>>()).life != process::life()
}

/// As [`this`], for a call that takes a lock outside any worker. It fails if the object is inherited.
pub unsafe fn own<'a, T: Object>(head: *mut T::Head) -> Result<&'a Arc<T>> {
    if is_inherited::<T>(head) { Err(Error::Forked.into()) } else { Ok(this(head)) }
}

/// The object behind an argument, if it is of this type.
pub unsafe fn downcast<'a, T: Object>(object: fid_t) -> Option<&'a Arc<T>> {
    (!object.is_null() && T::CLASSES.contains(&(*object).fclass)).then(|| this(object.cast()))
}

/// The object behind an argument, which must be of this type.
pub unsafe fn expect<'a, T: Object>(object: *mut T::Head) -> Result<&'a Arc<T>> {
    if downcast::<T>(object.cast()).is_none() {
        return refuse(FI_EINVAL, "an object is null or of the wrong class");
    }
    own(object)
}

/// Takes an object back from C.
pub unsafe fn withdraw<T: Object>(object: fid_t) {
    drop(Box::from_raw(object.cast::<Shell<T>>()));
}

unsafe extern "C" fn close<T: Object>(object: fid_t) -> c_int {
    if is_inherited::<T>(object.cast()) {
        return 0;
    }
    status(|| this::<T>(object.cast()).may_close().map(|()| withdraw::<T>(object)))
}

unsafe extern "C" fn bind<T: Object>(object: fid_t, other: fid_t, flags: u64) -> c_int {
    status(|| required(other).and_then(|_| own::<T>(object.cast())?.bind(other, flags)))
}

unsafe extern "C" fn control<T: Object>(object: fid_t, command: c_int, argument: *mut c_void) -> c_int {
    status(|| own::<T>(object.cast())?.control(object, command, argument))
}

declined! {
    fn extension(fid_t, *const c_char, u64, *mut *mut c_void, *mut c_void) -> c_int;
    fn set_extension(fid_t, *const c_char, u64, *mut c_void, *mut c_void) -> c_int;
    fn tostr(*const fid, *mut c_char, usize) -> c_int;
}
