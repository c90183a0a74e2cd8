//! Sends messages, and checks what their senders are told.

use selvedge_base::error::{Error, Result};
use selvedge_engine::{Class, Envelope, How, Level, Posted, Protocol};
use selvedge_wire::LinkId;

use crate::coverage::Seen;
use crate::memory::{Block, Lent, lend, text};
use crate::recorder::Token;
use crate::scenario::Dice;
use crate::world::{QUEUES, World};

/// Receives look at this many bits of a tag. The others number the message.
pub const TAG_BITS: u32 = 8;

/// Where a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Travelling,
    /// Some of its bytes have come, and no receive has matched it.
    Arriving,
    /// It waits for a receive or a handler.
    Kept,
    Matched,
    Received,
    /// The receiver discarded it with this code.
    Discarded(i32),
    /// Its queue, port or link closed, or its receive failed.
    Dropped,
}

pub struct Message {
    pub name: usize,
    pub envelope: Envelope,
    /// Only an active message has one.
    pub header: Option<&'static [u8]>,
    pub bytes: &'static [u8],
    pub level: Level,
    /// The source, until the sender may reuse it.
    pub block: Option<Block>,
    /// Whether it comes from or goes to a device that fails.
    pub faulty: bool,
    pub outcome: Option<Result<()>>,
    pub fate: Fate,
    /// The endpoint and link at which it arrived.
    pub at: Option<(usize, LinkId)>,
    pub announced: bool,
    /// Whether flushes wait for it, whatever receives are posted.
    pub eager: bool,
    /// Whether a handler must get it with its payload.
    pub whole: bool,
    /// Whether its send or its receive was ended early.
    pub aborted: bool,

    /// Whether the receiver had no queue for it.
    pub misdirected: bool,
}

impl World {
    pub fn send(&mut self, name: usize, active: bool) {
        let (len, how) = (self.scenario.len(&mut self.rng), self.scenario.how(&mut self.rng));
        self.send_as(name, active, len, how);
    }

    /// Sends enough to spend the credit.
    pub fn flood(&mut self, name: usize) {
        let (len, how) = (self.scenario.len(&mut self.rng).min(5000), self.scenario.how(&mut self.rng));
        let active = self.rng.percent(20);
        if self.messages.len() < 1500 {
            for _ in 0..self.rng.usize(..800) {
                self.send_as(name, active, len, How { fence: false, ..how });
            }
        }
    }

    /// Returns false if the engine was busy.
    pub fn send_as(&mut self, name: usize, active: bool, len: usize, how: How) -> bool {
        let (number, worker, channel) = (self.messages.len(), self.worker_of(name), self.names[name].channel);
        let peer = channel.peer;
        let rng = &mut self.rng;
        let envelope = Envelope {
            class: if rng.percent(75) { Class::Tagged } else { Class::Plain },
            context: if rng.percent(self.scenario.mistakes) { QUEUES as u16 } else { rng.percent(15).into() },
            tag: (number as u64) << TAG_BITS | rng.u64(..6),
            data: rng.bool().then(|| rng.u64(..)),
        };
        let header_len = rng.pick(&[0, 8, 31, 4096]).min(self.scenario.longest);
        let (header, bytes) = (active.then(|| text(rng, header_len)), text(rng, len));
        let block = self.arena.holding(bytes);
        // SAFETY: the arena outlives the engines.
        let Lent { buffer, faulty } = unsafe { lend(block, &self.scenario, rng) };
        let tries = how.level == Level::Inject && !how.fence && rng.bool();

        let ((engine, mut out), token) = (self.engine(worker), Token::Message(number));
        let posted = match header {
            None if tries && engine.try_send(&mut out, peer, envelope, bytes) => Ok(Posted::Done),
            None => engine.send(&mut out, channel, envelope, buffer, how, token),
            Some(header) if tries && engine.try_send_active(&mut out, peer, envelope.tag, header, bytes) => {
                Ok(Posted::Done)
            }
            Some(header) => engine.send_active(&mut out, channel, envelope.tag, header, buffer, how, token),
        };
        trace!(
            self,
            "name {name} sends message {number}: {len} bytes, active: {active}, {envelope:?} {how:?} {posted:?}"
        );
        if posted == Err(Error::Busy) {
            assert!(!how.queue, "an operation that may wait in line was refused");
            self.note(Seen::BusyCaller);
        } else {
            let level = if active { how.level.min(Level::Delivery) } else { how.level };
            let (block, fate) = (Some(block).filter(|_| !how.copy), Fate::Travelling);
            let wanted = if how.copy && how.protocol == Protocol::Auto { Protocol::Eager } else { how.protocol };
            let short =
                wanted == Protocol::Auto && len + header.map_or(0, <[u8]>::len) < self.scenario.limits.rendezvous;
            let eager = (short || matches!(wanted, Protocol::Eager | Protocol::Paced)) && level != Level::Match;
            let message = Message {
                eager,
                whole: eager && wanted != Protocol::Paced,
                aborted: false,

                name,
                envelope,
                header,
                bytes,
                level,
                block,
                faulty,
                outcome: None,
                fate,
                at: None,
                announced: false,
                misdirected: false,
            };
            self.messages.push(message);
            if posted != Ok(Posted::Pending) {
                self.message_ended(number, posted.map(drop));
            }
        }
        if how.copy || posted == Err(Error::Busy) {
            self.arena.retire(block);
        }
        self.check_events(worker);
        posted != Err(Error::Busy)
    }

    pub fn message_ended(&mut self, number: usize, result: Result<()>) {
        let message = &mut self.messages[number];
        assert!(message.outcome.replace(result).is_none(), "message {number} ended twice");
        if let Some(block) = message.block.take() {
            assert!(self.arena.holds(block, message.bytes), "the source of message {number} was written");
            self.arena.retire(block);
        }
        let Message { name, level, fate, faulty, misdirected, aborted, .. } = *message;
        let (near, far) = self.slots_of(name);
        let taken = matches!(fate, Fate::Matched | Fate::Received | Fate::Discarded(0));
        let sound = match result {
            Ok(()) => match level {
                Level::Inject => true,
                Level::Transmit if self.scenario.are_neighbours(near, far) => true,
                Level::Transmit | Level::Delivery => !matches!(fate, Fate::Travelling | Fate::Arriving),
                Level::Match => taken || fate == Fate::Dropped && (faulty || aborted || self.is_disturbed(name)),
            },
            Err(Error::Refused(code)) => fate == Fate::Discarded(code),
            Err(Error::Device(_)) => faulty,
            Err(Error::Invalid(_) | Error::PeerClosed) if misdirected => true,
            Err(Error::Cancelled | Error::TimedOut | Error::PeerClosed) if aborted => true,
            Err(error) => self.fault_explains(name, error),
        };
        if result.is_err() {
            self.note_failure(name);
        }
        assert!(sound, "message {number} ended with {result:?} at level {level:?} while it was {fate:?}");
    }
}
