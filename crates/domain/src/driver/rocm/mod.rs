//! AMD's devices, through ROCm's HSA runtime. A device's number is its position among the GPU agents.

mod api;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::task::Poll;

use api::*;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::lock;
use zerocopy::{FromZeros, IntoBytes};

use super::library::{Opaque, pointer, reason, text};
use super::{Allocation, Allocator, Context, Direction, Driver, Event, Export, Handle, Loaded, Presence};
use crate::device::Process;
use crate::{Device, DeviceInfo, DmaBuf, Kind};

/// Exported allocations by address. HSA gives them no identity, so we do, and hear from it when each is freed.
static EXPORTS: Mutex<BTreeMap<usize, (Handle, u64)>> = Mutex::new(BTreeMap::new());

static API: LazyLock<std::result::Result<Api, String>> = LazyLock::new(Api::load);

struct Rocm {
    api: &'static Api,
    cpu: Opaque,
    gpus: Vec<Opaque>,
    devices: Vec<DeviceInfo>,
}

/// Gathers the handles that one of HSA's iterating functions visits.
fn collect(iterate: impl FnOnce(Visitor, *mut c_void) -> Result<()>) -> Result<Vec<Opaque>> {
    unsafe extern "C" fn visit(item: Opaque, items: *mut c_void) -> u32 {
        // SAFETY: this is the vector below, which nothing else uses meanwhile.
        unsafe { &mut *items.cast::<Vec<Opaque>>() }.push(item);
        0
    }
    let mut items = Vec::new();
    iterate(visit, (&raw mut items).cast())?;
    Ok(items)
}

pub(super) fn presence() -> Presence {
    unsafe extern "C" fn ignore(_: Opaque, _: *mut c_void) -> u32 {
        0
    }
    let Ok(api) = &*API else { return Presence::Absent };
    // SAFETY: the visitor uses neither argument.
    match unsafe { (api.hsa_iterate_agents)(ignore, null_mut()) } {
        HSA_STATUS_ERROR_NOT_INITIALIZED => Presence::Dormant,
        _ => Presence::Awake,
    }
}

pub(super) fn load() -> Loaded {
    let mut rocm = Rocm { api: API.as_ref()?, cpu: Opaque::default(), gpus: Vec::new(), devices: Vec::new() };
    rocm.list().map_err(reason)?;
    Ok(Box::new(rocm))
}

impl Rocm {
    fn list(&mut self) -> Result<()> {
        let api = &self.api;
        // SAFETY: each pointer is to a local of the size that its attribute has.
        unsafe {
            call!(api, hsa_init())?;
            for agent in collect(|visit, items| call!(api, hsa_iterate_agents(visit, items)))? {
                let (mut kind, mut name) = (u32::MAX, [0u8; 64]);
                call!(api, hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, (&raw mut kind).cast()))?;
                call!(api, hsa_agent_get_info(agent, HSA_AGENT_INFO_NAME, name.as_mut_ptr().cast()))?;
                if kind == HSA_DEVICE_TYPE_CPU && self.cpu == Opaque::default() {
                    self.cpu = agent;
                } else if kind == HSA_DEVICE_TYPE_GPU {
                    let device = Device { kind: Kind::Rocm, index: self.gpus.len() as u32 };
                    self.devices.push(DeviceInfo { device, name: text(&name) });
                    self.gpus.push(agent);
                }
            }
        }
        Ok(())
    }

    /// The first global pool of `agent` that has `grain` and allows allocation.
    fn pool(&self, agent: Opaque, grain: u32) -> Result<Opaque> {
        let api = &self.api;
        // SAFETY: `collect` passes a matching visitor and argument.
        let pools =
            collect(|visit, items| unsafe { call!(api, hsa_amd_agent_iterate_memory_pools(agent, visit, items)) })?;
        for pool in pools {
            let info = |name| -> Result<u32> {
                // SAFETY: none of these attributes is wider than 32 bits.
                unsafe { query!(api, |out| hsa_amd_memory_pool_get_info(pool, name, out)) }
            };
            if info(HSA_AMD_MEMORY_POOL_INFO_SEGMENT)? == HSA_AMD_SEGMENT_GLOBAL
                && info(HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)? & grain != 0
                && info(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED)? != 0
            {
                return Ok(pool);
            }
        }
        Err(Error::Device("the HSA agent has no pool to allocate from"))
    }

    fn allocator_of(&self, start: usize) -> Allocator {
        // SAFETY: the pointer is to a local, and any address may be asked about.
        let piece = unsafe { query!(self.api, |out| hsa_amd_vmem_retain_alloc_handle?(out, pointer(start))) };
        piece.map_or(Allocator::Plain, |piece| {
            // SAFETY: we have just retained it.
            _ = unsafe { call!(self.api, hsa_amd_vmem_handle_release?(piece)) };
            Allocator::Virtual
        })
    }

    /// Allocates from `pool`, for every device that can reach it.
    fn allocate(&self, pool: Opaque, len: usize) -> Result<usize> {
        let api = &self.api;
        // SAFETY: each pointer is to a local, or to the new allocation.
        unsafe {
            let reaches = |&agent: &Opaque| {
                let name = HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS;
                query!(api, |out| hsa_amd_agent_memory_pool_get_info(agent, pool, name, out))
                    .is_ok_and(|access: u32| access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED)
            };
            let agents: Vec<_> = self.gpus.iter().copied().filter(reaches).collect();
            let memory: *mut c_void = query!(api, |out| hsa_amd_memory_pool_allocate(pool, len, 0, out))?;
            call!(api, hsa_amd_agents_allow_access(agents.len() as u32, agents.as_ptr(), null(), memory))
                .inspect_err(|_| _ = (api.hsa_amd_memory_pool_free)(memory))?;
            Ok(memory.expose_provenance())
        }
    }
}

