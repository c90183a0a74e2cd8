//! Where arriving bytes belong, so that one system call can put them there.

use std::marker::PhantomData;

use arrayvec::ArrayVec;

use crate::{Buffer, Segment};

/// Once it has this many bytes it takes no further run, since a read seldom finds more.
const ENOUGH: usize = 1 << 20;

/// Runs of host memory that are to be filled in their order. They may be written while it lives, and may overlap.
#[derive(Default)]
pub struct Room<'a> {
    runs: ArrayVec<Segment, { Room::RUNS_MAX }>,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Room<'a> {
    /// The most runs that it has.
    pub const RUNS_MAX: usize = 128;

    /// Adds a run, and says whether it was taken.
    #[inline]
    pub fn add_run(&mut self, run: &'a mut [u8]) -> bool {
        self.push(Segment { start: run.as_mut_ptr(), len: run.len() })
    }

    /// Adds ranges of `buffer`, each as offset and length, up to the first byte that is not in its host memory.
    #[inline]
    pub fn add(&mut self, buffer: &'a mut Buffer, ranges: impl IntoIterator<Item = (usize, usize)>) {
        for (offset, len) in ranges {
            let end = self.len + len;
            if !buffer.segments(offset, len).all(|run| self.push(run)) || self.len < end {
                return;
            }
        }
    }

    #[inline]
    fn push(&mut self, run: Segment) -> bool {
        let taken = self.len < ENOUGH && self.runs.try_push(run).is_ok();
        self.len += if taken { run.len } else { 0 };
        taken
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The runs that hold its first `len` bytes.
    #[inline]
    pub fn runs(&mut self, mut len: usize) -> impl Iterator<Item = Segment> {
        self.runs.iter().map_while(move |run| {
            let run = Segment { start: run.start, len: run.len.min(len) };
            len -= run.len;
            (run.len > 0).then_some(run)
        })
    }

    /// Copies to its start as much of `bytes` as fits, and says how much that is.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let mut filled = 0;
        for run in self.runs(bytes.len()) {
            // SAFETY: the run may be written, and is no longer than the rest of `bytes`.
            unsafe { run.start.copy_from(bytes[filled..].as_ptr(), run.len) };
            filled += run.len;
        }
        filled
    }
}
