//! Memory for packets.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use selvedge_base::error::{Error, Result};
use selvedge_domain::Extent;

use crate::memory::{Access, Pinned, Registrar, Span};

const CHUNK_SLOTS: usize = 128;
/// Beyond this many slots in use, a link that already holds its share has to wait.
const PLENTY: usize = 16 * CHUNK_SLOTS;
/// Kept back for acknowledgements, without which no other slot would come free.
const SPARE: usize = 8;

/// Equal buffers in one mapping, registered if the device needs that.
pub(crate) struct Buffers {
    start: NonNull<u8>,
    size: usize,
    count: usize,
    registration: Option<Pinned>,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for Buffers {}

impl Buffers {
    pub fn new(count: usize, size: usize, nic: Option<&Arc<dyn Registrar>>) -> Result<Self> {
        let size = size.next_multiple_of(64);
        let (len, rights) = (count * size, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping overlaps nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }
            .map_err(Error::system("mapping packet buffers"))?;
        let start = NonNull::new(start.cast()).ok_or(Error::OutOfMemory)?;
        let mut buffers = Self { start, size, count, registration: None };
        if let Some(nic) = nic {
            // SAFETY: the mapping is ours, and outlives the registration.
            unsafe {
                // Before Linux 5.12, a fork would otherwise leave the device with the child's pages.
                let _ = mm::madvise(start.as_ptr().cast(), len, Advice::LinuxDontFork);
                buffers.registration = Some(nic.clone().register(Extent::host(start.as_ptr(), len), Access::Fill)?);
            }
        }
        Ok(buffers)
    }

    #[inline(always)]
    fn pointer(&self, index: usize) -> *mut u8 {
        assert!(index < self.count);
        self.start.as_ptr().wrapping_add(index * self.size)
    }

    /// One buffer. No device may be writing it.
    #[inline(always)]
    pub fn bytes(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: the buffer lies in the mapping, which is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(index), self.size) }
    }

    /// The first `len` bytes of a buffer, as a device names them.
    #[inline]
    pub fn span(&self, index: usize, len: u32) -> Span {
        let key = self.registration.as_ref().map_or(0, |pinned| pinned.local_key);
        Span { address: self.pointer(index).expose_provenance() as u64, len, key }
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        self.registration = None;
        // SAFETY: nothing refers to the mapping any more.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.count * self.size) };
    }
}

/// Names the buffer of one outgoing packet.
#[derive(Clone, Copy, Debug)]
pub struct Slot(u32);

/// The slots that all links of an adapter share. It grows on demand.
pub struct Pool {
    size: usize,
    nic: Option<Arc<dyn Registrar>>,
    chunks: Vec<Buffers>,
    /// A link holds a slot until its packet has arrived, and a device for as long as it may read it.
    holders: Vec<u16>,
    free: Vec<Slot>,
    can_grow: bool,
}

impl Pool {
    pub(crate) fn new(size: usize, nic: Option<Arc<dyn Registrar>>) -> Result<Self> {
        let mut pool = Self { size, nic, chunks: Vec::new(), holders: Vec::new(), free: Vec::new(), can_grow: true };
        pool.grow()?;
        Ok(pool)
    }

    fn grow(&mut self) -> Result<()> {
        self.chunks.push(Buffers::new(CHUNK_SLOTS, self.size, self.nic.as_ref())?);
        let first = self.holders.len();
        self.holders.resize(first + CHUNK_SLOTS, 0);
        self.free.reserve(self.holders.len());
        self.free.extend((first..self.holders.len()).rev().map(|index| Slot(index as u32)));
        Ok(())
    }

    pub(crate) fn used(&self) -> usize {
        self.holders.len() - self.free.len()
    }

    /// Whether slots should come back promptly, because the pool might otherwise run dry.
    pub fn is_crowded(&self) -> bool {
        self.used() > CHUNK_SLOTS / 2
    }

    /// Whether a link may take more than its share.
    pub fn has_plenty(&self) -> bool {
        self.used() < PLENTY
    }

    /// Whether `count` slots can be taken for data.
    #[inline]
    pub fn reserve(&mut self, count: usize) -> bool {
        self.free.len() >= count + SPARE || self.try_growing()
    }

    #[cold]
    fn try_growing(&mut self) -> bool {
        if self.can_grow
            && let Err(error) = self.grow()
        {
            selvedge_base::fault!("sends will share {} packet buffers: {error}", self.holders.len());
            self.can_grow = false;
        }
        self.can_grow
    }

    #[inline]
    pub fn take(&mut self) -> Option<Slot> {
        self.free.pop().inspect(|slot| self.holders[slot.0 as usize] = 1)
    }

    #[inline]
    pub fn hold(&mut self, slot: Slot) {
        self.holders[slot.0 as usize] += 1;
    }

    #[inline]
    pub fn release(&mut self, slot: Slot) {
        let holders = &mut self.holders[slot.0 as usize];
        *holders -= 1;
        if *holders == 0 {
            self.free.push(slot);
        }
    }

    #[inline(always)]
    pub fn bytes(&mut self, Slot(index): Slot) -> &mut [u8] {
        self.chunks[index as usize / CHUNK_SLOTS].bytes(index as usize % CHUNK_SLOTS)
    }

    #[inline]
    pub fn span(&self, Slot(index): Slot, len: u32) -> Span {
        self.chunks[index as usize / CHUNK_SLOTS].span(index as usize % CHUNK_SLOTS, len)
    }
}
