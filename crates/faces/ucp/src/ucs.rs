//! The two functions of UCX's `libucs` that programs reach through `libucp`, without linking to `libucs` themselves.
//! Where that library is loaded too, ours come first, so they must serve its callers as well.

use std::ffi::{CStr, c_char};

use crate::abi::*;

use crate::fault::Status;

/// Callers search these texts, so they are part of the interface.
fn describe(status: Status) -> &'static CStr {
    match status {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"Operation in progress",
        UCS_ERR_NO_MESSAGE => c"No pending message",
        UCS_ERR_NO_RESOURCE => c"No resources are available to initiate the operation",
        UCS_ERR_IO_ERROR => c"Input/output error",
        UCS_ERR_NO_MEMORY => c"Out of memory",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"Destination is unreachable",
        UCS_ERR_INVALID_ADDR => c"Address not valid",
        UCS_ERR_NOT_IMPLEMENTED => c"Function not implemented",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_NO_PROGRESS => c"No progress",
        UCS_ERR_BUFFER_TOO_SMALL => c"Provided buffer is too small",
        UCS_ERR_NO_ELEM => c"No such element",
        UCS_ERR_SOME_CONNECTS_FAILED => c"Failed to connect some of the requested endpoints",
        UCS_ERR_NO_DEVICE => c"No such device",
        UCS_ERR_BUSY => c"Device is busy",
        UCS_ERR_CANCELED => c"Request canceled",
        UCS_ERR_SHMEM_SEGMENT => c"Shared memory error",
        UCS_ERR_ALREADY_EXISTS => c"Element already exists",
        UCS_ERR_OUT_OF_RANGE => c"Index out of range",
        UCS_ERR_TIMED_OUT => c"Operation timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"User-defined limit was reached",
        UCS_ERR_UNSUPPORTED => c"Unsupported operation",
        UCS_ERR_REJECTED => c"Operation rejected by remote peer",
        UCS_ERR_NOT_CONNECTED => c"Endpoint is not connected",
        UCS_ERR_CONNECTION_RESET => c"Connection reset by remote peer",
        UCS_ERR_ENDPOINT_TIMEOUT => c"Endpoint timeout",
        _ => c"Unknown error",
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: Status) -> *const c_char {
    describe(status).as_ptr()
}

/// For `log.c`, whose declaration keeps it out of the library's exports.
#[unsafe(no_mangle)]
unsafe extern "C" fn selvedge_ucs_say(text: *const c_char) {
    // SAFETY: `log.c` passes a string.
    selvedge_base::system::files::say(&unsafe { CStr::from_ptr(text) }.to_string_lossy());
}

unsafe extern "C" {
    // In `log.c`. Rust only jumps to it.
    fn selvedge_ucs_log();
}

/// Stable Rust can neither define a variadic function nor export one of C's, but a jump leaves the arguments in place.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("jmp {}", sym selvedge_ucs_log);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b {}", sym selvedge_ucs_log);
}
