//! `libibverbs`, `libefa` and `libmlx5`, opened at run time.

use std::ffi::{OsStr, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::Library;
use selvedge_base::error::{Error, Result};

use super::abi::*;

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) struct $table { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?),* }

        impl $table {
            fn load(file: &OsStr) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: these are the types in the library's header, and it is never unloaded.
                unsafe {
                    let library = ManuallyDrop::new(Library::new(file)?);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?),* })
                }
            }
        }
    };
}

functions! {
    /// The calls of `libibverbs` that its header does not inline.
    Verbs {
        ibv_fork_init() -> c_int;
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr_iova2(*mut ibv_pd, *const u8, usize, u64, u32) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, u32);
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
    }
}

functions! {
    /// The calls of `libefa`.
    Efadv {
        efadv_query_device(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int;
        efadv_create_qp_ex(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut efadv_qp_init_attr, u32) -> *mut ibv_qp;
    }
}

functions! {
    /// The calls of `libmlx5`.
    Mlx5dv {
        mlx5dv_is_supported(*mut ibv_device) -> bool;
        mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
    }
}

functions! {
    /// The call that came with rdma-core 34.
    DmaBufVerbs {
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Libraries {
    pub verbs: Verbs,
    pub dma_buf: Option<DmaBufVerbs>,
    pub efa: Option<Efadv>,
    pub mlx5: Option<Mlx5dv>,
}

/// Before Linux 5.12, a parent that writes to a pinned page after a `fork` gets a copy, and the NIC keeps the child's.
fn fork_copies_pinned_pages() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge([5, 12])
}

/// The usual libraries, or one that stands in for them.
pub(crate) fn load(replacement: Option<&Path>) -> Result<Libraries> {
    // Most hosts have no device, and should not pay for loading a library to learn that.
    if replacement.is_none() && !Path::new("/dev/infiniband").exists() {
        return Err(Error::Device("there is no /dev/infiniband: load the driver, or pass the device to the container"));
    }
    let file = |usual: &'static str| replacement.map_or(OsStr::new(usual), Path::as_os_str);
    let verbs = Verbs::load(file("libibverbs.so.1")).map_err(|error| {
        tracing::warn!("RDMA devices cannot be used: {error}");
        Error::Device("libibverbs cannot be loaded: install rdma-core 32 or newer")
    })?;
    // SAFETY: it has no arguments. It does nothing on a kernel that has the mend, and fails once memory is registered.
    if !fork_copies_pinned_pages() && unsafe { (verbs.ibv_fork_init)() } != 0 {
        tracing::warn!("a fork may cut pinned memory off from the NIC: set RDMAV_FORK_SAFE=1");
    }
    let dma_buf = DmaBufVerbs::load(file("libibverbs.so.1")).ok();
    // A host may have two releases of rdma-core. Once this one has loaded its providers, their names lead to them.
    // SAFETY: the list is not used.
    unsafe {
        let list = (verbs.ibv_get_device_list)(std::ptr::null_mut());
        if !list.is_null() {
            (verbs.ibv_free_device_list)(list);
        }
    }
    let (efa, mlx5) = (Efadv::load(file("libefa.so.1")).ok(), Mlx5dv::load(file("libmlx5.so.1")).ok());
    Ok(Libraries { verbs, dma_buf, efa, mlx5 })
}
