//! The target's side of writes, reads and atomics.

mod device;
pub mod nic;
pub mod ranges;
pub mod read;
mod report;
mod serve;
mod write;

use std::ops::Range;
use std::sync::Arc;

use selvedge_base::error::Error;
use selvedge_domain::{Domain, RegionCache};

use crate::access::report::ServedParts;
use crate::access::write::OpenWrite;

/// What an engine needs to serve them.
pub struct Server {
    regions: RegionCache,
    /// What a short read or an atomic has fetched.
    scratch: Vec<u8>,
    /// Whether it has moved some of a long access since that was last asked.
    pub has_served: bool,
}

impl Server {
    pub fn new(regions: Arc<Domain>) -> Self {
        Self { regions: RegionCache::new(regions), scratch: Vec::new(), has_served: false }
    }

    pub fn regions(&mut self) -> &mut RegionCache {
        &mut self.regions
    }
}

/// The accesses that one link is bringing.
#[derive(Default)]
pub struct Serving {
    open_write: Option<Box<OpenWrite>>,
    /// Those of the last batch of writes, and of reads.
    parts: [Option<Box<ServedParts>>; 2],
}

impl Serving {
    /// Whether the open write is one that a NIC is to serve.
    #[inline]
    pub fn has_nic_write(&self) -> bool {
        self.open_write.as_ref().is_some_and(|write| write.nic.is_used())
    }

    pub fn has_open_write(&self) -> bool {
        self.open_write.is_some()
    }

    /// Whether a device is copying the open write.
    #[inline]
    pub fn is_pulling(&self) -> bool {
        self.open_write.as_ref().is_some_and(|write| write.pulling.is_some())
    }

    /// The range of the open write that is still to come as frames.
    pub fn expected(&self) -> Option<Range<usize>> {
        let write = self.open_write.as_ref().filter(|write| !write.nic.is_used() && write.pulling.is_none())?;
        Some(write.ranges.done()..write.ranges.len())
    }

    /// Makes the rest of the open write miss its target, because we close the link.
    pub fn fail_open_write(&mut self) {
        if let Some(write) = &mut self.open_write {
            write.ranges.fail_rest(Error::PeerClosed);
        }
    }

    /// Forgets the open write, which its sender has given up.
    pub fn abandon_open_write(&mut self) {
        self.open_write = None;
    }
}
