//! One direction of a pair: a ring of cache-line slots, and a ring of bytes for payloads that do not fit one.
//!
//! The consumer polls the next slot itself, so a short frame costs one line. A slot's first word holds its position,
//! and is written last. The producer reads how far the consumer has come only when it seems to be out of room.
//! Whatever the peer writes is checked or masked before it is used.
//!
//! Each end stores its news and then reads whether the other wants a bell, with no fence between the two. So an end that
//! has just asked for one may miss news that is still on its way, and must look again a little later.

mod consumer;
#[cfg(all(any(test, fuzzing), not(loom)))]
pub mod fuzz;
mod producer;
#[cfg(all(test, not(loom)))]
mod tests;

use std::ptr::NonNull;

pub use consumer::{Consumer, NextFrame};
pub use producer::Producer;

use crate::sync::{AtomicU32, AtomicU64};

pub const SLOTS_MAX: usize = 1 << 16;
pub const PIECE_MAX: usize = 32 << 10;
const LINE: usize = 64;
/// The longest payload that lies in its slot.
pub const INLINE: usize = selvedge_domain::SHORT_COPY_MAX;
/// The size of the ring of bytes. A producer touches only as much of it as its lap says.
pub const DATA: usize = 4 << 20;
/// Payloads up to this size keep to the first page.
const SHORT: usize = 512;

/// Positions count in fours. The two low bits of a stamp say what the slot holds.
const STEP: u32 = 4;
/// Position zero is skipped, since zeroed memory would pass for its stamp.
pub const FIRST_POSITION: u32 = STEP;
const WHOLE_INLINE: u32 = 0;
const FIRST_PIECE: u32 = 1;
const LATER_PIECE: u32 = 2;

/// How the consumer learns of frames. It starts as `BY_BELL`, in zeroed memory.
const BY_BELL: u32 = 0;
const POLLED: u32 = 1;

#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
pub struct Control {
    /// The consumer's position in the slots, and above it in the bytes.
    consumed: Apart<AtomicU64>,
    /// Set by a producer that sleeps until there is room.
    wants_room: Apart<AtomicU32>,
    watch: Apart<AtomicU32>,
}

#[repr(C, align(64))]
struct Slot {
    /// The stamp, and above it the head's kind, flags and context.
    first: AtomicU64,
    rest: [u64; 3],
    /// The payload, or its position and length in the ring of bytes.
    body: [u8; INLINE],
}

/// The bytes that a ring with this many slots takes.
pub fn footprint(slots: usize) -> usize {
    DATA + slots * LINE
}

/// Where a ring lies: its bytes, and then its slots.
struct Area {
    slots: NonNull<Slot>,
    /// The number of slots less one, times [`STEP`].
    mask: u32,
    control: NonNull<Control>,
}

// SAFETY: the memory is shared with another process anyway, and each end is used by one thread at a time.
unsafe impl Send for Area {}

impl Area {
    /// # Safety
    /// `control` and the [`footprint`] at `start`, which is aligned to a page, must outlive the result.
    /// `slots` is a power of two.
    unsafe fn new(control: &Control, start: NonNull<u8>, slots: usize) -> Self {
        // SAFETY: the slots lie inside the footprint.
        Self { slots: unsafe { start.add(DATA).cast() }, mask: (slots as u32 - 1) * STEP, control: control.into() }
    }

    #[inline(always)]
    fn slot(&self, position: u32) -> *mut Slot {
        self.slots.as_ptr().wrapping_byte_add((position & self.mask) as usize * (LINE / STEP as usize))
    }

    #[inline(always)]
    fn data(&self, position: u32) -> *mut u8 {
        self.slots.as_ptr().cast::<u8>().wrapping_sub(DATA).wrapping_add(position as usize % DATA)
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: the promise of `new`.
        unsafe { self.control.as_ref() }
    }
}
