//! Tells how old a piece of work is from its sequence number, so that the fast path need not read a clock.

use std::time::{Duration, Instant};

const MARKS_MAX: usize = 256;

/// Times at which the engine's sequence had come so far, oldest first.
pub struct Ages(Vec<(u64, Instant)>);

impl Default for Ages {
    /// Marks are made in the middle of a caller's sends and receives, which allocate nothing.
    fn default() -> Self {
        Self(Vec::with_capacity(MARKS_MAX))
    }
}

impl Ages {
    pub fn mark(&mut self, sequence: u64) {
        if self.0.last().is_some_and(|&(last, _)| last == sequence) {
            return;
        }
        if self.0.len() == MARKS_MAX {
            // Older marks thin out, so an age's error grows with it.
            let mut at = 0;
            self.0.retain(|_| {
                at += 1;
                at > MARKS_MAX / 2 || at % 2 == 1
            });
        }
        self.0.push((sequence, Instant::now()));
    }

    /// The least that the age can be.
    pub fn of(&self, sequence: u64) -> Duration {
        let after = self.0.partition_point(|&(marked, _)| marked < sequence);
        self.0.get(after).map_or(Duration::ZERO, |(_, at)| at.elapsed())
    }
}
