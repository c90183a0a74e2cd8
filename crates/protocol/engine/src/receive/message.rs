//! Takes a message that arrives to its receive or its handler, or holds it as unexpected.

use selvedge_base::error::{Error, Result};
use selvedge_wire::LinkId;

use crate::credit::cost;
use crate::frame::{Ack, Announcement, MessageHead, Origin};
use crate::ids::MatcherId;
use crate::receive::arrival::Arriving;
use crate::receive::matched::Method;
use crate::receive::matching::{Body, Offer, Summary, TINY};
use crate::receive::partial::PartialMessage;
use crate::{ACTIVE_HEADER_MAX, Active, Class, Engine, Envelope, Face, Work};

impl<F: Face> Engine<F> {
    /// Queues a whole active message that asks for no answer, unless something about it is unusual.
    #[inline(never)]
    pub(super) fn take_active(&mut self, link: LinkId, header_len: u16, word: u64, part: &[u8]) -> Result<bool> {
        let (peer, header_len) = (&self.peers[link], usize::from(header_len));
        if peer.link.is_closing()
            || peer.link.incoming.arriving_left > 0
            || part.len() > ACTIVE_HEADER_MAX
            || header_len > part.len()
        {
            return Ok(false);
        }
        self.charge(link, cost(part.len()))?;
        let mut bounce = self.receiver.bounce_buffers.take(part.len() + Active::OVERHEAD)?;
        let ((header, payload), at) = (part.split_at(header_len), Active::payload_at(&bounce, header_len));
        selvedge_domain::copy(&mut bounce.0, header);
        selvedge_domain::copy(&mut bounce.0[at..], payload);
        let summary = Summary::without_answer(link, word, payload.len());
        self.queue_active(&summary, bounce, header_len, None, false);
        Ok(true)
    }

    /// The summary of a message with `len` bytes, and its matcher or why it is refused. An active message has none.
    #[inline(always)]
    fn describe(
        &self,
        link: LinkId,
        origin: Origin,
        message: MessageHead,
        len: usize,
    ) -> Result<(Summary, Result<MatcherId>)> {
        let (peer, (operation, ack)) = (&self.peers[link], origin.waiter());
        if ack.is_wanted() && self.receiver.unanswered.find(link, operation).is_some() {
            return Err(Error::Malformed("two messages name one operation"));
        }
        let mut summary = Summary { epoch: peer.epoch(), operation, ack, ..Summary::without_answer(link, 0, len) };
        let matcher = match message {
            MessageHead::Active { word, .. } => {
                summary.tag = word;
                Ok(MatcherId::NONE)
            }
            MessageHead::Queued(Envelope { class, context, tag, data }) => {
                summary.tag = tag;
                summary.tagged = class == Class::Tagged;
                summary.data = data.unwrap_or(0);
                summary.has_data = data.is_some();
                self.matchers_of(peer.port(), context).map(|first| first.for_class(class))
            }
        };
        Ok((summary, if peer.link.is_closing() { Err(Error::PeerClosed) } else { matcher }))
    }

    pub(super) fn on_message(
        &mut self,
        link: LinkId,
        origin: Origin,
        message: MessageHead,
        len: usize,
        part: &[u8],
    ) -> Result<()> {
        let header_len = message.header_len();
        let (summary, matcher) = self.describe(link, origin, message, len - header_len)?;
        let matcher = match matcher {
            Ok(matcher) => matcher,
            Err(error) => {
                self.answer_request(link, origin, Work::Send, Err(error), &[]);
                return self.begin_arrival(link, len, Arriving::Skipped, part);
            }
        };
        let whole = part.len() == len;
        if matcher != MatcherId::NONE {
            self.reserve_for_message()?;
            if let Some(target) = self.match_message(matcher, &summary) {
                if whole {
                    self.deliver_and_report(target, summary, part);
                    return Ok(());
                }
                let matched = self.start_matched(target, summary, Method::Frame);
                return self.begin_arrival(link, len, Arriving::Matched(matched, false), part);
            }
            if whole && part.len() < TINY {
                let mut bytes = [0; _];
                selvedge_domain::copy(&mut bytes, part);
                self.add_unexpected(matcher, summary, Body::Tiny(bytes));
                return Ok(());
            }
        }
        let bounce =
            self.receiver.bounce_buffers.take(len + if matcher == MatcherId::NONE { Active::OVERHEAD } else { 0 })?;
        let mut partial = PartialMessage::new(summary, matcher, bounce, header_len);
        if !whole {
            return self.begin_arrival(link, len, Arriving::Unexpected(Box::new(partial)), part);
        }
        partial.fill(part);
        self.message_complete(partial)
    }

