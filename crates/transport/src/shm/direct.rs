//! Copies a long message straight between two address spaces, with both processors.
//!
//! The receiver claims chunks from the front and the sender from the back, in one shared word. So each keeps to its
//! own half of buffers that are used again, and finds it in its own cache.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use selvedge_error::{Error, Result};
use selvedge_wire::Pulled;

use super::PAGE;
use crate::Socket;
use crate::sync::{AtomicU32, AtomicU64, fence};

/// Bounds how long one call copies, and how long a revocation waits for a running peer.
const CHUNK_MAX: usize = 1 << 20;
const COUNT_BITS: u32 = 23;

/// The word for one direction.
#[repr(C, align(128))]
pub struct Claim(AtomicU64);

/// Chunks `front..back` of the copy with this ticket are free.
#[derive(Clone, Copy)]
struct State {
    ticket: u16,
    front: usize,
    back: usize,
    /// The sender is writing chunk `back`.
    pushing: bool,
}

impl State {
    fn unpack(word: u64) -> Self {
        let count = |at: u32| (word >> at) as usize & ((1 << COUNT_BITS) - 1);
        Self { ticket: (word >> 48) as u16, front: count(0), back: count(COUNT_BITS), pushing: word >> 47 & 1 == 1 }
    }

    fn pack(self) -> u64 {
        let count = |count: usize| count as u64 & ((1 << COUNT_BITS) - 1);
        u64::from(self.ticket) << 48
            | u64::from(self.pushing) << 47
            | count(self.back) << COUNT_BITS
            | count(self.front)
    }
}

impl Claim {
    /// Applies `change` if it gives a new state. Either way, returns the state that it saw.
    fn update(&self, change: impl Fn(State) -> Option<State>) -> std::result::Result<State, State> {
        let result = self.0.try_update(AcqRel, Acquire, |word| change(State::unpack(word)).map(State::pack));
        result.map(State::unpack).map_err(State::unpack)
    }

    /// Leaves no chunk free, and says whether the sender still writes one.
    fn close(&self) -> bool {
        self.update(|state| Some(State { front: (1 << COUNT_BITS) - 1, ..state })).is_ok_and(|state| state.pushing)
    }
}

/// The length of each chunk. There is an even number of them.
fn chunk_len(len: usize) -> usize {
    len.div_ceil(2 * len.div_ceil(2 * CHUNK_MAX).max(1)).max(1).next_multiple_of(PAGE)
}

fn chunk(len: usize, index: usize) -> Range<usize> {
    (index * chunk_len(len)).min(len)..((index + 1) * chunk_len(len)).min(len)
}

pub struct Direct {
    /// For what we send, and for what we receive.
    outgoing: NonNull<Claim>,
    incoming: NonNull<Claim>,
    revoked: NonNull<AtomicU32>,
    pid: libc::pid_t,
    pub may_read: bool,
    may_write: bool,
    ticket: u16,
    open: bool,
    failed: bool,
}

// SAFETY: the pointers lead to atomics that outlive it.
unsafe impl Send for Direct {}

impl Direct {
    /// # Safety
    /// The three words must outlive the result.
    pub unsafe fn new(outgoing: &Claim, incoming: &Claim, revoked: &AtomicU32, pid: Option<u32>) -> Self {
        Self {
            outgoing: outgoing.into(),
            incoming: incoming.into(),
            revoked: revoked.into(),
            pid: pid.unwrap_or(0) as libc::pid_t,
            may_read: pid.is_some(),
            may_write: pid.is_some(),
            ticket: 0,
            open: false,
            failed: false,
        }
    }

    fn words(&self) -> (&Claim, &Claim, &AtomicU32) {
        // SAFETY: the promise of `new`.
        unsafe { (self.outgoing.as_ref(), self.incoming.as_ref(), self.revoked.as_ref()) }
    }

    pub fn is_revoked(&self) -> bool {
        self.words().2.load(Acquire) != 0
    }

    pub fn grant(&mut self, len: usize) -> Option<u64> {
        let back = len.div_ceil(chunk_len(len));
        if !self.may_read || self.is_revoked() || back >> (COUNT_BITS - 1) != 0 {
            return None;
        }
        (self.ticket, self.open, self.failed) = (self.ticket.wrapping_add(1), true, false);
        self.words().1.0.store(State { ticket: self.ticket, front: 0, back, pushing: false }.pack(), Release);
        Some(self.ticket.into())
    }

