//! How requests get into a NIC's queues, and completions out of them: by its provider's calls, or directly.

use selvedge_base::error::{Error, Result};

use super::abi::*;
use super::domain::Domain;
use super::pair::QueuePair;
use crate::memory::Span;

/// The most completions that one poll takes.
pub(super) const POLL_BATCH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opcode {
    Send,
    /// A send with a word beside it.
    SendWord,
    Write,
    Read,
}

/// One request for a send queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    /// Its number among those of its queue.
    pub serial: u32,
    pub opcode: Opcode,
    pub is_signalled: bool,
    pub is_solicited: bool,
    /// Its one range is to be copied into the request. That must then be our own memory, by our own address.
    pub is_inline: bool,
    pub word: u32,
    /// None is empty, since some NICs would take that for 2 GiB.
    pub ranges: [Span; 2],
    pub count: usize,
    /// The remote address and key, or a datagram's address handle and queue pair.
    pub address: u64,
    pub key: u32,
    pub queue_key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Completion {
    /// Only the ring that it belongs to knows what this names.
    pub id: u32,
    pub pair: u32,
    pub status: u32,
    pub vendor_status: u32,
    /// Of a packet that has arrived.
    pub len: u32,
    pub word: u32,
}

impl Completion {
    /// Whether a request failed for one of its keys.
    pub fn is_denial(&self) -> bool {
        matches!(self.status, IBV_WC_REM_ACCESS_ERR | IBV_WC_LOC_PROT_ERR)
    }

    /// What a failed one means.
    pub fn failure(&self) -> Error {
        tracing::debug!("work failed with status {} and vendor code {:#x}", self.status, self.vendor_status);
        Error::Device(match self.status {
            IBV_WC_RETRY_EXC_ERR => "the peer's device does not answer",
            IBV_WC_REM_ACCESS_ERR => "the peer's device refused a key",
            IBV_WC_LOC_PROT_ERR => "the device refused local memory",
            IBV_WC_WR_FLUSH_ERR => "the queue pair is in the error state",
            _ => "a work request failed",
        })
    }
}

pub(super) trait SendRing: Send {
    /// Posts one or more requests with one doorbell.
    ///
    /// # Safety
    /// The queue must have room, and what the requests name must stay valid or end its key until they complete.
    unsafe fn post(&mut self, requests: impl ExactSizeIterator<Item = Request>) -> Result<()>;

    /// # Safety
    /// As [`post`](Self::post).
    #[inline(always)]
    unsafe fn post_one(&mut self, request: Request) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post(std::iter::once(request)) }
    }

    /// The serial number of the request that has completed.
    fn serial_of(&self, completion: &Completion) -> u32;
}

pub(super) trait ReceiveRing: Send {
    /// Posts up to [`POLL_BATCH`] buffers, each with its number.
    ///
    /// # Safety
    /// The queue must have room, and the buffers must be the NIC's to write until they complete.
    unsafe fn post(&mut self, buffers: impl Iterator<Item = (u32, Span)>) -> Result<()>;

    /// Frees the place of the buffer that has completed, and returns its number.
    fn take(&mut self, completion: &Completion) -> u32;

    /// Whether it serves many queue pairs, and so outlives their errors.
    fn is_shared(&self) -> bool;
}

pub(super) trait CompletionRing: Send {
    /// Passes on up to [`POLL_BATCH`] completions, each with its packet if that lies in it. Says whether there were any.
    fn poll(&mut self, each: impl FnMut(&Completion, Option<&[u8]>)) -> bool;

    fn is_empty(&mut self) -> bool;

    /// Asks for an event at the next completion, and says whether the NIC could be asked.
    fn arm(&mut self, solicited_only: bool) -> bool;

    /// Notes that an event has been read from its channel.
    fn note_event(&mut self) {}

    /// Makes sure that no completion names a queue pair which has just been destroyed.
    fn forget(&mut self, pair: u32);
}

/// One way to reach a device's rings. Each ring must be dropped before its queue, and before this.
pub(super) trait QueueAccess: Send + Sized + 'static {
    type Sends: SendRing;
    type Receives: ReceiveRing;
    type Completions: CompletionRing;

    fn open(domain: &Domain) -> Result<Self>;

    /// The protection domain in which to make queue pairs.
    fn pd(&self, domain: &Domain) -> *mut ibv_pd;

    /// # Safety
    /// The pair must be new, have room for `depth` requests, and outlive the ring.
    unsafe fn sends(&self, pair: &QueuePair, depth: usize) -> Result<Self::Sends>;

    /// # Safety
    /// The queue must be new, and outlive the ring.
    unsafe fn receives(&self, queue: *mut ibv_srq) -> Result<Self::Receives>;

    /// # Safety
    /// As [`receives`](Self::receives).
    unsafe fn completions(&self, queue: *mut ibv_cq) -> Result<Self::Completions>;
}
