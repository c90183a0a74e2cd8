//! The vendors' drivers, opened at run time, behind two narrow traits.

#[macro_use]
mod library;
mod cuda;
mod rocm;
mod ze;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use selvedge_base::error::{Error, Result};

use crate::device::Sender;
use crate::{Device, DeviceInfo, DmaBuf, Kind};

/// One allocation of device memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    pub device: Device,
    pub start: usize,
    pub len: usize,
}

impl Allocation {
    pub fn holds(&self, start: usize, len: usize) -> bool {
        start.checked_sub(self.start).and_then(|skipped| self.len.checked_sub(skipped)).is_some_and(|rest| len <= rest)
    }
}

/// What another process needs in order to map an allocation. Only its back end can read it.
pub(crate) type Handle = [u8; 80];

/// Lays `parts` end to end.
fn handle(parts: &[&[u8]]) -> Handle {
    let mut bytes = parts.iter().copied().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or_default())
}

fn pci_address(domain: u32, bus: u32, device: u32, function: u32) -> String {
    format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
}

/// An allocation, made ready for other processes.
#[derive(Clone, Copy)]
pub(crate) struct Export {
    pub handle: Handle,
    /// Differs from that of any allocation that had the same address before.
    pub id: u64,
}

/// The driver's object that tells when one copy has ended.
#[derive(Clone, Copy)]
pub(crate) struct Event(pub usize);

/// Each direction has its own queue, so that a long copy between devices delays no staging.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    ToHost,
    FromHost,
    FromDevice,
}

/// A loaded driver with at least one device.
pub(crate) trait Driver: Send + Sync {
    fn devices(&self) -> &[DeviceInfo];

    /// The device allocation that holds `address`. Host memory has none, even if it is pinned.
    fn locate(&self, address: usize) -> Option<Allocation>;

    /// Where a listed device lies on the PCI bus, as Linux writes that.
    fn pci_address(&self, index: u32) -> Option<String>;

    /// Makes the context of a listed device.
    fn open(&'static self, index: u32) -> Result<Box<dyn Context>>;
}

/// One device, ready for use by any thread until the process ends.
pub(crate) trait Context: Send + Sync {
    fn allocate(&self, len: usize) -> Result<usize>;

    /// # Safety
    /// `address` came from [`allocate`](Self::allocate), and is not used again.
    unsafe fn free(&self, address: usize);

    /// Allocates host memory that the device reaches directly.
    fn allocate_pinned(&self, len: usize) -> Result<usize>;

    /// # Safety
    /// `address` came from [`allocate_pinned`](Self::allocate_pinned), and is not used again.
    unsafe fn free_pinned(&self, address: usize);

    fn new_event(&self) -> Result<Event>;

    /// Starts a copy, in no order with others. If it fails, nothing is in flight.
    ///
    /// # Safety
    /// The host's end is pinned by this context. Both ranges stay valid, and `event` serves nothing else, until
    /// [`poll`](Self::poll) is ready.
    unsafe fn copy(&self, direction: Direction, to: usize, from: usize, len: usize, event: Event) -> Result<()>;

    fn poll(&self, event: Event) -> Poll<Result<()>>;

    fn export(&self, allocation: &Allocation) -> Result<Export>;

    /// As [`Export::id`].
    fn allocation_id(&self, allocation: &Allocation) -> Result<u64> {
        Ok(self.export(allocation)?.id)
    }

    /// Maps another process's allocation of `len` bytes for this device.
    fn import(&self, handle: &Handle, len: usize, sender: Sender) -> Result<usize>;

    /// # Safety
    /// `address` came from [`import`](Self::import), and is not used again.
    unsafe fn close_import(&self, address: usize);

    fn dma_buf(&self, allocation: &Allocation, start: usize, len: usize) -> Result<DmaBuf>;
}

/// A driver, or why it cannot be used.
type Loaded = std::result::Result<Box<dyn Driver>, String>;

pub(crate) fn load(kind: Kind) -> std::result::Result<&'static dyn Driver, &'static str> {
    static DRIVERS: [OnceLock<Loaded>; Kind::ALL.len()] = [const { OnceLock::new() }; Kind::ALL.len()];
    let loaded = DRIVERS[kind as usize].get_or_init(|| {
        let driver = match kind {
            Kind::Cuda => cuda::load(),
            Kind::Ze => ze::load(),
            Kind::Rocm => rocm::load(),
        }?;
        if driver.devices().is_empty() { Err("the driver lists no device".to_owned()) } else { Ok(driver) }
    });
    loaded.as_deref().map_err(String::as_str)
}

/// The driver that lists `device`.
pub(crate) fn of(device: Device) -> Result<&'static dyn Driver> {
    let driver = load(device.kind).map_err(Error::Device)?;
    let listed = driver.devices().iter().any(|info| info.device == device);
    if listed { Ok(driver) } else { Err(Error::Invalid("no device has this number")) }
}

/// Whether any driver can be used.
#[inline]
pub(crate) fn any() -> bool {
    static NONE: AtomicBool = AtomicBool::new(false);

    #[cold]
    fn look() -> bool {
        let found = Kind::ALL.into_iter().any(|kind| load(kind).is_ok());
        if !found {
            NONE.store(true, Relaxed);
        }
        found
    }
    !NONE.load(Relaxed) && look()
}
