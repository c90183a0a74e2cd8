//! The memory that operations use. It outlives the engines, so a late touch is found rather than fatal.

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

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

/// The place of some bytes in an [`Arena`]. Like a pointer, it neither keeps them nor has them to itself.
#[derive(Clone, Copy)]
pub struct Block {
    arena: u64,
    start: *mut u8,
    len: usize,
}

// SAFETY: safe code reaches the bytes only through their arena, which stays on its thread.
unsafe impl Send for Block {}

impl Block {
    pub fn start(self) -> *mut u8 {
        self.start
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a range lies outside its buffer");
        Self { start: self.start.wrapping_add(offset), len, ..self }
    }

    /// # Safety
    /// While the slice is in use, the arena must live and nothing may write these bytes.
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: a block lies within one allocation, and the caller promises the rest.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// While the slice is in use, the arena must live and nothing else may touch these bytes.
    pub unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// A block as an operation gets it.
pub struct Lent {
    pub buffer: Buffer,
    /// Whether it is on a device whose copies fail.
    pub faulty: bool,
}

/// Its methods let no reference out, since an engine may write a block at its next call.
pub struct Arena {
    /// Tells its blocks from those of an arena that may be gone.
    id: u64,
    allocations: Vec<NonNull<[u8]>>,
    retired: Vec<Block>,
}

impl Default for Arena {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), allocations: Vec::new(), retired: Vec::new() }
    }
}

impl Arena {
    pub fn blank(&mut self, len: usize) -> Block {
        let allocation = NonNull::from(vec![BLANK; len + GUARD].leak());
        self.allocations.push(allocation);
        self.whole(allocation).part(0, len)
    }

    pub fn holding(&mut self, bytes: &[u8]) -> Block {
        let mut block = self.blank(bytes.len());
        // SAFETY: the block is new.
        unsafe { block.bytes_mut() }.copy_from_slice(bytes);
        block
    }

    /// Whether a block's bytes equal these.
    pub fn holds(&self, block: Block, bytes: &[u8]) -> bool {
        self.assert_owns(block);
        // SAFETY: the block is ours, and nothing else runs during the comparison.
        unsafe { block.bytes() == bytes }
    }

    pub fn is_blank(&self, block: Block) -> bool {
        self.is_filled(block, BLANK)
    }

    /// Reuses a block as its owner may. A later read delivers wrong bytes, and a later write fails the last check.
    pub fn retire(&mut self, mut block: Block) {
        self.assert_owns(block);
        // SAFETY: the block is ours, and no engine is being called, so no slice of it is in use.
        unsafe { block.bytes_mut() }.fill(SPENT);
        self.retired.push(block);
    }

    pub fn check(&self) {
        assert!(self.retired.iter().all(|&block| self.is_filled(block, SPENT)), "a buffer was written after its end");
        for &allocation in &self.allocations {
            let guard = self.whole(allocation).part(allocation.len() - GUARD, GUARD);
            assert!(self.is_blank(guard), "a write went past its buffer");
        }
    }

    fn is_filled(&self, block: Block, value: u8) -> bool {
        self.assert_owns(block);
        // SAFETY: the block is ours, and nothing else runs during the comparison.
        let bytes = unsafe { block.bytes() };
        bytes.first().is_none_or(|&first| first == value && bytes[1..] == bytes[..bytes.len() - 1])
    }

    fn whole(&self, allocation: NonNull<[u8]>) -> Block {
        Block { arena: self.id, start: allocation.as_ptr().cast(), len: allocation.len() }
    }

    fn assert_owns(&self, block: Block) {
        assert_eq!(block.arena, self.id, "a block is another arena's");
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
///
/// # Safety
/// The arena must outlive the buffer, and only engines of the arena's thread may use it.
pub unsafe fn lend(block: Block, scenario: &Scenario, rng: &mut Rng) -> Lent {
    if rng.percent(scenario.devices) {
        let faulty = rng.percent(scenario.device_failures);
        // SAFETY: the caller promises it.
        let device = unsafe { Device::new(block, rng.fork(), scenario.temper.piece, faulty) };
        return Lent { buffer: Buffer::staged(Box::new(device), block.len), faulty };
    }
    let mut cuts = vec![0, block.len];
    if rng.percent(scenario.vectors) {
        cuts.extend([rng.usize(..=block.len), rng.usize(..=block.len)]);
        cuts.sort_unstable();
    }
    let parts = cuts.windows(2).map(|cut| block.part(cut[0], cut[1] - cut[0]));
    let segments: Vec<_> = parts.map(|part| Segment { start: part.start(), len: part.len }).collect();
    // SAFETY: the caller promises it.
    Lent { buffer: unsafe { Buffer::vector(&segments) }, faulty: false }
}
