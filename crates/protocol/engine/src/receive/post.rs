//! Posts receives, and finds the one that takes a message.

use selvedge_base::error::{Error, Result};
use selvedge_domain::Buffer;
use selvedge_wire::{Head, LinkId, Outbox};

use crate::ids::{MatcherId, PoolId};
use crate::peer::state::State;
use crate::receive::matched::Target;
use crate::receive::matching::{ANYBODY, Filter, Receive, Summary};
use crate::{Engine, Face, Pattern, QueueId, ReceiveId, Received, Receiving, frame};

pub(super) const NO_QUEUE: Error = Error::Invalid("the receive queue is closed");

/// A receive that a whole message has completed.
pub(super) struct Filled<T> {
    pub token: T,
    pub message: Received,
    /// Whether it was the last that was posted.
    pub was_last: bool,
}

/// Why no receive was filled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unfilled {
    Unexpected,
    Unusual,
}

impl<F: Face> Engine<F> {
    /// Posts a receive to an open queue if no message waits and nothing is unusual, or else does nothing.
    /// `claim` gives its token, unless that fails too.
    #[inline(always)]
    pub fn post_at_once(
        &mut self,
        queue: QueueId,
        pattern: Pattern,
        buffer: Buffer,
        claim: impl FnOnce() -> Option<F::Token>,
    ) -> Option<(ReceiveId, F::Token)> {
        let matcher = MatcherId::of(queue, pattern.class);
        let (filter, mut posted) = (self.filter_of_live(pattern)?, None);
        let found = self.receiver.matchers.get_mut(matcher).filter(|it| it.unexpected.order.is_empty())?;
        debug_assert!(found.open, "the queue is closed");
        let (index, _) = self.receiver.receives.try_append(
            &mut found.posted.order,
            #[inline(always)]
            || {
                let token = claim()?;
                self.sequence += 1;
                posted = Some((self.sequence, token));
                Some(Receive { filter, token, buffer, sequence: self.sequence, matcher, pool: PoolId::NONE })
            },
        )?;
        posted.map(|(sequence, token)| (ReceiveId::new(index, sequence), token))
    }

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
        let found = self.receiver.matchers.get_mut(matcher).filter(|it| it.open).ok_or(NO_QUEUE)?;
        if !found.unexpected.order.is_empty()
            && let Some(index) = found.unexpected.find(&self.receiver.unexpected, self.receiver.seed, filter)
        {
            return self.receive_unexpected(out, index, Target { token, buffer, pool: PoolId::NONE, offset: 0 });
        }
        if filter.from != ANYBODY && matches!(self.peers[filter.from].state(), State::Down(_)) {
            std::hint::cold_path();
            return self.receive_from_departed(out, matcher, filter, buffer, token);
        }
        self.receiver.receives.reserve()?;
        self.sequence += 1;
        let sequence = self.sequence;
        let index = self
            .receiver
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
        self.receiver.receives.reserve()?;
        let sequence = self.next_sequence();
        let receive = Receive { filter, token, buffer, sequence, matcher, pool: PoolId::NONE };
        let index = self.receiver.receives.append(&mut self.receiver.matchers[matcher].posted.order, receive);
        Ok(Receiving::Pending(ReceiveId::new(index, sequence)))
    }

    /// Why a receive that is directed at a peer must fail now. A peer that may have come back is tried afresh.
    fn directed_receive_error(&mut self, out: &mut impl Outbox, link: LinkId) -> Option<Error> {
        let State::Down(error) = self.peers[link].state() else { return None };
        if !Self::fails_receives(error) {
            return None;
        }
        self.reach(out, self.peers[link].id()).err()
    }

    pub(crate) fn fails_receives(error: Error) -> bool {
        error != Error::Cancelled && (error != Error::PeerClosed || F::GOODBYE_FAILS_RECEIVES)
    }

    pub(super) fn failed_receive(&self, filter: Filter, error: Error) -> Received {
        let source = (error != Error::Cancelled).then(|| self.peers[filter.from].source());
        Received { result: Err(error), source, tag: filter.tag, ..Received::CANCELLED }
    }

    #[inline(always)]
    pub(super) fn filter(&self, Pattern { from, tag, ignore, .. }: Pattern) -> Result<Filter> {
        Ok(Filter { tag, ignore, from: from.map_or(Ok(ANYBODY), |peer| self.peers.link_of(peer))? })
    }

    /// As [`filter`](Self::filter), unless the pattern names a peer that is not up.
    #[inline(always)]
    pub(super) fn filter_of_live(&mut self, Pattern { from, tag, ignore, .. }: Pattern) -> Option<Filter> {
        let from = match from {
            Some(peer) => self.peers.named(peer).filter(|it| it.is_up()).map(|_| peer.index)?,
            None => ANYBODY,
        };
        Some(Filter { tag, ignore, from })
    }

    /// Copies a whole message that asks for no answer to its receive, if that is all there is to do.
    /// The caller charges it.
    #[inline(always)]
    pub(super) fn fill_receive(
        &mut self,
        link: LinkId,
        head: &Head,
        bytes: &[u8],
    ) -> std::result::Result<Filled<F::Token>, Unfilled> {
        let (peer, tag) = (&self.peers[link], head.words[0]);
        let matcher = self.receiver.matchers.get_mut(peer.matchers().for_class(frame::class_of(head)));
        let posted = &mut matcher.ok_or(Unfilled::Unusual)?.posted;
        let index = posted.find(&self.receiver.receives, link, tag).ok_or(Unfilled::Unexpected)?;
        let receive = self.receiver.receives.get_mut(index).filter(|receive| receive.pool == PoolId::NONE);
        let room = receive.and_then(|receive| receive.buffer.contiguous_mut()?.get_mut(..bytes.len()));
        selvedge_domain::copy(room.ok_or(Unfilled::Unusual)?, bytes);
        let token = posted.remove(&mut self.receiver.receives, index).token;
        let message = Summary::simple(link, head, bytes.len()).received(peer.source(), bytes.len());
        Ok(Filled { token, message, was_last: posted.order.is_empty() })
    }

    /// Takes the oldest receive, or a piece of it, that matches a message.
    #[inline]
    pub(super) fn match_message(&mut self, matcher: MatcherId, message: &Summary) -> Option<Target<F::Token>> {
        let posted = &mut self.receiver.matchers[matcher].posted;
        let index = posted.find(&self.receiver.receives, message.link, message.tag)?;
        let Receive { token, pool, .. } = self.receiver.receives[index];
        if pool == PoolId::NONE {
            return Some(Target {
                token,
                buffer: posted.remove(&mut self.receiver.receives, index).buffer,
                pool,
                offset: 0,
            });
        }
        let (target, used_up) = self.receiver.pools[pool].cut(token, pool, message.len);
        if used_up {
            posted.remove(&mut self.receiver.receives, index);
        }
        Some(target)
    }
}
