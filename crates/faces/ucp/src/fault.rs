//! Why a call failed, and the status that says so.

use std::fmt;

use crate::abi::*;
use selvedge_base::error::Error;

pub type Status = ucs_status_t;
pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Engine(Error),
    /// The named argument is null.
    Null(&'static str),
    Call(Status, &'static str),
}

pub fn invalid(cause: &'static str) -> Fault {
    Fault::Call(UCS_ERR_INVALID_PARAM, cause)
}

pub fn unsupported(cause: &'static str) -> Fault {
    Fault::Call(UCS_ERR_UNSUPPORTED, cause)
}

impl Fault {
    pub fn status(self) -> Status {
        match self {
            Self::Engine(error) => status_of(error),
            Self::Null(_) => UCS_ERR_INVALID_PARAM,
            Self::Call(status, _) => status,
        }
    }

    /// Logs the failure of `function`, and returns its status.
    #[cold]
    #[inline(never)]
    pub fn report(self, function: &str) -> Status {
        match self.status() {
            // The caller asked whether there was room.
            UCS_ERR_NO_RESOURCE => tracing::trace!("{function}: {self}"),
            _ => tracing::error!("{function}: {self}"),
        }
        self.status()
    }
}

impl From<Error> for Fault {
    #[inline]
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Engine(error) => error.fmt(out),
            Self::Null(name) => write!(out, "`{name}` is null"),
            Self::Call(_, cause) => out.write_str(cause),
        }
    }
}

#[cold]
#[inline(never)]
pub fn status_of(error: Error) -> Status {
    match error {
        Error::Busy => UCS_ERR_NO_RESOURCE,
        Error::Cancelled => UCS_ERR_CANCELED,
        Error::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        Error::PeerDied | Error::PeerClosed | Error::Malformed(_) => UCS_ERR_CONNECTION_RESET,
        Error::NetworkSilent => UCS_ERR_ENDPOINT_TIMEOUT,
        _ if error.is_unreachable() => UCS_ERR_UNREACHABLE,
        Error::Rejected => UCS_ERR_REJECTED,
        // The code is the peer's word, and must not pass for success or for a pointer.
        Error::Refused(code) => {
            Status::try_from(code).ok().filter(|code| (UCS_ERR_LAST..0).contains(code)).unwrap_or(UCS_ERR_REJECTED)
        }
        Error::WrongKey | Error::NotAllowed | Error::Invalid(_) | Error::Forked => UCS_ERR_INVALID_PARAM,
        Error::OutOfBounds => UCS_ERR_OUT_OF_RANGE,
        Error::KeyInUse => UCS_ERR_ALREADY_EXISTS,
        Error::TooLarge(_) => UCS_ERR_EXCEEDS_LIMIT,
        Error::OutOfMemory | Error::System(_, libc::ENOMEM) => UCS_ERR_NO_MEMORY,
        Error::System(_, libc::EADDRINUSE) => UCS_ERR_BUSY,
        Error::System(_, libc::EADDRNOTAVAIL) => UCS_ERR_INVALID_ADDR,
        Error::TimedOut => UCS_ERR_TIMED_OUT,
        _ => UCS_ERR_IO_ERROR,
    }
}

#[inline(always)]
pub fn outcome_of(result: selvedge_base::error::Result<()>) -> Status {
    match result {
        Ok(()) => UCS_OK,
        Err(error) => status_of(error),
    }
}
