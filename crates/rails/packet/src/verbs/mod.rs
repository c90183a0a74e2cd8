//! The devices that `libibverbs` reaches.

mod abi;
mod context;
mod domain;
mod efa;
mod library;
mod mlx5;
mod nic;
mod ordered;
mod owned;
mod pair;
mod port;
mod provider;
mod queues;
mod rc;
mod rings;
mod settings;
mod survey;
mod ud;

pub use survey::{DeviceInfo, devices};
pub(crate) use survey::{best_serving, served, shared_nics};
