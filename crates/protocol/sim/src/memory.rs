//! The memory that operations use. It outlives the engines, so a late touch is found rather than fatal.

use std::ptr::NonNull;
use std::sync::LazyLock;

use fastrand::Rng;
use selvedge_domain::{Buffer, Segment};
use selvedge_wire::FRAME_MAX;

use crate::device::Device;
use crate::scenario::{Dice, Scenario};

/// What a target holds before anything is written, and a block once its operation has ended.
const BLANK: u8 = 0xB1;
const SPENT: u8 = 0xDE;
/// The bytes after each block, which nothing may write.
const GUARD: usize = 16;

static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut text = vec![0; 2 * FRAME_MAX];
    Rng::with_seed(0).fill(&mut text);
    text
});

/// Random bytes that cost nothing to make or remember.
pub fn text(rng: &mut Rng, len: usize) -> &'static [u8] {
    &TEXT[rng.usize(..1 << 16)..][..len]
}

/// Bytes in an [`Arena`].
#[derive(Clone, Copy)]
pub struct Block {
    start: NonNull<u8>,
    pub len: usize,
}

// SAFETY: a run has one thread.
unsafe impl Send for Block {}

impl Block {
    pub fn start(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The bytes. The caller drops them before it next calls an engine.
    pub fn bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: the arena outlives every block, and nothing else runs while the slice is in use.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a range lies outside its buffer");
        // SAFETY: the offset lies in the block.
        Self { start: unsafe { self.start.add(offset) }, len }
    }

    pub fn is_blank(self) -> bool {
        is_all(self.bytes(), BLANK)
    }
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.first().is_none_or(|&first| first == value && bytes[1..] == bytes[..bytes.len() - 1])
}

/// A block as an operation gets it.
pub struct Lent {
    pub buffer: Buffer,
    /// Whether it is on a device whose copies fail.
    pub faulty: bool,
}

#[derive(Default)]
pub struct Arena {
    allocations: Vec<NonNull<[u8]>>,
    retired: Vec<Block>,
}

impl Arena {
    pub fn blank(&mut self, len: usize) -> Block {
        let allocation = NonNull::from(vec![BLANK; len + GUARD].leak());
        self.allocations.push(allocation);
        Block { start: allocation.cast(), len }
    }

    pub fn holding(&mut self, bytes: &[u8]) -> Block {
        let block = self.blank(bytes.len());
        block.bytes().copy_from_slice(bytes);
        block
    }

    /// Reuses a block as its owner may. A later read delivers wrong bytes, and a later write fails the last check.
    pub fn retire(&mut self, block: Block) {
        block.bytes().fill(SPENT);
        self.retired.push(block);
    }

    pub fn check(&self) {
        assert!(self.retired.iter().all(|block| is_all(block.bytes(), SPENT)), "a buffer was written after its end");
        for allocation in &self.allocations {
            let whole = Block { start: allocation.cast(), len: allocation.len() };
            assert!(whole.part(whole.len - GUARD, GUARD).is_blank(), "a write went past its buffer");
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        for allocation in &self.allocations {
            // SAFETY: it was leaked from a vector without spare room, and the engines are dropped first.
            drop(unsafe { Box::from_raw(allocation.as_ptr()) });
        }
    }
}

/// Presents a block as one range, as several, or as a device's memory.
pub fn lend(block: Block, scenario: &Scenario, rng: &mut Rng) -> Lent {
    if rng.percent(scenario.devices) {
        let faulty = rng.percent(scenario.device_failures);
        let device = Device::new(block, rng.fork(), scenario.temper.piece, faulty);
        return Lent { buffer: Buffer::staged(Box::new(device), block.len), faulty };
    }
    let mut cuts = vec![0, block.len];
    if rng.percent(scenario.vectors) {
        cuts.extend([rng.usize(..=block.len), rng.usize(..=block.len)]);
        cuts.sort_unstable();
    }
    let parts = cuts.windows(2).map(|cut| block.part(cut[0], cut[1] - cut[0]));
    let segments: Vec<_> = parts.map(|part| Segment { start: part.start(), len: part.len }).collect();
    // SAFETY: the arena outlives the engines.
    Lent { buffer: unsafe { Buffer::vector(&segments) }, faulty: false }
}
