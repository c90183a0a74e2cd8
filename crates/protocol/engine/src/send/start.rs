//! Starts the request that is first in a peer's queue, whole or by an announcement.

use selvedge_domain::{STAGED_WHOLE, Staged};
use selvedge_wire::{FRAME_MAX, LinkId, Outbox};

use crate::credit::cost;
use crate::frame::{Ack, Announcement, Flow, Frame, MessageHead};
use crate::ids::OperationId;
use crate::send::operation::{Fence, Request, Stage};
use crate::send::pump::Step;
use crate::{Engine, Face, Protocol, Work, frame};

impl<F: Face> Engine<F> {
    /// Sends the next frame of the operation that is first in the queue.
    pub(super) fn start_request(&mut self, out: &mut impl Outbox, link: LinkId) -> Step {
        if self.peers[link].sends.has_one_sided() {
            match self.notify_one_sided(out, link) {
                None if self.peers[link].sends.has_queued() => {}
                step => return step.unwrap_or(Step::Idle),
            }
        }
        let peer = &mut self.peers[link];
        let id = peer.sends.queued().first;
        let operation = &mut self.sender.operations[id];
        if operation.stage() == Stage::Started {
            return self.send_data(out, link, id, Flow::Write);
        }
        if operation.gathering.is_waiting() && peer.sends.queued().len == 1 {
            operation.gathering.pass_turn();
            return Step::Gathering;
        }
        if !peer.link.send_credit.has_frames() || operation.stage() == Stage::Offered {
            return Step::Idle;
        }
        if operation.fence != Fence::None
            && let Some(step) = self.pass_fence(out, link, id)
        {
            return step;
        }
        let peer = &self.peers[link];
        if (peer.link.reach.is_some() || peer.sends.has_one_sided() || !self.sender.operations[id].route.is_open())
            && let Some(step) = self.start_one_sided(out, link, id)
        {
            return step;
        }
        let operation = &mut self.sender.operations[id];
        if !matches!(operation.work(), Work::Send | Work::Flush) {
            self.peers[link].link.note_access();
            if self.peers[link].link.reach.is_some() {
                self.peers[link].link.note_access_by_frames(out, link);
            }
        }
        if operation.work() != Work::Send && operation.offer(out, &self.peers[link]) {
            return self.send_offer(out, link, id);
        }
        let request = operation.request;
        if operation.buffer.as_staged().is_some()
            && operation.work() == Work::Write
            && let Some(step) = self.offer_write(out, link, id)
        {
            return step;
        }
        match request {
            Request::Message(message) => self.start_message(out, link, id, message),
            Request::Write { .. } => self.send_whole(out, link, id, 0),
            _ => self.send_short(out, link, id),
        }
    }

