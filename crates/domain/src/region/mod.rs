//! The memory that peers may reach, and the checks that they pass first.

mod cache;
mod loans;
mod owned;
mod region_pin;
mod registration;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasherDefault, Hasher};

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::{PerProcess, lock};

use crate::{Buffer, Extent, RemoteKey};
pub use cache::RegionCache;
pub use loans::RegionLoan;
pub use owned::OpenRegion;
use region_pin::OwnHandle;
pub use region_pin::{NicPin, Pinnable, RegionPin};
pub use registration::{Holder, Registration};

/// Multiplying by it spreads a key over the high bits.
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

bitflags::bitflags! {
    /// What peers may do to a region, or what one did.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Rights: u8 {
        /// Reads, and atomics that fetch.
        const READ = 1;
        /// Writes, and atomics that may change the target.
        const WRITE = 2;
    }
}

impl Rights {
    /// No access.
    pub const NONE: Self = Self::empty();
}

/// Hears of each finished remote operation on a region. It must not call the [`Domain`] that holds it.
pub type Observer = Arc<dyn Fn(Rights) + Send + Sync>;

/// Memory that peers may reach.
#[derive(Clone, Default)]
pub struct Region {
    /// The ranges, which peers see laid end to end. One may be the whole address space.
    pub memory: Vec<Extent>,
    /// The address by which peers name the first byte.
    pub base: u64,
    /// What peers may do.
    pub rights: Rights,
    /// Who hears of what they did.
    pub observer: Option<Observer>,
    /// What a local peer needs for a [`MappedRegion`](crate::MappedRegion), if it may have one.
    pub mappable: Option<RemoteKey>,
}

/// What an access is checked against.
#[derive(Clone, Copy)]
struct Bounds {
    base: u64,
    len: usize,
    rights: Rights,
    /// A region over the whole address space holds the null pointer, but no memory lies there.
    starts_at_null: bool,
}

impl Bounds {
    /// The offset of the range in the region, if the access is allowed.
    #[inline(always)]
    fn admit(&self, address: u64, len: usize, need: Rights) -> Result<usize> {
        if !self.rights.contains(need) {
            return Err(Error::NotAllowed);
        }
        let offset = address.checked_sub(self.base).ok_or(Error::OutOfBounds)? as usize;
        let outside = offset > self.len || len > (self.len - offset).min(isize::MAX as usize);
        if outside || (self.starts_at_null && offset == 0 && len > 0) { Err(Error::OutOfBounds) } else { Ok(offset) }
    }
}

struct Registered {
    region: Region,
    bounds: Bounds,
    /// How often caches have looked it up, and whether one has copied it.
    uses: AtomicU32,
    cached: AtomicBool,
    handle: OwnHandle,
}

impl Registered {
    /// # Safety
    /// The buffer must be dropped while the region is still registered.
    #[inline]
    unsafe fn lend(&self, address: u64, len: usize, need: Rights) -> Result<Buffer> {
        let offset = self.bounds.admit(address, len, need)?;
        match self.region.memory[..] {
            // SAFETY: the range lies in the region, whose memory is valid while it is registered.
            [only] if only.place.is_host() => Ok(unsafe { Buffer::host(only.pointer().wrapping_add(offset), len) }),
            // SAFETY: as above.
            _ => unsafe { self.lend_pieces(offset, len) },
        }
    }

    /// # Safety
    /// As [`lend`](Self::lend).
    #[cold]
    unsafe fn lend_pieces(&self, offset: usize, len: usize) -> Result<Buffer> {
        let pieces: Vec<_> = Extent::slice(&self.region.memory, offset, len).collect();
        // SAFETY: the pieces lie in the region, whose memory is valid while it is registered.
        unsafe { Buffer::extents(&pieces) }
    }
}

/// One multiplication. Peers cannot provoke collisions, since only the owner picks the keys that are stored.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, key: u64) {
        let product = u128::from(self.0 ^ key) * u128::from(MIXER);
        self.0 = product as u64 ^ (product >> 64) as u64;
    }
}

type Table = HashMap<u64, Registered, BuildHasherDefault<KeyHasher>>;

#[derive(Default)]
struct Locked {
    /// Every access but a cached one holds the read lock, so taking the write lock waits for them.
    table: RwLock<Table>,
    caches: Mutex<cache::Caches>,
    holders: Mutex<Vec<std::sync::Weak<dyn Holder>>>,
}

