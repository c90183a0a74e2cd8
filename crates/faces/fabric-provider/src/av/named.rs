//! The file through which processes share a named address vector.
//!
//! It holds a count of changes and one of entries, then one address for each entry, with zeros for a hole. It is read
//! and written, never mapped, so a full `/dev/shm` is an error and not a signal. Each user holds a shared `flock`: the
//! last removes the file, and one that nobody holds was left by a killed process and counts as empty.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::abi::*;
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use selvedge_worker::{ADDRESS_LEN, Address, Error};

use super::contents::Contents;
use super::table::Table;
use crate::call::*;

const HEADER_LEN: usize = size_of::<[u64; 2]>();

pub struct NamedFile {
    file: File,
    contents: Contents,
    path: PathBuf,
    read_only: bool,
    /// The count of changes that our table reflects.
    seen: AtomicU64,
    /// A child's copy of the lock is the parent's lock, so a child leaves it alone.
    opener: u32,
}

/// Keeps other processes from changing the file, or reading half of a change.
pub struct Exclusive<'a>(&'a NamedFile);

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        let _ = fcntl_lock(&self.0.file, FlockOperation::Unlock);
    }
}

impl Exclusive<'_> {
    pub fn store(self, index: usize, address: Option<Address>) -> Result {
        let NamedFile { file, contents, seen, .. } = self.0;
        let bytes = address.map_or([0; ADDRESS_LEN], |address| address.to_bytes());
        let changes = seen.load(Relaxed) + 1;
        let header = |[_, entries]: [u64; 2]| [changes, entries.max(index as u64 + 1)].map(u64::to_ne_bytes);
        contents
            .write(file, &bytes, HEADER_LEN + index * ADDRESS_LEN)
            .and_then(|()| contents.write(file, header(self.0.header()?).as_flattened(), 0))
            .map_err(Error::system("writing a named address vector"))?;
        seen.store(changes, Relaxed);
        Ok(())
    }
}

impl NamedFile {
    pub fn open(name: &str, read_only: bool) -> Result<Self> {
        if name.is_empty() || name.contains('/') {
            return refuse(FI_EINVAL, "the name of an address vector is empty or has a slash");
        }
        let user = rustix::process::geteuid().as_raw();
        let path = PathBuf::from(format!("/dev/shm/selvedge-av-{user}-{name}"));
        let failed = Error::system::<io::Error>("opening a named address vector");
        let mut options = File::options();
        options.read(true).write(true).create(!read_only).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        loop {
            let file = options.open(&path).map_err(&failed)?;
            if file.metadata().map_err(&failed)?.uid() != user {
                return refuse(FI_EACCES, "the named address vector belongs to another user");
            }
            let (contents, seen, opener) = (Contents::IN_FILE, AtomicU64::new(0), std::process::id());
            let mut named = Self { file, contents, path: path.clone(), read_only, seen, opener };
            if let Some(contents) = named.join().map_err(&failed)? {
                named.contents = contents;
                return Ok(named);
            }
        }
    }

    /// Becomes a user of the file. Nothing means that the last user has just removed it.
    fn join(&self) -> io::Result<Option<Contents>> {
        let _exclusive = self.exclusive()?;
        if self.file.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        let contents = match self.file.try_lock() {
            Ok(()) if self.read_only => return Err(io::Error::from_raw_os_error(libc::ENOENT)),
            Ok(()) => Contents::create(&self.file)?,
            Err(_) => Contents::open(&self.file)?,
        };
        rustix::io::retry_on_intr(|| flock(&self.file, FlockOperation::LockShared))?;
        Ok(Some(contents))
    }

    fn exclusive(&self) -> io::Result<Exclusive<'_>> {
        rustix::io::retry_on_intr(|| fcntl_lock(&self.file, FlockOperation::LockExclusive))?;
        Ok(Exclusive(self))
    }

    /// The counts of changes and of entries.
    fn header(&self) -> io::Result<[u64; 2]> {
        let mut header = [[0; 8]; 2];
        self.contents.read(&self.file, header.as_flattened_mut(), 0).map(|()| header.map(u64::from_ne_bytes))
    }

    /// Brings `table` up to date.
    pub fn load(&self, table: &mut Table) -> io::Result<()> {
        if self.header()?[0] == self.seen.load(Relaxed) { Ok(()) } else { self.lock_and_load(table).map(drop) }
    }

    /// Brings `table` up to date, and keeps it so for one change.
    pub fn writer(&self, table: &mut Table) -> Result<Exclusive<'_>> {
        if self.read_only {
            return refuse(FI_EPERM, "the address vector was opened only for reading");
        }
        Ok(self.lock_and_load(table).map_err(Error::system("reading a named address vector"))?)
    }

    fn lock_and_load(&self, table: &mut Table) -> io::Result<Exclusive<'_>> {
        let exclusive = self.exclusive()?;
        let [changes, entries] = self.header()?;
        if changes != self.seen.load(Relaxed) {
            // If each change has added an entry, the entries that we have are still right.
            let added = (entries as usize).saturating_sub(table.len());
            let first = if changes.wrapping_sub(self.seen.load(Relaxed)) == added as u64 { table.len() } else { 0 };
            let mut bytes = vec![0; (entries as usize).saturating_sub(first) * ADDRESS_LEN];
            self.contents.read(&self.file, &mut bytes, HEADER_LEN + first * ADDRESS_LEN)?;
            for (index, stored) in (first..).zip(bytes.chunks_exact(ADDRESS_LEN)) {
                let address = Address::from_bytes(stored).ok();
                if index == table.len() || table.get(index) != address {
                    table.set(index, address);
                }
            }
            self.seen.store(changes, Relaxed);
        }
        Ok(exclusive)
    }
}

impl Drop for NamedFile {
    fn drop(&mut self) {
        if self.opener == std::process::id()
            && let Ok(_exclusive) = self.exclusive()
            && self.file.try_lock().is_ok()
            && self.file.metadata().is_ok_and(|file| file.nlink() > 0)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}
