//! Buffers, regions and atomics, on host and device memory.

mod buffer;
mod copy;

pub use buffer::{Buffer, STAGED_WHOLE, Segment, Staged};
pub use copy::copy;
