//! Selvedge as `libselvedge-fi.so`, which another libfabric loads from `FI_PROVIDER_PATH` (`fi_provider(7)`).

use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use selvedge_fabric_provider::abi::*;
use selvedge_fabric_provider::discovery::{Caller, Provider, limits};

/// The host sets this flag when it looks for endpoints on which to layer its own protocols. We have ours.
const FOR_LAYERING: u64 = 1 << 59;

/// Mutable because the host keeps its own state in `context`. We never read it.
static mut PROVIDER: fi_provider = fi_provider {
    version: limits::VERSION,
    fi_version: API_VERSION,
    context: fi_context { internal: [ptr::null_mut(); 4] },
    name: Provider::Selvedge.name().as_ptr(),
    getinfo: Some(getinfo),
    fabric: Some(fabric),
    cleanup: None,
};

/// The one symbol that the host looks for.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    &raw mut PROVIDER
}

unsafe extern "C" fn getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    if flags & FOR_LAYERING != 0 {
        return -FI_ENODATA;
    }
    // SAFETY: the host passes on its caller's arguments.
    guard(|| unsafe {
        selvedge_fabric_provider::discovery::getinfo(Caller::Host, version, node, service, flags, hints, list)
    })
}

unsafe extern "C" fn fabric(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
    // SAFETY: as above.
    guard(|| unsafe { selvedge_fabric_provider::open_fabric(attr, out, context) })
}

fn guard(body: impl FnOnce() -> c_int) -> c_int {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(-FI_EOTHER)
}
