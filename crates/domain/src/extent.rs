//! Ranges of memory that know where they live.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::OwnedFd;

use selvedge_base::error::{Error, Result};

use crate::device::{Gpu, Pipeline};
use crate::driver::{self, Allocation, Allocator};
use crate::{Buffer, Device, Place, Segment};

/// One range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The address of the first byte.
    pub start: usize,
    /// The number of bytes.
    pub len: usize,
    /// Where they live.
    pub place: Place,
}

/// Device memory in the form that a NIC registers.
#[derive(Debug)]
pub struct DmaBuf {
    /// The dma-buf.
    pub fd: OwnedFd,
    /// Where the extent starts in it.
    pub offset: u64,
}

impl Extent {
    /// A range of memory in `place`.
    #[inline]
    pub fn new(start: *const u8, len: usize, place: Place) -> Self {
        Self { start: start.expose_provenance(), len, place }
    }

    /// A range of host memory.
    #[inline]
    pub fn host(start: *const u8, len: usize) -> Self {
        Self::new(start, len, Place::Host)
    }

    /// A range whose place the drivers are asked for.
    #[inline]
    pub fn of(start: *const u8, len: usize) -> Self {
        Self::new(start, len, if len == 0 { Place::Host } else { Place::of(start) })
    }

    /// Asks the drivers whether the range lies where it says. Even for host memory, this loads them.
    pub fn verify(self) -> Result<()> {
        match self.place {
            _ if self.len == 0 => Ok(()),
            Place::Device(device) => self.allocations(device).map(drop),
            Place::Host if Place::of(self.pointer()).is_host() => Ok(()),
            Place::Host => Err(Error::Invalid("the memory is described as the host's, but lies on a device")),
        }
    }

    /// Fails if a NIC may not be given the range, since its pages move.
    pub fn check_pinnable(self) -> Result<()> {
        match self.place {
            Place::Device(device) if self.allocations(device)?[0].allocator == Allocator::Managed => {
                Err(Error::Device("a NIC cannot be given managed memory"))
            }
            _ => Ok(()),
        }
    }

    /// Exports a range of device memory.
    pub fn dma_buf(self) -> Result<DmaBuf> {
        let Place::Device(device) = self.place else { return Err(Error::Invalid("host memory has no dma-buf")) };
        Gpu::of(device)?.context().dma_buf(&self.allocations(device)?[0], self.start, self.len)
    }

    /// The device allocations that hold the range, and a number that changes when any of them is replaced.
    pub fn allocation(self) -> Result<(Self, u64)> {
        let Place::Device(device) = self.place else { return Err(Error::Invalid("host memory has no allocation")) };
        let (all, gpu, mut ids) = (self.allocations(device)?, Gpu::of(device)?, DefaultHasher::new());
        for allocation in &all {
            gpu.context().allocation_id(allocation)?.hash(&mut ids);
        }
        Ok((Self { start: all[0].start, len: all[all.len() - 1].end() - all[0].start, ..self }, ids.finish()))
    }

    /// Makes what a NIC has written to `extents` visible to the kernels that are running on their devices.
    pub fn flush_nic_writes(extents: &[Self]) -> Result<()> {
        extents.chunk_by(|one, next| one.place == next.place).try_for_each(|alike| match alike[0].place {
            Place::Host => Ok(()),
            Place::Device(device) => Gpu::of(device)?.context().flush_nic_writes(),
        })
    }

    /// Whether all of `part` lies in it.
    pub fn contains(self, part: Self) -> bool {
        let room = part.start.checked_sub(self.start).and_then(|skipped| self.len.checked_sub(skipped));
        self.place == part.place && room.is_some_and(|room| part.len <= room)
    }

    /// Cuts up to `len` bytes off its front.
    pub fn take(&mut self, len: usize) -> Self {
        let front = Self { len: len.min(self.len), ..*self };
        (self.start, self.len) = (self.start + front.len, self.len - front.len);
        front
    }

    /// Finds what holds the range, and makes that ready for use: one allocation on `device`, or pieces of virtual memory.
    pub(crate) fn allocations(self, device: Device) -> Result<Vec<Allocation>> {
        let (driver, beyond) =
            (driver::of(device)?, Error::Invalid("the range reaches past the end of its device allocation"));
        let mut last = match driver.locate(self.start) {
            None => {
                return Err(Error::Invalid("the memory is described as a device's, but its driver does not know it"));
            }
            Some(found) if found.device != device => {
                return Err(Error::Invalid("the memory lies on another device than the one that describes it"));
            }
            Some(found) => found,
        };
        let (end, mut all) = (self.start.checked_add(self.len).ok_or(beyond)?, vec![last]);
        let is_piece = |it: &Allocation| it.allocator == Allocator::Virtual && it.device == device;
        while last.end() < end {
            let follows = |next: &Allocation| is_piece(&last) && is_piece(next) && next.end() > last.end();
            last = driver.locate(last.end()).filter(follows).ok_or(beyond)?;
            all.push(last);
        }
        Gpu::of(device)?.context().prepare(&all[0]).map(|()| all)
    }

    /// The first byte.
    #[inline]
    pub fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// The pieces of `extents`, laid end to end, that hold `len` bytes from `offset`.
    pub fn slice(extents: &[Self], mut offset: usize, mut len: usize) -> impl Iterator<Item = Self> {
        extents.iter().filter_map(move |&(mut piece)| {
            let skipped = offset.min(piece.len);
            (piece.start, piece.len) = (piece.start + skipped, (piece.len - skipped).min(len));
            (offset, len) = (offset - skipped, len - piece.len);
            (piece.len > 0).then_some(piece)
        })
    }
}

impl Buffer {
    /// Borrows one range, in any place. It fails if a device's range is not where it says.
    ///
    /// # Safety
    /// As [`host`](Self::host).
    #[inline]
    pub unsafe fn extent(extent: Extent) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            if extent.place.is_host() { Ok(Self::host(extent.pointer(), extent.len)) } else { Self::extents(&[extent]) }
        }
    }

    /// Borrows several ranges, in any mix of places. It fails if a device's range is not where it says.
    ///
    /// # Safety
    /// As [`host`](Self::host), for each extent.
    pub unsafe fn extents(extents: &[Extent]) -> Result<Self> {
        let filled = || extents.iter().copied().filter(|extent| extent.len > 0);
        if filled().all(|extent| extent.place.is_host()) {
            let segments: Vec<_> = filled().map(|it| Segment { start: it.pointer(), len: it.len }).collect();
            // SAFETY: the caller's promise.
            return Ok(unsafe { Self::vector(&segments) });
        }
        filled().filter(|extent| !extent.place.is_host()).try_for_each(Extent::verify)?;
        // SAFETY: the caller's promise, and the devices' ranges were just verified.
        let pipeline = unsafe { Pipeline::new(filled().collect()) };
        Ok(Self::staged(Box::new(pipeline), filled().map(|extent| extent.len).sum()))
    }
}
