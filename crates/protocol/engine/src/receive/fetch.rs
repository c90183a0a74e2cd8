//! Unexpected messages whose senders still wait.
//!
//! A sender without credit announces even a message that should have gone at once. Its program may rely on that send's
//! ending without a receive, so we fetch it as soon as the budget has room.

use std::collections::{BTreeMap, BTreeSet};

use selvedge_base::error::{Error, Result};
use selvedge_domain::Buffer;
use selvedge_wire::LinkId;

use crate::frame::Ack;
use crate::ids::{MatcherId, OperationId, PoolId, UnexpectedId, WireId};
use crate::receive::matched::{Fetch, Next, Sink, Target};
use crate::receive::matching::{Body, Summary};
use crate::{Engine, Face};

/// The unexpected messages that owe their senders an answer.
#[derive(Default)]
pub struct Unanswered {
    /// By link and by the sender's operation.
    all: BTreeMap<(LinkId, WireId<OperationId>), UnexpectedId>,
    /// Those to fetch, with their lengths. Short ones go first, so that one which never fits holds up none.
    wanted: BTreeSet<(usize, UnexpectedId)>,
}

impl Unanswered {
    pub fn add(&mut self, index: UnexpectedId, summary: &Summary) {
        self.all.insert((summary.link, summary.operation), index);
    }

    pub fn want(&mut self, index: UnexpectedId, summary: &Summary) {
        self.wanted.insert((summary.len, index));
    }

    pub fn remove(&mut self, index: UnexpectedId, summary: &Summary) {
        if self.find(summary.link, summary.operation) == Some(index) {
            self.all.remove(&(summary.link, summary.operation));
        }
        self.wanted.remove(&(summary.len, index));
    }

    pub fn find(&self, link: LinkId, operation: WireId<OperationId>) -> Option<UnexpectedId> {
        self.all.get(&(link, operation)).copied()
    }

    pub fn of(&self, link: LinkId) -> Vec<UnexpectedId> {
        self.all.range((link, WireId::from_bits(0))..=(link, WireId::NONE)).map(|(_, &index)| index).collect()
    }

    #[inline(always)]
    pub fn wanted(&self) -> usize {
        self.wanted.len()
    }
}

impl<F: Face> Engine<F> {
    /// Starts the fetches that the budget has room for, and says whether there were any.
    pub(crate) fn start_fetches(&mut self) -> bool {
        let mut any = false;
        while let Some(&(len, index)) = self.receiver.unanswered.wanted.first()
            && self.has_room_for(len)
            && self.start_fetch(index)
        {
            any = true;
        }
        any
    }

    /// Starts to fetch an announced message, whatever the budget says. False means that it must be tried again.
    pub(super) fn start_fetch(&mut self, index: UnexpectedId) -> bool {
        if self.receiver.matched.reserve().is_err() {
            return false;
        }
        let summary = self.receiver.unexpected[index].summary;
        let mut bounce =
            match self.receiver.bounce_buffers.take(summary.len + usize::from(self.receiver.unexpected[index].spare)) {
                Ok(bounce) => bounce,
                Err(error) => {
                    selvedge_base::fault!(
                        "dropped {} bytes from {:?}: {error}",
                        summary.len,
                        self.peers[summary.link].address()
                    );
                    self.lose_unexpected(index, error);
                    return true;
                }
            };
        self.receiver.unanswered.remove(index, &summary);
        let unexpected = &mut self.receiver.unexpected[index];
        // The matched receive answers the sender.
        unexpected.summary.ack = Ack::NONE;
        let Body::Announced(offer) = std::mem::replace(&mut unexpected.body, Body::Tiny([0; _])) else {
            unreachable!("only announced messages are fetched");
        };
        // SAFETY: the matched receive owns the bounce buffer, whose bytes do not move, and drops the buffer first.
        let mut buffer = unsafe { Buffer::host(bounce.0.as_mut_ptr(), summary.len) };
        let method = self.choose_method(&mut buffer, &summary, &offer);
        let token = Sink::Fetch(Box::new(Fetch { bounce, next: Next::Keep(index) }));
        let matched = self.add_matched(Target { token, buffer, pool: PoolId::NONE, offset: 0 }, summary, method);
        self.receiver.matched[matched].keep_keys(&offer);
        self.receiver.unexpected[index].body = Body::Fetching(matched);
        true
    }

    /// Deals with a payload that has come, or failed to.
    pub(super) fn end_fetch(&mut self, Fetch { bounce, next }: Fetch<F::Token>, summary: Summary, result: Result<()>) {
        self.acknowledge(&summary, result);
        let summary = summary.without_ack();
        match (next, result) {
            (Next::Keep(index), Ok(())) => {
                self.receiver.unexpected[index].body = Body::Buffered(bounce);
                return self.release_actives(summary.link);
            }
            (Next::Keep(index), Err(error)) => {
                self.receiver.unexpected[index].body = Body::Lost(error);
                self.lose_unexpected(index, error);
            }
            // The matched receive that has just ended leaves room for one that a device needs.
            (Next::Deliver(target), Ok(())) => self.deliver_and_report(target, summary, &bounce.0[..summary.len]),
            (Next::Deliver(target), Err(_)) => self.report_received(target, &summary, result),
            (Next::Drop, _) => {}
        }
        self.receiver.bounce_buffers.give_back(bounce);
    }

    /// Gives up an unexpected message whose bytes will not come. If it is claimed, its receive is to fail.
    pub(super) fn lose_unexpected(&mut self, index: UnexpectedId, error: Error) {
        let unexpected = &mut self.receiver.unexpected[index];
        if unexpected.matcher != MatcherId::NONE {
            return self.drop_unexpected(index, Err(error));
        }
        let summary = unexpected.summary;
        unexpected.summary.ack = Ack::NONE;
        if matches!(unexpected.body, Body::Announced(_)) {
            unexpected.body = Body::Lost(error);
        }
        self.receiver.unanswered.remove(index, &summary);
        self.acknowledge(&summary, Err(error));
        self.release_actives(summary.link);
    }
}
