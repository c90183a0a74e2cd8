//! A range of a region that is held across calls, so that a device's copies overlap with a long transfer.

use std::sync::{Arc, Mutex, Weak};

use selvedge_error::{Error, Result};

use super::{Regions, Rights};
use crate::{Buffer, lock};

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
        end(&self.0);
    }
}

/// The buffer is dropped under the lock, so whoever comes second also waits for its copies.
fn end(held: &Held) {
    *lock(held) = None;
}

/// The leases on one region.
#[derive(Default)]
pub(super) struct Leases(Mutex<Vec<Weak<Held>>>);

impl Drop for Leases {
    fn drop(&mut self) {
        lock(&self.0).iter().filter_map(Weak::upgrade).for_each(|held| end(&held));
    }
}

impl Regions {
    /// Checks key, rights and bounds, and leases the range if any of it is on a device.
    /// Host memory gains nothing from a lease, and gets none.
    pub fn lease(&self, key: u64, address: u64, len: usize, need: Rights) -> Result<Option<Lease>> {
        let table = self.read();
        let found = table.get(&key).ok_or(Error::WrongKey)?;
        // SAFETY: the buffer is dropped here, or at the latest with the region's leases.
        let mut buffer = unsafe { found.lend(address, len, need) }?;
        if buffer.as_staged().is_none() {
            return Ok(None);
        }
        let held = Arc::new(Mutex::new(Some(buffer)));
        let mut leases = lock(&found.leases.0);
        leases.retain(|lease| lease.strong_count() > 0);
        leases.push(Arc::downgrade(&held));
        Ok(Some(Lease(held)))
    }
}
