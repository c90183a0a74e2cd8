//! Where memory lives: on the host, or on a device of some kind.

use std::fmt;
use std::str::FromStr;

use crate::{Lasting, driver};

/// A family of devices, with one driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Kind {
    /// NVIDIA's, through the CUDA driver API.
    Cuda,
    /// Intel's, through Level Zero.
    Ze,
    /// AMD's, through ROCm's HSA runtime.
    Rocm,
}

impl Kind {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Cuda, Self::Ze, Self::Rocm];

    /// `cuda`, `ze` or `rocm`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Ze => "ze",
            Self::Rocm => "rocm",
        }
    }

    /// The devices of this kind (at least one), or why there are none.
    /// The first call loads the driver. It makes no device context.
    pub fn available(self) -> Result<&'static [DeviceInfo], &'static str> {
        driver::load(self).map(|driver| driver.devices())
    }

    /// Whether this machine has a device of any kind. It initialises drivers until it finds one.
    pub fn any_available() -> bool {
        Self::ALL.into_iter().any(|kind| kind.available().is_ok())
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(self.name())
    }
}

impl FromStr for Kind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|kind| text.eq_ignore_ascii_case(kind.name())).ok_or("expected cuda, ze or rocm")
    }
}

/// One device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    /// Its family.
    pub kind: Kind,
    /// Its number, as in libfabric's `fi_mr_attr`. For Level Zero that is `driver << 16 | device`.
    pub index: u32,
}

impl Device {
    /// Where it lies on the PCI bus, such as `0000:1b:00.0`, if its driver says.
    pub fn pci_address(self) -> Option<String> {
        driver::of(self).ok()?.pci_address(self.index)
    }

    /// Whether a NIC can be given its memory.
    pub fn admits_nics(self) -> bool {
        driver::of(self).is_ok_and(|driver| driver.admits_nics(self.index))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.kind {
            Kind::Ze => out.pad(&format!("ze:{}.{}", self.index >> 16, self.index & 0xffff)),
            kind => out.pad(&format!("{kind}:{}", self.index)),
        }
    }
}

/// A device that a driver lists.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Which one it is.
    pub device: Device,
    /// What its maker calls it.
    pub name: String,
}

/// Where a range of memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Place {
    /// The processor can touch it.
    #[default]
    Host,
    /// Only copies by this device's driver may touch it.
    Device(Device),
}

impl Place {
    /// Asks the drivers. Memory that none of them claims is the host's.
    #[inline]
    pub fn of(pointer: *const u8) -> Self {
        let is_in_doubt = Lasting::beside_devices().is_some_and(|lasting| !lasting.holds(pointer));
        if is_in_doubt { Self::ask(pointer.addr()) } else { Self::Host }
    }

    #[cold]
    fn ask(address: usize) -> Self {
        let claim = |kind| driver::awake(kind)?.locate(address);
        Kind::ALL.into_iter().find_map(claim).map_or(Self::Host, |allocation| Self::Device(allocation.device))
    }

    /// Whether the processor can touch it.
    #[inline(always)]
    pub fn is_host(self) -> bool {
        matches!(self, Self::Host)
    }
}

impl From<Device> for Place {
    fn from(device: Device) -> Self {
        Self::Device(device)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host => out.pad("host"),
            Self::Device(device) => device.fmt(out),
        }
    }
}
