//! The devices that `libibverbs` reaches.

mod abi;
mod domain;
mod efa;
mod library;
mod ordered;
mod queues;
mod rc;
mod survey;
mod ud;

use selvedge_base::error::Result;
use selvedge_base::settings::{Path, Settings};

pub(crate) use domain::{Access, Domain, Registration};
pub(crate) use survey::served;
pub use survey::{DeviceInfo, devices};

use crate::device::Device;

/// Opens the best port that serves `path`.
pub(crate) fn open(settings: &Settings, path: Path) -> Result<Box<dyn Device>> {
    let domain = Domain::open(settings, path)?;
    let depth = settings.rdma_queue_depth;
    Ok(match path {
        Path::Efa => Box::new(efa::Efa::new(domain, depth)?),
        Path::Ud => Box::new(ud::Ud::new(domain, depth)?),
        _ => Box::new(rc::Rc::new(domain, depth)?),
    })
}
