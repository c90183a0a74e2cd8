//! Copies a long message straight between two address spaces, with both processors.
//!
//! The receiver claims chunks from the front and the sender from the back, in one shared word. So each keeps to its
//! own half of buffers that are used again, and finds it in its own cache.
//!
//! A pid from the kernel is a claim: a sandbox may give a wrong one, and the peer may have become another program. So
//! each side keeps a secret in its private memory, and the other reads it with every chunk.

mod claim;
mod guard;
#[cfg(all(test, not(loom)))]
mod tests;

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::*;
use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::{foreign, process, random};
use selvedge_wire::Pulled;

use crate::Socket;
use crate::fault::BAD_TARGET;
use crate::generation::Generation;
use crate::sync::{AtomicU32, fence};
use claim::{Claim, State, chunk};
use guard::{Guard, write_guarded};

/// How long a sender may keep a chunk before we do without it. The clock may decide nothing in a model.
const PATIENCE: Duration = Duration::from_millis(if cfg!(loom) { 0 } else { 2 });
/// How long a peer that ends, or calls `exec`, may take to hang up after its memory has gone.
const HANG_UP_DELAY: Duration = Duration::from_millis(10);
const NOT_THE_PEER: Error = Error::Invalid("the kernel names another process as the peer");

/// A word that is written before the frame that makes the peer read it.
type Published = std::sync::atomic::AtomicU64;

/// What one side keeps in the pair's memory.
#[repr(C)]
pub struct Side {
    /// For the copy that it receives.
    claim: Claim,
    generation: AtomicU32,
    /// Its pid as it sees that itself, for the log.
    pid: Published,
    secret: Published,
    /// Where its own copy of the secret lies, until it lets go of the link.
    secret_at: Published,
    guard_at: Published,
    /// Set once the kernel could not read a buffer that the other side had exposed.
    met_fault: Published,
}

/// A copy that we receive.
struct Incoming {
    failed: bool,
    /// How many chunks we take at a time.
    stride: usize,
    /// Since when only the sender's chunk is missing.
    waiting_since: Option<Instant>,
}

pub struct Direct {
    ours: NonNull<Side>,
    theirs: NonNull<Side>,
    secret: Box<u64>,
    pid: Option<u32>,
    pub may_read: bool,
    may_write: bool,
    proved: bool,
    generation: Generation,
    guard: Option<Guard>,
    incoming: Option<Incoming>,
    ticket: u16,
    pushes: u64,
}

// SAFETY: the pointers lead to atomics that outlive it.
unsafe impl Send for Direct {}

impl Direct {
    /// # Safety
    /// Both sides must outlive the result.
    pub unsafe fn new(ours: &Side, theirs: &Side, allowed: bool, pid: Option<u32>) -> Self {
        let secret = Box::new(random().unwrap_or(0));
        ours.pid.store(std::process::id().into(), Relaxed);
        ours.secret.store(*secret, Relaxed);
        ours.secret_at.store((&raw const *secret).expose_provenance() as u64, Release);
        Self {
            ours: ours.into(),
            theirs: theirs.into(),
            secret,
            pid,
            may_read: allowed,
            may_write: allowed,
            proved: false,
            generation: Generation::default(),
            guard: None,
            incoming: None,
            ticket: 0,
            pushes: 0,
        }
    }

    fn ours(&self) -> &Side {
        // SAFETY: the promise of `new`.
        unsafe { self.ours.as_ref() }
    }

    fn theirs(&self) -> &Side {
        // SAFETY: the promise of `new`.
        unsafe { self.theirs.as_ref() }
    }

    pub fn expose(&mut self, bytes: &[u8]) -> Option<u64> {
        self.generation.name(bytes)
    }

    /// Whether the peer has revoked what it exposed as `name`.
    pub fn is_revoked(&self, name: u64) -> bool {
        !Generation::is_current(name, self.theirs().generation.load(Acquire))
    }

    /// Whether `part` would fault if we copied it. It looks only after a direct copy has faulted.
    #[inline]
    pub fn is_bad_source(&self, part: &[u8]) -> bool {
        self.theirs().met_fault.load(Relaxed) != 0 && foreign::faults_on_read(part)
    }

