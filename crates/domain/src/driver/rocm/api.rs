//! What we use of `hsa.h` and `hsa_ext_amd.h`. Agents, pools and signals are structs of one 64-bit word.

#![allow(non_snake_case, dead_code, reason = "the names are C's, and only tests read the tables")]

use std::ffi::c_void;

use crate::driver::library::Opaque;

selvedge_abi_check::constants! {
    CONSTANTS: u32 {
        HSA_AGENT_INFO_NAME = 0,
        HSA_AGENT_INFO_DEVICE = 17,
        HSA_AMD_AGENT_INFO_BDFID = 0xa006,
        HSA_AMD_AGENT_INFO_DOMAIN = 0xa00f,
        HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS = 0,
        HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED = 0,
        HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED = 2,
        HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED = 4,
        HSA_AMD_MEMORY_POOL_INFO_SEGMENT = 0,
        HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS = 1,
        HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED = 5,
        HSA_AMD_SEGMENT_GLOBAL = 0,
        HSA_DEVICE_TYPE_CPU = 0,
        HSA_DEVICE_TYPE_GPU = 1,
        HSA_EXT_POINTER_TYPE_UNKNOWN = 0,
        HSA_EXT_POINTER_TYPE_LOCKED = 2,
        HSA_STATUS_ERROR_NOT_INITIALIZED = 0x100b,
    }
}

selvedge_abi_check::structs! {
    STRUCTS, derive(Clone, Copy, zerocopy::FromZeros), "";
    hsa_amd_ipc_memory_t { handle: [u32; 8] }
    hsa_amd_pointer_info_t {
        size: u32, r#type: u32, agentBaseAddress: usize, hostBaseAddress: usize, sizeInBytes: usize, userData: usize,
        agentOwner: usize, global_flags: u32,
    }
}

pub type Visitor = unsafe extern "C" fn(Opaque, *mut c_void) -> u32;
pub type OnFree = unsafe extern "C" fn(*mut c_void, *mut c_void);

functions! {
    "libhsa-runtime64.so.1";
    fn hsa_init() -> u32;
    fn hsa_iterate_agents(Visitor, *mut c_void) -> u32;
    fn hsa_agent_get_info(Opaque, u32, *mut c_void) -> u32;
    fn hsa_signal_create(i64, u32, *const Opaque, *mut Opaque) -> u32;
    fn hsa_signal_store_screlease(Opaque, i64) -> ();
    fn hsa_signal_load_scacquire(Opaque) -> i64;
    fn hsa_amd_agent_iterate_memory_pools(Opaque, Visitor, *mut c_void) -> u32;
    fn hsa_amd_memory_pool_get_info(Opaque, u32, *mut u32) -> u32;
    fn hsa_amd_agent_memory_pool_get_info(Opaque, Opaque, u32, *mut u32) -> u32;
    fn hsa_amd_memory_pool_allocate(Opaque, usize, u32, *mut *mut c_void) -> u32;
    fn hsa_amd_memory_pool_free(*mut c_void) -> u32;
    fn hsa_amd_agents_allow_access(u32, *const Opaque, *const u32, *const c_void) -> u32;
    fn hsa_amd_memory_async_copy(*mut c_void, Opaque, *const c_void, Opaque, usize, u32, *const Opaque, Opaque) -> u32;
    fn hsa_amd_pointer_info(*const c_void, *mut hsa_amd_pointer_info_t, *const c_void, *mut u32, *mut c_void) -> u32;
    fn hsa_amd_register_deallocation_callback(*mut c_void, OnFree, *mut c_void) -> u32;
    fn hsa_amd_ipc_memory_create(*mut c_void, usize, *mut hsa_amd_ipc_memory_t) -> u32;
    fn hsa_amd_ipc_memory_attach(*const hsa_amd_ipc_memory_t, usize, u32, *const Opaque, *mut *mut c_void) -> u32;
    fn hsa_amd_ipc_memory_detach(*mut c_void) -> u32;
    optional fn hsa_amd_vmem_retain_alloc_handle(*mut Opaque, *mut c_void) -> u32;
    optional fn hsa_amd_vmem_handle_release(Opaque) -> u32;
    optional fn hsa_amd_portable_export_dmabuf(*const c_void, usize, *mut i32, *mut u64) -> u32;
}

#[test]
fn declarations_match_the_headers() {
    if let Some(mut check) = selvedge_abi_check::Check::against(&["hsa/hsa.h", "hsa/hsa_ext_amd.h"]) {
        check.constants(CONSTANTS).structs(STRUCTS).run();
        check.functions(SIGNATURES);
    }
}
