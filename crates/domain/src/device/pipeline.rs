//! Moves a buffer with device memory in it through pinned host memory, several chunks at a time.

use std::collections::VecDeque;
use std::slice;
use std::task::{Poll, ready};

use selvedge_base::error::{Error, Result};

use super::gpu::{CHUNK, Flight, Gpu, Slot};
use super::offer::Offered;
use super::pull::Pull;
use crate::driver::Direction;
use crate::{Extent, Passage, Place, STAGED_WHOLE, Staged};

/// How many bytes of one buffer are in flight in each direction, at most.
const WINDOW: usize = 8 * CHUNK;
const _: () = assert!(STAGED_WHOLE <= WINDOW);

/// A copy with its host end. Fields drop in order, so the copy ends before the slot is lent again.
struct Chunk {
    flight: Flight,
    slot: Slot,
}

/// Bytes of the buffer that are on the host, or on their way there.
struct Fetched {
    offset: usize,
    piece: Extent,
    /// Host pieces are read where they are.
    chunk: Option<Chunk>,
}

impl Fetched {
    fn end(&self) -> usize {
        self.offset + self.piece.len
    }
}

/// A slot that gathers stored bytes, so that small fragments share one copy.
struct Gathering {
    slot: Slot,
    /// The offset in the buffer, and the address on the device, of the slot's first byte.
    offset: usize,
    target: usize,
    filled: usize,
}

/// The [`Staged`] memory behind a buffer that is at least partly on devices.
pub(crate) struct Pipeline {
    extents: Vec<Extent>,
    /// The offset of each extent but the first.
    offsets: Vec<usize>,
    passage: Passage,
    /// Consecutive pieces.
    fetched: VecDeque<Fetched>,
    /// The offset up to which `fetch` has called bytes ready.
    ready: usize,
    gathering: Option<Gathering>,
    storing: VecDeque<Chunk>,
    pull: Option<Pull>,
    offered: Option<Offered>,
    /// The first failure that `settle` has not reported.
    failure: Option<Error>,
}

impl Pipeline {
    /// # Safety
    /// Each extent lies where it says, is not empty, and stays valid while the pipeline and its parts live.
    pub unsafe fn new(extents: Vec<Extent>) -> Self {
        let (fetched, storing) = Default::default();
        let advance = |end: &mut usize, extent: &Extent| {
            *end += extent.len;
            Some(*end)
        };
        let offsets = extents[..extents.len().saturating_sub(1)].iter().scan(0, advance).collect();
        Self {
            extents,
            offsets,
            passage: Passage::Best,
            fetched,
            ready: 0,
            gathering: None,
            storing,
            pull: None,
            offered: None,
            failure: None,
        }
    }

    /// The pieces that hold `len` bytes from `offset`.
    fn slice(&self, offset: usize, len: usize) -> impl Iterator<Item = Extent> {
        let first = self.offsets.partition_point(|&start| start <= offset);
        let start = first.checked_sub(1).map_or(0, |at| self.offsets[at]);
        let count = self.offsets.partition_point(|&start| start < offset.saturating_add(len)).max(first) + 1;
        Extent::slice(&self.extents[first..count.min(self.extents.len())], offset - start, len)
    }

    /// The run of one extent that starts at `offset`: all of a host's, or a chunk of a device's.
    fn piece_at(&self, offset: usize) -> Option<Extent> {
        let piece = self.slice(offset, usize::MAX).next()?;
        Some(if piece.place.is_host() { piece } else { Extent { len: piece.len.min(CHUNK), ..piece } })
    }

    /// Starts copies until those from `offset` on cover `len` bytes, or the rest of the buffer.
    fn read_ahead(&mut self, offset: usize, len: usize) -> Result<()> {
        let mut next = self.fetched.back().map_or(offset, Fetched::end);
        while let Some(piece) = self.piece_at(next).filter(|_| next - offset < len) {
            let chunk = match piece.place {
                Place::Host => None,
                Place::Device(device) => {
                    let slot = Gpu::of(device)?.slot(piece.len)?;
                    // SAFETY: the chunk keeps the slot, and the piece outlives the pipeline.
                    let flight = unsafe { slot.gpu.copy(Direction::ToHost, slot.address, piece.start, piece.len) }?;
                    Some(Chunk { flight, slot })
                }
            };
            self.fetched.push_back(Fetched { offset: next, piece, chunk });
            next += piece.len;
        }
        Ok(())
    }

