//! The C boundary: how functions are declared, and the types in which their pointers arrive.

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use crate::abi::*;

use crate::fault::{Fault, Result, Status};

/// Declares exported functions. A body sees checked [`Argument`]s, and returns a `Result` of the C return type.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $answer:ty)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: <$type as $crate::export::Argument>::Raw),*) $(-> $answer)? {
            $crate::export::guard(stringify!($name), #[inline(always)] || {
                // SAFETY: `ucp.h` asks of each argument what its type here needs.
                $(let $argument: $type = unsafe { $crate::export::Argument::check($argument, stringify!($argument)) }?;)*
                $body
            })
        }
    )*};
}

/// As `exports`, for functions that first try a shortcut. That gives an `Option` of the C return type, and has done
/// nothing if it gives none. If it makes no call, the function needs no stack of its own.
macro_rules! exports_with_shortcuts {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $answer:ty $shortcut:block else $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: <$type as $crate::export::Argument>::Raw),*) -> $answer {
            #[inline(never)]
            unsafe extern "C" fn general($($argument: <$type as $crate::export::Argument>::Raw),*) -> $answer {
                $crate::export::guard(stringify!($name), #[inline(always)] || {
                    // SAFETY: `ucp.h` asks of each argument what its type here needs.
                    $(let $argument: $type = unsafe { $crate::export::Argument::check($argument, stringify!($argument)) }?;)*
                    $body
                })
            }
            let answer = $crate::export::guard_shortcut(#[inline(always)] || {
                // SAFETY: as above.
                $(let $argument: $type = unsafe { $crate::export::Argument::check($argument, "") }.ok()?;)*
                $shortcut
            });
            // SAFETY: it gets what we got.
            answer.unwrap_or_else(#[inline(always)] || unsafe { general($($argument),*) })
        }
    )*};
}

/// A field of a [`Record`], if its mask has the bit.
macro_rules! given {
    ($record:ident.$field:ident, $bit:expr) => {
        // SAFETY: a field that the mask names exists and is filled.
        $record.has($bit).then(|| unsafe { (*$record.as_ptr()).$field })
    };
}

/// Fills a field of a [`Record`], if its mask has the bit.
macro_rules! answer {
    ($record:ident.$field:ident, $bit:expr, $value:expr) => {
        if $record.has($bit) {
            let value = $value;
            // SAFETY: a field that the mask names exists.
            unsafe { (&raw mut (*$record.as_ptr()).$field).write(value) };
        }
    };
}

/// Runs the body of `function`, and turns a fault or a panic into what it returns.
#[inline(always)]
pub fn guard<A: Answer>(function: &'static str, body: impl FnOnce() -> Result<A>) -> A {
    let body = AssertUnwindSafe(|| body().unwrap_or_else(|fault| A::failed(fault.report(function))));
    catch_unwind(body).unwrap_or_else(|_| A::failed(UCS_ERR_IO_ERROR))
}

/// Runs a shortcut, and turns a panic into what its function returns.
#[inline(always)]
pub fn guard_shortcut<A: Answer>(shortcut: impl FnOnce() -> Option<A>) -> Option<A> {
    catch_unwind(AssertUnwindSafe(shortcut)).unwrap_or_else(|_| Some(A::failed(UCS_ERR_IO_ERROR)))
}

/// A return type, and how it tells of a failure.
pub trait Answer {
    fn failed(status: Status) -> Self;
}

macro_rules! answers {
    ($($type:ty => |$status:pat_param| $value:expr,)*) => {$(
        impl Answer for $type {
            #[inline(always)]
            fn failed($status: Status) -> Self {
                $value
            }
        }
    )*};
}

answers! {
    () => |_| (),
    Status => |status| status,
    isize => |status| status.into(),
    Reply => |status| Reply::status(status),
    ucs_status_ptr_t => |status| Reply::status(status).0,
    // Counts, truth values and handles have no room for a status.
    u32 => |_| 0,
    u64 => |_| 0,
    *const c_char => |_| ptr::null(),
}

/// `ucs_status_ptr_t`: null for "done", a status in the highest addresses, or a request.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Reply(ucs_status_ptr_t);

impl Reply {
    pub const DONE: Self = Self(ptr::null_mut());

    #[inline(always)]
    pub fn status(status: Status) -> Self {
        Self(ptr::without_provenance_mut(status as usize))
    }

