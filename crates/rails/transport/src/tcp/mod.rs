//! Rails over TCP. The socket is written straight from the link's log.

mod cork;
mod health;
mod reader;
mod stream;
#[cfg(test)]
mod tests;

use std::io::IoSlice;

use selvedge_base::error::Error;
use selvedge_wire::replay::{GATHER, Replay};
use selvedge_wire::{Inbox, LinkId};

pub use health::{keep_alive, limit_retransmission, tune};
pub use reader::Scratch;
pub use stream::Stream;

use crate::Traffic;
use crate::rail::Fault;

/// The most runs of the log in one write.
const RUNS: usize = 8;

pub struct TcpRail {
    pub stream: Stream,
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
        let (cork, reader, traffic) = Default::default();
        Self { stream, cork, reader, traffic, round: u64::MAX }
    }

    /// Writes if the log has gathered all that it may.
    #[inline]
    pub fn make_room(&mut self, replay: &mut Replay) {
        if replay.unsent_len() >= GATHER {
            self.write(replay);
        }
    }

    /// Writes what was just added, unless it had better wait for more. What `is_lent` never does.
    #[inline]
    pub fn send(&mut self, replay: &mut Replay, is_lent: bool, round: Round) {
        replay.acknowledge_if_due();
        if is_lent {
            if !self.stream.is_blocked() {
                self.cork.note_write(&self.stream.socket, round.number);
            }
            self.write(replay);
        } else if !(round.corked
            || replay.is_in_frame()
            || std::mem::replace(&mut self.round, round.number) == round.number)
        {
            self.write(replay);
        }
    }

    fn write(&mut self, replay: &mut Replay) -> bool {
        let mut any = false;
        while replay.has_unsent() {
            let mut parts = [IoSlice::new(&[]); RUNS];
            let count = parts.iter_mut().zip(replay.unsent()).map(|(part, run)| *part = IoSlice::new(run)).count();
            let written = self.stream.write(&parts[..count]);
            replay.advance(written);
            any |= written > 0;
            if written == 0 || self.stream.is_blocked() {
                break;
            }
        }
        any
    }

    /// Writes what is held, and says whether the kernel took any.
    pub fn flush(&mut self, replay: &mut Replay) -> bool {
        let any = self.write(replay);
        self.cork.pull(&self.stream.socket);
        any
    }

    /// Whether bytes wait for a [`flush`](Self::flush).
    #[inline]
    pub fn holds_bytes(&self, replay: &Replay) -> bool {
        replay.has_unsent() || self.cork.is_in()
    }

    /// Delivers what has arrived, up to a limit, and says whether anything had.
    pub fn deliver(
        &mut self,
        link: LinkId,
        replay: &mut Replay,
        inbox: &mut impl Inbox,
        scratch: &mut Scratch,
    ) -> Result<bool, Fault> {
        let result = self.reader.deliver(&self.stream, link, &mut replay.arrivals(inbox), scratch, &mut self.traffic);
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
