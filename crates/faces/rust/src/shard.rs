//! A buffer that is split into parts, which can be in flight together.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use selvedge_domain::Extent;

use crate::buffer::{Lend, LendMut};
use crate::{Sink, Source};

/// A range of a buffer that no other shard has. Each is a buffer itself, and the last one gives the whole back.
///
/// ```
/// use selvedge::{Endpoint, Shard};
///
/// let endpoint = Endpoint::open()?;
/// let receives: Vec<_> = Shard::new(vec![0; 4]).chunks(2).map(|shard| endpoint.recv(shard)).collect();
/// for half in ["ed", "ge"] {
///     endpoint.send(endpoint.connect(endpoint.address())?, half).wait()?;
/// }
/// let shards: Result<Vec<_>, _> = receives.into_iter().map(|receive| receive.wait().map(|it| it.buffer)).collect();
/// assert_eq!(Shard::join(shards?), Some(b"edge".to_vec()));
/// # Ok::<(), selvedge::Error>(())
/// ```
pub struct Shard<B> {
    whole: Arc<Whole<B>>,
    range: Range<usize>,
}

struct Whole<B> {
    /// Nothing locks it. It lets threads share a buffer that they never look at.
    buffer: Mutex<B>,
    extents: Vec<Extent>,
}

impl<B: Sink> Shard<B> {
    /// All of `buffer`.
    pub fn new(mut buffer: B) -> Self {
        let (mut extents, range) = (Vec::new(), 0..buffer.size());
        buffer.extents_mut(range.clone(), &mut extents);
        Self { whole: Arc::new(Whole { buffer: Mutex::new(buffer), extents }), range }
    }

    /// Cuts off its first `len` bytes, or all if it has fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = self.range.start..self.range.start + len.min(self.range.len());
        self.range.start = front.end;
        Self { whole: self.whole.clone(), range: front }
    }

    /// Cuts it into shards of `len` bytes. The last may be shorter.
    ///
    /// # Panics
    /// If `len` is zero.
    pub fn chunks(self, len: usize) -> impl Iterator<Item = Self> {
        assert!(len > 0, "a chunk has no bytes");
        let mut rest = Some(self);
        std::iter::from_fn(move || match rest.as_mut()? {
            long if long.range.len() > len => Some(long.split_to(len)),
            _ => rest.take(),
        })
    }

    /// Where it lies in the whole.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Gives the whole buffer back, if no other shard of it is left.
    pub fn into_whole(self) -> Result<B, Self> {
        match Arc::try_unwrap(self.whole) {
            Ok(whole) => Ok(whole.buffer.into_inner().unwrap_or_else(PoisonError::into_inner)),
            Err(whole) => Err(Self { whole, range: self.range }),
        }
    }

    /// Drops the shards, and gives their buffer back unless another is left.
    pub fn join(shards: impl IntoIterator<Item = Self>) -> Option<B> {
        shards.into_iter().last()?.into_whole().ok()
    }

    /// Its bytes, if they are one range of host memory.
    pub fn bytes(&self) -> Option<&[u8]> {
        self.host()
    }

    /// As [`bytes`](Self::bytes), for writing.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.host_mut()
    }

    fn start(&self) -> Option<*mut u8> {
        let [whole] = self.whole.extents[..] else { return None };
        (B::IS_EXCLUSIVE && whole.place.is_host()).then(|| whole.pointer().wrapping_add(self.range.start))
    }
}

impl<B: Sink> Source for Shard<B> {}
impl<B: Sink> Sink for Shard<B> {}

impl<B: Sink> Lend for Shard<B> {
    fn size(&self) -> usize {
        self.range.len()
    }

    fn host(&self) -> Option<&[u8]> {
        // SAFETY: the whole keeps the range, which nothing else has.
        self.start().map(|start| unsafe { std::slice::from_raw_parts(start, self.size()) })
    }

    fn extents(&self, range: Range<usize>, out: &mut Vec<Extent>) {
        out.extend(Extent::slice(&self.whole.extents, self.range.start + range.start, range.len()));
    }
}

impl<B: Sink> LendMut for Shard<B> {
    const IS_EXCLUSIVE: bool = B::IS_EXCLUSIVE;

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as in `host`.
        self.start().map(|start| unsafe { std::slice::from_raw_parts_mut(start, self.size()) })
    }

    fn extents_mut(&mut self, range: Range<usize>, out: &mut Vec<Extent>) {
        self.extents(range, out);
    }
}

impl<B> fmt::Debug for Shard<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Shard").field(&self.range).finish()
    }
}
