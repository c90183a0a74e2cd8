//! Finds room for any number of allocations in a few files, since each file costs a descriptor.
//!
//! No range is given out twice, so a peer that keeps a mapping never reaches a later allocation through it.

use std::io;
use std::sync::{Arc, Weak};

use rustix::fs::{self, Mode};
use rustix::io::Errno;
use rustix::param::page_size;
use selvedge_base::system::files;

use selvedge_base::system::pages::SharedFile;

/// Until there are this many files, each allocation has its own, so that a peer's mapping keeps no other alive.
const FILES_APART: usize = 16;
const FILES_MAX: usize = 128;
/// The length of a file that allocations share, within the file-size limit if that allows. Only touched pages cost.
const POOL_MIN: u64 = 1 << 30;
const POOL_MAX: u64 = 1 << 44;

/// Whole pages of a file.
#[derive(Clone)]
pub struct Range {
    pub file: Arc<SharedFile>,
    pub offset: usize,
    pub len: usize,
}

#[derive(Default)]
pub struct Store {
    files: Vec<Weak<SharedFile>>,
    /// The file that is being filled, and what is left of it.
    pool: Weak<SharedFile>,
    free: std::ops::Range<usize>,
}

impl Store {
    pub fn allocate(&mut self, len: usize) -> io::Result<Range> {
        let len = len.checked_next_multiple_of(page_size()).ok_or(Errno::NOMEM)?;
        self.files.retain(|file| file.strong_count() > 0);
        let pool_len = files::size_limit().clamp(POOL_MIN, POOL_MAX) as usize;
        if self.files.len() < FILES_APART || len > pool_len / 2 {
            return Ok(Range { file: self.create(len)?, offset: 0, len });
        }
        let file = match self.pool.upgrade().filter(|_| len <= self.free.len()) {
            Some(file) => file,
            None => {
                let file = self.create(pool_len)?;
                (self.pool, self.free) = (Arc::downgrade(&file), 0..pool_len);
                file
            }
        };
        let offset = self.free.start;
        self.free.start += len;
        Ok(Range { file, offset, len })
    }

    fn create(&mut self, len: usize) -> io::Result<Arc<SharedFile>> {
        if self.files.len() == FILES_MAX {
            return Err(Errno::MFILE.into());
        }
        let file = Arc::new(SharedFile::create("selvedge-memory", len)?);
        // Or the user's other processes could simply open it under /proc.
        fs::fchmod(&file.descriptor, Mode::empty())?;
        self.files.push(Arc::downgrade(&file));
        Ok(file)
    }
}
