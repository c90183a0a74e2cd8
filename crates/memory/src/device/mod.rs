//! What is the same for every driver: staging through the host, and sharing between processes.

mod gpu;
mod memory;
mod pipeline;
mod sharing;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use gpu::Gpu;
pub use memory::DeviceMemory;
pub(crate) use pipeline::Pipeline;
pub use sharing::release_mappings_of;

/// Nothing that these locks guard is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
