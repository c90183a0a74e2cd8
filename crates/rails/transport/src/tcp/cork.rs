//! Lets the kernel join the long payloads of a burst into full segments. Otherwise each ends in a short segment, which
//! costs as much as a full one.

use rustix::net::sockopt;

use crate::Socket;

/// A round's first long writes leave whole, since most rounds have no more.
const FREE_WRITES: u32 = 2;

#[derive(Default)]
pub struct Cork {
    is_in: bool,
    round: u64,
    writes: u32,
}

impl Cork {
    /// Whether the kernel may be holding bytes back.
    pub fn is_in(&self) -> bool {
        self.is_in
    }

    /// Notes that a long payload is about to be written in this `round` of polling.
    pub fn note_write(&mut self, socket: &Socket, round: u64) {
        self.writes =
            if std::mem::replace(&mut self.round, round) == round { self.writes.saturating_add(1) } else { 1 };
        if self.writes > FREE_WRITES && !self.is_in {
            self.is_in = sockopt::set_tcp_cork(socket, true).is_ok();
        }
    }

    pub fn pull(&mut self, socket: &Socket) {
        if std::mem::take(&mut self.is_in) {
            _ = sockopt::set_tcp_cork(socket, false);
        }
    }
}
