//! Links over TCP.
//!
//! Each frame is padded to whole cache lines, and a long payload starts on one. The kernel's copy is up to three
//! times slower on some processors when source and target lie a few bytes apart within a page.

mod cork;
mod health;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use selvedge_error::{Error, Result};
use selvedge_wire::{HEAD_LEN, Head, Inbox, LinkId};

pub use health::{keep_alive, limit_retransmission, tune};
pub use reader::Scratch;

use crate::carried::Lane;
use crate::link::BAD_SOURCE;
use crate::{Socket, Traffic};

const LINE: usize = 64;
/// Payloads from this size up start on a line.
const ALIGNED: usize = 1024;

/// The padding before and after a payload.
#[inline]
fn padding(len: usize) -> (usize, usize) {
    let before = if len >= ALIGNED { LINE - HEAD_LEN } else { 0 };
    (before, (HEAD_LEN + before + len).wrapping_neg() % LINE)
}

pub struct TcpLink {
    socket: Socket,
    writer: writer::Writer,
    cork: cork::Cork,
    reader: reader::Reader,
    pub traffic: Traffic,
    /// Set while UDP or RDMA carries the frames.
    pub lane: Option<Box<Lane>>,
    /// The round of polling in which it last wrote. More sends in that round are a burst, and wait.
    round: u64,
    /// Whether `epoll` reports room for it.
    pub watches_room: bool,
    /// Whether we have hung up, and only wait for the peer's kernel to take the rest.
    pub draining: bool,
    hearing: health::Hearing,
}

/// Says which sends may wait for company.
#[derive(Clone, Copy, Default)]
pub struct Round {
    pub number: u64,
    /// Whether a flush is about to come, so that all may wait.
    pub corked: bool,
}

impl TcpLink {
    pub fn new(socket: Socket, zero_copy: usize) -> Self {
        Self {
            socket,
            writer: writer::Writer::new(zero_copy),
            cork: cork::Cork::default(),
            reader: reader::Reader::default(),
            traffic: Traffic::default(),
            lane: None,
            round: u64::MAX,
            watches_room: false,
            draining: false,
            hearing: health::Hearing::default(),
        }
    }

    pub fn put(&mut self, head: &Head, first: &[u8], second: &[u8], round: Round) -> bool {
        let taken = self.writer.put(&self.socket, head, first, second);
        if taken {
            self.traffic.sent(true, head.len as usize);
            self.send_unless_burst(round);
        }
        taken
    }

    pub fn begin(&mut self, head: &Head, part: &[u8], round: Round) -> Option<usize> {
        self.writer.begin(&self.socket, head).then(|| {
            self.traffic.sent(true, 0);
            self.extend(part, round)
        })
    }

    pub fn extend(&mut self, part: &[u8], round: Round) -> usize {
        if self.writer.writes_in_place(part) && !self.is_blocked() {
            self.cork.note_write(&self.socket, round.number);
        }
        let taken = self.writer.extend(&self.socket, part);
        self.traffic.sent(false, taken);
        if self.writer.is_between_frames() {
            self.send_unless_burst(round);
        }
        taken
    }

    #[inline]
    fn send_unless_burst(&mut self, round: Round) {
        if !round.corked && std::mem::replace(&mut self.round, round.number) != round.number {
            self.writer.flush(&self.socket);
        }
    }

    /// Writes what is held, and says whether the kernel took any.
    pub fn flush(&mut self) -> bool {
        let any = self.writer.flush(&self.socket);
        self.cork.pull(&self.socket);
        any
    }

    /// Whether bytes wait for a [`flush`](Self::flush).
    pub fn holds_bytes(&self) -> bool {
        self.writer.holds_bytes() || self.cork.is_in()
    }

    /// Whether the kernel refused the last write. `epoll` tells when that changes, and [`got_room`](Self::got_room) us.
    pub fn is_blocked(&self) -> bool {
        self.writer.blocked
    }

    pub fn got_room(&mut self) {
        self.writer.blocked = false;
    }

    /// Delivers what has arrived, up to a limit, and says whether anything had.
    pub fn deliver(&mut self, link: LinkId, inbox: &mut impl Inbox, scratch: &mut Scratch) -> Result<bool> {
        let result = match self.draining {
            true => self.reader.discard(&self.socket, scratch),
            false => self.reader.deliver(&self.socket, link, inbox, scratch, &mut self.traffic),
        };
        // A write may have taken the socket's error, and left the read a bare end.
        result.map_err(|error| self.writer.failure.filter(|_| error == Error::PeerDied).map_or(error, failure))
    }

    /// Whether the kernel could not read a payload. Unlike other failures, that leaves the socket open.
    pub fn met_bad_source(&self) -> bool {
        self.writer.failure == Some(Errno::FAULT)
    }

    /// Fails if the peer's kernel has not answered for `timeout`, and says whether it has everything.
    pub fn check(&mut self, timeout: Duration) -> Result<bool> {
        let delivered = !self.holds_bytes() && health::unacknowledged(&self.socket) == 0;
        if !delivered && self.hearing.is_silent(&self.socket, timeout) {
            return Err(Error::NetworkSilent);
        }
        Ok(delivered)
    }
}

impl AsFd for TcpLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn failure(error: Errno) -> Error {
    match error {
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN => Error::NetworkSilent,
        Errno::FAULT => BAD_SOURCE,
        _ => Error::PeerDied,
    }
}
