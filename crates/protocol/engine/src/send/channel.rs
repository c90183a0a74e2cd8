//! Channels. Each is one ordered conversation with a peer, with its own operations, failures and flushes.

use std::collections::BTreeMap;

use selvedge_base::error::{Error, Result};
use selvedge_wire::{LinkId, PeerId};

use crate::collections::barriers::Barriers;
use crate::ids::{ChannelNumber, OperationId};
use crate::{Completion, Engine, Face, GroupId, Loss, Work};

/// Names a channel. A [`PeerId`] names the one that every peer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChannelId {
    /// The peer.
    pub peer: PeerId,
    pub(crate) number: ChannelNumber,
}

impl From<PeerId> for ChannelId {
    #[inline(always)]
    fn from(peer: PeerId) -> Self {
        Self { peer, number: ChannelNumber::FIRST }
    }
}

/// An operation's place in its channel.
#[derive(Clone, Copy)]
pub struct Membership {
    pub channel: ChannelNumber,
    place: u32,
    /// Whether flushes wait for it. They do not wait for a receive to be posted.
    flushed: bool,
}

/// A flush or a close that waits.
struct Waiter {
    group: GroupId,
    result: Result<()>,
}

#[derive(Default)]
pub struct Channel {
    /// Those that are unfinished, in no order.
    operations: Vec<OperationId>,
    /// How many have ended.
    ended: u64,
    flushes: Barriers<Waiter>,
    /// The first failure that no request carried, and that no flush has taken.
    unreported: Option<Error>,
    /// The first request that the peer refused since it last answered a ping. Its next answer covers that.
    refused: Option<Error>,
    /// The last failure that a flush reported. Flushes up to this sequence were waiting, so it is theirs too.
    reported: Option<(u64, Error)>,
    close: Option<Waiter>,
}

impl Channel {
    pub fn operations(&self) -> &[OperationId] {
        &self.operations
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    pub fn is_closing(&self) -> bool {
        self.close.is_some()
    }

    /// Whether a flush has nothing to wait for or to tell, as far as this end knows.
    pub fn is_quiet(&self) -> bool {
        self.operations.is_empty() && self.unreported.or(self.refused).is_none() && self.flushes.is_clear()
    }

    pub fn note_refusal(&mut self, error: Error) {
        self.refused.get_or_insert(error);
    }

    pub fn take_refusal(&mut self) -> Result<()> {
        self.refused.take().map_or(Ok(()), Err)
    }

    /// Keeps a failure for the next flush.
    pub fn keep_failure(&mut self, error: Error) {
        self.unreported.get_or_insert(error);
    }

    /// Fails the flush or close that follows `sequence`, and says whether there is one.
    pub fn fail_waiters(&mut self, sequence: u64, error: Error) -> bool {
        let mut any = false;
        for waiter in [self.flushes.waiter_after(sequence), self.close.as_mut()].into_iter().flatten() {
            waiter.result = waiter.result.and(Err(error));
            any = true;
        }
        any
    }

    /// Makes a part of `group` wait for the operations that flushes wait for.
    pub fn add_flush(&mut self, sequence: u64, group: GroupId) {
        let mut result = self.unreported.take().map_or(Ok(()), Err);
        if self.operations.is_empty() {
            result = result.and(self.take_refusal());
        }
        self.flushes.raise(sequence, Waiter { group, result });
    }

    /// Makes a part of `group` wait for every operation.
    pub fn add_close(&mut self, group: GroupId) {
        self.close = Some(Waiter { group, result: Ok(()) });
    }

    /// The oldest flush that has nothing left to wait for. `now` is the engine's sequence.
    fn next_flushed(&mut self, now: u64) -> Option<Waiter> {
        let (sequence, mut flush) = self.flushes.next_passed()?;
        match (flush.result, self.reported) {
            (Err(error), _) => self.reported = Some((now, error)),
            (Ok(()), Some((until, error))) if sequence <= until => flush.result = Err(error),
            _ => {}
        }
        Some(flush)
    }
}

/// The channels of one peer.
#[derive(Default)]
pub struct Channels {
    first: Channel,
    opened: BTreeMap<ChannelNumber, Box<Channel>>,
    /// A face that opens channels does not use the first.
    any_opened: bool,
}

impl Channels {
    #[inline]
    pub fn get(&self, number: ChannelNumber) -> Option<&Channel> {
        if number == ChannelNumber::FIRST { Some(&self.first) } else { self.opened.get(&number).map(Box::as_ref) }
    }

    #[inline]
    pub fn get_mut(&mut self, number: ChannelNumber) -> Option<&mut Channel> {
        if number == ChannelNumber::FIRST {
            Some(&mut self.first)
        } else {
            self.opened.get_mut(&number).map(Box::as_mut)
        }
    }

    /// The channels in use.
    pub fn numbers(&self) -> Vec<ChannelNumber> {
        let first = !self.any_opened || !self.first.is_quiet();
        first.then_some(ChannelNumber::FIRST).into_iter().chain(self.opened.keys().copied()).collect()
    }

    /// A failure of the first channel that no flush has taken, if the face uses that.
    pub fn unreported(&self) -> Option<Error> {
        self.first.unreported.filter(|_| !self.any_opened)
    }

    pub fn are_all_closed(&self) -> bool {
        self.any_opened && self.opened.is_empty()
    }

    pub fn waiting_flushes(&self) -> usize {
        self.first.flushes.waiting() + self.opened.values().map(|it| it.flushes.waiting()).sum::<usize>()
    }

