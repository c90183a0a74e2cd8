//! Calls that block, and so can borrow their buffers.

use std::ptr::NonNull;
use std::time::Duration;

use crate::buffer::{Lend, LendMut};
use crate::{Endpoint, Filter, Header, Key, KeyRange, Operation, Options, Outcome, Peer, Result, Sink, Source};

/// An endpoint's calls on slices. Each returns only when nothing uses its slice any more, also after a timeout.
///
/// ```
/// let endpoint = selvedge::Endpoint::open()?;
/// let (calls, mut room) = (endpoint.blocking(), [0; 8]);
/// calls.send(endpoint.connect(endpoint.address())?, b"edge")?;
/// let header = calls.recv(&mut room)?;
/// assert_eq!(&room[..header.len], b"edge");
/// # Ok::<(), selvedge::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Blocking<'a> {
    endpoint: &'a Endpoint,
    limit: Option<Duration>,
}

/// A slice whose borrow outlasts the operation. It never leaves this file.
struct Borrowed(NonNull<[u8]>);

// SAFETY: it stands for a reference to bytes.
unsafe impl Send for Borrowed {}

impl Source for Borrowed {}
impl Sink for Borrowed {}

impl Lend for Borrowed {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn host(&self) -> Option<&[u8]> {
        // SAFETY: the call that made it still has the borrow.
        Some(unsafe { self.0.as_ref() })
    }
}

impl LendMut for Borrowed {
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as above, and only one that is made from a mutable slice is used as a sink.
        Some(unsafe { self.0.as_mut() })
    }
}

impl Endpoint {
    /// The calls that take slices.
    pub fn blocking(&self) -> Blocking<'_> {
        Blocking { endpoint: self, limit: None }
    }
}

impl Blocking<'_> {
    /// Gives each call this long, as [`Operation::abort_after`] does.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// As [`Endpoint::send`].
    pub fn send(self, to: Peer, bytes: &[u8]) -> Result<()> {
        self.send_with(to, Options::new(), bytes)
    }

    /// As [`Endpoint::send_with`].
    pub fn send_with(self, to: Peer, options: Options, bytes: &[u8]) -> Result<()> {
        self.run(|| self.endpoint.send_with(to, options, Borrowed(bytes.into()))).map(drop)
    }

    /// As [`Endpoint::recv`].
    pub fn recv(self, room: &mut [u8]) -> Result<Header> {
        self.recv_with(Filter::plain(), room)
    }

    /// As [`Endpoint::recv_with`].
    pub fn recv_with(self, filter: Filter, room: &mut [u8]) -> Result<Header> {
        self.run(|| self.endpoint.recv_with(filter, Borrowed(room.into()))).map(|message| message.header)
    }

    /// As [`Endpoint::write`].
    pub fn write(self, to: Peer, key: Key, offset: usize, bytes: &[u8]) -> Result<()> {
        self.run(|| self.endpoint.write(to, key, offset, Borrowed(bytes.into()))).map(drop)
    }

    /// As [`Endpoint::read`].
    pub fn read(self, from: Peer, key: Key, offset: usize, room: &mut [u8]) -> Result<()> {
        self.run(|| self.endpoint.read(from, key, offset, Borrowed(room.into()))).map(drop)
    }

    /// As [`Endpoint::write_batch`].
    pub fn write_batch(
        self,
        to: Peer,
        ranges: impl IntoIterator<Item = KeyRange>,
        options: Options,
        bytes: &[u8],
    ) -> Result<()> {
        let ranges = Vec::from_iter(ranges);
        self.run(|| self.endpoint.write_batch(to, ranges, options, Borrowed(bytes.into()))).map(drop)
    }

    /// As [`Endpoint::read_batch`].
    pub fn read_batch(self, from: Peer, ranges: impl IntoIterator<Item = KeyRange>, room: &mut [u8]) -> Result<()> {
        let ranges = Vec::from_iter(ranges);
        self.run(|| self.endpoint.read_batch(from, ranges, Borrowed(room.into()))).map(drop)
    }

    fn run<'a, T: Outcome<Buffer = Borrowed>>(self, start: impl FnOnce() -> Operation<'a, T>) -> Result<T> {
        /// The borrow would end while a peer may still use the slice.
        struct NoUnwinding;
        impl Drop for NoUnwinding {
            fn drop(&mut self) {
                std::process::abort();
            }
        }
        let guard = NoUnwinding;
        let operation = start();
        let outcome = if let Some(limit) = self.limit { operation.timeout(limit) } else { operation }.aborting().wait();
        // Only an endpoint that cannot be entered, and so moves no byte, keeps a buffer.
        std::mem::forget(guard);
        Ok(outcome?)
    }
}
