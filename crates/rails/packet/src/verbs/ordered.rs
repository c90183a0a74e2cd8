//! A send queue whose work completes in order, so that one completion can stand for many requests.

use std::collections::VecDeque;

use selvedge_base::error::Result;

use super::pair::{QueuePair, ranges};
use super::rings::{Completion, Opcode, Request, SendRing};
use crate::device::{Packet, Piece, WorkCompletion};
use crate::memory::Span;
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
    pub fn success(self) -> WorkCompletion {
        match self {
            Self::Send { sequence, .. } => WorkCompletion::Delivered(sequence),
            Self::Copy { id, .. } => WorkCompletion::Copied(id),
            Self::Probe => WorkCompletion::Reached,
        }
    }
}

/// The requests that have not completed.
struct Posted {
    work: VecDeque<Work>,
    /// The serial number of the next request.
    next: u32,
    /// How many follow the last that asked for a completion, and how many may.
    unsignalled: usize,
    most_unsignalled: usize,
}

impl Posted {
    /// Starts the next request. A full queue always has one that will complete.
    #[inline(always)]
    fn add(&mut self, work: Work, opcode: Opcode, is_awaited: bool, (ranges, count): ([Span; 2], usize)) -> Request {
        let (serial, is_signalled) = (self.next, is_awaited || self.unsignalled >= self.most_unsignalled);
        self.work.push_back(work);
        self.next = serial.wrapping_add(1);
        self.unsignalled = if is_signalled { 0 } else { self.unsignalled + 1 };
        let (is_solicited, is_inline, word, address, key, queue_key) = Default::default();
        Request { serial, opcode, is_signalled, is_solicited, is_inline, word, ranges, count, address, key, queue_key }
    }
}

/// Posting needs [`room`](Self::room) for all that is posted.
pub(super) struct SendQueue<Ring> {
    ring: Ring,
    pub pair: QueuePair,
    depth: usize,
    posted: Posted,
}

impl<Ring: SendRing> SendQueue<Ring> {
    pub fn new(ring: Ring, pair: QueuePair, depth: usize) -> Self {
        let (work, most_unsignalled) = (VecDeque::with_capacity(depth), SIGNAL_EVERY.min(depth) - 1);
        Self { ring, pair, depth, posted: Posted { work, next: 0, unsignalled: 0, most_unsignalled } }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.posted.work.len()
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.depth - self.len()
    }

    /// Whether no completion is due.
    pub fn is_quiet(&self) -> bool {
        self.len() == self.posted.unsignalled
    }

    /// Posts packets with one doorbell. `address` completes each request.
    #[inline]
    pub fn send(
        &mut self,
        packets: &[Packet],
        pool: &mut Pool,
        mut address: impl FnMut(&Packet, &mut Request),
    ) -> Result<()> {
        assert!(packets.len() <= self.room());
        let inline = self.pair.inline;
        match packets {
            // Most calls have one short packet.
            [packet @ Packet { lent: None, .. }] if (1..=inline).contains(&packet.len) => {
                let work = Work::Send { slot: packet.slot, sequence: packet.sequence };
                let bytes = ([pool.span(packet.slot, packet.len); 2], 1);
                let mut request = self.posted.add(work, Opcode::Send, packet.is_awaited || pool.is_crowded(), bytes);
                pool.hold(packet.slot);
                request.is_inline = true;
                address(packet, &mut request);
                // SAFETY: there is room, and the bytes are copied.
                unsafe { self.ring.post_one(request) }
            }
            _ => self.send_chain(packets, pool, address),
        }
    }

    #[inline(never)]
    fn send_chain(
        &mut self,
        packets: &[Packet],
        pool: &mut Pool,
        mut address: impl FnMut(&Packet, &mut Request),
    ) -> Result<()> {
        let request = |(index, packet): (usize, &Packet)| {
            pool.hold(packet.slot);
            let next = packets.get(index + 1);
            let ends_loan = packet.lent.is_some() && next.is_none_or(|next| next.lent.is_none());
            let is_awaited = ends_loan || next.is_none() && (packet.is_awaited || pool.is_crowded());
            let work = Work::Send { slot: packet.slot, sequence: packet.sequence };
            let mut request = self.posted.add(work, Opcode::Send, is_awaited, ranges(packet, pool));
            request.is_inline = packet.lent.is_none() && (1..=self.pair.inline).contains(&packet.len);
            address(packet, &mut request);
            request
        };
        // SAFETY: there is room, the slots are held, and a loan ends its key before its memory goes.
        unsafe { self.ring.post(packets.iter().enumerate().map(request)) }
    }

    /// Posts reads and writes with one doorbell.
    pub fn copy(&mut self, pieces: &[Piece], pool: &mut Pool) -> Result<()> {
        assert!(pieces.len() <= self.room());
        let request = |&Piece { id, writes, local, slot, remote, is_awaited }: &Piece| {
            if let Some(slot) = slot {
                pool.hold(slot);
            }
            let opcode = if writes { Opcode::Write } else { Opcode::Read };
            let request = self.posted.add(Work::Copy { slot, id }, opcode, is_awaited, ([local; 2], 1));
            let is_inline = writes && slot.is_some() && local.len <= self.pair.inline;
            Request { is_inline, address: remote.address, key: remote.key, ..request }
        };
        // SAFETY: there is room, and the slots are held. A request whose memory is no longer registered only fails.
        unsafe { self.ring.post(pieces.iter().map(request)) }
    }

    /// Posts an empty write, for which no key is checked.
    pub fn probe(&mut self) -> Result<()> {
        assert!(self.room() > 0);
        let request = self.posted.add(Work::Probe, Opcode::Write, true, ([Span::default(); 2], 0));
        // SAFETY: there is room, and it names no memory.
        unsafe { self.ring.post_one(request) }
    }

    #[inline]
    fn index_of(&self, completion: &Completion) -> usize {
        self.ring.serial_of(completion).wrapping_sub(self.posted.next).wrapping_add(self.len() as u32) as usize
    }

    #[inline]
    pub fn work_of(&self, completion: &Completion) -> Option<Work> {
        self.posted.work.get(self.index_of(completion)).copied()
    }

    /// Takes back the requests before one that has completed, and that one if it `is_done`.
    #[inline]
    pub fn complete(&mut self, completion: &Completion, is_done: bool, pool: &mut Pool, done: impl FnMut(Work)) {
        let index = self.index_of(completion);
        if index < self.len() {
            self.take_back(index + usize::from(is_done), pool, done);
        }
    }

    /// Takes back every request of a queue pair that has stopped.
    pub fn abandon(mut self, pool: &mut Pool) -> QueuePair {
        self.take_back(self.len(), pool, drop);
        self.pair
    }

    #[inline]
    fn take_back(&mut self, count: usize, pool: &mut Pool, mut done: impl FnMut(Work)) {
        for work in self.posted.work.drain(..count) {
            if let Some(slot) = work.slot() {
                pool.release(slot);
            }
            done(work);
        }
        self.posted.unsignalled = self.posted.unsignalled.min(self.len());
    }
}
