//! What must hold between any two calls into the engine. The simulator checks it after every step.

use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Panics if the engine's lists, counts and budgets disagree with what it holds. It takes linear time.
    pub fn check_invariants(&self) {
        self.check_peers();
        self.check_operations();
        self.check_channels();
        self.check_matching();
        self.check_matched_receives();
        self.check_held_messages();
        self.check_credit();
    }
}
