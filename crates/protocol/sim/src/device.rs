//! A device's memory, whose copies finish late and may fail.

use std::task::Poll;

use fastrand::Rng;
use selvedge_base::error::{Error, Result};
use selvedge_domain::{Extent, STAGED_WHOLE, Staged};

use crate::memory::Block;
use crate::scenario::Dice;

const FAILURE: Error = Error::Device("the simulated device failed");

pub struct Device {
    block: Block,
    rng: Rng,
    piece: usize,
    faulty: bool,
    /// The range that is on the host.
    fetched: std::ops::Range<usize>,
    /// Stores that have not reached the memory.
    stores: Vec<(usize, Vec<u8>)>,
    /// Whether a copy from a peer's device has begun that is to fail.
    pull_fails: bool,
    offer: [u8; 8],
}

impl Device {
    /// # Safety
    /// The block's arena must outlive it, and only engines of the arena's thread may use it.
    pub unsafe fn new(block: Block, rng: Rng, piece: usize, faulty: bool) -> Self {
        Self { block, rng, piece, faulty, fetched: 0..0, stores: Vec::new(), pull_fails: false, offer: [0; 8] }
    }

    fn finish_stores(&mut self) {
        for (offset, bytes) in self.stores.drain(..) {
            let mut part = self.block.part(offset, bytes.len());
            // SAFETY: the arena outlives the device, and the world holds no slice while an engine runs.
            unsafe { part.bytes_mut() }.copy_from_slice(&bytes);
        }
    }
}

// SAFETY: its one extent is a block, which the world frees only after the operation has ended.
unsafe impl Staged for Device {
    fn fetch(&mut self, offset: usize, want: usize) -> Result<usize> {
        assert!(offset >= self.fetched.start, "bytes were fetched again after they were given up");
        if self.faulty && self.rng.percent(30) {
            return Err(FAILURE);
        }
        let more = if self.rng.bool() { self.rng.usize(..=self.piece) } else { 0 };
        let end = (self.fetched.end.max(offset) + more).min(offset + STAGED_WHOLE).min(self.block.len());
        self.fetched = offset..end;
        Ok(want.min(end - offset))
    }

    fn fetched(&self, offset: usize) -> &[u8] {
        assert!(self.fetched.contains(&offset), "bytes were read that are not on the host");
        // SAFETY: the arena outlives the device, and nothing writes a source while an engine reads it.
        let bytes = unsafe { self.block.bytes() };
        &bytes[offset..self.fetched.end.min(offset + self.piece)]
    }

    fn store(&mut self, offset: usize, bytes: &[u8]) {
        self.stores.push((offset, bytes.to_vec()));
    }

    fn settle(&mut self) -> Poll<Result<()>> {
        if (self.pull_fails || !self.stores.is_empty()) && self.rng.percent(70) {
            return Poll::Pending;
        }
        if std::mem::take(&mut self.pull_fails) || self.faulty {
            self.stores.clear();
            return Poll::Ready(Err(FAILURE));
        }
        self.finish_stores();
        Poll::Ready(Ok(()))
    }

    fn appetite(&mut self) -> usize {
        self.rng.pick(&[0, self.piece, usize::MAX])
    }

    unsafe fn part(&self, offset: usize, len: usize) -> Box<dyn Staged> {
        // SAFETY: a part does not outlive the whole's memory.
        Box::new(unsafe { Self::new(self.block.part(offset, len), self.rng.clone(), self.piece, self.faulty) })
    }

    fn extents(&self) -> Option<Vec<Extent>> {
        (!self.faulty).then(|| vec![Extent::host(self.block.start(), self.block.len())])
    }

    fn offer(&mut self, _room: usize) -> Option<&[u8]> {
        self.offer = self.block.start().expose_provenance().to_le_bytes();
        self.rng.bool().then_some(&self.offer)
    }

    fn pull(&mut self, offer: &[u8], len: usize) -> bool {
        let source = std::ptr::with_exposed_provenance(usize::from_le_bytes(offer.try_into().expect("an offer")));
        match self.rng.u8(..4) {
            0 => return false,
            1 => self.pull_fails = true,
            // SAFETY: the offer names a block of at least the announced length, and the arena keeps it.
            _ => self.store(0, unsafe { std::slice::from_raw_parts(source, len) }),
        }
        true
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.finish_stores();
    }
}