    /// Fills `to` from the peer's address `from`, if the same call finds the peer's secret.
    fn read(&self, to: &mut [u8], from: u64) -> Result<()> {
        let pid = self.pid.ok_or(Error::Invalid("it is in another PID namespace"))?;
        let (at, secret) = (self.theirs().secret_at.load(Acquire), self.theirs().secret.load(Relaxed));
        let mut found = (!secret).to_ne_bytes();
        match foreign::read(pid, [(&mut found[..], at), (to, from)]) {
            Ok(()) | Err(Error::System(_, libc::EFAULT)) if secret == 0 || found != secret.to_ne_bytes() => {
                Err(NOT_THE_PEER)
            }
            result => result,
        }
    }

    /// Whether the outcome of one copy leaves hope for the next. If not, the log says why.
    fn keeps_working(&self, result: Result<()>, socket: &Socket) -> bool {
        let error = match result {
            Ok(()) | Err(Error::System(_, libc::EFAULT | libc::ENOMEM)) => return true,
            Err(error) => error,
        };
        let may_be_gone = matches!(error, NOT_THE_PEER | Error::System(_, libc::ESRCH));
        let has_left = || self.theirs().secret_at.load(Acquire) == 0 || socket.has_hung_up(HANG_UP_DELAY);
        let first = self.may_read && self.may_write;
        if first && !(may_be_gone && (self.proved || has_left())) {
            let pid = self.theirs().pid.load(Relaxed);
            selvedge_base::fault!(
                "no direct copy with the local peer of pid {pid}, so long messages are streamed: {error}"
            );
        }
        false
    }

    /// In an exchange the sender has a copy of its own to make, so halving ours would only add system calls.
    pub fn grant(&mut self, len: usize, is_exchange: bool, socket: &Socket) -> Option<u64> {
        if self.may_read && !self.proved {
            let proof = self.read(&mut [], 0);
            (self.may_read, self.proved) = (self.keeps_working(proof, socket), proof.is_ok());
        }
        // A sender that we did without must come back before the word and the guard serve again.
        if !self.may_read || !self.proved || self.ours().claim.load().pushing {
            return None;
        }
        let state = State::new(self.ticket.wrapping_add(1), len)?;
        if self.guard.is_none() {
            let guard = Guard::new(self.ours.addr().get()).ok()?;
            self.ours().guard_at.store(guard.address(), Release);
            self.guard = Some(guard);
        }
        if !self.guard.as_mut()?.open() {
            return None;
        }
        let incoming = Incoming { failed: false, stride: 1 + usize::from(is_exchange), waiting_since: None };
        (self.ticket, self.incoming) = (state.ticket, Some(incoming));
        self.ours().claim.store(state);
        Some(self.ticket.into())
    }

    /// It is an error if `to` cannot be written, since a stream would then end the process.
    pub fn pull(&mut self, to: &mut [u8], from: u64, socket: &Socket) -> Result<Pulled> {
        let Some(Incoming { mut failed, stride, mut waiting_since }) = self.incoming else { return Ok(Pulled::Failed) };
        let end = |state: State| state.back.min(state.front + stride);
        let claim = |state: State| state.has_free().then_some(State { front: end(state), ..state });
        let mut copied = false;
        if !failed && let Some(state) = self.ours().claim.update(claim) {
            (failed, copied) = (!self.read_chunks(to, from, state.front..end(state), socket)?, true);
        }
        let state = self.ours().claim.load();
        if !failed && state.has_free() {
            return Ok(Pulled::Some);
        }
        let pushing = if failed { self.ours().claim.close() } else { state.pushing };
        if pushing {
            if waiting_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE || !self.shut_out_sender() {
                self.incoming = Some(Incoming { failed, stride, waiting_since });
                return Ok(if copied { Pulled::Some } else { Pulled::Waiting });
            }
            self.ours().claim.close();
            failed = failed || !self.read_chunks(to, from, state.back..state.back + 1, socket)?;
        }
        self.incoming = None;
        Ok(if failed { Pulled::Failed } else { Pulled::All })
    }

