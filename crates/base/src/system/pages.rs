//! Shared memory that has no name and cannot shrink, so there is nothing to clean up and no `SIGBUS`.
//!
//! It is a sealed `memfd`. A file-size limit applies to those too, and then the memory is a System V segment. Its
//! descriptor is an empty file, whose position is the segment's name, and whose time of change is its IPC namespace.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};

use crate::system::process::Descriptor;
use crate::system::{Segment, files};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom, Timespec, Timestamps};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct SharedFile {
    pub descriptor: Descriptor,
    /// The memory lasts only while this or a mapping does.
    segment: Option<Segment>,
}

impl SharedFile {
    /// `len` zero bytes.
    pub fn create(name: &str, len: usize) -> io::Result<Self> {
        let descriptor = Descriptor::open(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        let segment = match files::without_signals(|| retry_on_intr(|| fs::ftruncate(&descriptor, len as u64))) {
            Ok(()) => None,
            Err(Errno::FBIG) => Some(Segment::create(len)?),
            Err(error) => return Err(error.into()),
        };
        if let Some(segment) = &segment {
            fs::seek(&descriptor, SeekFrom::Start(segment.name()))?;
            let namespace = Timespec { tv_sec: ipc_namespace(), tv_nsec: 0 };
            fs::futimens(&descriptor, &Timestamps { last_access: namespace, last_modification: namespace })?;
        }
        fs::fcntl_add_seals(&descriptor, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self { descriptor, segment })
    }

    /// Gives whole pages back to the system, whoever maps them. They read as zeros from then on.
    pub fn discard(&self, offset: usize, len: usize) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        _ = match &self.segment {
            None => retry_on_intr(|| fs::fallocate(&self.descriptor, hole, offset as u64, len as u64)),
            // SAFETY: the range lies in the segment, of which we make no references.
            Some(segment) if offset + len <= segment.memory().len() => unsafe {
                mm::madvise(segment.memory().as_ptr().byte_add(offset).cast(), len, mm::Advice::LinuxRemove)
            },
            Some(_) => Ok(()),
        };
    }
}

/// Where to put pages.
#[derive(Clone, Copy)]
pub struct Spot {
    pub address: *mut u8,
    /// Whether the address is more than a hint.
    pub fixed: bool,
}

impl Spot {
    pub const ANYWHERE: Self = Self { address: ptr::null_mut(), fixed: false };

    fn flags(self) -> MapFlags {
        if self.fixed { MapFlags::FIXED } else { MapFlags::empty() }
    }
}

/// Readable and writable pages, unmapped on drop.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its mapping, and gives out only the address.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps private memory.
    ///
    /// # Safety
    /// Nothing may use what lies at a fixed spot, since it is replaced.
    pub unsafe fn private(len: usize, spot: Spot) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        Self::at(
            unsafe { mm::mmap_anonymous(spot.address.cast(), len, ACCESS, MapFlags::PRIVATE | spot.flags()) }?,
            len,
        )
    }

    /// Maps a range of a [`SharedFile`], which may be a peer's. It gives `PERM` unless the range is there for good,
    /// and `IDRM` for a segment that everybody has let go of.
    ///
    /// # Safety
    /// As [`private`](Self::private).
    pub unsafe fn shared(file: impl AsFd, offset: usize, len: usize, spot: Spot) -> io::Result<Self> {
        let file = file.as_fd();
        let (size, segment) = inspect(file)?;
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(Errno::PERM.into());
        }
        let to = spot.address.cast();
        // SAFETY: the caller's promise. Remapping a length of zero makes a second mapping, and leaves the first.
        let start = unsafe {
            match segment.as_ref().map(|segment| segment.memory().as_ptr().byte_add(offset).cast()) {
                None => mm::mmap(to, len, ACCESS, MapFlags::SHARED | spot.flags(), file, offset as u64),
                Some(from) if spot.fixed => mm::mremap_fixed(from, 0, len, MremapFlags::MAYMOVE, to),
                Some(from) => mm::mremap(from, 0, len, MremapFlags::MAYMOVE),
            }
        };
        Self::at(start?, len)
    }

    /// The first byte.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn at(start: *mut std::ffi::c_void, len: usize) -> io::Result<Self> {
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::FAULT)?, len })
    }
}

/// The length of the memory behind a descriptor, and its segment if it is one.
fn inspect(file: BorrowedFd) -> io::Result<(usize, Option<Segment>)> {
    if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(Errno::PERM.into());
    }
    let status = fs::fstat(file)?;
    match (status.st_size as usize, fs::tell(file)?) {
        (0, 1..) if status.st_mtime != ipc_namespace() => Err(Errno::XDEV.into()),
        (0, name @ 1..) => Segment::open(name).map(|segment| (segment.memory().len(), Some(segment))),
        (size, _) => Ok((size, None)),
    }
}

fn ipc_namespace() -> i64 {
    fs::stat("/proc/self/ns/ipc").map_or(0, |status| status.st_ino as i64)
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
