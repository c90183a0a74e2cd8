//! Checks each arriving frame, and takes it and its pieces to where they belong.

use std::ops::Range;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_domain::Room;
use selvedge_wire::{FRAME_MAX, Head, Inbox, Limits, LinkId};

use crate::access::nic::NicCopy;
use crate::access::ranges::Ranges;
use crate::credit::cost;

use crate::frame::{Flow, Frame};
use crate::ids::{MatchedId, OperationId};
use crate::receive::matched::{MatchedReceive, Method, Target};
use crate::receive::partial::PartialMessage;
use crate::receive::post::{Filled, Unfilled};
use crate::{Engine, Face, frame};

const STRAY_DATA: Error = Error::Malformed("data came that nothing waits for");

/// Where the pieces of the open frame go.
#[derive(Default)]
pub enum Arriving {
    #[default]
    Skipped,
    /// With whether the frame ends where an element does.
    Matched(MatchedId, bool),
    /// A read of ours.
    Read(OperationId),
    /// The peer's open write.
    Write,
    Unexpected(Box<PartialMessage>),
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
        if frame::is_simple_message(head) && head.len as usize == part.len() {
            match self.fill_receive(link, head, part) {
                Ok(Filled { token, message, was_last }) => {
                    self.face.received(token, &message);
                    return self.charge(link, cost(part.len())).map(|()| was_last);
                }
                Err(Unfilled::Unexpected) => {
                    self.hold_simple(link, &{ *head }, part).ok_or(Error::OutOfMemory)?;
                    return self.charge(link, cost(part.len())).map(|()| false);
                }
                Err(Unfilled::Unusual) => {}
            }
        }
        std::hint::cold_path();
        if let Some(header_len) = frame::simple_active_header(head)
            && head.len as usize == part.len()
            && self.take_active(link, header_len, head.words[0], part)?
        {
            return Ok(false);
        }
        self.dispatch(link, &{ *head }, part).map(|()| false)
    }

    fn more(&mut self, link: LinkId, part: &[u8]) -> Result<()> {
        let incoming = &mut self.peers[link].link.incoming;
        if part.len() > incoming.arriving_left {
            return Err(Error::Malformed("a frame is longer than it said"));
        }
        match &mut incoming.arriving {
            Arriving::Skipped => {}
            &mut Arriving::Matched(id, ends_element) => {
                let MatchedReceive { target: Target { buffer, .. }, filled, summary, .. } =
                    &mut self.receiver.matched[id];
                if ends_element && part.len() == incoming.arriving_left {
                    buffer.write_elements(*filled, part);
                } else {
                    buffer.write_piece(*filled, part, summary.len);
                }
            }
            &mut Arriving::Read(id) => self.sender.fill_read(id, part),
            Arriving::Write => self.fill_write(link, part),
            Arriving::Unexpected(partial) => partial.fill(part),
        }
        self.placed(link, part.len())
    }

    fn land(&mut self, link: LinkId, fill: &mut dyn FnMut(&mut Room) -> usize) -> bool {
        let incoming = &mut self.peers[link].link.incoming;
        let (left, mut room) = (incoming.arriving_left, Room::default());
        let (buffer, offset) = match &mut incoming.arriving {
            &mut Arriving::Matched(id, _) => {
                let matched = &mut self.receiver.matched[id];
                (&mut matched.target.buffer, matched.filled)
            }
            &mut Arriving::Read(id) => self.sender.target_of_read(id),
            Arriving::Write => {
                drop(room);
                return self.land_write(link, left, fill).is_some_and(|placed| self.placed(link, placed).is_ok());
            }
            // The last byte goes through `more`, which can report a failure to keep the message.
            Arriving::Unexpected(partial) => {
                let run = partial.room();
                let len = run.len().min(left.saturating_sub(1));
                if len == 0 {
                    return false;
                }
                room.add_run(&mut run[..len]);
                let placed = fill(&mut room);
                drop(room);
                partial.advance(placed);
                incoming.arriving_left -= placed;
                return true;
            }
            Arriving::Skipped => return false,
        };
        room.add(buffer, [(offset, left)]);
        let placed = (!room.is_empty()).then(|| fill(&mut room));
        drop(room);
        placed.is_some_and(|placed| self.placed(link, placed).is_ok())
    }
}