    pub fn remove(&mut self, number: ChannelNumber) {
        self.opened.remove(&number);
    }
}

impl<F: Face> Engine<F> {
    /// Opens one more channel to a peer. It lasts until it is closed or cancelled, or the peer is forgotten.
    pub fn open_channel(&mut self, peer: PeerId) -> Result<ChannelId> {
        let link = self.peers.link_of(peer)?;
        let channels = &mut self.peers[link].channels;
        loop {
            self.sender.last_channel = self.sender.last_channel.next();
            if channels.get(self.sender.last_channel).is_none() {
                channels.opened.insert(self.sender.last_channel, Box::default());
                channels.any_opened = true;
                return Ok(ChannelId { peer, number: self.sender.last_channel });
            }
        }
    }

    pub(super) fn channel(&mut self, link: LinkId, number: ChannelNumber) -> &mut Channel {
        self.peers[link].channels.get_mut(number).expect("a channel outlives its operations")
    }

    /// Enters a new operation in its channel.
    pub(super) fn join_channel(&mut self, id: OperationId, number: ChannelNumber) {
        let channel = self.channel(self.sender.operations[id].link, number);
        let place = channel.operations.len() as u32;
        channel.operations.push(id);
        channel.flushes.begin();
        self.sender.operations[id].membership = Some(Membership { channel: number, place, flushed: true });
    }

    /// Notes that an operation waits for a receive to be posted, which flushes do not.
    pub(super) fn exempt_from_flushes(&mut self, id: OperationId) {
        let operation = &mut self.sender.operations[id];
        let (link, sequence) = (operation.link, operation.sequence);
        if let Some(membership) = operation.membership.as_mut().filter(|it| it.flushed) {
            membership.flushed = false;
            let number = membership.channel;
            self.channel(link, number).flushes.end(sequence);
            self.end_waiters(link, number);
        }
    }

    /// Takes an operation out of its channel, and reports its outcome. Nothing touches its buffer any more.
    pub(super) fn report(&mut self, id: OperationId, result: Result<()>) {
        let operation = &mut self.sender.operations[id];
        let Some(Membership { channel: number, place, flushed }) = operation.membership.take() else { return };
        let (link, sequence, work) = (operation.link, operation.sequence, operation.work());
        let completion = std::mem::replace(&mut operation.completion, Completion::Nobody);
        let own_result = operation.list.as_ref().map_or(result, |list| list.outcome(0, result));
        let channel = self.channel(link, number);
        channel.operations.swap_remove(place as usize);
        channel.ended += 1;
        if flushed {
            channel.flushes.end(sequence);
        }
        let flush_tells = result.is_err_and(|error| channel.fail_waiters(sequence, error));
        if let Some(&moved) = channel.operations.get(place as usize)
            && let Some(membership) = &mut self.sender.operations[moved].membership
        {
            membership.place = place;
        }
        match (completion, result) {
            _ if Some(id) == self.sender.posting => self.sender.posted = Some(result),
            (Completion::Token(token), _) => self.face.sent(token, own_result),
            (Completion::Part(group), _) => self.end_part(group, result),
            (Completion::Nobody, Err(error)) if work != Work::Flush => {
                if !flush_tells {
                    self.channel(link, number).keep_failure(error);
                }
                self.report_loss(link, work, error);
            }
            (Completion::Nobody, _) => {}
        }
        if let Some(list) = &self.sender.operations[id].list {
            for (index, &token) in (1..).zip(&list.joined) {
                self.face.sent(token, list.outcome(index, result));
            }
        }
        self.end_waiters(link, number);
    }

    /// Tells of a failure that no request carries.
    #[cold]
    pub(super) fn report_loss(&mut self, link: LinkId, work: Work, error: Error) {
        let peer = &self.peers[link];
        selvedge_base::fault!("lost one {} to {:?}: {error}", work.name(), peer.address());
        self.face.lost(&Loss { source: peer.source(), work, error });
        self.note_loss(peer.port(), error);
    }

    /// Ends a channel's flushes, and its close, if they have nothing left to wait for.
    pub(super) fn end_waiters(&mut self, link: LinkId, number: ChannelNumber) {
        let now = self.sequence;
        while let Some(flush) = self.channel(link, number).next_flushed(now) {
            self.end_part(flush.group, flush.result);
        }
        let channel = self.channel(link, number);
        if channel.operations.is_empty()
            && let Some(close) = channel.close.take()
        {
            self.peers[link].channels.remove(number);
            self.end_part(close.group, close.result);
        }
    }

    /// Gives `link` the channels of `alias`, which has sent nothing.
    pub(super) fn merge_channels(&mut self, alias: LinkId, link: LinkId) {
        let Channels { first, mut opened, any_opened } = std::mem::take(&mut self.peers[alias].channels);
        let channels = &mut self.peers[link].channels;
        channels.any_opened |= any_opened;
        channels.opened.append(&mut opened);
        channels.first.unreported = channels.first.unreported.or(first.unreported).or(first.refused);
        // They are numbered anew, to come after what the other has.
        let Channel { mut operations, mut flushes, .. } = first;
        operations.sort_unstable_by_key(|&id| self.sender.operations[id].sequence);
        for id in operations {
            flushes.end(self.sender.operations[id].sequence);
            self.sender.operations[id].sequence = self.next_sequence();
            self.join_channel(id, ChannelNumber::FIRST);
            while let Some((_, waiter)) = flushes.next_passed() {
                let sequence = self.next_sequence();
                self.channel(link, ChannelNumber::FIRST).flushes.raise(sequence, waiter);
            }
        }
    }
}
