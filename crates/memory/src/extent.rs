//! Ranges of memory that know where they live.

use crate::{Buffer, Segment};

/// One range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The address of the first byte.
    pub start: usize,
    /// The number of bytes.
    pub len: usize,
}

impl Extent {
    /// A range of host memory.
    #[inline]
    pub fn host(start: *const u8, len: usize) -> Self {
        Self { start: start.expose_provenance(), len }
    }

    #[inline]
    pub(crate) fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// The pieces of `extents`, laid end to end, that hold `len` bytes from `offset`.
    pub(crate) fn slice(extents: &[Self], mut offset: usize, mut len: usize) -> impl Iterator<Item = Self> {
        extents.iter().filter_map(move |&(mut piece)| {
            let skipped = offset.min(piece.len);
            (piece.start, piece.len) = (piece.start + skipped, (piece.len - skipped).min(len));
            (offset, len) = (offset - skipped, len - piece.len);
            (piece.len > 0).then_some(piece)
        })
    }
}

impl Buffer {
    /// Borrows several ranges.
    ///
    /// # Safety
    /// As [`host`](Self::host), for each extent.
    pub unsafe fn extents(extents: &[Extent]) -> selvedge_error::Result<Self> {
        let segments: Vec<_> = extents.iter().map(|it| Segment { start: it.pointer(), len: it.len }).collect();
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::vector(&segments) })
    }
}
