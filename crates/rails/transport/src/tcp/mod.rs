//! Rails over TCP. Sockets are written straight from the link's log.
//!
//! A rail has one socket, whose end is the rail's. While bulk data waits it may have more, and is then striped.

mod cork;
mod early;
mod framer;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod health;
mod load;
mod piece;
mod reader;
mod sides;
mod stream;
mod stripes;
mod subflow;
#[cfg(test)]
mod tests;

use std::time::Instant;

use selvedge_base::error::Error;
use selvedge_wire::replay::Replay;
use selvedge_wire::{Inbox, LinkId};

pub use health::{keep_alive, limit_retransmission, tune};
pub use load::Sample;
pub use reader::Scratch;
pub use stream::Stream;
pub use subflow::{Ends, Stage, Subflow};

use crate::Traffic;
use crate::fault::Fault;

/// A rail that may be striped asks after each of these whether its bytes wait, so no more are bound to a slow socket.
const BULK: u64 = 256 << 10;

pub struct TcpRail {
    /// The first is the rail's own.
    subflows: Vec<Subflow>,
    stripes: Option<Box<stripes::Stripes>>,
    /// Whether it turns to stripes when bulk data waits, and what its socket will have written when it next asks.
    pub may_stripe: bool,
    next_question: u64,
    cork: cork::Cork,
    reader: reader::Reader,
    pub traffic: Traffic,
    /// The round of polling in which it last wrote. More sends in that round are a burst, and wait.
    round: u64,
}

/// Says which sends may wait for company.
#[derive(Clone, Copy, Default)]
pub struct Round {
    pub number: u64,
    /// Whether a flush is about to come, so that all may wait.
    pub corked: bool,
}

impl TcpRail {
    pub fn new(stream: Stream) -> Self {
        let ((cork, reader, traffic), subflows) = (Default::default(), vec![Subflow::new(stream, Stage::Open, false)]);
        Self { subflows, stripes: None, may_stripe: false, next_question: BULK, cork, reader, traffic, round: u64::MAX }
    }

    pub fn subflows(&self) -> &[Subflow] {
        &self.subflows
    }

    pub fn streams(&mut self) -> impl Iterator<Item = &mut Stream> {
        self.subflows.iter_mut().map(|subflow| &mut subflow.stream)
    }

    /// The sockets that have something to write.
    pub fn streams_wanting_room(&mut self, replay: &Replay) -> impl Iterator<Item = &mut Stream> {
        let has_more = replay.has_unsent() || self.stripes.as_ref().is_some_and(|stripes| stripes.holds_pieces());
        let is_alone = self.stripes.is_none();
        let wanting = self.subflows.iter_mut().filter(move |it| is_alone || stripes::wants_room(it, has_more));
        wanting.map(|subflow| &mut subflow.stream)
    }

    /// Writes if the log has gathered all that it may.
    #[inline]
    pub fn make_room(&mut self, replay: &mut Replay) {
        if replay.has_gathered() {
            self.write(replay);
        }
    }

    /// Writes the frame that was just finished, unless it had better wait for more. What `is_lent` never does.
    #[inline]
    pub fn send(&mut self, replay: &mut Replay, is_lent: bool, round: Round) {
        replay.acknowledge_if_due();
        if replay.is_in_frame() {
            return;
        }
        if is_lent {
            let first = &self.subflows[0].stream;
            if !first.is_blocked() && self.stripes.is_none() {
                self.cork.note_write(&first.socket, round.number);
            }
            self.write(replay);
        } else if !(round.corked || std::mem::replace(&mut self.round, round.number) == round.number) {
            self.write(replay);
        }
    }

    fn write(&mut self, replay: &mut Replay) -> bool {
        let mut any = false;
        while self.stripes.is_none() {
            let first = &mut self.subflows[0];
            if first.is_between_pieces() {
                let (start, end) = (replay.taken(), replay.stream_len());
                let end = if self.may_stripe { end.min(start + BULK) } else { end };
                if start == end || !first.start(replay, start..end) {
                    return any;
                }
            } else if !first.write(replay) {
                return any;
            }
            replay.advance_to(first.sending().start);
            any = true;
            let is_blocked = first.stream.is_blocked();
            if self.may_stripe && first.written >= self.next_question {
                self.stripe_if_bulk_waits(replay);
            }
            if is_blocked {
                return true;
            }
        }
        self.stripes.as_mut().is_some_and(|it| it.write(&mut self.subflows, replay, Instant::now())) | any
    }

    #[cold]
    fn stripe_if_bulk_waits(&mut self, replay: &mut Replay) {
        let first = &self.subflows[0];
        self.next_question = first.written + BULK;
        if first.stream.unacknowledged() >= BULK / 4 && replay.is_resumed() {
            self.start_stripes(replay, Instant::now());
        }
    }

    /// Writes what is held, and says whether the kernel took any.
    pub fn flush(&mut self, replay: &mut Replay) -> bool {
        let any = self.write(replay);
        self.cork.pull(&self.subflows[0].stream.socket);
        any
    }

    /// Whether bytes wait for a [`flush`](Self::flush).
    #[inline]
    pub fn holds_bytes(&self, replay: &Replay) -> bool {
        replay.has_unsent()
            || self.cork.is_in()
            || self.stripes.as_ref().is_some_and(|stripes| stripes.holds_pieces())
            || !self.subflows.iter().all(Subflow::is_between_pieces)
    }

    /// Whether the peer's kernel has the whole log.
    pub fn has_delivered(&self, replay: &Replay) -> bool {
        let has_delivered = |it: &Subflow| !matches!(it.stage, Stage::Lost(_)) && it.has_delivered();
        !self.holds_bytes(replay) && self.subflows[0].has_delivered() && self.subflows[1..].iter().all(has_delivered)
    }

    /// Whether the kernel could not read a payload.
    pub fn met_bad_source(&self) -> bool {
        self.subflows.iter().any(|subflow| subflow.stream.met_bad_source())
    }

    /// Delivers what has arrived, up to a limit, and says whether anything had.
    pub fn deliver(
        &mut self,
        link: LinkId,
        replay: &mut Replay,
        inbox: &mut impl Inbox,
        scratch: &mut Scratch,
    ) -> Result<bool, Fault> {
        let mut to = framer::Target { link, inbox: replay.arrivals(inbox), traffic: &mut self.traffic };
        let result = self.reader.deliver(&mut self.subflows, &mut to, scratch);
        match result {
            Ok(true) => replay.acknowledge_if_due(),
            // The peer waits to learn that its goodbye has come, and closing may look to it like a reset.
            Err(Fault::Link(Error::PeerClosed)) => {
                replay.acknowledge();
                self.flush(replay);
            }
            _ => {}
        }
        result
    }
}
