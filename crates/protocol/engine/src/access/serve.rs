//! Serves peers' writes, reads and atomics. Each is checked here for key, bounds and rights.

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Buffer, RegionCache, RegionPin, Rights, WORD_MAX};
use selvedge_wire::{LinkId, Name};

use crate::access::nic::NicCopy;
use crate::frame::{Ack, Done, Frame, Origin, Update};
use crate::ids::{OperationId, WireId};
use crate::send::stream::Read;
use crate::{Access, Engine, Face, Remote, Work, frame};

/// A write whose bytes are still coming.
pub struct OpenWrite {
    origin: Origin,
    remote: Remote,
    notice: Option<u64>,
    len: usize,
    filled: usize,
    /// After a failure the remaining bytes are dropped.
    status: Result<()>,
    /// The target, if it is on a device.
    region_pin: Option<RegionPin>,
    /// A write that may be one word is gathered here, and stored whole.
    word: [u8; WORD_MAX],
    pub nic: NicCopy,
}

#[inline]
fn store(target: &mut Buffer, bytes: &[u8]) -> Result<()> {
    target.put(bytes);
    target.settle_now()
}

impl OpenWrite {
    pub fn left(&self) -> usize {
        self.len - self.filled
    }

    pub fn filled(&self) -> usize {
        self.filled
    }

    pub fn operation(&self) -> WireId<OperationId> {
        self.origin.waiter().0
    }

    pub fn remote(&self) -> Remote {
        self.remote
    }

    pub fn is_admitted(&self) -> bool {
        self.status.is_ok()
    }

    pub fn fail(&mut self, error: Error) {
        self.status = Err(error);
    }

    fn lend<R>(&self, regions: &mut RegionCache, len: usize, with: impl FnOnce(&mut Buffer) -> R) -> Result<R> {
        self.status?;
        let Remote { key, address, .. } = self.remote();
        regions.access(key, address + self.filled as u64, len, Rights::WRITE, with)
    }

    fn admit(&mut self, regions: &mut RegionCache) -> Result<()> {
        if self.lend(regions, self.len, |target| target.as_staged().is_some())? {
            let Remote { key, address, .. } = self.remote();
            self.region_pin = regions.regions().region_pin(key, address, self.len, Rights::WRITE)?;
        }
        Ok(())
    }

    /// A device copies while more bytes arrive, and is waited for after the last.
    fn fill(&mut self, regions: &mut RegionCache, bytes: &[u8]) -> Result<()> {
        if self.len <= WORD_MAX {
            self.status?;
            self.word[self.filled..][..bytes.len()].copy_from_slice(bytes);
            let (Remote { key, address, .. }, word) = (self.remote(), &self.word[..self.len]);
            let whole = |target: &mut Buffer| if bytes.len() == self.left() { store(target, word) } else { Ok(()) };
            return regions.access(key, address, self.len, Rights::WRITE, whole)?;
        }
        let Some(region_pin) = &self.region_pin else {
            return self.lend(regions, bytes.len(), |target| store(target, bytes))?;
        };
        self.status?;
        region_pin.with(|target| {
            target.write(self.filled, bytes);
            if bytes.len() == self.left() { target.settle_now() } else { Ok(()) }
        })?
    }
}

impl<F: Face> Engine<F> {
    /// Refuses access on behalf of a port that is closing.
    #[inline]
    fn check_open(&self, link: LinkId) -> Result<()> {
        if self.peers[link].link.is_closing() { Err(Error::PeerClosed) } else { Ok(()) }
    }

    /// Serves a write whose bytes are all here.
    #[inline]
    pub(crate) fn on_whole_write(&mut self, link: LinkId, origin: Origin, remote: Remote, bytes: &[u8]) {
        let status = self.check_open(link).and_then(|()| {
            self.server
                .regions
                .access(remote.key, remote.address, bytes.len(), Rights::WRITE, |target| store(target, bytes))?
        });
        self.end_write(link, origin, remote, bytes.len(), None, status);
    }