    /// # Safety
    /// `handle` must be that of a request, which nobody frees while the reply is used.
    #[inline(always)]
    pub unsafe fn request(handle: Opaque) -> Self {
        Self(handle)
    }

    #[inline(always)]
    pub fn as_ptr(self) -> Opaque {
        self.0
    }

    /// The status, which for a request is "in progress".
    #[inline(always)]
    pub fn as_status(self) -> Status {
        let status = self.0.addr() as isize;
        if (UCS_ERR_LAST.into()..=0).contains(&status) { status as Status } else { UCS_INPROGRESS }
    }
}

/// The type of an exported function's argument.
pub trait Argument: Sized {
    /// How C passes it.
    type Raw;

    /// # Safety
    /// A pointer must be null, or valid as the type describes for as long as the value is used.
    unsafe fn check(raw: Self::Raw, name: &'static str) -> Result<Self>;
}

macro_rules! unchecked {
    ($($(for<$parameter:ident>)? { $type:ty })*) => {$(
        impl$(<$parameter>)? Argument for $type {
            type Raw = Self;

            #[inline(always)]
            unsafe fn check(raw: Self, _: &'static str) -> Result<Self> {
                Ok(raw)
            }
        }
    )*};
}

unchecked!({ u16 } { i32 } { u32 } { u64 } { usize } for<T> { *const T } for<T> { *mut T } for<T> { Option<T> });

/// Makes pointer types into arguments that must not be null.
macro_rules! required {
    ($($(for<$parameter:ident>)? { $type:ty })*) => {$(
        impl$(<$parameter>)? $crate::export::Argument for $type {
            type Raw = Option<Self>;

            #[inline(always)]
            unsafe fn check(raw: Option<Self>, name: &'static str) -> $crate::fault::Result<Self> {
                raw.ok_or($crate::fault::Fault::Null(name))
            }
        }
    )*};
}

required!(for<T> { &T } for<T> { &mut T } for<T> { Box<T> } for<T> { NonNull<T> });
required!(for<T> { Record<T> } for<T> { Out<T> } { Text });

/// A struct of the caller's that starts with a 64-bit field mask. It exists only as far as the mask says.
#[repr(transparent)]
pub struct Record<T>(NonNull<T>);

impl<T> Record<T> {
    /// # Safety
    /// `record` must be null, or valid as the type describes.
    pub unsafe fn new(record: *const T) -> Option<Self> {
        NonNull::new(record.cast_mut()).map(Self)
    }

    pub fn has(&self, bit: u64) -> bool {
        // SAFETY: the struct starts with its mask.
        unsafe { self.0.cast::<u64>().read() & bit != 0 }
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// A place of the caller's for a result.
#[repr(transparent)]
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: the place is writable.
        unsafe { self.0.write(value) }
    }
}

/// A C string of the caller's.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(NonNull<c_char>);

impl Text {
    pub fn read(self) -> String {
        // SAFETY: the string is terminated.
        unsafe { CStr::from_ptr(self.0.as_ptr()) }.to_string_lossy().into_owned()
    }
}

/// The name of a context, worker or endpoint: as much of `wanted` as fits, or else `fallback`.
///
/// # Safety
/// `wanted` must be null or a C string.
pub unsafe fn entity_name(wanted: Option<*const c_char>, fallback: impl FnOnce() -> String) -> String {
    let wanted = wanted.and_then(|name| NonNull::new(name.cast_mut()));
    let mut name = wanted.map_or_else(fallback, |name| Text(name).read());
    name.truncate(name.floor_char_boundary(UCP_ENTITY_NAME_MAX - 1));
    name
}

pub fn name_field(name: &str) -> EntityName {
    std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |&byte| byte as c_char))
}

/// `len` bytes of the caller's.
///
/// # Safety
/// Unless `start` is null, they must be readable while the slice is used.
#[inline(always)]
pub unsafe fn bytes<'a>(start: *const c_void, len: usize, name: &'static str) -> Result<&'a [u8]> {
    match (start.is_null(), len) {
        // SAFETY: the caller's promise.
        (false, _) => Ok(unsafe { std::slice::from_raw_parts(start.cast(), len) }),
        (true, 0) => Ok(&[]),
        (true, _) => Err(Fault::Null(name)),
    }
}
