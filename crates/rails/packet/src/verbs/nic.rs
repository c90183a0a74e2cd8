//! A domain as a NIC: which device serves each path.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use selvedge_base::error::Result;
use selvedge_base::settings::{Path, Paths, Settings};

use super::domain::Domain;
use super::mlx5::Mlx5;
use super::provider::Provider;
use super::{efa, rc, ud};
use crate::device::Device;
use crate::nics::{Nic, Role, Site};

/// A lane's queue holds a chain, and the read that may follow it.
const LANE_DEPTH_MIN: usize = 8;

impl Nic for Domain {
    fn site(&self) -> &Site {
        &self.site
    }

    fn paths(&self) -> Paths {
        self.context.paths()
    }

    fn is_active(&self) -> bool {
        self.is_up()
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        self.context.events()
    }

    fn read_events(&self) {
        self.update_port();
    }

    fn open(self: Arc<Self>, path: Path, role: Role, settings: &Settings) -> Result<Box<dyn Device>> {
        let depth = settings.rdma_queue_depth.max(if role == Role::Copies { LANE_DEPTH_MIN } else { 1 });
        Ok(match path {
            Path::Efa => Box::new(efa::Efa::new(self, role, depth)?),
            Path::Ud => Box::new(ud::Ud::new(self, depth)?),
            Path::Mlx5 => Box::new(rc::Rc::<Mlx5>::new(self, role, depth)?),
            _ => Box::new(rc::Rc::<Provider>::new(self, role, depth)?),
        })
    }
}