    pub(crate) fn open_write(
        &mut self,
        link: LinkId,
        origin: Origin,
        remote: Remote,
        len: usize,
        notice: Option<u64>,
        offer: Option<Name>,
    ) -> Result<()> {
        if self.peers[link].link.serving.open_write.is_some() {
            return Err(Error::Malformed("a write began before the last one ended"));
        }
        let (status, nic) = (self.check_open(link), NicCopy::Unused);
        let mut write =
            OpenWrite { origin, remote, notice, len, filled: 0, status, region_pin: None, word: [0; _], nic };
        // A write of no bytes that carries a notice is a signal, and needs no region.
        if len > 0 || notice.is_none() {
            write.status = write.admit(&mut self.server.regions);
        }
        self.peers[link].link.serving.open_write = Some(Box::new(write));
        self.write_filled(link, 0);
        if offer.is_some()
            && let Some(write) = &mut self.peers[link].link.serving.open_write
        {
            write.nic = offer.into();
            self.work.mark_dirty(link);
        }
        Ok(())
    }

    pub(crate) fn fill_write(&mut self, link: LinkId, bytes: &[u8]) {
        if let Some(write) = &mut self.peers[link].link.serving.open_write {
            write.status = write.fill(&mut self.server.regions, bytes);
            self.write_filled(link, bytes.len());
        }
    }

    /// Lets `fill` place up to `most` bytes of the open write, unless its target is not host memory.
    pub(crate) fn place_write(
        &mut self,
        link: LinkId,
        most: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let write = self.peers[link]
            .link
            .serving
            .open_write
            .as_ref()
            .filter(|write| write.region_pin.is_none() && write.len > WORD_MAX)?;
        let placed = write.lend(&mut self.server.regions, most, |target| {
            Some(target.run_mut(0)).filter(|run| !run.is_empty()).map(fill)
        });
        placed.ok().flatten()
    }

    pub(crate) fn write_filled(&mut self, link: LinkId, len: usize) {
        let ended = self.peers[link].link.serving.open_write.take_if(|write| {
            write.filled += len;
            write.left() == 0
        });
        if let Some(write) = ended {
            self.end_write(link, write.origin, write.remote, write.len, write.notice, write.status);
        }
    }

    #[inline]
    fn end_write(
        &mut self,
        link: LinkId,
        origin: Origin,
        remote: Remote,
        len: usize,
        notice: Option<u64>,
        status: Result<()>,
    ) {
        if status.is_ok() {
            self.served(link, remote, len, Rights::WRITE, false, notice);
        }
        self.answer_request(link, origin, Work::Write, status, &[]);
    }

    pub(crate) fn on_read(
        &mut self,
        link: LinkId,
        operation: WireId<OperationId>,
        remote: Remote,
        len: usize,
        offer: Option<Name>,
    ) {
        let short = len <= frame::SHORT_READ;
        let mut fetched = self.take_scratch();
        let status = self.check_open(link).and_then(|()| {
            let fetch = |source: &mut Buffer| if short { source.read_now(0, len, &mut fetched) } else { Ok(()) };
            self.server.regions.access(remote.key, remote.address, len, Rights::READ, fetch)?
        });
        if status.is_ok() && !short {
            self.peers[link].link.outgoing.add_read(Read::new(operation, remote, len, offer.into()));
            self.work.mark_dirty(link);
        } else {
            if status.is_ok() {
                self.served(link, remote, len, Rights::READ, false, None);
            }
            self.answer_request(link, Origin::Operation(operation, Ack::ON_ARRIVAL), Work::Read, status, &fetched);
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
        self.answer_request(link, origin, Work::Atomic, status, &fetched);
        self.server.scratch = fetched;
    }

    #[inline]
    pub(crate) fn served(
        &mut self,
        link: LinkId,
        at: Remote,
        len: usize,
        rights: Rights,
        atomic: bool,
        notice: Option<u64>,
    ) {
        self.server.regions.regions().observe(at.key, rights);
        self.face.accessed(&Access {
            source: self.peers[link].source(),
            rights,
            atomic,
            len,
            address: at.address,
            context: at.context,
            notice,
        });
    }

    #[inline]
    pub(crate) fn answer_request(
        &mut self,
        link: LinkId,
        origin: Origin,
        work: Work,
        status: Result<()>,
        fetched: &[u8],
    ) {
        let peer = &self.peers[link];
        match (origin, status) {
            (Origin::Operation(operation, _), _) => {
                let done = Done { flushes: peer.link.would_answer_ping(), ..Done::new(operation, status) };
                self.reply_with(link, Frame::Done(done), if status.is_ok() { fetched } else { &[] });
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
