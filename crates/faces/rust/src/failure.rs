//! A failed operation's error and buffer.

use std::fmt;

use crate::{Error, Header};

/// Why an [`Operation`](crate::Operation) failed, with its buffer. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failure<B> {
    /// The cause.
    pub error: Error,
    /// The buffer. It is missing only if a [`timeout`](crate::Operation::timeout) ended the wait while the operation was
    /// still using it; the endpoint then frees it later. [`abort_after`](crate::Operation::abort_after) always gives it.
    pub buffer: Option<B>,
    /// The message that a receive had matched. After [`Error::Truncated`], the buffer holds its start.
    pub header: Option<Header>,
}

impl<B> From<Failure<B>> for Error {
    #[inline]
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

impl<B> From<Failure<B>> for std::io::Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error.into()
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.error, out)
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Failure").field("error", &self.error).field("header", &self.header).finish_non_exhaustive()
    }
}

impl<B> std::error::Error for Failure<B> {}
