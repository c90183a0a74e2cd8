//! Intel's devices, through Level Zero: its drivers, their devices, and what a pointer is.

mod api;
mod context;

use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex, OnceLock};

use api::*;
use selvedge_base::error::Result;
use selvedge_base::system::lock;
use zerocopy::FromZeros;

use super::library::{Opaque, pointer, reason, text};
use super::{Allocation, Allocator, Context, Driver, Loaded, Presence};
use crate::{Device, DeviceInfo, Kind};

/// A device's number holds its driver's index above this many bits of its own.
const DRIVER_SHIFT: u32 = 16;

static API: LazyLock<std::result::Result<Api, String>> = LazyLock::new(Api::load);

struct Ze {
    api: &'static Api,
    drivers: Vec<ZeDriver>,
    devices: Vec<DeviceInfo>,
}

struct ZeDriver {
    handle: Opaque,
    devices: Vec<ZeDevice>,
    context: OnceLock<Opaque>,
    making_context: Mutex<()>,
}

struct ZeDevice {
    handle: Opaque,
    /// Memory may be allocated on these, and counts as their parent's.
    tiles: Vec<Opaque>,
    /// The same in every process, unlike the index.
    uuid: [u8; 16],
}

/// Calls a function twice, as Level Zero lists things: for their number, then for them.
fn enumerate<T: Clone>(blank: T, list: impl Fn(*mut u32, *mut T) -> Result<()>) -> Result<Vec<T>> {
    let mut count = 0;
    list(&mut count, null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        list(&mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}

/// The loader has two ways to be initialised, and no call that tells of both.
pub(super) fn presence() -> Presence {
    if API.is_ok() { Presence::Awake } else { Presence::Absent }
}

pub(super) fn load() -> Loaded {
    let mut ze = Ze { api: API.as_ref()?, drivers: Vec::new(), devices: Vec::new() };
    ze.list().map_err(reason)?;
    Ok(Box::new(ze))
}

impl Ze {
    fn list(&mut self) -> Result<()> {
        let (api, blank) = (self.api, Opaque::default());
        // SAFETY: each handle comes from the call before, and each pointer is to room for what the call fills.
        unsafe {
            call!(api, zeInit(ZE_INIT_FLAG_GPU_ONLY))?;
            for driver in enumerate(blank, |count, items| call!(api, zeDriverGet(count, items)))? {
                let mut devices = Vec::new();
                for handle in enumerate(blank, |count, items| call!(api, zeDeviceGet(driver, count, items)))? {
                    let mut properties = ze_device_properties_t {
                        stype: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES,
                        ..FromZeros::new_zeroed()
                    };
                    call!(api, zeDeviceGetProperties(handle, &mut properties))?;
                    let tiles =
                        enumerate(blank, |count, items| call!(api, zeDeviceGetSubDevices(handle, count, items)))?;
                    let device = numbered(self.drivers.len(), devices.len());
                    self.devices.push(DeviceInfo { device, name: text(&properties.name) });
                    devices.push(ZeDevice { handle, tiles, uuid: properties.uuid });
                }
                let (context, making_context) = Default::default();
                self.drivers.push(ZeDriver { handle: driver, devices, context, making_context });
            }
        }
        Ok(())
    }

    /// Our context in `driver`. Even asking about a pointer needs one, but it holds nothing on any device.
    fn context(&self, driver: &ZeDriver) -> Result<Opaque> {
        if let Some(&context) = driver.context.get() {
            return Ok(context);
        }
        let _alone = lock(&driver.making_context);
        if let Some(&context) = driver.context.get() {
            return Ok(context);
        }
        let description = ze_context_desc_t { stype: ZE_STRUCTURE_TYPE_CONTEXT_DESC, pNext: 0, flags: 0 };
        // SAFETY: the pointers are to locals.
        let context = unsafe { query!(self.api, |out| zeContextCreate(driver.handle, &description, out)) }?;
        Ok(*driver.context.get_or_init(|| context))
    }

    /// What `context` knows of `address`, and the device that owns it. `extension` is chained to the question.
    fn properties(
        &self,
        context: Opaque,
        address: usize,
        extension: Option<&mut ze_external_memory_export_fd_t>,
    ) -> Result<(ze_memory_allocation_properties_t, Opaque)> {
        let mut properties = ze_memory_allocation_properties_t {
            stype: ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES,
            pNext: extension.map_or(0, |it| std::ptr::from_mut(it).expose_provenance()),
            ..FromZeros::new_zeroed()
        };
        // SAFETY: the pointers are to locals, and any address may be asked about.
        let owner = unsafe {
            query!(self.api, |out| zeMemGetAllocProperties(context, pointer(address), &mut properties, out))
        }?;
        Ok((properties, owner))
    }

    fn locate_in(&self, driver_index: usize, address: usize) -> Option<Allocation> {
        let driver = Some(&self.drivers[driver_index]).filter(|driver| !driver.devices.is_empty())?;
        let context = self.context(driver).ok()?;
        let (properties, owner) = self.properties(context, address, None).ok()?;
        let allocator = match properties.r#type {
            ZE_MEMORY_TYPE_DEVICE => Allocator::Plain,
            ZE_MEMORY_TYPE_SHARED => Allocator::Managed,
            _ => return None,
        };
        let index = driver.devices.iter().position(|device| device.handle == owner || device.tiles.contains(&owner))?;
        let (mut start, mut len) = (null_mut(), 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(self.api, zeMemGetAddressRange(context, pointer(address), &mut start, &mut len)) }.ok()?;
        Some(Allocation { device: numbered(driver_index, index), start: start.addr(), len, allocator })
    }
}

fn numbered(driver: usize, device: usize) -> Device {
    Device { kind: Kind::Ze, index: (driver as u32) << DRIVER_SHIFT | device as u32 }
}

impl Driver for Ze {
    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn pci_address(&self, index: u32) -> Option<String> {
        let handle = self.drivers[(index >> 16) as usize].devices[(index & 0xffff) as usize].handle;
        let mut properties =
            ze_pci_ext_properties_t { stype: ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES, ..FromZeros::new_zeroed() };
        // SAFETY: the device is listed, and the pointer is to a local.
        let status = unsafe { self.api.zeDevicePciGetPropertiesExt?(handle, &mut properties) };
        let [domain, bus, device, function] = properties.address;
        (status == 0).then(|| super::pci_address(domain, bus, device, function))
    }

    fn locate(&self, address: usize) -> Option<Allocation> {
        (0..self.drivers.len()).filter(|_| address != 0).find_map(|driver| self.locate_in(driver, address))
    }

    fn open(&'static self, index: u32) -> Result<Box<dyn Context>> {
        let driver = &self.drivers[(index >> DRIVER_SHIFT) as usize];
        let device = &driver.devices[(index % (1 << DRIVER_SHIFT)) as usize];
        Ok(Box::new(context::ZeContext::open(self, driver, device)?))
    }
}
