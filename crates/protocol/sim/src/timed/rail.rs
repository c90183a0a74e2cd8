//! Joins an engine to the real replay and adapters, as the transport does, and charges the processor for their work.

use std::sync::{Arc, Mutex};

use selvedge_base::system::lock;
use selvedge_domain::{Extent, Registration, Rights};
use selvedge_packet::Adapters;
use selvedge_wire::replay::Replay;
use selvedge_wire::{Copying, Head, Keys, LinkId, Name, Outbox, Transfer};

use super::nic::{COPY_PER_BYTE, Fabric, Time};

/// The engine's work for a frame, at each end.
const FRAME: Time = 150.0;
/// Finding a pin, with the system call that rules out a change to its pages.
const LOOK_UP: Time = 250.0;
/// Cutting a range into a request.
const RANGE: Time = 40.0;

pub struct Rail {
    pub adapters: Adapters,
    pub replay: Replay,
    pub fabric: Arc<Mutex<Fabric>>,
    pub host: usize,
}

impl Rail {
    pub fn charge(&self, time: Time) {
        lock(&self.fabric).clocks[self.host] += time;
    }

    fn charge_frame(&self, len: usize) {
        self.charge(FRAME + COPY_PER_BYTE * len as Time);
        lock(&self.fabric).clocks[1 - self.host] += FRAME;
    }

    pub fn feed(&mut self, link: LinkId) {
        self.replay.acknowledge_if_due();
        // SAFETY: the link has this log alone, which makes no loan.
        unsafe { self.adapters.feed(link, &mut self.replay) };
    }
}

impl Outbox for Rail {
    fn put(&mut self, link: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        self.replay.acknowledge_in_passing();
        let taken = self.replay.put(head, first, second).then(|| self.charge_frame(head.len as usize));
        self.feed(link);
        taken.is_some()
    }

    fn begin(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Option<usize> {
        self.replay.begin(head).then(|| self.charge_frame(0)).map(|()| self.extend(link, part))
    }

    fn extend(&mut self, link: LinkId, part: &[u8]) -> usize {
        let taken = self.replay.extend(part);
        self.charge(COPY_PER_BYTE * taken as Time);
        self.feed(link);
        taken
    }

    fn dial(&mut self, _: LinkId) {}

    fn hang_up(&mut self, _: LinkId) {}

    unsafe fn offer(
        &mut self,
        link: LinkId,
        memory: Extent,
        handle: Option<&Registration>,
        writable: bool,
    ) -> Option<Name> {
        self.charge(LOOK_UP);
        // SAFETY: the caller's promise.
        Some(Name { rail: 0, bits: unsafe { self.adapters.offer(link, memory, handle, writable) }? })
    }

    fn keys(&mut self, link: LinkId, name: Name) -> Keys {
        self.adapters.keys(link, name.bits)
    }

    unsafe fn pin(&mut self, link: LinkId, memory: Extent, handle: &Registration, rights: Rights) -> Option<Keys> {
        // SAFETY: the caller's promise.
        unsafe { self.adapters.pin(link, memory, handle, rights) }
    }

    fn prepare_transfers(&mut self, link: LinkId) {
        self.adapters.prepare_transfers(link);
    }

    unsafe fn start_transfer(&mut self, link: LinkId, copying: Copying) -> Option<Transfer> {
        self.charge(LOOK_UP + RANGE * copying.spans.len() as Time);
        // SAFETY: the caller's promise.
        unsafe { self.adapters.start_transfer(link, copying) }
    }

    fn advance_transfers(&mut self, link: LinkId) -> bool {
        self.adapters.advance_transfers(link)
    }

    fn conceal(&mut self, link: LinkId, name: Name) {
        self.adapters.conceal(link, name.bits);
    }
}
