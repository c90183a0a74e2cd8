//! Generic datatypes, whose bytes the caller's own functions pack and unpack.
//!
//! Those functions run only on the caller's threads. The bytes pass through pieces, so that a long message costs no
//! copy of itself, and its receiver unpacks one from the link's own memory while its sender packs the next.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering::Relaxed};
use std::task::Poll;

use crate::abi::*;
use selvedge_base::error::Error;
use selvedge_domain::{Buffer, Staged};
use selvedge_worker::is_service_thread;

use crate::export::Out;
use crate::fault::{Result, Status, invalid};
use crate::flush::first_failure;
use crate::request::Request;

/// The bytes that are unpacked at once, if the sender does not say where its elements end. Nearly every size of element
/// divides it, and it fits the cache.
pub const PIECE: usize = 1024 * 9 * 5 * 7;
/// The bytes that are packed at once, if an element fits. They stay in the first cache, and cross a ring in one piece.
const STEP: usize = 8 << 10;
/// A message up to this long is packed when it is sent, so that it can leave without its caller.
const PACKED_AT_ONCE: usize = 8 << 10;
/// How far a sender may run ahead of a receiver that is making progress.
const WINDOW: usize = 16 * PIECE;

type Start = unsafe extern "C" fn(Opaque, *const u8, usize) -> Opaque;

#[derive(Clone, Copy)]
pub struct Generic {
    context: Opaque,
    start_pack: Start,
    start_unpack: Start,
    packed_size: unsafe extern "C" fn(Opaque) -> usize,
    pack: unsafe extern "C" fn(Opaque, usize, *mut u8, usize) -> usize,
    unpack: unsafe extern "C" fn(Opaque, usize, *const u8, usize) -> Status,
    finish: unsafe extern "C" fn(Opaque),
}

impl Generic {
    fn new(ops: &ucp_generic_dt_ops_t, context: Opaque) -> Option<Self> {
        Some(Self {
            context,
            start_pack: ops.start_pack?,
            start_unpack: ops.start_unpack?,
            packed_size: ops.packed_size?,
            pack: ops.pack?,
            unpack: ops.unpack?,
            finish: ops.finish?,
        })
    }

    /// A generic datatype is the address of its description, with the class in the low bits.
    fn pointer(datatype: u64) -> Result<Option<*mut Self>> {
        match (datatype & UCP_DATATYPE_CLASS_MASK, datatype & !UCP_DATATYPE_CLASS_MASK) {
            (UCP_DATATYPE_GENERIC, 0) => Err(invalid("the generic datatype was never created")),
            (UCP_DATATYPE_GENERIC, address) => Ok(Some(ptr::with_exposed_provenance_mut(address as usize))),
            _ => Ok(None),
        }
    }

    /// # Safety
    /// A generic `datatype` must have been created, and not destroyed.
    pub unsafe fn of(datatype: u64) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        Ok(Self::pointer(datatype)?.map(|generic| unsafe { *generic }))
    }

    /// # Safety
    /// `data` and `count` must be what the functions expect, until the pass is dropped.
    unsafe fn start(self, start: Start, data: *const u8, count: usize) -> Pass {
        // SAFETY: the functions get the context that they were given for, and the caller's promise.
        unsafe {
            let state = start(self.context, data, count);
            let len = (self.packed_size)(state);
            Pass(Arc::new(State { generic: self, state, len, failure: UCS_OK.into() }))
        }
    }

    /// # Safety
    /// `data` and `count` must be what the functions expect.
    pub unsafe fn packed_size(self, data: *const u8, count: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.start(self.start_pack, data, count) }.0.len
    }

    /// The buffer to send from, and the pass that must outlive it, if it needs one.
    ///
    /// # Safety
    /// `data` and `count` must be what the functions expect until the pass is dropped, and the buffer must go first.
    pub unsafe fn source(self, data: *const u8, count: usize) -> Result<(Buffer, Option<Pass>)> {
        // SAFETY: the caller's promise.
        let pass = unsafe { self.start(self.start_pack, data, count) };
        let (len, mut packer) = (pass.0.len, Pieces::new(&pass.0, 0, pass.0.len));
        if len > PACKED_AT_ONCE {
            return Ok((Buffer::staged(Box::new(packer), len), Some(pass)));
        }
        packer.pack(0, len)?;
        Ok((packer.bytes.into(), None))
    }

    /// The buffer to receive into, and the pass that must outlive it.
    ///
    /// # Safety
    /// As [`source`](Self::source).
    pub unsafe fn target(self, data: *const u8, count: usize) -> (Buffer, Pass) {
        // SAFETY: the caller's promise.
        let pass = unsafe { self.start(self.start_unpack, data, count) };
        (Buffer::staged(Box::new(Pieces::new(&pass.0, 0, pass.0.len)), pass.0.len), pass)
    }
}

