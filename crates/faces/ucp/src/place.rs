//! UCX's memory types.

use crate::abi::*;
use selvedge_domain::{Buffer, DeviceMemory, Extent, Kind, Lasting, Place};

use crate::fault::{Fault, Result, invalid, unsupported};
use crate::memory::Memory;
use crate::operation::Param;

/// The types that we allocate and report, with their names. Host memory has no kind.
const TYPES: [(u32, &str, Option<Kind>); 4] = [
    (UCS_MEMORY_TYPE_HOST, "host", None),
    (UCS_MEMORY_TYPE_CUDA, "cuda", Some(Kind::Cuda)),
    (UCS_MEMORY_TYPE_ROCM, "rocm", Some(Kind::Rocm)),
    (UCS_MEMORY_TYPE_ZE_DEVICE, "ze-device", Some(Kind::Ze)),
];

/// What the caller says of where a buffer lies.
#[derive(Clone, Copy)]
pub enum Hint {
    Host,
    /// A type names no device, so the driver is still asked.
    Device(Kind),
    /// What a memory handle holds. A buffer may still lie outside it.
    Within(Extent),
    Unknown,
}

impl Hint {
    #[inline]
    pub fn of(param: Param) -> Result<Self> {
        let memh = given!(param.memh, UCP_OP_ATTR_FIELD_MEMH);
        // SAFETY: the field is a memory handle.
        match memh.and_then(|memh| unsafe { memh.cast::<Memory>().as_ref() }) {
            Some(memory) if !param.has(UCP_OP_ATTR_FIELD_MEMORY_TYPE) => Ok(Self::Within(memory.extent)),
            _ => Self::of_type(given!(param.memory_type, UCP_OP_ATTR_FIELD_MEMORY_TYPE)),
        }
    }

    #[inline]
    pub fn of_type(memory_type: Option<u32>) -> Result<Self> {
        Ok(match memory_type.unwrap_or(UCS_MEMORY_TYPE_UNKNOWN) {
            UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_ZE_HOST => Self::Host,
            UCS_MEMORY_TYPE_CUDA => Self::Device(Kind::Cuda),
            UCS_MEMORY_TYPE_ROCM => Self::Device(Kind::Rocm),
            UCS_MEMORY_TYPE_ZE_DEVICE => Self::Device(Kind::Ze),
            // The processor can touch managed memory, so it is right whichever way the driver counts it.
            UCS_MEMORY_TYPE_CUDA_MANAGED | UCS_MEMORY_TYPE_ROCM_MANAGED | UCS_MEMORY_TYPE_ZE_MANAGED => Self::Unknown,
            UCS_MEMORY_TYPE_UNKNOWN => Self::Unknown,
            _ => return Err(unsupported("the memory type is not supported")),
        })
    }

    #[inline]
    pub fn extent(self, start: *const u8, len: usize) -> Result<Extent> {
        if len > 0 && start.is_null() {
            return Err(invalid("the address of a buffer is null"));
        } else if len > isize::MAX as usize {
            return Err(invalid("the length of a buffer is too large"));
        }
        let extent = match self {
            Self::Host => Extent::host(start, len),
            // A handle for the whole address space says nothing.
            Self::Within(whole) if whole.start > 0 && whole.contains(Extent::new(start, len, whole.place)) => {
                Extent::new(start, len, whole.place)
            }
            _ => Extent::of(start, len),
        };
        match self {
            Self::Device(kind) if len > 0 && kind_of(extent.place) != Some(kind) => {
                Err(invalid("the memory is not of the type that the caller gave"))
            }
            _ => Ok(extent),
        }
    }

    /// # Safety
    /// As [`Buffer::host`].
    #[inline]
    pub unsafe fn buffer(self, start: *const u8, len: usize) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Buffer::extent(self.extent(start, len)?) }?)
    }
}

fn kind_of(place: Place) -> Option<Kind> {
    match place {
        Place::Host => None,
        Place::Device(device) => Some(device.kind),
    }
}

/// Whether a buffer could be on a device.
pub fn has_devices() -> bool {
    Lasting::beside_devices().is_some()
}

/// Whether the buffer that starts here is the host's, and is not said to be anything else.
#[cold]
pub fn is_on_host(start: *const u8, param: Param) -> bool {
    Hint::of(param).and_then(|hint| hint.extent(start, 1)).is_ok_and(|extent| extent.place.is_host())
}

/// One bit for each type that this machine has.
pub fn memory_types() -> u64 {
    let present = TYPES.iter().filter(|(.., kind)| kind.is_none_or(|kind| kind.available().is_ok()));
    present.fold(0, |bits, (memory_type, ..)| bits | 1 << memory_type)
}

pub fn memory_type(place: Place) -> u32 {
    TYPES.iter().find(|(.., kind)| *kind == kind_of(place)).map_or(UCS_MEMORY_TYPE_UNKNOWN, |row| row.0)
}

pub fn named(name: &str) -> Result<u32> {
    TYPES.iter().find(|row| row.1 == name).map(|row| row.0).ok_or(unsupported("the memory type is not supported"))
}

/// Allocates on the first device of a type, or nothing for host memory.
pub fn allocate(memory_type: u32, len: usize) -> Result<Option<DeviceMemory>> {
    let kind = match TYPES.iter().find(|row| row.0 == memory_type) {
        Some((.., Some(kind))) => kind,
        None if memory_type != UCS_MEMORY_TYPE_UNKNOWN => {
            return Err(unsupported("memory of this type cannot be allocated"));
        }
        _ => return Ok(None),
    };
    let devices = kind.available().map_err(|reason| Fault::Call(UCS_ERR_UNSUPPORTED, reason))?;
    Ok(Some(DeviceMemory::new(devices[0].device, len)?))
}
