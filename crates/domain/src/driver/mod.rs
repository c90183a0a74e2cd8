//! The vendors' drivers, opened at run time, behind two narrow traits.

#[macro_use]
mod library;
mod cuda;
mod rocm;
mod ze;

use std::sync::OnceLock;
use std::task::Poll;

use selvedge_base::error::{Error, Result};

use crate::device::{LentDescriptor, Process};
use crate::{Device, DeviceInfo, DmaBuf, Kind};

/// Where an allocation came from, as far as that changes how it can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allocator {
    Plain,
    /// It is one piece in a range of addresses. A buffer may go on into the next piece.
    Virtual,
    Pool,
    /// Its pages move between the device and the host.
    Managed,
}

/// One allocation of device memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    pub device: Device,
    pub start: usize,
    pub len: usize,
    pub allocator: Allocator,
}

impl Allocation {
    pub fn end(&self) -> usize {
        self.start + self.len
    }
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
pub(crate) struct Export {
    pub handle: Handle,
    /// What the handle names, if that is not the driver's to keep open.
    pub descriptor: Option<LentDescriptor>,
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

    /// Whether a NIC can be given a listed device's memory.
    fn admits_nics(&self, _index: u32) -> bool {
        true
    }

    /// Makes the context of a listed device.
    fn open(&'static self, index: u32) -> Result<Box<dyn Context>>;
}

/// One device, ready for use by any thread.
pub(crate) trait Context: Send + Sync {
    /// It is false once the program has reset the device, which frees all that was made here.
    fn is_alive(&self) -> bool {
        true
    }

    /// Makes sure that the program's copies to an allocation have landed by the time that they return.
    fn prepare(&self, _allocation: &Allocation) -> Result<()> {
        Ok(())
    }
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
    fn import(&self, handle: &Handle, len: usize, sender: Process) -> Result<usize>;

    /// # Safety
    /// `address` came from [`import`](Self::import) with these arguments, and is not used again.
    unsafe fn close_import(&self, handle: &Handle, len: usize, address: usize);

    /// The range starts in the allocation.
    fn dma_buf(&self, allocation: &Allocation, start: usize, len: usize) -> Result<DmaBuf>;

    /// Makes what NICs have written visible to the kernels that are running.
    fn flush_nic_writes(&self) -> Result<()> {
        Ok(())
    }
}

/// What can be learnt of a driver without initialising it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Absent,
    /// Nobody has initialised it, so it has no memory.
    Dormant,
    Awake,
}

fn presence(kind: Kind) -> Presence {
    match kind {
        Kind::Cuda => cuda::presence(),
        Kind::Ze => ze::presence(),
        Kind::Rocm => rocm::presence(),
    }
}

/// A driver, or why it cannot be used.
type Loaded = std::result::Result<Box<dyn Driver>, String>;

static DRIVERS: [OnceLock<Loaded>; Kind::ALL.len()] = [const { OnceLock::new() }; Kind::ALL.len()];

pub(crate) fn load(kind: Kind) -> std::result::Result<&'static dyn Driver, &'static str> {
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

/// The driver, if it may have memory. It is not initialised just to be asked.
pub(crate) fn awake(kind: Kind) -> Option<&'static dyn Driver> {
    (DRIVERS[kind as usize].get().is_some() || presence(kind) == Presence::Awake).then(|| load(kind).ok())?
}

/// Whether this machine has any driver that may yet have memory.
pub(crate) fn any_installed() -> bool {
    Kind::ALL.into_iter().any(|kind| presence(kind) == Presence::Dormant || awake(kind).is_some())
}
