//! The fabric (`fi_fabric(3)`): the root from which all else is opened.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use crate::abi::*;
use crate::discovery::{Abi, Info};

use crate::call::*;
use crate::object::*;
use crate::{domain, endpoint, eq, sets};

pub struct Fabric {
    /// The version that the caller asked for, which says how large its structs are.
    pub api_version: u32,
}

impl Fabric {
    /// Copies a caller's `fi_info`, if it asks for nothing that we lack.
    ///
    /// # Safety
    /// `info` is null or valid, in the version that the fabric was opened with or a later one.
    pub unsafe fn read_info(&self, info: *const fi_info) -> Result<Info> {
        non_null(info)?;
        // SAFETY: the caller's promise.
        let info = unsafe { Info::read(info, Abi::of_api(self.api_version)) };
        crate::discovery::check(&info, self.api_version)?;
        Ok(info)
    }
}

impl Object for Fabric {
    type Head = fid_fabric;
    const CLASSES: &[usize] = &[FI_CLASS_FABRIC];
}

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: domain::open,
    passive_ep: endpoint::open_passive,
    eq_open: eq::open,
    wait_open: sets::open_wait_set,
    trywait: sets::trywait,
    domain2: domain::open_with_flags,
};

/// `fi_fabric`, once the provider is known to be ours.
///
/// # Safety
/// `attr` is null or a whole `fi_fabric_attr`, with `api_version`. `out` is null or writable.
pub unsafe extern "C" fn open_fabric(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the caller's promise.
        let (api_version, out) = unsafe { (required(attr)?.api_version, required_mut(out)?) };
        let head = fid_fabric { fid: fid_for::<Fabric>(FI_CLASS_FABRIC, context), ops: &OPS, api_version };
        *out = publish(head, Arc::new(Fabric { api_version }));
        Ok(())
    })
}
