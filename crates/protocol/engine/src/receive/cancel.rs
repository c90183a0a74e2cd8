//! Withdraws receives that no message has matched.

use selvedge_base::error::Error;
use selvedge_domain::Buffer;
use selvedge_wire::{LinkId, Outbox};

use crate::ids::{MatcherId, PoolId, PostedId};
use crate::receive::matching::{CLASSES, CancelIndex, Receive};
use crate::{Engine, Face, QueueId, ReceiveId, Received};

impl<F: Face> Engine<F> {
    /// Withdraws a receive that is not matched yet. The face hears of it now.
    pub fn cancel(&mut self, id: ReceiveId) -> bool {
        let current =
            self.receiver.receives.get(id.slot()).is_some_and(|it| ReceiveId::new(id.slot(), it.sequence) == id);
        if current {
            self.cancel_receive(id.slot());
        }
        current
    }

    /// Withdraws the oldest unmatched receive of a queue that [`Face::name_of`] gives this name.
    pub fn cancel_named(&mut self, queue: QueueId, name: u64) -> bool {
        CLASSES.into_iter().any(|class| {
            let matcher = MatcherId::of(queue, class);
            if !self.receiver.matchers.is_open(matcher) {
                return false;
            }
            let mut by_name = self.take_cancel_index(matcher);
            let mut cancelled = false;
            while !cancelled && let Some(id) = by_name.take_oldest(name) {
                cancelled = self.cancel(id);
            }
            let matcher = &mut self.receiver.matchers[matcher];
            matcher.cancel_index = (!matcher.posted.order.is_empty()).then_some(by_name);
            cancelled
        })
    }

    /// Takes a matcher's index, and brings it up to date.
    fn take_cancel_index(&mut self, matcher: MatcherId) -> Box<CancelIndex> {
        let (by_name, posted) =
            (self.receiver.matchers[matcher].cancel_index.take(), self.receiver.matchers[matcher].posted.order);
        let mut by_name = by_name.filter(|by_name| !by_name.is_stale(posted.len as usize)).unwrap_or_default();
        let (mut index, mut newer) = (posted.last, Vec::new());
        while self.receiver.receives.get(index).is_some_and(|receive| by_name.lacks(receive.sequence)) {
            newer.push(index);
            index = self.receiver.receives.before(index);
        }
        for index in newer.into_iter().rev() {
            let Receive { token, sequence, .. } = &self.receiver.receives[index];
            by_name.add(F::name_of(token), index, *sequence);
        }
        by_name
    }

    /// Withdraws every unmatched receive of a queue.
    pub fn cancel_all(&mut self, queue: QueueId) {
        for class in CLASSES {
            let Some(matcher) = self.receiver.matchers.get_mut(MatcherId::of(queue, class)) else { return };
            for index in self.receiver.receives.ids(matcher.posted.order) {
                self.cancel_receive(index);
            }
        }
    }

    /// Withdraws the receives that only `peer` could match.
    pub fn cancel_directed(&mut self, peer: selvedge_wire::PeerId) {
        if let Ok(link) = self.peers.link_of(peer) {
            self.fail_directed_receives(link, Error::Cancelled);
        }
    }

    /// Fails the receives that only a peer which has gone could match, oldest first.
    pub(crate) fn fail_directed_receives(&mut self, link: LinkId, error: Error) {
        let mut directed = self.receiver.receives.select(|receive| receive.filter.from == link);
        directed.sort_unstable_by_key(|&index| self.receiver.receives[index].sequence);
        for index in directed {
            self.fail_receive(index, error);
        }
    }

    fn cancel_receive(&mut self, index: PostedId) {
        self.fail_receive(index, Error::Cancelled);
    }

    pub(super) fn fail_receive(&mut self, index: PostedId, error: Error) {
        let matcher = &mut self.receiver.matchers[self.receiver.receives[index].matcher];
        let Receive { token, pool, filter, buffer, .. } = matcher.posted.remove(&mut self.receiver.receives, index);
        drop(buffer);
        let last = pool == PoolId::NONE || self.release_pool(pool);
        let received = Received { last, ..self.failed_receive(filter, error) };
        self.face.received(token, &received);
    }

    /// Cancels every receive whose buffer `picks` accepts.
    pub(crate) fn abort_receives(&mut self, out: &mut impl Outbox, picks: impl Fn(&Buffer) -> bool) {
        for index in self
            .receiver
            .receives
            .select(|it| picks(self.receiver.pools.get(it.pool).map_or(&it.buffer, |it| &it.buffer)))
        {
            self.cancel_receive(index);
        }
        self.abort_matched_receives(out, |_, buffer| picks(buffer));
    }

    /// Cancels the receives that have matched a message, and that `picks` accepts.
    pub(crate) fn abort_matched_receives(&mut self, out: &mut impl Outbox, picks: impl Fn(&F::Token, &Buffer) -> bool) {
        for id in self.receiver.matched.select(|it| it.receive().is_some_and(|(token, buffer)| picks(token, buffer))) {
            self.abort_matched(out, id);
        }
    }
}
