//! The caller's handles to objects that a call may free: a callback may close its endpoint or destroy its listener.

use std::ops::Deref;
use std::ptr::NonNull;
use std::rc::Rc;

use crate::abi::Opaque;

/// A pointer to an object in an `Rc`. A reference would have to stay valid for the whole of a call.
///
/// It is not used after a completion or a handler has run, nor is a reference from it held across one. Code that goes
/// on afterwards has the object [retained](Self::retained).
#[repr(transparent)]
pub struct Handle<T>(NonNull<T>);

required!(for<T> { Handle<T> });

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the type's contract.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Handle<T> {
    /// A reference that outlasts a callback. The worker must be held, since counting is not atomic.
    pub fn retained(self) -> Rc<T> {
        // SAFETY: the caller got the pointer from `to_caller`, and the object lives.
        unsafe {
            Rc::increment_strong_count(self.0.as_ptr());
            Rc::from_raw(self.0.as_ptr())
        }
    }
}

/// What the caller gets, and passes back as a [`Handle`].
pub fn to_caller<T>(object: &Rc<T>) -> Opaque {
    Rc::as_ptr(object).cast_mut().cast()
}
