//! What is asked of one NIC, whether `libibverbs` or a model provides it.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths, Settings};

use super::site::Site;
use crate::device::Device;
use crate::memory::Registrar;

pub(crate) const PORT_DOWN: Error = Error::Device("the port is not active: check its cable and the subnet manager");

/// What a device is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Packets.
    Frames,
    /// Reads and writes. They have queues of their own, so that a refused key or a long copy holds no frame up.
    Copies,
}

/// An open port with its protection domain.
pub trait Nic: Registrar {
    /// Its name, speed and place.
    fn site(&self) -> &Site;

    /// The paths that it serves.
    fn paths(&self) -> Paths;

    /// Whether the port is up, as of the last events that were read.
    fn is_active(&self) -> bool {
        true
    }

    /// What is readable while there are events.
    fn events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Takes note of what has happened to the port and its queues.
    fn read_events(&self) {}

    /// Makes queues for one worker.
    fn open(self: Arc<Self>, path: Path, role: Role, settings: &Settings) -> Result<Box<dyn Device>>;
}
