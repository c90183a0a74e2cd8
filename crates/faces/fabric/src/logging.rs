//! `fi_log` and its kin, and the import of a caller's own log (`fi_open(3)`, "logging").

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::{LazyLock, PoisonError, RwLock};
use std::time::Instant;

use selvedge_base::settings::Settings;
use selvedge_fabric_provider::abi::*;
use selvedge_fabric_provider::discovery::{Provider, limits};
use tracing::Level;

use crate::{guard, text};

/// How long `fi_log_ready` keeps one place in the code quiet.
const INTERVAL_MS: u64 = 2000;

/// The caller's functions, from `fi_import_log` until it closes its object.
static IMPORTED: RwLock<Option<fi_ops_log>> = RwLock::new(None);

fn imported() -> Option<fi_ops_log> {
    *IMPORTED.read().unwrap_or_else(PoisonError::into_inner)
}

fn set_imported(ops: Option<fi_ops_log>) {
    *IMPORTED.write().unwrap_or_else(PoisonError::into_inner) = ops;
}

/// `fi_log_enabled`.
pub unsafe extern "C" fn enabled(provider: *const fi_provider, level: u32, subsystem: u32) -> c_int {
    if let Some(enabled) = imported().and_then(|ops| ops.enabled) {
        // SAFETY: the importer's function takes these arguments.
        return unsafe { enabled(provider, level, subsystem, 0) };
    }
    let level = match level {
        FI_LOG_WARN => Level::WARN,
        FI_LOG_TRACE | FI_LOG_INFO => Level::INFO,
        _ => Level::DEBUG,
    };
    guard(0, || Settings::process().log_level.is_some_and(|most| level <= most).into())
}

/// `fi_log_ready`.
pub unsafe extern "C" fn ready(provider: *const fi_provider, level: u32, subsystem: u32, next_time: *mut u64) -> c_int {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    // SAFETY: the pointers are the caller's, and the importer's function takes these arguments.
    unsafe {
        if let Some(ready) = imported().and_then(|ops| ops.ready) {
            return ready(provider, level, subsystem, 0, next_time);
        }
        let now = START.elapsed().as_millis() as u64;
        match next_time.as_mut() {
            Some(next_time) if enabled(provider, level, subsystem) != 0 && now >= *next_time => {
                *next_time = now + INTERVAL_MS;
                1
            }
            _ => 0,
        }
    }
}

/// `fi_log`, once `variadic.c` has formatted the message.
pub unsafe extern "C" fn log(
    provider: *const fi_provider,
    level: u32,
    subsystem: u32,
    function: *const c_char,
    line: c_int,
    message: *const c_char,
) {
    // SAFETY: each pointer is null or valid, and the importer's function takes these arguments.
    guard((), || unsafe {
        if let Some(log) = imported().and_then(|ops| ops.log) {
            return log(provider, level, subsystem, function, line, message);
        }
        Settings::process();
        let name = provider.as_ref().and_then(|provider| text(provider.name)).unwrap_or("core".into());
        let (function, message) = (text(function).unwrap_or_default(), text(message).unwrap_or_default());
        let entry = format!("{name}: {function}():{line}: {}", message.trim_end());
        match level {
            FI_LOG_WARN => tracing::warn!("{entry}"),
            FI_LOG_TRACE | FI_LOG_INFO => tracing::info!("{entry}"),
            _ => tracing::debug!("{entry}"),
        }
    })
}

/// Hands one of our own events to the imported log. False if there is none.
fn forward(level: Level, message: &str) -> bool {
    let Some(fi_ops_log { enabled, log: Some(log), .. }) = imported() else { return false };
    let level = match level {
        Level::ERROR | Level::WARN => FI_LOG_WARN,
        Level::INFO => FI_LOG_INFO,
        _ => FI_LOG_DEBUG,
    };
    let name = Provider::Selvedge.name().as_ptr();
    let provider = fi_provider { version: limits::VERSION, fi_version: API_VERSION, name, ..Default::default() };
    let message = CString::new(format!("{message}\n")).unwrap_or_default();
    // SAFETY: the importer's functions take these arguments, which outlive the calls.
    unsafe {
        if enabled.is_none_or(|enabled| enabled(&provider, level, FI_LOG_CORE, 0) != 0) {
            log(&provider, level, FI_LOG_CORE, name, 0, message.as_ptr());
        }
    }
    true
}

/// Opens the object to which a caller binds its log.
pub fn open(out: &mut fid_t, context: *mut c_void) -> c_int {
    if imported().is_some() {
        return -FI_EALREADY;
    }
    let head = fid { fclass: FI_CLASS_LOG, context, ops: &SERVICE };
    *out = Box::into_raw(Box::new(fid_logging { fid: head, ops: ptr::null() })).cast();
    0
}

static SERVICE: fi_ops = fi_ops { close: close_service, bind: import, ..IMPORT };

/// The table that the caller's own object gets.
const IMPORT: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: close_import,
    bind: no_bind,
    control: no_control,
    ops_open: no_ops_open,
    tostr: no_tostr,
    ops_set: no_ops_set,
};

unsafe extern "C" fn close_service(service: fid_t) -> c_int {
    // SAFETY: `open` made the box, and an object is closed once.
    drop(unsafe { Box::from_raw(service.cast::<fid_logging>()) });
    0
}

unsafe extern "C" fn import(_service: fid_t, theirs: fid_t, flags: u64) -> c_int {
    // SAFETY: an object of this class is a `fid_logging`, whose table holds at least its size.
    unsafe {
        if flags != 0 || theirs.is_null() || (*theirs).fclass != FI_CLASS_LOG {
            return -FI_EINVAL;
        }
        let ops = (*theirs.cast::<fid_logging>()).ops;
        if ops.is_null() || (*ops).size < size_of::<fi_ops_log>() {
            return -FI_EINVAL;
        }
        (*theirs).ops = &IMPORT;
        set_imported(Some(*ops));
    }
    selvedge_base::settings::redirect_log(forward);
    0
}

extern "C" fn close_import(_theirs: fid_t) -> c_int {
    set_imported(None);
    0
}

extern "C" fn no_bind(_: fid_t, _: fid_t, _: u64) -> c_int {
    -FI_ENOSYS
}

extern "C" fn no_control(_: fid_t, _: c_int, _: *mut c_void) -> c_int {
    -FI_ENOSYS
}

extern "C" fn no_ops_open(_: fid_t, _: *const c_char, _: u64, _: *mut *mut c_void, _: *mut c_void) -> c_int {
    -FI_ENOSYS
}

extern "C" fn no_tostr(_: *const fid, _: *mut c_char, _: usize) -> c_int {
    -FI_ENOSYS
}

extern "C" fn no_ops_set(_: fid_t, _: *const c_char, _: u64, _: *mut c_void, _: *mut c_void) -> c_int {
    -FI_ENOSYS
}
