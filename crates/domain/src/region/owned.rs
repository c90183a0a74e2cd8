//! A region that is open for as long as a face's handle lives.

use std::sync::Arc;

use selvedge_base::error::Result;

use super::{Domain, Region};

/// Once it is dropped, no peer touches the region's memory.
pub struct OpenRegion {
    domain: Arc<Domain>,
    key: u64,
}

impl OpenRegion {
    /// # Safety
    /// As [`Domain::register`], until the result is dropped.
    pub unsafe fn new(domain: &Arc<Domain>, key: u64, region: Region) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { domain.register(key, region) }.map(|()| Self { domain: domain.clone(), key })
    }

    /// The key by which peers name it.
    pub fn key(&self) -> u64 {
        self.key
    }
}

impl Drop for OpenRegion {
    fn drop(&mut self) {
        self.domain.deregister(self.key);
    }
}
