//! Holds the messages that come before their receives, and hands them over.

use selvedge_base::error::{Error, Result};
use selvedge_domain::Buffer;
use selvedge_wire::{Head, LinkId, Outbox};

use crate::frame::{self, Ack};
use crate::ids::{MatcherId, PoolId, PostedId, UnexpectedId};
use crate::receive::matched::{Next, Target};
use crate::receive::matching::{Body, Summary, TINY, Unexpected};
use crate::{Engine, Face, MessageId, Pattern, QueueId, ReceiveId, Received, Receiving};

impl<F: Face> Engine<F> {
    /// Keeps a whole [simple](frame::is_simple_message) message for which its peer's matcher has no receive, unless
    /// there is no memory for it. The caller charges it.
    #[inline(never)]
    pub(super) fn hold_simple(&mut self, link: LinkId, head: &Head, bytes: &[u8]) -> Option<()> {
        self.receiver.unexpected.reserve().ok()?;
        let peer = self.peers.get_mut(link)?;
        let matcher = peer.matchers().for_class(frame::class_of(head));
        let summary = Summary { epoch: peer.epoch(), ..Summary::simple(link, head, bytes.len()) };
        if bytes.len() >= TINY {
            return self.hold_buffered(matcher, &{ summary }, bytes);
        }
        let order = &mut self.receiver.matchers.get_mut(matcher)?.unexpected.order;
        self.sequence += 1;
        let sequence = self.sequence;
        let make = || Some(Unexpected { summary, body: Body::Tiny([0; _]), sequence, matcher, spare: 0 });
        let (_, held) = self.receiver.unexpected.try_append(order, make)?;
        // The bytes go straight to their place, since to read back what was just stored in pieces would stall.
        if let Body::Tiny(room) = &mut held.body {
            selvedge_domain::copy(room, bytes);
        }
        peer.add_reference();
        peer.messages.held += 1;
        self.budget.add_held(1);
        Some(())
    }

    #[inline(never)]
    fn hold_buffered(&mut self, matcher: MatcherId, summary: &Summary, bytes: &[u8]) -> Option<()> {
        let mut bounce = self.receiver.bounce_buffers.take(bytes.len()).ok()?;
        selvedge_domain::copy(&mut bounce.0, bytes);
        self.add_unexpected(matcher, *summary, Body::Buffered(bounce));
        Some(())
    }

    /// Keeps a message in the slot that was reserved. Without a matcher it counts as claimed.
    #[inline(always)]
    pub(super) fn add_unexpected(&mut self, matcher: MatcherId, mut summary: Summary, body: Body) -> MessageId {
        let announced = matches!(body, Body::Announced(_));
        let eager = matches!(&body, Body::Announced(offer) if offer.eager);
        if !announced && summary.ack.on_arrival {
            self.acknowledge(&summary, Ok(()));
            summary.ack = Ack::NONE;
        }
        self.hold(summary.link);

        let sequence = self.next_sequence();
        let index = self.receiver.unexpected.insert(Unexpected { summary, body, sequence, matcher, spare: 0 });
        if let Some(matcher) = self.receiver.matchers.get_mut(matcher) {
            self.receiver.unexpected.push(&mut matcher.unexpected.order, index);
        }
        if summary.ack.is_wanted() {
            self.receiver.unanswered.add(index, &summary);
            if eager && matcher != MatcherId::NONE {
                self.receiver.unanswered.want(index, &summary);
            }
        }
        MessageId::new(index, sequence)
    }

    #[inline]
    pub(super) fn hold(&mut self, link: LinkId) {
        let peer = &mut self.peers[link];
        peer.add_reference();
        peer.messages.held += 1;
        self.budget.add_held(1);
    }

    #[inline(never)]
    pub(super) fn receive_unexpected(
        &mut self,
        out: &mut impl Outbox,
        index: UnexpectedId,
        target: Target<F::Token>,
    ) -> Result<Receiving> {
        self.receiver.matched.reserve()?;
        let link = self.receiver.unexpected[index].summary.link;
        let received = self.take_into(index, target);
        if self.work.is_dirty(link) {
            self.send_replies(out, link);
        }
        Ok(received.map_or(Receiving::Pending(ReceiveId::new(PostedId::NONE, 0)), Receiving::Done))
    }

