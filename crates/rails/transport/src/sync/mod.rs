//! The atomics that processes share: the standard library's, or stand-ins when a loom model checks their use.

#[cfg(loom)]
pub mod modelled;

#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};

#[cfg(loom)]
pub use modelled::{AtomicU32, AtomicU64, compiler_fence, fence};
