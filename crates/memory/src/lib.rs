//! Buffers, regions and atomics, on host and device memory.

mod atomic;
mod buffer;
mod copy;
mod device;
mod driver;
mod extent;
mod place;
mod region;
mod watched;

pub use atomic::{Atomic, AtomicOp, Datatype};
use buffer::wait_for;
pub use buffer::{Buffer, STAGED_WHOLE, Segment, Staged};
pub use copy::{cache_size, copy, copy_past_cache};
pub use device::{DeviceMemory, release_mappings_of};
pub use extent::{DmaBuf, Extent};
pub use place::{Device, DeviceInfo, Kind, Place};
pub use region::{Grip, Holder, Lease, Observer, Region, RegionCache, Regions, Registration, Rights};
pub use watched::{WORD_MAX, get, put};
