//! Gathers short frames, and writes long payloads from the caller's memory.

use std::io::IoSlice;

use rustix::io::{self, Errno};
use selvedge_wire::Head;
use zerocopy::IntoBytes;

use super::{LINE, padding};
use crate::Socket;

/// Gathered bytes are written once there are this many. It is just under the largest segment that a kernel builds.
const GATHER: usize = 60 << 10;
const ZEROS: [u8; LINE] = [0; LINE];

pub struct Writer {
    held: Vec<u8>,
    /// The payload that the open frame still lacks, and the padding after it.
    left: usize,
    tail: usize,
    zero_copy: usize,
    pub blocked: bool,
    /// Once a write has failed, nothing is taken. The reader finds the end after the last bytes that arrived.
    pub failure: Option<Errno>,
}

impl Writer {
    pub fn new(zero_copy: usize) -> Self {
        Self { held: Vec::new(), left: 0, tail: 0, zero_copy, blocked: false, failure: None }
    }

    pub fn holds_bytes(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn writes_in_place(&self, part: &[u8]) -> bool {
        part.len() >= self.zero_copy
    }

    pub fn is_between_frames(&self) -> bool {
        self.left == 0
    }

    #[inline]
    fn has_room(&mut self, socket: &Socket) -> bool {
        if self.held.len() >= GATHER {
            self.flush(socket);
        }
        self.held.len() < GATHER && self.failure.is_none()
    }

    #[inline]
    pub fn put(&mut self, socket: &Socket, head: &Head, first: &[u8], second: &[u8]) -> bool {
        let begun = self.begin(socket, head);
        if begun && self.left > 0 {
            self.held.extend_from_slice(first);
            self.held.extend_from_slice(second);
            self.end_frame(0);
        }
        begun
    }

    #[inline]
    pub fn begin(&mut self, socket: &Socket, head: &Head) -> bool {
        if !self.has_room(socket) {
            return false;
        }
        let (before, after) = padding(head.len as usize);
        self.held.extend_from_slice(head.as_bytes());
        if before > 0 {
            self.held.extend_from_slice(&ZEROS[..before]);
        }
        (self.left, self.tail) = (head.len as usize, after);
        if self.left == 0 {
            self.end_frame(0);
        }
        true
    }

    /// Adds the padding, but for the bytes of it that have been written.
    #[inline]
    fn end_frame(&mut self, written: usize) {
        self.held.extend_from_slice(&ZEROS[written..self.tail]);
        self.left = 0;
    }

    pub fn extend(&mut self, socket: &Socket, part: &[u8]) -> usize {
        let (taken, padded) = if part.is_empty() || self.failure.is_some() {
            return 0;
        } else if self.writes_in_place(part) {
            let tail = if part.len() == self.left { self.tail } else { 0 };
            let parts = [&self.held[..], part, &ZEROS[..tail]].map(IoSlice::new);
            let (held, offered) = (self.held.len(), self.held.len() + part.len() + tail);
            let beyond = self.wrote(socket.send_parts(&parts, &[]), offered).saturating_sub(held);
            if self.failure == Some(Errno::FAULT) {
                // The frames before the bad one were accepted, and still leave.
                _ = socket.send(&self.held);
            }
            (beyond.min(part.len()), beyond.saturating_sub(part.len()))
        } else if self.has_room(socket) {
            let part = &part[..part.len().min(GATHER)];
            self.held.extend_from_slice(part);
            (part.len(), 0)
        } else {
            return 0;
        };
        self.left -= taken;
        if self.left == 0 {
            self.end_frame(padded);
        }
        taken
    }

    pub fn flush(&mut self, socket: &Socket) -> bool {
        !self.held.is_empty() && self.failure.is_none() && self.wrote(socket.send(&self.held), self.held.len()) > 0
    }

    /// Notes the result of a write that began with the held bytes, and returns how many bytes it took.
    fn wrote(&mut self, result: io::Result<usize>, offered: usize) -> usize {
        let written = result.unwrap_or(0);
        self.failure =
            result.err().filter(|error| !matches!(*error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM));
        self.blocked = written < offered;
        self.held.drain(..written.min(self.held.len()));
        written
    }
}
