//! Lets something wait for all the work that began before it, at a constant cost for each.

use std::collections::VecDeque;

struct Barrier<T> {
    sequence: u64,
    /// The unfinished work between the barrier before it and itself.
    unfinished: u32,
    waiter: T,
}

/// Work and barriers are ordered by the engine's sequence.
pub struct Barriers<T> {
    raised: VecDeque<Barrier<T>>,
    /// The unfinished work since the last barrier.
    newest: u32,
}

impl<T> Default for Barriers<T> {
    fn default() -> Self {
        Self { raised: VecDeque::new(), newest: 0 }
    }
}

impl<T> Barriers<T> {
    /// Counts work that is newer than every barrier.
    pub fn begin(&mut self) {
        self.newest += 1;
    }

    /// Counts off the work that began at `sequence`.
    pub fn end(&mut self, sequence: u64) {
        match self.barrier_after(sequence) {
            Some(barrier) => barrier.unfinished -= 1,
            None => self.newest -= 1,
        }
    }

    pub fn raise(&mut self, sequence: u64, waiter: T) {
        self.raised.push_back(Barrier { sequence, unfinished: std::mem::take(&mut self.newest), waiter });
    }

    /// The first waiter that came after `sequence`.
    pub fn waiter_after(&mut self, sequence: u64) -> Option<&mut T> {
        self.barrier_after(sequence).map(|barrier| &mut barrier.waiter)
    }

    fn barrier_after(&mut self, sequence: u64) -> Option<&mut Barrier<T>> {
        let at = self.raised.partition_point(|barrier| barrier.sequence < sequence);
        self.raised.get_mut(at)
    }

    /// The oldest waiter and its sequence, if all work before it has ended.
    pub fn next_passed(&mut self) -> Option<(u64, T)> {
        let barrier = self.raised.pop_front_if(|barrier| barrier.unfinished == 0)?;
        Some((barrier.sequence, barrier.waiter))
    }

    pub fn waiting(&self) -> usize {
        self.raised.len()
    }

    /// Whether no work is unfinished and nothing waits.
    pub fn is_clear(&self) -> bool {
        self.newest == 0 && self.raised.is_empty()
    }
}