    pub fn pull(&mut self, to: &mut [u8], from: u64) -> Pulled {
        let claim = |state: State| (state.front < state.back).then_some(State { front: state.front + 1, ..state });
        let mut copied = false;
        if !self.failed
            && let Ok(state) = self.words().1.update(claim)
        {
            let range = chunk(to.len(), state.front);
            // SAFETY: the chunk lies in the slice.
            let result =
                unsafe { transfer(libc::process_vm_readv, self.pid, to[range.clone()].as_mut_ptr(), range, from) };
            // The sender may have taken its buffer back while we read it.
            fence(SeqCst);
            (self.failed, copied) = (result.is_err() || self.is_revoked(), true);
            self.may_read = keeps_working(result);
        }
        let incoming = self.words().1;
        let state = State::unpack(incoming.0.load(Acquire));
        if !self.failed && state.front < state.back {
            return Pulled::Some;
        } else if if self.failed { incoming.close() } else { state.pushing } {
            return if copied { Pulled::Some } else { Pulled::Waiting };
        }
        self.open = false;
        if self.failed { Pulled::Failed } else { Pulled::All }
    }

    pub fn push(&mut self, ticket: u64, from: &[u8], to: u64) -> Option<()> {
        if !self.may_write {
            return None;
        }
        let outgoing = self.words().0;
        let free = |state: State| u64::from(state.ticket) == ticket && state.front < state.back;
        let state = outgoing.update(|it| free(it).then(|| State { back: it.back - 1, pushing: true, ..it })).ok()?;
        let range = chunk(from.len(), state.back - 1);
        // SAFETY: the chunk lies in the slice.
        let result =
            unsafe { transfer(libc::process_vm_writev, self.pid, from[range.clone()].as_ptr().cast_mut(), range, to) };
        // A chunk that failed is left to the receiver.
        _ = outgoing.update(|it| Some(State { back: it.back + usize::from(result.is_err()), pushing: false, ..it }));
        self.may_write = keeps_working(result);
        result.ok()
    }

    /// Ends direct copies for good. It waits for a chunk that the peer is writing, unless the peer is dead.
    pub fn revoke(&mut self, socket: &Socket) {
        self.words().2.store(1, SeqCst);
        fence(SeqCst);
        self.failed = true;
        while self.open && self.words().1.close() && !socket.has_hung_up(Duration::from_micros(100)) {}
        self.open = false;
    }
}

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

/// Copies between `local` and that range of the peer's buffer.
///
/// # Safety
/// `local` must be valid for `range.len()` bytes, and writable if `call` reads the peer.
unsafe fn transfer(call: Call, pid: libc::pid_t, local: *mut u8, range: Range<usize>, remote: u64) -> Result<()> {
    let local = libc::iovec { iov_base: local.cast(), iov_len: range.len() };
    let remote = libc::iovec { iov_base: (remote as usize).wrapping_add(range.start) as _, iov_len: range.len() };
    // SAFETY: the caller's promise. The kernel checks the peer's range.
    match unsafe { call(pid, &local, 1, &remote, 1, 0) } {
        -1 => Err(Error::system("copying directly")(std::io::Error::last_os_error())),
        copied if copied as usize == range.len() => Ok(()),
        _ => Err(Error::System("copying directly", libc::EFAULT)),
    }
}

/// Whether the outcome of one copy leaves hope for the next.
fn keeps_working(result: Result<()>) -> bool {
    let denied = result.err().filter(|error| !matches!(error, Error::System(_, libc::EFAULT | libc::ENOMEM)));
    denied.inspect(|error| tracing::info!("{error}; long messages go through the ring")).is_none()
}

/// Whether the kernel lets sibling processes copy directly, and if not, why.
pub fn direct_copy_allowed() -> Result<()> {
    let (source, mut target) = (1u8, 0u8);
    let source = (&raw const source).expose_provenance() as u64;
    // SAFETY: the target is one byte of ours.
    unsafe { transfer(libc::process_vm_readv, std::process::id() as _, &mut target, 0..1, source) }?;
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match (scope.trim(), rustix::process::geteuid().is_root()) {
        ("3", _) | ("1" | "2", false) => Err(Error::Invalid("kernel.yama.ptrace_scope forbids it")),
        _ => Ok(()),
    }
}

/// Lets any process of this user copy from and to ours where Yama would not.
pub fn allow_ptrace() {
    _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
}
