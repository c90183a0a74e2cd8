//! One way for our reads and writes: from one of our NICs to one of the peer's.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_base::error::Result;
use selvedge_domain::{Extent, NicPin};

use super::queues::{CopyQueues, End, NicQueues};
use crate::device::Piece;
use crate::memory::{NicId, Span};
use crate::pins::Pin;
use crate::pool::Slot;

/// How long a lane stays closed after it has failed: the first time, and at most.
const PAUSE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));

#[derive(Clone, Copy)]
pub enum State {
    /// It may be opened from this time on.
    Closed(Option<Instant>),
    /// The peer has been asked for its end.
    Opening(End),
    /// Two NICs may have no network between them, so an empty write goes first.
    Probing(End),
    Up(End),
}

/// What is left of a span.
#[derive(Clone, Copy)]
pub struct Part {
    pub local: Extent,
    pub writes: bool,
    /// It has been written, and only the read that drives it into memory is missing.
    pub is_answered: bool,
    /// Which of the job's runs it lies in, and which of its keys lead to the peer's side.
    pub run: u32,
    pub keys: u32,
    pub offset: u64,
}

/// How a NIC reaches our side of a piece.
pub enum Via {
    Pin(Arc<Pin>),
    /// Through a copy in this slot.
    Slot(Slot),
    /// It has been written, and a read of one byte is to settle it.
    Nothing,
}

/// A piece of a job that a NIC has.
pub struct Flight {
    pub job: u64,
    pub part: Part,
    pub via: Via,
    /// It is a write that may still be on its way to memory when the peer's NIC has answered.
    pub is_relaxed: bool,
}

pub struct Lane {
    pub ours: NicId,
    pub theirs: NicId,
    pub state: State,
    /// Tells the answer to this opening from those to earlier ones.
    pub serial: u32,
    /// How often it has failed since it last worked.
    pub failures: u32,
    /// Entry `n` has the id `first + n`. It is empty once it has landed, and for a read that only settles writes.
    flights: VecDeque<Option<Flight>>,
    first: u32,
    /// The bytes in flight.
    pub bytes: usize,
    chain: Vec<Piece>,
    /// The end of the last relaxed write in the chain, unless a read follows it.
    unsettled: Option<Span>,
    /// Since when it has had pieces in flight and no answer, as far as a look has seen.
    silent_since: Option<Instant>,
}

