//! Lends a message of middling size to a local peer, which copies it once instead of our both copying it.
//!
//! That is quicker for one message that the peer waits for, and slower for a stream, which two processors copy at once.
//! Like an eager message, a lent one completes without being matched.

use selvedge_wire::{LinkId, Outbox};

use crate::matching::{Body, Kept};
use crate::{Engine, Face, MessageId, Protocol, frame};

impl<F: Face> Engine<F> {
    /// Whether an eager message is all that we have for the peer, and follows something that the peer sent.
    pub(crate) fn is_worth_lending(&mut self, out: &mut impl Outbox, link: LinkId, id: u32) -> bool {
        let (peer, operation) = (&mut self.peers[link], &self.operations[id]);
        let answers = std::mem::replace(&mut peer.last_heard, peer.intake.mark()) != peer.last_heard;
        let alone = peer.queue.len == 1 && peer.waiting.is_empty() && !peer.closing;
        let plain =
            operation.protocol == Protocol::Auto && operation.head.flags & (frame::ACTIVE | frame::ACK_MATCH) == 0;
        answers && alone && plain && operation.buffer.contiguous().is_some() && out.would_fetch(link)
    }

    /// Copies a lent message to a stash, so that its sender can go on. Failing that, it waits as any announced one.
    pub(crate) fn fetch_unmatched(&mut self, out: &mut impl Outbox, link: LinkId, id: MessageId) -> bool {
        let Some(index) = self.index_of(id) else { return false };
        let Kept { summary, body: Body::Announced(ref offer), .. } = self.kept[index] else { return false };
        let (from, peer) = (offer.exposed, &self.peers[link]);
        let current = summary.flags & frame::EXPOSED != 0 && summary.epoch == peer.epoch && !peer.closing;
        if !current || summary.len >= peer.limits.rendezvous || !self.can_stash(summary.len) {
            return false;
        }
        let Ok(mut stash) = self.stashes.take(summary.len) else { return false };
        if !out.fetch(link, &mut stash.0[..summary.len], from) {
            self.stashes.give_back(stash);
            return false;
        }
        self.acknowledge(&summary, Ok(()));
        self.peers[link].announced -= 1;
        let kept = &mut self.kept[index];
        (kept.body, kept.summary.flags) = (Body::Stashed(stash), summary.flags & !frame::ACK);
        true
    }
}