    /// Copies some chunks, and says whether they hold the sender's bytes.
    fn read_chunks(&mut self, to: &mut [u8], from: u64, chunks: Range<usize>, socket: &Socket) -> Result<bool> {
        if self.is_revoked(from) {
            return Ok(false);
        }
        let range = chunk(to.len(), chunks.start).start..chunk(to.len(), chunks.end).start;
        let (source, to) = (Generation::address(from) + range.start as u64, &mut to[range]);
        let result = self.read(to, source);
        // The sender may have taken its buffer back while we read it.
        fence(SeqCst);
        if self.is_revoked(from) {
            return Ok(false);
        }
        if let Err(Error::System(_, libc::EFAULT)) = result {
            if foreign::faults_on_write(to) {
                return Err(BAD_TARGET);
            }
            // The source may be bad, or only of a kind that the kernel cannot pin. The sender can tell.
            self.ours().met_fault.store(1, Relaxed);
        }
        self.may_read = self.keeps_working(result, socket);
        Ok(result.is_ok())
    }

    /// Whether the sender can no longer write the chunk that it has claimed.
    fn shut_out_sender(&mut self) -> bool {
        self.guard.as_mut().is_none_or(Guard::shut)
    }

    pub fn push(&mut self, ticket: u64, from: &[u8], to: u64, socket: &Socket) -> Option<()> {
        let index = self.claim_last(ticket, socket)?;
        self.write_chunk(from, to, index, socket)
    }

    fn claim_last(&mut self, ticket: u64, socket: &Socket) -> Option<usize> {
        let free = |state: State| u64::from(state.ticket) == ticket && state.has_free();
        if !self.may_write || !free(self.theirs().claim.load()) {
            return None;
        }
        let proof = self.read(&mut [], 0);
        self.may_write = self.keeps_working(proof, socket);
        proof.ok()?;
        self.proved = true;
        let take = |state: State| free(state).then(|| State { back: state.back - 1, pushing: true, ..state });
        self.theirs().claim.update(take).map(|state| state.back - 1)
    }

    fn write_chunk(&mut self, from: &[u8], to: u64, index: usize, socket: &Socket) -> Option<()> {
        let (range, guard) = (chunk(from.len(), index), self.theirs().guard_at.load(Acquire));
        let to = to.wrapping_add(range.start as u64);
        self.pushes += 1;
        // SAFETY: the peer has granted the range, and the claim holds it for us.
        let result = unsafe { write_guarded(self.pid?, guard, self.pushes, &from[range], to) };
        // A chunk that failed is left to the receiver.
        let end =
            |state: State| Some(State { back: state.back + usize::from(result.is_err()), pushing: false, ..state });
        self.theirs().claim.update(end);
        self.may_write = self.keeps_working(result, socket);
        result.ok()
    }

    /// Withdraws what is exposed, and ends the copy that we receive.
    /// It waits for a chunk that the kernel is writing, but not for a sender that is stopped.
    pub fn revoke(&mut self, socket: &Socket) {
        let generation = self.generation.advance();
        self.ours().generation.store(generation, SeqCst);
        fence(SeqCst);
        if self.incoming.take().is_none() {
            return;
        }
        let (start, mut pause) = (Instant::now(), Duration::from_micros(50));
        while self.ours().claim.close() {
            // What is still under way when the process ends is in memory that nobody reads again.
            let safe = start.elapsed() >= PATIENCE && (self.shut_out_sender() || process::is_exiting());
            if safe || socket.has_hung_up(pause) {
                return;
            }
            pause = (2 * pause).min(Duration::from_millis(100));
        }
    }

    /// Ends direct copies for good. It must come before the pair's memory is unmapped.
    pub fn close(&mut self, socket: &Socket) {
        self.revoke(socket);
        self.ours().secret_at.store(0, SeqCst);
        *self.secret = 0;
        if self.guard.is_some() && self.ours().claim.load().pushing && !socket.has_hung_up(Duration::ZERO) {
            // The sender will still try its write, so nothing else may come to lie there.
            std::mem::forget(self.guard.take());
        }
    }
}

/// Whether the kernel lets sibling processes copy directly, and if not, why.
pub fn direct_copy_allowed() -> Result<()> {
    let source = 1u8;
    foreign::read(std::process::id(), [(&mut [0][..], (&raw const source).expose_provenance() as u64)])?;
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
