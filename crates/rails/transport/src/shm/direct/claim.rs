//! The shared word in which both sides claim the chunks of a copy.

use std::ops::Range;
use std::sync::atomic::Ordering::*;

use crate::shm::mapping::PAGE;
use crate::sync::AtomicU64;

/// Bounds how long one call copies, and how long a revocation waits for a running peer.
const CHUNK_MAX: usize = 1 << 20;
const COUNT_BITS: u32 = 23;

#[repr(C, align(128))]
pub struct Claim(AtomicU64);

/// Chunks `front..back` of the copy with this ticket are free.
#[derive(Clone, Copy)]
pub struct State {
    pub ticket: u16,
    pub front: usize,
    pub back: usize,
    /// The sender has claimed chunk `back`, and has not said that it is done.
    pub pushing: bool,
}

impl State {
    /// A copy of `len` bytes of which nothing is claimed, unless it has too many chunks.
    pub fn new(ticket: u16, len: usize) -> Option<Self> {
        let back = len.div_ceil(chunk_len(len));
        (back >> (COUNT_BITS - 1) == 0).then_some(Self { ticket, front: 0, back, pushing: false })
    }

    pub fn has_free(self) -> bool {
        self.front < self.back
    }

    fn unpack(word: u64) -> Self {
        let count = |at: u32| (word >> at) as usize & ((1 << COUNT_BITS) - 1);
        Self { ticket: (word >> 48) as u16, front: count(0), back: count(COUNT_BITS), pushing: word >> 47 & 1 == 1 }
    }

    fn pack(self) -> u64 {
        let count = |count: usize| count as u64 & ((1 << COUNT_BITS) - 1);
        u64::from(self.ticket) << 48
            | u64::from(self.pushing) << 47
            | count(self.back) << COUNT_BITS
            | count(self.front)
    }
}

impl Claim {
    pub fn load(&self) -> State {
        State::unpack(self.0.load(Acquire))
    }

    pub fn store(&self, state: State) {
        self.0.store(state.pack(), Release);
    }

    /// Applies `change` if it gives a new state, and then returns the old one.
    pub fn update(&self, change: impl Fn(State) -> Option<State>) -> Option<State> {
        self.0.try_update(AcqRel, Acquire, |word| change(State::unpack(word)).map(State::pack)).ok().map(State::unpack)
    }

    /// Leaves no chunk free, and says whether the sender still has one.
    pub fn close(&self) -> bool {
        self.update(|state| Some(State { front: (1 << COUNT_BITS) - 1, ..state })).is_some_and(|state| state.pushing)
    }
}

/// The length of each chunk. There is an even number of them.
fn chunk_len(len: usize) -> usize {
    len.div_ceil(2 * len.div_ceil(2 * CHUNK_MAX).max(1)).max(1).next_multiple_of(PAGE)
}

pub fn chunk(len: usize, index: usize) -> Range<usize> {
    (index * chunk_len(len)).min(len)..((index + 1) * chunk_len(len)).min(len)
}
