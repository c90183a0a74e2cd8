//! Keeps packets until they have arrived, and says which to transmit next.

use std::collections::VecDeque;

use crate::datagram::Micros;
use crate::datagram::congestion::{RoundTrip, Window};
use crate::datagram::header::{Header, WINDOW_LIMIT, distance};

/// A packet is lost at once if one sent this many transmissions later has arrived.
const OVERTAKEN_BY: i32 = 3;
const STALE: i32 = 1 << 30;
const FIRST_BACK_OFF: Micros = 100;
const LONGEST_BACK_OFF: Micros = 100_000;

/// Who finds out that a packet has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// The peer acknowledges, and packets may be lost.
    Peer,
    /// The device reports the fate of each packet.
    Device,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    InFlight,
    Arrived,
}

struct Entry<P> {
    packet: P,
    state: State,
    serial: u32,
    sent_at: Micros,
}

/// The sending half of a link. `P` is the caller's handle for a packet's bytes.
pub struct Sender<P> {
    recovery: Recovery,
    capacity: usize,
    /// Entry `n` is packet `first + n`.
    entries: VecDeque<Entry<P>>,
    first: u32,
    /// The entries before this one have been transmitted at least once.
    fresh: usize,
    /// How many of those wait to be transmitted again.
    again: usize,
    in_flight: usize,
    serial: u32,
    window: Window,
    /// Losses among transmissions up to this one have already shrunk the window.
    shrunk_at: u32,
    round_trip: RoundTrip,
    /// The highest serial that the peer has seen, as of its last exact report.
    reported: u32,
    /// When packets overtaken by that one count as lost.
    overtaken_until: Option<Micros>,
    /// When the last packet left or was acknowledged.
    active_at: Micros,
    /// Timeouts or refusals since a packet last arrived.
    tries: u32,
    /// The next transmission follows a timeout, and may exceed the window.
    probing: bool,
    paused_until: Option<Micros>,
}

impl<P> Sender<P> {
    /// Starts a stream at `first` that keeps up to `capacity` packets.
    pub fn new(recovery: Recovery, capacity: usize, first: u32) -> Self {
        let capacity = capacity.clamp(1, WINDOW_LIMIT);
        Self {
            recovery,
            capacity,
            entries: VecDeque::new(),
            first,
            fresh: 0,
            again: 0,
            in_flight: 0,
            serial: first,
            window: Window::new(capacity),
            shrunk_at: first,
            round_trip: RoundTrip::default(),
            reported: first,
            overtaken_until: None,
            active_at: 0,
            tries: 0,
            probing: false,
            paused_until: None,
        }
    }

    /// How many more packets may be pushed.
    pub fn room(&self) -> usize {
        self.capacity - self.entries.len()
    }

    /// Whether every packet has arrived and has been taken back.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many packets wait for a transmission.
    pub fn waiting(&self) -> usize {
        self.again + self.entries.len() - self.fresh
    }

    /// Appends a packet to the stream. There must be [`room`](Self::room).
    pub fn push(&mut self, packet: P) {
        assert!(self.room() > 0, "the window is full");
        self.entries.push_back(Entry { packet, state: State::Waiting, serial: 0, sent_at: 0 });
    }

