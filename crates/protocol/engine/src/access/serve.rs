//! Serves peers' writes, reads and atomics. Each is checked here for key, bounds and rights.

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_domain::{Buffer, Rights, Room};
use selvedge_wire::LinkId;

use crate::access::nic::NicCopy;
use crate::access::ranges::Ranges;
use crate::access::read::Read;
use crate::access::write::OpenWrite;
use crate::frame::{Ack, Done, Frame, Origin, Update};
use crate::ids::{OperationId, WireId};
use crate::{AtomicRequest, Engine, Face, Remote, RemoteRange, Work, frame};

impl<F: Face> Engine<F> {
    /// Whether some of a peer's long write or read has moved since the last call.
    pub fn take_served(&mut self) -> bool {
        std::mem::take(&mut self.server.has_served)
    }

    /// Refuses access on behalf of a port that is closing.
    #[inline]
    fn check_open(&self, link: LinkId) -> Result<()> {
        if self.peers[link].link.is_closing() { Err(Error::PeerClosed) } else { Ok(()) }
    }

    /// Serves a write whose bytes are all here.
    #[inline]
    pub(crate) fn on_whole_write(&mut self, link: LinkId, origin: Origin, remote: Remote, bytes: &[u8]) {
        let status = self.check_open(link).and_then(|()| self.server.regions.store(remote.key, remote.address, bytes));
        if status.is_ok() {
            self.served(link, remote, bytes.len(), Rights::WRITE, false, None);
        }
        self.answer_request(link, origin, Work::Write, status, &[]);
    }

    pub(crate) fn open_write(
        &mut self,
        link: LinkId,
        origin: Origin,
        ranges: Ranges,
        nic: NicCopy,
        is_placed: bool,
    ) -> Result<()> {
        if self.peers[link].link.serving.open_write.is_some() {
            return Err(Error::Malformed("a write began before the last one ended"));
        }
        let mut write = Box::new(OpenWrite::new(origin, ranges));
        if let Err(error) = self.check_open(link) {
            write.ranges.fail_rest(error);
        }
        // A write of no bytes that carries a notice is a signal, and needs no region.
        if write.ranges.len() > 0 || write.ranges.notice().is_none() {
            write.admit(&mut self.server.regions);
        }
        if is_placed {
            write.note_placed(&mut self.server.regions);
        }
        write.nic = nic;
        if write.nic.is_used() {
            self.work.mark_dirty(link);
        }
        self.peers[link].link.serving.open_write = Some(write);
        self.end_write_if_full(link);
        Ok(())
    }

    /// Asks for the bytes of an offered write as frames.
    pub(super) fn ask_for_data(&mut self, link: LinkId, operation: WireId<OperationId>) {
        self.reply(link, Frame::Pull { operation, receive: WireId::NONE, len: 0, window: 0 });
    }

    pub(crate) fn fill_write(&mut self, link: LinkId, bytes: &[u8]) {
        if let Some(write) = &mut self.peers[link].link.serving.open_write {
            write.fill(&mut self.server.regions, bytes);
            self.end_write_if_full(link);
        }
    }

    /// Lets `fill` place up to `most` bytes of the open write, unless its target is not host memory.
    pub(crate) fn land_write(
        &mut self,
        link: LinkId,
        most: usize,
        fill: &mut dyn FnMut(&mut Room) -> usize,
    ) -> Option<usize> {
        let placed = self.peers[link].link.serving.open_write.as_mut()?.land(&mut self.server.regions, most, fill)?;
        self.end_write_if_full(link);
        Some(placed)
    }

    pub(super) fn end_write_if_full(&mut self, link: LinkId) {
        self.server.has_served = true;
        if let Some(write) = self.peers[link].link.serving.open_write.take_if(|write| write.ranges.left() == 0) {
            self.served_ranges(link, &write.ranges, Rights::WRITE);
            self.answer_request(link, write.origin, Work::Write, write.ranges.status(), write.ranges.failures());
        }
    }

    pub(crate) fn on_read_list(&mut self, link: LinkId, operation: WireId<OperationId>, mut ranges: Ranges) {
        if let Err(error) = self.check_open(link) {
            return self.answer_request(
                link,
                Origin::Operation(operation, Ack::ON_ARRIVAL),
                Work::Read,
                Err(error),
                &[],
            );
        }
        for index in 0..ranges.all().len() {
            let RemoteRange { key, address, len } = ranges.all()[index];
            if let Err(error) = self.server.regions.check(key, address, len, Rights::READ) {
                ranges.fail(index, error);
            }
        }
        self.peers[link].link.outgoing.add_read(Read::new(operation, ranges, NicCopy::Unused));
        self.work.mark_dirty(link);
    }

