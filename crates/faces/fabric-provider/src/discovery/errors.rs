//! Error numbers, and their text.

use std::ffi::{CStr, c_int};

use crate::abi::*;
use selvedge_base::error::Error;

/// The positive error number for a cause.
pub fn errno(error: Error) -> c_int {
    match error {
        Error::Busy => FI_EAGAIN,
        Error::Cancelled => FI_ECANCELED,
        Error::Truncated => FI_ETRUNC,
        Error::PeerDied => FI_ECONNRESET,
        Error::PeerClosed => FI_ENOTCONN,
        Error::NetworkSilent | Error::TimedOut => FI_ETIMEDOUT,
        _ if error.is_unreachable() => FI_EHOSTUNREACH,
        Error::Rejected => FI_ECONNREFUSED,
        Error::Refused(_) => FI_EREMOTEIO,
        Error::Malformed(_) => FI_EPROTO,
        Error::WrongKey => FI_EKEYREJECTED,
        Error::OutOfBounds | Error::NotAllowed => FI_EACCES,
        Error::KeyInUse => FI_ENOKEY,
        Error::Invalid(_) => FI_EINVAL,
        Error::TooLarge(_) => FI_EMSGSIZE,
        Error::OutOfMemory => FI_ENOMEM,
        // To a caller, `FI_EAGAIN` is a promise that polling helps.
        Error::System(_, number) if number != FI_EAGAIN => number,
        Error::Forked => FI_EOPBADSTATE,
        _ => FI_EIO,
    }
}

/// `fi_strerror`. The number may have either sign.
pub fn strerror(number: c_int) -> &'static CStr {
    match number.saturating_abs() {
        FI_ETOOSMALL => c"The buffer is too small",
        FI_EOPBADSTATE => c"The object's state does not allow the operation",
        FI_EAVAIL => c"An error entry is waiting",
        FI_EBADFLAGS => c"The flags are not supported",
        FI_ENOEQ => c"No event queue is bound",
        FI_EDOMAIN => c"The objects belong to different domains",
        FI_ENOCQ => c"No completion queue is bound",
        FI_ECRC => c"The checksum is wrong",
        FI_ETRUNC => c"The message was truncated",
        FI_ENOKEY => c"The key is not available",
        FI_ENOAV => c"No address vector is bound",
        FI_EOVERRUN => c"The queue was overrun",
        FI_ENORX => c"The receiver has no buffer posted",
        FI_ENOMR => c"No more memory can be registered",
        FI_EFIREWALLADDR => c"The address is behind a firewall",
        // SAFETY: for a number that it knows, the C library returns a string that lasts.
        number @ ..=libc::EHWPOISON if is_assigned(number) => unsafe { CStr::from_ptr(libc::strerror(number)) },
        _ => c"Unspecified error",
    }
}

/// Linux leaves two numbers unused.
fn is_assigned(number: c_int) -> bool {
    number != 41 && number != 58
}
