//! What Selvedge tells a libfabric caller about itself: `fi_getinfo`, the forms of addresses, and text.

pub mod address;
mod errors;
mod info;
pub mod limits;

pub use errors::{errno, strerror};
pub use info::{Abi, Info, read_prefix};
