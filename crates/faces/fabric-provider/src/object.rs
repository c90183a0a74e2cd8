//! How a Rust value becomes a `struct fid`, and is found again behind one.

use std::ffi::{c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;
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

    /// `fi_*_bind`.
    fn bind(self: &Arc<Self>, _other: AnyObject, _flags: u64) -> Result {
        Err(Errno(FI_ENOSYS))
    }

    /// `fi_control`. `own` is the object's own `fid`.
    ///
    /// # Safety
    /// `argument` is null, or what the man page asks for with this command.
    unsafe fn control(self: &Arc<Self>, _own: AnyObject, _command: c_int, _argument: *mut c_void) -> Result {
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
///
/// # Safety
/// `head` was [published](publish) with a `T`, and is not closed or [withdrawn](withdraw) during `'a`.
#[inline(always)]
pub unsafe fn this<'a, T: Object>(head: *mut T::Head) -> &'a Arc<T> {
    // SAFETY: the caller's promise.
    unsafe { &(*head.cast::<Shell<T>>()).body }
}

/// Whether the object was opened before a `fork`. Threads that this process does not have may hold its locks.
///
/// # Safety
/// As [`this`].
unsafe fn is_inherited<T: Object>(head: *mut T::Head) -> bool {
    // SAFETY: the caller's promise.
    unsafe { (*head.cast::<Shell<T>>()).life != process::life() }
}

/// As [`this`], for a call that takes a lock outside any worker. It fails if the object is inherited.
///
/// # Safety
/// As [`this`].
pub unsafe fn own<'a, T: Object>(head: *mut T::Head) -> Result<&'a Arc<T>> {
    // SAFETY: the caller's promise.
    unsafe { if is_inherited::<T>(head) { Err(Error::Forked.into()) } else { Ok(this(head)) } }
}

/// An argument that is null or an open object of any class.
#[derive(Clone, Copy)]
pub struct AnyObject<'a>(Option<NonNull<fid>>, PhantomData<&'a ()>);

impl<'a> AnyObject<'a> {
    /// # Safety
    /// `object` is null, or stays open for `'a`. If its class is among an [`Object`]'s, it was published as that.
    pub unsafe fn new(object: fid_t) -> Self {
        Self(NonNull::new(object), PhantomData)
    }

    pub fn is_null(self) -> bool {
        self.0.is_none()
    }

    pub fn class(self) -> Result<usize> {
        // SAFETY: the object is open.
        present(self.0).map(|object| unsafe { (*object.as_ptr()).fclass })
    }

    pub fn context(self) -> Result<*mut c_void> {
        // SAFETY: the object is open.
        present(self.0).map(|object| unsafe { (*object.as_ptr()).context })
    }

    /// The object, if it is of this type.
    pub fn downcast<T: Object>(self) -> Option<&'a Arc<T>> {
        let object = self.0?.as_ptr();
        // SAFETY: the object is open, and its class tells its type.
        unsafe { T::CLASSES.contains(&(*object).fclass).then(|| this(object.cast())) }
    }

    /// The object, which must be of this type and not inherited.
    pub fn expect<T: Object>(self) -> Result<&'a Arc<T>> {
        match self.0.filter(|_| self.downcast::<T>().is_some()) {
            // SAFETY: the object is open, and a `T`.
            Some(object) => unsafe { own(object.as_ptr().cast()) },
            None => refuse(FI_EINVAL, "an object is null or of the wrong class"),
        }
    }
}

/// The object behind an argument, which must be of this type.
///
/// # Safety
/// As [`AnyObject::new`].
pub unsafe fn expect<'a, T: Object>(object: *mut T::Head) -> Result<&'a Arc<T>> {
    // SAFETY: the caller's promise.
    unsafe { AnyObject::new(object.cast()) }.expect()
}

/// Takes an object back from C.
///
/// # Safety
/// `object` was [published](publish) with a `T`. Nothing uses it again, nor a reference that [`this`] gave for it.
pub unsafe fn withdraw<T: Object>(object: fid_t) {
    // SAFETY: `publish` made the box, and the caller is its last user.
    drop(unsafe { Box::from_raw(object.cast::<Shell<T>>()) });
}

unsafe extern "C" fn close<T: Object>(object: fid_t) -> c_int {
    // SAFETY: the object's table led here.
    if unsafe { is_inherited::<T>(object.cast()) } {
        return 0;
    }
    status(|| {
        // SAFETY: the object's table led here, and the reference ends with this statement.
        unsafe { this::<T>(object.cast()) }.may_close()?;
        // SAFETY: the caller gives the object up.
        unsafe { withdraw::<T>(object) };
        Ok(())
    })
}

unsafe extern "C" fn bind<T: Object>(object: fid_t, other: fid_t, flags: u64) -> c_int {
    status(|| {
        non_null(other)?;
        // SAFETY: the object's table led here, and the other is open.
        let (object, other) = unsafe { (own::<T>(object.cast())?, AnyObject::new(other)) };
        object.bind(other, flags)
    })
}

unsafe extern "C" fn control<T: Object>(object: fid_t, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the object's table led here, and the argument suits the command.
    status(|| unsafe { own::<T>(object.cast())?.control(AnyObject::new(object), command, argument) })
}

declined! {
    fn extension(fid_t, *const c_char, u64, *mut *mut c_void, *mut c_void) -> c_int;
    fn set_extension(fid_t, *const c_char, u64, *mut c_void, *mut c_void) -> c_int;
    fn tostr(*const fid, *mut c_char, usize) -> c_int;
}
