//! Memory that local peers can map.
//!
//! While there are allocations, one thread sleeps on an abstract socket with a random name. It hands an allocation's
//! file to whoever sends it the key. The request carries the socket to answer on, so a borrower hears at once if the
//! lender dies.

mod message;
mod store;

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use selvedge_system::process::Descriptor;
use selvedge_system::{Singleton, lock, random, spawn_without_signals};

pub use super::file::{Pages, Spot};
use message::{patiently, receive, send};
use store::{Range, Store};

/// How long a borrower waits for a lender that is stopped. After that it uses messages instead.
const PATIENCE: Duration = Duration::from_secs(5);

/// What the thread shares with the owners of loans.
struct Offers {
    socket: Descriptor,
    ranges: Mutex<HashMap<u64, Range>>,
    closed: AtomicBool,
}

impl Offers {
    fn serve(&self) {
        while !self.closed.load(SeqCst) {
            match receive(&self.socket, RecvFlags::empty()) {
                Ok(Some(([key, _], answer_to))) => {
                    if let Some(Range { file, offset, len }) = lock(&self.ranges).get(&key) {
                        _ = send(&answer_to, [*offset as u64, *len as u64], file.descriptor.as_fd());
                    }
                }
                Ok(None) | Err(Errno::INTR | Errno::NOMEM) => {}
                Err(_) => return,
            }
        }
    }
}

struct Lender {
    name: u64,
    offers: Arc<Offers>,
    store: Mutex<Store>,
    thread: Option<JoinHandle<()>>,
}

impl Lender {
    fn start() -> io::Result<Self> {
        let name = random::<u64>().map_err(io::Error::other)?.max(1);
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = Descriptor::open(open)?;
        net::bind(&socket, &socket_name(name)?)?;
        let offers = Arc::new(Offers { socket, ranges: Mutex::default(), closed: false.into() });
        let serving = Arc::clone(&offers);
        let thread = spawn_without_signals("selvedge-lender", move || serving.serve()).map_err(io::Error::other)?;
        Ok(Self { name, offers, store: Mutex::default(), thread: Some(thread) })
    }

    fn is_inherited(&self) -> bool {
        self.offers.socket.is_inherited()
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            return std::mem::forget((thread, Arc::clone(&self.offers)));
        }
        self.offers.closed.store(true, SeqCst);
        let wake = |name| net::sendto(&self.offers.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &name);
        // A full queue wakes it too.
        if let (Ok(_) | Err(Errno::AGAIN), Some(thread)) = (socket_name(self.name).and_then(wake), thread) {
            _ = thread.join();
        }
    }
}

/// An allocation that is on offer. Dropping it frees the memory, whoever still maps it.
pub struct Loan {
    lender: Arc<Lender>,
    key: u64,
    range: Range,
}

impl Loan {
    /// Maps `len` zero bytes, and offers them to the holders of `key`.
    ///
    /// # Safety
    /// As [`Pages::private`].
    pub unsafe fn new(key: u64, len: usize, spot: Spot) -> io::Result<(Self, Pages)> {
        static LENDER: Singleton<Lender> = Singleton::new();
        let lender = LENDER.get_or_make(Lender::start)?;
        let range = lock(&lender.store).allocate(len)?;
        // SAFETY: the caller's promise.
        let pages = unsafe { Pages::shared(&range.file.descriptor, range.offset, len, spot) }?;
        lock(&lender.offers.ranges).insert(key, Range { len, ..range.clone() });
        Ok((Self { lender, key, range }, pages))
    }

    /// What a borrower needs beside the key. It is never zero.
    pub fn lender(&self) -> u64 {
        self.lender.name
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.lender.is_inherited() {
            lock(&self.lender.offers.ranges).remove(&self.key);
            self.range.file.discard(self.range.offset, self.range.len);
        }
    }
}

/// Maps the `len` bytes that `lender` offers under `key`. It fails at once if the lender is on another host.
pub fn borrow(lender: u64, key: u64, len: usize) -> io::Result<Pages> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::connect(&socket, &socket_name(lender)?)?;
    let (answers, answer_to) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let deadline = Instant::now() + PATIENCE;
    patiently(&socket, PollFlags::OUT, deadline, || send(&socket, [key, 0], answer_to.as_fd()))?;
    drop((socket, answer_to));

    let answer = patiently(&answers, PollFlags::IN, deadline, || receive(&answers, RecvFlags::DONTWAIT))?;
    let ([offset, offered], file) = answer.ok_or(Errno::NOKEY)?;
    if rustix::fs::fstat(&file)?.st_uid != rustix::process::geteuid().as_raw() || offered < len as u64 {
        return Err(Errno::PERM.into());
    }
    // SAFETY: the kernel chooses the spot.
    unsafe { Pages::shared(file, offset as usize, len, Spot::ANYWHERE) }
}

fn socket_name(lender: u64) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("selvedge-memory-{lender:016x}").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lend(key: u64, len: usize) -> (Loan, Pages) {
        // SAFETY: the kernel chooses the spot.
        unsafe { Loan::new(key, len, Spot::ANYWHERE) }.unwrap()
    }

    fn refusal(lender: u64, key: u64, len: usize) -> Option<Errno> {
        Errno::from_io_error(&borrow(lender, key, len).err()?)
    }

    #[test]
    fn only_the_key_of_a_standing_loan_maps_it() {
        let ((loan, own), _other) = (lend(7, 100), lend(9, 100));
        let lender = loan.lender();
        let borrowed = borrow(lender, 7, 100).unwrap();
        // SAFETY: both map the same 100 bytes.
        unsafe {
            own.start.add(99).write_volatile(42);
            assert_eq!(borrowed.start.add(99).read_volatile(), 42);
        }
        assert_eq!(rustix::fs::ftruncate(&loan.range.file.descriptor, 1), Err(Errno::PERM));
        assert_eq!(refusal(lender, 8, 100), Some(Errno::NOKEY));
        assert_eq!(refusal(lender, 7, 101), Some(Errno::PERM));
        assert_eq!(refusal(lender ^ 1, 7, 100), Some(Errno::CONNREFUSED));
        drop(loan);
        assert_eq!(refusal(lender, 7, 100), Some(Errno::NOKEY));
    }

    #[test]
    fn a_loan_in_a_shared_file_frees_its_memory_and_is_never_lent_again() {
        let _apart: Vec<_> = (100..120).map(|key| lend(key, 1)).collect();
        let (loan, own) = lend(200, 1 << 20);
        let (file, stale) = (loan.range.file.clone(), borrow(loan.lender(), 200, 1 << 20).unwrap());
        let blocks = || rustix::fs::fstat(&file.descriptor).unwrap().st_blocks;
        // SAFETY: each range is mapped.
        unsafe {
            own.start.write_bytes(1, 1 << 20);
            let before = blocks();
            drop((loan, own));
            assert!(before - blocks() >= 2000);
            let (next, pages) = lend(201, 1 << 20);
            stale.start.write_volatile(1);
            assert!(Arc::ptr_eq(&next.range.file, &file) && pages.start.read_volatile() == 0);
        }
    }
}
