//! An operation that keeps its endpoint, and so can be given to another task.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::operation::Detached;
use crate::{Endpoint, Failure, Operation, Outcome};

/// An [`Operation`] that borrows nothing, for `tokio::spawn` and the like. It comes from [`Operation::into_owned`].
#[must_use = "an operation reports its errors only if it is waited for or awaited"]
pub struct OwnedOperation<T: Outcome> {
    endpoint: Endpoint,
    detached: Detached<T>,
}

impl<T: Outcome> Operation<'_, T> {
    /// Makes it keep a clone of its endpoint, in place of the borrow.
    pub fn into_owned(mut self) -> OwnedOperation<T> {
        OwnedOperation { endpoint: self.endpoint().clone(), detached: self.detach() }
    }
}

impl<T: Outcome> OwnedOperation<T> {
    fn attach(&mut self) -> Operation<'_, T> {
        Operation::attach(&self.endpoint, &mut self.detached)
    }

    fn with<R>(&mut self, work: impl FnOnce(&mut Operation<T>) -> R) -> R {
        let mut operation = Operation::attach(&self.endpoint, &mut self.detached);
        let result = work(&mut operation);
        self.detached = operation.detach();
        result
    }

    /// As [`Operation::timeout`].
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.with(|operation| operation.limit(limit));
        self
    }

    /// As [`Operation::abort_after`].
    pub fn abort_after(mut self, limit: Duration) -> Self {
        self.attach().abort_after(limit).into_owned()
    }

    /// As [`Operation::wait`].
    pub fn wait(mut self) -> Result<T, Failure<T::Buffer>> {
        self.attach().wait()
    }

    /// As [`Operation::abort`].
    pub fn abort(mut self) -> Result<T, Failure<T::Buffer>> {
        self.attach().abort()
    }

    /// As [`Operation::is_done`].
    pub fn is_done(&mut self, limit: Duration) -> bool {
        self.with(|operation| operation.is_done(limit))
    }
}

impl<T: Outcome> Future for OwnedOperation<T> {
    type Output = Result<T, Failure<T::Buffer>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        self.with(|operation| Pin::new(operation).poll(context))
    }
}

impl<T: Outcome> Drop for OwnedOperation<T> {
    fn drop(&mut self) {
        drop(self.attach());
    }
}

impl<T: Outcome> fmt::Debug for OwnedOperation<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("OwnedOperation").finish_non_exhaustive()
    }
}