    pub(crate) fn on_read(
        &mut self,
        link: LinkId,
        operation: WireId<OperationId>,
        remote: Remote,
        len: usize,
        nic: NicCopy,
    ) {
        let short = len <= frame::SHORT_READ;
        let mut fetched = self.take_scratch();
        let status = self.check_open(link).and_then(|()| {
            let fetch = |source: &mut Buffer| if short { source.read_now(0, len, &mut fetched) } else { Ok(()) };
            // SAFETY: it only reads.
            unsafe { self.server.regions.access(remote.key, remote.address, len, Rights::READ, fetch) }?
        });
        if status.is_ok() && !short {
            self.peers[link].link.outgoing.add_read(Read::new(operation, Ranges::one(remote, len, None), nic));
            self.work.mark_dirty(link);
        } else {
            if status.is_ok() {
                self.served(link, remote, len, Rights::READ, false, None);
            }
            let fetched = if status.is_ok() { &fetched[..] } else { &[] };
            self.answer_request(link, Origin::Operation(operation, Ack::ON_ARRIVAL), Work::Read, status, fetched);
        }
        self.server.scratch = fetched;
    }

    pub(crate) fn on_atomic(&mut self, link: LinkId, origin: Origin, remote: Remote, update: Update, inputs: &[u8]) {
        let (atomic, count) = (update.atomic, update.count as usize);
        let len = count * atomic.size();
        let (operand, compare) = inputs.split_at(if atomic.has_operand() { len } else { 0 });
        let mut fetched = self.take_scratch();
        let status = self.check_open(link).and_then(|()| {
            let fetched = update.fetch.then_some(&mut fetched);
            self.server.regions.atomic(remote.key, remote.address, atomic, count, operand, compare, fetched)
        });
        if status.is_ok() {
            self.served(link, remote, len, atomic.rights(update.fetch), true, None);
        }
        self.answer_request(link, origin, Work::Atomic, status, if status.is_ok() { &fetched } else { &[] });
        self.server.scratch = fetched;
    }

    /// Applies an atomic that a port aims at itself, unless it would pass anything or fail. A rank that spins on a lock of
    /// its own then polls in vain, and so yields its core to the holder.
    pub(crate) fn update_own(&mut self, link: LinkId, remote: Remote, request: &mut AtomicRequest) -> bool {
        let peer = &self.peers[link];
        let is_idle = peer.path() == Some(Path::Loopback)
            && peer.is_up()
            && !(peer.link.is_closing() || peer.sends.has_queued() || peer.sends.has_waiting())
            && peer.link.served() == peer.link.send_credit.requests();
        if !is_idle || request.result.as_ref().is_some_and(|result| result.contiguous().is_none()) {
            return false;
        }
        let AtomicRequest { atomic, count, operand, compare, ref mut result } = *request;
        let mut fetched = self.take_scratch();
        let room = result.is_some().then_some(&mut fetched);
        let is_done =
            self.server.regions.atomic(remote.key, remote.address, atomic, count, operand, compare, room).is_ok();
        if is_done {
            if let Some(result) = result {
                result.write(0, &fetched);
            }
            self.served(link, remote, count * atomic.size(), atomic.rights(result.is_some()), true, None);
        }
        self.server.scratch = fetched;
        is_done
    }

    #[inline]
    pub(crate) fn answer_request(&mut self, link: LinkId, origin: Origin, work: Work, status: Result<()>, body: &[u8]) {
        let peer = &self.peers[link];
        match (origin, status) {
            (Origin::Operation(operation, _), _) => {
                let done = Done { flushes: peer.link.would_answer_ping(), ..Done::new(operation, status) };
                self.reply_with(link, Frame::Done(done), body);
            }
            // While we close the link, the goodbye says what was not served.
            (Origin::Channel(channel), Err(error)) if !peer.link.is_closing() => {
                self.reply(link, Frame::Refused { channel, work, error })
            }
            (Origin::Channel(_), _) => {}
        }
    }

    fn take_scratch(&mut self) -> Vec<u8> {
        self.server.scratch.clear();
        std::mem::take(&mut self.server.scratch)
    }
}
