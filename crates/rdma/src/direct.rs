//! Transfers in which the device touches the user's memory.
//!
//! Each registers its own range and ends that registration when it ends, so no stale page can be served.

use std::sync::Arc;

use selvedge_error::Result;
use selvedge_wire::LinkId;

use crate::device::{Device, Span};
use crate::framing::Writer;
use crate::pool::Pool;
use crate::verbs::{Access, Domain, Registration};

/// A read is split into pieces of this size, so that the link's frames can pass between them.
const READ_PIECE: usize = 1 << 20;
const READS_AT_ONCE: usize = 4;

/// Part of the open frame, which packets refer to instead of holding a copy.
pub(crate) struct Loan {
    memory: Registration,
    /// How many of its bytes are in packets.
    pub queued: usize,
    /// How many of those have arrived.
    pub arrived: usize,
}

impl Loan {
    /// # Safety
    /// `part` must stay valid until the loan is dropped.
    pub unsafe fn new(domain: &Arc<Domain>, part: &[u8]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let memory = unsafe { domain.register(part.as_ptr(), part.len(), Access::Send) }?;
        Ok(Self { memory, queued: 0, arrived: 0 })
    }

    /// Makes packets while there is room, and says whether it made any.
    pub fn advance(&mut self, writer: &mut Writer, pool: &mut Pool) -> bool {
        let before = self.queued;
        while self.queued < self.memory.len()
            && let Some(len) = writer.lend(self.memory.span(self.queued, usize::MAX), pool)
        {
            self.queued += len;
        }
        self.queued > before
    }

    pub fn is_repaid(&self) -> bool {
        self.arrived == self.memory.len()
    }
}

/// A read of memory that the peer has exposed.
pub(crate) struct Read {
    memory: Registration,
    /// The peer's [`Registration::handle`].
    handle: u64,
    started: usize,
    pub in_flight: usize,
}

impl Read {
    /// # Safety
    /// `to` must stay valid, and otherwise unused, until the read is dropped.
    pub unsafe fn new(domain: &Arc<Domain>, to: &mut [u8], handle: u64) -> Result<Self> {
        // SAFETY: the caller's promise.
        let memory = unsafe { domain.register(to.as_mut_ptr(), to.len(), Access::Fill) }?;
        Ok(Self { memory, handle, started: 0, in_flight: 0 })
    }

    /// Starts pieces of at most `longest` bytes while there is room.
    pub fn advance(&mut self, link: LinkId, device: &mut dyn Device, longest: usize) -> Result<()> {
        while self.started < self.memory.len() && self.in_flight < READS_AT_ONCE && device.room(link) > 0 {
            let to = self.memory.span(self.started, longest.min(READ_PIECE));
            let (key, address) = Registration::split_handle(self.handle);
            device.read(link, to, Span { address: address + self.started as u64, len: to.len, key })?;
            self.started += to.len as usize;
            self.in_flight += 1;
        }
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.started == self.memory.len() && self.in_flight == 0
    }
}