    /// Sends a request whose first frame has nothing of its buffer.
    pub(super) fn send_short(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Step {
        let (peer, operation) = (&mut self.peers[link], &mut self.sender.operations[id]);
        if !operation.first_frame(id).put(out, link, operation.short_body()) {
            return Step::Blocked;
        }
        peer.link.send_credit.spend(0);
        if operation.work() == Work::Flush {
            peer.link.send_credit.uncount();
        }
        let data_follows = operation.work() == Work::Write && operation.wanted() > 0;
        self.set_stage(id, Stage::Started);
        if !data_follows {
            self.all_sent(id);
        }
        Step::Moved
    }

    fn start_message(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId, message: MessageHead) -> Step {
        let (peer, operation) = (&self.peers[link], &mut self.sender.operations[id]);
        let len = operation.prefix.bytes().len() + operation.wanted();
        // Where a round trip costs little, the receiver had better start on the first bytes while the rest are made ready.
        let whole_max =
            |memory: &mut dyn Staged| if peer.limits().local { memory.overlaps_from() } else { STAGED_WHOLE };
        let most = operation.buffer.as_staged().map_or(FRAME_MAX, whole_max);
        let eager = match operation.protocol {
            Protocol::Auto => len < peer.limits().rendezvous && !operation.buffer.needs_nic(),
            protocol => protocol != Protocol::Rendezvous,
        };
        if !eager || len > most {
            self.announce(out, id, message, eager, false)
        } else if peer.link.send_credit.covers(cost(len)) {
            self.send_whole(out, link, id, cost(len))
        } else if peer.link.send_credit.worth_waiting_for(cost(len)) {
            Step::Idle
        } else {
            self.announce(out, id, message, eager, true)
        }
    }

    /// Sends a message or a write as one frame.
    fn send_whole(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId, cost: i32) -> Step {
        let operation = &mut self.sender.operations[id];
        match operation.buffer.fetch(0, operation.wanted()) {
            Ok(ready) if ready == operation.wanted() => {}
            Ok(_) => return self.wait_for_device(),
            Err(error) => return self.fail_unsent(id, Err(error)),
        }
        let prefix = operation.prefix.bytes();
        let len = prefix.len() + operation.wanted();
        let head = operation.first_frame(id).head(len);
        match operation.buffer.contiguous().filter(|_| len <= self.peers[link].limits().inline) {
            Some(bytes) if out.put(link, &head, prefix, bytes) => {
                self.peers[link].link.send_credit.spend(cost);
                self.set_stage(id, Stage::Started);
                self.all_sent(id);
            }
            Some(_) => return Step::Blocked,
            None => {
                operation.cursor.set_prefix_left(prefix.len());
                let Some(taken) = self.open_frame(out, link, id, &head) else { return Step::Blocked };
                self.peers[link].link.send_credit.spend(cost);
                self.set_stage(id, Stage::Started);
                self.took(link, id, taken, len);
            }
        }
        Step::Moved
    }

    /// `eager` says that it would have gone whole, if it could.
    fn announce(
        &mut self,
        out: &mut impl Outbox,
        id: OperationId,
        message: MessageHead,
        eager: bool,
        short_of_credit: bool,
    ) -> Step {
        let operation = &mut self.sender.operations[id];
        let (link, peer) = (operation.link, &mut self.peers[operation.link]);
        let eager = eager && !operation.ack.on_match;
        // What a socket has taken may still be lost with its process, and no ping need follow it.
        let ack_arrival = operation.ack.on_arrival || !peer.limits().local;
        if !operation.offer(out, peer) && operation.wanted() >= peer.limits().direct.max(1) && !peer.link.is_closing() {
            operation.lending.set_exposed(operation.buffer.contiguous().and_then(|bytes| out.expose(link, bytes)));
        }
        let room = frame::OFFER_MAX - operation.prefix.bytes().len();
        let memory = operation.buffer.as_staged().filter(|_| peer.limits().local);
        let offer = memory.and_then(|memory| memory.offer(room)).map(<[u8]>::to_vec);
        if offer.is_some() && operation.lending.exposed().is_none() {
            // The name leads to no bytes. It lets the receiver ask whether the offer has been revoked.
            operation.lending.set_exposed(out.expose(link, &[]));
        }
        let readable =
            operation.lending.exposed().is_some() && !(peer.limits().local && operation.buffer.contiguous().is_none());
        let announcement = Announcement {
            operation: id.into(),
            message,
            len: operation.wanted(),
            exposed: operation.lending.exposed().unwrap_or_default(),
            readable,
            ack_arrival,
            eager: eager && operation.protocol != Protocol::Paced,
            short_of_credit,
        };
        self.sender.scratch.clear();
        self.sender.scratch.extend_from_slice(operation.prefix.bytes());
        if let Some(offer) = offer {
            self.sender.scratch.extend(offer);
        } else if let Some(name) = operation.lending.exposed().filter(|_| !peer.limits().local) {
            self.sender.scratch.extend_from_slice(out.keys(link, name).bytes());
        }
        if !Frame::Announce(announcement).put(out, link, &self.sender.scratch) {
            return Step::Blocked;
        }
        // A pull shows that the message is matched.
        operation.ack = Ack { on_arrival: ack_arrival, on_match: false };
        operation.cursor.set_prefix_left(0);
        peer.link.send_credit.spend(0);
        self.set_stage(id, Stage::Announced);
        if !eager {
            self.exempt_from_flushes(id);
        }
        Step::Moved
    }
}
