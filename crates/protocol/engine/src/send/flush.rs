//! Flushes, fences, and the closing of channels.
//!
//! A flush waits for the channel's earlier operations, and for the answer to a ping. The peer answers once it has
//! served every earlier request, and has all of each message that a receive had matched. Nothing here waits for a
//! receive to be posted, unless the message is one that its sender takes for eager and the peer has no room for it.

use std::time::Duration;

use selvedge_base::error::{Error, Result};
use selvedge_domain::Buffer;
use selvedge_wire::{LinkId, Outbox};

use crate::credit::SendCredit;
use crate::frame::Ack;
use crate::ids::{ChannelNumber, OperationId};
use crate::peer::state::State;
use crate::send::operation::{Fence, Operation, Prefix, Request, Stage};
use crate::send::pump::Step;
use crate::{ChannelId, Completion, Engine, Face, GroupId, How, Posted, Work};

/// This many peers stay listed even if they are flushed, which keeps them on the fast path.
const ALWAYS_LISTED: usize = 16;

/// A channel that is closing, and since when none of its operations has ended.
pub struct ClosingChannel {
    channel: ChannelId,
    ended: u64,
    since: Option<Duration>,
    /// Whether the time is over, and a ping is to show that the peer can be heard.
    has_asked: bool,
}

fn ping<T>() -> Operation<T> {
    Operation::new(Completion::Nobody, Request::Ping, Ack::ON_ARRIVAL, Prefix::EMPTY, Buffer::default())
}

impl<T> Operation<T> {
    /// Whether it goes on only if the peer's program receives.
    fn waits_for_receive(&self, credit: &SendCredit) -> bool {
        self.awaits_match() || self.stage() == Stage::Queued && credit.is_withheld()
    }
}

impl<F: Face> Engine<F> {
    /// Whether a flush would succeed at once.
    #[inline]
    pub fn is_flushed(&self, channel: impl Into<ChannelId>) -> bool {
        let ChannelId { peer, number } = channel.into();
        self.peers.link_of(peer).map(|link| &self.peers[link]).is_ok_and(|peer| {
            matches!(peer.state(), State::Idle | State::Up)
                && peer.link.is_confirmed()
                && peer.channels.get(number).is_some_and(|channel| channel.is_quiet())
        })
    }

    /// Whether the peer is known to have served every access, so that one by other means would pass none.
    #[inline]
    pub fn has_served_accesses(&self, channel: impl Into<ChannelId>) -> bool {
        let peer = self.peers.link_of(channel.into().peer).map(|link| &self.peers[link]);
        peer.is_ok_and(|peer| {
            peer.is_up() && peer.link.is_confirmed() && !peer.sends.has_queued() && !peer.sends.has_long_reads()
        })
    }

    /// Ends when everything before it on the channel is delivered and has ended, but for rendezvous that no receive has
    /// matched. It fails if any of that does, or did without a request to carry the failure.
    pub fn flush_channel(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        token: F::Token,
    ) -> Result<Posted> {
        let channel = channel.into();
        if self.is_flushed(channel) {
            return Ok(Posted::Done);
        }
        let link = self.link_of_open(channel)?;
        let group = self.open_group(token)?;
        let alive = match self.peers[link].state() {
            State::Down(error) if error != Error::PeerClosed => Err(error),
            _ => Ok(()),
        };
        // Callers flush in order to wait for a connection.
        let connecting = self.peers[link].state() == State::Dialling;
        let added = self.add_flush(out, link, channel.number, group, connecting);
        self.close_group(group, added.and(alive))
    }

    /// Flushes every channel. A peer that has gone is an error only if it took something with it.
    pub fn flush_channels(&mut self, out: &mut impl Outbox, token: F::Token) -> Result<Posted> {
        let group = self.open_group(token)?;
        let mut result = self.sender.orphaned_failure.take().map_or(Ok(()), Err);
        let mut listed = std::mem::take(&mut self.sender.unflushed);
        let crowded = listed.len() > ALWAYS_LISTED;
        listed.retain(|&link| {
            let mut any = false;
            for number in self.peers[link].channels.numbers() {
                let peer = &self.peers[link];
                // The ping of an earlier channel may have sent the last of one that was closing.
                let quiet = peer.channels.get(number).is_none_or(|it| it.is_quiet() && peer.link.is_confirmed());
                if !quiet && !peer.link.is_closing() {
                    result = result.and(self.add_flush(out, link, number, group, false));
                    any = true;
                }
            }
            let stays = any || !crowded;
            self.peers[link].set_listed(stays);
            stays
        });
        self.sender.unflushed = listed;
        self.close_group(group, result)
    }

    /// Makes sure that flushes of all channels, and fences, look at a peer.
    #[inline]
    pub(crate) fn list_unflushed(&mut self, link: LinkId) {
        if self.peers[link].set_listed(true) {
            self.sender.unflushed.push(link);
        }
    }

    fn add_flush(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        number: ChannelNumber,
        group: GroupId,
        must_ping: bool,
    ) -> Result<()> {
        let idle = self.channel(link, number).operations().is_empty() && self.peers[link].link.is_confirmed();
        if self.peers[link].link.is_closing() {
            return Err(Error::Cancelled);
        }
        if must_ping || !idle {
            self.post(out, link, number, ping(), How { queue: true, ..How::default() })?;
        }
        let sequence = self.next_sequence();
        self.channel(link, number).add_flush(sequence, group);
        self.add_part(group);
        self.end_waiters(link, number);
        Ok(())
    }

