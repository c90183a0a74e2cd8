//! Discovery, and the opening of fabrics. Each function's contract is that of its man page.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use selvedge_fabric_provider::abi::*;
use selvedge_fabric_provider::discovery::{self as info, Abi, Caller, Info, Provider, read_prefix};

use crate::{guard, logging, text};

pub extern "C" fn version() -> u32 {
    API_VERSION
}

pub extern "C" fn strerror(number: c_int) -> *const c_char {
    info::strerror(number).as_ptr()
}

/// # Safety
/// As `fi_getinfo(3)` says, with structs of version `abi` or later.
pub unsafe fn getinfo(
    abi: Abi,
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the contract is the same.
    guard(-FI_EOTHER, || unsafe { info::getinfo(Caller::Program(abi), version, node, service, flags, hints, list) })
}

/// A null `info` gives an empty one, which is how `fi_allocinfo` works.
///
/// # Safety
/// `info` is null, or a valid `fi_info` of version `abi` or later.
pub unsafe fn dupinfo(abi: Abi, info: *const fi_info) -> *mut fi_info {
    // SAFETY: `info` is null or valid.
    guard(ptr::null_mut(), || unsafe { Info::read(info, abi) }.to_c().unwrap_or_default())
}

pub unsafe extern "C" fn fabric(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
    // SAFETY: `attr` is null or valid.
    unsafe { open_fabric(read_prefix(attr, size_of::<fi_fabric_attr>()), out, context) }
}

/// Before the attributes named the API, it was at most 1.4.
pub unsafe extern "C" fn fabric_1_0(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `attr` is null or valid, in the first layout.
    unsafe {
        let attr = fi_fabric_attr { api_version: api_version(1, 4), ..read_prefix(attr, Abi::V1_0.fabric_len()) };
        open_fabric(attr, out, context)
    }
}

pub unsafe extern "C" fn fabric2(
    info: *mut fi_info,
    out: *mut *mut fid_fabric,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    if info.is_null() || flags != 0 {
        return -FI_EINVAL;
    }
    // SAFETY: `info` is valid.
    unsafe { fabric((*info).fabric_attr, out, context) }
}

unsafe fn open_fabric(mut attr: fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
    // SAFETY: the name is null or a string, and the rest of the contract is that of `fi_fabric`.
    guard(-FI_EOTHER, || unsafe {
        match text(attr.prov_name).map(|name| Provider::named(&name)) {
            Some(Some(_)) if !out.is_null() => selvedge_fabric_provider::open_fabric(&mut attr, out, context),
            Some(None) => -FI_ENODEV,
            _ => -FI_EINVAL,
        }
    })
}

/// Of the services in `fi_open(3)` we have the log. We keep no cache of registrations, so need no memory monitor.
pub unsafe extern "C" fn open(
    _version: u32,
    name: *const c_char,
    _attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    out: *mut fid_t,
    context: *mut c_void,
) -> c_int {
    // SAFETY: each pointer is null or valid.
    let (Some(name), Some(out)) = (unsafe { (text(name), out.as_mut()) }) else { return -FI_EINVAL };
    match (name.eq_ignore_ascii_case("logging"), attr_len, flags) {
        (false, ..) => -FI_ENOSYS,
        (true, 1.., _) => -FI_EINVAL,
        (true, _, 1..) => -FI_EBADFLAGS,
        (true, 0, 0) => guard(-FI_EOTHER, || logging::open(out, context)),
    }
}
