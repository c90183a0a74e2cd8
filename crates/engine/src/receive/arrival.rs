//! Checks each arriving frame, and takes it and its pieces to where they belong.

use std::ops::Range;

use selvedge_error::{Error, Result};
use selvedge_settings::Path;
use selvedge_wire::{FRAME_MAX, Head, Inbox, Limits, LinkId};

use crate::access::nic::NicCopy;
use crate::credit::cost;
use crate::frame::{Ack, Announcement, Flow, Frame, MessageHead, Origin};
use crate::ids::{MatchedId, MatcherId, OperationId};
use crate::receive::bounce::BounceBuffer;
use crate::receive::matched::Method;
use crate::receive::matching::{Body, Offer, Summary, TINY};
use crate::{ACTIVE_HEADER_MAX, Active, Class, Engine, Envelope, Face, Work, frame};

const STRAY_DATA: Error = Error::Malformed("data came that nothing waits for");

/// Where the pieces of the open frame go.
pub enum Arriving {
    Skipped,
    Matched(MatchedId),
    /// A read of ours.
    Read(OperationId),
    /// The peer's open write.
    Write,
    Unexpected(Box<PartialMessage>),
}

impl Arriving {
    /// Whether a part of a message has come.
    pub fn is_message(&self) -> bool {
        matches!(self, Self::Unexpected(_))
    }
}

/// A message that nobody expects yet. It takes no part in matching until it is whole.
pub struct PartialMessage {
    summary: Summary,
    /// [`MatcherId::NONE`] for an active message.
    matcher: MatcherId,
    bounce: BounceBuffer,
    header_len: usize,
    filled: usize,
}

impl PartialMessage {
    /// The run of the bounce buffer that the next bytes go to.
    #[inline]
    fn room(&mut self) -> &mut [u8] {
        let range = match self.filled.checked_sub(self.header_len) {
            None => self.filled..self.header_len,
            Some(filled) => {
                let start =
                    if self.matcher == MatcherId::NONE { Active::payload_at(&self.bounce, self.header_len) } else { 0 };
                start + filled..start + self.summary.len
            }
        };
        &mut self.bounce.0[range]
    }

    #[inline]
    fn fill(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = self.room();
            let (now, later) = bytes.split_at(bytes.len().min(room.len()));
            selvedge_memory::copy(room, now);
            (self.filled, bytes) = (self.filled + now.len(), later);
        }
    }
}

impl<F: Face> Inbox for Engine<F> {
    fn rail_up(&mut self, link: LinkId, path: Path, limits: Limits) {
        self.note_rail(link, path, limits);
    }

