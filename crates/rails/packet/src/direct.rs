//! Transfers in which the device touches the user's memory.
//!
//! Each registers its own range and ends that registration when it ends, so no stale page can be served.

use std::sync::{Arc, Condvar, Mutex, Weak};
use std::task::Poll;
use std::time::Duration;

use selvedge_base::error::Result;
use selvedge_base::system::lock;
use selvedge_domain::{Extent, NicPin};
use selvedge_wire::{LinkId, Transfer};

use crate::device::{Device, Span};
use crate::framing::Writer;
use crate::pool::Pool;
use crate::verbs::{Access, Domain, Registration};

/// A transfer is split into pieces of this size, so that the link's frames can pass between them.
const PIECE: usize = 1 << 20;
const PIECES_AT_ONCE: usize = 4;
/// How long the closing of a region waits for a transfer. Cutting one short breaks its connection.
const PATIENCE: Duration = Duration::from_secs(2);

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
        let memory = unsafe { domain.register(Extent::host(part.as_ptr(), part.len()), Access::Send) }?;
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

/// The registration of a transfer, which the thread that closes a region may end.
struct Held {
    memory: Mutex<Option<Registration>>,
    released: Condvar,
}

impl NicPin for Held {
    fn end(&self) {
        _ = self.released.wait_timeout_while(lock(&self.memory), PATIENCE, |memory| memory.is_some());
        *lock(&self.memory) = None;
    }
}

/// A read or write of memory that the peer has offered.
pub(crate) struct Copying {
    transfer: Transfer,
    held: Arc<Held>,
    len: usize,
    /// The peer's [`Registration::handle`].
    handle: u64,
    started: usize,
    pub in_flight: usize,
}

impl Copying {
    /// # Safety
    /// `memory` must stay valid until the copy is dropped or its NIC pin is ended.
    pub unsafe fn new(domain: &Arc<Domain>, transfer: Transfer, memory: Extent, handle: u64) -> Result<Self> {
        let access = if transfer == Transfer::FromRegion { Access::Send } else { Access::Fill };
        // SAFETY: the caller's promise.
        let registration = unsafe { domain.register(memory, access) }?;
        let held = Arc::new(Held { memory: Mutex::new(Some(registration)), released: Condvar::new() });
        Ok(Self { transfer, held, len: memory.len, handle, started: 0, in_flight: 0 })
    }

    pub fn nic_pin(&self) -> Weak<dyn NicPin> {
        Arc::<Held>::downgrade(&self.held)
    }

    /// Starts pieces of at most `longest` bytes while there is room. It is ready with its length, unless it was cut short.
    pub fn advance(&mut self, link: LinkId, device: &mut dyn Device, longest: usize) -> Result<Poll<Option<usize>>> {
        let memory = lock(&self.held.memory);
        while let Some(memory) = memory.as_ref().filter(|_| self.started < self.len)
            && self.in_flight < PIECES_AT_ONCE
            && device.room(link) > 0
        {
            let local = memory.span(self.started, longest.min(PIECE));
            let (key, address) = Registration::split_handle(self.handle);
            device.copy(link, self.transfer, local, Span { address: address + self.started as u64, key, ..local })?;
            self.started += local.len as usize;
            self.in_flight += 1;
        }
        let whole = self.started == self.len;
        let over = self.in_flight == 0 && (whole || memory.is_none());
        Ok(if over { Poll::Ready(whole.then_some(self.len)) } else { Poll::Pending })
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        *lock(&self.held.memory) = None;
        self.held.released.notify_all();
    }
}