impl Driver for Rocm {
    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn pci_address(&self, index: u32) -> Option<String> {
        let ask = |attribute| {
            let (agent, mut value) = (self.gpus[index as usize], 0u32);
            // SAFETY: both attributes have 32 bits.
            unsafe { call!(self.api, hsa_agent_get_info(agent, attribute, (&raw mut value).cast())) }.ok()?;
            Some(value)
        };
        let (domain, place) = (ask(HSA_AMD_AGENT_INFO_DOMAIN)?, ask(HSA_AMD_AGENT_INFO_BDFID)?);
        Some(super::pci_address(domain, place >> 8 & 0xff, place >> 3 & 0x1f, place & 7))
    }

    fn locate(&self, address: usize) -> Option<Allocation> {
        let size = size_of::<hsa_amd_pointer_info_t>() as u32;
        let mut info = hsa_amd_pointer_info_t { size, ..FromZeros::new_zeroed() };
        let address = Some(pointer(address)).filter(|address| !address.is_null())?;
        // SAFETY: `info` states its size, and any address but null may be asked about.
        unsafe { call!(self.api, hsa_amd_pointer_info(address, &mut info, null(), null_mut(), null_mut())) }.ok()?;
        if matches!(info.r#type, HSA_EXT_POINTER_TYPE_UNKNOWN | HSA_EXT_POINTER_TYPE_LOCKED) {
            return None;
        }
        let index = self.gpus.iter().position(|agent| agent.0 == info.agentOwner)?;
        let (device, start) = (self.devices[index].device, info.agentBaseAddress);
        Some(Allocation { device, start, len: info.sizeInBytes, allocator: self.allocator_of(start) })
    }

    fn open(&'static self, index: u32) -> Result<Box<dyn Context>> {
        let agent = self.gpus[index as usize];
        let device_pool = self.pool(agent, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED)?;
        let host_pool = self.pool(self.cpu, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED)?;
        Ok(Box::new(RocmContext { rocm: self, agent, device_pool, host_pool }))
    }
}

struct RocmContext {
    rocm: &'static Rocm,
    agent: Opaque,
    device_pool: Opaque,
    host_pool: Opaque,
}

impl Context for RocmContext {
    fn allocate(&self, len: usize) -> Result<usize> {
        self.rocm.allocate(self.device_pool, len)
    }

    unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(self.rocm.api, hsa_amd_memory_pool_free(pointer(address))) };
    }

    fn allocate_pinned(&self, len: usize) -> Result<usize> {
        self.rocm.allocate(self.host_pool, len)
    }

    unsafe fn free_pinned(&self, address: usize) {
        // SAFETY: the caller's promise, and one call frees both kinds.
        unsafe { self.free(address) }
    }

    fn new_event(&self) -> Result<Event> {
        // SAFETY: the pointer is to a local, and no consumers means any.
        unsafe { query!(self.rocm.api, |out| hsa_signal_create(0, 0, null(), out)) }
            .map(|signal: Opaque| Event(signal.0))
    }

    unsafe fn copy(&self, direction: Direction, to: usize, from: usize, len: usize, event: Event) -> Result<()> {
        // Each agent must reach both ends. A mapping is attached for our device alone, so that one stands for it.
        let (receiver, sender) = match direction {
            Direction::ToHost => (self.rocm.cpu, self.agent),
            Direction::FromHost => (self.agent, self.rocm.cpu),
            Direction::FromDevice => (self.agent, self.agent),
        };
        let (api, signal) = (&self.rocm.api, Opaque(event.0));
        // SAFETY: the caller's promise.
        unsafe {
            (api.hsa_signal_store_screlease)(signal, 1);
            call!(api, hsa_amd_memory_async_copy(pointer(to), receiver, pointer(from), sender, len, 0, null(), signal))
        }
    }

    fn poll(&self, event: Event) -> Poll<Result<()>> {
        // SAFETY: signals are never destroyed.
        match unsafe { (self.rocm.api.hsa_signal_load_scacquire)(Opaque(event.0)) } {
            1.. => Poll::Pending,
            0 => Poll::Ready(Ok(())),
            ..0 => Poll::Ready(Err(Error::Device("an HSA copy failed"))),
        }
    }

    fn export(&self, allocation: &Allocation) -> Result<Export> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        unsafe extern "C" fn forget(_: *mut c_void, start: *mut c_void) {
            lock(&EXPORTS).remove(&start.addr());
        }
        let export = |&(handle, id): &(Handle, u64)| Ok(Export { handle, id, descriptor: None });
        if allocation.allocator == Allocator::Virtual {
            return Err(Error::Device("nothing tells when a piece of virtual memory is replaced"));
        } else if let Some(known) = lock(&EXPORTS).get(&allocation.start) {
            return export(known);
        }
        let (api, start) = (&self.rocm.api, pointer(allocation.start));
        // The lock is not held here, since the runtime may hold its own while it calls `forget`.
        // SAFETY: the range is one whole allocation, and `forget` never follows its arguments.
        let hsa_amd_ipc_memory_t { handle } = unsafe {
            let handle = query!(api, |out| hsa_amd_ipc_memory_create(start, allocation.len, out))?;
            call!(api, hsa_amd_register_deallocation_callback(start, forget, start))?;
            handle
        };
        let made = (super::handle(&[handle.as_bytes()]), NEXT_ID.fetch_add(1, Relaxed));
        export(lock(&EXPORTS).entry(allocation.start).or_insert(made))
    }

    fn import(&self, handle: &Handle, len: usize, _: Process) -> Result<usize> {
        let mut ours = hsa_amd_ipc_memory_t::new_zeroed();
        ours.handle.as_mut_bytes().copy_from_slice(&handle[..size_of::<hsa_amd_ipc_memory_t>()]);
        // SAFETY: the pointers are to locals. The runtime checks the handle, and refuses it without peer access.
        unsafe { query!(self.rocm.api, |out| hsa_amd_ipc_memory_attach(&ours, len, 1, &self.agent, out)) }
            .map(<*mut c_void>::expose_provenance)
    }

    unsafe fn close_import(&self, _: &Handle, _len: usize, address: usize) {
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(self.rocm.api, hsa_amd_ipc_memory_detach(pointer(address))) };
    }

    fn dma_buf(&self, allocation: &Allocation, start: usize, len: usize) -> Result<DmaBuf> {
        if !allocation.holds(start, len) {
            return Err(Error::Device("a dma-buf holds one piece of virtual memory"));
        }
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the pointers are to locals, and the descriptor becomes ours.
        unsafe {
            call!(self.rocm.api, hsa_amd_portable_export_dmabuf?(pointer(start), len, &mut fd, &mut offset))?;
            Ok(DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset })
        }
    }
}
