//! Posts, matches and cancels receives, and keeps the messages that come first.

use selvedge_error::{Error, Result};
use selvedge_memory::Buffer;
use selvedge_wire::{Head, LinkId, Outbox};

use crate::credit::cost;
use crate::frame::Ack;
use crate::ids::{MatcherId, PoolId, PostedId, UnexpectedId};
use crate::peer::State;
use crate::receive::fetch::Next;
use crate::receive::matched::{Pool, Target};
use crate::receive::matching::{ANYBODY, Body, Filter, Receive, Summary, Unexpected};
use crate::{Engine, Face, MessageId, Pattern, QueueId, ReceiveId, Received, Receiving, frame};

const NO_QUEUE: Error = Error::Invalid("the receive queue is closed");

impl<F: Face> Engine<F> {
    /// Receives one message.
    #[inline(always)]
    pub fn receive(
        &mut self,
        out: &mut impl Outbox,
        queue: QueueId,
        pattern: Pattern,
        buffer: Buffer,
        token: F::Token,
    ) -> Result<Receiving> {
        let (matcher, filter) = (MatcherId::of(queue, pattern.class), self.filter(pattern)?);
        let found = self.matchers.get_mut(matcher).filter(|it| it.open).ok_or(NO_QUEUE)?;
        if !found.unexpected.order.is_empty()
            && let Some(index) = found.unexpected.find(&self.unexpected, self.seed, filter)
        {
            return self.receive_unexpected(out, index, Target { token, buffer, pool: PoolId::NONE, offset: 0 });
        }
        if filter.from != ANYBODY && matches!(self.peers[filter.from].state, State::Down(_)) {
            std::hint::cold_path();
            return self.receive_from_departed(out, matcher, filter, buffer, token);
        }
        self.receives.reserve()?;
        self.sequence += 1;
        let sequence = self.sequence;
        let index = self
            .receives
            .append(&mut found.posted.order, Receive { filter, token, buffer, sequence, matcher, pool: PoolId::NONE });
        Ok(Receiving::Pending(ReceiveId::new(index, sequence)))
    }

    /// Posts a receive that is directed at a peer which is down, if that may yet send.
    #[inline(never)]
    fn receive_from_departed(
        &mut self,
        out: &mut impl Outbox,
        matcher: MatcherId,
        filter: Filter,
        buffer: Buffer,
        token: F::Token,
    ) -> Result<Receiving> {
        if let Some(error) = self.directed_receive_error(out, filter.from) {
            return Ok(Receiving::Done(self.failed_receive(filter, error)));
        }
        self.receives.reserve()?;
        let sequence = self.next_sequence();
        let receive = Receive { filter, token, buffer, sequence, matcher, pool: PoolId::NONE };
        let index = self.receives.append(&mut self.matchers[matcher].posted.order, receive);
        Ok(Receiving::Pending(ReceiveId::new(index, sequence)))
    }

    /// Why a receive that is directed at a peer must fail now. A peer that may have come back is tried afresh.
    fn directed_receive_error(&mut self, out: &mut impl Outbox, link: LinkId) -> Option<Error> {
        let State::Down(error) = self.peers[link].state else { return None };
        if !Self::fails_receives(error) {
            return None;
        }
        self.reach(out, self.peers[link].id).err()
    }

    pub(crate) fn fails_receives(error: Error) -> bool {
        error != Error::Cancelled && (error != Error::PeerClosed || F::GOODBYE_FAILS_RECEIVES)
    }

    pub(crate) fn failed_receive(&self, filter: Filter, error: Error) -> Received {
        let source = (error != Error::Cancelled).then(|| self.peers[filter.from].source());
        Received { result: Err(error), source, tag: filter.tag, ..Received::CANCELLED }
    }

    /// Receives messages end to end in one buffer, until fewer than `min_free` bytes are left.
    pub fn receive_many(
        &mut self,
        queue: QueueId,
        pattern: Pattern,
        buffer: Buffer,
        min_free: usize,
        token: F::Token,
    ) -> Result<()> {
        let (matcher, filter) = (MatcherId::of(queue, pattern.class), self.filter(pattern)?);
        if !self.matchers.is_open(matcher) {
            return Err(NO_QUEUE);
        }
        self.receives.reserve().and(self.pools.reserve())?;
        let pool = self.pools.insert(Pool { buffer, used: 0, min_free, holds: 1 });
        while let Some(index) = self.matchers[matcher].unexpected.find(&self.unexpected, self.seed, filter) {
            if let Err(error) = self.matched.reserve() {
                let last = self.release_pool(pool);
                self.face.received(token, &Received { result: Err(error), last, ..Received::CANCELLED });
                return Ok(());
            }
            let (target, used_up) = self.pools[pool].cut(token, pool, self.unexpected[index].summary.len);
            if let Some(received) = self.take_into(index, target) {
                self.face.received(token, &received);
            }
            if used_up {
                return Ok(());
            }
        }
        let sequence = self.next_sequence();
        let receive = Receive { filter, token, buffer: Buffer::default(), sequence, matcher, pool };
        self.receives.append(&mut self.matchers[matcher].posted.order, receive);
        Ok(())
    }

