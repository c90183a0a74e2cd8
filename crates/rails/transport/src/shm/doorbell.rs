//! The one word that tells a worker to look beyond the rings that it polls directly.

use std::sync::atomic::Ordering::*;

use selvedge_base::error::Result;
use selvedge_base::system::process::Descriptor;

use super::mapping::{Mapping, PAGE};
use crate::sync::{AtomicU32, AtomicU64};

/// The bits that stand for rings. Several rings may share one.
pub const BELLS: u8 = 61;
/// The bits by which the service thread asks for a look at the mail and the clock, and at every socket.
pub const HOUSEKEEPING: u8 = 61;
pub const SOCKETS: u8 = 62;
/// It lies below the bells.
const SLEEPING: u64 = 1;

#[repr(C)]
struct Words {
    rung: AtomicU64,
    /// Counts the owner's naps, so that a peer wakes it once for each.
    naps: AtomicU32,
}

pub struct Doorbell(Mapping);

impl Doorbell {
    pub fn create() -> Result<(Self, Descriptor)> {
        Mapping::create("selvedge-doorbell", PAGE).map(|(mapping, file)| (Self(mapping), file))
    }

    pub fn open(file: &Descriptor) -> Result<Self> {
        Mapping::open(file, PAGE).map(Self)
    }

    #[inline(always)]
    fn words(&self) -> &Words {
        // SAFETY: the page is mapped while `self` lives, and any bytes are valid atomics.
        unsafe { self.0.start().cast().as_ref() }
    }

    /// Sets a bit. If the owner sleeps, returns the number of its nap, and the caller must wake it.
    pub fn ring(&self, bell: u8) -> Option<u32> {
        let words = self.words();
        (words.rung.fetch_or(2 << (bell % 63), AcqRel) & SLEEPING != 0).then(|| words.naps.load(Relaxed))
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.words().rung.load(Relaxed) > SLEEPING
    }

    /// Takes the bits that are set, and ends the nap.
    pub fn answer(&self) -> u64 {
        self.words().rung.swap(0, AcqRel) >> 1
    }

    /// Starts a nap, and says whether all is still quiet.
    pub fn start_nap(&self) -> bool {
        let words = self.words();
        words.naps.store(words.naps.load(Relaxed).wrapping_add(1).max(1), Relaxed);
        words.rung.fetch_or(SLEEPING, AcqRel) & !SLEEPING == 0
    }
}
