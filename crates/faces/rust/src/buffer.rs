//! The types that an operation can own as its buffer.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use memmap2::{Mmap, MmapMut};
use selvedge_domain::{Buffer, Extent};

use crate::{Error, Result};

/// A buffer that an operation can read.
///
/// It is any [`Sink`], a `String`, a `&'static` string or byte slice, `Arc<[u8]>`, `bytes::Bytes`, `memmap2::Mmap`, or a
/// [`Part`] or a pair of sources.
pub trait Source: Lend {}

/// A buffer that an operation can fill.
///
/// It is one of `Vec<u8>`, `Box<[u8]>`, `bytes::BytesMut`, `memmap2::MmapMut`, [`Elements`](crate::Elements),
/// [`Memory`](crate::Memory), a [`Shard`](crate::Shard), a [`RegionPart`](crate::RegionPart), a [`Part`] of a sink, a pair
/// of sinks laid end to end, and `()`, which is empty. The room in it is its length, which an operation never changes.
pub trait Sink: Source + LendMut {}

/// Only this crate implements this. The bytes of each type stay valid and in place for as long as the value lives,
/// even if it is moved or forgotten, and nothing else changes them.
pub trait Lend: Send + Unpin + 'static {
    #[doc(hidden)]
    fn size(&self) -> usize;

    /// All the bytes, if they are one range of host memory.
    #[doc(hidden)]
    fn host(&self) -> Option<&[u8]>;

    /// Appends where the bytes of `range` are. Types that are not always one range of host memory override this.
    #[doc(hidden)]
    fn extents(&self, range: Range<usize>, out: &mut Vec<Extent>) {
        out.extend(self.host().map(|bytes| Extent::host(bytes[range.clone()].as_ptr(), range.len())));
    }
}

/// As [`Lend`], and nothing else reads the bytes either.
pub trait LendMut: Lend {
    /// A region's bytes are the exception, and so nobody may have a reference to them.
    #[doc(hidden)]
    const IS_EXCLUSIVE: bool = true;
    #[doc(hidden)]
    fn host_mut(&mut self) -> Option<&mut [u8]>;

    #[doc(hidden)]
    fn extents_mut(&mut self, range: Range<usize>, out: &mut Vec<Extent>) {
        out.extend(self.host_mut().map(|bytes| Extent::host(bytes[range.clone()].as_mut_ptr(), range.len())));
    }
}

/// Lends the bytes of `source` to the engine, for reading.
///
/// # Safety
/// `source` must be neither dropped nor changed until the engine is done with the result.
#[inline]
pub(crate) unsafe fn lend(source: &impl Source) -> Result<Buffer> {
    if let Some(bytes) = source.host() {
        // SAFETY: the caller's promise, and that of `Lend`.
        return Ok(unsafe { Buffer::host(bytes.as_ptr(), bytes.len()) });
    }
    let mut extents = Vec::new();
    source.extents(0..source.size(), &mut extents);
    // SAFETY: as above.
    unsafe { Buffer::extents(&extents) }
}

/// Lends the bytes of `sink` to the engine, for writing.
///
/// # Safety
/// `sink` must be neither dropped nor looked at until the engine is done with the result.
#[inline]
pub(crate) unsafe fn lend_mut(sink: &mut impl Sink) -> Result<Buffer> {
    if let Some(bytes) = sink.host_mut() {
        // SAFETY: the caller's promise, and that of `LendMut`.
        return Ok(unsafe { Buffer::host(bytes.as_mut_ptr(), bytes.len()) });
    }
    let mut extents = Vec::new();
    sink.extents_mut(0..sink.size(), &mut extents);
    // SAFETY: as above.
    unsafe { Buffer::extents(&extents) }
}

macro_rules! host_source {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Source for $type {}

        impl<$($generics)*> Lend for $type {
            #[inline]
            fn size(&self) -> usize {
                self.len()
            }

            #[inline]
            fn host(&self) -> Option<&[u8]> {
                Some(AsRef::<[u8]>::as_ref(self))
            }
        }
    )*};
}

