//! Where the bytes of a named address vector lie: in its file, or in a segment if a file-size limit is in the way.
//!
//! The first user chooses. A file that stands for a segment stays empty, is marked as executable, and has the
//! segment's name as its time of change.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use rustix::fs::{Timespec, Timestamps, futimens};
use selvedge_base::system::{Segment, files};

/// Room for about four million entries. Only touched pages cost.
const SEGMENT_LEN: usize = 256 << 20;
const PLAIN: u32 = 0o600;
const STANDS_FOR_SEGMENT: u32 = 0o100;

pub struct Contents(Option<Segment>);

impl Contents {
    pub const IN_FILE: Self = Self(None);

    /// Makes the vector empty.
    pub fn create(file: &File) -> io::Result<Self> {
        file.set_len(0)?;
        if files::size_limit() >= SEGMENT_LEN as u64 {
            return file.set_permissions(Permissions::from_mode(PLAIN)).map(|()| Self::IN_FILE);
        }
        let segment = Segment::create(SEGMENT_LEN)?;
        let name = Timespec { tv_sec: segment.name() as i64, tv_nsec: 0 };
        futimens(file, &Timestamps { last_access: name, last_modification: name })?;
        file.set_permissions(Permissions::from_mode(PLAIN | STANDS_FOR_SEGMENT))?;
        Ok(Self(Some(segment)))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        let status = file.metadata()?;
        (status.mode() & STANDS_FOR_SEGMENT != 0).then(|| Segment::open(status.mtime() as u64)).transpose().map(Self)
    }

    /// Fills `bytes`, or as many of them as have been written.
    pub fn read(&self, file: &File, bytes: &mut [u8], offset: usize) -> io::Result<()> {
        let Some(segment) = &self.0 else {
            return match file.read_exact_at(bytes, offset as u64) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                result => result,
            };
        };
        // SAFETY: the range lies in the segment.
        unsafe { selvedge_domain::get(range(segment, offset, bytes.len())?, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    pub fn write(&self, file: &File, bytes: &[u8], offset: usize) -> io::Result<()> {
        let Some(segment) = &self.0 else { return files::without_signals(|| file.write_all_at(bytes, offset as u64)) };
        // SAFETY: the range lies in the segment.
        unsafe { selvedge_domain::put(bytes.as_ptr(), range(segment, offset, bytes.len())?, bytes.len()) };
        Ok(())
    }
}

fn range(segment: &Segment, offset: usize, len: usize) -> io::Result<*mut u8> {
    let memory = segment.memory();
    let fits = offset.checked_add(len).is_some_and(|end| end <= memory.len());
    fits.then(|| memory.as_ptr().cast::<u8>().wrapping_add(offset)).ok_or(io::Error::from_raw_os_error(libc::EFBIG))
}
