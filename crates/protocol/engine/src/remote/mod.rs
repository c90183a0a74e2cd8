//! Peers' regions that our writes and reads reach without frames, and how their owners make them known.

pub mod mapped;
pub mod reach;
