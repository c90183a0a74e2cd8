//! Completions that wait to be read.

use std::collections::VecDeque;
use std::ptr;

use selvedge_fabric_abi::*;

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
pub struct Lane {
    completions: VecDeque<Completion>,
    failures: VecDeque<Failure>,
    /// At least the number of unread completions that no operation of ours asked for.
    unsolicited: usize,
}

impl Lane {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.completions.is_empty()
    }

    pub fn len(&self) -> usize {
        self.completions.len()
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
        self.completions.push_back(completion);
    }

    pub fn push_failure(&mut self, failure: Failure) {
        self.completions.push_back(Completion::bare(0, FAILED));
        self.failures.push_back(failure);
    }

    #[inline(always)]
    pub fn starts_with_failure(&self) -> bool {
        self.completions.front().is_some_and(|first| first.flags == FAILED)
    }

    pub fn has_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    #[inline(always)]
    pub fn pop_success(&mut self) -> Option<Completion> {
        if self.starts_with_failure() { None } else { self.completions.pop_front() }
    }

    pub fn pop_failure(&mut self) -> Option<Failure> {
        let failure = self.failures.pop_front()?;
        let at = self.completions.iter().position(|completion| completion.flags == FAILED)?;
        self.completions.remove(at);
        Some(failure)
    }
}
