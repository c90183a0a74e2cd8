//! Checks each arriving frame, and takes it and its pieces to where they belong.

use selvedge_error::{Error, Result};
use selvedge_settings::Path;
use selvedge_wire::{FRAME_MAX, Head, Inbox, Limits, LinkId};
use zerocopy::FromBytes;

use crate::access::nic::NicCopy;
use crate::collections::slab::NONE;
use crate::credit::cost;
use crate::frame::Announcement;
use crate::receive::bounce::BounceBuffer;
use crate::receive::matched::Method;
use crate::receive::matching::{Body, Offer, Summary, TINY};
use crate::send::operation::Stage;
use crate::{ACTIVE_HEADER_MAX, Active, Engine, Face, frame};

/// Where the pieces of the open frame go.
pub enum Arriving {
    Skipped,
    Matched(u32),
    /// A read of ours.
    Read(u32),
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
    /// [`NONE`] for an active message.
    matcher: u32,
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
                let start = if self.matcher == NONE { Active::payload_at(&self.bounce, self.header_len) } else { 0 };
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
        let [_, sort, ..]: [u32; 8] = zerocopy::transmute!(*head);
        let harmless = u32::from(!(frame::ACTIVE | frame::ACK)) << 8;
        // It is a message for the first context, and asks for no answer.
        let usual = sort & !harmless == frame::MESSAGE.into() && head.len as usize == part.len();
        if usual && let Some((needs_credit, used_up)) = self.deliver_at_once(link, head, part) {
            return if needs_credit { self.note_low_credit(link).map(|()| used_up) } else { Ok(used_up) };
        }
        std::hint::cold_path();
        let active = sort as u16 == u16::from_le_bytes([frame::MESSAGE, frame::ACTIVE]);
        if active && head.len as usize == part.len() && self.take_active(link, head.context, head.words[0], part)? {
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
    pub(crate) fn skip_partial(&mut self, link: LinkId, picks: impl Fn(u32) -> bool) {
        let arriving = &mut self.peers[link].arriving;
        if matches!(arriving, Arriving::Unexpected(partial) if picks(partial.matcher))
            && let Arriving::Unexpected(partial) = std::mem::replace(arriving, Arriving::Skipped)
        {
            self.acknowledge(&partial.summary, Err(Error::PeerClosed));
            self.bounce_buffers.give_back(partial.bounce);
        }
    }

    fn open(&mut self, link: LinkId, head: &Head, arriving: Arriving, part: &[u8]) -> Result<()> {
        let peer = &mut self.peers[link];
        (peer.arriving, peer.arriving_left) = (arriving, head.len as usize);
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
        let summary = Summary { tag: word, data: 0, len: payload.len(), link, epoch: 0, id: 0, flags: 0 };
        self.queue_active(&summary, bounce, header_len, None);
        Ok(true)
    }

    #[inline(never)]
    fn dispatch(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let len = head.len as usize;
        let whole = part.len() == len;
        if len > FRAME_MAX || part.len() > len || self.peers[link].arriving_left > 0 {
            return Err(Error::Malformed("a frame has the wrong length"));
        }
        let owes = head.kind == frame::ANNOUNCE || head.kind == frame::MESSAGE && head.flags & frame::ACK != 0;
        if owes && self.unanswered.find(link, head.id).is_some() {
            return Err(Error::Malformed("two messages name one operation"));
        }
        if (frame::MESSAGE..=frame::PING).contains(&head.kind) {
            self.charge(link, if head.kind == frame::MESSAGE { cost(len) } else { 0 })?;
        }
        match head.kind {
            frame::MESSAGE => return self.on_message(link, head, part),
            frame::DATA | frame::READ_DATA | frame::WRITE_DATA => return self.on_data(link, head, part),
            frame::WRITE if whole => self.on_whole_write(link, head, part),
            frame::WRITE => {
                self.open_write(link, head, len, None)?;
                return self.open(link, head, Arriving::Write, part);
            }
            _ if !whole => return Err(Error::Malformed("a short frame came in pieces")),
            frame::ANNOUNCE => return self.on_announce(link, head, part),
            frame::WRITE_OPEN => return self.on_write_open(link, head, part),
            frame::READ => return self.on_read(link, head, part),
            frame::ATOMIC => return self.on_atomic(link, head, part),
            frame::PING => self.on_ping(link, head),
            frame::PULL => return self.on_pull(link, head, part),
            frame::WINDOW => self.on_window(link, head),
            frame::PARK => self.on_park(link, head),
            frame::WITHDRAW => self.on_withdraw(link, head),
            frame::REFUSED => return self.on_refused(link, head),
            frame::SHARE => return self.on_share(link, head, part),
            frame::DONE => return self.on_done(link, head, part),
            frame::CREDIT => {
                self.peers[link].send_credit.receive(head)?;
                if !self.peers[link].queue.is_empty() {
                    self.mark_dirty(link);
                }
            }
            frame::GOODBYE => {
                self.peers[link].confirm(head.words[0]);
                return Err(Error::PeerClosed);
            }
            _ => return Err(Error::Malformed("a frame is of no known kind")),
        }
        Ok(())
    }

    fn on_data(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let (peer, aborted) = (&mut self.peers[link], head.flags & frame::ABORTED != 0);
        let (arriving, room) = match head.kind {
            frame::WRITE_DATA => {
                let write = peer.open_write.as_ref().filter(|write| write.nic == NicCopy::Unused);
                (Arriving::Write, write.map(|write| write.filled()..write.filled() + write.left()))
            }
            frame::DATA => {
                let matched =
                    self.matched.get(head.id).filter(|it| it.summary.link == link && it.method == Method::Stream);
                (Arriving::Matched(head.id), matched.map(|it| it.filled..it.window))
            }
            _ => {
                let read = self.operations.get(head.id).filter(|it| it.link == link && it.head.kind == frame::READ);
                (Arriving::Read(head.id), read.filter(|it| it.stage == Stage::Sent).map(|it| it.moved..it.wanted))
            }
        };
        match arriving {
            // An offered write may have ended before its sender gave up.
            Arriving::Write if aborted && head.len == 0 => peer.open_write = None,
            _ if room.is_none() && peer.closing => return self.open(link, head, Arriving::Skipped, part),
            _ if room.is_none_or(|room| {
                head.len as usize > room.len() || !aborted && head.words[0] != room.start as u64
            }) || aborted != (head.len == 0) =>
            {
                return Err(Error::Malformed("data came that nothing waits for"));
            }
            Arriving::Matched(id) if aborted => {
                self.end_matched(id, frame::status(head.words).and(Err(Error::Cancelled)))
            }
            arriving => return self.open(link, head, arriving, part),
        }
        Ok(())
    }

    /// The summary of a message with `len` bytes, and its matcher, which is [`NONE`] for an active message.
    #[inline]
    fn describe(&self, link: LinkId, head: &Head, len: usize) -> (Summary, Result<u32>) {
        let (peer, [tag, data]) = (&self.peers[link], head.words);
        let summary = Summary { tag, data, len, link, epoch: peer.epoch, id: head.id, flags: head.flags };
        let matcher = match head.flags & frame::ACTIVE {
            _ if peer.closing => Err(Error::PeerClosed),
            0 => self.matchers_of(peer.port, head.context).map(|first| first + u32::from(head.flags & frame::TAGGED)),
            _ => Ok(NONE),
        };
        (summary, matcher)
    }

    fn on_message(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let header_len = header_len(head, head.len as usize)?;
        let (summary, matcher) = self.describe(link, head, head.len as usize - header_len);
        let matcher = match matcher {
            Ok(matcher) => matcher,
            Err(error) => {
                self.answer_request(link, head, Err(error), &[]);
                return self.open(link, head, Arriving::Skipped, part);
            }
        };
        let whole = part.len() == head.len as usize;
        if matcher != NONE {
            self.reserve_for_message()?;
            if let Some(target) = self.match_message(matcher, &summary) {
                if whole {
                    self.deliver_and_report(target, summary, part);
                    return Ok(());
                }
                let matched = self.start_matched(target, summary, Method::Frame);
                return self.open(link, head, Arriving::Matched(matched), part);
            } else if whole && part.len() < TINY {
                let mut bytes = [0; TINY];
                selvedge_memory::copy(&mut bytes, part);
                self.add_unexpected(matcher, summary, Body::Tiny(bytes));
                return Ok(());
            }
        }
        let bounce =
            self.bounce_buffers.take(head.len as usize + if matcher == NONE { Active::OVERHEAD } else { 0 })?;
        let mut partial = PartialMessage { summary, matcher, bounce, header_len, filled: 0 };
        if !whole {
            return self.open(link, head, Arriving::Unexpected(Box::new(partial)), part);
        }
        partial.fill(part);
        self.message_complete(partial)
    }

    /// Deals with a message that is whole in its bounce buffer. A receive may have been posted while it arrived.
    fn message_complete(
        &mut self,
        PartialMessage { summary, matcher, bounce, header_len, .. }: PartialMessage,
    ) -> Result<()> {
        if matcher == NONE {
            self.acknowledge(&summary, Ok(()));
            self.queue_active(&summary, bounce, header_len, None);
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

    fn on_announce(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let malformed = Error::Malformed("an announcement makes no sense");
        let (Announcement { len, exposed }, rest) = Announcement::read_from_prefix(part).map_err(|_| malformed)?;
        let (header, device) = rest.split_at(header_len(head, rest.len())?);
        if device.len() > frame::OFFER_MAX || len > isize::MAX as u64 {
            return Err(malformed);
        }
        if head.flags & frame::SHORT_OF_CREDIT != 0 {
            self.ask_for_wider_window(link)?;
        }
        let (mut summary, matcher) = self.describe(link, head, len as usize);
        // The sender waits for an acknowledgement, unless it is asked for a stream.
        summary.flags |= frame::ACK_MATCH;
        let offer = Offer { exposed, device: device.into() };
        self.reserve_for_message()?;
        match matcher {
            Err(error) => self.acknowledge(&summary, Err(error)),
            Ok(NONE) => {
                let mut bounce = self.bounce_buffers.take(header.len() + Active::OVERHEAD)?;
                bounce.0[..header.len()].copy_from_slice(header);
                let pending = self.add_unexpected(NONE, summary, Body::Announced(offer));
                self.queue_active(&summary, bounce, header.len(), Some(pending));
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

/// The length of an active message's header, which lies within `available` bytes.
#[inline]
fn header_len(head: &Head, available: usize) -> Result<usize> {
    let len = if head.flags & frame::ACTIVE != 0 { usize::from(head.context) } else { 0 };
    if len > available.min(ACTIVE_HEADER_MAX) { Err(Error::Malformed("a header is too long")) } else { Ok(len) }
}
