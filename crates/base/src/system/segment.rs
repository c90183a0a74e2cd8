//! System V shared memory, for where a file-size limit rules out a `memfd`.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::param::page_size;

use crate::system::random;

/// Zeroed memory that any process of this user can attach by its name. It goes with the last mapping of any of it.
pub struct Segment {
    start: NonNull<u8>,
    /// Without the last page, which holds a random token. The same id is another segment in another IPC namespace.
    len: usize,
    id: libc::c_int,
}

// SAFETY: it only owns the range. Those who use the memory say why that is sound.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// A segment of at least `len` bytes.
    pub fn create(len: usize) -> io::Result<Self> {
        let too_long = || io::Error::from_raw_os_error(libc::ENOMEM);
        let size = len.checked_next_multiple_of(page_size()).and_then(|len| len.checked_add(page_size()));
        let (size, token) = (size.ok_or_else(too_long)?, random::<u32>().map_err(io::Error::other)?);
        // SAFETY: it touches no memory.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, size, 0o600 | libc::SHM_NORESERVE) };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        let segment = Self::attach(id);
        // SAFETY: it touches no memory. Linux lets others attach a removed segment for as long as it exists.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        segment.inspect(|segment| segment.token().store(token.max(1), Relaxed))
    }

    /// Attaches the segment with this [`name`](Self::name). It gives `EIDRM` if there is none.
    pub fn open(name: u64) -> io::Result<Self> {
        match Self::attach((name >> u32::BITS) as libc::c_int) {
            Ok(segment) if segment.name() == name => Ok(segment),
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(error),
            _ => Err(io::Error::from_raw_os_error(libc::EIDRM)),
        }
    }

    fn attach(id: libc::c_int) -> io::Result<Self> {
        // SAFETY: the kernel picks a free range, and any bytes are a valid status.
        unsafe {
            let start = libc::shmat(id, ptr::null(), 0);
            let start = NonNull::new(start.cast::<u8>()).filter(|start| start.addr().get() != usize::MAX);
            let (start, mut status) = (start.ok_or_else(io::Error::last_os_error)?, std::mem::zeroed());
            let known = libc::shmctl(id, libc::IPC_STAT, &mut status) == 0;
            if !known || status.shm_perm.cuid != libc::geteuid() || !status.shm_segsz.is_multiple_of(page_size()) {
                libc::shmdt(start.as_ptr().cast());
                return Err(io::Error::from_raw_os_error(libc::EIDRM));
            }
            Ok(Self { start, len: status.shm_segsz - page_size(), id })
        }
    }

    fn token(&self) -> &AtomicU32 {
        // SAFETY: the last page is mapped while `self` lives.
        unsafe { self.start.add(self.len).cast().as_ref() }
    }

    /// A number that is neither zero nor above `i64::MAX`.
    pub fn name(&self) -> u64 {
        (self.id as u64) << u32::BITS | u64::from(self.token().load(Relaxed))
    }

    /// Its bytes.
    pub fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: the range is ours. `shmdt` could also take other mappings of the segment.
        _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len + page_size()) };
    }
}