/// What the caller's functions expect, until its [`Pass`] is dropped.
struct State {
    generic: Generic,
    state: Opaque,
    len: usize,
    /// What `unpack` failed with. It is the receiver's affair, so the engine and the sender are not told.
    failure: AtomicI8,
}

// SAFETY: the functions are called only by the caller's threads, one at a time.
unsafe impl Send for State {}
// SAFETY: as above.
unsafe impl Sync for State {}

/// One pass over generic data. Dropping it tells the caller's functions that it is over.
pub struct Pass(Arc<State>);

impl Pass {
    /// Ends the pass just before `request` completes.
    pub fn attach(self, request: Request) {
        request.set_epilogue(move |_, _, status| first_failure(self.failure(), status));
    }

    fn failure(&self) -> Status {
        self.0.failure.load(Relaxed)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        // SAFETY: the state's contract.
        unsafe { (self.0.generic.finish)(self.0.state) }
    }
}

/// A range of packed data, as the engine reads or writes it.
struct Pieces {
    of: Arc<State>,
    start: usize,
    len: usize,
    /// What is packed, or is yet to be unpacked, and where in the range that starts.
    bytes: Vec<u8>,
    at: usize,
    /// How many of the bytes that are yet to be unpacked end with an element, by the sender's word.
    whole: usize,
}

impl Pieces {
    fn new(of: &Arc<State>, start: usize, len: usize) -> Self {
        Self { of: Arc::clone(of), start, len, bytes: Vec::new(), at: 0, whole: 0 }
    }

    /// Packs up to `most` bytes at `offset`, or more if no element fits those.
    fn pack(&mut self, offset: usize, most: usize) -> selvedge_base::error::Result<()> {
        let (room, is_last) = ((self.len - offset).min(most), self.len - offset <= most);
        self.bytes.try_reserve_exact(room.saturating_sub(self.bytes.len())).map_err(|_| Error::OutOfMemory)?;
        self.bytes.resize(room, 0);
        let mut done = 0;
        // The end of a piece may be too short for an element.
        while done < if is_last { room } else { room.div_ceil(2) } {
            let (rest, from) = (&mut self.bytes[done..], self.start + offset + done);
            // SAFETY: the state's contract, and the room is as long as it is said to be.
            let step = unsafe { (self.of.generic.pack)(self.of.state, from, rest.as_mut_ptr(), rest.len()) };
            if step == 0 && !is_last && done > 0 {
                break;
            } else if step == 0 && !is_last && most < PIECE {
                return self.pack(offset, PIECE);
            } else if step == 0 || step > rest.len() {
                self.bytes.clear();
                return Err(Error::Invalid("the datatype's `pack` disagrees with its `packed_size`"));
            }
            done += step;
        }
        self.bytes.truncate(done);
        self.at = offset;
        Ok(())
    }

    /// Says how many bytes are packed from `offset` on, after packing up to `most` if there are none.
    fn make_ready(&mut self, offset: usize, most: usize) -> selvedge_base::error::Result<usize> {
        if !(self.at..self.at + self.bytes.len()).contains(&offset) {
            if is_service_thread() {
                return Ok(0);
            }
            self.pack(offset, most)?;
        }
        Ok(self.fetched(offset).len())
    }

