//! Frames that arrive, and the receives that take their messages.

pub mod active;
pub mod arrival;
pub mod bounce;
pub mod cancel;
pub mod fetch;
pub mod matched;
pub mod matching;
pub mod post;
