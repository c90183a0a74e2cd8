//! What we use of `cuda.h`.

#![allow(non_snake_case, dead_code, reason = "the names are C's, and only tests read the tables")]

use std::ffi::c_void;

use crate::driver::library::Opaque;

selvedge_abi_check::constants! {
    CONSTANTS: u32 {
        CUDA_ERROR_NOT_INITIALIZED = 3,
        CUDA_ERROR_NOT_READY = 600,
        CU_CTX_SYNC_MEMOPS = 0x80,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
        CU_EVENT_DISABLE_TIMING = 2,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100,
        CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100,
        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
        CU_MEMHOSTALLOC_PORTABLE = 1,
        CU_MEMORYTYPE_DEVICE = 2,
        CU_MEM_ACCESS_FLAGS_PROT_READ = 1,
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
        CU_MEM_HANDLE_TYPE_FABRIC = 8,
        CU_MEM_LOCATION_TYPE_DEVICE = 1,
        CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
        CU_POINTER_ATTRIBUTE_CONTEXT = 1,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
        CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
        CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE = 18,
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR = 19,
        CU_STREAM_CAPTURE_MODE_RELAXED = 2,
        CU_STREAM_NON_BLOCKING = 1,
    }
}

selvedge_abi_check::structs! {
    STRUCTS, derive(Clone, Copy), "";
    CUipcMemHandle { reserved: [u8; 64] }
    CUmemFabricHandle { data: [u8; 64] }
    CUmemAccessDesc { location: [u32; 2], flags: u32 }
}

functions! {
    "libcuda.so.1";
    fn cuInit(u32) -> u32;
    fn cuDeviceGetCount(*mut i32) -> u32;
    fn cuDeviceGet(*mut i32, i32) -> u32;
    fn cuDeviceGetName(*mut u8, i32, i32) -> u32;
    fn cuDeviceGetAttribute(*mut i32, u32, i32) -> u32;
    fn cuDevicePrimaryCtxRetain(*mut Opaque, i32) -> u32;
    fn cuCtxGetFlags(*mut u32) -> u32;
    fn cuThreadExchangeStreamCaptureMode(*mut u32) -> u32;
    fn cuCtxPushCurrent_v2(Opaque) -> u32;
    fn cuCtxPopCurrent_v2(*mut Opaque) -> u32;
    fn cuPointerGetAttributes(u32, *mut u32, *mut *mut c_void, usize) -> u32;
    fn cuPointerSetAttribute(*const u32, u32, usize) -> u32;
    fn cuMemAlloc_v2(*mut usize, usize) -> u32;
    fn cuMemFree_v2(usize) -> u32;
    fn cuMemHostAlloc(*mut *mut c_void, usize, u32) -> u32;
    fn cuMemFreeHost(*mut c_void) -> u32;
    fn cuStreamCreate(*mut Opaque, u32) -> u32;
    fn cuStreamSynchronize(Opaque) -> u32;
    fn cuEventCreate(*mut Opaque, u32) -> u32;
    fn cuEventRecord(Opaque, Opaque) -> u32;
    fn cuEventQuery(Opaque) -> u32;
    fn cuMemcpyAsync(usize, usize, usize, Opaque) -> u32;
    fn cuIpcGetMemHandle(*mut CUipcMemHandle, usize) -> u32;
    fn cuIpcOpenMemHandle_v2(*mut usize, CUipcMemHandle, u32) -> u32;
    fn cuIpcCloseMemHandle(usize) -> u32;
    fn cuMemImportFromShareableHandle(*mut u64, *mut c_void, u32) -> u32;
    fn cuMemAddressReserve(*mut usize, usize, usize, usize, u64) -> u32;
    fn cuMemAddressFree(usize, usize) -> u32;
    fn cuMemMap(usize, usize, usize, u64, u64) -> u32;
    fn cuMemUnmap(usize, usize) -> u32;
    fn cuMemSetAccess(usize, usize, *const CUmemAccessDesc, usize) -> u32;
    fn cuMemRelease(u64) -> u32;
    optional fn cuMemRetainAllocationHandle(*mut u64, *mut c_void) -> u32;
    optional fn cuMemExportToShareableHandle(*mut c_void, u64, u32, u64) -> u32;
    optional fn cuCtxGetId(Opaque, *mut u64) -> u32;
    optional fn cuCtxSetFlags(u32) -> u32;
    optional fn cuFlushGPUDirectRDMAWrites(u32, u32) -> u32;
    optional fn cuDeviceGetPCIBusId(*mut u8, i32, i32) -> u32;
    optional fn cuMemGetHandleForAddressRange(*mut i32, usize, usize, u32, u64) -> u32;
}

#[test]
fn declarations_match_the_header() {
    if let Some(mut check) = selvedge_abi_check::Check::against(&["cuda.h"]) {
        check.constants(CONSTANTS).structs(STRUCTS).run();
        check.functions(SIGNATURES);
    }
}
