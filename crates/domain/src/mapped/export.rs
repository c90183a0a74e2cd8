//! Hands the files of allocations to the local peers that ask for them.
//!
//! While there are allocations, one thread sleeps on an abstract socket with a random name. It hands an allocation's
//! file to whoever sends it the key. The request carries the socket to answer on, so an importer hears at once if the
//! exporter dies.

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
use selvedge_base::system::process::Descriptor;
use selvedge_base::system::{Singleton, lock, random, spawn_without_signals};

use super::message::{patiently, receive, send};
use super::store::{Range, Store};
use selvedge_base::system::pages::{Pages, Spot};

/// What the thread shares with the owners of exports.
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

struct Exporter {
    name: u64,
    offers: Arc<Offers>,
    store: Mutex<Store>,
    thread: Option<JoinHandle<()>>,
}

impl Exporter {
    fn start() -> io::Result<Self> {
        let name = random::<u64>().map_err(io::Error::other)?.max(1);
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = Descriptor::open(open)?;
        net::bind(&socket, &socket_name(name)?)?;
        let offers = Arc::new(Offers { socket, ranges: Mutex::default(), closed: false.into() });
        let serving = Arc::clone(&offers);
        let thread = spawn_without_signals("selvedge-export", move || serving.serve()).map_err(io::Error::other)?;
        Ok(Self { name, offers, store: Mutex::default(), thread: Some(thread) })
    }

    fn is_inherited(&self) -> bool {
        self.offers.socket.is_inherited()
    }
}

impl Drop for Exporter {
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
pub struct Export {
    exporter: Arc<Exporter>,
    key: u64,
    range: Range,
}

impl Export {
    /// Maps `len` zero bytes, and offers them to the holders of `key`.
    ///
    /// # Safety
    /// As [`Pages::private`].
    pub unsafe fn new(key: u64, len: usize, spot: Spot) -> io::Result<(Self, Pages)> {
        static EXPORTER: Singleton<Exporter> = Singleton::new();
        let exporter = EXPORTER.get_or_make(Exporter::start)?;
        let range = lock(&exporter.store).allocate(len)?;
        // SAFETY: the caller's promise.
        let pages = unsafe { Pages::shared(&range.file.descriptor, range.offset, len, spot) }?;
        lock(&exporter.offers.ranges).insert(key, Range { len, ..range.clone() });
        Ok((Self { exporter, key, range }, pages))
    }

    /// What an importer needs beside the key. It is never zero.
    pub fn exporter(&self) -> u64 {
        self.exporter.name
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if !self.exporter.is_inherited() {
            lock(&self.exporter.offers.ranges).remove(&self.key);
            self.range.file.discard(self.range.offset, self.range.len);
        }
    }
}

/// Maps the `len` bytes that `exporter` offers under `key`. It fails at once if the exporter is on another host.
pub fn import(exporter: u64, key: u64, len: usize, patience: Duration) -> io::Result<Pages> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::connect(&socket, &socket_name(exporter)?)?;
    let (answers, answer_to) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let deadline = Instant::now() + patience;
    patiently(&socket, PollFlags::OUT, deadline, || send(&socket, [key, 0], answer_to.as_fd()))?;
    drop((socket, answer_to));

    let answer = patiently(&answers, PollFlags::IN, deadline, || match receive(&answers, RecvFlags::DONTWAIT) {
        // Linux reports the end if the answer and the hang-up both come in the middle of a call that found nothing.
        Ok(None) => receive(&answers, RecvFlags::DONTWAIT),
        other => other,
    })?;
    let ([offset, offered], file) = answer.ok_or(Errno::NOKEY)?;
    if rustix::fs::fstat(&file)?.st_uid != rustix::process::geteuid().as_raw() || offered < len as u64 {
        return Err(Errno::PERM.into());
    }
    // SAFETY: the kernel chooses the spot.
    unsafe { Pages::shared(file, offset as usize, len, Spot::ANYWHERE) }
}

fn socket_name(exporter: u64) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("selvedge-memory-{exporter:016x}").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The process has one store, and which file an export gets depends on all others.
    static ALONE: Mutex<()> = Mutex::new(());

    fn import(exporter: u64, key: u64, len: usize) -> io::Result<Pages> {
        super::import(exporter, key, len, crate::mapped::PATIENCE)
    }

    fn offer(key: u64, len: usize) -> (Export, Pages) {
        // SAFETY: the kernel chooses the spot.
        unsafe { Export::new(key, len, Spot::ANYWHERE) }.unwrap()
    }

    fn refusal(exporter: u64, key: u64, len: usize) -> Option<Errno> {
        Errno::from_io_error(&import(exporter, key, len).err()?)
    }

    #[test]
    fn only_the_key_of_a_standing_export_maps_it() {
        let _alone = lock(&ALONE);
        let ((export, own), _other) = (offer(7, 100), offer(9, 100));
        let exporter = export.exporter();
        let imported = import(exporter, 7, 100).unwrap();
        // SAFETY: both map the same 100 bytes.
        unsafe {
            own.start().add(99).write_volatile(42);
            assert_eq!(imported.start().add(99).read_volatile(), 42);
        }
        assert_eq!(rustix::fs::ftruncate(&export.range.file.descriptor, 1), Err(Errno::PERM));
        assert_eq!(refusal(exporter, 8, 100), Some(Errno::NOKEY));
        assert_eq!(refusal(exporter, 7, 101), Some(Errno::PERM));
        assert_eq!(refusal(exporter ^ 1, 7, 100), Some(Errno::CONNREFUSED));
        drop(export);
        assert_eq!(refusal(exporter, 7, 100), Some(Errno::NOKEY));
    }

    #[test]
    fn an_export_in_a_shared_file_frees_its_memory_and_is_never_offered_again() {
        let _alone = lock(&ALONE);
        let _apart: Vec<_> = (100..120).map(|key| offer(key, 1)).collect();
        let (export, own) = offer(200, 1 << 20);
        let (file, stale) = (export.range.file.clone(), import(export.exporter(), 200, 1 << 20).unwrap());
        let blocks = || rustix::fs::fstat(&file.descriptor).unwrap().st_blocks;
        // SAFETY: each range is mapped.
        unsafe {
            own.start().write_bytes(1, 1 << 20);
            let before = blocks();
            drop((export, own));
            assert!(before - blocks() >= 2000);
            let (next, pages) = offer(201, 1 << 20);
            stale.start().write_volatile(1);
            assert!(Arc::ptr_eq(&next.range.file, &file) && pages.start().read_volatile() == 0);
        }
    }
}