    #[inline(always)]
    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        self.frame_or_pause(link, head, part).map(drop)
    }

    /// It pauses when the last receive is used up. The caller is about to post more, which spares keeping messages.
    #[inline(always)]
    fn frame_or_pause(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<bool> {
        let usual = frame::is_simple_message(head) && head.len as usize == part.len();
        if usual && let Some((needs_credit, used_up)) = self.deliver_at_once(link, head, part) {
            return if needs_credit { self.note_low_credit(link).map(|()| used_up) } else { Ok(used_up) };
        }
        std::hint::cold_path();
        if frame::is_simple_active(head)
            && head.len as usize == part.len()
            && self.take_active(link, head.context, head.words[0], part)?
        {
            return Ok(false);
        }
        self.dispatch(link, &{ *head }, part).map(|()| false)
    }

    fn more(&mut self, link: LinkId, part: &[u8]) -> Result<()> {
        let peer = &mut self.peers[link];
        if part.len() > peer.arriving_left {
            return Err(Error::Malformed("a frame is longer than it said"));
        }
        match &mut peer.arriving {
            Arriving::Skipped => {}
            &mut Arriving::Matched(id) => {
                let matched = &mut self.matched[id];
                matched.target.buffer.write_piece(matched.filled, part, matched.summary.len);
            }
            &mut Arriving::Read(id) => {
                let operation = &mut self.operations[id];
                operation.buffer.write_piece(operation.moved, part, operation.wanted);
            }
            Arriving::Write => self.fill_write(link, part),
            Arriving::Unexpected(partial) => partial.fill(part),
        }
        self.placed(link, part.len())
    }

    fn land(&mut self, link: LinkId, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> bool {
        let peer = &mut self.peers[link];
        let left = peer.arriving_left;
        let run = match &mut peer.arriving {
            &mut Arriving::Matched(id) => {
                let matched = &mut self.matched[id];
                matched.target.buffer.run_mut(matched.filled)
            }
            &mut Arriving::Read(id) => {
                let operation = &mut self.operations[id];
                operation.buffer.run_mut(operation.moved)
            }
            Arriving::Write => {
                let Some(placed) = self.place_write(link, left, fill) else { return false };
                self.write_filled(link, placed);
                return self.placed(link, placed).is_ok();
            }
            // The last byte goes through `more`, which can report a failure to keep the message.
            Arriving::Unexpected(partial) => {
                let room = partial.room();
                let len = room.len().min(left.saturating_sub(1));
                if len == 0 {
                    return false;
                }
                let placed = fill(&mut room[..len]);
                partial.filled += placed;
                peer.arriving_left -= placed;
                return true;
            }
            Arriving::Skipped => return false,
        };
        let len = run.len().min(left);
        if len == 0 {
            return false;
        }
        let placed = fill(&mut run[..len]);
        self.placed(link, placed).is_ok()
    }
}

impl<F: Face> Engine<F> {
    /// Notes that `len` more bytes of the open frame are in place.
    fn placed(&mut self, link: LinkId, len: usize) -> Result<()> {
        let peer = &mut self.peers[link];
        peer.arriving_left -= len;
        match peer.arriving {
            Arriving::Matched(id) => self.matched[id].filled += len,
            Arriving::Read(id) => self.operations[id].moved += len,
            _ => {}
        }
        if peer.arriving_left > 0 {
            return Ok(());
        }
        match std::mem::replace(&mut peer.arriving, Arriving::Skipped) {
            Arriving::Matched(id) => self.frame_received(id),
            Arriving::Unexpected(partial) => return self.message_complete(*partial),
            _ => {}
        }
        Ok(())
    }

    /// Drops the half-arrived message of a peer, if `picks` accepts its matcher.
    pub(crate) fn skip_partial(&mut self, link: LinkId, picks: impl Fn(MatcherId) -> bool) {
        let arriving = &mut self.peers[link].arriving;
        if matches!(arriving, Arriving::Unexpected(partial) if picks(partial.matcher))
            && let Arriving::Unexpected(partial) = std::mem::replace(arriving, Arriving::Skipped)
        {
            self.acknowledge(&partial.summary, Err(Error::PeerClosed));
            self.bounce_buffers.give_back(partial.bounce);
        }
    }

    fn open(&mut self, link: LinkId, len: usize, arriving: Arriving, part: &[u8]) -> Result<()> {
        let peer = &mut self.peers[link];
        (peer.arriving, peer.arriving_left) = (arriving, len);
        self.more(link, part)
    }

    /// Queues a whole active message that asks for no answer, unless something about it is unusual.
    #[inline(never)]
    fn take_active(&mut self, link: LinkId, header_len: u16, word: u64, part: &[u8]) -> Result<bool> {
        let (peer, header_len) = (&self.peers[link], usize::from(header_len));
        if peer.closing || peer.arriving_left > 0 || part.len() > ACTIVE_HEADER_MAX || header_len > part.len() {
            return Ok(false);
        }
        self.charge(link, cost(part.len()))?;
        let mut bounce = self.bounce_buffers.take(part.len() + Active::OVERHEAD)?;
        let ((header, payload), at) = (part.split_at(header_len), Active::payload_at(&bounce, header_len));
        selvedge_memory::copy(&mut bounce.0, header);
        selvedge_memory::copy(&mut bounce.0[at..], payload);
        let summary = Summary::without_answer(link, word, payload.len());
        self.queue_active(&summary, bounce, header_len, None, false);
        Ok(true)
    }

    #[inline(never)]
    fn dispatch(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let len = head.len as usize;
        if len > FRAME_MAX || part.len() > len || self.peers[link].arriving_left > 0 {
            return Err(Error::Malformed("a frame has the wrong length"));
        }
        let (frame, body) = Frame::decode(head, part)?;
        if let Some(cost) = frame.cost(len) {
            self.charge(link, cost)?;
        }
        match frame {
            Frame::Message { origin, message } => self.on_message(link, origin, message, len, body)?,
            Frame::Announce(announcement) => self.on_announce(link, announcement, body)?,
            Frame::Write { origin, remote } if body.len() == len => self.on_whole_write(link, origin, remote, body),
            Frame::Write { origin, remote } => {
                self.open_write(link, origin, remote, len, None, None)?;
                self.open(link, len, Arriving::Write, body)?;
            }
            Frame::OpenWrite { origin, remote, len, notice, offer } => {
                self.open_write(link, origin, remote, len, notice, offer)?
            }
            Frame::Read { operation, remote, len, offer } => self.on_read(link, operation, remote, len, offer),
            Frame::Atomic { origin, remote, update } => self.on_atomic(link, origin, remote, update, body),
            Frame::Ping { operation } => self.on_ping(link, operation),
            Frame::Data { flow, offset } => self.on_data(link, flow, offset, len, body)?,
            Frame::Abort { flow, error } => self.on_abort(link, flow, error)?,
            Frame::Pull { operation, receive, len, window } => self.on_pull(link, operation, receive, len, window)?,
            Frame::Window { operation, receive, window } => self.on_window(link, operation, receive, window),
            Frame::Share { operation, ticket, to, len } => self.on_share(link, operation, ticket, to, len)?,
            Frame::Done(done) => self.on_done(link, done, body)?,
            Frame::Refused { channel, work, error } => self.on_refused(link, channel, work, error),
            Frame::Withdraw { operation } => self.on_withdraw(link, operation),
            Frame::Credit(grant) => {
                self.peers[link].send_credit.receive(grant)?;
                if !self.peers[link].queue.is_empty() {
                    self.mark_dirty(link);
                }
            }
            Frame::Park { served, unused, answer } => self.on_park(link, served, unused, answer),
            Frame::Goodbye { served } => {
                self.peers[link].confirm(served);
                return Err(Error::PeerClosed);
            }
        }
        Ok(())
    }

    /// Where the data of a flow goes, and the range of it that may come.
    fn expected(&self, link: LinkId, flow: Flow) -> Option<(Arriving, Range<usize>)> {
        match flow {
            Flow::Write => {
                let write = self.peers[link].open_write.as_ref().filter(|write| write.nic == NicCopy::Unused)?;
                Some((Arriving::Write, write.filled()..write.filled() + write.left()))
            }
            Flow::Message(named) => {
                let id = self.matched.resolve(named, |it| it.summary.link == link && it.method == Method::Stream)?;
                Some((Arriving::Matched(id), self.matched[id].filled..self.matched[id].window))
            }
            Flow::Read(named) => self.read_named(link, named).map(|(id, room)| (Arriving::Read(id), room)),
        }
    }

    fn on_data(&mut self, link: LinkId, flow: Flow, offset: u64, len: usize, part: &[u8]) -> Result<()> {
        match self.expected(link, flow) {
            Some((arriving, room)) if offset == room.start as u64 && len <= room.len() => {
                self.open(link, len, arriving, part)
            }
            None if self.peers[link].closing => self.open(link, len, Arriving::Skipped, part),
            _ => Err(STRAY_DATA),
        }
    }

    fn on_abort(&mut self, link: LinkId, flow: Flow, error: Error) -> Result<()> {
        match self.expected(link, flow) {
            // An offered write may have ended before its sender gave up.
            _ if flow == Flow::Write => self.peers[link].open_write = None,
            Some((Arriving::Matched(id), _)) => self.end_matched(id, Err(error)),
            None if self.peers[link].closing => {}
            _ => return Err(STRAY_DATA),
        }
        Ok(())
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
        if ack.is_wanted() && self.unanswered.find(link, operation).is_some() {
            return Err(Error::Malformed("two messages name one operation"));
        }
        let summary = Summary { epoch: peer.epoch, operation, ack, ..Summary::without_answer(link, 0, len) };
        let (summary, matcher) = match message {
            MessageHead::Active { word, .. } => (Summary { tag: word, ..summary }, Ok(MatcherId::NONE)),
            MessageHead::Queued(Envelope { class, context, tag, data }) => (
                Summary {
                    tag,
                    data: data.unwrap_or(0),
                    has_data: data.is_some(),
                    tagged: class == Class::Tagged,
                    ..summary
                },
                self.matchers_of(peer.port, context).map(|first| first.for_class(class)),
            ),
        };
        Ok((summary, if peer.closing { Err(Error::PeerClosed) } else { matcher }))
    }

    fn on_message(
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
                return self.open(link, len, Arriving::Skipped, part);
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
                return self.open(link, len, Arriving::Matched(matched), part);
            } else if whole && part.len() < TINY {
                let mut bytes = [0; TINY];
                selvedge_memory::copy(&mut bytes, part);
                self.add_unexpected(matcher, summary, Body::Tiny(bytes));
                return Ok(());
            }
        }
        let bounce = self.bounce_buffers.take(len + if matcher == MatcherId::NONE { Active::OVERHEAD } else { 0 })?;
        let mut partial = PartialMessage { summary, matcher, bounce, header_len, filled: 0 };
        if !whole {
            return self.open(link, len, Arriving::Unexpected(Box::new(partial)), part);
        }
        partial.fill(part);
        self.message_complete(partial)
    }

    /// Deals with a message that is whole in its bounce buffer. A receive may have been posted while it arrived.
    fn message_complete(
        &mut self,
        PartialMessage { summary, matcher, bounce, header_len, .. }: PartialMessage,
    ) -> Result<()> {
        if matcher == MatcherId::NONE {
            self.acknowledge(&summary, Ok(()));
            self.queue_active(&summary, bounce, header_len, None, false);
            return Ok(());
        }
        if let Err(error) = self.reserve_for_message() {
            self.bounce_buffers.give_back(bounce);
            return Err(error);
        }
        if let Some(target) = self.match_message(matcher, &summary) {
            self.deliver_and_report(target, summary, &bounce.0[..summary.len]);
            self.bounce_buffers.give_back(bounce);
        } else {
            self.add_unexpected(matcher, summary, Body::Buffered(bounce));
        }
        Ok(())
    }

    fn on_announce(&mut self, link: LinkId, announcement: Announcement, body: &[u8]) -> Result<()> {
        let Announcement { operation, message, len, exposed, readable, eager, .. } = announcement;
        let (header, device) = body.split_at(message.header_len());
        if announcement.short_of_credit {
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
                let mut bounce = self.bounce_buffers.take(header.len() + Active::OVERHEAD)?;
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
        self.matched.reserve().and_then(|()| self.unexpected.reserve())
    }
}
