//! How many packets the network is trusted with, and how long an answer may take.

use crate::datagram::Micros;

const FIRST_WINDOW: usize = 32;
/// Keeps enough packets behind a lost one to reveal the loss without a timeout.
const LEAST_WINDOW: usize = 8;
/// A receiver may hold back an acknowledgement this long, in the hope that it can ride on an answer.
pub(crate) const ACK_DELAY: Micros = 1_000;
const LONGEST_TIMEOUT: Micros = 500_000;

/// Slow start, then additive increase and multiplicative decrease, counted in packets.
pub(crate) struct Window {
    packets: usize,
    threshold: usize,
    /// Acknowledgements since the window last grew.
    earned: usize,
    limit: usize,
}

impl Window {
    pub fn new(limit: usize) -> Self {
        Self { packets: FIRST_WINDOW.min(limit), threshold: limit, earned: 0, limit }
    }

    pub fn packets(&self) -> usize {
        self.packets
    }

    pub fn grow(&mut self) {
        self.earned += 1;
        if self.packets < self.threshold || self.earned >= self.packets {
            (self.packets, self.earned) = ((self.packets + 1).min(self.limit), 0);
        }
    }

    pub fn shrink(&mut self) {
        self.packets = (self.packets / 2).max(LEAST_WINDOW).min(self.limit);
        (self.threshold, self.earned) = (self.packets, 0);
    }
}

/// A smoothed round-trip time and its variation.
#[derive(Default)]
pub(crate) struct RoundTrip {
    mean: Micros,
    spread: Micros,
}

impl RoundTrip {
    pub fn sample(&mut self, took: Micros) {
        // A peer that was stopped says nothing about the network.
        let took = took.min(4 * self.timeout(0));
        self.spread = (3 * self.spread + self.mean.abs_diff(took)) / 4;
        self.mean = (7 * self.mean + took) / 8;
    }

    /// How long to wait for an answer after `tries` waits in vain.
    pub fn timeout(&self, tries: u32) -> Micros {
        ((self.mean + 4 * self.spread + 2 * ACK_DELAY) << tries.min(10)).min(LONGEST_TIMEOUT)
    }

    /// How long a packet that was overtaken may still take.
    pub fn lateness(&self) -> Micros {
        (self.mean / 4).max(50)
    }
}
