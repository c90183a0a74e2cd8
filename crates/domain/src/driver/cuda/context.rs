//! One CUDA device in use. We work in its primary context, as the runtime API does.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::task::Poll;

use selvedge_base::error::{Error, Result};

use super::api::*;
use super::{Cuda, virtual_memory};
use crate::DmaBuf;
use crate::device::Process;
use crate::driver::library::{Opaque, check, pointer};
use crate::driver::{self, Allocation, Allocator, Context, Direction, Event, Export, Handle};

/// `CU_STREAM_LEGACY`, in which a plain `cudaMemcpy` runs.
const DEFAULT_STREAM: Opaque = Opaque(1);

pub(super) struct CudaContext {
    cuda: &'static Cuda,
    index: u32,
    context: Opaque,
    /// A reset keeps the handle and changes this. Drivers before 12.0 have none.
    id: Option<u64>,
    /// Whether the program's plain copies in this context return only when their bytes have landed.
    is_synchronous: bool,
    /// Whether running kernels may miss what a NIC has written.
    needs_flushes: bool,
    /// By [`Direction`].
    streams: [Opaque; 3],
}

/// Runs `work` so that it cannot break a graph that another thread is capturing.
fn beside_captures<T>(api: &Api, work: impl FnOnce() -> T) -> T {
    let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is to a local.
    let mut exchange = || unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) };
    let relaxed = exchange();
    let result = work();
    _ = relaxed.and_then(|()| exchange());
    result
}

/// Runs `work` with `context` current, and leaves the thread as it was.
fn within<T>(api: &Api, context: Opaque, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
    // SAFETY: the driver has given us the context, and checks it.
    unsafe { call!(api, cuCtxPushCurrent_v2(context)) }?;
    let result = beside_captures(api, || work(api));
    // A failure here must not hide that the work was done.
    // SAFETY: the pointer is to a local.
    let _ = unsafe { query!(api, |out| cuCtxPopCurrent_v2(out)) };
    result
}

fn id_of(api: &Api, context: Opaque) -> Option<u64> {
    // SAFETY: the pointer is to a local.
    unsafe { query!(api, |out| cuCtxGetId?(context, out)) }.ok()
}

impl CudaContext {
    pub fn open(cuda: &'static Cuda, index: u32) -> Result<Self> {
        let (api, device) = (cuda.api, cuda.device(index)?);
        let attribute = |name| cuda.device_attribute(index, name).unwrap_or(0);
        let needs_flushes = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
            && attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)
                & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
                != 0;
        // SAFETY: each pointer is to a local of the size that the call fills.
        unsafe {
            let context = beside_captures(api, || query!(api, |out| cuDevicePrimaryCtxRetain(out, device)))?;
            within(api, context, |api| {
                let flags: u32 = query!(api, |out| cuCtxGetFlags(out))?;
                let is_synchronous = call!(api, cuCtxSetFlags?(flags | CU_CTX_SYNC_MEMOPS)).is_ok();
                // The flag does nothing for the copies that have returned already.
                call!(api, cuStreamSynchronize(DEFAULT_STREAM))?;
                // The default stream would wait for the program's kernels, which may be waiting for us.
                let stream = || query!(api, |out| cuStreamCreate(out, CU_STREAM_NON_BLOCKING));
                let streams = [stream()?, stream()?, stream()?];
                Ok(Self { cuda, index, context, id: id_of(api, context), is_synchronous, needs_flushes, streams })
            })
        }
    }

    fn entered<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        within(self.cuda.api, self.context, work)
    }
}

impl Context for CudaContext {
    fn is_alive(&self) -> bool {
        self.id.is_none() || id_of(self.cuda.api, self.context) == self.id
    }

    fn prepare(&self, allocation: &Allocation) -> Result<()> {
        let names = [CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS];
        let [owner, is_synchronous] = self.cuda.attributes(names, allocation.start)?;
        let owner = if owner == 0 { self.context } else { Opaque(owner) };
        if is_synchronous != 0 || self.is_synchronous && owner == self.context {
            return Ok(());
        }
        // SAFETY: the attribute is an unsigned integer. Virtual memory refuses it, and so is waited for each time.
        within(self.cuda.api, owner, |api| unsafe {
            (api.cuPointerSetAttribute)(&1, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, allocation.start);
            call!(api, cuStreamSynchronize(DEFAULT_STREAM))
        })
    }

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
        let api = self.cuda.api;
        // SAFETY: we never destroy an event. One knows its context, so none need be current.
        match beside_captures(api, || unsafe { (api.cuEventQuery)(Opaque(event.0)) }) {
            CUDA_ERROR_NOT_READY => Poll::Pending,
            status => Poll::Ready(check("a CUDA copy failed", status)),
        }
    }

    fn export(&self, allocation: &Allocation) -> Result<Export> {
        let id = self.allocation_id(allocation)?;
        let (handle, descriptor) = self.entered(|api| match allocation.allocator {
            Allocator::Plain => {
                // SAFETY: the pointer is to a local.
                let CUipcMemHandle { reserved } =
                    unsafe { query!(api, |out| cuIpcGetMemHandle(out, allocation.start)) }?;
                Ok((driver::handle(&[&reserved]), None))
            }
            Allocator::Virtual => {
                let [allowed] = self.cuda.attributes([CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES], allocation.start)?;
                virtual_memory::export(api, allocation.start, allowed as u32)
            }
            Allocator::Pool | Allocator::Managed => Err(Error::Device("the memory has no handle that can be kept")),
        })?;
        Ok(Export { handle, id, descriptor })
    }

    fn allocation_id(&self, allocation: &Allocation) -> Result<u64> {
        self.cuda.attributes([CU_POINTER_ATTRIBUTE_BUFFER_ID], allocation.start).map(|[id]| id as u64)
    }

    fn import(&self, handle: &Handle, len: usize, sender: Process) -> Result<usize> {
        if virtual_memory::has_made(handle) {
            return self.entered(|api| virtual_memory::import(api, handle, len, sender, self.index));
        }
        let handle = CUipcMemHandle { reserved: std::array::from_fn(|index| handle[index]) };
        // SAFETY: the pointer is to a local. The driver checks the handle, and refuses it without peer access.
        self.entered(|api| unsafe {
            query!(api, |out| cuIpcOpenMemHandle_v2(out, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
        })
    }

    unsafe fn close_import(&self, handle: &Handle, len: usize, address: usize) {
        // SAFETY: the caller's promise.
        let _ = self.entered(|api| unsafe {
            if virtual_memory::has_made(handle) {
                virtual_memory::unmap(api, address, len)
            } else {
                call!(api, cuIpcCloseMemHandle(address))
            }
        });
    }

    fn dma_buf(&self, _allocation: &Allocation, start: usize, len: usize) -> Result<DmaBuf> {
        let page = rustix::param::page_size();
        let offset = start % page;
        let (first, pages) = (start - offset, (offset + len).next_multiple_of(page));
        // SAFETY: this type of handle is a descriptor, which becomes ours.
        self.entered(|api| unsafe {
            let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
            let fd = query!(api, |out| cuMemGetHandleForAddressRange?(out, first, pages, kind, 0))?;
            Ok(DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset: offset as u64 })
        })
    }

    fn flush_nic_writes(&self) -> Result<()> {
        if !self.needs_flushes {
            return Ok(());
        }
        let (target, scope) =
            (CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
        // SAFETY: it takes no pointer.
        self.entered(|api| unsafe { call!(api, cuFlushGPUDirectRDMAWrites?(target, scope)) })
    }
}