    /// Gives an unexpected message to a receive. Returns the outcome, unless the face is told.
    #[inline]
    pub(super) fn take_into(&mut self, index: UnexpectedId, target: Target<F::Token>) -> Option<Received> {
        let Unexpected { summary, body, .. } = self.take_unexpected(index);
        let received = match body {
            Body::Tiny(bytes) => self.deliver(target, summary, &bytes[..summary.len]),
            Body::Buffered(bounce) => {
                let received = self.deliver(target, summary, &bounce.0[..summary.len]);
                self.receiver.bounce_buffers.give_back(bounce);
                received
            }
            Body::Announced(offer) => self.receive_announced(target, summary, &offer),
            Body::Fetching(matched) => {
                self.receiver.matched[matched].redirect(Next::Deliver(target));
                None
            }
            Body::Lost(error) => Some(self.conclude(target, &summary, Err(error))),
        };
        self.drop_reference(summary.link);
        received
    }

    /// Offers an unexpected message to the posted receives once more, because their filters have changed.
    pub(super) fn match_again(&mut self, index: UnexpectedId) {
        let Unexpected { summary, matcher, .. } = self.receiver.unexpected[index];
        if self.receiver.matched.reserve().is_ok()
            && let Some(target) = self.match_message(matcher, &summary)
        {
            let token = target.token;
            if let Some(received) = self.take_into(index, target) {
                self.face.received(token, &received);
            }
        }
    }

    /// Takes an unexpected message out. The caller inherits its reference to the peer.
    #[inline]
    pub(super) fn take_unexpected(&mut self, index: UnexpectedId) -> Unexpected {
        self.unmatch(index);
        let unexpected = self.receiver.unexpected.remove(index);
        if unexpected.summary.ack.is_wanted() {
            self.receiver.unanswered.remove(index, &unexpected.summary);
        }
        self.peers[unexpected.summary.link].messages.held -= 1;
        self.budget.remove_held(1);
        unexpected
    }

    #[inline(always)]
    fn unmatch(&mut self, index: UnexpectedId) {
        let matcher = std::mem::replace(&mut self.receiver.unexpected[index].matcher, MatcherId::NONE);
        if let Some(matcher) = self.receiver.matchers.get_mut(matcher) {
            matcher.unexpected.unlink(&mut self.receiver.unexpected, index);
        }
    }

    /// Drops an unexpected message, and tells a sender that still waits.
    pub(super) fn drop_unexpected(&mut self, index: UnexpectedId, status: Result<()>) {
        let Unexpected { summary, body, .. } = self.take_unexpected(index);
        match body {
            Body::Buffered(bounce) => self.receiver.bounce_buffers.give_back(bounce),
            Body::Fetching(matched) => _ = self.receiver.matched[matched].redirect(Next::Drop),
            _ => {}
        }
        self.acknowledge(&summary, status);
        self.drop_reference(summary.link);
    }

    /// Looks at the message that a receive would take.
    pub fn peek(&mut self, queue: QueueId, pattern: Pattern) -> Option<(MessageId, Received)> {
        let filter = self.filter(pattern).ok()?;
        let matcher = self.receiver.matchers.get_mut(MatcherId::of(queue, pattern.class))?;
        let index = matcher.unexpected.find(&self.receiver.unexpected, self.receiver.seed, filter)?;
        let Unexpected { summary, sequence, .. } = &self.receiver.unexpected[index];
        Some((MessageId::new(index, *sequence), summary.received(self.peers[summary.link].source(), summary.len)))
    }

    pub(super) fn index_of(&self, id: MessageId) -> Option<UnexpectedId> {
        let message = self.receiver.unexpected.get(id.slot())?;
        (MessageId::new(id.slot(), message.sequence) == id).then_some(id.slot())
    }

    /// Takes a message out of matching, until it is received or discarded.
    pub fn claim(&mut self, id: MessageId) {
        if let Some(index) = self.index_of(id) {
            self.unmatch(index);
        }
    }

    /// Receives a message that was peeked at or claimed, or the payload of an active message.
    pub fn receive_claimed(
        &mut self,
        out: &mut impl Outbox,
        id: MessageId,
        buffer: Buffer,
        token: F::Token,
    ) -> Result<Receiving> {
        let index = self.index_of(id).ok_or(Error::Invalid("the message is gone"))?;
        self.receive_unexpected(out, index, Target { token, buffer, pool: PoolId::NONE, offset: 0 })
    }

    /// Drops a message. A sender that still waits succeeds if `code` is zero, and is refused with it otherwise.
    pub fn discard(&mut self, id: MessageId, code: i32) {
        if let Some(index) = self.index_of(id) {
            self.drop_unexpected(index, if code == 0 { Ok(()) } else { Err(Error::Refused(code)) });
        }
    }
}
