//! Tells a silent data path from a peer that is only stopped.
//!
//! While packets get no answer, the watchdog asks the peer by another way whether it runs. Only the intervals in
//! which the peer answered that question count as silence.

use crate::datagram::Micros;

/// The timeout is spread over this many questions.
const QUESTIONS: u32 = 4;

/// What the caller has to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nothing yet.
    Wait,
    /// Ask the peer whether it runs.
    Ask,
    /// Give up the link.
    Silent,
}

/// Watches one link.
pub struct Watchdog {
    interval: Micros,
    deadline: Option<Micros>,
    asking: bool,
    answers: u32,
}

impl Watchdog {
    /// Gives up after `timeout` of silence from a running peer.
    pub fn new(timeout: Micros) -> Self {
        Self { interval: timeout / Micros::from(QUESTIONS), deadline: None, asking: false, answers: 0 }
    }

    /// The data path has shown that it works, or nothing waits on it.
    pub fn reset(&mut self) {
        (self.deadline, self.answers) = (None, 0);
    }

    /// No answer will come to a question that has been asked.
    pub fn forget_question(&mut self) {
        self.asking = false;
        self.reset();
    }

    /// The peer said that it runs.
    pub fn handle_answer(&mut self) {
        if std::mem::take(&mut self.asking) {
            (self.deadline, self.answers) = (None, self.answers + 1);
        }
    }

    /// When to call [`poll`](Self::poll) again.
    pub fn deadline(&self) -> Option<Micros> {
        self.deadline.filter(|_| !self.asking)
    }

    /// Call this while packets wait on the data path.
    pub fn poll(&mut self, now: Micros) -> Verdict {
        if self.answers >= QUESTIONS {
            return Verdict::Silent;
        }
        if self.asking || now < *self.deadline.get_or_insert(now.saturating_add(self.interval)) {
            return Verdict::Wait;
        }
        self.asking = true;
        Verdict::Ask
    }
}
