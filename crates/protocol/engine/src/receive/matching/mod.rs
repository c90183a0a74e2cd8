//! Pairs messages with receives, each in its order of arrival.
//!
//! Both sides are plain lists, and most look-ups end at the first entry. A longer search hashes the entries that it
//! passes, so each is passed once, and a deep queue costs a constant for each mask in use.

mod cancel_index;
mod chains;
mod entries;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

use std::ops::{Index, IndexMut};

use selvedge_wire::PortId;

use crate::ids::{Class, Id, MatcherId, QueueId};

pub use cancel_index::CancelIndex;
pub use entries::{ANYBODY, Body, Filter, NOBODY, Offer, Receive, Summary, TINY, Unexpected};

pub const CLASSES: [Class; 2] = [Class::Plain, Class::Tagged];

/// The receives and messages of one class of one queue.
#[derive(Default)]
pub struct Matcher {
    pub posted: posted::PostedQueue,
    pub unexpected: unexpected::UnexpectedQueue,
    pub open: bool,
    pub cancel_index: Option<Box<CancelIndex>>,
    /// The ports whose messages it takes.
    pub ports: Vec<PortId>,
}

/// One matcher for each class of each queue.
#[derive(Default)]
pub struct Matchers {
    all: Vec<Matcher>,
    free: Vec<QueueId>,
}

impl Matchers {
    pub fn open_queue(&mut self) -> QueueId {
        let queue = self.free.pop().unwrap_or_else(|| {
            let first = MatcherId::from_index(self.all.len() as u32);
            self.all.resize_with(self.all.len() + CLASSES.len(), Matcher::default);
            first.queue()
        });
        for class in CLASSES {
            self[MatcherId::of(queue, class)].open = true;
        }
        queue
    }

    /// The queue holds no receive and no message.
    pub fn close_queue(&mut self, queue: QueueId) {
        for class in CLASSES {
            self[MatcherId::of(queue, class)] = Matcher::default();
        }
        self.free.push(queue);
    }

    pub fn is_open(&self, id: MatcherId) -> bool {
        self.all.get(id.index()).is_some_and(|matcher| matcher.open)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: MatcherId) -> Option<&mut Matcher> {
        self.all.get_mut(id.index())
    }

    pub fn iter(&self) -> impl Iterator<Item = (MatcherId, &Matcher)> {
        (0..).map(MatcherId::from_index).zip(&self.all)
    }

    /// Forgets the hashes of all receives, because their filters have changed.
    pub fn rehash(&mut self) {
        for matcher in &mut self.all {
            matcher.posted.rehash();
        }
    }
}

impl Index<MatcherId> for Matchers {
    type Output = Matcher;

    #[inline(always)]
    fn index(&self, id: MatcherId) -> &Matcher {
        &self.all[id.index()]
    }
}

impl IndexMut<MatcherId> for Matchers {
    #[inline(always)]
    fn index_mut(&mut self, id: MatcherId) -> &mut Matcher {
        &mut self.all[id.index()]
    }
}
