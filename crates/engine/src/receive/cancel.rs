//! Withdraws receives that no message has matched.

use std::collections::{HashMap, VecDeque};

use selvedge_error::Error;
use selvedge_wire::LinkId;

use crate::ids::{MatcherId, PoolId, PostedId};
use crate::receive::matching::{CLASSES, Receive};
use crate::{Engine, Face, QueueId, ReceiveId, Received};

/// Finds a matcher's receives by the names that their face gives them. Receives enter it only when one is cancelled,
/// so posting and matching pay nothing. It may name receives that have ended since.
#[derive(Default)]
pub struct Names {
    receives: HashMap<u64, VecDeque<ReceiveId>>,
    entries: usize,
    /// The sequence of the newest receive that has entered.
    newest: u64,
}

impl<F: Face> Engine<F> {
    /// Withdraws a receive that is not matched yet. The face hears of it now.
    pub fn cancel(&mut self, id: ReceiveId) -> bool {
        let current = self.receives.get(id.slot()).is_some_and(|it| ReceiveId::new(id.slot(), it.sequence) == id);
        if current {
            self.cancel_receive(id.slot());
        }
        current
    }

    /// Withdraws the oldest unmatched receive of a queue that [`Face::name_of`] gives this name.
    pub fn cancel_named(&mut self, queue: QueueId, name: u64) -> bool {
        CLASSES.into_iter().any(|class| {
            let matcher = MatcherId::of(queue, class);
            if !self.matchers.is_open(matcher) {
                return false;
            }
            let mut names = self.names_of(matcher);
            let mut cancelled = false;
            while !cancelled && let Some(id) = names.receives.get_mut(&name).and_then(VecDeque::pop_front) {
                cancelled = self.cancel(id);
            }
            let matcher = &mut self.matchers[matcher];
            matcher.names = (!matcher.posted.order.is_empty()).then_some(names);
            cancelled
        })
    }

    /// Takes a matcher's names, and brings them up to date.
    fn names_of(&mut self, matcher: MatcherId) -> Box<Names> {
        let (names, posted) = (self.matchers[matcher].names.take(), self.matchers[matcher].posted.order);
        let mut names = names.filter(|names| names.entries <= 2 * posted.len as usize).unwrap_or_default();
        let (mut index, mut newer) = (posted.last, Vec::new());
        while self.receives.get(index).is_some_and(|receive| receive.sequence > names.newest) {
            newer.push(index);
            index = self.receives.before(index);
        }
        for index in newer.into_iter().rev() {
            let Receive { token, sequence, .. } = &self.receives[index];
            names.receives.entry(F::name_of(token)).or_default().push_back(ReceiveId::new(index, *sequence));
            (names.entries, names.newest) = (names.entries + 1, *sequence);
        }
        names
    }

    /// Withdraws every unmatched receive of a queue.
    pub fn cancel_all(&mut self, queue: QueueId) {
        for class in CLASSES {
            let Some(matcher) = self.matchers.get_mut(MatcherId::of(queue, class)) else { return };
            for index in self.receives.ids(matcher.posted.order) {
                self.cancel_receive(index);
            }
        }
    }

    /// Fails the receives that only a peer which has gone could match, oldest first.
    pub(crate) fn fail_directed_receives(&mut self, link: LinkId, error: Error) {
        let mut directed = self.receives.select(|receive| receive.filter.from == link);
        directed.sort_unstable_by_key(|&index| self.receives[index].sequence);
        directed.into_iter().for_each(|index| self.fail_receive(index, error));
    }

    pub(crate) fn cancel_receive(&mut self, index: PostedId) {
        self.fail_receive(index, Error::Cancelled);
    }

    fn fail_receive(&mut self, index: PostedId, error: Error) {
        let matcher = &mut self.matchers[self.receives[index].matcher];
        let Receive { token, pool, filter, buffer, .. } = matcher.posted.remove(&mut self.receives, index);
        drop(buffer);
        let last = pool == PoolId::NONE || self.release_pool(pool);
        let received = Received { last, ..self.failed_receive(filter, error) };
        self.face.received(token, &received);
    }
}