    #[inline(always)]
    fn filter(&self, Pattern { from, tag, ignore, .. }: Pattern) -> Result<Filter> {
        Ok(Filter { tag, ignore, from: from.map_or(Ok(ANYBODY), |peer| self.peers.link_of(peer))? })
    }

    /// Gives an unexpected message to a receive, if it is tiny, fits, and needs no answer.
    #[inline(always)]
    fn receive_tiny(&mut self, index: UnexpectedId, buffer: &mut Buffer) -> Option<Received> {
        let Unexpected { summary, body: Body::Tiny(bytes), .. } = &self.unexpected[index] else { return None };
        let room = buffer.contiguous_mut()?.get_mut(..summary.len).filter(|_| !summary.ack.is_wanted())?;
        selvedge_memory::copy(room, &bytes[..summary.len]);
        let (link, peer) = (summary.link, &mut self.peers[summary.link]);
        let received = summary.received(peer.source(), summary.len);
        peer.held -= 1;
        self.budget.held -= 1;
        self.unmatch(index);
        self.unexpected.discard(index);
        self.drop_reference(link);
        Some(received)
    }

    #[inline(never)]
    fn receive_unexpected(
        &mut self,
        out: &mut impl Outbox,
        index: UnexpectedId,
        mut target: Target<F::Token>,
    ) -> Result<Receiving> {
        if let Some(received) = self.receive_tiny(index, &mut target.buffer) {
            return Ok(Receiving::Done(received));
        }
        self.matched.reserve()?;
        let link = self.unexpected[index].summary.link;
        let received = self.take_into(index, target);
        if self.peers[link].dirty {
            self.send_replies(out, link);
        }
        Ok(received.map_or(Receiving::Pending(ReceiveId::new(PostedId::NONE, 0)), Receiving::Done))
    }

    /// Gives an unexpected message to a receive. Returns the outcome, unless the face is told.
    #[inline]
    fn take_into(&mut self, index: UnexpectedId, target: Target<F::Token>) -> Option<Received> {
        let Unexpected { summary, body, .. } = self.take_unexpected(index);
        let received = match body {
            Body::Tiny(bytes) => self.deliver(target, summary, &bytes[..summary.len]),
            Body::Buffered(bounce) => {
                let received = self.deliver(target, summary, &bounce.0[..summary.len]);
                self.bounce_buffers.give_back(bounce);
                received
            }
            Body::Announced(offer) => self.receive_announced(target, summary, &offer),
            Body::Fetching(matched) => {
                self.matched[matched].redirect(Next::Deliver(target));
                None
            }
            Body::Lost(error) => Some(self.conclude(target, &summary, Err(error))),
        };
        self.drop_reference(summary.link);
        received
    }

    /// Offers an unexpected message to the posted receives once more, because their filters have changed.
    pub(crate) fn match_again(&mut self, index: UnexpectedId) {
        let Unexpected { summary, matcher, .. } = self.unexpected[index];
        if self.matched.reserve().is_ok()
            && let Some(target) = self.match_message(matcher, &summary)
        {
            let token = target.token;
            if let Some(received) = self.take_into(index, target) {
                self.face.received(token, &received);
            }
        }
    }

    /// Completes a receive with a whole message that asks for no answer, if that is all there is to do.
    /// Returns whether its sender is short of credit now, and whether no receive is left.
    #[inline(always)]
    pub(crate) fn deliver_at_once(&mut self, link: LinkId, head: &Head, bytes: &[u8]) -> Option<(bool, bool)> {
        let (peer, [tag, data]) = (&mut self.peers[link], head.words);
        let matcher = self.matchers.get_mut(peer.matchers.for_class(frame::class_of(head)))?;
        let index = matcher.posted.find(&self.receives, link, tag)?;
        let receive = self.receives.get_mut(index).filter(|receive| receive.pool == PoolId::NONE)?;
        let (token, room) = (receive.token, receive.buffer.contiguous_mut()?.get_mut(..bytes.len())?);
        selvedge_memory::copy(room, bytes);
        matcher.posted.remove(&mut self.receives, index);
        let needs_credit = peer.receive_credit.charge(cost(bytes.len()));
        let summary =
            Summary { data, has_data: frame::has_data(head), ..Summary::without_answer(link, tag, bytes.len()) };
        self.face.received(token, &summary.received(peer.source(), bytes.len()));
        Some((needs_credit, matcher.posted.order.is_empty()))
    }

