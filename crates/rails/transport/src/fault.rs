//! The failures that end a rail or a link.

use std::fmt;

use rustix::io::Errno;
use selvedge_base::error::Error;

/// Why a link ends when the kernel cannot reach a caller's buffer. A frame is then half done, and cannot be finished.
pub(crate) const BAD_SOURCE: Error = Error::System("sending from a bad buffer", libc::EFAULT);
pub(crate) const BAD_TARGET: Error = Error::System("receiving into a bad buffer", libc::EFAULT);

/// Why a rail has gone, though its peer may live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    /// The peer's kernel closed it in good order.
    HungUp,
    Broken(Errno),
    Silent,
    Device(Error),
}

/// What a failure ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Rail(Loss),
    Link(Error),
}

impl From<Errno> for Loss {
    fn from(error: Errno) -> Self {
        match error {
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN => Self::Silent,
            _ => Self::Broken(error),
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::HungUp => out.write_str("the peer hung up"),
            Self::Broken(Errno::CONNRESET | Errno::PIPE | Errno::CONNABORTED) => out.write_str("it had been reset"),
            Self::Broken(error) => error.fmt(out),
            Self::Silent => out.write_str("the network had gone silent"),
            Self::Device(error) => error.fmt(out),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}
