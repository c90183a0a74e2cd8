//! What is the same for every driver: staging through the host, and sharing between processes.

mod closing;
mod exports;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gpu;
mod mappings;
mod memory;
mod offer;
mod pipeline;
mod process;
mod pull;
mod relay;

pub(crate) use gpu::Gpu;
pub use memory::DeviceMemory;
pub(crate) use pipeline::Pipeline;
pub(crate) use process::{Claim, LentDescriptor, Process};

/// Lets go of the device memory that is held for the sake of a local peer that has left. It has no `pid` if it was
/// in another PID namespace.
pub fn release_shared_with(pid: Option<u32>) {
    exports::release();
    mappings::release(pid);
}
