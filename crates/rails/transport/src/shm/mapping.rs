//! The shared memory of rings and doorbells, which the child of a `fork` does not get.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rustix::mm;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::process::{self, Descriptor};

use selvedge_base::system::pages::{Pages, SharedFile, Spot};

pub const PAGE: usize = 4096;

pub struct Mapping {
    pages: ManuallyDrop<Pages>,
    life: u32,
}

// SAFETY: it only owns the range. Those who use the memory say why that is sound.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory, and the descriptor with which a peer maps it while we do.
    pub fn create(name: &str, len: usize) -> Result<(Self, Descriptor)> {
        let file = SharedFile::create(name, len).map_err(Error::system("making shared memory"))?;
        Ok((Self::open(&file.descriptor, len)?, file.descriptor))
    }

    pub fn open(file: &Descriptor, len: usize) -> Result<Self> {
        // SAFETY: the kernel picks a free range.
        let pages = match unsafe { Pages::shared(file, 0, len, Spot::ANYWHERE) } {
            // SAFETY: as above. The peer has left, and its socket says so once its frames have been delivered.
            Err(error) if error.raw_os_error() == Some(libc::EIDRM) => unsafe { Pages::private(len, Spot::ANYWHERE) },
            pages => pages,
        };
        let pages = pages.map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) => Error::Malformed("shared memory is unsealed or has the wrong size"),
            Some(libc::EXDEV) => Error::Unreachable("it has a file-size limit, and is in another IPC namespace"),
            _ => Error::system("mapping shared memory")(error),
        })?;
        // SAFETY: a child of `fork` never touches it.
        _ = unsafe { mm::madvise(pages.start().as_ptr().cast(), len, mm::Advice::LinuxDontFork) };
        Ok(Self { pages: ManuallyDrop::new(pages), life: process::life() })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.pages.start()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.life == process::life() {
            // SAFETY: nothing that points into the pages is used again.
            unsafe { ManuallyDrop::drop(&mut self.pages) };
        }
    }
}
