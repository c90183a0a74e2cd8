//! NVIDIA's devices, through the CUDA driver API: which there are, and what a pointer is.

mod api;
mod context;
mod virtual_memory;

use std::ffi::c_void;
use std::sync::LazyLock;

use api::*;
use selvedge_base::error::Result;

use super::library::{reason, text};
use super::{Allocation, Allocator, Context, Driver, Loaded, Presence};
use crate::{Device, DeviceInfo, Kind};

static API: LazyLock<std::result::Result<Api, String>> = LazyLock::new(Api::load);

struct Cuda {
    api: &'static Api,
    devices: Vec<DeviceInfo>,
}

pub(super) fn presence() -> Presence {
    let Ok(api) = &*API else { return Presence::Absent };
    // SAFETY: the pointer is to a local.
    match unsafe { (api.cuDeviceGetCount)(&mut 0) } {
        CUDA_ERROR_NOT_INITIALIZED => Presence::Dormant,
        _ => Presence::Awake,
    }
}

pub(super) fn load() -> Loaded {
    let api = API.as_ref()?;
    let devices = list(api).map_err(reason)?;
    Ok(Box::new(Cuda { api, devices }))
}

fn list(api: &Api) -> Result<Vec<DeviceInfo>> {
    // SAFETY: each pointer is to a local of the size that the call fills.
    unsafe {
        call!(api, cuInit(0))?;
        let describe = |ordinal: i32| {
            let device = query!(api, |out| cuDeviceGet(out, ordinal))?;
            let mut name = [0; 256];
            call!(api, cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, device))?;
            Ok(DeviceInfo { device: Device { kind: Kind::Cuda, index: ordinal as u32 }, name: text(&name) })
        };
        (0..query!(api, |out| cuDeviceGetCount(out))?).map(describe).collect()
    }
}

impl Cuda {
    /// Reads attributes of any address, with no context. None is wider than 64 bits, and narrower ones fill the low half.
    fn attributes<const N: usize>(&self, mut names: [u32; N], address: usize) -> Result<[usize; N]> {
        const { assert!(cfg!(target_endian = "little")) };
        let mut values = [0; N];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        // SAFETY: there is one place for each name.
        unsafe { call!(self.api, cuPointerGetAttributes(N as u32, names.as_mut_ptr(), places.as_mut_ptr(), address)) }?;
        Ok(values)
    }

    fn device(&self, index: u32) -> Result<i32> {
        // SAFETY: the pointer is to a local.
        unsafe { query!(self.api, |out| cuDeviceGet(out, index as i32)) }
    }

    fn device_attribute(&self, index: u32, name: u32) -> Result<u32> {
        let device = self.device(index)?;
        // SAFETY: the pointer is to a local.
        unsafe { query!(self.api, |out| cuDeviceGetAttribute(out, name, device)) }.map(i32::cast_unsigned)
    }

    /// The piece of virtual memory that holds `address`. An old driver does not say.
    fn piece(&self, address: usize) -> Option<(usize, usize)> {
        let names = [
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        ];
        let [pool, start, len] = self.attributes(names, address).ok()?;
        (pool == 0 && len > 0).then_some((start, len))
    }
}

impl Driver for Cuda {
    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn pci_address(&self, index: u32) -> Option<String> {
        let (ask, mut address) = (self.api.cuDeviceGetPCIBusId?, [0; 32]);
        // SAFETY: the pointer is to a local of that size.
        let status = unsafe { ask(address.as_mut_ptr(), address.len() as i32, self.device(index).ok()?) };
        (status == 0).then(|| text(&address).to_ascii_lowercase())
    }

    fn admits_nics(&self, index: u32) -> bool {
        self.device_attribute(index, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED).is_ok_and(|admits| admits != 0)
    }

    fn locate(&self, address: usize) -> Option<Allocation> {
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        let [memory_type, ordinal, start, len, is_managed, is_plain] = self.attributes(names, address).ok()?;
        if memory_type != CU_MEMORYTYPE_DEVICE as usize {
            return None;
        }
        let (allocator, (start, len)) = match (is_managed, is_plain) {
            (1.., _) => (Allocator::Managed, (start, len)),
            (_, 1..) => (Allocator::Plain, (start, len)),
            _ => self.piece(address).map_or((Allocator::Pool, (start, len)), |piece| (Allocator::Virtual, piece)),
        };
        Some(Allocation { device: Device { kind: Kind::Cuda, index: ordinal as u32 }, start, len, allocator })
    }

    fn open(&'static self, index: u32) -> Result<Box<dyn Context>> {
        Ok(Box::new(context::CudaContext::open(self, index)?))
    }
}