host_source!([] Vec<u8>, [] String, [] Arc<[u8]>, [] &'static str, [] &'static [u8], [const N: usize] &'static [u8; N]);

host_source!([] Box<[u8]>, [] Bytes, [] BytesMut, [] Mmap, [] MmapMut);

macro_rules! host_sink {
    ($($type:ty),*) => {$(
        impl Sink for $type {}

        impl LendMut for $type {
            #[inline]
            fn host_mut(&mut self) -> Option<&mut [u8]> {
                Some(self)
            }
        }
    )*};
}

host_sink!(Vec<u8>, Box<[u8]>, BytesMut, MmapMut);

impl Source for () {}
impl Sink for () {}

impl Lend for () {
    #[inline]
    fn size(&self) -> usize {
        0
    }

    #[inline]
    fn host(&self) -> Option<&[u8]> {
        Some(&[])
    }
}

impl LendMut for () {
    #[inline]
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(&mut [])
    }
}

impl<A: Source, B: Source> Source for (A, B) {}
impl<A: Sink, B: Sink> Sink for (A, B) {}

impl<A: Source, B: Source> Lend for (A, B) {
    fn size(&self) -> usize {
        self.0.size() + self.1.size()
    }

    fn host(&self) -> Option<&[u8]> {
        None
    }

    fn extents(&self, range: Range<usize>, out: &mut Vec<Extent>) {
        let (first, second) = split(range, self.0.size());
        self.0.extents(first, out);
        self.1.extents(second, out);
    }
}

impl<A: Sink, B: Sink> LendMut for (A, B) {
    const IS_EXCLUSIVE: bool = A::IS_EXCLUSIVE && B::IS_EXCLUSIVE;
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        None
    }

    fn extents_mut(&mut self, range: Range<usize>, out: &mut Vec<Extent>) {
        let (first, second) = split(range, self.0.size());
        self.0.extents_mut(first, out);
        self.1.extents_mut(second, out);
    }
}

/// The share of `range` before `seam`, and the share after it, counted from there.
fn split(range: Range<usize>, seam: usize) -> (Range<usize>, Range<usize>) {
    let Range { start, end } = range;
    (start.min(seam)..end.min(seam), start.saturating_sub(seam)..end.saturating_sub(seam))
}

/// A range of a buffer. It owns the whole buffer, and an operation sees only the range.
#[derive(Clone, Debug)]
pub struct Part<B> {
    whole: B,
    range: Range<usize>,
}

impl<B: Source> Part<B> {
    /// Takes `range` of `whole`. It fails if the range does not lie inside.
    pub fn new(whole: B, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > whole.size() {
            return Err(Error::Invalid("the range lies outside the buffer"));
        }
        Ok(Self { whole, range })
    }

    /// The range that an operation sees.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Gives the whole buffer back.
    pub fn into_inner(self) -> B {
        self.whole
    }

    fn in_whole(&self, range: Range<usize>) -> Range<usize> {
        self.range.start + range.start..self.range.start + range.end
    }
}

impl<B: Source + AsRef<[u8]>> AsRef<[u8]> for Part<B> {
    fn as_ref(&self) -> &[u8] {
        &self.whole.as_ref()[self.range.clone()]
    }
}

impl<B: Source> Source for Part<B> {}
impl<B: Sink> Sink for Part<B> {}

impl<B: Source> Lend for Part<B> {
    #[inline]
    fn size(&self) -> usize {
        self.range.len()
    }

    #[inline]
    fn host(&self) -> Option<&[u8]> {
        Some(&self.whole.host()?[self.range.clone()])
    }

    fn extents(&self, range: Range<usize>, out: &mut Vec<Extent>) {
        self.whole.extents(self.in_whole(range), out);
    }
}

impl<B: Sink> LendMut for Part<B> {
    const IS_EXCLUSIVE: bool = B::IS_EXCLUSIVE;
    #[inline]
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.whole.host_mut()?[self.range.clone()])
    }

    fn extents_mut(&mut self, range: Range<usize>, out: &mut Vec<Extent>) {
        self.whole.extents_mut(self.in_whole(range), out);
    }
}
