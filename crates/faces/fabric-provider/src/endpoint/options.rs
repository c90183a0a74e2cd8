//! `fi_getopt` and `fi_setopt`.

use std::ffi::{c_int, c_void};
use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::discovery::limits;
use selvedge_base::settings::Path;
use selvedge_worker::{ATOMIC_MAX, Kind, Passage};

use super::{Endpoint, Handle};
use crate::call::*;
use crate::object::*;

/// A family of calls, in the order of the options that limit their sizes.
#[derive(Clone, Copy)]
pub enum Family {
    Message,
    Tagged,
    Rma,
    Atomic,
}

/// The values of the options from `FI_OPT_MAX_MSG_SIZE` to `FI_OPT_INJECT_ATOMIC_SIZE`.
#[derive(Clone, Copy)]
pub struct Sizes([usize; 8]);

impl Sizes {
    pub(super) fn of(endpoint_type: u32) -> Self {
        let (most, inject) = (limits::max_msg_size(endpoint_type), limits::INJECT_SIZE);
        Self([most, most, most, ATOMIC_MAX, inject, inject, inject, inject.min(ATOMIC_MAX)])
    }

    /// The most bytes in one operation.
    #[inline]
    pub fn limit(&self, family: Family, inject: bool) -> usize {
        let most = self.0[family as usize];
        if inject { most.min(self.0[4 + family as usize]) } else { most }
    }

    /// The most bytes that a message may have, tagged or not.
    pub(super) fn message_limit(&self, inject: bool) -> usize {
        self.limit(Family::Message, inject).min(self.limit(Family::Tagged, inject)).min(isize::MAX as usize)
    }

    fn option(&mut self, name: c_int) -> &mut usize {
        &mut self.0[(name - FI_OPT_MAX_MSG_SIZE) as usize]
    }
}

/// The bytes of an option's value, which must be `N`.
fn value<const N: usize>(from: Option<&[u8]>) -> Result<[u8; N]> {
    let bytes = from.and_then(|bytes| bytes.try_into().ok());
    bytes.map_or_else(|| refuse(FI_EINVAL, "the option's value is null or of the wrong size"), Ok)
}

pub unsafe extern "C" fn get(object: fid_t, level: c_int, name: c_int, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the object is open, and `out` has room for `*len` bytes.
    let (object, out) = unsafe { (AnyObject::new(object), OutBuffer::new(out, len)) };
    status(|| match (level, name, object.downcast::<Handle>().map(|handle| &handle.endpoint)) {
        (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, _) => out.fill(&limits::CM_DATA_SIZE.to_ne_bytes()),
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, Some(endpoint)) => {
            out.fill(&endpoint.min_multi_recv.load(Relaxed).to_ne_bytes())
        }
        (FI_OPT_ENDPOINT, FI_OPT_MAX_MSG_SIZE..=FI_OPT_INJECT_ATOMIC_SIZE, Some(endpoint)) => {
            out.fill(&lock(&endpoint.setup).sizes.option(name).to_ne_bytes())
        }
        (FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, Some(endpoint)) => {
            out.fill(&lock(&endpoint.setup).peer_to_peer.to_ne_bytes())
        }
        _ => Err(Errno(FI_ENOPROTOOPT)),
    })
}

pub unsafe extern "C" fn set(object: fid_t, level: c_int, name: c_int, from: *const c_void, len: usize) -> c_int {
    // No option that we know is longer than a `size_t`.
    let is_readable = !from.is_null() && len <= size_of::<usize>();
    // SAFETY: the object is open, and the value has `len` bytes.
    let (object, from) =
        unsafe { (AnyObject::new(object), is_readable.then(|| slice::from_raw_parts(from.cast(), len))) };
    status(|| match object.downcast::<Handle>() {
        Some(handle) if level == FI_OPT_ENDPOINT => set_option(&handle.endpoint, name, from),
        _ => Err(Errno(FI_ENOPROTOOPT)),
    })
}

fn set_option(endpoint: &Endpoint, name: c_int, from: Option<&[u8]>) -> Result {
    let mut setup = lock(&endpoint.setup);
    let too_late = || refuse(FI_EOPBADSTATE, "this option is set before the endpoint is enabled");
    let is_false = || value(from).map(|[permitted]| permitted == 0);
    match name {
        FI_OPT_MIN_MULTI_RECV => endpoint.min_multi_recv.store(usize::from_ne_bytes(value(from)?), Relaxed),
        FI_OPT_MAX_MSG_SIZE..=FI_OPT_INJECT_ATOMIC_SIZE => match usize::from_ne_bytes(value(from)?) {
            size if size > *Sizes::of(endpoint.kind()).option(name) => {
                return refuse(FI_EINVAL, "the size is above the endpoint's limit");
            }
            _ if endpoint.enabled().is_some() => return too_late(),
            size => *setup.sizes.option(name) = size,
        },
        FI_OPT_FI_HMEM_P2P => match c_int::from_ne_bytes(value(from)?) {
            FI_HMEM_P2P_REQUIRED => return refuse(FI_EOPNOTSUPP, "device memory may have to pass through the host"),
            FI_HMEM_P2P_DISABLED if endpoint.enabled().is_some() => return too_late(),
            choice @ (FI_HMEM_P2P_ENABLED | FI_HMEM_P2P_PREFERRED | FI_HMEM_P2P_DISABLED) => {
                setup.peer_to_peer = choice
            }
            _ => return refuse(FI_EINVAL, "the choice for FI_OPT_FI_HMEM_P2P is unknown"),
        },
        FI_OPT_CUDA_API_PERMITTED => match Kind::Cuda.available() {
            Err(cause) => return refuse(FI_EINVAL, cause),
            Ok(_) if !is_false()? => setup.shuns_cuda = false,
            Ok(_) if endpoint.enabled().is_some() => return too_late(),
            Ok(devices) => {
                let settings = &endpoint.domain.settings;
                let paths = selvedge_worker::best_device(settings).and_then(|port| port.paths.ok());
                let copies = |path: Path| path.has_copies() && settings.transports.contains(path);
                let has_nic = paths.is_some_and(|paths| paths.iter().any(copies));
                if !has_nic || setup.passage() == Passage::Host || !devices.iter().all(|it| it.device.admits_nics()) {
                    return refuse(FI_EOPNOTSUPP, "no RDMA NIC can reach CUDA memory, so the CUDA API is needed");
                }
                setup.shuns_cuda = true;
            }
        },
        FI_OPT_SHARED_MEMORY_PERMITTED => {
            if is_false()? && endpoint.domain.settings.transports.contains(Path::Shm) {
                return refuse(FI_EOPNOTSUPP, "only SELVEDGE_TRANSPORTS turns shared memory off");
            }
        }
        _ => return Err(Errno(FI_ENOPROTOOPT)),
    }
    Ok(())
}
