//! NVIDIA's devices, through the CUDA driver API. We work in each device's primary context, as the runtime API does.

mod api;

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::task::Poll;

use api::*;
use selvedge_base::error::{Error, Result};

use super::library::{Opaque, check, pointer, reason, text};
use super::{Allocation, Context, Direction, Driver, Event, Export, Handle, Loaded};
use crate::device::Sender;
use crate::{Device, DeviceInfo, DmaBuf, Kind};

struct Cuda {
    api: Api,
    devices: Vec<DeviceInfo>,
}

pub(super) fn load() -> Loaded {
    let api = Api::load()?;
    let devices = list(&api).map_err(reason)?;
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
}

impl Driver for Cuda {
    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn pci_address(&self, index: u32) -> Option<String> {
        let (ask, mut address) = (self.api.cuDeviceGetPCIBusId?, [0; 32]);
        // SAFETY: each pointer is to a local of the size that the call fills.
        let status = unsafe {
            let device = query!(self.api, |out| cuDeviceGet(out, index as i32)).ok()?;
            ask(address.as_mut_ptr(), address.len() as i32, device)
        };
        (status == 0).then(|| text(&address).to_ascii_lowercase())
    }

    fn locate(&self, address: usize) -> Option<Allocation> {
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
        ];
        let [memory_type, ordinal, start, len, synchronous] = self.attributes(names, address).ok()?;
        if memory_type != CU_MEMORYTYPE_DEVICE as usize {
            return None;
        }
        if synchronous == 0 {
            // Otherwise the program's own cuMemcpy may return before its bytes land. Some memory refuses; that is fine.
            // SAFETY: the attribute is an unsigned integer.
            unsafe { (self.api.cuPointerSetAttribute)(&1, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address) };
        }
        Some(Allocation { device: Device { kind: Kind::Cuda, index: ordinal as u32 }, start, len })
    }

    fn open(&'static self, index: u32) -> Result<Box<dyn Context>> {
        let api = &self.api;
        // SAFETY: each pointer is to a local of the size that the call fills.
        unsafe {
            let device = query!(api, |out| cuDeviceGet(out, index as i32))?;
            let context = query!(api, |out| cuDevicePrimaryCtxRetain(out, device))?;
            let mut opened = CudaContext { cuda: self, context, streams: Default::default() };
            // The default stream would wait for the program's kernels, which may be waiting for us.
            let stream = || opened.entered(|api| query!(api, |out| cuStreamCreate(out, CU_STREAM_NON_BLOCKING)));
            opened.streams = [stream()?, stream()?, stream()?];
            Ok(Box::new(opened))
        }
    }
}

struct CudaContext {
    cuda: &'static Cuda,
    context: Opaque,
    /// By [`Direction`].
    streams: [Opaque; 3],
}

impl CudaContext {
    /// Runs `work` with our context current, and leaves the thread's own as it was.
    fn entered<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let api = &self.cuda.api;
        // SAFETY: we hold a reference to the context for ever.
        unsafe { call!(api, cuCtxPushCurrent_v2(self.context)) }?;
        let result = work(api);
        // A failure here must not hide that the work was done.
        // SAFETY: the pointer is to a local.
        let _ = unsafe { query!(api, |out| cuCtxPopCurrent_v2(out)) };
        result
    }
}

impl Context for CudaContext {
    fn allocate(&self, len: usize) -> Result<usize> {
        // SAFETY: the pointer is to a local.
        self.entered(|api| unsafe { query!(api, |out| cuMemAlloc_v2(out, len)) })
    }

    unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's promise.
        let _ = self.entered(|api| unsafe { call!(api, cuMemFree_v2(address)) });
    }

    fn allocate_pinned(&self, len: usize) -> Result<usize> {
        // SAFETY: the pointer is to a local.
        let pinned =
            self.entered(|api| unsafe { query!(api, |out| cuMemHostAlloc(out, len, CU_MEMHOSTALLOC_PORTABLE)) });
        pinned.map(<*mut c_void>::expose_provenance)
    }

    unsafe fn free_pinned(&self, address: usize) {
        // SAFETY: the caller's promise.
        let _ = self.entered(|api| unsafe { call!(api, cuMemFreeHost(pointer(address))) });
    }

    fn new_event(&self) -> Result<Event> {
        // SAFETY: the pointer is to a local.
        let event = self.entered(|api| unsafe { query!(api, |out| cuEventCreate(out, CU_EVENT_DISABLE_TIMING)) });
        event.map(|event: Opaque| Event(event.0))
    }

    unsafe fn copy(&self, direction: Direction, to: usize, from: usize, len: usize, event: Event) -> Result<()> {
        let stream = self.streams[direction as usize];
        // SAFETY: the caller's promise.
        self.entered(|api| unsafe {
            call!(api, cuMemcpyAsync(to, from, len, stream))?;
            call!(api, cuEventRecord(Opaque(event.0), stream)).inspect_err(|_| {
                // Nothing else would tell when the copy has stopped touching memory.
                (api.cuStreamSynchronize)(stream);
            })
        })
    }

    fn poll(&self, event: Event) -> Poll<Result<()>> {
        // SAFETY: events are never destroyed. One knows its context, so none need be current.
        match unsafe { (self.cuda.api.cuEventQuery)(Opaque(event.0)) } {
            CUDA_ERROR_NOT_READY => Poll::Pending,
            status => Poll::Ready(check("a CUDA copy failed", status)),
        }
    }

    fn export(&self, allocation: &Allocation) -> Result<Export> {
        let id = self.allocation_id(allocation)?;
        // SAFETY: the pointer is to a local.
        let CUipcMemHandle { reserved } =
            self.entered(|api| unsafe { query!(api, |out| cuIpcGetMemHandle(out, allocation.start)) })?;
        Ok(Export { handle: super::handle(&[&reserved]), id })
    }

    fn allocation_id(&self, allocation: &Allocation) -> Result<u64> {
        self.cuda.attributes([CU_POINTER_ATTRIBUTE_BUFFER_ID], allocation.start).map(|[id]| id as u64)
    }

    fn import(&self, handle: &Handle, _len: usize, _: Sender) -> Result<usize> {
        let handle = CUipcMemHandle { reserved: std::array::from_fn(|index| handle[index]) };
        // SAFETY: the pointer is to a local. The driver checks the handle, and refuses it without peer access.
        self.entered(|api| unsafe {
            query!(api, |out| cuIpcOpenMemHandle_v2(out, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
        })
    }

    unsafe fn close_import(&self, address: usize) {
        // SAFETY: the caller's promise.
        let _ = self.entered(|api| unsafe { call!(api, cuIpcCloseMemHandle(address)) });
    }

    fn dma_buf(&self, _allocation: &Allocation, start: usize, len: usize) -> Result<DmaBuf> {
        let export = self.cuda.api.cuMemGetHandleForAddressRange.ok_or(Error::Device("dma-buf needs CUDA 11.7"))?;
        let page = rustix::param::page_size();
        let (offset, mut fd) = (start % page, -1);
        let pages = (offset + len).next_multiple_of(page);
        // SAFETY: this type of handle is a descriptor, which becomes ours.
        self.entered(|_| unsafe {
            let status = export(&mut fd, start - offset, pages, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
            check("cuMemGetHandleForAddressRange failed", status)?;
            Ok(DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset: offset as u64 })
        })
    }
}