impl<F: Face> Engine<F> {
    /// Notes that `len` more bytes of the open frame are in place.
    fn placed(&mut self, link: LinkId, len: usize) -> Result<()> {
        let incoming = &mut self.peers[link].link.incoming;
        incoming.arriving_left -= len;
        match incoming.arriving {
            Arriving::Matched(id, _) => self.receiver.matched[id].filled += len,
            Arriving::Read(id) => self.sender.advance_read(id, len),
            _ => {}
        }
        if incoming.arriving_left > 0 {
            return Ok(());
        }
        match std::mem::take(&mut incoming.arriving) {
            Arriving::Matched(id, _) => self.frame_received(id),
            Arriving::Unexpected(partial) => return self.message_complete(*partial),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn begin_arrival(&mut self, link: LinkId, len: usize, arriving: Arriving, part: &[u8]) -> Result<()> {
        let incoming = &mut self.peers[link].link.incoming;
        incoming.arriving = arriving;
        incoming.arriving_left = len;
        self.more(link, part)
    }

    #[inline(never)]
    fn dispatch(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let len = head.len as usize;
        if len > FRAME_MAX || part.len() > len || self.peers[link].link.incoming.arriving_left > 0 {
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
                self.open_write(link, origin, Ranges::one(remote, len, None), NicCopy::Unused, false)?;
                self.begin_arrival(link, len, Arriving::Write, body)?;
            }
            Frame::OpenWrite { origin, remote, len, notice, offer, placed } => {
                self.open_write(link, origin, Ranges::one(remote, len, notice), NicCopy::new(offer, body), placed)?
            }
            Frame::WriteList { origin, context, listing, placed } => {
                self.open_write(link, origin, Ranges::list(body, context, listing)?, NicCopy::Unused, placed)?
            }
            Frame::ReadList { operation, context, listing } => {
                self.on_read_list(link, operation, Ranges::list(body, context, listing)?)
            }
            Frame::Mappable { key, memory } => self.on_mappable(link, key, memory),
            Frame::Reachable { key, bounds } => self.on_reachable(link, key, bounds, body),
            Frame::Read { operation, remote, len, offer } => {
                self.on_read(link, operation, remote, len, NicCopy::new(offer, body))
            }
            Frame::Atomic { origin, remote, update } => self.on_atomic(link, origin, remote, update, body),
            Frame::Ping { operation } => self.on_ping(link, operation),
            Frame::Data { flow, offset, ends_element } => self.on_data(link, flow, offset, ends_element, len, body)?,
            Frame::Offer { flow: Flow::Read(operation), .. } => self.on_read_offer(link, operation, body)?,
            Frame::Offer { name, .. } => self.on_write_offer(link, name, body)?,
            Frame::Taken { operation, copied } => self.on_taken(link, operation, copied)?,
            Frame::Abort { flow, error } => self.on_abort(link, flow, error)?,
            Frame::Pull { operation, receive, len, window } => self.on_pull(link, operation, receive, len, window)?,
            Frame::Window { operation, receive, window } => self.on_window(link, operation, receive, window),
            Frame::Share { operation, ticket, to, len } => self.on_share(link, operation, ticket, to, len)?,
            Frame::Done(done) => self.on_done(link, done, body)?,
            Frame::Refused { channel, work, error } => self.on_refused(link, channel, work, error),
            Frame::Withdraw { operation } => self.on_withdraw(link, operation),
            Frame::Credit(grant) => {
                self.peers[link].link.send_credit.receive(grant)?;
                if self.peers[link].sends.has_queued() {
                    self.work.mark_dirty(link);
                }
            }
            Frame::Park { served, unused, answer } => self.on_park(link, served, unused, answer),
            Frame::Goodbye { served } => {
                self.peers[link].link.confirm(served);
                return Err(Error::PeerClosed);
            }
        }
        Ok(())
    }

    /// Where the data of a flow goes, and the range of it that may come.
    fn expected(&self, link: LinkId, flow: Flow, ends_element: bool) -> Option<(Arriving, Range<usize>)> {
        match flow {
            Flow::Write => self.peers[link].link.serving.expected().map(|room| (Arriving::Write, room)),
            Flow::Message(named) => {
                let all = &self.receiver.matched;
                let id = all.resolve(named, |it| it.summary.link == link && it.method == Method::Stream)?;
                Some((Arriving::Matched(id, ends_element), all[id].filled..all[id].window))
            }
            Flow::Read(named) => self.sender.read_named(link, named).map(|(id, room)| (Arriving::Read(id), room)),
        }
    }

    fn on_data(
        &mut self,
        link: LinkId,
        flow: Flow,
        offset: u64,
        ends_element: bool,
        len: usize,
        part: &[u8],
    ) -> Result<()> {
        if let Flow::Read(named) = flow {
            self.sender.skip_refused(link, named, offset);
        }
        match self.expected(link, flow, ends_element) {
            Some((arriving, room)) if offset == room.start as u64 && len <= room.len() => {
                self.begin_arrival(link, len, arriving, part)
            }
            None if self.peers[link].link.is_closing() => self.begin_arrival(link, len, Arriving::Skipped, part),
            _ => Err(STRAY_DATA),
        }
    }

    fn on_abort(&mut self, link: LinkId, flow: Flow, error: Error) -> Result<()> {
        match self.expected(link, flow, false) {
            // An offered write may have ended before its sender gave up.
            _ if flow == Flow::Write => self.peers[link].link.serving.abandon_open_write(),
            Some((Arriving::Matched(id, _), _)) => self.end_matched(id, Err(error)),
            None if self.peers[link].link.is_closing() => {}
            _ => return Err(STRAY_DATA),
        }
        Ok(())
    }
}
