//! The devices that `libibverbs` reaches.

mod abi;
mod context;
mod domain;
mod efa;
mod library;
mod mlx5;
mod ordered;
mod owned;
mod port;
mod provider;
mod queues;
mod rc;
mod rings;
mod survey;
mod ud;

pub use survey::{DeviceInfo, best_device, devices};
pub(crate) use survey::{Wishes, cards, served};
