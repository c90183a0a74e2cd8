//! Memory that local peers can map.
//!
//! Each allocation is a sealed memfd, so nothing is left behind and nobody can shrink it under a mapping. One thread
//! sleeps on an abstract socket with a random name, and hands a descriptor to whoever sends it the allocation's key.
//! The request carries the socket to answer on, so a borrower hears at once if the lender dies, unless a child
//! of that process lives on.

use std::collections::HashMap;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{self, Mode, SealFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use selvedge_system::{lock, random, spawn_without_signals};

use super::mapping::sealed_file;

/// How long a borrower waits for a lender that is stopped. After that it uses messages instead.
const PATIENCE: Duration = Duration::from_secs(5);

/// Readable and writable pages, unmapped on drop.
pub struct Pages {
    /// The first byte.
    pub start: NonNull<u8>,
    len: usize,
}

/// Where to put pages.
#[derive(Clone, Copy)]
pub struct Spot {
    pub address: *mut u8,
    /// Whether the address is more than a hint.
    pub fixed: bool,
}

impl Spot {
    const ANYWHERE: Self = Self { address: ptr::null_mut(), fixed: false };
}

impl Pages {
    /// Maps `file`, or else private memory.
    ///
    /// # Safety
    /// Nothing may use what lies at a fixed spot, since it is replaced.
    pub unsafe fn map(file: Option<BorrowedFd>, len: usize, spot: Spot) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let placing = if spot.fixed { MapFlags::FIXED } else { MapFlags::empty() };
        // SAFETY: the caller's promise.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(spot.address.cast(), len, access, MapFlags::SHARED | placing, file, 0),
                None => mm::mmap_anonymous(spot.address.cast(), len, access, MapFlags::PRIVATE | placing),
            }
        }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::FAULT)?, len })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

struct Lender {
    process: u32,
    name: u64,
    files: Mutex<HashMap<u64, Arc<OwnedFd>>>,
}

impl Lender {
    /// This process's lender. A child has none of its parent's threads, and starts its own.
    fn running() -> Result<Arc<Self>> {
        static RUNNING: Mutex<Option<Arc<Lender>>> = Mutex::new(None);
        let mut running = lock(&RUNNING);
        if let Some(lender) = running.as_ref().filter(|lender| lender.process == std::process::id()) {
            return Ok(Arc::clone(lender));
        }
        let name = random::<u64>().map_err(|_| Errno::AGAIN)?.max(1);
        let lender = Arc::new(Self { process: std::process::id(), name, files: Mutex::default() });
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &socket_name(lender.name)?)?;
        let serving = Arc::clone(&lender);
        spawn_without_signals("selvedge-lender", move || serving.serve(&socket)).map_err(|_| Errno::AGAIN)?;
        Ok(Arc::clone(running.insert(lender)))
    }

    fn serve(&self, socket: &OwnedFd) {
        while let Ok(request) = receive(socket) {
            if let Some((key, answer_to)) = request
                && let Some(file) = lock(&self.files).get(&key)
            {
                let _ = send(&answer_to, key, file.as_fd(), SendFlags::DONTWAIT);
            }
        }
    }
}

/// An allocation that is on offer, until this is dropped.
pub struct Loan {
    lender: Arc<Lender>,
    key: u64,
    pub file: Arc<OwnedFd>,
}

impl Loan {
    /// Makes a file of `len` zero bytes, and offers it to the holders of `key`.
    pub fn new(key: u64, len: usize) -> Result<Self> {
        let lender = Lender::running()?;
        let file = Arc::new(sealed_file("selvedge-memory", len)?);
        // Or the user's other processes could simply open it under /proc.
        fs::fchmod(&file, Mode::empty())?;
        lock(&lender.files).insert(key, Arc::clone(&file));
        Ok(Self { lender, key, file })
    }

    /// What a borrower needs beside the key. It is never zero.
    pub fn lender(&self) -> u64 {
        self.lender.name
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.lender.process == std::process::id() {
            lock(&self.lender.files).remove(&self.key);
        }
    }
}

/// Maps the `len` bytes that `lender` offers under `key`. It fails at once if the lender is on another host.
pub fn borrow(lender: u64, key: u64, len: usize) -> Result<Pages> {
    let (answers, answer_to) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE))?;
    set_socket_timeout(&answers, Timeout::Recv, Some(PATIENCE))?;
    net::connect(&socket, &socket_name(lender)?)?;
    send(&socket, key, answer_to.as_fd(), SendFlags::empty())?;
    drop(answer_to);

    let (_, file) = receive(&answers)?.ok_or(Errno::NOKEY)?;
    let status = fs::fstat(&file)?;
    let ours = status.st_uid == rustix::process::geteuid().as_raw();
    if !ours || !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) || (status.st_size as u64) < len as u64 {
        return Err(Errno::PERM);
    }
    // SAFETY: the kernel chooses the spot.
    unsafe { Pages::map(Some(file.as_fd()), len, Spot::ANYWHERE) }
}

fn socket_name(lender: u64) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("selvedge-memory-{lender:016x}").as_bytes())
}

fn send(socket: &OwnedFd, key: u64, file: BorrowedFd, flags: SendFlags) -> Result<()> {
    let (files, key, mut space) =
        ([file], key.to_le_bytes(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(&key)], &mut control, flags | SendFlags::NOSIGNAL)).map(drop)
}

/// The next message, or nothing if it is not a key and a descriptor.
fn receive(socket: &OwnedFd) -> Result<Option<(u64, OwnedFd)>> {
    let (mut key, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut read = || net::recvmsg(socket, &mut [IoSliceMut::new(&mut key)], &mut control, RecvFlags::CMSG_CLOEXEC);
    let whole = retry_on_intr(&mut read)?.bytes == size_of::<u64>();
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(file.filter(|_| whole).map(|file| (u64::from_le_bytes(key), file)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_key_of_a_standing_loan_maps_it() {
        let loan = Loan::new(7, 100).unwrap();
        let lender = loan.lender();
        let (first, second) = (borrow(lender, 7, 100).unwrap(), borrow(lender, 7, 100).unwrap());
        // SAFETY: both map the same 100 bytes.
        unsafe {
            first.start.add(99).write_volatile(42);
            assert_eq!(second.start.add(99).read_volatile(), 42);
        }
        assert_eq!(fs::ftruncate(&loan.file, 1), Err(Errno::PERM));
        assert_eq!(borrow(lender, 8, 100).err(), Some(Errno::NOKEY));
        assert_eq!(borrow(lender, 7, 101).err(), Some(Errno::PERM));
        assert_eq!(borrow(lender ^ 1, 7, 100).err(), Some(Errno::CONNREFUSED));
        drop(loan);
        assert_eq!(borrow(lender, 7, 100).err(), Some(Errno::NOKEY));
    }
}
