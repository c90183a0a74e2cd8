//! A device in use: its context, its pinned host memory, and its copies in flight.

use std::slice;
use std::sync::Mutex;
use std::task::Poll;

use selvedge_base::error::Result;
use selvedge_base::system::lock;

use super::relay::Relays;
use crate::Device;
use crate::driver::{self, Context, Direction, Event};

/// The most that one staged copy moves.
pub(super) const CHUNK: usize = 256 << 10;
const SLOT_SIZES: [usize; 3] = [512, 16 << 10, CHUNK];
/// Pinning is slow, so it is done this much at a time. Unpinning may wait for the program's kernels, so slots are kept.
const SLAB: usize = 4 * CHUNK;

pub(crate) struct Gpu {
    pub(super) device: Device,
    context: Box<dyn Context>,
    idle_events: Mutex<Vec<Event>>,
    idle_slots: [Mutex<Vec<usize>>; SLOT_SIZES.len()],
    pub(super) relays: Mutex<Relays>,
}

impl Gpu {
    /// The first call for a device makes its context, and so does the first after a reset.
    pub fn of(device: Device) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        // One from before a reset stays, since buffers may still name it.
        if let Some(gpu) = open.iter().rfind(|gpu| gpu.device == device).filter(|gpu| gpu.context.is_alive()) {
            return Ok(gpu);
        }
        let context = driver::of(device)?.open(device.index)?;
        let (idle_events, idle_slots, relays) = Default::default();
        let gpu = &*Box::leak(Box::new(Self { device, context, idle_events, idle_slots, relays }));
        open.push(gpu);
        Ok(gpu)
    }

    pub fn context(&self) -> &dyn Context {
        &*self.context
    }

    /// Lends pinned memory for `len` bytes, at most [`CHUNK`].
    pub(super) fn slot(&'static self, len: usize) -> Result<Slot> {
        let class = SLOT_SIZES.iter().position(|&size| len <= size).expect("a slot is at most a chunk");
        let mut idle = lock(&self.idle_slots[class]);
        if idle.is_empty() {
            let slab = self.context.allocate_pinned(SLAB)?;
            idle.extend((slab..slab + SLAB).step_by(SLOT_SIZES[class]));
        }
        Ok(Slot { gpu: self, class, address: idle.pop().expect("just filled"), len })
    }

    /// Starts a copy.
    ///
    /// # Safety
    /// The host's end is pinned for this device, and both ranges outlive the result.
    pub(super) unsafe fn copy(
        &'static self,
        direction: Direction,
        to: usize,
        from: usize,
        len: usize,
    ) -> Result<Flight> {
        let idle = lock(&self.idle_events).pop();
        let event = idle.map_or_else(|| self.context.new_event(), Ok)?;
        // SAFETY: the caller's promise. The event was idle, and a flight waits for its copy when it is dropped.
        let started = unsafe { self.context.copy(direction, to, from, len, event) };
        started.inspect_err(|_| lock(&self.idle_events).push(event))?;
        Ok(Flight { gpu: self, event, outcome: None })
    }
}

/// A piece of pinned host memory. It must outlive any [`Flight`] that uses it.
pub(super) struct Slot {
    pub gpu: &'static Gpu,
    class: usize,
    pub address: usize,
    pub len: usize,
}

impl Slot {
    /// The bytes. No copy may be writing them.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the slot owns this range of a slab that is never freed.
        unsafe { slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.len) }
    }

    /// The bytes. No copy may be using them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.address), self.len) }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.gpu.idle_slots[self.class]).push(self.address);
    }
}

/// A copy that has started. Dropping it waits for its end.
pub(super) struct Flight {
    gpu: &'static Gpu,
    event: Event,
    outcome: Option<Result<()>>,
}

impl Flight {
    pub fn poll(&mut self) -> Poll<Result<()>> {
        if self.outcome.is_none()
            && let Poll::Ready(outcome) = self.gpu.context.poll(self.event)
        {
            self.outcome = Some(outcome);
        }
        self.outcome.map_or(Poll::Pending, Poll::Ready)
    }

    pub fn wait(&mut self) -> Result<()> {
        crate::wait_for(|| self.poll())
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        // Whoever wanted the outcome has asked for it.
        let _ = self.wait();
        lock(&self.gpu.idle_events).push(self.event);
    }
}
