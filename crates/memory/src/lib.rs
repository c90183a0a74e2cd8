//! Buffers, regions and atomics, on host and device memory.

mod atomic;
mod buffer;
mod copy;
mod extent;
mod region;

pub use atomic::{Atomic, AtomicOp, Datatype};
pub use buffer::{Buffer, STAGED_WHOLE, Segment, Staged};
pub use copy::copy;
pub use extent::Extent;
pub use region::{Observer, Region, Regions, Rights};