    fn advance(&mut self, offset: usize, want: usize) -> Result<usize> {
        if self.fetched.front().is_some_and(|first| offset < first.offset) {
            self.fetched.clear();
        }
        while self.fetched.pop_front_if(|first| first.end() <= offset).is_some() {}
        // A caller may want only the start of the buffer, so reading ahead waits until it moves on.
        self.read_ahead(offset, if offset == 0 { want.min(WINDOW) } else { WINDOW })?;
        self.ready = offset;
        for fetched in self.fetched.iter_mut().take_while(|fetched| fetched.offset < offset.saturating_add(want)) {
            if fetched.chunk.as_mut().map_or(Poll::Ready(Ok(())), |chunk| chunk.flight.poll())?.is_pending() {
                break;
            }
            self.ready = fetched.end();
        }
        Ok(want.min(self.ready - offset))
    }

    /// Takes as many of `bytes` as lie in one piece, and says how many.
    fn store_some(&mut self, offset: usize, bytes: &[u8]) -> Result<usize> {
        if self.gathering.as_ref().is_some_and(|open| open.offset + open.filled != offset) {
            self.flush()?;
        }
        let open = match &mut self.gathering {
            Some(open) => open,
            None => {
                let piece = self.piece_at(offset).ok_or(Error::OutOfBounds)?;
                let Place::Device(device) = piece.place else {
                    let len = piece.len.min(bytes.len());
                    // SAFETY: the piece is host memory of a buffer that is written.
                    unsafe { crate::put(bytes.as_ptr(), piece.pointer(), len) };
                    return Ok(len);
                };
                self.make_room();
                let slot = Gpu::of(device)?.slot(piece.len)?;
                self.gathering.insert(Gathering { slot, offset, target: piece.start, filled: 0 })
            }
        };
        let len = bytes.len().min(open.slot.len - open.filled);
        open.slot.bytes_mut()[open.filled..][..len].copy_from_slice(&bytes[..len]);
        open.filled += len;
        if open.filled == open.slot.len {
            self.flush()?;
        }
        Ok(len)
    }

    fn flush(&mut self) -> Result<()> {
        if let Some(Gathering { slot, target, filled, .. }) = self.gathering.take() {
            // SAFETY: the chunk keeps the slot, and the target lies in an extent, which outlives the pipeline.
            let flight = unsafe { slot.gpu.copy(Direction::FromHost, target, slot.address, filled) }?;
            self.storing.push_back(Chunk { flight, slot });
        }
        Ok(())
    }

    /// Arrived bytes cannot be refused, so a device that is slower than the network costs a wait for one chunk.
    fn make_room(&mut self) {
        if self.storing.len() >= WINDOW / CHUNK {
            let oldest = self.storing.pop_front().map(|mut chunk| chunk.flight.wait());
            self.note(oldest.unwrap_or(Ok(())));
        }
    }

    fn note(&mut self, outcome: Result<()>) {
        self.failure = self.failure.or(outcome.err());
    }

    /// Whether every write has ended, for better or worse.
    fn drain(&mut self) -> Poll<()> {
        let flushed = self.flush();
        self.note(flushed);
        if let Some(pull) = &mut self.pull {
            let outcome = ready!(pull.poll());
            self.note(outcome);
            self.pull = None;
        }
        while let Some(oldest) = self.storing.front_mut() {
            let outcome = ready!(oldest.flight.poll());
            self.note(outcome);
            self.storing.pop_front();
        }
        Poll::Ready(())
    }
}

