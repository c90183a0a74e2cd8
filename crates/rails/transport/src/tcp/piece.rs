//! A socket carries pieces of its rail's stream. Each says where it belongs, so any socket may carry it, or carry it again.

use std::ops::Range;

use selvedge_base::error::{Error, Result};
use selvedge_wire::replay::LINE;
use zerocopy::IntoBytes;

/// A header has a line to itself, so that frames stay on lines. Its first two words are its piece's start and end.
pub const HEADER: usize = LINE;

pub fn header(piece: &Range<u64>) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    header[..16].copy_from_slice([piece.start, piece.end].as_bytes());
    header
}

/// The piece that a socket is bringing.
#[derive(Default)]
pub struct Arriving {
    /// What it still lacks.
    pub rest: Range<u64>,
    /// The words of the next header, and how much of that has come.
    words: [u64; 2],
    header_read: usize,
}

impl Arriving {
    #[inline]
    pub fn left(&self) -> usize {
        (self.rest.end - self.rest.start) as usize
    }

    /// Takes as much of a header as `bytes` has, and says whether it is whole.
    #[inline]
    pub fn take_header(&mut self, bytes: &mut &[u8]) -> Result<bool> {
        let part;
        (part, *bytes) = bytes.split_at(bytes.len().min(HEADER - self.header_read));
        if let Some(words) = self.words.as_mut_bytes().get_mut(self.header_read..) {
            let len = words.len().min(part.len());
            words[..len].copy_from_slice(&part[..len]);
        }
        self.header_read = (self.header_read + part.len()) % HEADER;
        let [start, end] = self.words;
        if self.header_read > 0 {
            return Ok(false);
        } else if start > end || end > isize::MAX as u64 {
            return Err(Error::Malformed("a piece has an impossible place"));
        }
        self.rest = start..end;
        Ok(true)
    }
}
