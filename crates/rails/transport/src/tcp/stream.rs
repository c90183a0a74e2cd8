//! A rail's socket across a network: whether it has room, and whether it still works.

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::io::{self, Errno};
use selvedge_domain::{Room, Segment};

use super::health::{self, Hearing};
use crate::Socket;
use crate::fault::{BAD_SOURCE, BAD_TARGET, Fault, Loss};

pub struct Stream {
    pub(super) socket: Socket,
    /// Whether the kernel refused a part of the last write.
    blocked: bool,
    /// Whether `epoll` reports room for it.
    pub watches_room: bool,
    /// Once a write has failed, none is tried. The reader finds the end after the last bytes that arrived.
    failure: Option<Errno>,
    hearing: Hearing,
}

impl Stream {
    pub fn new(socket: Socket) -> Self {
        Self { socket, blocked: false, watches_room: false, failure: None, hearing: Hearing::default() }
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    /// Whether the kernel could not read a payload. Unlike other failures, that leaves the socket open.
    pub fn met_bad_source(&self) -> bool {
        self.failure == Some(Errno::FAULT)
    }

    /// Says how many bytes the kernel took.
    #[inline]
    pub fn write(&mut self, parts: &[IoSlice]) -> usize {
        let result = match parts {
            _ if self.failure.is_some() => return 0,
            [only] => self.socket.send(only),
            _ => self.socket.send_parts(parts, &[]),
        };
        if result == Err(Errno::FAULT) {
            // The frames before the bad one were accepted, and still leave.
            parts.iter().all(|part| self.socket.send(part) == Ok(part.len()));
        }
        let passing = |error: &Errno| matches!(*error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM);
        self.failure = result.err().filter(|error| !passing(error));
        let written = result.unwrap_or(0);
        self.blocked = written < parts.iter().map(|part| part.len()).sum();
        written
    }

    /// `None` means that nothing has arrived.
    #[inline]
    pub fn read(&self, into: &mut [u8]) -> Result<Option<usize>, Fault> {
        self.received(self.socket.receive(into))
    }

    /// Reads into the first `most` bytes of `room`, and then into `after`.
    pub fn read_parts(&self, room: &mut Room, most: usize, after: &mut [u8]) -> Result<Option<usize>, Fault> {
        let after = Segment { start: after.as_mut_ptr(), len: after.len() };
        let runs: ArrayVec<_, { Room::RUNS_MAX + 1 }> = room.runs(most).chain([after]).collect();
        // SAFETY: a segment is laid out as an `iovec`, and each of these may be written.
        let len = unsafe { libc::readv(self.as_fd().as_raw_fd(), runs.as_ptr().cast(), runs.len() as _) };
        let last_error = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
        self.received(usize::try_from(len).map_err(|_| last_error()))
    }

    #[inline]
    fn received(&self, result: io::Result<usize>) -> Result<Option<usize>, Fault> {
        match result {
            Ok(0) if self.met_bad_source() => Err(Fault::Link(BAD_SOURCE)),
            // A write may have taken the socket's error, and left the read a bare end.
            Ok(0) => Err(Fault::Rail(self.failure.filter(|&it| it != Errno::PIPE).map_or(Loss::HungUp, Loss::from))),
            Ok(len) => Ok(Some(len)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(Errno::FAULT) => Err(Fault::Link(BAD_TARGET)),
            Err(error) => Err(Fault::Rail(error.into())),
        }
    }

    /// Whether the peer's kernel has all that was written.
    pub fn is_acknowledged(&self) -> bool {
        health::unacknowledged(&self.socket) == 0
    }

    /// How many of the bytes that were written it lacks.
    pub fn unacknowledged(&self) -> u64 {
        health::unacknowledged(&self.socket) as u64
    }

    /// Makes the kernel take bytes only while it has fewer than this to send, and say that it has room below half.
    pub fn limit_unsent(&self, most: Option<usize>) {
        self.socket.set_option(libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, most.unwrap_or(0) as _);
    }

    /// The shortest that it has seen lately.
    pub fn round_trip(&self) -> Duration {
        let info = health::tcp_info(&self.socket);
        Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into())
    }

    /// Whether our kernel keeps asking, and has had no answer for `timeout`.
    pub fn is_unanswered(&self, timeout: Duration) -> bool {
        health::is_unanswered(&health::tcp_info(&self.socket), timeout)
    }

    /// Ends our direction, after what has been written.
    pub fn shut(&self) {
        _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
    }

    /// Whether the peer's kernel, which owes us an acknowledgement, has not answered for `timeout`.
    pub fn is_silent(&mut self, timeout: Duration) -> bool {
        self.hearing.is_silent(&self.socket, timeout)
    }

    /// Makes closing it a reset, so that the kernel sends nothing more and the peer sees no orderly end.
    pub fn abandon(&self) {
        _ = rustix::net::sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
