//! Finds posted receives by name, for cancelling.

use std::collections::{HashMap, VecDeque};

use crate::ReceiveId;
use crate::ids::PostedId;

/// Finds a matcher's receives by the names that their face gives them. Receives enter it only when one is cancelled,
/// so posting and matching pay nothing. It may name receives that have ended since.
#[derive(Default)]
pub struct CancelIndex {
    receives: HashMap<u64, VecDeque<ReceiveId>>,
    entries: usize,
    /// The sequence of the newest receive that has entered.
    newest: u64,
}

impl CancelIndex {
    /// Whether it has so many more entries than the `posted` receives that it had better be made afresh.
    pub fn is_stale(&self, posted: usize) -> bool {
        self.entries > 2 * posted
    }

    /// Whether the receive of this sequence has yet to enter.
    pub fn lacks(&self, sequence: u64) -> bool {
        sequence > self.newest
    }

    /// Receives must enter oldest first.
    pub fn add(&mut self, name: u64, id: PostedId, sequence: u64) {
        self.receives.entry(name).or_default().push_back(ReceiveId::new(id, sequence));
        self.entries += 1;
        self.newest = sequence;
    }

    pub fn take_oldest(&mut self, name: u64) -> Option<ReceiveId> {
        self.receives.get_mut(&name).and_then(VecDeque::pop_front)
    }
}
