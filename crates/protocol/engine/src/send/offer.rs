//! Offers long buffers to the peer's NIC.

use selvedge_wire::{LinkId, Outbox};

use crate::ids::OperationId;
use crate::peer::Peer;
use crate::send::operation::{Operation, Request, Stage};
use crate::send::pump::Step;
use crate::{Engine, Face, Protocol, Work};

impl<T> Operation<T> {
    /// Offers a long buffer to the peer's NIC, and says whether the peer can reach it.
    #[inline]
    pub fn offer(&mut self, out: &mut impl Outbox, peer: &Peer) -> bool {
        let long = !peer.limits().local && (self.wanted() >= peer.limits().direct.max(1) || self.buffer.needs_nic());
        let may_wait = match self.work() {
            Work::Send => true,
            Work::Read => self.is_long_read(),
            Work::Write => self.protocol != Protocol::Eager,
            Work::Atomic | Work::Flush => false,
        };
        if long && may_wait && self.list.is_none() && self.lending.exposed().is_none() && !peer.link.is_closing() {
            let memory = self.buffer.as_extent(self.wanted());
            let (handle, writable) = (self.buffer.registration(), !self.sends_buffer());
            // SAFETY: an operation conceals what it has exposed before it ends.
            let name = memory.and_then(|memory| unsafe { out.offer(self.link, memory, handle, writable) });
            self.lending.set_exposed(name);
        }
        self.lending.exposed().is_some()
    }
}

impl<F: Face> Engine<F> {
    /// Sends a write or read whose buffer is offered.
    #[cold]
    pub(super) fn send_offer(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Step {
        let operation = &mut self.sender.operations[id];
        if let Request::Write { remote } = operation.request {
            operation.request = Request::OpenWrite { remote, notice: None };
        }
        // Only an acknowledgement tells that the NIC has done with the buffer.
        operation.ack.on_arrival = true;
        let keys = operation.lending.exposed().map(|name| out.keys(link, name)).unwrap_or_default();
        if !operation.first_frame(id).put(out, link, keys.bytes()) {
            return Step::Blocked;
        }
        self.peers[link].link.send_credit.spend(0);
        operation.requests = self.peers[link].link.send_credit.requests();
        if operation.work() == Work::Read {
            self.set_stage(id, Stage::Started);
            self.all_sent(id);
        } else {
            self.set_stage(id, Stage::Offered);
        }
        Step::Moved
    }
}
