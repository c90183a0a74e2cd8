//! What a domain owns: buffers, regions, registrations, allocations and remote keys, on host and device memory.

mod atomic;
mod buffer;
mod copy;
mod device;
mod driver;
mod extent;
mod lasting;
mod mapped;
mod place;
mod region;
mod room;
mod watched;

pub use atomic::{Atomic, AtomicOp, Datatype};
use buffer::wait_for;
pub use buffer::{Buffer, Passage, STAGED_WHOLE, Segment, Staged};
pub use copy::{SHORT_COPY_MAX, cache_size, copy, copy_past_cache, copy_short};
#[cfg(fuzzing)]
pub use device::fuzz::OFFERS;
pub use device::{DeviceMemory, release_shared_with};
pub use extent::{DmaBuf, Extent};
pub use lasting::Lasting;
pub use mapped::{Allocation, MappedRegion, Mapping, RegionMemory, RemoteKey, Spot};
pub use place::{Device, DeviceInfo, Kind, Place};
pub use region::{
    Domain, Holder, NicPin, Observer, OpenRegion, Pinnable, Region, RegionCache, RegionLoan, RegionPin, Registration,
    Rights,
};
pub use room::Room;
pub use watched::{WORD_MAX, get, put, put_word};
