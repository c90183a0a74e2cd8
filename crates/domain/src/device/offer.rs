//! Describes device memory so that another process on this host can copy from it.
//!
//! An offer is a [`Preamble`], the allocations, and the runs of bytes in their order.

use std::sync::Arc;

use selvedge_base::error::{Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::exports::export;
use super::gpu::Gpu;
use super::process::Process;
use super::relay::Relay;
use crate::Extent;
use crate::driver::{Export, Handle};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Preamble {
    owner: Process,
    kind: u32,
    allocations: u32,
}

/// One allocation of the owner, for as long as it is not freed.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Identity {
    pub id: u64,
    pub start: usize,
    pub len: usize,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Exported {
    pub identity: Identity,
    pub handle: Handle,
}

/// Bytes within one allocation, by the owner's addresses.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Run {
    pub start: usize,
    pub len: usize,
}

impl Identity {
    /// Where `run` starts in it, if it holds that.
    pub fn offset_of(&self, run: Run) -> Option<usize> {
        run.start.checked_sub(self.start).filter(|&offset| self.len.checked_sub(offset) >= Some(run.len))
    }
}

/// An offer, and what must last until the peer has done with it.
pub(super) struct Offered {
    pub bytes: Vec<u8>,
    _exports: Vec<Arc<Export>>,
    _relay: Option<Relay>,
}

impl Offered {
    /// Describes `sources` in at most `room` bytes. What cannot be so described is copied to memory that can.
    ///
    /// # Safety
    /// The sources lie on the device, and are valid.
    pub unsafe fn new(gpu: &'static Gpu, sources: &[Extent], room: usize) -> Result<Self> {
        Self::describe(gpu, sources, room).or_else(|error| {
            tracing::debug!("relaying device memory: {error}");
            let mut relay = Relay::new(gpu, sources.iter().map(|source| source.len).sum())?;
            let offered = Self::describe(gpu, &[relay.extent()], room)?;
            // SAFETY: the caller's promise.
            unsafe { relay.fill(sources) }?;
            Ok(Self { _relay: Some(relay), ..offered })
        })
    }

    fn describe(gpu: &Gpu, sources: &[Extent], room: usize) -> Result<Self> {
        let (mut allocations, mut runs, mut exports) = (Vec::<Exported>::new(), Vec::new(), Vec::new());
        for &(mut source) in sources {
            let whole = Run { start: source.start, len: source.len };
            if allocations.iter().any(|it| it.identity.offset_of(whole).is_some()) {
                runs.push(whole);
            } else {
                for allocation in source.allocations(gpu.device)? {
                    let Extent { start, len, .. } = source.take(allocation.end() - source.start);
                    runs.push(Run { start, len });
                    if allocations.iter().all(|it| it.identity.start != allocation.start) {
                        let Export { handle, id, .. } = **exports.push_mut(export(gpu, &allocation)?);
                        let identity = Identity { id, start: allocation.start, len: allocation.len };
                        allocations.push(Exported { identity, handle });
                    }
                }
            }
            if size_of::<Preamble>() + size_of_val(&allocations[..]) + size_of_val(&runs[..]) > room {
                return Err(Error::Device("the memory is in too many pieces"));
            }
        }
        let preamble =
            Preamble { owner: Process::this(), kind: gpu.device.kind as u32, allocations: allocations.len() as u32 };
        let bytes = [preamble.as_bytes(), allocations.as_bytes(), runs.as_bytes()].concat();
        Ok(Self { bytes, _exports: exports, _relay: None })
    }
}

/// A peer's offer. Nothing in it has been checked against a driver.
pub(super) struct Offer {
    pub owner: Process,
    pub kind: u32,
    pub allocations: Vec<Exported>,
    pub runs: Vec<Run>,
}

impl Offer {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        fn all<T: FromBytes>(bytes: &[u8]) -> Option<Vec<T>> {
            bytes.chunks(size_of::<T>()).map(|item| T::read_from_bytes(item).ok()).collect()
        }
        let parsed = || {
            let (Preamble { owner, kind, allocations }, rest) = Preamble::read_from_prefix(bytes).ok()?;
            let (allocations, runs) = rest.split_at_checked(allocations as usize * size_of::<Exported>())?;
            Some(Self { owner, kind, allocations: all(allocations)?, runs: all(runs)? })
        };
        parsed().ok_or(Error::Malformed("an offer has the wrong size"))
    }
}