    fn unpack(&self, bytes: &[u8]) {
        if !bytes.is_empty() && self.of.failure.load(Relaxed) == UCS_OK {
            let (State { generic, state, .. }, to) = (&*self.of, self.start + self.at);
            // SAFETY: the state's contract.
            let status = unsafe { (generic.unpack)(*state, to, bytes.as_ptr(), bytes.len()) };
            self.of.failure.store(status.min(UCS_OK), Relaxed);
        }
    }

    /// Adds to the bytes that wait.
    fn keep(&mut self, offset: usize, bytes: &[u8]) {
        debug_assert_eq!(offset, self.at + self.bytes.len(), "a message's bytes come in order");
        self.bytes.extend_from_slice(bytes);
    }

    /// Unpacks as many of the bytes that wait as splits no element.
    fn unpack_ready(&mut self) {
        self.unpack_waiting(self.whole);
        self.unpack_waiting(self.bytes.len() / PIECE * PIECE);
    }

    /// Unpacks the first `len` of the bytes that wait.
    fn unpack_waiting(&mut self, len: usize) {
        self.unpack(&self.bytes[..len]);
        self.bytes.drain(..len);
        self.at += len;
        self.whole = self.whole.saturating_sub(len);
    }
}

// SAFETY: it has no extents.
unsafe impl Staged for Pieces {
    fn fetch(&mut self, offset: usize, _want: usize) -> selvedge_base::error::Result<usize> {
        self.make_ready(offset, PIECE)
    }

    fn fetch_step(&mut self, offset: usize, want: usize) -> selvedge_base::error::Result<(usize, bool)> {
        self.make_ready(offset, want.min(STEP)).map(|ready| (ready.min(want), ready <= want))
    }

    fn overlaps_from(&self) -> usize {
        2 * STEP
    }

    fn fetched(&self, offset: usize) -> &[u8] {
        &self.bytes[offset - self.at..]
    }

    fn store(&mut self, offset: usize, bytes: &[u8]) {
        if is_service_thread() {
            return self.keep(offset, bytes);
        }
        self.unpack_ready();
        let (filling, rest) =
            bytes.split_at(bytes.len().min(self.bytes.len().next_multiple_of(PIECE) - self.bytes.len()));
        self.keep(offset, filling);
        self.unpack_ready();
        let (whole, rest) = rest.split_at(rest.len() / PIECE * PIECE);
        self.unpack(whole);
        self.at += whole.len();
        self.bytes.extend_from_slice(rest);
    }

    fn store_elements(&mut self, offset: usize, bytes: &[u8]) {
        if self.bytes.is_empty() && !is_service_thread() {
            self.unpack(bytes);
            self.at += bytes.len();
        } else {
            self.keep(offset, bytes);
            self.whole = self.bytes.len();
            _ = self.settle();
        }
    }

    fn settle(&mut self) -> Poll<selvedge_base::error::Result<()>> {
        if !is_service_thread() {
            self.unpack_waiting(self.bytes.len());
        }
        if self.bytes.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn appetite(&mut self) -> usize {
        if is_service_thread() {
            return 0;
        }
        self.unpack_ready();
        WINDOW
    }

    unsafe fn part(&self, offset: usize, len: usize) -> Box<dyn Staged> {
        Box::new(Self::new(&self.of, self.start + offset, len))
    }
}

exports! {
    fn ucp_dt_create_generic(ops: &ucp_generic_dt_ops_t, context: Opaque, datatype_p: Out<u64>) -> Status {
        let generic = Generic::new(ops, context).ok_or(invalid("a function of the datatype is null"))?;
        datatype_p.set(Box::into_raw(Box::new(generic)).expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
        Ok(UCS_OK)
    }

    fn ucp_dt_destroy(datatype: u64) {
        // SAFETY: the caller gives back what it was given. Operations have their own copies.
        drop(Generic::pointer(datatype)?.map(|generic| unsafe { Box::from_raw(generic) }));
        Ok(())
    }
}
