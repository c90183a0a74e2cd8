//! The allocations of other processes that are mapped here. Mapping is slow, so they are kept for next time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::{PerProcess, lock};

use super::closing;
use super::gpu::Gpu;
use super::offer::{Exported, Identity};
use super::process::Process;
use crate::driver;

/// A mapping keeps its allocation alive even after the owner frees it, so only this many are kept.
/// A large model's cache in virtual memory has some thousands of pieces.
pub(super) const KEPT: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    owner: Process,
    identity: Identity,
    /// The address of the [`Gpu`] that it is mapped for.
    gpu: usize,
}

impl Key {
    /// Whether this allocation has taken addresses of `older`, which must then have been freed.
    fn replaces(&self, older: &Self) -> bool {
        let (new, old) = (self.identity, older.identity);
        let overlaps = new.start < old.start.saturating_add(old.len) && old.start < new.start.saturating_add(new.len);
        self.owner == older.owner && new != old && overlaps
    }
}

#[derive(Default)]
struct Mappings {
    /// Each with the time of its last use.
    kept: HashMap<Key, (Arc<Mapping>, u64)>,
    clock: u64,
}

static MAPPINGS: PerProcess<Mutex<Mappings>> = PerProcess::new();

/// Another process's allocation, mapped for one of our devices.
pub(super) struct Mapping {
    key: Key,
    exported: Exported,
    gpu: &'static Gpu,
    pub address: usize,
}

impl Mapping {
    /// The mappings that it displaces go to `stale`, for the caller to drop after its copies: a close holds copies up.
    pub fn get(
        owner: Process,
        exported: &Exported,
        gpu: &'static Gpu,
        stale: &mut Vec<Arc<Self>>,
    ) -> Result<Arc<Self>> {
        let key = Key { owner, identity: exported.identity, gpu: std::ptr::from_ref(gpu).addr() };
        let Mappings { kept, clock } = &mut *lock(MAPPINGS.get());
        *clock += 1;
        if let Some((mapping, used)) = kept.get_mut(&key) {
            *used = *clock;
            return Ok(mapping.clone());
        }
        stale.extend(kept.extract_if(|older, _| key.replaces(older)).map(|(_, (mapping, _))| mapping));
        if kept.len() == KEPT
            && let Some((&oldest, _)) = kept.iter().min_by_key(|(_, (_, used))| *used)
        {
            stale.extend(kept.remove(&oldest).map(|(mapping, _)| mapping));
        }
        let import = || gpu.context().import(&exported.handle, key.identity.len, owner);
        let address = match import() {
            // Some drivers refuse a handle while the owner's addresses are mapped from an older one.
            Err(_) if !stale.is_empty() => {
                stale.clear();
                import()
            }
            imported => imported,
        }?;
        let mapping = Arc::new(Self { key, exported: *exported, gpu, address });
        // The length is the peer's word until the driver agrees.
        if driver::of(gpu.device)?.locate(address).is_some_and(|found| !found.holds(address, key.identity.len)) {
            return Err(Error::Malformed("an offer is longer than its allocation"));
        }
        kept.insert(key, (mapping.clone(), *clock));
        Ok(mapping)
    }

    /// Has it opened afresh next time.
    pub fn distrust(&self) {
        lock(MAPPINGS.get()).kept.remove(&self.key);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { exported: Exported { handle, identity }, gpu, address, .. } = *self;
        closing::start(move || {
            if gpu.context().is_alive() {
                // SAFETY: this is what `import` had and gave, and every pull has ended, since each holds the mapping.
                unsafe { gpu.context().close_import(&handle, identity.len, address) }
            }
        });
    }
}

/// Closes our mappings of the device memory of process `pid`, so that a peer that has left holds none of it.
/// One that a copy is using closes when the copy ends.
pub(super) fn release(pid: Option<u32>) {
    // Some sandboxes give our own pid as that of every peer. Any mapping can be made again.
    let unknown = pid == Some(std::process::id());
    lock(MAPPINGS.get()).kept.retain(|key, _| !unknown && key.owner.local_pid().is_ok_and(|owner| Some(owner) != pid));
}