    /// Whether a new packet could leave at once, with no need to know the time.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.recovery == Recovery::Device && self.tries == 0 && self.paused_until.is_none() && self.waiting() == 0
    }

    /// Appends a packet that the caller transmits at once. The sender must be [clear](Self::is_clear), and have room.
    #[inline(always)]
    pub fn push_transmitted(&mut self, packet: P) -> Header {
        self.entries.push_back(Entry { packet, state: State::InFlight, serial: 0, sent_at: 0 });
        (self.fresh, self.in_flight) = (self.fresh + 1, self.in_flight + 1);
        self.header(self.fresh - 1)
    }

    /// The last packet, if it has never left and so may still grow.
    pub fn unsent_tail(&mut self) -> Option<&mut P> {
        let unsent = self.fresh < self.entries.len();
        self.entries.back_mut().filter(|_| unsent).map(|entry| &mut entry.packet)
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) has a packet.
    pub fn can_transmit(&self) -> bool {
        let allowed = match self.recovery {
            Recovery::Peer => self.in_flight < self.window.packets() || self.probing,
            // After a refusal, one packet at a time finds out whether the peer has room again.
            Recovery::Device => self.paused_until.is_none() && (self.tries == 0 || self.in_flight == 0),
        };
        allowed && self.waiting() > 0
    }

    /// The next packet, which the caller must transmit.
    pub fn poll_transmit(&mut self, now: Micros) -> Option<(Header, &mut P)> {
        if !self.can_transmit() {
            return None;
        }
        let index = if self.again > 0 {
            self.again -= 1;
            self.entries.iter().position(|entry| entry.state == State::Waiting)?
        } else {
            self.fresh += 1;
            self.fresh - 1
        };
        if self.in_flight == 0 || self.probing {
            self.active_at = now;
        }
        self.in_flight += 1;
        self.serial = self.serial.wrapping_add(1);
        // Marks that are left behind for long would seem to lie ahead once the serial wraps.
        for mark in [&mut self.reported, &mut self.shrunk_at] {
            if distance(*mark, self.serial) > STALE {
                *mark = mark.wrapping_add(1);
            }
        }
        let stuck = self.in_flight >= self.window.packets() || (self.room() == 0 && self.waiting() == 0);
        let flags = if std::mem::take(&mut self.probing) || stuck { Header::URGENT } else { 0 };
        let header = Header { flags: flags.into(), serial: self.serial.into(), ..self.header(index) };
        let entry = &mut self.entries[index];
        (entry.state, entry.serial, entry.sent_at) = (State::InFlight, self.serial, now);
        Some((header, &mut entry.packet))
    }

    /// Takes back the oldest packet, once it has arrived.
    pub fn poll_arrived(&mut self) -> Option<P> {
        let entry = self.entries.pop_front_if(|entry| entry.state == State::Arrived)?;
        self.first = self.first.wrapping_add(1);
        self.fresh -= 1;
        Some(entry.packet)
    }

    /// Gives up the stream. Each packet that may not have arrived comes with a header for sending it another way.
    pub fn abandon(&mut self) -> Vec<(Option<Header>, P)> {
        let empty = Self::new(self.recovery, self.capacity, self.first.wrapping_add(self.entries.len() as u32));
        let mut old = std::mem::replace(self, empty);
        let entries = std::mem::take(&mut old.entries).into_iter().enumerate();
        entries
            .map(|(index, entry)| ((entry.state != State::Arrived).then(|| old.header(index)), entry.packet))
            .collect()
    }

    fn header(&self, index: usize) -> Header {
        Header::at(self.first.wrapping_add(index as u32))
    }

    /// Takes the acknowledgement from any packet of the link.
    pub fn handle_packet(&mut self, header: &Header, payload: &[u8], now: Micros) {
        let (ack, echo) = (header.ack.get(), header.echo.get());
        let Some(arrived) = self.index(ack).filter(|&arrived| arrived <= self.fresh) else { return };
        for index in 0..arrived {
            self.acknowledge(index, echo, now);
        }
        if !header.has(Header::ACK) {
            return;
        }
        for ahead in 0..(self.fresh - arrived).min(8 * payload.len()) {
            if payload[ahead / 8] & (1 << (ahead % 8)) != 0 {
                self.acknowledge(arrived + ahead, echo, now);
            }
        }
        if distance(self.reported, echo) > 0 {
            self.reported = echo;
            self.find_losses(OVERTAKEN_BY, now);
        }
    }

    fn acknowledge(&mut self, index: usize, echo: u32, now: Micros) {
        if self.settle(index) {
            self.active_at = now;
            self.window.grow();
            if self.entries[index].serial == echo {
                self.round_trip.sample(now.saturating_sub(self.entries[index].sent_at));
            }
        }
    }

    /// Notes that a transmitted packet has arrived, and says whether that is news.
    fn settle(&mut self, index: usize) -> bool {
        match std::mem::replace(&mut self.entries[index].state, State::Arrived) {
            State::Arrived => return false,
            State::InFlight => self.in_flight -= 1,
            State::Waiting => self.again -= 1,
        }
        (self.tries, self.probing) = (0, false);
        true
    }

    fn find_losses(&mut self, overtaken_by: i32, now: Micros) {
        let mut undecided = false;
        for index in 0..self.fresh {
            let Entry { state: State::InFlight, serial, .. } = self.entries[index] else { continue };
            let behind = distance(serial, self.reported);
            if behind < overtaken_by {
                undecided |= behind > 0;
                continue;
            }
            self.requeue(index);
            if distance(self.shrunk_at, serial) > 0 {
                self.window.shrink();
                self.shrunk_at = self.serial;
            }
        }
        self.overtaken_until = undecided.then(|| now + self.round_trip.lateness());
    }

    fn requeue(&mut self, index: usize) {
        self.entries[index].state = State::Waiting;
        self.in_flight -= 1;
        self.again += 1;
    }

    fn index(&self, sequence: u32) -> Option<usize> {
        usize::try_from(distance(self.first, sequence)).ok()
    }

    /// The device has delivered this packet.
    pub fn handle_delivery(&mut self, sequence: u32) {
        if let Some(index) = self.index(sequence).filter(|&index| index < self.fresh) {
            self.settle(index);
        }
    }

    /// The peer had no buffer for this packet. It is sent again after a pause that doubles.
    pub fn handle_refusal(&mut self, sequence: u32, now: Micros) {
        let Some(index) = self.index(sequence).filter(|&index| index < self.fresh) else { return };
        if self.entries[index].state == State::InFlight {
            self.requeue(index);
        }
        if self.paused_until.is_none() {
            self.paused_until = Some(now + (FIRST_BACK_OFF << self.tries.min(10)).min(LONGEST_BACK_OFF));
            self.tries = self.tries.saturating_add(1);
        }
    }

    /// When [`handle_timeout`](Self::handle_timeout) has something to do.
    pub fn deadline(&self) -> Option<Micros> {
        match self.recovery {
            Recovery::Device => self.paused_until,
            Recovery::Peer if self.in_flight == 0 || self.probing => None,
            Recovery::Peer => self.overtaken_until.or(Some(self.active_at + self.round_trip.timeout(self.tries))),
        }
    }

    /// Acts on the [`deadline`](Self::deadline), if it has passed.
    pub fn handle_timeout(&mut self, now: Micros) {
        if self.deadline().is_none_or(|deadline| now < deadline) || self.paused_until.take().is_some() {
            return;
        }
        if self.overtaken_until.is_some() {
            return self.find_losses(1, now);
        }
        // The peer may only be busy, so one packet asks. The answer shows which others were lost.
        if let Some(index) = self.entries.iter().position(|entry| entry.state == State::InFlight) {
            self.requeue(index);
            (self.probing, self.tries) = (true, self.tries.saturating_add(1));
        }
    }
}
