//! What is the same for every driver: staging through the host, and sharing between processes.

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
pub use mappings::release_mappings_of;
pub use memory::DeviceMemory;
pub(crate) use pipeline::Pipeline;
pub(crate) use process::{Claim, LentDescriptor, Process};