    /// Closes a channel from [`open_channel`](Self::open_channel). It ends as a flush does, but also waits for every
    /// rendezvous. If for the time of closing the peer posts no receive that it waits for, the rest fails.
    pub fn close_channel(&mut self, out: &mut impl Outbox, channel: ChannelId, token: F::Token) -> Result<Posted> {
        assert!(channel.number != ChannelNumber::FIRST, "a peer's first channel lasts as long as the peer");
        let link = self.link_of_open(channel)?;
        let group = self.open_group(token)?;
        let added = self.add_flush(out, link, channel.number, group, false);
        self.channel(link, channel.number).add_close(group);
        self.add_part(group);
        self.end_waiters(link, channel.number);
        if self.peers[link].channels.get(channel.number).is_some() {
            self.sender.closing.push(ClosingChannel { channel, ended: 0, since: None, has_asked: false });
        }
        self.close_group(group, added)
    }

    /// Whether [`tick`](Self::tick) has anything to time.
    pub fn needs_ticks(&self) -> bool {
        !self.sender.closing.is_empty()
    }

    /// Gives up the closes that have waited too long for a receive. `now` is the time since any fixed moment.
    pub fn tick(&mut self, out: &mut impl Outbox, now: Duration) {
        let mut closing = std::mem::take(&mut self.sender.closing);
        closing.retain_mut(|close| {
            let Ok(link) = self.peers.link_of(close.channel.peer) else { return false };
            let peer = &self.peers[link];
            let Some(channel) = peer.channels.get(close.channel.number) else { return false };
            let operations = &self.sender.operations;
            let waits = channel.operations().iter().all(|&id| operations[id].waits_for_receive(&peer.link.send_credit));
            // The answer to our own ping is no progress.
            if channel.ended() > close.ended + u64::from(close.has_asked) {
                (close.ended, close.since, close.has_asked) = (channel.ended(), None, false);
                return true;
            } else if !waits {
                close.since = close.since.filter(|_| close.has_asked);
                return true;
            } else if now - *close.since.get_or_insert(now) < self.sender.close_timeout {
                return true;
            } else if !std::mem::replace(&mut close.has_asked, true) {
                // The network may be down, and hide a receive. If this cannot be posted, the next tick gives up.
                _ = self.post(out, link, close.channel.number, ping(), How { queue: true, ..How::default() });
                return true;
            }
            let count =
                channel.operations().iter().filter(|&&id| self.sender.operations[id].work() == Work::Send).count();
            selvedge_base::fault!(
                "closing gave up {count} sends to {:?}, which posted no receive for them",
                peer.address()
            );
            self.abort_channel(out, link, close.channel.number, Error::TimedOut);
            false
        });
        self.sender.closing = closing;
    }

    /// Orders all later operations after all earlier ones. They are already, but for long reads and what NICs move.
    pub fn fence(&mut self) {
        self.sender.fences = self.sender.fences.wrapping_add(1);
        for &link in &self.sender.unflushed {
            let peer = &mut self.peers[link];
            peer.sends.fence();
            peer.update_fast_path();
        }
    }

    /// Takes the next step of the fence before the first operation in the queue. `None` means that it may start.
    pub(super) fn pass_fence(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Option<Step> {
        let peer = &self.peers[link];
        if peer.sends.has_one_sided() {
            return Some(Step::Idle);
        }
        // Only the peer knows which of the sends that wait are matched.
        if self.sender.operations[id].fence == Fence::Everything && peer.sends.may_have_matched() {
            let step = self.send_probe(out, link);
            if step == Step::Moved {
                self.sender.operations[id].fence = Fence::Answers;
            }
            return Some(step);
        }
        peer.sends.has_answers_due().then_some(Step::Idle)
    }

    /// Sends a ping that belongs to no channel, ahead of the queue.
    pub(super) fn send_probe(&mut self, out: &mut impl Outbox, link: LinkId) -> Step {
        if self.sender.operations.reserve().is_err() {
            return Step::Blocked;
        }
        let probe = Operation { link, sequence: self.next_sequence(), ..ping() };
        let probe = self.peers[link].sends.append(&mut self.sender.operations, probe);
        let step = self.send_short(out, link, probe);
        if step != Step::Moved {
            self.drop_operation(probe);
        }
        step
    }

    /// Ends a ping with the refusals that have come before its answer, which are those of the requests before it.
    pub(super) fn on_ping_answered(&mut self, link: LinkId, id: OperationId, answer: Result<()>, served: u64) {
        let (peer, operation) = (&mut self.peers[link], &self.sender.operations[id]);
        peer.link.confirm(if answer.is_ok() { operation.requests } else { served });
        let covered =
            if operation.stage() == Stage::Queued { peer.link.send_credit.requests() } else { operation.requests };
        let lost = if peer.link.has_confirmed(covered) { Ok(()) } else { answer };
        let channel = operation.membership.and_then(|it| peer.channels.get_mut(it.channel));
        let refused = channel.map_or(Ok(()), |channel| channel.take_refusal());
        self.finish(id, refused.and(lost));
    }

    pub(crate) fn on_refused(&mut self, link: LinkId, number: ChannelNumber, work: Work, error: Error) {
        if let Some(channel) = self.peers[link].channels.get_mut(number) {
            channel.note_refusal(error);
        }
        self.report_loss(link, work, error);
    }

    /// Fails the flushes of a peer that has gone without serving all that was sent.
    pub(crate) fn fail_unconfirmed(&mut self, link: LinkId, error: Error) {
        if self.peers[link].link.is_confirmed() {
            return;
        }
        for number in self.peers[link].channels.numbers() {
            let channel = self.channel(link, number);
            if !channel.fail_waiters(0, error) {
                channel.keep_failure(error);
            }
        }
    }
}
