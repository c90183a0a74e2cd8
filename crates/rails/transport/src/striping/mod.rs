//! Decides which further sockets a TCP rail should have. `links::striping` opens and closes them.

mod growth;
pub mod pairs;
mod plan;

use std::time::{Duration, Instant};

use crate::tcp::TcpRail;
use plan::Plan;
pub use plan::STALLED_AFTER;

/// Further sockets are closed when they have carried less than this in this time.
pub const IDLE: (u64, Duration) = (256 << 10, Duration::from_secs(1));

/// What a link has once its rail has turned to stripes.
pub(crate) struct Striping {
    pub plan: Plan,
    pub next_look: Instant,
    /// When the rail had last written, and read, some more bulk, and how much it had by then.
    pub sent: (Instant, u64),
    pub received: (Instant, u64),
    /// Until when it keeps to one socket.
    pub single_until: Instant,
    /// Whether its own socket gets no answer.
    pub is_stalled: bool,
}

impl Striping {
    pub fn new(now: Instant) -> Box<Self> {
        let (plan, sent, received) = (Plan::default(), (now, 0), (now, 0));
        Box::new(Self { plan, next_look: now, sent, received, single_until: now, is_stalled: false })
    }

    /// Notes that the rail has gone.
    pub fn rest(&mut self) {
        self.plan.rest();
        self.is_stalled = false;
    }

    /// Whether we are sending bulk, and whether either end is.
    pub fn activity(&mut self, rail: &TcpRail, is_held_up: bool, now: Instant) -> (bool, bool) {
        let is_recent = |(since, then): &mut (Instant, u64), count: u64| {
            if count.abs_diff(*then) >= IDLE.0 {
                (*since, *then) = (now, count);
            }
            now - *since < IDLE.1
        };
        let sends = is_recent(&mut self.sent, rail.traffic.bytes_sent) || is_held_up;
        (sends, is_recent(&mut self.received, rail.traffic.bytes_received) || sends)
    }
}
