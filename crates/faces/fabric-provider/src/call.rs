//! What every entry point does: check pointers, stop panics, and return an error number.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::slice;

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

/// # Safety
/// `argument` is null, or readable and unchanged for `'a`.
#[inline]
pub unsafe fn required<'a, T>(argument: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    present(unsafe { argument.as_ref() })
}

#[inline]
pub fn present<T>(argument: Option<T>) -> Result<T> {
    argument.map_or_else(|| refuse(FI_EINVAL, "a required argument is null"), Ok)
}

/// # Safety
/// `argument` is null, or writable and otherwise unused for `'a`.
pub unsafe fn required_mut<'a, T>(argument: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    present(unsafe { argument.as_mut() })
}

/// For an argument that no reference may cover, since its size varies.
pub fn non_null<T>(argument: *const T) -> Result<NonNull<T>> {
    present(NonNull::new(argument.cast_mut()))
}

/// An array of at most `limit` items, which may be null if it is empty.
///
/// # Safety
/// Unless `count` is zero or above `limit`, `first` is null or has that many items, unchanged for `'a`.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, count: usize, limit: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if count > limit => refuse(FI_EINVAL, "an array is longer than its limit"),
        _ if first.is_null() => refuse(FI_EINVAL, "an array is null"),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts(first, count) }),
    }
}

/// As [`array`], for one that the call fills.
///
/// # Safety
/// Unless `count` is zero or above `limit`, `first` is null or has room for that many items, otherwise unused for `'a`.
pub unsafe fn array_out<'a, T>(first: *mut T, count: usize, limit: usize) -> Result<&'a mut [MaybeUninit<T>]> {
    let first = first.cast::<MaybeUninit<T>>();
    // SAFETY: the caller's promise, and `array` refuses null unless there are no items.
    unsafe {
        Ok(if array(first, count, limit)?.is_empty() { &mut [] } else { slice::from_raw_parts_mut(first, count) })
    }
}

/// # Safety
/// `argument` is null, or a C string that is unchanged for `'a`.
pub unsafe fn text<'a>(argument: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!argument.is_null()).then(|| unsafe { CStr::from_ptr(argument) }.to_str()).transpose();
    text.or_else(|_| refuse(FI_EINVAL, "a name is not UTF-8"))
}

/// A caller's buffer for a result, with a length that goes in as the room and comes out as the need.
pub struct OutBuffer<'a> {
    to: *mut c_void,
    len: *mut usize,
    call: PhantomData<&'a mut [u8]>,
}

impl OutBuffer<'_> {
    /// # Safety
    /// While the result lasts, `len` is null or valid, and `to` is null or has room for `*len` bytes.
    pub unsafe fn new(to: *mut c_void, len: *mut usize) -> Self {
        Self { to, len, call: PhantomData }
    }

    /// Copies as much of `bytes` as fits, gives their length, and fails if some did not fit.
    pub fn fill(self, bytes: &[u8]) -> Result {
        // SAFETY: the promise of `new`, for `len`.
        let room = std::mem::replace(unsafe { required_mut(self.len) }?, bytes.len());
        if room > 0 {
            let to = non_null(self.to)?.cast().as_ptr();
            // SAFETY: the promise of `new`, for `to`.
            unsafe { ptr::copy(bytes.as_ptr(), to, room.min(bytes.len())) };
        }
        if room < bytes.len() { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
    }
}

/// Copies as much of `text` as fits before a terminating zero.
///
/// # Safety
/// `to` has `room` writable bytes, at least one, apart from `text`.
pub unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) {
    let len = text.len().min(room - 1);
    // SAFETY: `len` is below `room`.
    unsafe {
        ptr::copy(text.as_ptr(), to.cast(), len);
        to.add(len).write(0);
    }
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
