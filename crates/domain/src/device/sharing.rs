//! One copy between the device memory of two local processes.
//!
//! The sender describes its allocation in an offer and keeps nothing, so a receiver's death costs it nothing. The
//! receiver maps the allocation, copies from it, and keeps the mapping for next time.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::Poll;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use selvedge_base::error::{Error, Result};
use selvedge_base::system::{PerProcess, foreign, lock};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::gpu::{Flight, Gpu};
use crate::driver::{self, Direction, Export, Handle};
use crate::{Extent, Place};

/// A mapping keeps its allocation alive even after the owner frees it, so only this many are kept.
const MAPPINGS_KEPT: usize = 64;

/// The least recently used comes first.
static MAPPINGS: PerProcess<Mutex<Vec<Arc<Mapping>>>> = PerProcess::new();

/// Tells processes apart, though ids are reused and containers have their own.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Process {
    nonce: u64,
    /// Where it keeps the nonce.
    nonce_at: u64,
    pid_namespace: u32,
    pid: u32,
}

impl Process {
    fn this() -> Self {
        static NONCE: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
        static NAMESPACE: LazyLock<u32> =
            LazyLock::new(|| std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino() as u32));
        let nonce_at = std::ptr::from_ref::<u64>(&NONCE).expose_provenance() as u64;
        Self { nonce: *NONCE, nonce_at, pid_namespace: *NAMESPACE, pid: std::process::id() }
    }

    /// Its id, if that means the same here.
    fn local_pid(self) -> Option<u32> {
        (self.pid_namespace != 0 && self.pid_namespace == Self::this().pid_namespace).then_some(self.pid)
    }
}

/// The process that made an offer, for a driver that must take a descriptor from it.
#[derive(Clone, Copy)]
pub(crate) struct Sender(Process);

impl Sender {
    /// Our own copy of its descriptor `number`. The kernel allows this where it allows direct copy.
    pub fn descriptor(self, number: RawFd) -> Result<OwnedFd> {
        let pid = self.0.local_pid().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
        let pid = pid.ok_or(Error::Device("the sender is in another PID namespace"))?;
        let failed = Error::system("taking the sender's handle");
        let process = pidfd_open(pid, PidfdFlags::empty()).map_err(&failed)?;
        let taken = pidfd_getfd(process, number, PidfdGetfdFlags::empty()).map_err(failed)?;
        // If the pid names the same program now, it also did a moment ago.
        let mut found = (!self.0.nonce).to_ne_bytes();
        foreign::read(self.0.pid, [(&mut found[..], self.0.nonce_at)])?;
        if found == self.0.nonce.to_ne_bytes() { Ok(taken) } else { Err(Error::Device("the sender has gone")) }
    }
}

/// One allocation in one process, for as long as it is not freed.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Origin {
    owner: Process,
    kind: u64,
    id: u64,
    start: usize,
    len: usize,
}

impl Origin {
    /// Whether this allocation has taken addresses of `older`, which must then have been freed.
    fn replaces(&self, older: &Self) -> bool {
        let overlaps =
            self.start < older.start.saturating_add(older.len) && older.start < self.start.saturating_add(self.len);
        self.owner == older.owner && self != older && overlaps
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    origin: Origin,
    /// Where the message starts in the allocation.
    offset: usize,
    handle: Handle,
}

pub(super) fn offer(source: Extent) -> Result<Vec<u8>> {
    let Place::Device(device) = source.place else { return Err(Error::Invalid("the memory is the host's")) };
    let allocation = source.locate(device)?;
    let Export { handle, id } = Gpu::of(device)?.context().export(&allocation)?;
    let (start, len) = (allocation.start, allocation.len);
    let origin = Origin { owner: Process::this(), kind: device.kind as u64, id, start, len };
    Ok(Offer { origin, offset: source.start - start, handle }.as_bytes().to_vec())
}

/// Another process's allocation, mapped for one of our devices.
struct Mapping {
    origin: Origin,
    gpu: &'static Gpu,
    address: usize,
}

impl Mapping {
    fn get(offer: &Offer, gpu: &'static Gpu) -> Result<Arc<Self>> {
        let origin = offer.origin;
        let mut kept = lock(MAPPINGS.get());
        kept.retain(|mapping| !origin.replaces(&mapping.origin));
        let mapping = match kept.iter().position(|it| it.origin == origin && it.gpu.device == gpu.device) {
            Some(index) => kept.remove(index),
            None => {
                if kept.len() == MAPPINGS_KEPT {
                    kept.remove(0);
                }
                let address = gpu.context().import(&offer.handle, origin.len, Sender(origin.owner))?;
                let mapping = Self { origin, gpu, address };
                // The length is the peer's word until the driver agrees.
                let found = driver::of(gpu.device)?.locate(address);
                if found.is_some_and(|allocation| !allocation.holds(address, origin.len)) {
                    return Err(Error::Malformed("an offer is longer than its allocation"));
                }
                Arc::new(mapping)
            }
        };
        kept.push(mapping.clone());
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the address came from `import`, and every pull from it has ended, since each holds the mapping.
        unsafe { self.gpu.context().close_import(self.address) }
    }
}

/// Closes our mappings of the device memory of process `pid`, so that a peer that has left holds none of it.
/// One that a copy is using closes when the copy ends.
pub fn release_mappings_of(pid: u32) {
    // Some sandboxes give our own pid as that of every peer. Any mapping can be made again.
    let unknown = pid == std::process::id();
    lock(MAPPINGS.get()).retain(|it| !unknown && it.origin.owner.local_pid().is_some_and(|owner| owner != pid));
}

/// A copy from the memory behind an offer. Fields drop in order, so the copy ends before its mapping can close.
pub(super) struct Pull {
    flight: Flight,
    mapping: Option<Arc<Mapping>>,
}

impl Pull {
    /// # Safety
    /// `target` lies where it says, and outlives the result.
    pub unsafe fn start(offer: &[u8], target: Extent) -> Result<Self> {
        let offer = Offer::read_from_bytes(offer).map_err(|_| Error::Malformed("an offer has the wrong size"))?;
        let Offer { origin, offset, .. } = offer;
        let device = match target.place {
            Place::Device(device) if device.kind as u64 == origin.kind => device,
            _ => return Err(Error::Invalid("the two ends have different kinds of memory")),
        };
        if origin.len.checked_sub(offset).is_none_or(|rest| target.len > rest) {
            return Err(Error::Malformed("an offer reaches past its allocation"));
        }
        let gpu = Gpu::of(device)?;
        let (source, mapping) = if origin.owner == Process::this() {
            // No driver opens its own process's handles. Within one device, none is needed.
            let source = Extent { start: origin.start.wrapping_add(offset), ..target };
            source.verify()?;
            (source.start, None)
        } else {
            let mapping = Mapping::get(&offer, gpu)?;
            (mapping.address + offset, Some(mapping))
        };
        // SAFETY: the caller's promise for the target. The source was checked, and is kept by the mapping or its sender.
        let flight = unsafe { gpu.copy(Direction::FromDevice, target.start, source, target.len) }?;
        Ok(Self { flight, mapping })
    }

    pub fn poll(&mut self) -> Poll<Result<()>> {
        let outcome = self.flight.poll();
        if let (Poll::Ready(Err(_)), Some(suspect)) = (outcome, &self.mapping) {
            lock(MAPPINGS.get()).retain(|mapping| !Arc::ptr_eq(mapping, suspect));
        }
        outcome
    }
}
