//! What the endpoint keeps for each pending operation. A slot's index is the operation's token.

use std::ops::{Index, IndexMut};
use std::task::Waker;

use selvedge_base::system::contain_panic;
use selvedge_worker::PeerId;

use crate::{Header, Result};

/// How an operation ended.
#[derive(Clone, Copy)]
pub struct Ended {
    pub(crate) result: Result<()>,
    /// Of the message that a receive matched.
    pub(crate) header: Option<Header>,
}

impl From<Result<()>> for Ended {
    #[inline(always)]
    fn from(result: Result<()>) -> Self {
        Self { result, header: None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Waiting,
    Ended,
}

/// The peer that an operation concerns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Party {
    Anyone,

    To(PeerId),
    Flushed(PeerId),
}

/// Its fields are separate, so that each step of an operation writes only those that it changes.
pub(crate) struct Slot {
    pub stage: Stage,
    pub ended: Ended,
    pub party: Party,
    pub watcher: Option<Watcher>,
}

pub(crate) enum Watcher {
    Task(Waker),
    /// The operation was dropped, and this keeps its buffer until the engine is done with it.
    Orphan(#[expect(dead_code, reason = "held for its drop")] Box<dyn Send>),
}

/// A free slot is [`Stage::Ended`] and has no watcher.
#[derive(Default)]
pub(crate) struct Slots {
    all: Vec<Slot>,
    free: Vec<usize>,
}

impl Slots {
    /// Takes a slot for a new operation, and returns its token.
    #[inline(always)]
    pub fn open(&mut self, party: Party) -> usize {
        let token = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.all[token];
        (slot.stage, slot.party) = (Stage::Waiting, party);

        token
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let (stage, ended, party) = (Stage::Ended, Ok(()).into(), Party::Anyone);
        self.all.push(Slot { stage, ended, party, watcher: None });
        self.all.len() - 1
    }

    #[inline(always)]
    pub fn close(&mut self, token: usize) {
        self.all[token].stage = Stage::Ended;
        self.free.push(token);
    }

    #[inline(always)]
    pub fn end(&mut self, token: usize, ended: Ended) {
        let slot = &mut self.all[token];
        (slot.stage, slot.ended) = (Stage::Ended, ended);
        if slot.watcher.is_some() {
            self.dismiss_watcher(token);
        }
    }

    /// Takes the outcome and closes the slot, if it has one.
    #[inline(always)]
    pub fn collect(&mut self, token: usize) -> Option<Ended> {
        (self.all[token].stage == Stage::Ended).then(|| {
            self.close(token);
            self.all[token].ended
        })
    }

    #[cold]
    fn dismiss_watcher(&mut self, token: usize) {
        match self.all[token].watcher.take() {
            Some(Watcher::Task(task)) => contain_panic(|| task.wake()),
            Some(orphan @ Watcher::Orphan(_)) => {
                self.close(token);
                contain_panic(|| drop(orphan));
            }
            None => {}
        }
    }
}

impl Index<usize> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, token: usize) -> &Slot {
        &self.all[token]
    }
}

impl IndexMut<usize> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, token: usize) -> &mut Slot {
        &mut self.all[token]
    }
}
