//! An open port with its protection domain, and the memory and addresses that belong to it.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::{lock, random};
use selvedge_domain::Extent;

use super::abi::*;
use super::context::Context;
use super::library::Verbs;
use super::owned::Owned;
use super::port::Port;
use super::settings::VerbsSettings;
use crate::device::Contact;
use crate::memory::{Access, Pinned, Registrar};
use crate::nics::Site;

/// The NIC's address for a byte keeps these bits of ours, so that the kernel can still give it huge pages.
const KEPT_BITS: u32 = 30;
/// Above these it has a serial number, so that a key that is used again leads nowhere from an old address.
const SERIAL_SHIFT: u32 = 42;
const SERIAL_BITS: u32 = 20;

pub(super) struct Domain {
    pd: Owned<ibv_pd>,
    pub context: Arc<Context>,
    /// As it last was while active, with the device's count of changes at that time.
    port: Mutex<(Port, u32)>,
    is_active: AtomicBool,
    pub site: Site,
    folder: PathBuf,
    settings: VerbsSettings,
    serial: AtomicU64,
}

impl Domain {
    pub fn open(
        context: Arc<Context>,
        port: Port,
        folder: PathBuf,
        site: Site,
        settings: &VerbsSettings,
    ) -> Result<Self> {
        let verbs = &context.libraries.verbs;
        // SAFETY: the context is open, and outlives the domain.
        let pd = unsafe {
            Owned::new((verbs.ibv_alloc_pd)(context.get()), verbs.ibv_dealloc_pd, "making a protection domain")
        }?;
        let (port, is_active, serial) = (Mutex::new((port, 0)), true.into(), AtomicU64::new(random()?));
        Ok(Self { pd, context, port, is_active, site, folder, settings: settings.clone(), serial })
    }

    pub fn verbs(&self) -> &Verbs {
        &self.context.libraries.verbs
    }

    pub fn pd(&self) -> *mut ibv_pd {
        self.pd.get()
    }

    pub fn port(&self) -> Port {
        lock(&self.port).0
    }

    pub fn is_up(&self) -> bool {
        self.is_active.load(Relaxed) && !self.context.has_failed()
    }

    /// Reads the events. A port that is down is asked each time, since its address may come later than its event.
    pub fn update_port(&self) {
        self.context.read_events();
        let (mut port, changes) = (lock(&self.port), self.context.changes());
        if port.1 == changes && self.is_active.load(Relaxed) {
            return;
        }
        let now = Port::query(&self.context, port.0.number, &self.folder, &self.settings);
        match (self.is_active.swap(now.is_ok(), Relaxed), &now) {
            (true, Err(error)) => selvedge_base::fault!("{} has gone down: {error}", self.site.name),
            (false, Ok(_)) => selvedge_base::fault!("{} is active again", self.site.name),
            _ => {}
        }
        *port = (now.unwrap_or(port.0), changes);
    }

    /// Whether the kernel plays the NIC, as for Soft-RoCE.
    pub fn is_software(&self) -> bool {
        self.folder.canonicalize().is_ok_and(|real| real.iter().any(|name| name == "virtual"))
    }

    /// An address handle, which must be dropped before the domain.
    pub fn address(&self, to: &Contact) -> Result<Owned<ibv_ah>> {
        let (verbs, mut route) = (self.verbs(), self.port().route(to)?);
        // SAFETY: the domain is open.
        unsafe { Owned::new((verbs.ibv_create_ah)(self.pd(), &mut route), verbs.ibv_destroy_ah, "finding a route") }
    }

    /// What the NIC is to call the byte at `address`. It tells a peer little of ours.
    fn disguise(&self, address: u64) -> u64 {
        let serial = self.serial.fetch_add(1, Relaxed) % (1 << SERIAL_BITS);
        (serial << SERIAL_SHIFT) | (address % (1 << KEPT_BITS))
    }

    unsafe fn register_range(&self, memory: Extent, base: u64, rights: u32) -> Result<(Owned<ibv_mr>, u64)> {
        let verbs = self.verbs();
        // SAFETY: the domain is open, and the kernel checks the range.
        let region = unsafe {
            let region = (verbs.ibv_reg_mr_iova2)(self.pd(), memory.pointer(), memory.len, base, rights);
            Owned::new(region, verbs.ibv_dereg_mr, "registering memory")
        };
        Ok((region?, base))
    }

    unsafe fn register_dma_buf(&self, memory: Extent, rights: u32) -> Result<(Owned<ibv_mr>, u64)> {
        let library = self.context.libraries.dma_buf.ok_or(Error::Device("dma-buf needs rdma-core 34"))?;
        let dma_buf = memory.dma_buf()?;
        let (base, fd) = (self.disguise(dma_buf.offset), dma_buf.fd.as_raw_fd());
        // SAFETY: the domain is open, and the kernel keeps the dma-buf by itself.
        let region = unsafe {
            let region = (library.ibv_reg_dmabuf_mr)(self.pd(), dma_buf.offset, memory.len, base, fd, rights as c_int);
            Owned::new(region, self.verbs().ibv_dereg_mr, "registering a dma-buf")
        };
        Ok((region?, base))
    }
}

impl Registrar for Domain {
    unsafe fn register(self: Arc<Self>, memory: Extent, access: Access) -> Result<Pinned> {
        let rights = match access {
            Access::Send => 0,
            Access::Fill => IBV_ACCESS_LOCAL_WRITE,
            Access::PeerReads => IBV_ACCESS_REMOTE_READ,
            Access::PeerFills => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
            Access::PeerShares if !self.context.takes_writes() => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ,
            Access::PeerShares => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        };
        // A completion settles our NIC's writes. A peer settles its own with a read, so it must be allowed one.
        let is_relaxed = self.site.pci_address().is_some() && self.context.efa.is_none() && access != Access::PeerFills;
        let (rights, address) =
            (rights | if is_relaxed { IBV_ACCESS_RELAXED_ORDERING } else { 0 }, memory.start as u64);
        // SAFETY: the caller's promise. The library has filled the region in.
        unsafe {
            let (region, base) = if !memory.place.is_host() {
                // Without dma-buf, a module such as nvidia-peermem may know the pointer.
                let by_pointer = |error| self.register_range(memory, address, rights).map_err(|_| error);
                self.register_dma_buf(memory, rights).or_else(by_pointer)?
            } else if matches!(access, Access::Send | Access::Fill) {
                self.register_range(memory, address, rights)?
            } else {
                self.register_range(memory, self.disguise(address), rights)?
            };
            let ibv_mr { lkey, rkey, .. } = *region.get();
            Ok(Pinned { base, local_key: lkey, remote_key: rkey, is_relaxed, hold: Box::new((region, self)) })
        }
    }
}
