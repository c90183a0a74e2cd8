//! Makes the two ends of a link settle on the same rail, though both may call at once.
//!
//! One end leads. It numbers each rail during its handshake, and lets one exist at a time. Each end takes a rail only if
//! its number is above that of the last.

/// The leader's view of a link's rails.
#[derive(Debug, Default)]
pub struct Arbiter {
    /// The newest rail. The first is number zero.
    newest: u64,
    is_over: bool,
}

impl Arbiter {
    /// Numbers a rail for an end that has lost rail number `last`. `None` means that a newer one exists or is being made.
    pub fn grant(&mut self, last: u64) -> Option<u64> {
        if !self.is_over && last != self.newest {
            return None;
        }
        (self.newest, self.is_over) = (self.newest + 1, false);
        Some(self.newest)
    }

    /// Notes that the leader has lost a rail, or could not finish making it.
    pub fn release(&mut self, rail: u64) {
        self.is_over |= rail == self.newest;
    }
}
