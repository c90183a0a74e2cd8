//! Serves peers' writes, reads and atomics. Each is checked here for key, bounds and rights.

use selvedge_error::{Error, Result};
use selvedge_memory::{Atomic, Buffer, Lease, RegionCache, Rights, WORD_MAX};
use selvedge_wire::{Head, LinkId};
use zerocopy::FromBytes;

use crate::access::nic::NicCopy;
use crate::frame::AtomicHeader;
use crate::send::stream::{Read, Stream};
use crate::{ATOMIC_MAX, Access, Engine, Face, Remote, frame};

/// A write whose bytes are still coming.
pub struct OpenWrite {
    request: Head,
    notice: Option<u64>,
    len: usize,
    filled: usize,
    /// After a failure the remaining bytes are dropped.
    status: Result<()>,
    /// The target, if it is on a device.
    lease: Option<Lease>,
    /// A write that may be one word is gathered here, and stored whole.
    word: [u8; WORD_MAX],
    pub nic: NicCopy,
}

fn remote_of(head: &Head) -> Remote {
    Remote { key: head.words[0], address: head.words[1], context: head.context }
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

    pub fn id(&self) -> u32 {
        self.request.id
    }

    pub fn remote(&self) -> Remote {
        remote_of(&self.request)
    }

    pub fn is_admitted(&self) -> bool {
        self.status.is_ok()
    }

    fn lend<R>(&self, regions: &mut RegionCache, len: usize, with: impl FnOnce(&mut Buffer) -> R) -> Result<R> {
        self.status?;
        let Remote { key, address, .. } = self.remote();
        regions.access(key, address + self.filled as u64, len, Rights::WRITE, with)
    }

    fn admit(&mut self, regions: &mut RegionCache) -> Result<()> {
        if self.lend(regions, self.len, |target| target.as_staged().is_some())? {
            let Remote { key, address, .. } = self.remote();
            self.lease = regions.regions().lease(key, address, self.len, Rights::WRITE)?;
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
        let Some(lease) = &self.lease else { return self.lend(regions, bytes.len(), |target| store(target, bytes))? };
        self.status?;
        lease.with(|target| {
            target.write(self.filled, bytes);
            if bytes.len() == self.left() { target.settle_now() } else { Ok(()) }
        })?
    }
}

impl<F: Face> Engine<F> {
    /// Refuses access on behalf of a port that is closing.
    #[inline]
    fn serving(&self, link: LinkId) -> Result<()> {
        if self.peers[link].closing { Err(Error::PeerClosed) } else { Ok(()) }
    }

    /// Serves a write whose bytes are all here.
    #[inline]
    pub(crate) fn on_whole_write(&mut self, link: LinkId, head: &Head, bytes: &[u8]) {
        let remote = remote_of(head);
        let status = self.serving(link).and_then(|()| {
            self.regions
                .access(remote.key, remote.address, bytes.len(), Rights::WRITE, |target| store(target, bytes))?
        });
        self.end_write(link, head, bytes.len(), None, status);
    }

    pub(crate) fn on_write_open(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let ([len, data], offer) = frame::payload_and_offer::<[u64; 2]>(head, part)?;
        let notice = (head.flags & frame::HAS_DATA != 0).then_some(data);
        self.open_write(link, head, len as usize, notice)?;
        if let Some(write) = self.peers[link].open_write.as_mut().filter(|_| offer.is_some()) {
            write.nic = offer.into();
            self.mark_dirty(link);
        }
        Ok(())
    }

    pub(crate) fn open_write(&mut self, link: LinkId, head: &Head, len: usize, notice: Option<u64>) -> Result<()> {
        if self.peers[link].open_write.is_some() {
            return Err(Error::Malformed("a write began before the last one ended"));
        }
        let (status, nic) = (self.serving(link), NicCopy::Unused);
        let mut write = OpenWrite { request: *head, notice, len, filled: 0, status, lease: None, word: [0; _], nic };
        // A write of no bytes that carries a notice is a signal, and needs no region.
        if len > 0 || notice.is_none() {
            write.status = write.admit(&mut self.regions);
        }
        self.peers[link].open_write = Some(Box::new(write));
        self.write_filled(link, 0);
        Ok(())
    }

    pub(crate) fn fill_write(&mut self, link: LinkId, bytes: &[u8]) {
        if let Some(write) = &mut self.peers[link].open_write {
            write.status = write.fill(&mut self.regions, bytes);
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
        let write =
            self.peers[link].open_write.as_ref().filter(|write| write.lease.is_none() && write.len > WORD_MAX)?;
        let placed = write
            .lend(&mut self.regions, most, |target| Some(target.run_mut(0)).filter(|run| !run.is_empty()).map(fill));
        placed.ok().flatten()
    }

    pub(crate) fn write_filled(&mut self, link: LinkId, len: usize) {
        let ended = self.peers[link].open_write.take_if(|write| {
            write.filled += len;
            write.left() == 0
        });
        if let Some(write) = ended {
            self.end_write(link, &write.request, write.len, write.notice, write.status);
        }
    }

    /// Makes the rest of the open write miss its target.
    pub(crate) fn fail_open_write(&mut self, link: LinkId) {
        if let Some(write) = &mut self.peers[link].open_write {
            write.status = Err(Error::PeerClosed);
        }
    }

    #[inline]
    fn end_write(&mut self, link: LinkId, request: &Head, len: usize, notice: Option<u64>, status: Result<()>) {
        if status.is_ok() {
            self.served(link, remote_of(request), len, Rights::WRITE, false, notice);
        }
        self.answer_request(link, request, status, &[]);
    }

    pub(crate) fn on_read(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let (len, offer) = frame::payload_and_offer::<u64>(head, part)?;
        let (remote, len) = (remote_of(head), len as usize);
        let short = len <= frame::SHORT_READ;
        let mut fetched = self.take_scratch();
        let status = self.serving(link).and_then(|()| {
            let fetch = |source: &mut Buffer| if short { source.read_now(0, len, &mut fetched) } else { Ok(()) };
            self.regions.access(remote.key, remote.address, len, Rights::READ, fetch)?
        });
        if status.is_ok() && !short {
            self.peers[link].streams.push_back(Stream::Read(Box::new(Read::new(head.id, remote, len, offer.into()))));
            self.mark_dirty(link);
        } else {
            if status.is_ok() {
                self.served(link, remote, len, Rights::READ, false, None);
            }
            self.answer_request(link, head, status, &fetched);
        }
        self.scratch = fetched;
        Ok(())
    }

    pub(crate) fn on_atomic(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let malformed = Error::Malformed("an atomic makes no sense");
        let (AtomicHeader { operation, count }, inputs) =
            AtomicHeader::read_from_prefix(part).map_err(|_| malformed)?;
        let atomic = operation.try_into().ok().and_then(Atomic::from_bits).ok_or(malformed)?;
        let count = count as usize;
        let len = count.checked_mul(atomic.size()).filter(|&len| len <= ATOMIC_MAX).ok_or(malformed)?;
        let (operand, compare) =
            inputs.split_at_checked(if atomic.has_operand() { len } else { 0 }).ok_or(malformed)?;
        let (remote, fetches) = (remote_of(head), head.flags & frame::FETCH != 0);
        let mut fetched = self.take_scratch();
        let status = self.serving(link).and_then(|()| {
            let fetched = fetches.then_some(&mut fetched);
            self.regions.atomic(remote.key, remote.address, atomic, count, operand, compare, fetched)
        });
        if status.is_ok() {
            self.served(link, remote, len, atomic.rights(fetches), true, None);
        }
        self.answer_request(link, head, status, &fetched);
        self.scratch = fetched;
        Ok(())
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
        self.regions.regions().observe(at.key, rights);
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
    pub(crate) fn answer_request(&mut self, link: LinkId, request: &Head, status: Result<()>, fetched: &[u8]) {
        if request.flags & frame::ACK != 0 {
            let fetched = if status.is_ok() { fetched } else { &[] };
            let peer = &self.peers[link];
            let flags = if peer.pings.is_clear() && !peer.closing { frame::FLUSHES } else { 0 };
            let done = frame::head(frame::DONE, request.id, frame::status_words(status));
            self.reply(link, Head { flags, ..done }, fetched);
        } else if let Err(error) = status {
            self.refuse_unanswered(link, request, error);
        }
    }

    /// While we close the link, the goodbye says what was not served.
    #[cold]
    fn refuse_unanswered(&mut self, link: LinkId, request: &Head, error: Error) {
        if !self.peers[link].closing {
            let refusal = frame::head(frame::REFUSED, request.id, frame::status_words(Err(error)));
            self.reply(link, Head { context: request.kind.into(), ..refusal }, &[]);
        }
    }

    fn take_scratch(&mut self) -> Vec<u8> {
        self.scratch.clear();
        std::mem::take(&mut self.scratch)
    }
}
