//! A send queue whose work completes in order, so that one completion can stand for many requests.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use selvedge_base::error::Result;

use super::abi::*;
use super::owned::check;
use super::queues::{QueuePair, ranges};
use crate::device::{BATCH, Outcome, Packet, Piece};
use crate::pool::{Pool, Slot};

/// At least one request in so many asks for a completion.
const SIGNAL_EVERY: usize = 8;

/// A request that the device has.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Send { slot: Slot, sequence: u32 },
    Copy { slot: Option<Slot>, id: u32 },
    Probe,
}

impl Work {
    /// The slot that it holds.
    pub fn slot(self) -> Option<Slot> {
        match self {
            Self::Send { slot, .. } => Some(slot),
            Self::Copy { slot, .. } => slot,
            Self::Probe => None,
        }
    }

    /// What its success means.
    pub fn outcome(self) -> Outcome {
        match self {
            Self::Send { sequence, .. } => Outcome::Delivered(sequence),
            Self::Copy { id, .. } => Outcome::Copied(id),
            Self::Probe => Outcome::Reached,
        }
    }
}

pub(super) struct SendQueue {
    pub pair: QueuePair,
    depth: usize,
    /// The high half of every request's id.
    tag: u32,
    posted: VecDeque<Work>,
    /// The low half of the id of the oldest request.
    first: u32,
    /// How many requests follow the last that asked for a completion.
    unsignalled: usize,
}

impl SendQueue {
    pub fn new(pair: QueuePair, depth: usize, tag: u32) -> Self {
        Self { pair, depth, tag, posted: VecDeque::with_capacity(depth), first: 0, unsignalled: 0 }
    }

    pub fn tag_of(completion: &ibv_wc) -> u32 {
        (completion.wr_id >> 32) as u32
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.depth - self.len()
    }

    /// Whether no completion is due.
    pub fn is_quiet(&self) -> bool {
        self.len() == self.unsignalled
    }

    /// Starts the next request. A full queue always has one that will complete.
    #[inline]
    fn request(&mut self, work: Work, opcode: u32, awaited: bool) -> ibv_send_wr {
        let wr_id = u64::from(self.tag) << 32 | u64::from(self.first.wrapping_add(self.len() as u32));
        self.posted.push_back(work);
        let signalled = awaited || self.unsignalled + 1 >= SIGNAL_EVERY.min(self.depth);
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        ibv_send_wr { wr_id, opcode, send_flags: if signalled { IBV_SEND_SIGNALED } else { 0 }, ..Default::default() }
    }

    /// Posts packets with one doorbell. `address` completes each request.
    #[inline]
    pub fn send(
        &mut self,
        packets: &[Packet],
        pool: &mut Pool,
        mut address: impl FnMut(&Packet, &mut ibv_send_wr),
    ) -> Result<()> {
        let mut chain = [const { MaybeUninit::<(ibv_send_wr, [ibv_sge; 2])>::uninit() }; BATCH];
        let mut first = null_mut();
        let mut link = &raw mut first;
        for (index, (place, packet)) in chain.iter_mut().zip(packets).enumerate() {
            pool.hold(packet.slot);
            let next = packets.get(index + 1);
            let ends_loan = packet.lent.is_some() && next.is_none_or(|next| next.lent.is_none());
            let awaited = ends_loan || next.is_none() && (packet.is_awaited || pool.is_crowded());
            let work = Work::Send { slot: packet.slot, sequence: packet.sequence };
            let (list, count) = ranges(packet, pool);
            let (request, list) = place.write((self.request(work, IBV_WR_SEND, awaited), list));
            (request.sg_list, request.num_sge) = (list.as_mut_ptr(), count as c_int);
            if count == 1 && packet.lent.is_none() && packet.len <= self.pair.inline {
                request.send_flags |= IBV_SEND_INLINE;
            }
            address(packet, request);
            let request = &raw mut *request;
            // SAFETY: both point into this frame.
            unsafe {
                *link = request;
                link = &raw mut (*request).next;
            }
        }
        // SAFETY: the chain lies in this frame, and its slots are held.
        unsafe { self.post(first) }
    }

    /// Posts reads and writes with one doorbell.
    pub fn copy(&mut self, pieces: &[Piece], pool: &mut Pool) -> Result<()> {
        let mut request = |&Piece { id, writes, local, slot, remote, is_awaited }: &Piece| {
            slot.into_iter().for_each(|slot| pool.hold(slot));
            let opcode = if writes { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ };
            let mut request = self.request(Work::Copy { slot, id }, opcode, is_awaited);
            (request.num_sge, request.address_or_ah, request.rkey_or_qpn) = (1, remote.address, remote.key);
            if writes && slot.is_some() && local.len <= self.pair.inline {
                request.send_flags |= IBV_SEND_INLINE;
            }
            (request, ibv_sge::from(local))
        };
        let (mut chain, mut first) = (pieces.iter().map(&mut request).collect::<Vec<_>>(), null_mut());
        for (request, range) in chain.iter_mut().rev() {
            (request.next, request.sg_list) = (first, range);
            first = request;
        }
        // SAFETY: the chain lives until the call returns. A request whose memory is no longer registered only fails.
        unsafe { self.post(first) }
    }

    /// Posts an empty write, for which no key is checked.
    pub fn probe(&mut self) -> Result<()> {
        let mut request = self.request(Work::Probe, IBV_WR_RDMA_WRITE, true);
        // SAFETY: it names no memory.
        unsafe { self.post(&mut request) }
    }

    /// # Safety
    /// The chain must be complete, and its memory held until it completes.
    #[inline]
    unsafe fn post(&mut self, first: *mut ibv_send_wr) -> Result<()> {
        let (pair, mut refused) = (self.pair.get(), null_mut());
        // SAFETY: the caller's promise. Every provider has this call.
        let code = unsafe { (*(*pair).context).post_send.unwrap_unchecked()(pair, first, &mut refused) };
        check(code, "posting a send")
    }

    #[inline]
    fn index_of(&self, completion: &ibv_wc) -> usize {
        (completion.wr_id as u32).wrapping_sub(self.first) as usize
    }

    #[inline]
    pub fn work_of(&self, completion: &ibv_wc) -> Option<Work> {
        self.posted.get(self.index_of(completion)).copied()
    }

    /// Takes back the requests before one that has completed, and that one if it `is_done`.
    #[inline]
    pub fn complete(&mut self, completion: &ibv_wc, is_done: bool, pool: &mut Pool, done: impl FnMut(Work)) {
        let index = self.index_of(completion);
        if index < self.len() {
            self.take_back(index + usize::from(is_done), pool, done);
        }
    }

    /// Takes back every request of a queue pair that has stopped.
    pub fn abandon(&mut self, pool: &mut Pool) {
        self.take_back(self.len(), pool, drop);
    }

    #[inline]
    fn take_back(&mut self, count: usize, pool: &mut Pool, mut done: impl FnMut(Work)) {
        for work in self.posted.drain(..count) {
            if let Some(slot) = work.slot() {
                pool.release(slot);
            }
            done(work);
        }
        self.first = self.first.wrapping_add(count as u32);
        self.unsignalled = self.unsignalled.min(self.len());
    }
}
