//! Lists of ranges, which travel as one write or read.

use selvedge_base::error::{Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::RemoteRange;

/// The most ranges in one list. A longer batch has several.
pub const LIST_MAX: usize = 256;

/// What the ranges of a list have to do with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Listing {
    /// Each is an operation of its own.
    Gathered,
    Part(BatchPart),
}

/// A list's place in its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchPart {
    /// Tells the batch from others of its sender's.
    pub batch: u64,
    /// The bytes in its earlier parts.
    pub offset: u64,
    pub last: bool,
    pub notice: Option<u64>,
}

/// Which ranges of a list have failed. It is the body of the list's acknowledgement, if any has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Failed([u8; LIST_MAX / 8]);

impl Failed {
    pub const ALL: Self = Self([u8::MAX; _]);

    pub fn insert(&mut self, index: usize) {
        self.0[index / 8] |= 1 << (index % 8);
    }

    #[inline]
    pub fn contains(&self, index: usize) -> bool {
        self.0[index / 8] >> (index % 8) & 1 != 0
    }
}

/// The ranges in the body of a list, and their bytes in all.
pub(crate) fn ranges_of(body: &[u8]) -> Result<(Vec<RemoteRange>, usize)> {
    let (entries, rest) = body.as_chunks::<{ size_of::<RemoteRange>() }>();
    let ranges: Vec<RemoteRange> = entries.iter().map(|entry| zerocopy::transmute!(*entry)).collect();
    let add = |sum: usize, range: &RemoteRange| sum.checked_add(range.len).filter(|_| range.len > 0);
    match ranges.iter().try_fold(0, add) {
        Some(len @ 1..) if rest.is_empty() && ranges.len() <= LIST_MAX && len <= isize::MAX as usize => {
            Ok((ranges, len))
        }
        _ => Err(Error::Malformed("a list of ranges makes no sense")),
    }
}
