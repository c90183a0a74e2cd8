//! One worker's way into [`Domain`], with no locked instruction for the regions that it uses most.
//!
//! The worker copies what it needs of such a region, and raises a flag with a plain store while it uses a copy.
//! Whoever closes a copied region marks every cache stale, makes all threads pass a barrier, and waits for the flags.
//! So either the worker sees the mark, or the closer sees the flag.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Arc, Weak};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::{barrier, lock, push_weak};

use super::{Bounds, Domain, Rights};
use crate::{Atomic, Buffer, Extent};

const ENTRIES: usize = 8;
/// A barrier costs microseconds, so a region that serves one transfer and closes is never copied.
const USES_BEFORE_COPYING: u32 = 64;

/// What a cache shares with those who close regions.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Flags {
    in_use: AtomicBool,
    stale: AtomicBool,
}

pub(super) type Caches = Vec<Weak<Flags>>;

/// Returns once no cache uses a copy that it made before. The caller holds the table's write lock, so none makes more.
pub(super) fn revoke(caches: &Caches) {
    caches.iter().filter_map(Weak::upgrade).for_each(|flags| flags.stale.store(true, SeqCst));
    barrier::raise();
    for flags in caches.iter().filter_map(Weak::upgrade) {
        while flags.in_use.load(Acquire) {
            std::thread::yield_now();
        }
    }
}

struct InUse<'a>(&'a Flags);

impl<'a> InUse<'a> {
    #[inline(always)]
    fn enter(flags: &'a Flags) -> Option<Self> {
        flags.in_use.store(true, Relaxed);
        let entered = Self(flags);
        compiler_fence(SeqCst);
        (!flags.stale.load(Acquire)).then_some(entered)
    }
}

impl Drop for InUse<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.in_use.store(false, Release);
    }
}

/// A region that is one range of host memory.
#[derive(Clone, Copy)]
struct Entry {
    key: u64,
    bounds: Bounds,
    memory: Extent,
}

/// [`Domain::access`] for one owner, made cheap.
pub struct RegionCache {
    regions: Arc<Domain>,
    flags: Arc<Flags>,
    entries: [Option<Entry>; ENTRIES],
}

impl RegionCache {
    /// An empty cache in front of `regions`.
    pub fn new(regions: Arc<Domain>) -> Self {
        let flags = Arc::<Flags>::default();
        push_weak(&mut lock(&regions.locked.get().caches), Arc::downgrade(&flags));
        Self { regions, flags, entries: [None; ENTRIES] }
    }

    /// The table behind the cache.
    #[inline]
    pub fn regions(&self) -> &Arc<Domain> {
        &self.regions
    }

    /// Checks key, rights and bounds. Says whether the range is on a device.
    #[inline]
    pub fn check(&mut self, key: u64, address: u64, len: usize, need: Rights) -> Result<bool> {
        // SAFETY: it only looks.
        unsafe { self.access(key, address, len, need, |range| range.as_staged().is_some()) }
    }

    /// Checks as much, then stores `bytes` as [`Buffer::put`] does, and waits until they are in place.
    #[inline(always)]
    pub fn store(&mut self, key: u64, address: u64, bytes: &[u8]) -> Result<()> {
        let store = |target: &mut Buffer| {
            target.put(bytes);
            target.settle_now()
        };
        // SAFETY: it asks for the right to write.
        unsafe { self.access(key, address, bytes.len(), Rights::WRITE, store) }?
    }

    /// Does what [`Domain::access`] does.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn access<R>(
        &mut self,
        key: u64,
        address: u64,
        len: usize,
        need: Rights,
        with: impl FnOnce(&mut Buffer) -> R,
    ) -> Result<R> {
        if let Some(entry) = self.entries[slot(key)].as_ref().filter(|entry| entry.key == key)
            && let Some(_in_use) = InUse::enter(&self.flags)
        {
            let offset = entry.bounds.admit(address, len, need)?;
            // SAFETY: the range lies in the region, whose closing waits for `_in_use`, which outlives the buffer.
            let mut buffer = unsafe { Buffer::host(entry.memory.pointer().wrapping_add(offset), len) };
            return Ok(with(&mut buffer));
        }
        // SAFETY: the caller's promise.
        unsafe { self.access_table(key, address, len, need, with) }
    }

    /// Applies `atomic` to `count` elements, and appends the values that they had to `fetched`.
    #[expect(clippy::too_many_arguments, reason = "they are the fields of one request")]
    #[inline]
    pub fn atomic(
        &mut self,
        key: u64,
        address: u64,
        atomic: Atomic,
        count: usize,
        operand: &[u8],
        compare: &[u8],
        fetched: Option<&mut Vec<u8>>,
    ) -> Result<()> {
        let len = atomic.check(count, operand, compare)?;
        let need = atomic.rights(fetched.is_some());
        // SAFETY: an atomic that writes asks for that right.
        unsafe { self.access(key, address, len, need, |target| atomic.apply(target, operand, compare, fetched)) }?
    }

    /// # Safety
    /// As [`access`](Self::access).
    #[inline(never)]
    unsafe fn access_table<R>(
        &mut self,
        key: u64,
        address: u64,
        len: usize,
        need: Rights,
        with: impl FnOnce(&mut Buffer) -> R,
    ) -> Result<R> {
        let table = self.regions.read();
        if self.flags.stale.load(Relaxed) {
            self.entries = [None; ENTRIES];
            self.flags.stale.store(false, Relaxed);
        }
        let found = table.get(&key).ok_or(Error::WrongKey)?;
        // Two workers may lose a count between them, which is harmless.
        let uses = found.uses.load(Relaxed);
        if uses < USES_BEFORE_COPYING {
            found.uses.store(uses + 1, Relaxed);
        } else if let [memory] = found.region.memory[..]
            && memory.place.is_host()
            && barrier::works()
        {
            found.cached.store(true, Relaxed);
            self.entries[slot(key)] = Some(Entry { key, bounds: found.bounds, memory });
        }
        // SAFETY: the buffer is dropped before the lock, without which the region cannot be deregistered.
        let mut buffer = unsafe { found.lend(address, len, need) }?;
        Ok(with(&mut buffer))
    }
}

#[inline(always)]
fn slot(key: u64) -> usize {
    (key.wrapping_mul(super::MIXER) >> (u64::BITS - ENTRIES.ilog2())) as usize
}
