//! One Level Zero device in use.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::task::Poll;

use selvedge_base::error::{Error, Result};
use selvedge_base::system::lock;
use zerocopy::FromZeros;

use super::api::*;
use super::{Ze, ZeDevice, ZeDriver, enumerate};
use crate::DmaBuf;
use crate::device::Process;
use crate::driver::library::{Opaque, check, pointer};
use crate::driver::{self, Allocation, Context, Direction, Event, Export, Handle};

const EVENTS_IN_POOL: u32 = 64;
const ALIGNMENT: usize = 64;
/// Where a newer driver's handle has the id of the process that made it. An older one's has zero for device memory.
const PID_AT: usize = 16;

/// Whether a dma-buf of `size` bytes is an allocation's own. On Xe2 and later, short allocations share that of a pool,
/// at offsets that the driver does not tell.
fn is_own(size: usize, allocation: &Allocation) -> bool {
    const POOL: usize = 2 << 20;
    let page = if allocation.len > POOL { POOL } else { 64 << 10 };
    size.checked_sub(allocation.len).is_some_and(|slack| slack == 0 || slack < page && size != POOL)
}

pub(super) struct ZeContext {
    ze: &'static Ze,
    driver: &'static ZeDriver,
    device: &'static ZeDevice,
    context: Opaque,
    /// By [`Direction`]. One thread at a time may append to a list.
    lists: [Mutex<Opaque>; 3],
    /// The newest pool of events, and how many it has left.
    pool: Mutex<(Opaque, u32)>,
    /// The descriptors behind our imports, by address. Some drivers use them for as long as the mapping lasts.
    imports: Mutex<Vec<(usize, OwnedFd)>>,
}

impl ZeContext {
    pub fn open(ze: &'static Ze, driver: &'static ZeDriver, device: &'static ZeDevice) -> Result<Self> {
        let context = ze.context(driver)?;
        let description = ze_command_queue_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal: copy_engine(ze.api, device)?,
            mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ..FromZeros::new_zeroed()
        };
        let list = || {
            // SAFETY: the pointers are to locals.
            unsafe { query!(ze.api, |out| zeCommandListCreateImmediate(context, device.handle, &description, out)) }
                .map(Mutex::new)
        };
        let lists = [list()?, list()?, list()?];
        Ok(Self { ze, driver, device, context, lists, pool: Mutex::default(), imports: Mutex::default() })
    }

    /// Checks that this device can read the memory of the one with `uuid`.
    fn reach(&self, uuid: &[u8]) -> Result<()> {
        let refused = Error::Device("the two devices cannot reach each other");
        let peer = self.driver.devices.iter().find(|device| device.uuid == uuid).ok_or(refused)?;
        if peer.handle == self.device.handle {
            return Ok(());
        }
        // SAFETY: the pointer is to a local.
        let allowed: u8 =
            unsafe { query!(self.ze.api, |out| zeDeviceCanAccessPeer(self.device.handle, peer.handle, out)) }?;
        if allowed == 0 { Err(refused) } else { Ok(()) }
    }
}

/// The group of queues for copies. One that cannot compute is best, since no kernel can hold it up.
fn copy_engine(api: &Api, device: &ZeDevice) -> Result<u32> {
    let blank = ze_command_queue_group_properties_t {
        stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES,
        ..FromZeros::new_zeroed()
    };
    // SAFETY: `enumerate` passes room for `count` groups.
    let groups = enumerate(blank, |count, items| unsafe {
        call!(api, zeDeviceGetCommandQueueGroupProperties(device.handle, count, items))
    })?;
    let copying = (0..).zip(groups).filter(|(_, group)| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY != 0);
    let best = copying.min_by_key(|(_, group)| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE);
    best.map(|(ordinal, _)| ordinal).ok_or(Error::Device("the device has no queue that copies"))
}

impl Context for ZeContext {
    fn allocate(&self, len: usize) -> Result<usize> {
        let exportable = ze_external_memory_export_desc_t {
            stype: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC,
            pNext: 0,
            flags: ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
        };
        let description = ze_device_mem_alloc_desc_t {
            stype: ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
            pNext: (&raw const exportable).expose_provenance(),
            ..FromZeros::new_zeroed()
        };
        let (api, device) = (&self.ze.api, self.device.handle);
        // SAFETY: the pointers are to locals.
        unsafe { query!(api, |out| zeMemAllocDevice(self.context, &description, len, ALIGNMENT, device, out)) }
            .map(<*mut c_void>::expose_provenance)
    }

    unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(self.ze.api, zeMemFree(self.context, pointer(address))) };
    }

    fn allocate_pinned(&self, len: usize) -> Result<usize> {
        let description = ze_host_mem_alloc_desc_t { stype: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, pNext: 0, flags: 0 };
        // SAFETY: the pointers are to locals.
        unsafe { query!(self.ze.api, |out| zeMemAllocHost(self.context, &description, len, ALIGNMENT, out)) }
            .map(<*mut c_void>::expose_provenance)
    }

    unsafe fn free_pinned(&self, address: usize) {
        // SAFETY: the caller's promise, and one call frees both kinds.
        unsafe { self.free(address) }
    }

    fn new_event(&self) -> Result<Event> {
        let api = &self.ze.api;
        let (pool, left) = &mut *lock(&self.pool);
        if *left == 0 {
            let description = ze_event_pool_desc_t {
                stype: ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                pNext: 0,
                flags: ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
                count: EVENTS_IN_POOL,
            };
            let mut device = self.device.handle;
            // SAFETY: the pointers are to locals.
            *pool = unsafe { query!(api, |out| zeEventPoolCreate(self.context, &description, 1, &mut device, out)) }?;
            *left = EVENTS_IN_POOL;
        }
        *left -= 1;
        // The host's scope makes the copied bytes visible to it by the time the event is signalled.
        let scope = ZE_EVENT_SCOPE_FLAG_HOST;
        let description =
            ze_event_desc_t { stype: ZE_STRUCTURE_TYPE_EVENT_DESC, pNext: 0, index: *left, signal: scope, wait: scope };
        // SAFETY: the pointers are to locals, and the lock keeps other threads from the pool.
        unsafe { query!(api, |out| zeEventCreate(*pool, &description, out)) }.map(|event: Opaque| Event(event.0))
    }

    unsafe fn copy(&self, direction: Direction, to: usize, from: usize, len: usize, event: Event) -> Result<()> {
        let (api, event) = (&self.ze.api, Opaque(event.0));
        let list = lock(&self.lists[direction as usize]);
        // SAFETY: the caller's promise, and the lock keeps other threads from the list.
        unsafe {
            call!(api, zeEventHostReset(event))?;
            call!(api, zeCommandListAppendMemoryCopy(*list, pointer(to), pointer(from), len, event, 0, null_mut()))
        }
    }

    fn poll(&self, event: Event) -> Poll<Result<()>> {
        // SAFETY: events are never destroyed.
        match unsafe { (self.ze.api.zeEventQueryStatus)(Opaque(event.0)) } {
            ZE_RESULT_NOT_READY => Poll::Pending,
            status => Poll::Ready(check("a Level Zero copy failed", status)),
        }
    }

    fn export(&self, allocation: &Allocation) -> Result<Export> {
        let (properties, _) = self.ze.properties(self.context, allocation.start, None)?;
        if properties.r#type != ZE_MEMORY_TYPE_DEVICE {
            return Err(Error::Device("only device allocations can be shared"));
        }
        // SAFETY: the pointer is to a local.
        let ze_ipc_mem_handle_t { data } =
            unsafe { query!(self.ze.api, |out| zeMemGetIpcHandle(self.context, pointer(allocation.start), out)) }?;
        Ok(Export { handle: driver::handle(&[&data, &self.device.uuid]), id: properties.id, descriptor: None })
    }

    fn allocation_id(&self, allocation: &Allocation) -> Result<u64> {
        Ok(self.ze.properties(self.context, allocation.start, None)?.0.id)
    }

    fn import(&self, handle: &Handle, _len: usize, sender: Process) -> Result<usize> {
        let mut ours = ze_ipc_mem_handle_t { data: std::array::from_fn(|index| handle[index]) };
        self.reach(&handle[ours.data.len()..])?;
        // On Linux a handle starts with one of the sender's descriptors. A driver that names the sender fetches it.
        let is_fetched = handle[PID_AT..].starts_with(&sender.local_pid()?.to_ne_bytes());
        let number = ours.data.first_chunk_mut().expect("a handle is longer than a descriptor");
        let fd = (!is_fetched).then(|| sender.descriptor(RawFd::from_ne_bytes(*number))).transpose()?;
        if let Some(fd) = &fd {
            *number = fd.as_raw_fd().to_ne_bytes();
        }
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        let mapped: *mut c_void =
            unsafe { query!(self.ze.api, |out| zeMemOpenIpcHandle(self.context, self.device.handle, ours, 0, out)) }?;
        lock(&self.imports).extend(fd.map(|fd| (mapped.addr(), fd)));
        Ok(mapped.expose_provenance())
    }

    unsafe fn close_import(&self, _: &Handle, _len: usize, address: usize) {
        let mut imports = lock(&self.imports);
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(self.ze.api, zeMemCloseIpcHandle(self.context, pointer(address))) };
        imports.retain(|(mapped, _)| *mapped != address);
    }

    fn dma_buf(&self, allocation: &Allocation, start: usize, _len: usize) -> Result<DmaBuf> {
        let mut export = ze_external_memory_export_fd_t {
            stype: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD,
            pNext: 0,
            flags: ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
            fd: -1,
        };
        self.ze.properties(self.context, allocation.start, Some(&mut export))?;
        if export.fd < 0 {
            return Err(Error::Device("the allocation cannot be exported as a dma-buf"));
        }
        // SAFETY: the driver keeps this descriptor open until the allocation is freed.
        let fd = unsafe { BorrowedFd::borrow_raw(export.fd) };
        if !is_own(rustix::fs::fstat(fd).map_err(Error::system("measuring a dma-buf"))?.st_size as usize, allocation) {
            return Err(Error::Device("the allocation shares its dma-buf with others"));
        }
        let fd = fd.try_clone_to_owned().map_err(Error::system("copying a dma-buf"))?;
        Ok(DmaBuf { fd, offset: (start - allocation.start) as u64 })
    }
}
