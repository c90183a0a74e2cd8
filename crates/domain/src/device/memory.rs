//! Device memory that we own.

use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};

use super::Gpu;
use crate::driver::Direction;
use crate::{Buffer, Device, Extent};

/// An allocation on a device. Its first contents are whatever the driver left there.
pub struct DeviceMemory {
    gpu: &'static Gpu,
    start: usize,
    len: usize,
}

impl DeviceMemory {
    /// Allocates `len` bytes on `device`.
    pub fn new(device: Device, len: usize) -> Result<Self> {
        let gpu = Gpu::of(device)?;
        // Drivers refuse an empty allocation.
        Ok(Self { gpu, start: gpu.context().allocate(len.max(1))?, len })
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.gpu.device
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device's address of the first byte. The processor must not follow it.
    pub fn as_ptr(&self) -> *mut u8 {
        self.extent().pointer()
    }

    /// All of it, for a [`Buffer`] or a region.
    pub fn extent(&self) -> Extent {
        Extent { start: self.start, len: self.len, place: self.device().into() }
    }

    /// Copies `bytes` to `offset`, and waits until they are there.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the buffer is dropped before `self`.
        let mut buffer = unsafe { Buffer::extent(self.range(offset, bytes.len())?) }?;
        buffer.write(0, bytes);
        buffer.settle_now()
    }

    /// Fills `bytes` from `offset`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the buffer is dropped before `self`, and only read.
        let mut buffer = unsafe { Buffer::extent(self.range(offset, bytes.len())?) }?;
        buffer.read_into(0, bytes)
    }

    /// Overwrites the memory with one call of the driver, from `source` or else from pinned host memory, and says how
    /// long the fastest of `rounds` took. No transfer can beat that.
    pub fn time_copy_from(&mut self, source: Option<&Self>, rounds: usize) -> Result<Duration> {
        let time = |direction, from| {
            (0..rounds.max(1)).try_fold(Duration::MAX, |best, _| {
                let began = Instant::now();
                // SAFETY: each caller below passes `len` bytes that suit the direction, and the copy ends here.
                unsafe { self.gpu.copy(direction, self.start, from, self.len) }?.wait()?;
                Ok(best.min(began.elapsed()))
            })
        };
        match source {
            Some(source) if source.device().kind != self.device().kind => {
                Err(Error::Invalid("the two ends have different kinds of memory"))
            }
            Some(source) => time(Direction::FromDevice, source.range(0, self.len)?.start),
            None => {
                let pinned = self.gpu.context().allocate_pinned(self.len)?;
                let best = time(Direction::FromHost, pinned);
                // SAFETY: every copy from it has ended.
                unsafe { self.gpu.context().free_pinned(pinned) };
                best
            }
        }
    }

    fn range(&self, offset: usize, len: usize) -> Result<Extent> {
        if self.len.checked_sub(offset).is_none_or(|rest| len > rest) {
            return Err(Error::Invalid("the range reaches past the end of the device memory"));
        }
        Ok(Extent { start: self.start + offset, len, ..self.extent() })
    }
}

impl std::fmt::Debug for DeviceMemory {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} bytes on {}", self.len, self.device())
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if self.gpu.context().is_alive() {
            // SAFETY: the address came from `allocate`, and buffers that borrow it are gone by their own contract.
            unsafe { self.gpu.context().free(self.start) }
        }
    }
}