    /// Deals with a message that is whole in its bounce buffer. A receive may have been posted while it arrived.
    pub(super) fn message_complete(
        &mut self,
        PartialMessage { summary, matcher, bounce, header_len, .. }: PartialMessage,
    ) -> Result<()> {
        if matcher == MatcherId::NONE {
            self.acknowledge(&summary, Ok(()));
            self.queue_active(&summary, bounce, header_len, None, false);
            return Ok(());
        }
        if let Err(error) = self.reserve_for_message() {
            self.receiver.bounce_buffers.give_back(bounce);
            return Err(error);
        }
        if let Some(target) = self.match_message(matcher, &summary) {
            self.deliver_and_report(target, summary, &bounce.0[..summary.len]);
            self.receiver.bounce_buffers.give_back(bounce);
        } else {
            self.add_unexpected(matcher, summary, Body::Buffered(bounce));
        }
        Ok(())
    }

    /// Drops the half-arrived message of a peer, if `picks` accepts its matcher.
    pub(super) fn skip_partial(&mut self, link: LinkId, picks: impl Fn(MatcherId) -> bool) {
        let arriving = &mut self.peers[link].link.incoming.arriving;
        if matches!(arriving, Arriving::Unexpected(partial) if picks(partial.matcher))
            && let Arriving::Unexpected(partial) = std::mem::replace(arriving, Arriving::Skipped)
        {
            self.acknowledge(&partial.summary, Err(Error::PeerClosed));
            self.receiver.bounce_buffers.give_back(partial.bounce);
        }
    }

    pub(super) fn on_announce(&mut self, link: LinkId, announcement: Announcement, body: &[u8]) -> Result<()> {
        let Announcement { operation, message, len, exposed, readable, eager, .. } = announcement;
        let (header, device) = body.split_at(message.header_len());
        if device.len() > crate::frame::KEYS_MAX && !self.peers[link].limits().local {
            return Err(Error::Malformed("an announcement has too many keys"));
        } else if announcement.short_of_credit {
            self.ask_for_wider_window(link)?;
        }
        // The sender waits for an acknowledgement, unless it is asked for a stream.
        let ack = Ack { on_arrival: announcement.ack_arrival, on_match: true };
        let (summary, matcher) = self.describe(link, Origin::Operation(operation, ack), message, len)?;
        let offer = Offer { exposed, readable, eager, device: device.into() };
        self.reserve_for_message()?;
        match matcher {
            Err(error) => self.acknowledge(&summary, Err(error)),
            Ok(MatcherId::NONE) => {
                let mut bounce = self.receiver.bounce_buffers.take(header.len() + Active::OVERHEAD)?;
                bounce.0[..header.len()].copy_from_slice(header);
                let pending = self.add_unexpected(MatcherId::NONE, summary, Body::Announced(offer));
                self.queue_active(&summary, bounce, header.len(), Some(pending), eager);
            }
            Ok(matcher) => match self.match_message(matcher, &summary) {
                Some(target) => {
                    let token = target.token;
                    if let Some(received) = self.receive_announced(target, summary, &offer) {
                        self.face.received(token, &received);
                    }
                }
                None => _ = self.add_unexpected(matcher, summary, Body::Announced(offer)),
            },
        }
        Ok(())
    }

    /// Makes room first, so that a matched receive cannot be lost for want of memory.
    #[inline]
    fn reserve_for_message(&mut self) -> Result<()> {
        self.receiver.matched.reserve().and_then(|()| self.receiver.unexpected.reserve())
    }
}
