//! What the tests of several crates share.

mod harness;
mod heap;

pub use harness::{Harness, Input, noise, noises};
pub use heap::{Counting, keep};
