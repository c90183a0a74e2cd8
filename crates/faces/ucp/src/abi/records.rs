//! Structs and callbacks. A caller fills a struct only as far as its mask says, and an older caller's struct is shorter.

use std::ffi::{c_char, c_int, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use crate::abi::{UCP_ENTITY_NAME_MAX, ucs_status_t};

/// A handle, or data of the caller's.
pub type Opaque = *mut c_void;
pub type EntityName = [c_char; UCP_ENTITY_NAME_MAX];

/// A completion callback. Its real type depends on the operation.
pub type AnyCallback = Option<unsafe extern "C" fn()>;
pub type ucp_send_nbx_callback_t = unsafe extern "C" fn(Opaque, ucs_status_t, Opaque);
pub type ucp_tag_recv_nbx_callback_t = unsafe extern "C" fn(Opaque, ucs_status_t, *const ucp_tag_recv_info_t, Opaque);
/// Also the type of `ucp_am_recv_data_nbx_callback_t`.
pub type ucp_stream_recv_nbx_callback_t = unsafe extern "C" fn(Opaque, ucs_status_t, usize, Opaque);
/// Also the type of `ucp_request_cleanup_callback_t`.
pub type ucp_request_init_callback_t = unsafe extern "C" fn(Opaque);
pub type ucp_err_handler_cb_t = unsafe extern "C" fn(Opaque, Opaque, ucs_status_t);
/// Also the type of `ucp_listener_accept_callback_t`.
pub type ucp_listener_conn_callback_t = unsafe extern "C" fn(Opaque, Opaque);
pub type ucp_am_callback_t = unsafe extern "C" fn(Opaque, Opaque, usize, Opaque, u32) -> ucs_status_t;
pub type ucp_am_recv_callback_t =
    unsafe extern "C" fn(Opaque, *const u8, usize, Opaque, usize, *const ucp_am_recv_param_t) -> ucs_status_t;

selvedge_abi_check::structs! {
    RECORDS, derive(Clone, Copy), "";

    ucs_sock_addr_t { addr: *const sockaddr, addrlen: socklen_t }

    ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: Option<ucp_request_init_callback_t>,
        request_cleanup: Option<ucp_request_init_callback_t>,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: *const c_char,
        node_local_id: usize,
    }
    ucp_lib_attr_t { field_mask: u64, max_thread_level: u32 }
    ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: u32,
        memory_types: u64,
        name: EntityName,
        device_counter_size: usize,
    }

    ucp_worker_params_t {
        field_mask: u64,
        thread_mode: u32,
        cpu_mask: [u64; 16],
        events: u32,
        user_data: Opaque,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
        client_id: u64,
    }
    ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: u32,
        address_flags: u32,
        address: Opaque,
        address_length: usize,
        max_am_header: usize,
        name: EntityName,
        max_debug_string: usize,
    }
    ucp_worker_address_attr_t { field_mask: u64, worker_uid: u64 }

    /// Also the layout of `ucp_listener_accept_handler_t`.
    ucp_listener_conn_handler_t { cb: Option<ucp_listener_conn_callback_t>, arg: Opaque }
    ucp_listener_params_t {
        field_mask: u64,
        sockaddr: ucs_sock_addr_t,
        accept_handler: ucp_listener_conn_handler_t,
        conn_handler: ucp_listener_conn_handler_t,
    }
    ucp_listener_attr_t { field_mask: u64, sockaddr: sockaddr_storage }
    ucp_conn_request_attr_t { field_mask: u64, client_address: sockaddr_storage, client_id: u64 }

    ucp_err_handler_t { cb: Option<ucp_err_handler_cb_t>, arg: Opaque }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const u8,
        err_mode: u32,
        err_handler: ucp_err_handler_t,
        user_data: Opaque,
        flags: u32,
        sockaddr: ucs_sock_addr_t,
        conn_request: Opaque,
        name: *const c_char,
        local_sockaddr: ucs_sock_addr_t,
    }
    ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char }
    ucp_transports_t { entries: *mut ucp_transport_entry_t, num_entries: u32, entry_size: usize }
    ucp_ep_attr_t {
        field_mask: u64,
        name: EntityName,
        local_sockaddr: sockaddr_storage,
        remote_sockaddr: sockaddr_storage,
        transports: ucp_transports_t,
        user_data: Opaque,
    }
    ucp_ep_evaluate_perf_param_t { field_mask: u64, message_size: usize }
    ucp_ep_evaluate_perf_attr_t { field_mask: u64, estimated_time: f64 }
    ucp_stream_poll_ep_t { ep: Opaque, user_data: Opaque, flags: u32, reserved: [u8; 16] }

    ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        flags: u32,
        prot: u32,
        memory_type: u32,
        exported_memh_buffer: *const u8,
    }
    ucp_mem_attr_t { field_mask: u64, address: *mut u8, length: usize, mem_type: u32 }
    ucp_mem_advise_params_t { field_mask: u64, address: *mut u8, length: usize, advice: u32 }
    ucp_memh_pack_params_t { field_mask: u64, flags: u64 }
    ucp_rkey_compare_params_t { field_mask: u64 }

    ucp_dt_iov_t { buffer: *mut u8, length: usize }
    ucp_dt_local_sgl_t {
        field_mask: u64,
        buffers: *const *const u8,
        lengths: *const usize,
        memhs: *const Opaque,
        counts: *const usize,
        strides: *const usize,
    }
    ucp_dt_remote_sgl_t { field_mask: u64, remote_addrs: *const u64, lengths: *const usize, rkeys: *const Opaque }
    ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(Opaque, *const u8, usize) -> Opaque>,
        start_unpack: Option<unsafe extern "C" fn(Opaque, *const u8, usize) -> Opaque>,
        packed_size: Option<unsafe extern "C" fn(Opaque) -> usize>,
        pack: Option<unsafe extern "C" fn(Opaque, usize, *mut u8, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(Opaque, usize, *const u8, usize) -> ucs_status_t>,
        finish: Option<unsafe extern "C" fn(Opaque)>,
    }
    ucp_datatype_attr_t { field_mask: u64, packed_size: usize, buffer: *const u8, count: usize }

    ucp_tag_recv_info_t { sender_tag: u64, length: usize }
    ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: Opaque,
        cb: AnyCallback,
        datatype: u64,
        user_data: Opaque,
        reply_buffer: *mut u8,
        memory_type: u32,
        /// Where a length or a [`ucp_tag_recv_info_t`] goes.
        recv_info: Opaque,
        memh: Opaque,
        remote_datatype: u64,
        remote: *const ucp_dt_remote_sgl_t,
        remote_count: usize,
    }
    ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut c_char,
        debug_string_size: usize,
        status: ucs_status_t,
        mem_type: u32,
    }

    ucp_am_handler_param_t { field_mask: u64, id: u32, flags: u32, cb: Option<ucp_am_recv_callback_t>, arg: Opaque }
    ucp_am_recv_param_t { recv_attr: u64, reply_ep: Opaque }
}
