//! The target's side of writes, reads and atomics.

pub mod nic;
pub mod serve;
