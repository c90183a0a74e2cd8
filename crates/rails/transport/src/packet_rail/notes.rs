//! The socket of a packet rail. It reads no byte beyond a note, since after the last it may become a TCP rail.

use std::io::IoSlice;

use selvedge_base::error::Error;
use selvedge_packet::Note;
use selvedge_wire::WHOLE_MAX;
use selvedge_wire::replay::GATHER;

use crate::fault::Fault;
use crate::tcp::Stream;

/// A note's kind and the length of its payload.
const HEADER: usize = 3;

pub struct Notes {
    /// An idle rail does without it.
    pub stream: Option<Stream>,
    outgoing: Vec<u8>,
    /// The start of the next note.
    incoming: Vec<u8>,
}

impl Notes {
    pub fn new(stream: Stream) -> Self {
        Self { stream: Some(stream), outgoing: Vec::new(), incoming: Vec::new() }
    }

    pub fn close(&mut self) -> Option<Stream> {
        (self.outgoing, self.incoming) = Default::default();
        self.stream.take()
    }

    /// Takes a whole note, or returns false.
    pub fn put(&mut self, note: Note, payload: &[u8]) -> bool {
        let room = self.outgoing.len() < GATHER || self.flush() && self.outgoing.len() < GATHER;
        if room {
            self.outgoing.push(note as u8);
            self.outgoing.extend((payload.len() as u16).to_le_bytes());
            self.outgoing.extend_from_slice(payload);
        }
        room
    }

    pub fn holds_bytes(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Says whether the kernel took anything.
    pub fn flush(&mut self) -> bool {
        let stream = self.stream.as_mut().filter(|_| !self.outgoing.is_empty());
        let written = stream.map_or(0, |stream| stream.write(&[IoSlice::new(&self.outgoing)]));
        self.outgoing.drain(..written);
        written > 0
    }

    /// The next note, if all of it has come.
    pub fn receive(&mut self) -> Result<Option<(Note, Vec<u8>)>, Fault> {
        let Some(stream) = &mut self.stream else { return Ok(None) };
        loop {
            let (filled, len) = match self.incoming[..] {
                [_, low, high, ..] => (self.incoming.len(), HEADER + usize::from(u16::from_le_bytes([low, high]))),
                _ => (self.incoming.len(), HEADER),
            };
            if len > HEADER + WHOLE_MAX {
                return Err(Error::Malformed("a note is too long").into());
            } else if filled == len {
                let payload = self.incoming.split_off(HEADER);
                return Ok(Some((Note::from_byte(std::mem::take(&mut self.incoming)[0])?, payload)));
            }
            self.incoming.resize(len, 0);
            let result = stream.read(&mut self.incoming[filled..]);
            self.incoming.truncate(filled + result.ok().flatten().unwrap_or(0));
            if result?.is_none() {
                return Ok(None);
            }
        }
    }
}
