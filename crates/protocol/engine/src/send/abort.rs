//! Ends work early, while its link goes on. Once the outcome is reported, nothing touches the buffer.
//!
//! What the peer has seen of an operation stays behind without buffer or channel, until the protocol has run out.

use selvedge_base::error::Error;
use selvedge_domain::Buffer;
use selvedge_wire::{LinkId, Outbox};

use crate::frame::Frame;
use crate::ids::{ChannelNumber, OperationId};
use crate::send::operation::{Operation, Stage};
use crate::send::pump::OpenFrame;
use crate::{ChannelId, Completion, Engine, Face, Work};

impl<F: Face> Engine<F> {
    /// Cancels a channel's operations and flushes, and closes it. Other channels to the peer go on.
    pub fn cancel_channel(&mut self, out: &mut impl Outbox, channel: ChannelId) {
        if let Ok(link) = self.peers.link_of(channel.peer) {
            self.abort_channel(out, link, channel.number, Error::Cancelled);
            self.peers[link].channels.remove(channel.number);
        }
    }

    pub(super) fn abort_channel(&mut self, out: &mut impl Outbox, link: LinkId, number: ChannelNumber, error: Error) {
        if let Some(channel) = self.peers[link].channels.get(number) {
            self.abort_operations(out, channel.operations().to_vec(), error);
        }
    }

    /// Cancels every operation and receive whose buffer `picks` accepts, and takes back what is lent of any region.
    pub fn abort_buffers(&mut self, out: &mut impl Outbox, picks: impl Fn(&Buffer) -> bool) {
        self.recall_regions(out);
        self.abort_operations(out, self.sender.operations.select(|it| picks(&it.buffer)), Error::Cancelled);
        self.abort_receives(out, picks);
    }

    /// Cancels the operations and the matched receives whose tokens `picks` accepts, but no flush. It takes linear time.
    /// An operation that others have joined is picked by its own token, and takes them with it.
    pub fn abort_tokens(&mut self, out: &mut impl Outbox, picks: impl Fn(&F::Token) -> bool) {
        let is_picked = |it: &Operation<F::Token>| match &it.completion {
            _ if it.aborted || it.work() == Work::Flush => false,
            Completion::Token(token) => picks(token),
            Completion::Part(group) => picks(&self.sender.groups[*group].token),
            Completion::Nobody => false,
        };
        self.abort_operations(out, self.sender.operations.select(is_picked), Error::Cancelled);
        self.abort_matched_receives(out, |token, _| picks(token));
    }

    fn abort_operations(&mut self, out: &mut impl Outbox, mut ids: Vec<OperationId>, error: Error) {
        ids.sort_unstable_by_key(|&id| self.sender.operations[id].sequence);
        let mut revoked = None;
        for id in ids {
            if self.sender.operations[id].stage() == Stage::OneSided {
                let link = self.sender.operations[id].link;
                out.revoke(link);
                self.requeue_one_sided(link);
            }
            let operation = &self.sender.operations[id];
            let (link, peer) = (operation.link, &self.peers[operation.link]);
            let open = matches!(peer.link.outgoing.open_frame, OpenFrame::Operation { id: open, .. } if open == id);
            if (open || operation.lending.is_reachable()) && revoked.replace(link) != Some(link) {
                out.revoke(link);
            }
            self.abort(id, open, error);
        }
    }

    /// `open` says that the link has taken a part of a frame of it.
    pub(super) fn abort(&mut self, id: OperationId, open: bool, error: Error) {
        let link = self.sender.operations[id].link;
        self.work.mark_dirty(link);
        self.sender.operations[id].lending.end_loan();
        if matches!(self.sender.operations[id].stage(), Stage::Queued | Stage::Returning) {
            return self.finish(id, Err(error));
        }
        if open {
            self.detach_open_frame(link);
        }
        let operation = &mut self.sender.operations[id];
        operation.buffer = Buffer::default();
        operation.aborted = true;
        self.peers[link].link.outgoing.shared_copy.take_if(|copy| copy.id == id);
        self.report(id, Err(error));
        if open {
            self.frame_sent(link, id);
        }
        let Some(operation) = self.sender.operations.get(id) else { return };
        if operation.is_paused() {
            self.resume(link, id, usize::MAX);
        } else if operation.awaits_match() {
            self.reply(link, Frame::Withdraw { operation: id.into() });
        }
    }
}
