//! Part of an open frame, which packets refer to instead of holding a copy.

use std::sync::Arc;

use selvedge_domain::Extent;

use super::framing::Writer;
use crate::pins::Pin;
use crate::pool::Pool;

pub(crate) struct Loan {
    pin: Arc<Pin>,
    memory: Extent,
    /// How many of its bytes are in packets.
    pub queued: usize,
    /// How many of those have arrived.
    pub arrived: usize,
}

impl Loan {
    pub fn new(pin: Arc<Pin>, memory: Extent) -> Self {
        Self { pin, memory, queued: 0, arrived: 0 }
    }

    /// Makes packets while there is room, and says whether it made any.
    pub fn advance(&mut self, writer: &mut Writer, pool: &mut Pool) -> bool {
        let before = self.queued;
        while self.queued < self.memory.len {
            let mut rest = self.memory;
            rest.take(self.queued);
            let Some(len) = writer.lend(self.pin.span(rest), pool) else { break };
            self.queued += len;
        }
        self.queued > before
    }

    pub fn is_repaid(&self) -> bool {
        self.arrived == self.memory.len
    }

    pub fn pin(&self) -> &Pin {
        &self.pin
    }
}
