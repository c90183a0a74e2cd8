//! A range of a region that is held across calls, so that a device's copies overlap with a long transfer.

use std::sync::{Arc, Mutex, Weak};

use selvedge_error::{Error, Result};
use selvedge_system::{lock, push_weak};

use super::{Regions, Rights};
use crate::{Buffer, Extent};

/// A device's hold on a range of a region.
pub trait Grip: Send + Sync {
    /// Returns once the device no longer touches the range.
    fn end(&self);
}

/// Empty once the region is closed.
type Held = Mutex<Option<Buffer>>;

/// Closing the region ends the lease, after the copies that it has started.
pub struct Lease(Arc<Held>);

impl Lease {
    /// Lends the range to `with`, which must neither keep it nor call the table.
    pub fn with<R>(&self, with: impl FnOnce(&mut Buffer) -> R) -> Result<R> {
        lock(&self.0).as_mut().map(with).ok_or(Error::WrongKey)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl Grip for Held {
    /// The buffer is dropped under the lock, so whoever comes second also waits for its copies.
    fn end(&self) {
        *lock(self) = None;
    }
}

/// The grips on one region.
#[derive(Default)]
pub(super) struct Grips(Mutex<Vec<Weak<dyn Grip>>>);

impl Grips {
    fn add(&self, grip: Weak<dyn Grip>) {
        push_weak(&mut lock(&self.0), grip);
    }
}

impl Drop for Grips {
    fn drop(&mut self) {
        lock(&self.0).iter().filter_map(Weak::upgrade).for_each(|grip| grip.end());
    }
}

impl Regions {
    /// Checks key, rights and bounds, and leases the range if any of it is on a device.
    /// Host memory gains nothing from a lease, and gets none.
    pub fn lease(&self, key: u64, address: u64, len: usize, need: Rights) -> Result<Option<Lease>> {
        let table = self.read();
        let found = table.get(&key).ok_or(Error::WrongKey)?;
        // SAFETY: the buffer is dropped here, or at the latest with the region's grips.
        let mut buffer = unsafe { found.lend(address, len, need) }?;
        if buffer.as_staged().is_none() {
            return Ok(None);
        }
        let held = Arc::new(Mutex::new(Some(buffer)));
        found.grips.add(Arc::<Held>::downgrade(&held));
        Ok(Some(Lease(held)))
    }

    /// Checks key, rights and bounds, and lets `start` give the range to a network card. Says whether it did.
    pub fn lend_to_card(
        &self,
        key: u64,
        address: u64,
        len: usize,
        need: Rights,
        start: impl FnOnce(Extent) -> Option<Weak<dyn Grip>>,
    ) -> bool {
        let table = self.read();
        let Some(found) = table.get(&key) else { return false };
        // SAFETY: the buffer is dropped here, and closing the region ends the grip.
        let extent = unsafe { found.lend(address, len, need) }.ok().and_then(|buffer| buffer.as_extent(len));
        extent.and_then(start).map(|grip| found.grips.add(grip)).is_some()
    }
}
