//! A range of a region that is held across calls, so that a device's copies overlap with a long transfer.

use std::sync::{Arc, Mutex, Weak};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::{lock, push_weak};

use super::{Domain, Rights};
use crate::{Buffer, Extent};

/// A device's hold on a range of a region.
pub trait NicPin: Send + Sync {
    /// Returns once the device no longer touches the range.
    fn end(&self);
}

/// Empty once the region is closed.
type Held = Mutex<Option<Buffer>>;

/// Closing the region ends the pin, after the copies that it has started.
pub struct RegionPin(Arc<Held>);

impl RegionPin {
    /// Lends the range to `with`, which must neither keep it nor call the table.
    pub fn with<R>(&self, with: impl FnOnce(&mut Buffer) -> R) -> Result<R> {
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

/// The NIC pins on one region.
#[derive(Default)]
pub(super) struct NicPins(Mutex<Vec<Weak<dyn NicPin>>>);

impl NicPins {
    fn add(&self, nic_pin: Weak<dyn NicPin>) {
        push_weak(&mut lock(&self.0), nic_pin);
    }
}

impl Drop for NicPins {
    fn drop(&mut self) {
        lock(&self.0).iter().filter_map(Weak::upgrade).for_each(|nic_pin| nic_pin.end());
    }
}

impl Domain {
    /// Checks key, rights and bounds, and pins the range if any of it is on a device.
    /// Host memory gains nothing from a pin, and gets none.
    pub fn region_pin(&self, key: u64, address: u64, len: usize, need: Rights) -> Result<Option<RegionPin>> {
        let table = self.read();
        let found = table.get(&key).ok_or(Error::WrongKey)?;
        // SAFETY: the buffer is dropped here, or at the latest with the region's NIC pins.
        let mut buffer = unsafe { found.lend(address, len, need) }?;
        if buffer.as_staged().is_none() {
            return Ok(None);
        }
        let held = Arc::new(Mutex::new(Some(buffer)));
        found.nic_pins.add(Arc::<Held>::downgrade(&held));
        Ok(Some(RegionPin(held)))
    }

    /// Checks key, rights and bounds, and lets `start` give the range to a network card. Says whether it did.
    pub fn lend_to_card(
        &self,
        key: u64,
        address: u64,
        len: usize,
        need: Rights,
        start: impl FnOnce(Extent) -> Option<Weak<dyn NicPin>>,
    ) -> bool {
        let table = self.read();
        let Some(found) = table.get(&key) else { return false };
        // SAFETY: the buffer is dropped here, and closing the region ends the NIC pin.
        let extent = unsafe { found.lend(address, len, need) }.ok().and_then(|buffer| buffer.as_extent(len));
        extent.and_then(start).map(|nic_pin| found.nic_pins.add(nic_pin)).is_some()
    }
}
