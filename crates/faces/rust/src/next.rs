//! Waiting for something to arrive.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::completion_table::Session;
use crate::waiter::{Interest, Waiter};
use crate::{Endpoint, Result};

type Take<'a, T> = Box<dyn FnMut(&mut Session) -> Option<Result<T>> + Send + 'a>;

/// The next arrival of some kind. [`wait`](Self::wait) for it, or `.await` it.
///
/// It takes nothing until it ends with a value, so dropping it or letting it time out loses nothing.
#[must_use = "nothing is taken until this is waited for or awaited"]
pub struct Next<'a, T> {
    waiter: Waiter<'a>,
    take: Take<'a, T>,
}

impl<'a, T> Next<'a, T> {
    pub(crate) fn new(endpoint: &'a Endpoint, mut take: impl FnMut(&mut Session) -> Option<T> + Send + 'a) -> Self {
        Self::fallible(endpoint, move |session| take(session).map(Ok))
    }

    pub(crate) fn fallible(
        endpoint: &'a Endpoint,
        take: impl FnMut(&mut Session) -> Option<Result<T>> + Send + 'a,
    ) -> Self {
        Self { waiter: Waiter::new(endpoint), take: Box::new(take) }
    }

    /// Ends the wait with [`Error::TimedOut`](crate::Error::TimedOut) once `limit` has passed from now.
    /// [`Duration::ZERO`] takes only what has arrived, and [`Duration::MAX`] waits for ever.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.waiter.limit(limit);
        self
    }

    /// Blocks this thread until there is a value.
    pub fn wait(mut self) -> Result<T> {
        self.waiter.block(&mut self.take)?
    }
}

impl<T> Future for Next<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<T>> {
        let Self { waiter, take } = &mut *self;
        waiter.poll(context, Interest::Everything, take).map(Result::flatten)
    }
}

impl<T> fmt::Debug for Next<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Next").finish_non_exhaustive()
    }
}
