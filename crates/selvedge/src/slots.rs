//! What the endpoint keeps for each pending operation. A slot's index is the operation's token.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::task::Waker;

use selvedge_endpoint::PeerId;

use crate::{Error, Header, Result};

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
    /// The one peer that a receive listens to is gone, for the reason in its result. The engine leaves the receive
    /// posted, so its operation must cancel it.
    Bereft,
    /// A peer is gone, and the one that a receive listens to may be a second name for it.
    InDoubt,
}

/// The peer that an operation concerns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Party {
    Anyone,
    /// The one peer that a receive listens to.
    From(PeerId),
    To(PeerId),
    Flushed(PeerId),
}

/// Its fields are separate, so that each step of an operation writes only those that it changes.
pub(crate) struct Slot {
    pub stage: Stage,
    pub ended: Ended,
    pub party: Party,
    pub watcher: Option<Watcher>,
    /// Whether it is among the unsorted listeners, and under which peer it was last sorted.
    unsorted: bool,
    sorted: Option<PeerId>,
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
    /// At least the receives that listen to one peer. They are sorted only when a peer goes, so posting pays little.
    listeners: BTreeSet<(PeerId, usize)>,
    unsorted: Vec<usize>,
}

impl Slots {
    /// Takes a slot for a new operation, and returns its token.
    #[inline(always)]
    pub fn open(&mut self, party: Party) -> usize {
        let token = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.all[token];
        (slot.stage, slot.party) = (Stage::Waiting, party);
        if matches!(party, Party::From(_)) && !std::mem::replace(&mut slot.unsorted, true) {
            self.unsorted.push(token);
        }
        token
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let (stage, ended, party) = (Stage::Ended, Ok(()).into(), Party::Anyone);
        self.all.push(Slot { stage, ended, party, watcher: None, unsorted: false, sorted: None });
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

    #[cold]
    fn dismiss_watcher(&mut self, token: usize) {
        match self.all[token].watcher.take() {
            Some(Watcher::Task(task)) => task.wake(),
            Some(Watcher::Orphan(_)) => self.close(token),
            None => {}
        }
    }

    /// Tells the receives that listen to `gone`, and those that listen to one of `possible_aliases`.
    pub fn mourn(&mut self, gone: PeerId, error: Error, possible_aliases: impl Iterator<Item = PeerId>) {
        self.sort_listeners();
        for peer in possible_aliases.filter(|&alias| alias != gone).chain([gone]) {
            for &(_, token) in self.listeners.range((peer, 0)..=(peer, usize::MAX)) {
                let slot = &mut self.all[token];
                match slot.stage {
                    _ if slot.party != Party::From(peer) => continue,
                    Stage::Ended | Stage::Bereft => continue,
                    _ if peer == gone => slot.bereave(error),
                    _ => slot.stage = Stage::InDoubt,
                }
                if let Some(Watcher::Task(task)) = &slot.watcher {
                    task.wake_by_ref();
                }
            }
        }
    }

    fn sort_listeners(&mut self) {
        for token in self.unsorted.drain(..) {
            let slot = &mut self.all[token];
            slot.sorted.inspect(|&peer| _ = self.listeners.remove(&(peer, token)));
            (slot.unsorted, slot.sorted) = (false, slot.sender());
            self.listeners.extend(slot.sorted.map(|peer| (peer, token)));
        }
    }
}

impl Slot {
    pub fn sender(&self) -> Option<PeerId> {
        if let Party::From(peer) = self.party { Some(peer) } else { None }
    }

    #[cold]
    pub fn bereave(&mut self, error: Error) {
        (self.stage, self.ended) = (Stage::Bereft, Err(error).into());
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
