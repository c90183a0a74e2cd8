//! Shared memory that has no name and cannot shrink, so there is nothing to clean up and no `SIGBUS`.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use selvedge_error::{Error, Result};
use selvedge_system::process::{self, Descriptor};

/// A file of `len` zero bytes, whose length nobody can change.
pub fn sealed_file(name: &str, len: usize) -> rustix::io::Result<OwnedFd> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    life: u32,
}

// SAFETY: it only owns the range. Those who use the memory say why that is sound.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory, and the descriptor with which a peer maps it.
    pub fn create(name: &str, len: usize) -> Result<(Self, Descriptor)> {
        let file = Descriptor::open(|| sealed_file(name, len)).map_err(Error::system("making shared memory"))?;
        Ok((Self::open(&file, len)?, file))
    }

    pub fn open(file: &Descriptor, len: usize) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || fs::fstat(file).map(|stat| stat.st_size as usize) != Ok(len) {
            return Err(Error::Malformed("shared memory is unsealed or has the wrong size"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free range. A child of `fork` never touches it.
        let start = unsafe {
            let start = mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0);
            start.inspect(|&start| _ = mm::madvise(start, len, mm::Advice::LinuxDontFork))
        };
        let start = NonNull::new(start.map_err(Error::system("mapping shared memory"))?.cast());
        Ok(Self { start: start.ok_or(Error::OutOfMemory)?, len, life: process::life() })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.life == process::life() {
            // SAFETY: the range is ours, and nothing that points into it is used again.
            _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
