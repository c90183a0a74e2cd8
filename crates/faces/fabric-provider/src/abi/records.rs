//! Attributes, descriptions of operations, and queue entries. The default of each is all zeros.

use std::ffi::{c_char, c_int, c_void};

use crate::abi::*;

selvedge_abi_check::structs! {
    RECORDS, derive(Clone, Copy, Debug, Default), "struct ";

    /// What `fi_getinfo` takes as hints and returns as a list.
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: *mut c_void, dest_addr: *mut c_void, handle: fid_t, tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr, nic: *mut fid_nic,
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize, size: usize,
        iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, total_buffered_recv: usize, size: usize,
        iov_limit: usize,
    }
    fi_ep_attr {
        r#type: u32, protocol: u32, protocol_version: u32, max_msg_size: usize, msg_prefix_size: usize,
        max_order_raw_size: usize, max_order_war_size: usize, max_order_waw_size: usize, mem_tag_format: u64,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, auth_key_size: usize, auth_key: *mut u8,
    }
    fi_domain_attr {
        domain: *mut fid_domain, name: *mut c_char, threading: u32, control_progress: u32, data_progress: u32,
        resource_mgmt: u32, av_type: u32, mr_mode: c_int, mr_key_size: usize, cq_data_size: usize, cq_cnt: usize,
        ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64,
        auth_key: *mut u8, auth_key_size: usize, max_err_data: usize, mr_cnt: usize, tclass: u32,
        max_ep_auth_key: usize, max_group_id: u32, max_cntr_value: u64, max_err_cntr_value: u64,
    }
    fi_fabric_attr {
        fabric: *mut fid_fabric, name: *mut c_char, prov_name: *mut c_char, prov_version: u32, api_version: u32,
    }
    fi_device_attr {
        name: *mut c_char, device_id: *mut c_char, device_version: *mut c_char, vendor_id: *mut c_char,
        driver: *mut c_char, firmware: *mut c_char,
    }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    fi_bus_attr { bus_type: u32, pci as "attr.pci": fi_pci_attr }
    fi_link_attr { address: *mut c_char, mtu: usize, speed: usize, state: u32, network_type: *mut c_char }
    fi_param { name: *const c_char, r#type: u32, help_string: *const c_char, value: *const c_char }

    /// The argument of `FI_ALIAS`.
    fi_alias { fid: *mut *mut fid, flags: u64 }
    fi_fid_var { name: c_int, val: *mut c_void }
    fi_mr_raw_attr { flags: u64, base_addr: *mut u64, raw_key: *mut u8, key_size: *mut usize }
    fi_mr_map_raw { flags: u64, base_addr: u64, raw_key: *mut u8, key_size: usize, key: *mut u64 }

    /// With `FI_MR_DMABUF`, `mr_iov` points to a `fi_mr_dmabuf`. Only the low half of `device` is set for a GPU.
    fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64, context: *mut c_void,
        auth_key_size: usize, auth_key: *mut u8, iface: u32, device: u64, hmem_data: *mut c_void, page_size: usize,
        base_mr: *const fid_mr, sub_mr_cnt: usize,
    }
    fi_mr_dmabuf { fd: c_int, offset: u64, len: usize, base_addr: *mut c_void }
    fi_mr_modify { flags: u64, attr: fi_mr_attr }
    fi_av_attr {
        r#type: u32, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: *const c_char, map_addr: *mut c_void,
        flags: u64,
    }
    fi_wait_attr { wait_obj: u32, flags: u64 }
    fi_wait_pollfd { change_index: u64, nfds: usize, fd: *mut libc::pollfd }
    fi_poll_attr { flags: u64 }
    fi_eq_attr { size: usize, flags: u64, wait_obj: u32, signaling_vector: c_int, wait_set: *mut fid_wait }
    fi_cq_attr {
        size: usize, flags: u64, format: u32, wait_obj: u32, signaling_vector: c_int, wait_cond: u32,
        wait_set: *mut fid_wait,
    }
    fi_cntr_attr { events: u32, wait_obj: u32, wait_set: *mut fid_wait, flags: u64 }
    fi_atomic_attr { count: usize, size: usize }

    /// Connection data follows the entry, and the reader frees `info`.
    fi_eq_cm_entry { fid: fid_t, info: *mut fi_info, data: [u8; 0] }
    fi_eq_entry { fid: fid_t, context: *mut c_void, data: u64 }
    fi_eq_err_entry {
        fid: fid_t, context: *mut c_void, data: u64, err: c_int, prov_errno: c_int, err_data: *mut c_void,
        err_data_size: usize,
    }

    /// Each format of completion begins with the one before it.
    fi_cq_entry { op_context: *mut c_void }
    fi_cq_msg_entry { op_context: *mut c_void, flags: u64, len: usize }
    fi_cq_data_entry { op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64 }
    fi_cq_tagged_entry { op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64 }

    /// Callers have `err_data_size` from API 1.5 and `src_addr` from 1.20.
    fi_cq_err_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64, olen: usize, err: c_int,
        prov_errno: c_int, err_data: *mut c_void, err_data_size: usize, src_addr: fi_addr_t,
    }
    fi_context { internal: [*mut c_void; 4] }
    fi_context2 { internal: [*mut c_void; 8] }

    /// A vector's part, counted in elements.
    fi_ioc { addr: *mut c_void, count: usize }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_rma_ioc { addr: u64, count: usize, key: u64 }
    fi_msg {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t, context: *mut c_void,
        data: u64,
    }
    fi_msg_tagged {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t, tag: u64, ignore: u64,
        context: *mut c_void, data: u64,
    }
    fi_msg_rma {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t, rma_iov: *const fi_rma_iov,
        rma_iov_count: usize, context: *mut c_void, data: u64,
    }
    fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t, rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize, datatype: u32, op: u32, context: *mut c_void, data: u64,
    }
    fi_msg_fetch { msg_iov: *mut fi_ioc, desc: *mut *mut c_void, iov_count: usize }
    fi_msg_compare { msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize }

    /// `op` points to the `fi_op_*` that `op_type` names.
    fi_deferred_work {
        context: fi_context2, threshold: u64, triggering_cntr: *mut fid_cntr, completion_cntr: *mut fid_cntr,
        op_type: u32, op: *mut c_void,
    }
    fi_op_msg { ep: *mut fid_ep, msg: fi_msg, flags: u64 }
    fi_op_tagged { ep: *mut fid_ep, msg: fi_msg_tagged, flags: u64 }
    fi_op_rma { ep: *mut fid_ep, msg: fi_msg_rma, flags: u64 }
    fi_op_atomic { ep: *mut fid_ep, msg: fi_msg_atomic, flags: u64 }
    fi_op_fetch_atomic { ep: *mut fid_ep, msg: fi_msg_atomic, fetch: fi_msg_fetch, flags: u64 }
    fi_op_compare_atomic {
        ep: *mut fid_ep, msg: fi_msg_atomic, fetch: fi_msg_fetch, compare: fi_msg_compare, flags: u64,
    }
    fi_op_cntr { cntr: *mut fid_cntr, value: u64 }
    fi_trigger_threshold { cntr: *mut fid_cntr, threshold: usize }
    fi_triggered_context {
        event_type: u32, threshold as "trigger.threshold": fi_trigger_threshold,
        unused as "trigger.internal[2]": *mut c_void,
    }
}
