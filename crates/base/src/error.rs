//! Why an operation failed. One type serves every layer, and making one allocates nothing.

/// The result of a call that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// The cause of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing was accepted. Make progress and try again.
    #[error("there is no room now")]
    Busy,
    /// The caller withdrew the operation, or closed what it belonged to.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The buffer holds the start of a longer message.
    #[error("the message is longer than the buffer")]
    Truncated,
    /// The peer's process ended, or its connection broke.
    #[error("the peer died")]
    PeerDied,
    /// The peer said goodbye.
    #[error("the peer closed its endpoint")]
    PeerClosed,
    /// The peer's kernel stopped answering.
    #[error("the network to the peer went silent")]
    NetworkSilent,
    /// Another endpoint answers at the peer's address, so the peer is dead for good.
    #[error("the peer is unreachable: the endpoint has gone, and another has its port")]
    PeerReplaced,
    /// Every address of the peer refuses calls. A firewall does that too, so it may be tried afresh.
    #[error("the peer is unreachable: nobody listens at its address, or a firewall refuses")]
    NobodyListens,
    /// Tries to make a link failed for the whole network time-out, lately for this cause. It may be tried afresh.
    #[error("the peer is unreachable: {0}")]
    NoAnswer(&'static str),
    /// No link can be made, and trying again would not help.
    #[error("the peer is unreachable: {0}")]
    Unreachable(&'static str),
    /// The listener turned a connection down.
    #[error("the connection was rejected")]
    Rejected,
    /// The receiver turned a message down, with a code of its own.
    #[error("the receiver refused the message with code {0}")]
    Refused(i32),
    /// The peer sent bytes that break the protocol.
    #[error("the peer sent a malformed frame: {0}")]
    Malformed(&'static str),
    /// No region has the key.
    #[error("the target has no region with this key")]
    WrongKey,
    /// The range is not inside the region.
    #[error("the range lies outside the target's region")]
    OutOfBounds,
    /// The region does not grant the access.
    #[error("the target's region does not allow this access")]
    NotAllowed,
    /// Another region has the key.
    #[error("another region has this key")]
    KeyInUse,
    /// An argument is wrong.
    #[error("{0}")]
    Invalid(&'static str),
    /// A size is above its limit.
    #[error("{0}")]
    TooLarge(&'static str),
    /// A device or its driver failed.
    #[error("device error: {0}")]
    Device(&'static str),
    /// Memory could not be allocated.
    #[error("out of memory")]
    OutOfMemory,
    /// A system call failed: what it was for, and `errno`.
    #[error("{}: {}", .0, std::io::Error::from_raw_os_error(*.1))]
    System(&'static str, i32),
    /// The object belongs to the parent of this process.
    #[error("the object was inherited through fork")]
    Forked,
    /// A wait ran out of time.
    #[error("timed out")]
    TimedOut,
}

impl From<Error> for std::io::Error {
    /// The result has the nearest kind, and the error itself inside.
    fn from(error: Error) -> Self {
        use std::io::ErrorKind as Kind;
        let kind = match error {
            Error::Busy => Kind::WouldBlock,
            Error::TimedOut | Error::NetworkSilent | Error::NoAnswer(_) => Kind::TimedOut,
            Error::PeerDied | Error::PeerReplaced => Kind::ConnectionReset,
            Error::PeerClosed => Kind::ConnectionAborted,
            Error::NobodyListens | Error::Rejected => Kind::ConnectionRefused,
            Error::Unreachable(_) => Kind::HostUnreachable,
            Error::Truncated | Error::Malformed(_) => Kind::InvalidData,
            Error::WrongKey => Kind::NotFound,
            Error::NotAllowed => Kind::PermissionDenied,
            Error::KeyInUse => Kind::AlreadyExists,
            Error::OutOfBounds | Error::Invalid(_) | Error::TooLarge(_) => Kind::InvalidInput,
            Error::OutOfMemory => Kind::OutOfMemory,
            Error::System(_, errno) => Self::from_raw_os_error(errno).kind(),
            Error::Cancelled | Error::Refused(_) | Error::Device(_) | Error::Forked => Kind::Other,
        };
        Self::new(kind, error)
    }
}

impl Error {
    /// Whether the error tells of a peer that is gone, rather than of one operation.
    pub fn is_peer_failure(self) -> bool {
        use Error::*;
        self.is_unreachable() || matches!(self, PeerDied | PeerClosed | NetworkSilent | Rejected | Malformed(_))
    }

    /// Whether no link could be made, for any cause.
    pub fn is_unreachable(self) -> bool {
        matches!(self, Self::PeerReplaced | Self::NobodyListens | Self::NoAnswer(_) | Self::Unreachable(_))
    }

    /// Converts the failure of a system call that was made in order to do `what`.
    pub fn system<E: Into<std::io::Error>>(what: &'static str) -> impl Fn(E) -> Error {
        const EIO: i32 = 5;
        move |error| Error::System(what, error.into().raw_os_error().unwrap_or(EIO))
    }
}
