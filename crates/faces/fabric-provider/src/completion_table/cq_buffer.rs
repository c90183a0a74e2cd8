//! Completions that wait to be read.

use std::collections::VecDeque;
use std::ptr;

use crate::abi::*;

use crate::report::Report;

/// Marks the place of a failure among the completions. No completion flag has this bit.
const FAILED: u64 = 1;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Completion {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: fi_addr_t,
}

impl Completion {
    /// A completion that tells only what ended.
    #[inline(always)]
    pub fn bare(context: usize, flags: u64) -> Self {
        Self { context, flags, source: FI_ADDR_NOTAVAIL, ..Self::default() }
    }

    #[inline(always)]
    pub fn entry(&self) -> fi_cq_tagged_entry {
        let Self { context, flags, len, buffer, data, tag, .. } = *self;
        let pointer = ptr::with_exposed_provenance_mut;
        fi_cq_tagged_entry { op_context: pointer(context), flags, len, buf: pointer(buffer), data, tag }
    }
}

pub struct Failure {
    pub completion: Completion,
    /// The bytes that a truncation dropped.
    pub olen: usize,
    pub report: Report,
}

/// What one worker has for one completion queue. Failures keep their place, so that a multi-receive buffer is never
/// released ahead of its messages.
#[derive(Default)]
pub struct CqBuffer {
    /// It is emptied whenever all have been read, so the same few cache lines serve again and again.
    completions: Vec<Completion>,
    /// How many have been read.
    read: usize,
    failures: VecDeque<Failure>,
    /// How many of the first marks belong to failures that were taken out of turn. The next completion is none of them.
    taken: usize,
    /// At least the number of unread completions that no operation of ours asked for.
    unsolicited: usize,
}

impl CqBuffer {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.completions.is_empty()
    }

    pub fn len(&self) -> usize {
        self.completions.len() - self.read - self.taken
    }

    pub fn unsolicited(&self) -> usize {
        self.unsolicited.min(self.len())
    }

    /// Notes that the next completion is one that a peer caused by itself.
    pub fn expect_unsolicited(&mut self) {
        self.unsolicited = self.unsolicited() + 1;
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        if !self.has_room() {
            self.make_room();
        }
        self.push_in_room(completion);
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.completions.len() != self.completions.capacity()
    }

    /// As [`push`](Self::push), for a caller that has seen the room.
    #[inline(always)]
    pub fn push_in_room(&mut self, completion: Completion) {
        debug_assert!(self.has_room());
        if self.has_room() {
            self.completions.push(completion);
        }
    }

    /// Leaves at least half of the space free.
    #[cold]
    fn make_room(&mut self) {
        self.completions.drain(..std::mem::take(&mut self.read));
        self.completions.retain(|completion| {
            let taken = self.taken > 0 && completion.flags == FAILED;
            self.taken -= usize::from(taken);
            !taken
        });
        self.completions.reserve(self.completions.len().max(64));
    }

    pub fn push_failure(&mut self, failure: Failure) {
        self.push(Completion::bare(0, FAILED));
        self.failures.push_back(failure);
    }

    pub fn starts_with_failure(&self) -> bool {
        self.completions.get(self.read).is_some_and(|first| first.flags == FAILED)
    }

    pub fn has_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Hands up to `limit` completions to `take`, each with its number, as far as the first failure.
    #[inline(always)]
    pub fn pop_successes(&mut self, limit: usize, mut take: impl FnMut(usize, &Completion)) -> usize {
        let mut taken = 0;
        while taken < limit
            && let Some(completion) = self.completions.get(self.read + taken).filter(|it| it.flags != FAILED)
        {
            take(taken, completion);
            taken += 1;
        }
        self.skip(taken);
        taken
    }

    pub fn pop_failure(&mut self) -> Option<Failure> {
        let failure = self.failures.pop_front()?;
        self.taken += 1;
        self.skip(0);
        Some(failure)
    }

    #[inline(always)]
    fn skip(&mut self, count: usize) {
        self.read += count;
        if self.read == self.completions.len() {
            self.completions.clear();
            self.read = 0;
        } else if self.taken > 0 {
            self.skip_taken();
        }
    }

    #[cold]
    fn skip_taken(&mut self) {
        while self.taken > 0 && self.starts_with_failure() {
            (self.read, self.taken) = (self.read + 1, self.taken - 1);
        }
        if self.read == self.completions.len() {
            self.skip(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contexts(cq: &mut CqBuffer, limit: usize) -> Vec<usize> {
        let mut found = Vec::new();
        cq.pop_successes(limit, |_, completion| found.push(completion.context));
        found
    }

    #[test]
    fn a_cq_that_is_never_empty_keeps_its_order_and_its_size() {
        let mut cq = CqBuffer::default();
        cq.push(Completion::bare(0, FI_SEND));
        for context in 1..10_000 {
            cq.push(Completion::bare(context, FI_SEND));
            assert_eq!(contexts(&mut cq, 1), [context - 1]);
        }
        assert!(cq.completions.capacity() <= 256);
    }

    #[test]
    fn failures_taken_from_behind_an_unread_completion_leave_nothing() {
        let mut cq = CqBuffer::default();
        cq.push(Completion::bare(1, FI_SEND));
        for context in 0..10_000 {
            let (completion, report) = (Completion::bare(context, FI_RECV), Report::with_data(FI_ENOMSG, Vec::new()));
            cq.push_failure(Failure { completion, olen: 0, report });
            assert_eq!(cq.pop_failure().map(|it| it.completion.context), Some(context));
        }
        assert!(cq.len() == 1 && cq.completions.capacity() <= 256);
        assert_eq!(contexts(&mut cq, 9), [1]);
        assert!(cq.is_empty());
    }

    #[test]
    fn a_failure_stops_reads_until_it_is_taken() {
        let mut cq = CqBuffer::default();
        let fail = |cq: &mut CqBuffer, context| {
            let (completion, report) = (Completion::bare(context, FI_RECV), Report::with_data(FI_ETRUNC, Vec::new()));
            cq.push_failure(Failure { completion, olen: 0, report });
        };
        cq.push(Completion::bare(1, FI_RECV));
        fail(&mut cq, 2);
        cq.push(Completion::bare(3, FI_RECV));
        fail(&mut cq, 4);
        assert_eq!(contexts(&mut cq, 9), [1]);
        assert!(cq.starts_with_failure());
        assert_eq!([(); 3].map(|()| cq.pop_failure().map(|it| it.completion.context)), [Some(2), Some(4), None]);
        assert_eq!(contexts(&mut cq, 9), [3]);
        assert!(cq.is_empty());
    }
}
