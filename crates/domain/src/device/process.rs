//! Who has made an offer, and how its descriptors get to the process that takes it.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Resource, getrlimit, pidfd_getfd, pidfd_open};
use selvedge_base::error::{Error, Result};
use selvedge_base::system::{foreign, random};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Tells processes apart, though ids are reused and containers have their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Process {
    nonce: u64,
    /// Where it keeps the nonce.
    nonce_at: u64,
    pid_namespace: u32,
    pid: u32,
}

impl Process {
    pub fn this() -> Self {
        static NONCE: LazyLock<u64> = LazyLock::new(|| random().expect("a worker has had random bytes"));
        static NAMESPACE: LazyLock<u32> =
            LazyLock::new(|| std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino() as u32));
        let nonce_at = std::ptr::from_ref::<u64>(&NONCE).expose_provenance() as u64;
        Self { nonce: *NONCE, nonce_at, pid_namespace: *NAMESPACE, pid: std::process::id() }
    }

    /// Its id, if that means the same here.
    pub fn local_pid(self) -> Result<u32> {
        let is_local = self.pid_namespace != 0 && self.pid_namespace == Self::this().pid_namespace;
        if is_local { Ok(self.pid) } else { Err(Error::Device("the sender is in another PID namespace")) }
    }

    /// Our own copy of a descriptor that its driver keeps open.
    pub fn descriptor(self, number: RawFd) -> Result<OwnedFd> {
        self.take(Claim { number: number.into(), ticket: self.nonce, ticket_at: self.nonce_at })
    }

    /// Our own copy of one of its descriptors. The kernel allows this where it allows direct copy.
    pub fn take(self, Claim { number, ticket, ticket_at }: Claim) -> Result<OwnedFd> {
        let gone = Error::Device("the sender has withdrawn its handle");
        let pid = self.local_pid()?.try_into().ok().and_then(Pid::from_raw).ok_or(gone)?;
        let failed = Error::system("taking the sender's handle");
        let process = pidfd_open(pid, PidfdFlags::empty()).map_err(&failed)?;
        let taken = pidfd_getfd(process, number as RawFd, PidfdGetfdFlags::empty()).map_err(failed)?;
        // If the ticket is there now, then the pid and the number were still the right ones a moment ago.
        let mut found = (!ticket).to_ne_bytes();
        foreign::read(self.pid, [(&mut found[..], ticket_at)])?;
        if found == ticket.to_ne_bytes() { Ok(taken) } else { Err(gone) }
    }
}

/// What another process needs in order to [take](Process::take) a descriptor.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Claim {
    number: i64,
    ticket: u64,
    ticket_at: u64,
}

static LENT: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that is open for another process to take.
pub(crate) struct LentDescriptor {
    fd: OwnedFd,
    ticket: Box<AtomicU64>,
}

impl LentDescriptor {
    /// It fails if too few descriptors would be left to the program.
    pub fn new(fd: OwnedFd) -> Result<Self> {
        static ISSUED: AtomicU64 = AtomicU64::new(1);
        let ticket = Process::this().nonce.wrapping_add(ISSUED.fetch_add(1, Relaxed));
        let (lent, count) = (Self { fd, ticket: Box::new(ticket.into()) }, LENT.fetch_add(1, Relaxed));
        let is_spare = getrlimit(Resource::Nofile).current.is_none_or(|most| (count as u64) < most / 4);
        if is_spare { Ok(lent) } else { Err(Error::Device("too many handles are open")) }
    }

    pub fn claim(&self) -> Claim {
        let ticket_at = self.ticket.as_ptr().expose_provenance() as u64;
        Claim { number: self.fd.as_raw_fd().into(), ticket: self.ticket.load(Relaxed), ticket_at }
    }
}

impl Drop for LentDescriptor {
    fn drop(&mut self) {
        // The write is volatile, since the box is freed next. Only then is the descriptor closed.
        // SAFETY: the box is ours alone.
        unsafe { self.ticket.as_ptr().write_volatile(!self.ticket.load(Relaxed)) };
        LENT.fetch_sub(1, SeqCst);
    }
}
