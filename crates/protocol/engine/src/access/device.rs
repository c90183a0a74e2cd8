//! The target's side of writes and reads between the devices of two local processes.
//!
//! The device that gets the bytes always makes the copies, so nobody writes to another's memory. Whatever the devices
//! cannot do goes as frames, which also give every error.

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Buffer, RegionPin, Rights};
use selvedge_wire::{LinkId, Name, Outbox};

use crate::access::ranges::Ranges;
use crate::frame::{Flow, Frame, OFFER_MAX};
use crate::ids::{OperationId, WireId};
use crate::send::pump::Step;
use crate::send::stream::Stream;
use crate::{Engine, Face};

/// How many of one peer's reads wait for its copies, at most. Each may hold descriptors or a relay.
const OFFERED_READS: usize = 4;

/// The copies that are filling an open write.
pub struct Pulling {
    target: RegionPin,
    /// Tells whether the writer has taken its buffer back.
    source: Name,
}

/// All the ranges as one buffer, if none has failed and all are on devices.
fn pin(server: &mut super::Server, ranges: &Ranges, need: Rights) -> Option<RegionPin> {
    let all = ranges.all().iter().map(|range| (range.key, range.address, range.len));
    ranges.status().and_then(|()| server.regions.regions().region_pin(all, need)).ok()?
}

impl<F: Face> Engine<F> {
    fn shares_devices(&mut self, link: LinkId) -> bool {
        let peer = &self.peers[link];
        peer.limits().local && !peer.link.is_closing() && self.face.shares_devices(peer.port())
    }

    /// Takes the offer that stands for the data of the open write.
    pub(crate) fn on_write_offer(&mut self, link: LinkId, source: Name, offer: &[u8]) -> Result<()> {
        let (may_pull, serving) = (self.shares_devices(link), &mut self.peers[link].link.serving);
        let is_expected = serving.expected().is_some_and(|room| room.start == 0);
        let write = serving.open_write.as_mut().filter(|_| is_expected);
        let write = write.ok_or(Error::Malformed("an offer came that nothing waits for"))?;
        let start = |buffer: &mut Buffer| buffer.as_staged().is_some_and(|it| it.pull(offer, write.ranges.len()));
        let target = may_pull.then(|| pin(&mut self.server, &write.ranges, Rights::WRITE)).flatten();
        // SAFETY: it was pinned for writing.
        let target = target.filter(|pin| unsafe { pin.with(start) } == Ok(true));
        write.pulling = target.map(|target| Pulling { target, source });
        match (&write.pulling, write.origin.waiter()) {
            (Some(_), _) => self.work.mark_dirty(link),
            (None, (operation, _)) => self.ask_for_data(link, operation),
        }
        Ok(())
    }

    /// Ends the open write if its copies have ended. Returns whether they have.
    #[cold]
    pub(crate) fn finish_pulled_write(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(write) = &mut self.peers[link].link.serving.open_write else { return false };
        let Some(Pulling { target, source }) = &write.pulling else { return false };
        // SAFETY: it only waits for the buffer's own copies.
        let settled = unsafe { target.with(Buffer::settle) };
        if settled.is_ok_and(|it| it.is_pending()) {
            return false;
        }
        let is_done = settled == Ok(Ok(()).into()) && !out.is_revoked(link, *source);
        let (operation, _) = write.origin.waiter();
        write.pulling = None;
        if is_done {
            write.ranges.advance(write.ranges.left());
            self.end_write_if_full(link);
        } else {
            self.ask_for_data(link, operation);
        }
        true
    }

    /// Offers the bytes of the read that is first among the streams, unless they are to go as frames.
    #[cold]
    pub(crate) fn offer_read(&mut self, link: LinkId) -> Option<Step> {
        let (may_offer, outgoing) = (self.shares_devices(link), &mut self.peers[link].link.outgoing);
        let Some(Stream::Read(read)) = outgoing.streams.front_mut() else { unreachable!("a read is first") };
        let source = may_offer.then(|| pin(&mut self.server, &read.ranges, Rights::READ)).flatten();
        if source.is_some() && outgoing.offered.len() >= OFFERED_READS {
            return Some(Step::Idle);
        }
        read.may_offer = false;
        let source = source?;
        // SAFETY: an offer only lets the peer read, and ends with the buffer.
        let offer =
            unsafe { source.with(|buffer| buffer.as_staged()?.offer(OFFER_MAX).map(<[u8]>::to_vec)) }.ok()??;
        let Some(Stream::Read(read)) = outgoing.streams.pop_front() else { unreachable!("a read is first") };
        let frame = Frame::Offer { flow: Flow::Read(read.operation), name: Name::default() };
        outgoing.offered.push((read, source));
        self.reply_with(link, frame, &offer);
        Some(Step::Moved)
    }

    /// The reader has done with an offer. What it has copied counts only if the regions are still open.
    pub(crate) fn on_taken(&mut self, link: LinkId, operation: WireId<OperationId>, copied: bool) -> Result<()> {
        let (is_closing, outgoing) = (self.peers[link].link.is_closing(), &mut self.peers[link].link.outgoing);
        let Some(at) = outgoing.offered.iter().position(|(read, _)| read.operation == operation) else {
            return if is_closing { Ok(()) } else { Err(Error::Malformed("a reply names no offer")) };
        };
        let (mut read, source) = outgoing.offered.remove(at);
        if copied && source.is_open() {
            read.note_placed();
            self.answer_read(link, &read);
        } else {
            outgoing.streams.push_back(Stream::Read(read));
        }
        self.server.has_served = true;
        self.work.mark_dirty(link);
        Ok(())
    }
}
