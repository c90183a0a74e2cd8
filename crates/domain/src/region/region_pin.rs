//! Ranges of a region that a device or a NIC holds across calls.

use std::sync::{Arc, Mutex};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::lock;

use super::{Domain, Registration, Rights};
use crate::{Buffer, Extent};

/// A device's hold on a range of a region.
pub trait NicPin: Send + Sync {
    /// Returns once the device no longer touches the range.
    fn end(&self);
}

/// Empty once the region is closed.
type Held = Mutex<Option<Buffer>>;

/// Closing any of its regions ends the pin, after the copies that it has started.
pub struct RegionPin(Arc<Held>);

impl RegionPin {
    /// Whether all its regions are.
    pub fn is_open(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// Lends the range to `with`, which must not call the table.
    ///
    /// # Safety
    /// As [`Domain::access`].
    pub unsafe fn with<R>(&self, with: impl FnOnce(&mut Buffer) -> R) -> Result<R> {
        lock(&self.0).as_mut().map(with).ok_or(Error::WrongKey)
    }
}

impl Drop for RegionPin {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl NicPin for Held {
    /// The buffer is dropped under the lock, so whoever comes second also waits for its copies.
    fn end(&self) {
        *lock(self) = None;
    }
}

/// A region that a peer's NIC may reach by itself.
pub struct Pinnable {
    /// All of it.
    pub memory: Extent,
    /// As [`Region::base`](super::Region::base).
    pub base: u64,
    /// What peers may do.
    pub rights: Rights,
    /// It ends when the region is closed.
    pub handle: Registration,
}

/// A region's own handle, which ends with it whoever has a clone.
pub(super) struct OwnHandle(pub Registration);

impl Drop for OwnHandle {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl Domain {
    /// Checks key, rights and bounds of each range, and pins them, end to end, if each is on a device.
    /// Host memory gains nothing from a pin, and gets none.
    pub fn region_pin(
        &self,
        ranges: impl IntoIterator<Item = (u64, u64, usize)>,
        need: Rights,
    ) -> Result<Option<RegionPin>> {
        let (table, mut whole, mut keys) = (self.read(), Buffer::default(), Vec::new());
        for (key, address, len) in ranges {
            // SAFETY: the buffer is dropped here, or at the latest with the region's NIC pins.
            let buffer = unsafe { table.get(&key).ok_or(Error::WrongKey)?.lend(address, len, need) }?;
            if !buffer.is_on_device() {
                return Ok(None);
            }
            whole.append(buffer);
            keys.push(key);
        }
        let held = Arc::new(Mutex::new(Some(whole)));
        keys.dedup();
        keys.iter().for_each(|key| _ = table[key].handle.0.keep(Arc::<Held>::downgrade(&held)));
        Ok(Some(RegionPin(held)))
    }

    /// Checks key, rights and bounds. A NIC may use the range under a pin that the handle [keeps](Registration::keep).
    pub fn lend_to_nic(&self, key: u64, address: u64, len: usize, need: Rights) -> Option<(Extent, Registration)> {
        let table = self.read();
        let found = table.get(&key)?;
        // SAFETY: the buffer is dropped before the lock.
        let memory = unsafe { found.lend(address, len, need) }.ok()?.as_extent(len)?;
        Some((memory, found.handle.0.clone()))
    }

    /// The region under `key`, if it is one range and has no observer, who would not hear of a NIC's access.
    pub fn pinnable(&self, key: u64) -> Option<Pinnable> {
        let table = self.read();
        let found = table.get(&key).filter(|it| it.region.observer.is_none())?;
        let (&[memory], base, rights) = (&found.region.memory[..], found.region.base, found.region.rights) else {
            return None;
        };
        Some(Pinnable { memory, base, rights, handle: found.handle.0.clone() })
    }
}
