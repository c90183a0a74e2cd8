//! Ends work early, while its link goes on. Once the outcome is reported, nothing touches the buffer.
//!
//! What the peer has seen of an operation stays behind without buffer or channel, until the protocol has run out.

use selvedge_error::Error;
use selvedge_memory::Buffer;
use selvedge_wire::{LinkId, Outbox, PortId};

use crate::frame::Frame;
use crate::ids::{ChannelNumber, OperationId, WireId};
use crate::send::operation::Stage;
use crate::send::pump::OpenFrame;
use crate::{ChannelId, Completion, Engine, Face};

impl<F: Face> Engine<F> {
    /// Cancels a channel's operations and flushes, and closes it. Other channels to the peer go on.
    pub fn cancel_channel(&mut self, out: &mut impl Outbox, channel: ChannelId) {
        if let Ok(link) = self.peers.link_of(channel.peer) {
            self.abort_channel(out, link, channel.number, Error::Cancelled);
            self.peers[link].channels.remove(channel.number);
        }
    }

    pub(crate) fn abort_channel(&mut self, out: &mut impl Outbox, link: LinkId, number: ChannelNumber, error: Error) {
        if let Some(channel) = self.peers[link].channels.get(number) {
            self.abort_operations(out, channel.operations().to_vec(), error);
        }
    }

    /// Cancels a port's oldest operation that [`Face::name_of`] gives this name, unless some of it has left.
    pub fn cancel_queued(&mut self, port: PortId, name: u64) -> bool {
        let named = self.operations.iter().filter(|(_, it)| {
            it.stage == Stage::Queued
                && self.peers[it.link].port == port
                && matches!(&it.completion, Completion::Token(token) if F::name_of(token) == name)
        });
        let oldest = named.filter(|(_, it)| it.exposed.is_none()).min_by_key(|(_, it)| it.sequence).map(|(id, _)| id);
        oldest.inspect(|&id| self.abort(id, false, Error::Cancelled)).is_some()
    }

    /// Cancels every operation and receive whose buffer `picks` accepts.
    pub fn abort_buffers(&mut self, out: &mut impl Outbox, picks: impl Fn(&Buffer) -> bool) {
        self.abort_operations(out, self.operations.select(|it| picks(&it.buffer)), Error::Cancelled);
        for index in self.receives.select(|it| picks(self.pools.get(it.pool).map_or(&it.buffer, |it| &it.buffer))) {
            self.cancel_receive(index);
        }
        for id in self.matched.select(|it| it.receive().is_some_and(|target| picks(target))) {
            self.abort_matched(out, id);
        }
    }

    fn abort_operations(&mut self, out: &mut impl Outbox, mut ids: Vec<OperationId>, error: Error) {
        ids.sort_unstable_by_key(|&id| self.operations[id].sequence);
        let mut revoked = None;
        for id in ids {
            let operation = &self.operations[id];
            let (link, peer) = (operation.link, &self.peers[operation.link]);
            let open = matches!(peer.open_frame, OpenFrame::Operation { id: open, .. } if open == id);
            if (open || operation.exposed.is_some() || operation.loan.is_some()) && revoked.replace(link) != Some(link)
            {
                out.revoke(link);
            }
            self.abort(id, open, error);
        }
    }

    /// `open` says that the link has taken a part of a frame of it.
    fn abort(&mut self, id: OperationId, open: bool, error: Error) {
        let link = self.operations[id].link;
        self.mark_dirty(link);
        self.operations[id].loan = None;
        if matches!(self.operations[id].stage, Stage::Queued | Stage::Returning) {
            return self.finish(id, Err(error));
        } else if open {
            self.detach_open_frame(link);
        }
        let operation = &mut self.operations[id];
        (operation.buffer, operation.aborted) = (Buffer::default(), true);
        self.peers[link].shared_copy.take_if(|copy| copy.id == id);
        self.report(id, Err(error));
        if open {
            self.frame_sent(link, id);
        }
        let Some(operation) = self.operations.get(id) else { return };
        if operation.is_paused() {
            self.resume(link, id, usize::MAX);
        } else if operation.awaits_match() {
            self.reply(link, Frame::Withdraw { operation: id.into() });
        }
    }

    /// Drops the message, unless a receive has matched it. That receive then asks for it, and is told.
    pub(crate) fn on_withdraw(&mut self, link: LinkId, operation: WireId<OperationId>) {
        if let Some(index) = self.unanswered.find(link, operation) {
            self.lose_unexpected(index, Error::PeerClosed);
        }
    }
}