impl Lane {
    pub fn new(ours: NicId, theirs: NicId) -> Self {
        let (flights, chain, state) = (VecDeque::new(), Vec::new(), State::Closed(None));
        Self {
            ours,
            theirs,
            state,
            serial: 0,
            failures: 0,
            flights,
            first: 0,
            bytes: 0,
            chain,
            unsettled: None,
            silent_since: None,
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Whether it has had work and no answer for this long, since somebody first asked.
    pub fn is_silent_for(&mut self, patience: Duration) -> bool {
        self.is_busy() && self.silent_since.get_or_insert_with(Instant::now).elapsed() > patience
    }

    /// Whether it is up and can take another piece. One place is kept for a read that settles the chain.
    pub fn has_room(&self, queues: &mut CopyQueues) -> bool {
        let State::Up(end) = self.state else { return false };
        let nic_queues = queues.get(end.nic);
        nic_queues.device.room(end.index) > nic_queues.chained + usize::from(self.chain.is_empty())
    }

    /// Adds a piece to the chain. `is_awaited` asks to hear of it without delay.
    pub fn add(&mut self, nic_queues: &mut NicQueues, flight: Flight, remote: Span, is_awaited: bool) {
        let writes = flight.part.writes && !flight.part.is_answered;
        let last_byte = Span { address: remote.address + u64::from(remote.len) - 1, len: 1, ..remote };
        let (local, slot, remote) = match &flight.via {
            Via::Pin(pin) => (pin.span(flight.part.local), None, remote),
            Via::Slot(slot) => (nic_queues.pool.span(*slot, remote.len), Some(*slot), remote),
            Via::Nothing => (nic_queues.pool.span(nic_queues.sink, 1), Some(nic_queues.sink), last_byte),
        };
        if flight.is_relaxed || !writes {
            self.unsettled = writes.then_some(last_byte);
        }
        nic_queues.chained += 1 + usize::from(self.chain.is_empty());
        self.bytes += flight.part.local.len;
        self.push(Some(flight), Piece { id: 0, writes, local, slot, remote, is_awaited });
    }

    fn push(&mut self, flight: Option<Flight>, piece: Piece) {
        self.chain.push(Piece { id: self.first.wrapping_add(self.flights.len() as u32), ..piece });
        self.flights.push_back(flight);
    }

    /// Posts the chain with one doorbell. A read drives relaxed writes into memory, so one follows them.
    pub fn ring(&mut self, queues: &mut CopyQueues) -> Result<()> {
        let (State::Up(end), 1..) = (self.state, self.chain.len()) else { return Ok(()) };
        let nic_queues = queues.get(end.nic);
        nic_queues.chained -= self.chain.len() + 1;
        if let Some(remote) = self.unsettled.take() {
            let (local, slot) = (nic_queues.pool.span(nic_queues.sink, 1), Some(nic_queues.sink));
            self.push(None, Piece { id: 0, writes: false, local, slot, remote, is_awaited: true });
        }
        if let Some(last) = self.chain.last_mut() {
            last.is_awaited = true;
        }
        let posted = nic_queues.device.copy(end.index, &self.chain, &mut nic_queues.pool);
        self.chain.clear();
        posted
    }

    /// Notes that the peer's NIC has answered a piece, and passes on those that have now landed.
    pub fn handle_answer(&mut self, id: u32, is_ordered: bool, mut landed: impl FnMut(Flight)) {
        let index = id.wrapping_sub(self.first) as usize;
        let Some(flight) = self.flights.get_mut(index) else { return };
        (self.failures, self.silent_since) = (0, None);
        if let Some(write) = flight.as_mut().filter(|flight| flight.is_relaxed) {
            write.part.is_answered = true;
            return;
        }
        let is_read = flight.as_ref().is_none_or(|flight| !flight.part.writes || flight.part.is_answered);
        let from = if is_ordered && is_read { 0 } else { index };
        for flight in self.flights.range_mut(from..=index).filter_map(Option::take) {
            self.bytes -= flight.part.local.len;
            landed(flight);
        }
        self.drop_landed(if is_ordered { index + 1 } else { usize::MAX });
    }

    /// Takes out a piece whose key was refused. For a read that only settles, that is the write whose key it has.
    pub fn take_refused(&mut self, id: u32) -> Option<Flight> {
        let index = id.wrapping_sub(self.first) as usize;
        let flight = self.flights.get_mut(index)?.take().or_else(|| self.take_last_answered(index))?;
        self.bytes -= flight.part.local.len;
        Some(flight)
    }

    fn take_last_answered(&mut self, before: usize) -> Option<Flight> {
        self.flights.range_mut(..before).rev().find_map(|flight| flight.take_if(|flight| flight.part.is_answered))
    }

    pub fn drop_landed(&mut self, most: usize) {
        let count = self.flights.iter().take(most).take_while(|flight| flight.is_none()).count();
        self.flights.drain(..count);
        self.first = self.first.wrapping_add(count as u32);
    }

    /// Closes it, for a while if it `has_failed`, and returns its flights. The NIC touches their memory no more.
    pub fn close(&mut self, queues: &mut CopyQueues, has_failed: bool) -> Vec<Flight> {
        let pause = has_failed.then(|| Instant::now() + (PAUSE.0 * (1 << self.failures.min(8))).min(PAUSE.1));
        self.failures += u32::from(has_failed);
        let before = std::mem::replace(&mut self.state, State::Closed(pause));
        let (State::Opening(end) | State::Probing(end) | State::Up(end)) = before else { return Vec::new() };
        queues.close(end);
        let flights: Vec<_> = self.flights.drain(..).flatten().collect();
        (self.bytes, self.silent_since) = (0, None);
        // Only a connection can be stopped. On other devices a request fails once its memory is not registered.
        for flight in flights.iter().filter(|_| !queues.get(end.nic).abilities.is_connected) {
            if let Via::Pin(pin) = &flight.via {
                pin.end();
            }
        }
        flights
    }
}
