//! The frames that the peer has not acknowledged, laid end to end.

use std::collections::VecDeque;
use std::ptr::NonNull;

use crate::{HEAD_LEN, Head};
use zerocopy::FromBytes;

use crate::replay::{GATHER, LINE, span};

/// The most that a link which has nothing to keep holds on to.
const IDLE_CAPACITY: usize = 4 << 10;

const PAGE: usize = 4096;

enum Bytes {
    Copied(Vec<u8>),
    /// The copy of what was borrowed, from this offset on.
    Returned(Vec<u8>, usize),
    /// Valid until it is acknowledged or returned.
    Borrowed(NonNull<[u8]>),
}

struct Run {
    start: u64,
    bytes: Bytes,
}

// SAFETY: borrowed bytes are only read, and their lender keeps them for whichever thread has the link.
unsafe impl Send for Run {}

impl Run {
    fn bytes(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Copied(bytes) => bytes,
            Bytes::Returned(bytes, offset) => &bytes[*offset..],
            // SAFETY: the promise of `Log::borrow`.
            Bytes::Borrowed(bytes) => unsafe { bytes.as_ref() },
        }
    }

    fn end(&self) -> u64 {
        let len = match &self.bytes {
            Bytes::Copied(bytes) => bytes.len(),
            Bytes::Returned(bytes, offset) => bytes.len() - offset,
            Bytes::Borrowed(bytes) => bytes.len(),
        };
        self.start + len as u64
    }
}

#[derive(Default)]
pub struct Log {
    /// The newest bytes, and where they start.
    tail: Vec<u8>,
    tail_start: u64,
    earlier: VecDeque<Run>,
    /// The bytes that those have copied.
    earlier_copied: usize,
    /// How far the peer has acknowledged. With an honest peer, it is the start of a frame.
    start: u64,
    /// Nothing before this is borrowed.
    returned: u64,
    /// Each kind of run has its own, so that a conversation reuses one buffer, which stays in the cache.
    spare: Vec<Vec<u8>>,
    spare_for_loans: Vec<Vec<u8>>,
}

impl Log {
    #[inline]
    pub fn start(&self) -> u64 {
        self.start
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.tail_start + self.tail.len() as u64
    }

    /// The bytes of its own that it keeps.
    #[inline]
    pub fn copied(&self) -> usize {
        self.earlier_copied + self.tail.len()
    }

    /// Marks a place where its bytes need not lie together.
    #[inline]
    pub fn begin_frame(&mut self) {
        if self.tail.len() >= GATHER {
            self.close_tail();
        }
    }

