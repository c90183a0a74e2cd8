//! A buffer on the host or on a GPU.

use std::fmt;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use selvedge_domain::{DeviceMemory, Extent};

use crate::buffer::{Lend, LendMut, lend, lend_mut};
use crate::{Error, Place, Result, Sink, Source};

/// Bytes on the host or on a device. Every operation takes either.
///
/// ```
/// use selvedge::{Kind, Memory, Place};
///
/// let place = Kind::Cuda.available().map_or(Place::Host, |devices| devices[0].device.into());
/// let mut memory = Memory::zeroed(place, 4)?;
/// memory.write(1, &[7, 8])?;
/// assert_eq!(memory.to_vec()?, [0, 7, 8, 0]);
/// # Ok::<(), selvedge::Error>(())
/// ```
pub struct Memory(Storage);

enum Storage {
    Host(Vec<u8>),
    Device(DeviceMemory),
    /// With what keeps it.
    Foreign(Extent, #[expect(dead_code, reason = "held for its drop")] Box<dyn Send + Sync>),
}

impl Memory {
    /// Allocates `len` zero bytes in `place`.
    pub fn zeroed(place: Place, len: usize) -> Result<Self> {
        let mut zeros = Vec::new();
        zeros.try_reserve_exact(len).map_err(|_| Error::OutOfMemory)?;
        zeros.resize(len, 0);
        Self::from_vec(place, zeros)
    }

    /// Puts `bytes` in `place`. For the host, nothing is copied.
    pub fn from_vec(place: Place, bytes: Vec<u8>) -> Result<Self> {
        let Place::Device(device) = place else { return Ok(Self(Storage::Host(bytes))) };
        let mut memory = DeviceMemory::new(device, bytes.len())?;
        memory.write(0, &bytes)?;
        Ok(Self(Storage::Device(memory)))
    }

    /// Takes over `len` bytes that something else has allocated, such as a tensor on the host or on a GPU.
    ///
    /// `owner` is dropped with the result. If an operation was dropped first, that happens inside the endpoint, so the
    /// owner's drop must not call it. This fails if a device's driver does not know the whole range.
    ///
    /// # Safety
    /// Until `owner` is dropped, the bytes must stay allocated and initialised. Nothing else may use them while an
    /// operation or a region has the result, or during a call of its own.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize, owner: impl Send + Sync + 'static) -> Result<Self> {
        if start.is_null() && len > 0 || len > isize::MAX as usize {
            return Err(Error::Invalid("the memory is null, or longer than any can be"));
        }
        let extent = Extent::of(if len == 0 { std::ptr::dangling() } else { start }, len);
        extent.verify().map(|()| Self(Storage::Foreign(extent, Box::new(owner))))
    }

    /// Where the bytes are.
    pub fn place(&self) -> Place {
        match &self.0 {
            Storage::Host(_) => Place::Host,
            Storage::Device(memory) => memory.device().into(),
            Storage::Foreign(extent, _) => extent.place,
        }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Storage::Host(bytes) => bytes.len(),
            Storage::Device(memory) => memory.len(),
            Storage::Foreign(extent, _) => extent.len,
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first byte, for a kernel on the device. Let the kernel finish before an operation starts.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match &mut self.0 {
            Storage::Host(bytes) => bytes.as_mut_ptr(),
            Storage::Device(memory) => memory.as_ptr(),
            Storage::Foreign(extent, _) => extent.pointer(),
        }
    }

    /// Copies `bytes` in, at `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        if self.len().checked_sub(offset).is_none_or(|room| bytes.len() > room) {
            return Err(Error::Invalid("the range lies outside the buffer"));
        }
        // SAFETY: what is lent is dropped here.
        let mut lent = unsafe { lend_mut(self) }?;
        lent.write(offset, bytes);
        lent.settle_now()
    }

    /// Copies all the bytes to the host.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        // SAFETY: what is lent is dropped here.
        unsafe { lend(self) }?.read_now(0, self.len(), &mut bytes).map(|()| bytes)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Memory({} bytes on {})", self.len(), self.place())
    }
}

impl Source for Memory {}
impl Sink for Memory {}

impl Lend for Memory {
    #[inline]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    fn host(&self) -> Option<&[u8]> {
        match &self.0 {
            Storage::Host(bytes) => Some(bytes),
            // SAFETY: the promise of `from_raw_parts`.
            Storage::Foreign(it, _) if it.place.is_host() => Some(unsafe { from_raw_parts(it.pointer(), it.len) }),
            _ => None,
        }
    }

    fn extents(&self, range: Range<usize>, out: &mut Vec<Extent>) {
        let whole = match &self.0 {
            Storage::Host(bytes) => return bytes.extents(range, out),
            Storage::Device(memory) => memory.extent(),
            Storage::Foreign(extent, _) => *extent,
        };
        out.push(Extent { start: whole.start + range.start, len: range.len(), ..whole });
    }
}

impl LendMut for Memory {
    #[inline]
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.0 {
            Storage::Host(bytes) => Some(bytes),
            // SAFETY: the promise of `from_raw_parts`.
            Storage::Foreign(it, _) if it.place.is_host() => Some(unsafe { from_raw_parts_mut(it.pointer(), it.len) }),
            _ => None,
        }
    }

    fn extents_mut(&mut self, range: Range<usize>, out: &mut Vec<Extent>) {
        match &mut self.0 {
            Storage::Host(bytes) => bytes.extents_mut(range, out),
            _ => self.extents(range, out),
        }
    }
}
