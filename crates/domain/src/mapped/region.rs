//! Regions that a domain allocates, as their owner holds them and as a local peer maps them.
//!
//! After the region's bytes lies a word that is not zero while it is open. Nobody uses the memory once the region is
//! closed, so a peer that is caught in a copy does no harm, and the owner waits for nobody.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::SeqCst};
use std::time::Duration;

use selvedge_base::error::{Error, Result};
use selvedge_base::system::random;

use super::{Allocation, Mapping, RemoteKey, Spot};
use crate::{Buffer, Domain, Extent, Region, Rights};

/// Polling stands still while a peer's memory is mapped, so an owner that is stopped is not waited for.
const PATIENCE: Duration = Duration::from_millis(50);
const LINE: usize = 64;

/// How much memory a region of `len` bytes takes. Its word has the last line to itself.
fn footprint(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(LINE)?.checked_add(LINE)
}

/// # Safety
/// The [`footprint`] of `len` bytes at `start`, which is aligned, must stay mapped while the result is used.
unsafe fn open_word<'a>(start: *mut u8, len: usize) -> &'a AtomicU64 {
    // SAFETY: the caller's promise.
    unsafe { AtomicU64::from_ptr(start.add(len.next_multiple_of(LINE)).cast()) }
}

/// The memory of one region. It must be dropped when that is closed.
pub struct RegionMemory {
    allocation: Allocation,
    len: usize,
    rights: Rights,
    /// What a peer shows in order to map it. The region's own key may be easy to guess.
    secret: u64,
    owner: u32,
}

impl RegionMemory {
    /// `len` zero bytes. They can be mapped if they are `shared` and have every right, since nothing checks a mapping.
    pub fn new(domain: &Arc<Domain>, len: usize, rights: Rights, shared: bool) -> Result<Self> {
        let (secret, whole) = (random()?, footprint(len).ok_or(Error::OutOfMemory)?);
        let key = (shared && rights.contains(Rights::READ | Rights::WRITE)).then_some(secret);
        // SAFETY: the kernel chooses the spot.
        let allocation = unsafe { Allocation::host(domain, whole, Spot::ANYWHERE, key) }?;
        let memory = Self { allocation, len, rights, secret, owner: std::process::id() };
        memory.open_word().store(1, SeqCst);
        Ok(memory)
    }

    fn open_word(&self) -> &AtomicU64 {
        // SAFETY: the allocation has the footprint, and starts on a page.
        unsafe { open_word(self.extent().pointer(), self.len) }
    }

    /// Makes local peers stop using their mappings of it.
    pub fn close(&self) {
        // The child of a `fork` shares the word.
        if self.owner == std::process::id() {
            self.open_word().store(0, SeqCst);
        }
    }

    /// Where the region's bytes lie.
    pub fn extent(&self) -> Extent {
        Extent { len: self.len, ..self.allocation.extent() }
    }

    /// The region, whose first byte peers call `base`.
    pub fn region(&self, base: u64) -> Region {
        let (key, len) = (self.secret, self.len as u64);
        let mappable = self.allocation.exporter().map(|it| RemoteKey { key, start: base, len, exporter: Some(it) });
        Region { memory: vec![self.extent()], base, rights: self.rights, observer: None, mappable }
    }
}

impl Drop for RegionMemory {
    fn drop(&mut self) {
        self.close();
    }
}

/// A local peer's [`RegionMemory`], mapped here.
pub struct MappedRegion {
    key: RemoteKey,
    mapping: Mapping,
}

impl MappedRegion {
    /// Maps what a [`Region::mappable`] names, if its owner allows that promptly.
    pub fn new(key: RemoteKey) -> Option<Self> {
        let whole = RemoteKey { len: footprint(key.len as usize)? as u64, ..key };
        Some(Self { key, mapping: whole.map_within(PATIENCE)? })
    }

    /// Whether its owner still has it. A copy counts only if this holds afterwards.
    #[inline]
    pub fn is_open(&self) -> bool {
        // SAFETY: the mapping has the footprint, and starts on a page.
        unsafe { open_word(self.mapping.at(0), self.key.len as usize) }.load(Acquire) != 0
    }

    /// Whether a range lies in it.
    #[inline]
    pub fn contains(&self, address: u64, len: usize) -> bool {
        self.key.offset(address, len).is_some()
    }

    #[inline]
    fn at(&self, address: u64, len: usize) -> *mut u8 {
        self.mapping.at(self.key.offset(address, len).expect("the range lies in the region"))
    }

    /// [Puts](crate::put) `bytes` at `address`.
    ///
    /// # Panics
    /// Unless it [contains](Self::contains) the range.
    #[inline]
    pub fn put(&self, address: u64, bytes: &[u8]) {
        // SAFETY: the range is mapped.
        unsafe { crate::put(bytes.as_ptr(), self.at(address, bytes.len()), bytes.len()) };
    }

    /// Copies between the `len` bytes at `address` and those at `offset` in host memory, in the direction of `access`.
    ///
    /// # Panics
    /// As [`put`](Self::put).
    pub fn copy(&self, access: Rights, address: u64, len: usize, buffer: &mut Buffer, offset: usize) {
        let mut there = self.at(address, len);
        for here in buffer.segments(offset, len) {
            // SAFETY: the segments add up to no more than the range, which is mapped.
            unsafe {
                match access {
                    Rights::WRITE => crate::put(here.start, there, here.len),
                    _ => crate::get(there, here.start, here.len),
                }
                there = there.add(here.len);
            }
        }
    }
}
