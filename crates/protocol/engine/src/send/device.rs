//! The initiator's side of writes and reads between the devices of two local processes.
//!
//! A write offers its buffer, and a read copies from what the target offers. `access::device` is the other side.

use selvedge_base::error::{Error, Result};
use selvedge_domain::WORD_MAX;
use selvedge_wire::{LinkId, Outbox};

use crate::frame::{Flow, Frame, OFFER_MAX};
use crate::ids::{OperationId, WireId};
use crate::send::operation::{Pull, Stage};
use crate::send::pump::Step;
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Sends a write with an offer in place of its data, unless it is to go as frames.
    #[cold]
    pub(super) fn offer_write(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Option<Step> {
        let (peer, operation) = (&mut self.peers[link], &mut self.sender.operations[id]);
        // A word may be a flag, and only frames keep the order within a list.
        let shortest = operation.list.iter().flat_map(|list| &list.ranges).map(|range| range.len).min();
        if !peer.limits().local || peer.link.is_closing() || shortest.unwrap_or(operation.wanted()) <= WORD_MAX {
            return None;
        }
        let offer = operation.buffer.as_staged()?.offer(OFFER_MAX)?.to_vec();
        // The name leads to no bytes. It lets the target ask whether the offer has been revoked.
        let name = out.expose(link, &[])?;
        operation.ack.on_arrival = true;
        if !operation.first_frame(id).put(out, link, operation.short_body()) {
            self.sender.to_conceal.push((link, name));
            return Some(Step::Blocked);
        }
        peer.link.send_credit.spend(0);
        operation.lending.set_exposed(Some(name));
        operation.requests = peer.link.send_credit.requests();
        self.set_stage(id, Stage::Offered);
        self.reply_with(link, Frame::Offer { flow: Flow::Write, name }, &offer);
        Some(Step::Moved)
    }

    /// Takes the offer that stands for the data of a read. Each offer gets one answer.
    pub(crate) fn on_read_offer(&mut self, link: LinkId, named: WireId<OperationId>, offer: &[u8]) -> Result<()> {
        let is_closing = self.peers[link].link.is_closing();
        let is_new = |id: OperationId| self.sender.operations[id].pull == Pull::None;
        match self.sender.read_named(link, named).filter(|(id, room)| room.start == 0 && is_new(*id)) {
            Some((id, room)) if self.peers[link].limits().local => {
                let read = &mut self.sender.operations[id];
                if read.buffer.as_staged().is_some_and(|memory| memory.pull(offer, room.len())) {
                    read.pull = Pull::Copying;
                    self.peers[link].link.outgoing.pulling.push_back(named);
                    self.work.mark_dirty(link);
                    return Ok(());
                }
            }
            None if !is_closing => return Err(Error::Malformed("an offer came that nothing waits for")),
            _ => {}
        }
        self.reply(link, Frame::Taken { operation: named, copied: false });
        Ok(())
    }

    /// Tells the peer of the oldest reads whose copies have ended. Returns whether there were any.
    #[cold]
    pub(crate) fn finish_pulled_reads(&mut self, link: LinkId) -> bool {
        let mut any = false;
        while let Some(&named) = self.peers[link].link.outgoing.pulling.front() {
            let id = self.sender.operations.resolve(named, |it| it.link == link && it.pull == Pull::Copying);
            // One that has ended meanwhile wants no data either.
            let mut copied = true;
            if let Some(read) = id.map(|id| &mut self.sender.operations[id]) {
                let std::task::Poll::Ready(outcome) = read.buffer.settle() else { break };
                copied = outcome.is_ok();
                read.pull = if copied { Pull::Copied } else { Pull::None };
            }
            self.peers[link].link.outgoing.pulling.pop_front();
            self.reply(link, Frame::Taken { operation: named, copied });
            any = true;
        }
        any
    }
}
