//! Memory that peers may reach.

use std::fmt;

use selvedge_domain::{Buffer, OpenRegion, RegionMemory};

use crate::{Endpoint, Key, Result, Rights, Sink};

/// A buffer that peers may read or write, given its [`key`](Self::key). Dropping it takes their access away.
///
/// Peers may change the bytes at any time, so they are reachable only by copying. A region keeps its endpoint open.
pub struct Region<B> {
    // It comes first, so that peers lose access before the buffer is freed.
    exposure: Exposure,
    buffer: B,
}

struct Exposure {
    _region: OpenRegion,
    _allocated: Option<RegionMemory>,
    endpoint: Endpoint,
    key: Key,
}

impl Endpoint {
    /// Lets the peers that are given the region's key do what `rights` allow.
    ///
    /// ```
    /// use selvedge::{Endpoint, Rights};
    ///
    /// let (owner, other) = (Endpoint::open()?, Endpoint::open()?);
    /// let region = owner.expose(vec![0; 8], Rights::READ | Rights::WRITE)?;
    ///
    /// let peer = other.connect(owner.address())?;
    /// other.write(peer, region.key(), 4, "edge").wait()?;
    /// assert_eq!(region.read(4, 4)?, b"edge");
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    pub fn expose<B: Sink>(&self, mut buffer: B, rights: Rights) -> Result<Region<B>> {
        let key = Key::random(buffer.size());
        let mut memory = Vec::new();
        buffer.extents_mut(0..key.size(), &mut memory);
        let region = selvedge_domain::Region { memory, rights, ..Default::default() };
        // SAFETY: the region keeps the buffer, and lets nobody look at it, until the key is deregistered.
        let region = unsafe { OpenRegion::new(&self.shared.regions, key.secret, region) }?;
        Ok(Region { exposure: Exposure { _region: region, _allocated: None, endpoint: self.clone(), key }, buffer })
    }

    /// As [`expose`](Self::expose), for `len` zero bytes that the region owns.
    ///
    /// If it has both rights, peers on this host map it. After the first, their reads and writes are plain copies,
    /// which need nothing of this process and do not wait for earlier messages.
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region<()>> {
        let (key, regions) = (Key::random(len), &self.shared.regions);
        let memory = RegionMemory::new(regions, len, rights, self.shared.allows_shm)?;
        // SAFETY: the exposure closes the region before it frees the memory.
        let region = unsafe { OpenRegion::new(regions, key.secret, memory.region(0)) }?;
        let exposure = Exposure { _region: region, _allocated: Some(memory), endpoint: self.clone(), key };
        Ok(Region { exposure, buffer: () })
    }
}

impl<B> Region<B> {
    /// What a peer needs in order to reach the region.
    pub fn key(&self) -> Key {
        self.exposure.key
    }

    /// Copies `len` bytes out, from `offset`. A large write by a peer may be seen half done.
    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.access(offset, len, |range| range.read_now(0, len, &mut bytes))?;
        Ok(bytes)
    }

    /// Copies `bytes` in, at `offset`. A large read by a peer may see it half done.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.access(offset, bytes.len(), |range| {
            range.write(0, bytes);
            range.settle_now()
        })
    }

    /// Takes the peers' access away, and gives the buffer back.
    pub fn into_inner(self) -> B {
        drop(self.exposure);
        self.buffer
    }

    fn access(&self, offset: usize, len: usize, with: impl FnOnce(&mut Buffer) -> Result<()>) -> Result<()> {
        let Exposure { endpoint, key, .. } = &self.exposure;
        // The session keeps out other threads, and the engine as it serves peers.
        let _session = endpoint.enter()?;
        endpoint.shared.regions.access(key.secret, offset as u64, len, Rights::NONE, with)?
    }
}

impl<B> fmt::Debug for Region<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Region").field("size", &self.key().size()).finish_non_exhaustive()
    }
}
