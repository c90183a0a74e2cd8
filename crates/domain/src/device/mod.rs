//! What is the same for every driver: staging through the host, and sharing between processes.

mod gpu;
mod memory;
mod pipeline;
mod sharing;

pub(crate) use gpu::Gpu;
pub use memory::DeviceMemory;
pub(crate) use pipeline::Pipeline;
pub(crate) use sharing::Sender;
pub use sharing::release_mappings_of;
