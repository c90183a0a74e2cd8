//! What Selvedge tells a libfabric caller about itself: `fi_getinfo`, the forms of addresses, and errors.

pub mod address;
mod attributes;
mod errors;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod getinfo;
mod info;
pub mod limits;
pub mod names;
mod nic;
mod places;
mod provider;
mod survey;

pub use attributes::check;
pub use errors::{errno, strerror};
use getinfo::Request;
pub use getinfo::{Caller, getinfo};
pub use info::{Abi, Info, read_prefix};
pub use provider::Provider;
