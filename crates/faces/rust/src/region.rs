//! Memory that peers may reach.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use selvedge_domain::{Buffer, Extent, OpenRegion, RegionMemory};

use crate::{Endpoint, Error, Key, RegionPart, Result, Rights, Sink};

/// A buffer that peers may read or write, given its [`key`](Self::key). Dropping it takes their access away.
///
/// Peers may change the bytes at any time, so they are reachable only by copying. A region keeps its endpoint open.
pub struct Region<B> {
    // It comes first, so that peers lose access before the buffer is freed.
    exposure: Exposure,
    /// Nothing locks it. It lets threads share a buffer that they never look at.
    buffer: Arc<Mutex<B>>,
}

struct Exposure {
    _region: OpenRegion,
    allocated: Option<Allocated>,
    memory: Vec<Extent>,
    endpoint: Endpoint,
    key: Key,
}

/// The memory that a region owns. It is empty only while it is dropped.
struct Allocated(Option<Arc<Keeper>>);

/// Keeps that memory for the parts that outlive their region.
struct Keeper(Option<RegionMemory>);

impl Allocated {
    fn new(memory: RegionMemory) -> Self {
        Self(Some(Arc::new(Keeper(Some(memory)))))
    }

    fn keeper(&self) -> Arc<dyn Send + Sync> {
        self.0.clone().expect("it is not being dropped")
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        let keeper = self.0.take();
        if let Some(Keeper(Some(memory))) = keeper.as_deref() {
            memory.close();
        }
        drop(keeper.and_then(Arc::into_inner).and_then(|mut keeper| keeper.0.take()));
    }
}

impl Drop for Keeper {
    /// A dropped operation's buffer goes inside its endpoint, and to free this memory enters that.
    fn drop(&mut self) {
        if let Some(memory) = self.0.take() {
            _ = std::thread::Builder::new().name("selvedge-free".into()).spawn(move || drop(memory));
        }
    }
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
        let key = Key::random(buffer.size())?;
        let mut memory = Vec::new();
        buffer.extents_mut(0..key.size(), &mut memory);
        let region = selvedge_domain::Region { memory: memory.clone(), rights, ..Default::default() };
        // SAFETY: the region keeps the buffer, and lets nobody look at it, until the key is deregistered.
        let region = unsafe { OpenRegion::new(&self.shared.regions, key.secret, region) }?;
        let exposure = Exposure { _region: region, allocated: None, memory, endpoint: self.clone(), key };
        Ok(Region { exposure, buffer: Arc::new(Mutex::new(buffer)) })
    }

    /// As [`expose`](Self::expose), for `len` zero bytes that the region owns.
    ///
    /// If it has both rights, peers on this host map it. After the first, their reads and writes are plain copies,
    /// which need nothing of this process and do not wait for earlier messages.
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region<()>> {
        let (key, regions) = (Key::random(len)?, &self.shared.regions);
        let memory = RegionMemory::new(regions, len, rights, self.shared.allows_shm)?;
        // SAFETY: the exposure closes the region before it frees the memory.
        let region = unsafe { OpenRegion::new(regions, key.secret, memory.region(0)) }?;
        let (memory, allocated) = (vec![memory.extent()], Some(Allocated::new(memory)));
        let exposure = Exposure { _region: region, allocated, memory, endpoint: self.clone(), key };
        Ok(Region { exposure, buffer: Arc::default() })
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
        // SAFETY: it leaves the buffer where it is.
        unsafe { self.access(offset, len, |range| range.read_now(0, len, &mut bytes)) }?;
        Ok(bytes)
    }

    /// Copies `bytes` in, at `offset`. A large read by a peer may see it half done.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let write = |range: &mut Buffer| {
            range.write(0, bytes);
            range.settle_now()
        };
        // SAFETY: as in `read`.
        unsafe { self.access(offset, bytes.len(), write) }
    }

    /// One range, as the buffer of an operation.
    pub fn part(&self, range: Range<usize>) -> Result<RegionPart>
    where
        B: Send + 'static,
    {
        self.parts([range])
    }

    /// Many ranges, laid end to end, as the buffer of one operation. With a batch, pages are scattered at both ends.
    pub fn parts(&self, ranges: impl IntoIterator<Item = Range<usize>>) -> Result<RegionPart>
    where
        B: Send + 'static,
    {
        let (Exposure { memory, key, allocated, .. }, mut extents) = (&self.exposure, Vec::new());
        for range in ranges {
            if range.start > range.end || range.end > key.size() {
                return Err(Error::Invalid("the range lies outside the region"));
            }
            extents.extend(Extent::slice(memory, range.start, range.len()));
        }
        Ok(RegionPart::new(extents, allocated.as_ref().map_or_else(|| self.buffer.clone() as _, Allocated::keeper)))
    }

    /// Takes the peers' access away, and gives the buffer back.
    ///
    /// # Panics
    /// If a [`RegionPart`] of it is left.
    pub fn into_inner(self) -> B {
        drop(self.exposure);
        let buffer = Arc::into_inner(self.buffer).expect("a part of the region is still in use");
        buffer.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// `with` must not move the buffer out, replace or lengthen it.
    unsafe fn access(&self, offset: usize, len: usize, with: impl FnOnce(&mut Buffer) -> Result<()>) -> Result<()> {
        let Exposure { endpoint, key, .. } = &self.exposure;
        // The session keeps out other threads, and the engine as it serves peers.
        let _session = endpoint.enter()?;
        // SAFETY: the caller's promise. The memory of every region here is writable, whatever peers may do.
        unsafe { endpoint.shared.regions.access(key.secret, offset as u64, len, Rights::NONE, with) }?
    }
}

impl<B> fmt::Debug for Region<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Region").field("size", &self.key().size()).finish_non_exhaustive()
    }
}