// SAFETY: it borrows its extents, which its constructor and `grow` are promised.
unsafe impl Staged for Pipeline {
    fn fetch(&mut self, offset: usize, want: usize) -> Result<usize> {
        if self.drain().is_pending() {
            return Ok(0);
        }
        self.advance(offset, want).inspect_err(|_| self.fetched.clear())
    }

    fn fetched(&self, offset: usize) -> &[u8] {
        let holder = self.fetched.get(self.fetched.partition_point(|it| it.end() <= offset));
        let holder = holder.filter(|it| it.offset <= offset && offset < self.ready);
        let Some(Fetched { offset: first, piece, chunk }) = holder else { return &[] };
        let bytes = match chunk {
            Some(chunk) => chunk.slot.bytes(),
            // SAFETY: the piece is host memory that outlives the pipeline.
            None => unsafe { slice::from_raw_parts(piece.pointer(), piece.len) },
        };
        &bytes[offset - first..]
    }

    fn store(&mut self, mut offset: usize, mut bytes: &[u8]) {
        self.fetched.clear();
        while !bytes.is_empty() && self.failure.is_none() {
            match self.store_some(offset, bytes) {
                Ok(len) => (offset, bytes) = (offset + len, &bytes[len..]),
                Err(error) => self.note(Err(error)),
            }
        }
    }

    fn settle(&mut self) -> Poll<Result<()>> {
        self.drain().map(|()| self.failure.take().map_or(Ok(()), Err))
    }

    unsafe fn part(&self, offset: usize, len: usize) -> Box<dyn Staged> {
        // SAFETY: the pieces lie in our extents, which are valid for parts too.
        let mut part = unsafe { Self::new(self.slice(offset, len).collect()) };
        part.passage = self.passage;
        Box::new(part)
    }

    fn offer(&mut self, room: usize) -> Option<&[u8]> {
        if self.offered.is_none() {
            // SAFETY: the extents lie on that device, and outlive the pipeline.
            let offered = unsafe { Offered::new(self.only_gpu()?, &self.extents, room) };
            self.offered = offered.inspect_err(|error| tracing::debug!("staging a source: {error}")).ok();
        }
        self.offered.as_ref().map(|offered| &offered.bytes[..])
    }

    fn pull(&mut self, offer: &[u8], len: usize) -> bool {
        let targets: Vec<_> = self.slice(0, len).collect();
        let fits = len > 0 && targets.iter().map(|target| target.len).sum::<usize>() == len;
        let Some(gpu) = self.only_gpu().filter(|_| fits && self.pull.is_none()) else { return false };
        self.fetched.clear();
        // SAFETY: the targets lie in our extents, which outlive the pipeline.
        let pull = unsafe { Pull::start(gpu, offer, &targets) };
        self.pull = pull.inspect_err(|error| tracing::debug!("staging a target: {error}")).ok();
        self.pull.is_some()
    }

    fn extents(&self) -> Option<Vec<Extent>> {
        (self.passage != Passage::Host).then(|| self.extents.to_vec())
    }

    fn passage(&self) -> Passage {
        self.passage
    }

    fn set_passage(&mut self, passage: Passage) {
        self.passage = passage;
    }

    fn can_grow(&self) -> bool {
        self.passage != Passage::Host
    }

    unsafe fn grow(&mut self, more: &[Extent]) {
        for &extent in more {
            self.offsets.push(self.offsets.last().unwrap_or(&0) + self.extents.last().map_or(0, |last| last.len));
            self.extents.push(extent);
        }
        self.offered = None;
    }
}

impl Pipeline {
    /// The one device that holds it all, if it may be copied to or from a peer's.
    fn only_gpu(&self) -> Option<&'static Gpu> {
        let place @ Place::Device(device) = self.extents.first()?.place else { return None };
        let is_whole = self.passage != Passage::Host && self.extents.iter().all(|extent| extent.place == place);
        is_whole.then(|| Gpu::of(device).ok())?
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // Stored bytes reach the memory even if nobody asks how that went. Each flight waits as it is dropped.
        let _ = self.flush();
    }
}
