//! What we use of `ze_api.h`.

#![allow(non_snake_case, dead_code, reason = "the names are C's, and only tests read the tables")]

use std::ffi::c_void;

use crate::driver::library::Opaque;

selvedge_abi_check::constants! {
    CONSTANTS: u32 {
        ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1,
        ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY = 2,
        ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2,
        ZE_EVENT_POOL_FLAG_HOST_VISIBLE = 1,
        ZE_EVENT_SCOPE_FLAG_HOST = 4,
        ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF = 2,
        ZE_INIT_FLAG_GPU_ONLY = 1,
        ZE_MEMORY_TYPE_DEVICE = 2,
        ZE_MEMORY_TYPE_SHARED = 3,
        ZE_RESULT_NOT_READY = 1,
        ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 0x3,
        ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES = 0x6,
        ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xd,
        ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC = 0xe,
        ZE_STRUCTURE_TYPE_EVENT_POOL_DESC = 0x10,
        ZE_STRUCTURE_TYPE_EVENT_DESC = 0x11,
        ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC = 0x15,
        ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16,
        ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES = 0x17,
        ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC = 0x18,
        ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD = 0x1a,
        ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES = 0x1_0008,
    }
}

selvedge_abi_check::structs! {
    STRUCTS, derive(Clone, Copy, zerocopy::FromZeros), "";
    ze_ipc_mem_handle_t { data: [u8; 64] }
    ze_context_desc_t { stype: u32, pNext: usize, flags: u32 }
    ze_device_properties_t {
        stype: u32, pNext: usize, r#type: u32, vendorId: u32, deviceId: u32, flags: u32, subdeviceId: u32,
        coreClockRate: u32, maxMemAllocSize: u64, maxHardwareContexts: u32, maxCommandQueuePriority: u32,
        numThreadsPerEU: u32, physicalEUSimdWidth: u32, numEUsPerSubslice: u32, numSubslicesPerSlice: u32,
        numSlices: u32, timerResolution: u64, timestampValidBits: u32, kernelTimestampValidBits: u32,
        uuid: [u8; 16], name: [u8; 256],
    }
    ze_command_queue_group_properties_t {
        stype: u32, pNext: usize, flags: u32, maxMemoryFillPatternSize: usize, numQueues: u32,
    }
    ze_command_queue_desc_t { stype: u32, pNext: usize, ordinal: u32, index: u32, flags: u32, mode: u32, priority: u32 }
    ze_event_pool_desc_t { stype: u32, pNext: usize, flags: u32, count: u32 }
    ze_event_desc_t { stype: u32, pNext: usize, index: u32, signal: u32, wait: u32 }
    ze_device_mem_alloc_desc_t { stype: u32, pNext: usize, flags: u32, ordinal: u32 }
    ze_host_mem_alloc_desc_t { stype: u32, pNext: usize, flags: u32 }
    ze_memory_allocation_properties_t { stype: u32, pNext: usize, r#type: u32, id: u64, pageSize: u64 }
    ze_pci_ext_properties_t { stype: u32, pNext: usize, address: [u32; 4], maxSpeed: [u64; 2] }
    ze_external_memory_export_desc_t { stype: u32, pNext: usize, flags: u32 }
    ze_external_memory_export_fd_t { stype: u32, pNext: usize, flags: u32, fd: i32 }
}

functions! {
    "libze_loader.so.1";
    fn zeInit(u32) -> u32;
    fn zeDriverGet(*mut u32, *mut Opaque) -> u32;
    fn zeDeviceGet(Opaque, *mut u32, *mut Opaque) -> u32;
    fn zeDeviceGetSubDevices(Opaque, *mut u32, *mut Opaque) -> u32;
    fn zeDeviceGetProperties(Opaque, *mut ze_device_properties_t) -> u32;
    fn zeDeviceGetCommandQueueGroupProperties(Opaque, *mut u32, *mut ze_command_queue_group_properties_t) -> u32;
    fn zeDeviceCanAccessPeer(Opaque, Opaque, *mut u8) -> u32;
    fn zeContextCreate(Opaque, *const ze_context_desc_t, *mut Opaque) -> u32;
    fn zeCommandListCreateImmediate(Opaque, Opaque, *const ze_command_queue_desc_t, *mut Opaque) -> u32;
    fn zeCommandListAppendMemoryCopy(Opaque, *mut c_void, *const c_void, usize, Opaque, u32, *mut Opaque) -> u32;
    fn zeEventPoolCreate(Opaque, *const ze_event_pool_desc_t, u32, *mut Opaque, *mut Opaque) -> u32;
    fn zeEventCreate(Opaque, *const ze_event_desc_t, *mut Opaque) -> u32;
    fn zeEventHostReset(Opaque) -> u32;
    fn zeEventQueryStatus(Opaque) -> u32;
    fn zeMemAllocDevice(Opaque, *const ze_device_mem_alloc_desc_t, usize, usize, Opaque, *mut *mut c_void) -> u32;
    fn zeMemAllocHost(Opaque, *const ze_host_mem_alloc_desc_t, usize, usize, *mut *mut c_void) -> u32;
    fn zeMemFree(Opaque, *mut c_void) -> u32;
    fn zeMemGetAllocProperties(Opaque, *const c_void, *mut ze_memory_allocation_properties_t, *mut Opaque) -> u32;
    fn zeMemGetAddressRange(Opaque, *const c_void, *mut *mut c_void, *mut usize) -> u32;
    fn zeMemGetIpcHandle(Opaque, *const c_void, *mut ze_ipc_mem_handle_t) -> u32;
    fn zeMemOpenIpcHandle(Opaque, Opaque, ze_ipc_mem_handle_t, u32, *mut *mut c_void) -> u32;
    fn zeMemCloseIpcHandle(Opaque, *const c_void) -> u32;
    optional fn zeDevicePciGetPropertiesExt(Opaque, *mut ze_pci_ext_properties_t) -> u32;
}

#[test]
fn declarations_match_the_header() {
    if let Some(mut check) = selvedge_abi_check::Check::against(&["level_zero/ze_api.h"]) {
        check.constants(CONSTANTS).structs(STRUCTS).run();
        check.functions(SIGNATURES);
    }
}
