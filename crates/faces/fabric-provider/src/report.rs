//! What an error entry says beyond its number, for completion queues and event queues alike.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::ptr;
use std::sync::Mutex;

use crate::abi::*;
use crate::discovery::{errno, limits::MAX_ERR_DATA};
use selvedge_worker::Error;

use crate::call::*;

/// Set in `prov_errno` if `err_data` is text.
const DESCRIBED: c_int = 1 << 16;

pub struct Report {
    pub err: c_int,
    pub prov_errno: c_int,
    data: Vec<u8>,
}

impl Report {
    /// An error whose `err_data`, if any, is laid down by the man page.
    pub fn with_data(err: c_int, data: Vec<u8>) -> Self {
        Self { err, prov_errno: err, data }
    }

    pub fn new(error: Error, peer: Option<SocketAddr>) -> Self {
        let err = errno(error);
        // These are everyday outcomes, for which callers often leave `err_data` uninitialised.
        if matches!(error, Error::Cancelled | Error::Truncated) {
            return Self::with_data(err, Vec::new());
        }
        let text = peer.map_or_else(|| error.to_string(), |peer| format!("peer {peer}: {error}"));
        tracing::warn!("{text}");
        Self { err, prov_errno: err | DESCRIBED, data: [text.as_bytes(), &[0]].concat() }
    }
}

/// Lends `err_data` to callers that bring no buffer. It never moves, since they may hand it back as their own.
#[derive(Default)]
pub struct ErrorBuffer(Mutex<Vec<u8>>);

impl ErrorBuffer {
    /// Gives the caller a report's data, and returns its `prov_errno`.
    ///
    /// # Safety
    /// Unless `size` is zero, `data` is null or has room for `size` bytes.
    pub unsafe fn deliver(&self, report: &Report, data: &mut *mut c_void, size: &mut usize) -> c_int {
        let mut own = lock(&self.0);
        if *size == 0 || data.is_null() || *data == own.as_mut_ptr().cast() {
            own.resize(MAX_ERR_DATA, 0);
            *data = if report.data.is_empty() { ptr::null_mut() } else { own.as_mut_ptr().cast() };
            *size = MAX_ERR_DATA;
        }
        *size = report.data.len().min(*size);
        if report.prov_errno & DESCRIBED != 0 {
            // SAFETY: the buffer has room for `size` bytes, which is not zero, since text has its terminator.
            unsafe { copy_text(&report.data, data.cast(), *size) };
        } else if *size > 0 {
            // SAFETY: both have at least `size` bytes.
            unsafe { ptr::copy(report.data.as_ptr(), data.cast(), *size) };
        }
        report.prov_errno
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`.
pub unsafe extern "C" fn strerror<Head>(
    _queue: *mut Head,
    prov_errno: c_int,
    err_data: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let text = match prov_errno {
        ..0 => crate::discovery::strerror(FI_EOTHER),
        // SAFETY: with this mark, `err_data` is the text that `deliver` gave.
        _ if prov_errno & DESCRIBED != 0 && !err_data.is_null() => unsafe { CStr::from_ptr(err_data.cast()) },
        _ => crate::discovery::strerror(prov_errno & !DESCRIBED),
    };
    if buffer.is_null() || len == 0 {
        return text.as_ptr();
    }
    // The buffer may be the one that holds `err_data`.
    let text = text.to_owned();
    // SAFETY: the buffer has `len` bytes.
    unsafe { copy_text(text.to_bytes(), buffer, len) };
    buffer
}