/// The regions of a domain, by key. In the child of a `fork` it starts empty.
#[derive(Default)]
pub struct Domain {
    locked: PerProcess<Locked>,
    /// How many regions have an observer. Most domains have none, and skip a second look-up for each operation.
    observed: AtomicUsize,
    /// Likewise, how many can be mapped.
    mappable: AtomicUsize,
    /// How many [`RegionLoan`]s there are.
    loans: AtomicUsize,
}

impl Domain {
    /// Opens `region` to the peers that know `key`. It fails if a device's range is not where it says.
    ///
    /// # Safety
    /// Until the key is deregistered, each byte that a peer names must be valid for what the rights allow.
    pub unsafe fn register(&self, key: u64, mut region: Region) -> Result<()> {
        region.memory.retain(|extent| extent.len > 0);
        if region.memory.len() > 1 && region.memory.iter().any(|extent| extent.start == 0) {
            return Err(Error::Invalid("a segment of the region is null"));
        }
        region.memory.iter().filter(|extent| !extent.place.is_host()).try_for_each(|extent| extent.verify())?;
        let mut len = 0usize;
        for extent in &mut region.memory {
            // Callers say "everything from here" with the largest length.
            extent.len = extent.len.min(usize::MAX - extent.start);
            len = len.saturating_add(extent.len);
        }
        let starts_at_null = region.memory.first().is_some_and(|extent| extent.start == 0);
        let bounds = Bounds { base: region.base, len, rights: region.rights, starts_at_null };
        match self.write().entry(key) {
            Entry::Occupied(_) => Err(Error::KeyInUse),
            Entry::Vacant(slot) => {
                self.observed.fetch_add(region.observer.is_some().into(), Relaxed);
                self.mappable.fetch_add(region.mappable.is_some().into(), Relaxed);
                let ((uses, cached), handle) =
                    (Default::default(), OwnHandle(Registration::new(region.memory.clone())));
                slot.insert(Registered { region, bounds, uses, cached, handle });
                Ok(())
            }
        }
    }

    /// Closes the region under `key`, if there is one. When this returns, nobody touches its memory.
    /// The caller is inside no worker.
    pub fn deregister(&self, key: u64) {
        let mut table = self.write();
        let Some(removed) = table.remove(&key) else { return };
        if removed.cached.load(Relaxed) {
            cache::revoke(&lock(&self.locked.get().caches));
        }
        drop(table);
        self.recall_loans();
        self.observed.fetch_sub(removed.region.observer.is_some().into(), Relaxed);
        self.mappable.fetch_sub(removed.region.mappable.is_some().into(), Relaxed);
    }

    /// Replaces the observer of the region under `key`. NICs lose their keys to it, since they would not tell.
    pub fn set_observer(&self, key: u64, observer: Observer) -> Result<()> {
        let mut table = self.write();
        let found = table.get_mut(&key).ok_or(Error::WrongKey)?;
        let before = found.region.observer.replace(observer);
        if before.is_none() {
            found.handle = OwnHandle(Registration::new(found.region.memory.clone()));
        }
        self.observed.fetch_add(before.is_none().into(), Relaxed);
        Ok(())
    }

    /// Checks key, rights and bounds, then lends the range to `with`, which must not call this table.
    ///
    /// # Safety
    /// `with` must not move the buffer out, replace or lengthen it, and may write only memory that is writable. Any
    /// is for which [`Rights::WRITE`] was asked.
    #[inline]
    pub unsafe fn access<R>(
        &self,
        key: u64,
        address: u64,
        len: usize,
        need: Rights,
        with: impl FnOnce(&mut Buffer) -> R,
    ) -> Result<R> {
        let table = self.read();
        // SAFETY: the buffer is dropped before the lock, without which the region cannot be deregistered.
        let mut buffer = unsafe { table.get(&key).ok_or(Error::WrongKey)?.lend(address, len, need) }?;
        Ok(with(&mut buffer))
    }

    /// Whether any region can be mapped.
    #[inline]
    pub fn has_mappable(&self) -> bool {
        self.mappable.load(Relaxed) > 0
    }

    /// The [`Region::mappable`] of a region that has no observer, who would not hear of a copy.
    pub fn mappable(&self, key: u64) -> Option<RemoteKey> {
        self.read().get(&key).filter(|it| it.region.observer.is_none())?.region.mappable
    }

    /// Tells the region's observer of one finished remote operation.
    #[inline]
    pub fn observe(&self, key: u64, access: Rights) {
        if self.observed.load(Relaxed) > 0
            && let Some(observer) = self.read().get(&key).and_then(|it| it.region.observer.as_ref())
        {
            observer(access);
        }
    }

    #[inline]
    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.locked.get().table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.locked.get().table.write().unwrap_or_else(PoisonError::into_inner)
    }
}
