//! Lets a receiver keep out a sender that has claimed a chunk and then stopped.
//!
//! The kernel writes the ranges of one `process_vm_writev` in order, gives up at the first that it may not write, and
//! does not stop a process in between. So the sender writes its chunk's number to the guard's first page twice, then
//! the chunk, and then the number to the second page. Once the receiver has made the first page read-only, no write
//! starts, and one that has got past that page shows as two numbers that differ.
//!
//! The guard lies at a random address. So a write also fails if the receiver has become another program meanwhile.

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::{foreign, random};

pub struct Guard {
    start: NonNull<u8>,
    shut: bool,
}

// SAFETY: it owns its pages, and reads them as atomics.
unsafe impl Send for Guard {}

impl Guard {
    /// `near` is an address that the kernel has picked for a mapping. Little lies in the range below it.
    pub fn new(near: usize) -> Result<Self> {
        let hint = ptr::without_provenance_mut((near - random::<usize>()? % (near / 128 + 1)) & !(page_size() - 1));
        // SAFETY: the address is only a hint.
        let start =
            unsafe { mm::mmap_anonymous(hint, 2 * page_size(), ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
        let start = NonNull::new(start.map_err(Error::system("preparing a direct copy"))?.cast());
        Ok(Self { start: start.ok_or(Error::OutOfMemory)?, shut: false })
    }

    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    /// Lets no write start, and says whether none is under way either.
    pub fn shut(&mut self) -> bool {
        self.shut = self.shut || self.protect(MprotectFlags::READ);
        // SAFETY: both pages are mapped and readable.
        let number = |page| unsafe { self.start.add(page * page_size()).cast::<AtomicU64>().as_ref() }.load(Acquire);
        self.shut && number(0) == number(1)
    }

    /// Lets writes in again, and says whether that worked. The sender must have no chunk.
    pub fn open(&mut self) -> bool {
        self.shut = self.shut && !self.protect(MprotectFlags::READ | MprotectFlags::WRITE);
        !self.shut
    }

    fn protect(&self, access: MprotectFlags) -> bool {
        // SAFETY: the page is ours, and we never write it.
        unsafe { mm::mprotect(self.start.as_ptr().cast(), page_size(), access) }.is_ok()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: the pages are ours.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), 2 * page_size()) };
    }
}

/// Writes `bytes` to the address `to` of process `pid`, unless its `guard` is shut. No `number` may come twice.
///
/// # Safety
/// As [`foreign::write`].
pub unsafe fn write_guarded(pid: u32, guard: u64, number: u64, bytes: &[u8], to: u64) -> Result<()> {
    let number = &number.to_ne_bytes()[..];
    let second_page = guard.wrapping_add(page_size() as u64);
    // SAFETY: the caller's promise.
    unsafe { foreign::write(pid, [(number, guard), (number, guard), (bytes, to), (number, second_page)]) }
}
