//! The library's objects, and its ways to fail.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};
use selvedge_base::error::{Error, Result};

use crate::pins::MEMLOCK;

/// An object of the library, destroyed when this is dropped. Its holder keeps what it depends on for longer.
pub(crate) struct Owned<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: the library's objects may be used from any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that returns null and sets `errno` if it fails.
    ///
    /// # Safety
    /// `destroy` must be the call that ends the object.
    pub unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        purpose: &'static str,
    ) -> Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(|| explain(io::Error::last_os_error(), purpose))?;
        Ok(Self { pointer, destroy })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and is not used again.
        let code = unsafe { (self.destroy)(self.get()) };
        if code != 0 {
            selvedge_base::fault!("a {} could not be destroyed: error {code}", std::any::type_name::<T>());
        }
    }
}

/// Takes the result of a call that returns an `errno`.
pub(crate) fn check(code: c_int, purpose: &'static str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::System(purpose, code.abs())) }
}

fn explain(error: io::Error, purpose: &'static str) -> Error {
    let limited = getrlimit(Resource::Memlock).current.is_some();
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) if limited => MEMLOCK,
        _ => Error::system(purpose)(error),
    }
}