    /// Takes the oldest receive, or a piece of it, that matches a message.
    #[inline]
    pub(crate) fn match_message(&mut self, matcher: MatcherId, message: &Summary) -> Option<Target<F::Token>> {
        let posted = &mut self.matchers[matcher].posted;
        let index = posted.find(&self.receives, message.link, message.tag)?;
        let Receive { token, pool, .. } = self.receives[index];
        if pool == PoolId::NONE {
            return Some(Target { token, buffer: posted.remove(&mut self.receives, index).buffer, pool, offset: 0 });
        }
        let (target, used_up) = self.pools[pool].cut(token, pool, message.len);
        if used_up {
            posted.remove(&mut self.receives, index);
        }
        Some(target)
    }

    /// Keeps a message in the slot that was reserved. Without a matcher it counts as claimed.
    #[inline(always)]
    pub(crate) fn add_unexpected(&mut self, matcher: MatcherId, mut summary: Summary, body: Body) -> MessageId {
        let announced = matches!(body, Body::Announced(_));
        let eager = matches!(&body, Body::Announced(offer) if offer.eager);
        if !announced && summary.ack.on_arrival {
            self.acknowledge(&summary, Ok(()));
            summary.ack = Ack::NONE;
        }
        self.hold(summary.link);

        let sequence = self.next_sequence();
        let index = self.unexpected.insert(Unexpected { summary, body, sequence, matcher, spare: 0 });
        if let Some(matcher) = self.matchers.get_mut(matcher) {
            self.unexpected.push(&mut matcher.unexpected.order, index);
        }
        if summary.ack.is_wanted() {
            self.unanswered.add(index, &summary);
            if eager && matcher != MatcherId::NONE {
                self.unanswered.want(index, &summary);
            }
        }
        MessageId::new(index, sequence)
    }

    #[inline]
    pub(crate) fn hold(&mut self, link: LinkId) {
        let peer = &mut self.peers[link];
        peer.references += 1;
        peer.held += 1;
        self.budget.held += 1;
    }

    /// Takes an unexpected message out. The caller inherits its reference to the peer.
    #[inline]
    pub(crate) fn take_unexpected(&mut self, index: UnexpectedId) -> Unexpected {
        self.unmatch(index);
        let unexpected = self.unexpected.remove(index);
        if unexpected.summary.ack.is_wanted() {
            self.unanswered.remove(index, &unexpected.summary);
        }
        self.peers[unexpected.summary.link].held -= 1;
        self.budget.held -= 1;
        unexpected
    }

    #[inline(always)]
    fn unmatch(&mut self, index: UnexpectedId) {
        let matcher = std::mem::replace(&mut self.unexpected[index].matcher, MatcherId::NONE);
        if let Some(matcher) = self.matchers.get_mut(matcher) {
            matcher.unexpected.unlink(&mut self.unexpected, index);
        }
    }

    /// Drops an unexpected message, and tells a sender that still waits.
    pub(crate) fn drop_unexpected(&mut self, index: UnexpectedId, status: Result<()>) {
        let Unexpected { summary, body, .. } = self.take_unexpected(index);
        match body {
            Body::Buffered(bounce) => self.bounce_buffers.give_back(bounce),
            Body::Fetching(matched) => _ = self.matched[matched].redirect(Next::Drop),
            _ => {}
        }
        self.acknowledge(&summary, status);
        self.drop_reference(summary.link);
    }

    /// Looks at the message that a receive would take.
    pub fn peek(&mut self, queue: QueueId, pattern: Pattern) -> Option<(MessageId, Received)> {
        let filter = self.filter(pattern).ok()?;
        let matcher = self.matchers.get_mut(MatcherId::of(queue, pattern.class))?;
        let index = matcher.unexpected.find(&self.unexpected, self.seed, filter)?;
        let Unexpected { summary, sequence, .. } = &self.unexpected[index];
        Some((MessageId::new(index, *sequence), summary.received(self.peers[summary.link].source(), summary.len)))
    }

    pub(crate) fn index_of(&self, id: MessageId) -> Option<UnexpectedId> {
        self.unexpected
            .get(id.slot())
            .filter(|unexpected| MessageId::new(id.slot(), unexpected.sequence) == id)
            .map(|_| id.slot())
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
