//! An open port with its protection domain, and the memory and addresses that belong to it.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_domain::Extent;
use zerocopy::transmute;

use super::abi::*;
use super::library::Verbs;
use super::survey::{Port, survey};
use crate::device::{Contact, Span};

/// An object of the library, destroyed when this is dropped. Its holder keeps what it depends on for longer.
pub(crate) struct Owned<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: the library's objects may be used from any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that returns null and sets `errno` if it fails.
    ///
    /// # Safety
    /// `destroy` must be the call that ends the object.
    pub unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        purpose: &'static str,
    ) -> Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(|| explain(io::Error::last_os_error(), purpose))?;
        Ok(Self { pointer, destroy })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and is not used again.
        let code = unsafe { (self.destroy)(self.get()) };
        if code != 0 {
            selvedge_base::fault!("a {} could not be destroyed: error {code}", std::any::type_name::<T>());
        }
    }
}

/// Takes the result of a call that returns an `errno`.
pub(crate) fn check(code: c_int, purpose: &'static str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::System(purpose, code.abs())) }
}

/// Queues and registrations are locked in memory, and the kernel's word for too much of that does not say so.
fn explain(error: io::Error, purpose: &'static str) -> Error {
    let limited = getrlimit(Resource::Memlock).current.is_some();
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) if limited => {
            Error::Device("RLIMIT_MEMLOCK is too low for RDMA: raise it, as with `ulimit -l unlimited`")
        }
        _ => Error::system(purpose)(error),
    }
}

/// What a registration is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// Our device reads it.
    Send,
    /// Our device reads and writes it.
    Fill,
    PeerReads,
    PeerFills,
}

/// A protection domain on one port.
pub(crate) struct Domain {
    pd: Owned<ibv_pd>,
    pub(super) port: Port,
}

impl Domain {
    pub(super) fn open(settings: &Settings, path: Path) -> Result<Arc<Self>> {
        let mut ports = survey(settings)?.into_iter();
        let Some((info, Some(port))) = ports.find(|(info, _)| info.paths.is_ok_and(|paths| paths.contains(path)))
        else {
            return Err(Error::Device("no usable port serves this path: see `selvedge info`"));
        };
        tracing::info!("{path} uses {info}");
        let verbs = &port.libraries.verbs;
        // SAFETY: the context is open, and outlives the domain.
        let pd = unsafe {
            Owned::new((verbs.ibv_alloc_pd)(port.context.get()), verbs.ibv_dealloc_pd, "making a protection domain")
        }?;
        Ok(Arc::new(Self { pd, port }))
    }

    pub(super) fn verbs(&self) -> &Verbs {
        &self.port.libraries.verbs
    }

    pub(super) fn pd(&self) -> *mut ibv_pd {
        self.pd.get()
    }

    #[inline]
    pub(super) fn context(&self) -> *mut ibv_context {
        self.port.context.get()
    }

    /// Registers host memory, or a device's as a dma-buf.
    ///
    /// # Safety
    /// The range must stay mapped while the registration lives, and be writable if it is filled.
    pub unsafe fn register(self: &Arc<Self>, memory: Extent, access: Access) -> Result<Registration> {
        let rights = match access {
            Access::Send => 0,
            Access::Fill => IBV_ACCESS_LOCAL_WRITE,
            Access::PeerReads => IBV_ACCESS_REMOTE_READ,
            Access::PeerFills => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        } as c_int;
        let (verbs, len, for_peer) =
            (self.verbs(), memory.len, matches!(access, Access::PeerReads | Access::PeerFills));
        let dma_buf = (!memory.place.is_host()).then(|| memory.dma_buf()).transpose()?;
        // A peer learns no address of ours, and what it needs fits in one word. Pages must line up.
        let in_page = |at: u64| at % rustix::param::page_size() as u64;
        // SAFETY: the caller's promise. The library has filled the region in, and keeps the dma-buf by itself.
        unsafe {
            let (base, region) = if let Some(dma_buf) = &dma_buf {
                let library = self.port.libraries.dma_buf.ok_or(Error::Device("dma-buf needs rdma-core 34"))?;
                let (base, fd) = (in_page(dma_buf.offset), dma_buf.fd.as_raw_fd());
                (base, (library.ibv_reg_dmabuf_mr)(self.pd(), dma_buf.offset, len, base, fd, rights))
            } else {
                let base = if for_peer { in_page(memory.start as u64) } else { memory.start as u64 };
                (base, (verbs.ibv_reg_mr_iova)(self.pd(), memory.pointer(), len, base, rights))
            };
            let region = Owned::new(region, verbs.ibv_dereg_mr, "registering memory")?;
            let ibv_mr { lkey, rkey, .. } = *region.get();
            let key = if for_peer { rkey } else { lkey };
            Ok(Registration { _region: region, _domain: self.clone(), base, len, key })
        }
    }

    /// The part of a contact that names this port.
    pub(super) fn contact(&self) -> Contact {
        let ibv_port_attr { lid, active_mtu, link_layer, .. } = self.port.attributes;
        Contact { gid: transmute!(self.port.gid.gid), lid, mtu: active_mtu as u8, link_layer, ..Contact::default() }
    }

    /// The way from this port to a peer's.
    pub(super) fn route(&self, to: &Contact) -> Result<ibv_ah_attr> {
        let port = &self.port;
        if to.link_layer != port.attributes.link_layer {
            return Err(Error::Unreachable("one end has InfiniBand and the other RoCE"));
        }
        let dgid: [u64; 2] = transmute!(to.gid);
        let other_subnet = dgid[0] != port.gid.gid[0];
        let demanded = u32::from(port.attributes.flags) & IBV_QPF_GRH_REQUIRED != 0;
        let global = port.is_ethernet() || port.efa.is_some() || demanded || other_subnet;
        let grh = ibv_global_route { dgid, sgid_index: port.gid.gid_index as u8, hop_limit: 64, ..Default::default() };
        Ok(ibv_ah_attr { grh, dlid: to.lid, is_global: global.into(), port_num: port.number, ..Default::default() })
    }

    /// An address handle, which must be dropped before the domain.
    pub(super) fn address(&self, to: &Contact) -> Result<Owned<ibv_ah>> {
        let (verbs, mut route) = (self.verbs(), self.route(to)?);
        // SAFETY: the domain is open.
        unsafe { Owned::new((verbs.ibv_create_ah)(self.pd(), &mut route), verbs.ibv_destroy_ah, "finding a route") }
    }
}

/// Memory that the device may use until this is dropped.
pub(crate) struct Registration {
    _region: Owned<ibv_mr>,
    _domain: Arc<Domain>,
    /// What the device calls the first byte.
    base: u64,
    len: usize,
    key: u32,
}

impl Registration {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn local_key(&self) -> u32 {
        self.key
    }

    /// At most `longest` bytes from `offset` on.
    pub fn span(&self, offset: usize, longest: usize) -> Span {
        let len = (self.len - offset).min(longest).try_into().unwrap_or(u32::MAX);
        Span { address: self.base + offset as u64, len, key: self.key }
    }

    /// What a peer needs to reach offered memory.
    pub fn handle(&self) -> u64 {
        u64::from(self.key) << 32 | self.base
    }

    /// The key and address in a [`handle`](Self::handle).
    pub fn split_handle(handle: u64) -> (u32, u64) {
        ((handle >> 32) as u32, handle & u64::from(u32::MAX))
    }
}
