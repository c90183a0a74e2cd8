//! What we use of `cuda.h`.

#![allow(non_snake_case, dead_code, reason = "the names are C's, and only tests read the tables")]

use std::ffi::c_void;

use crate::driver::library::Opaque;

selvedge_abi_check::constants! {
    CONSTANTS: u32 {
        CUDA_ERROR_NOT_READY = 600,
        CU_EVENT_DISABLE_TIMING = 2,
        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
        CU_MEMHOSTALLOC_PORTABLE = 1,
        CU_MEMORYTYPE_DEVICE = 2,
        CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
        CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
        CU_STREAM_NON_BLOCKING = 1,
    }
}

selvedge_abi_check::structs! {
    STRUCTS, derive(Clone, Copy), "";
    CUipcMemHandle { reserved: [u8; 64] }
}

functions! {
    "libcuda.so.1";
    fn cuInit(u32) -> u32;
    fn cuDeviceGetCount(*mut i32) -> u32;
    fn cuDeviceGet(*mut i32, i32) -> u32;
    fn cuDeviceGetName(*mut u8, i32, i32) -> u32;
    fn cuDevicePrimaryCtxRetain(*mut Opaque, i32) -> u32;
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
