//! Where each side keeps its buffers.

use anyhow::Result;
use selvedge::{Kind, Place};
use serde::{Deserialize, Serialize};

use crate::pair::Role;
use crate::status::Status;
use crate::units;

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Device memory")]
pub struct Placement {
    /// The kind of memory that holds the buffers
    #[arg(long, value_name = "KIND", default_value = "host", ignore_case = true)]
    memory: MemoryKind,
    /// Where the two sides' buffers are. Data flows both ways
    #[arg(long, default_value = "d2d", ignore_case = true, requires = "memory")]
    way: Way,
    /// The first and second device, by their positions in `selvedge info`
    #[arg(long, value_name = "A,B", default_value = "0,1", value_delimiter = ',', requires = "memory")]
    devices: Vec<usize>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MemoryKind {
    Host,
    Cuda,
    Ze,
    Rocm,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Way {
    /// The client's on the host, the server's on the first device
    H2d,
    /// Both on the first device
    D2d,
    /// The client's on the first device, the server's on the second
    Xd2d,
}

impl Placement {
    pub fn place(&self, role: Role) -> Result<Place> {
        let kind = match self.memory {
            MemoryKind::Host => return Ok(Place::Host),
            MemoryKind::Cuda => Kind::Cuda,
            MemoryKind::Ze => Kind::Ze,
            MemoryKind::Rocm => Kind::Rocm,
        };
        let choice = match (self.way, role) {
            (Way::H2d, Role::Client) => return Ok(Place::Host),
            (Way::Xd2d, Role::Server) => self.devices.get(1),
            _ => self.devices.first(),
        };
        let refuse = |reason: &str| Status::Usage.because(format!("--memory {self}: {reason}"));
        let position = *choice.ok_or_else(|| refuse("--devices must name two devices"))?;
        let devices = kind.available().map_err(refuse)?;
        let missing = || refuse(&format!("there is no device {position}; this host has {}", devices.len()));
        Ok(devices.get(position).ok_or_else(missing)?.device.into())
    }

    /// Fails early if this host lacks a device that it will need.
    pub fn check(&self, role: Role, local: bool) -> Result<()> {
        self.place(role)?;
        if local { self.place(Role::Server).map(drop) } else { Ok(()) }
    }
}

impl std::fmt::Display for Placement {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.memory {
            MemoryKind::Host => out.write_str("host"),
            kind => write!(out, "{} {}", units::name(&kind), units::name(&self.way)),
        }
    }
}