    fn close_tail(&mut self) {
        let (start, bytes) = (self.tail_start, std::mem::replace(&mut self.tail, self.spare.pop().unwrap_or_default()));
        self.tail_start += bytes.len() as u64;
        self.earlier_copied += bytes.len();
        self.earlier.push_back(Run { start, bytes: Bytes::Copied(bytes) });
    }

    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
    }

    /// Adds whole lines of zeros, to be written in place.
    #[inline(always)]
    pub fn add_lines(&mut self, count: usize) -> &mut [u8] {
        let start = self.tail.len();
        for _ in 0..count {
            self.tail.extend_from_slice(&[0; LINE]);
        }
        &mut self.tail[start..]
    }

    /// # Safety
    /// The bytes must stay as they are until [`has_returned`](Self::has_returned) says so for their end.
    pub unsafe fn borrow(&mut self, bytes: &[u8]) {
        if !self.tail.is_empty() {
            self.close_tail();
        }
        self.earlier.push_back(Run { start: self.tail_start, bytes: Bytes::Borrowed(bytes.into()) });
        self.tail_start += bytes.len() as u64;
    }

    pub fn has_returned(&self, end: u64) -> bool {
        end <= self.returned || self.earlier.front().is_none_or(|first| end <= first.start)
    }

    /// Copies what is borrowed before `end`.
    pub fn return_loans(&mut self, end: u64) {
        let first = self.earlier.partition_point(|run| run.start < self.returned);
        for run in self.earlier.range_mut(first..).take_while(|run| run.start < end) {
            if let Bytes::Borrowed(_) = run.bytes {
                let mut copy = self.spare_for_loans.pop().unwrap_or_default();
                copy.reserve(PAGE + run.bytes().len());
                // A copy is several times slower on some processors if its ends lie a few bytes apart within a page.
                let offset = (run.bytes().as_ptr().addr() + PAGE / 2).wrapping_sub(copy.as_ptr().addr()) % PAGE;
                copy.resize(offset, 0);
                copy.extend_from_slice(run.bytes());
                self.earlier_copied += copy.len();
                run.bytes = Bytes::Returned(copy, offset);
            }
            self.returned = run.end();
        }
    }

    /// Drops the runs before `position`. Those from `in_use` on stay for now, since a rail has yet to report them taken.
    #[inline]
    pub fn acknowledge(&mut self, position: u64, in_use: u64) {
        self.start = self.start.max(position);
        self.release(in_use);
    }

    #[inline]
    pub fn release(&mut self, in_use: u64) {
        let end = self.start.min(in_use);
        while let Some(run) = self.earlier.pop_front_if(|run| run.end() <= end) {
            let (mut bytes, spare) = match run.bytes {
                Bytes::Copied(bytes) => (bytes, &mut self.spare),
                Bytes::Returned(bytes, _) => (bytes, &mut self.spare_for_loans),
                Bytes::Borrowed(_) => continue,
            };
            self.earlier_copied -= bytes.len();
            bytes.clear();
            spare.push(bytes);
        }
        if end == self.end() {
            // In a conversation, every frame is written to the same few lines.
            self.tail_start = end;
            self.tail.clear();
        }
    }

    pub fn shrink(&mut self) {
        self.spare = Vec::new();
        self.spare_for_loans = Vec::new();
        if self.earlier.is_empty() {
            self.earlier = VecDeque::new();
            if self.tail.len() < IDLE_CAPACITY {
                self.tail.shrink_to(IDLE_CAPACITY);
            }
        }
    }

    /// The bytes from `position` on, in runs.
    #[inline]
    pub fn runs_from(&self, position: u64) -> impl Iterator<Item = &[u8]> {
        let earlier = self.earlier.range(self.earlier.partition_point(|run| run.end() <= position)..);
        let runs = earlier.map(|run| (run.start, run.bytes())).chain([(self.tail_start, &self.tail[..])]);
        runs.map(move |(start, bytes)| &bytes[position.saturating_sub(start) as usize..])
            .filter(|bytes| !bytes.is_empty())
    }

    /// The run at `position`, and whether it is borrowed.
    pub fn run_at(&self, position: u64) -> (&[u8], bool) {
        match self.earlier.get(self.earlier.partition_point(|run| run.end() <= position)) {
            Some(run) => (&run.bytes()[(position - run.start) as usize..], matches!(run.bytes, Bytes::Borrowed(_))),
            None => (&self.tail[(position - self.tail_start) as usize..], false),
        }
    }

    /// The head of the frame that starts at `position`.
    pub fn head_at(&self, position: u64) -> Option<Head> {
        Head::read_from_bytes(self.run_at(position).0.get(..HEAD_LEN)?).ok()
    }

    /// Whether a frame that is still here starts at `position`, or the next one will. The last ends at `end`.
    ///
    /// The peer may have acknowledged half a frame, so the heads must lead from the start all the way to the end.
    pub fn starts_frame(&self, position: u64, end: u64) -> bool {
        let (mut at, mut found) = (self.start, false);
        while at < self.end()
            && let Some(head) = self.head_at(at)
        {
            found |= at == position;
            at += span(head.len as usize);
        }
        at == end && (found || position == end && end == self.end())
    }
}
