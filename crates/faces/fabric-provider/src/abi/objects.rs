//! The heads of objects. Callers' inline functions read these to find the tables of operations.

use std::ffi::{c_char, c_int, c_void};

use crate::abi::*;

selvedge_abi_check::structs! {
    OBJECTS, derive(Clone, Copy, Debug, Default), "struct ";

    /// Every object starts with this.
    fid { fclass: usize, context: *mut c_void, ops: *const fi_ops }
    fid_fabric { fid: fid, ops: *const fi_ops_fabric, api_version: u32 }
    fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    fid_av { fid: fid, ops: *const fi_ops_av }
    fid_mr { fid: fid, mem_desc: *mut c_void, key: u64 }
    fid_wait { fid: fid, ops: *const fi_ops_wait }
    fid_poll { fid: fid, ops: *const fi_ops_poll }
    fid_eq { fid: fid, ops: *const fi_ops_eq }
    fid_cq { fid: fid, ops: *const fi_ops_cq }
    fid_cntr { fid: fid, ops: *const fi_ops_cntr }
    fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg, rma: *const fi_ops_rma,
        tagged: *const fi_ops_tagged, atomic: *const fi_ops_atomic, collective: *const fi_ops_collective,
    }
    fid_pep { fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm }
    fid_stx { fid: fid, ops: *const fi_ops_ep }
    fid_nic {
        fid: fid, device_attr: *mut fi_device_attr, bus_attr: *mut fi_bus_attr, link_attr: *mut fi_link_attr,
        prov_attr: *mut c_void,
    }
    fid_logging { fid: fid, ops: *const fi_ops_log }

    /// What a plugin gives to the library that loads it, which writes to `context`.
    fi_provider {
        version: u32, fi_version: u32, context: fi_context, name: *const c_char, getinfo: Option<GetInfo>,
        fabric: Option<OpenFabric>, cleanup: Option<unsafe extern "C" fn()>,
    }
}

/// The type of `fi_getinfo`.
pub type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;

/// The type of `fi_fabric`.
pub type OpenFabric = unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
