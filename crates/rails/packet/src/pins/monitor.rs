//! Hears through `userfaultfd` when watched memory loses its pages. No page is ever protected, so no fault comes.
//!
//! A thread that unmaps watched memory waits until its event is read, perhaps with the allocator's lock. So the reader
//! never allocates or frees, and neither does anybody who holds a lock that it needs.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use arrayvec::ArrayVec;
use linux_raw_sys::general as uapi;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::io::Errno;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::process::Descriptor;
use selvedge_base::system::{lock, spawn_without_signals};
use zerocopy::IntoBytes;

const EVENTS: u32 = uapi::UFFD_FEATURE_EVENT_UNMAP | uapi::UFFD_FEATURE_EVENT_REMOVE | uapi::UFFD_FEATURE_EVENT_REMAP;
/// Beyond this many changes that nobody has taken, everything counts as changed.
const CHANGES_MAX: usize = 256;
/// How often a look-up lets another thread finish its change, before it does without the cache.
const TRIES: usize = 8;

#[derive(Clone)]
pub struct Change {
    pub range: Range<usize>,
    /// If not, the mapping stands, and is still watched.
    pub is_unmapped: bool,
}

struct Shared {
    /// The reader holds it from before it reads an event, which frees the thread that caused it, until that is noted.
    changes: Mutex<ArrayVec<Change, CHANGES_MAX>>,
    signal: OwnedFd,
    stop: OwnedFd,
    is_reading: AtomicBool,
}

pub struct Monitor {
    /// The reader owns it, and closes it before it ends, since its own stack may be watched.
    events: RawFd,
    shared: Arc<Shared>,
    reader: Option<JoinHandle<()>>,
}

impl Monitor {
    pub fn start() -> Result<Self> {
        let failed = Error::system("setting up userfaultfd");
        // A child that kept it open would leave our unmappings waiting, once we have stopped reading.
        let events = Descriptor::open(|| {
            let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | uapi::UFFD_USER_MODE_ONLY as c_int;
            // SAFETY: the call takes no pointer, and what it returns is nobody else's.
            unsafe {
                let events = libc::syscall(libc::SYS_userfaultfd, flags) as RawFd;
                if events < 0 { Err(last_error()) } else { Ok(OwnedFd::from_raw_fd(events)) }
            }
        })
        .map_err(&failed)?;
        let raw = events.as_fd().as_raw_fd();
        let features = (EVENTS | uapi::UFFD_FEATURE_PAGEFAULT_FLAG_WP).into();
        // SAFETY: this is the request's type.
        unsafe { control(raw, UFFDIO_API, &mut uapi::uffdio_api { api: uapi::UFFD_API.into(), features, ioctls: 0 }) }
            .map_err(&failed)?;
        let [signal, stop] =
            [(); 2].map(|()| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(&failed));
        let shared =
            Arc::new(Shared { changes: Mutex::default(), signal: signal?, stop: stop?, is_reading: false.into() });
        let theirs = shared.clone();
        let reader = spawn_without_signals("selvedge-pins", move || theirs.read_until_stopped(events))?;
        // A thread allocates as it starts.
        while !shared.is_reading.load(SeqCst) {
            std::thread::yield_now();
        }
        Ok(Self { events: raw, shared, reader: Some(reader) })
    }

    /// Watches whole pages until they are unmapped, and says whether it can.
    pub fn watch(&self, pages: &Range<usize>) -> bool {
        let range = uapi::uffdio_range { start: pages.start as u64, len: pages.len() as u64 };
        let mut request = uapi::uffdio_register { range, mode: MODE_WRITE_PROTECT, ioctls: 0 };
        // SAFETY: this is the request's type.
        unsafe { control(self.events, UFFDIO_REGISTER, &mut request) }.is_ok()
    }

    /// Whether every change so far has been read. An event comes only after the unmapping, when the address may have
    /// been used again, but the kernel refuses a request to protect pages from before that until the event is read.
    pub fn has_heard_all(&self) -> bool {
        (0..TRIES).any(|_| {
            // SAFETY: the kernel checks the pointer, and does nothing more when it is null.
            let answer = unsafe { control(self.events, WRITE_PROTECT, std::ptr::null_mut::<u8>()) };
            if answer != Err(Errno::FAULT) {
                std::thread::yield_now();
            }
            answer == Err(Errno::FAULT)
        })
    }

    pub fn take_changes(&self, each: impl FnMut(Change)) {
        let mut changes = lock(&self.shared.changes);
        if !changes.is_empty() {
            let taken = changes.take();
            drop(changes);
            taken.into_iter().for_each(each);
        }
    }

    /// What is readable after a change, until [`clear_signal`](Self::clear_signal).
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.signal.as_fd()
    }

    pub fn clear_signal(&self) {
        _ = rustix::io::read(&self.shared.signal, &mut [0; 8]);
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        _ = rustix::io::write(&self.shared.stop, 1u64.as_bytes());
        _ = self.reader.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn read_until_stopped(&self, events: Descriptor) {
        self.is_reading.store(true, SeqCst);
        loop {
            let mut waits = [PollFd::new(&events, PollFlags::IN), PollFd::new(&self.stop, PollFlags::IN)];
            if rustix::event::poll(&mut waits, None).is_ok() && !waits[1].revents().is_empty() {
                // Dropping the descriptor takes a lock and frees memory, so the watching must end before that.
                // SAFETY: the descriptor is this thread's, and stays open as another file.
                unsafe { libc::dup3(self.stop.as_raw_fd(), events.as_fd().as_raw_fd(), libc::O_CLOEXEC) };
                return;
            }
            let (mut changes, mut event) = (lock(&self.changes), [0u64; 4]);
            if rustix::io::read(&events, event.as_mut_bytes()).is_err() {
                continue;
            }
            let [kind, first, second, third] = event.map(|word| word as usize);
            let kind = u32::from(kind as u8);
            let range = if kind == uapi::UFFD_EVENT_REMAP { first..first + third } else { first..second };
            if changes.is_empty() {
                _ = rustix::io::write(&self.signal, 1u64.as_bytes());
            }
            if changes.try_push(Change { range, is_unmapped: kind != uapi::UFFD_EVENT_REMOVE }).is_err() {
                changes.clear();
                changes.push(Change { range: 0..usize::MAX, is_unmapped: true });
            }
        }
    }
}

/// `UFFDIO_REGISTER_MODE_WP` and `UFFDIO_WRITEPROTECT`, which the bindings lack.
const MODE_WRITE_PROTECT: u64 = 2;
const WRITE_PROTECT: u32 = rustix::ioctl::opcode::read_write::<uapi::uffdio_writeprotect>(0xaa, 6);

/// # Safety
/// `argument` must be what `request` takes.
unsafe fn control<T>(events: RawFd, request: u32, argument: *mut T) -> rustix::io::Result<()> {
    // SAFETY: the caller's promise.
    if unsafe { libc::ioctl(events, request as _, argument) } == 0 { Ok(()) } else { Err(last_error()) }
}

fn last_error() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
