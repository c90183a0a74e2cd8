//! Puts packets back in order, drops duplicates, and says when to acknowledge.

use std::collections::VecDeque;

use crate::datagram::Micros;
use crate::datagram::congestion::ACK_DELAY;
use crate::datagram::header::{Header, Selective, WINDOW_LIMIT, distance};

/// Bounds what is held for one peer. It exceeds the window because a reliable device reports a packet delivered
/// while it still lies in the receive queue.
const AHEAD_LIMIT: usize = 16 * WINDOW_LIMIT;
/// This many packets are acknowledged without delay.
const ACK_EVERY: u32 = 16;
/// The most buffers that are kept for packets that come early, which on EFA is usual.
const SPARE_MAX: usize = 16;

/// Why a packet that came early could not be kept.
#[derive(Debug, PartialEq, Eq)]
pub enum NotKept {
    /// It lies further ahead than a correct sender can be.
    TooFarAhead,
    /// There is no memory for it.
    OutOfMemory,
}

/// The receiving half of a link.
pub struct Receiver {
    next: u32,
    /// Entry `n` is packet `next + n`, if it came early.
    early: VecDeque<Option<Vec<u8>>>,
    spare: Vec<Vec<u8>>,
    echo: u32,
    unacknowledged: u32,
    /// The sender needs to know exactly what has arrived, which only a packet of its own can say.
    report: bool,
    delayed_until: Option<Micros>,
}

impl Receiver {
    /// Expects the stream to start at `first`.
    pub fn new(first: u32) -> Self {
        Self {
            next: first,
            early: VecDeque::new(),
            spare: Vec::new(),
            echo: first,
            unacknowledged: 0,
            report: false,
            delayed_until: None,
        }
    }

    /// Takes any packet of the link, and delivers the payloads that are next in the stream.
    #[inline]
    pub fn handle_packet(
        &mut self,
        header: &Header,
        payload: &[u8],
        now: Micros,
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<(), NotKept> {
        if header.has(Header::ACK) {
            return Ok(());
        }
        if distance(self.echo, header.serial.get()) > 0 {
            self.echo = header.serial.get();
        }
        self.unacknowledged = self.unacknowledged.saturating_add(1);
        self.delayed_until.get_or_insert(now + ACK_DELAY);
        let ahead = distance(self.next, header.sequence());
        self.report |= ahead != 0 || !self.early.is_empty() || header.has(Header::URGENT);
        if ahead != 0 {
            return usize::try_from(ahead).map_or(Ok(()), |ahead| self.hold(ahead, payload));
        }
        deliver(payload);
        loop {
            self.next = self.next.wrapping_add(1);
            let used = self.early.pop_front().flatten();
            self.spare.extend(used.filter(|_| self.spare.len() < SPARE_MAX));
            let Some(Some(payload)) = self.early.front() else { return Ok(()) };
            deliver(payload);
        }
    }

    fn hold(&mut self, ahead: usize, payload: &[u8]) -> Result<(), NotKept> {
        if ahead >= AHEAD_LIMIT {
            return Err(NotKept::TooFarAhead);
        }
        let (missing, mut copy) = ((ahead + 1).saturating_sub(self.early.len()), self.spare.pop().unwrap_or_default());
        copy.clear();
        self.early.try_reserve(missing).and(copy.try_reserve_exact(payload.len())).map_err(|_| NotKept::OutOfMemory)?;
        copy.extend_from_slice(payload);
        self.early.resize(self.early.len() + missing, None);
        self.early[ahead].get_or_insert(copy);
        Ok(())
    }

    /// Lets an acknowledgement ride on an outgoing packet.
    pub fn stamp(&mut self, header: &mut Header) {
        (header.ack, header.echo) = (self.next.into(), self.echo.into());
        (self.unacknowledged, self.delayed_until) = (0, None);
    }

    /// When an acknowledgement has to leave in a packet of its own.
    pub fn deadline(&self) -> Option<Micros> {
        if self.report || self.unacknowledged >= ACK_EVERY { Some(0) } else { self.delayed_until }
    }

    /// Makes a packet that tells exactly what has arrived.
    pub fn acknowledge(&mut self) -> (Header, Selective) {
        let mut header = Header { flags: Header::ACK.into(), ..Header::default() };
        self.stamp(&mut header);
        self.report = false;
        let mut arrived = [0; size_of::<Selective>()];
        for (ahead, payload) in self.early.iter().take(WINDOW_LIMIT).enumerate() {
            arrived[ahead / 8] |= u8::from(payload.is_some()) << (ahead % 8);
        }
        (header, arrived)
    }
}
