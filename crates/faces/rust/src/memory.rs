//! A buffer on the host or on a GPU.

use std::fmt;
use std::ops::Range;

use selvedge_domain::{DeviceMemory, Extent};

use crate::buffer::{Lend, LendMut};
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

    /// Where the bytes are.
    pub fn place(&self) -> Place {
        match &self.0 {
            Storage::Host(_) => Place::Host,
            Storage::Device(memory) => memory.device().into(),
        }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Storage::Host(bytes) => bytes.len(),
            Storage::Device(memory) => memory.len(),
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
        }
    }

    /// Copies `bytes` in, at `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        match &mut self.0 {
            Storage::Host(own) => {
                let range = own.get_mut(offset..offset.saturating_add(bytes.len()));
                range.ok_or(Error::Invalid("the range lies outside the buffer"))?.copy_from_slice(bytes);
                Ok(())
            }
            Storage::Device(memory) => memory.write(offset, bytes),
        }
    }

    /// Copies all the bytes to the host.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        match &self.0 {
            Storage::Host(bytes) => Ok(bytes.clone()),
            Storage::Device(memory) => {
                let mut bytes = vec![0; memory.len()];
                memory.read(0, &mut bytes).map(|()| bytes)
            }
        }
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
        if let Storage::Host(bytes) = &self.0 { Some(bytes) } else { None }
    }

    fn extents(&self, range: Range<usize>, out: &mut Vec<Extent>) {
        match &self.0 {
            Storage::Host(bytes) => bytes.extents(range, out),
            Storage::Device(memory) => {
                out.push(Extent::new(memory.as_ptr().wrapping_add(range.start), range.len(), self.place()));
            }
        }
    }
}

impl LendMut for Memory {
    #[inline]
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        if let Storage::Host(bytes) = &mut self.0 { Some(bytes) } else { None }
    }

    fn extents_mut(&mut self, range: Range<usize>, out: &mut Vec<Extent>) {
        match &mut self.0 {
            Storage::Host(bytes) => bytes.extents_mut(range, out),
            Storage::Device(_) => self.extents(range, out),
        }
    }
}
