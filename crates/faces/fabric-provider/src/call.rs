//! What every entry point does: check pointers, stop panics, and return an error number.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use crate::abi::*;
pub use selvedge_base::system::lock;
use selvedge_worker::Error;

/// A positive libfabric error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T = (), E = Errno> = std::result::Result<T, E>;

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        if error != Error::Busy {
            tracing::warn!("{error}");
        }
        Self(crate::discovery::errno(error))
    }
}

/// Fails with `number`, and logs the cause that a number cannot tell.
#[cold]
pub fn refuse<T>(number: c_int, cause: &str) -> Result<T> {
    tracing::warn!("{cause}");
    Err(Errno(number))
}

/// Runs a call that returns a count or a negative error.
///
/// On the fast path, `body` must be written in the entry point itself. A closure that several share is not inlined.
#[inline(always)]
pub fn counted(body: impl FnOnce() -> Result<usize>) -> isize {
    let numbered = || body().map_or_else(|Errno(number)| -number as isize, |count| count as isize);
    catch_unwind(AssertUnwindSafe(numbered)).unwrap_or(-FI_EOTHER as isize)
}

/// Runs a data transfer call, which returns zero or a negative error.
#[inline(always)]
pub fn posted(body: impl FnOnce() -> Result) -> isize {
    counted(|| body().map(|()| 0))
}

/// Runs a shortcut, which may give what its call returns.
#[inline(always)]
pub fn shortcut(body: impl FnOnce() -> Option<isize>) -> Option<isize> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Some(-FI_EOTHER as isize))
}

/// Runs a control call, which returns zero or a negative error.
pub fn status(body: impl FnOnce() -> Result) -> c_int {
    posted(body) as c_int
}

#[inline]
pub unsafe fn required<'a, T>(argument: *const T) -> Result<&'a T> {
    present(argument.as_ref())
}

#[inline]
pub fn present<T>(argument: Option<T>) -> Result<T> {
    argument.map_or_else(|| refuse(FI_EINVAL, "a required argument is null"), Ok)
}

pub unsafe fn required_mut<'a, T>(argument: *mut T) -> Result<&'a mut T> {
    present(argument.as_mut())
}

/// An array of at most `limit` items, which may be null if it is empty.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, count: usize, limit: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if count > limit => refuse(FI_EINVAL, "an array is longer than its limit"),
        _ if first.is_null() => refuse(FI_EINVAL, "an array is null"),
        _ => Ok(slice::from_raw_parts(first, count)),
    }
}

pub unsafe fn text<'a>(argument: *const c_char) -> Result<Option<&'a str>> {
    let text = (!argument.is_null()).then(|| CStr::from_ptr(argument).to_str()).transpose();
    text.or_else(|_| refuse(FI_EINVAL, "a name is not UTF-8"))
}

/// Copies as much of `bytes` as fits in `*len`, sets `*len` to their length, and fails if some did not fit.
pub unsafe fn copy_out(bytes: &[u8], to: *mut c_void, len: *mut usize) -> Result {
    let room = std::mem::replace(required_mut(len)?, bytes.len());
    if room > 0 {
        ptr::copy(bytes.as_ptr(), required_mut(to.cast())?, room.min(bytes.len()));
    }
    if room < bytes.len() { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
}

/// Copies as much of `text` as fits before a terminating zero. `to` is not null, and `room` is not zero.
pub unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) {
    let len = text.len().min(room - 1);
    ptr::copy(text.as_ptr(), to.cast(), len);
    to.add(len).write(0);
}

/// Defines entry points for the calls that we do not offer.
macro_rules! declined {
    ($(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)*) => {$(
        unsafe extern "C" fn $name($(_: $argument),*) -> $result {
            -FI_ENOSYS as $result
        }
    )*};
}
pub(crate) use declined;
