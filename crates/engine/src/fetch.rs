//! Unexpected messages whose senders still wait.
//!
//! A sender without credit announces even a message that should have gone at once. Its program may rely on that send's
//! ending without a receive, so we fetch it as soon as the budget has room.

use std::collections::{BTreeMap, BTreeSet};

use selvedge_error::{Error, Result};
use selvedge_memory::Buffer;
use selvedge_wire::LinkId;

use crate::landing::{Sink, Target};
use crate::matching::{Body, Summary, TINY};
use crate::slab::NONE;
use crate::stash::Stash;
use crate::{Engine, Face, frame};

/// The kept messages that owe their senders an answer.
#[derive(Default)]
pub struct Owed {
    /// By link and by the sender's operation.
    all: BTreeMap<(LinkId, u32), u32>,
    /// Those to fetch, with their lengths. Short ones go first, so that one which never fits holds up none.
    wanted: BTreeSet<(usize, u32)>,
}

impl Owed {
    pub fn add(&mut self, index: u32, summary: &Summary) {
        self.all.insert((summary.link, summary.id), index);
    }

    pub fn want(&mut self, index: u32, summary: &Summary) {
        self.wanted.insert((summary.len, index));
    }

    pub fn remove(&mut self, index: u32, summary: &Summary) {
        if self.find(summary.link, summary.id) == Some(index) {
            self.all.remove(&(summary.link, summary.id));
        }
        self.wanted.remove(&(summary.len, index));
    }

    pub fn find(&self, link: LinkId, id: u32) -> Option<u32> {
        self.all.get(&(link, id)).copied()
    }

    pub fn of(&self, link: LinkId) -> Vec<u32> {
        self.all.range((link, 0)..=(link, u32::MAX)).map(|(_, &index)| index).collect()
    }

    #[inline(always)]
    pub fn wanted(&self) -> usize {
        self.wanted.len()
    }
}

/// A payload on its way into a stash.
pub struct Fetch<T> {
    stash: Stash,
    pub next: Next<T>,
}

/// What becomes of a fetched payload.
pub enum Next<T> {
    /// It is this kept message's.
    Keep(u32),
    /// A receive has matched the message meanwhile.
    Deliver(Target<T>),
    Drop,
}

impl<F: Face> Engine<F> {
    /// Starts the fetches that the budget has room for, and says whether there were any.
    pub(crate) fn start_fetches(&mut self) -> bool {
        let mut any = false;
        while let Some(&(len, index)) = self.owed.wanted.first()
            && self.has_room_for(len)
            && self.start_fetch(index)
        {
            any = true;
        }
        any
    }

    /// Starts to fetch an announced message, whatever the budget says. False means that it must be tried again.
    pub(crate) fn start_fetch(&mut self, index: u32) -> bool {
        if self.landings.reserve().is_err() {
            return false;
        }
        let summary = self.kept[index].summary;
        let mut stash = match self.stashes.take(summary.len + usize::from(self.kept[index].spare)) {
            Ok(stash) => stash,
            Err(error) => {
                selvedge_settings::fault!(
                    "dropped {} bytes from {:?}: {error}",
                    summary.len,
                    self.peers[summary.link].address
                );
                self.lose_kept(index, error);
                return true;
            }
        };
        self.owed.remove(index, &summary);
        let kept = &mut self.kept[index];
        // The landing answers the sender.
        kept.summary.flags &= !frame::ACK;
        let Body::Announced(offer) = std::mem::replace(&mut kept.body, Body::Tiny([0; TINY])) else {
            unreachable!("only announced messages are fetched");
        };
        // SAFETY: the landing owns the stash, whose bytes do not move, and drops the buffer first.
        let mut buffer = unsafe { Buffer::host(stash.0.as_mut_ptr(), summary.len) };
        let way = self.choose_way(&mut buffer, &summary, &offer);
        let token = Sink::Fetch(Box::new(Fetch { stash, next: Next::Keep(index) }));
        let landing = self.add_landing(Target { token, buffer, pool: NONE, offset: 0 }, summary, way);
        self.kept[index].body = Body::Fetching(landing);
        true
    }

    /// Deals with a payload that has come, or failed to.
    pub(crate) fn end_fetch(&mut self, Fetch { stash, next }: Fetch<F::Token>, summary: Summary, result: Result<()>) {
        self.acknowledge(&summary, result);
        let summary = Summary { flags: summary.flags & !frame::ACK, ..summary };
        match (next, result) {
            (Next::Keep(index), Ok(())) => {
                self.kept[index].body = Body::Stashed(stash);
                return self.release_actives(summary.link);
            }
            (Next::Keep(index), Err(error)) => {
                self.kept[index].body = Body::Lost(error);
                self.lose_kept(index, error);
            }
            // The landing that has just ended leaves room for one that a device needs.
            (Next::Deliver(target), Ok(())) => self.deliver_and_report(target, summary, &stash.0[..summary.len]),
            (Next::Deliver(target), Err(_)) => self.report_received(target, &summary, result),
            (Next::Drop, _) => {}
        }
        self.stashes.give_back(stash);
    }

    /// Gives up a kept message whose bytes will not come. If it is claimed, its receive is to fail.
    pub(crate) fn lose_kept(&mut self, index: u32, error: Error) {
        let kept = &mut self.kept[index];
        if kept.matcher != NONE {
            return self.drop_kept(index, Err(error));
        }
        let summary = kept.summary;
        kept.summary.flags &= !frame::ACK;
        if matches!(kept.body, Body::Announced(_)) {
            kept.body = Body::Lost(error);
        }
        self.owed.remove(index, &summary);
        self.acknowledge(&summary, Err(error));
        self.release_actives(summary.link);
    }
}
