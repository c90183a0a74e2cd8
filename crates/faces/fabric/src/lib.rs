//! Selvedge as `libfabric.so.1`: the exported functions. Everything else is reached through the objects' tables.

mod calls;
mod exports;
mod logging;
mod params;
mod print;

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs the body of an entry point, and turns a panic into `failure`.
fn guard<T>(failure: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(failure)
}

/// # Safety
/// `at` is null, or a C string that outlives the result.
unsafe fn text<'a>(at: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!at.is_null()).then(|| unsafe { CStr::from_ptr(at) }.to_string_lossy())
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = selvedge_base::system::strict::check_at_exit;
