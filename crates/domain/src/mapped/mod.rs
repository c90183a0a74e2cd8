//! Memory that a domain allocates, and that local peers reach by loads and stores.

mod export;
mod message;
mod region;
mod store;

use std::sync::Arc;
use std::time::Duration;

use selvedge_base::error::{Error, Result};
use selvedge_base::system::pages::Pages;
pub use selvedge_base::system::pages::Spot;

use crate::{DeviceMemory, Domain, Extent};
use export::Export;
pub use region::{MappedRegion, RegionMemory};

/// How long an importer waits for an exporter that is stopped. After that it uses messages instead.
const PATIENCE: Duration = Duration::from_secs(5);

/// Memory of a domain's own. Dropping it cancels the operations that still use it.
pub struct Allocation {
    domain: Arc<Domain>,
    extent: Extent,
    export: Option<Export>,
    _backing: Backing,
}

#[expect(dead_code, reason = "each is held for its drop")]
enum Backing {
    Host(Pages),
    Device(DeviceMemory),
}

impl Allocation {
    /// `len` zero bytes on the host. With a `key`, local peers that have it may map them, and nothing checks what they do.
    ///
    /// # Safety
    /// Nothing may use a fixed spot.
    pub unsafe fn host(domain: &Arc<Domain>, len: usize, spot: Spot, key: Option<u64>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (export, pages) = match key.map(|key| unsafe { Export::new(key, len, spot) }) {
            Some(Ok((export, pages))) => (Some(export), pages),
            refused => {
                // SAFETY: the caller's promise.
                let pages = unsafe { Pages::private(len, spot) }.map_err(Error::system("allocate memory"))?;
                if let Some(Err(error)) = refused {
                    selvedge_base::fault!(
                        "local peers cannot map {len} new bytes, and reach them by messages: {error}"
                    );
                }
                (None, pages)
            }
        };
        let extent = Extent::host(pages.start().as_ptr(), len);
        Ok(Self { domain: domain.clone(), extent, export, _backing: Backing::Host(pages) })
    }

    /// Takes over memory on a device.
    pub fn device(domain: &Arc<Domain>, memory: DeviceMemory) -> Self {
        Self { domain: domain.clone(), extent: memory.extent(), export: None, _backing: Backing::Device(memory) }
    }

    /// Where it lies.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// What a local peer needs beside the key in order to map it, if it may.
    pub fn exporter(&self) -> Option<u64> {
        self.export.as_ref().map(Export::exporter)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.domain.abort(&|buffer| buffer.overlaps(self.extent));
    }
}

/// All that a peer needs to reach a region that is named by its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    /// The region's key in its domain.
    pub key: u64,
    /// The address of its first byte.
    pub start: u64,
    /// Its length.
    pub len: u64,
    /// Its [`Allocation::exporter`].
    pub exporter: Option<u64>,
}

/// A local peer's allocation, mapped here.
pub struct Mapping(Pages);

impl RemoteKey {
    /// Its form on the wire.
    pub fn to_bytes(self) -> [u8; 32] {
        zerocopy::transmute!([self.key, self.start, self.len, self.exporter.unwrap_or(0)].map(u64::to_le))
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        let words: [u64; 4] = zerocopy::transmute!(bytes);
        let [key, start, len, exporter] = words.map(u64::from_le);
        Self { key, start, len, exporter: (exporter != 0).then_some(exporter) }
    }

    /// Where a range starts in the region, if it lies in that.
    #[inline(always)]
    pub fn offset(&self, address: u64, len: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.start);
        (offset <= self.len && len as u64 <= self.len - offset).then_some(offset as usize)
    }

    /// Maps the region, if its owner is on this host and allows that.
    pub fn map(&self) -> Option<Mapping> {
        self.map_within(PATIENCE)
    }

    fn map_within(&self, patience: Duration) -> Option<Mapping> {
        let refused = |error: &std::io::Error| match error.raw_os_error() {
            // The owner is on another host, or has freed the memory.
            Some(libc::ECONNREFUSED | libc::ECONNRESET | libc::ENOKEY) => {}
            // Whoever is this impatient tries again.
            Some(libc::ETIMEDOUT) if patience < PATIENCE => {}
            _ => selvedge_base::fault!(
                "a local peer's memory at {:#x} is not mapped, and goes by messages: {error}",
                self.start
            ),
        };
        export::import(self.exporter?, self.key, self.len as usize, patience).inspect_err(refused).ok().map(Mapping)
    }
}

impl Mapping {
    /// The address here of the byte at an [offset](RemoteKey::offset).
    #[inline(always)]
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.0.start().as_ptr().wrapping_add(offset)
    }
}
