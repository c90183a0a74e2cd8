//! Messages, events and notices as streams.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::Stream;

use crate::{Endpoint, Error, Event, Filter, Message, Notice, Result};

/// A failure that ends the stream is the outer one.
type Item<T> = Result<Result<T>>;
type Coming<T> = Pin<Box<dyn Future<Output = Item<T>> + Send>>;

/// A [`Stream`] of what comes to an endpoint. It borrows nothing, keeps the endpoint open, and has no timeout.
///
/// An error that concerns one item is followed by the next. After one that no item can follow, the stream ends.
#[must_use = "nothing is taken until this is polled"]
pub struct Arrivals<T> {
    endpoint: Endpoint,
    next: Box<dyn Fn(Endpoint) -> Coming<T> + Send>,
    /// Until the stream has ended.
    coming: Option<Coming<T>>,
}

impl<T> Arrivals<T> {
    fn new<F: Future<Output = Item<T>> + Send + 'static>(
        endpoint: &Endpoint,
        next: impl Fn(Endpoint) -> F + Send + 'static,
    ) -> Self {
        let next = Box::new(move |endpoint| Box::pin(next(endpoint)) as Coming<T>);
        Self { coming: Some(next(endpoint.clone())), endpoint: endpoint.clone(), next }
    }

    /// The next item, or `None` once the stream has ended. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Option<Result<T>> {
        std::future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl<T> Stream for Arrivals<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<T>>> {
        let Some(coming) = &mut self.coming else { return Poll::Ready(None) };
        let item = ready!(coming.as_mut().poll(context));
        self.coming = item.is_ok().then(|| (self.next)(self.endpoint.clone()));
        Poll::Ready(Some(item.flatten()))
    }
}

impl Endpoint {
    /// The messages that `filter` matches, each in a buffer of its own length.
    ///
    /// One that is longer than `longest` is dropped, and gives [`Error::Truncated`]. Dropping the stream drops the message
    /// that it is receiving.
    pub fn messages(&self, filter: Filter, longest: usize) -> Arrivals<Message<Vec<u8>>> {
        Arrivals::new(self, move |endpoint| async move {
            let claimed = endpoint.claim(filter).timeout(Duration::MAX).await?;
            if claimed.header.len > longest {
                return Ok(Err(Error::Truncated));
            }
            let room = vec![0; claimed.header.len];
            Ok(claimed.recv(room).await.map_err(Error::from))
        })
    }

    /// What [`next_event`](Self::next_event) would give.
    pub fn events(&self) -> Arrivals<Event> {
        Arrivals::new(self, |endpoint| async move { endpoint.next_event().timeout(Duration::MAX).await.map(Ok) })
    }

    /// What [`next_notice`](Self::next_notice) would give.
    pub fn notices(&self) -> Arrivals<Notice> {
        Arrivals::new(self, |endpoint| async move { endpoint.next_notice().timeout(Duration::MAX).await.map(Ok) })
    }
}

impl<T> fmt::Debug for Arrivals<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Arrivals").finish_non_exhaustive()
    }
}
