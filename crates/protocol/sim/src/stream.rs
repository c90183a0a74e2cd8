//! The bytes that travel one way on a socket, and the reader that makes frames of them.

use fastrand::Rng;
use selvedge_base::error::Result;
use selvedge_wire::replay::padding;
use selvedge_wire::{HEAD_LEN, Head, Inbox, LinkId, WHOLE_MAX};
use zerocopy::FromBytes;

use crate::channel::continue_frame;
use crate::scenario::{Dice, Temper};

#[derive(Default)]
pub struct Stream {
    bytes: Vec<u8>,
    /// Where the next head or piece starts, which padding may put beyond the end.
    parsed: usize,
    /// How far the reader has taken the bytes, and how far they are known to be in its kernel.
    read: usize,
    safe: usize,
    /// The length of the open frame, and how much of it is still to come.
    open: Option<(usize, usize)>,
}

/// What came of one piece of a frame of `len` bytes, which lacked `left` before it.
struct Delivered {
    len: usize,
    left: usize,
    placed: usize,
    result: Result<()>,
}

impl Stream {
    /// Takes as much of `part` as there is room for.
    pub fn write(&mut self, part: &[u8], temper: &Temper) -> usize {
        let room = temper.bytes.saturating_mul(8).saturating_sub(self.bytes.len() - self.read);
        let len = part.len().min(room);
        self.bytes.extend_from_slice(&part[..len]);
        len
    }

    pub fn settle(&mut self) {
        self.safe = self.bytes.len();
    }

    /// Loses what follows some byte.
    pub fn lose_tail(&mut self, rng: &mut Rng) {
        let len = rng.usize(self.safe..=self.bytes.len());
        self.bytes.truncate(len);
    }

    /// The head of the next frame, if enough of that has been read.
    fn next_head(&self) -> Option<Head> {
        let (head, rest) = Head::read_from_prefix(self.bytes.get(self.parsed..self.read)?).ok()?;
        let len = head.len as usize;
        (rest.len() >= padding(len).0 + if len <= WHOLE_MAX { len } else { 0 }).then_some(head)
    }

    fn has_piece(&self) -> bool {
        if self.open.is_some() { self.parsed < self.read } else { self.next_head().is_some() }
    }

    pub fn is_ready(&self) -> bool {
        self.read < self.bytes.len() || self.has_piece()
    }

    /// Reads on in a stream that [`is_ready`](Self::is_ready), and delivers at most one piece.
    pub fn deliver(&mut self, to: &mut impl Inbox, link: LinkId, temper: &Temper, rng: &mut Rng) -> Result<()> {
        if !self.has_piece() {
            self.read_more(rng);
        }
        let Delivered { len, left, placed, result } = match self.open {
            _ if !self.has_piece() => return Ok(()),
            Some((len, left)) => {
                let most = left.min(self.read - self.parsed).min(rng.usize(1..=temper.piece));
                let (placed, result) = continue_frame(to, link, &self.bytes[self.parsed..][..most], left, rng);
                Delivered { len, left, placed, result }
            }
            None => {
                let head = self.next_head().expect("it has a piece");
                let len = head.len as usize;
                self.parsed += HEAD_LEN + padding(len).0;
                let most = if len <= WHOLE_MAX { len } else { rng.usize(..=temper.piece) };
                let part = &self.bytes[self.parsed..][..most.min(len).min(self.read - self.parsed)];
                Delivered { len, left: len, placed: part.len(), result: to.frame(link, &head, part) }
            }
        };
        self.open = (placed < left).then(|| (len, left - placed));
        self.parsed += placed + if self.open.is_none() { padding(len).1 } else { 0 };
        result
    }

    fn read_more(&mut self, rng: &mut Rng) {
        let done = self.parsed.min(self.read);
        if 2 * done >= self.bytes.len() {
            self.bytes.drain(..done);
            (self.parsed, self.read, self.safe) = (self.parsed - done, self.read - done, self.safe - done);
        }
        self.read = if rng.percent(60) { self.bytes.len() } else { rng.usize(self.read + 1..=self.bytes.len()) };
        self.safe = self.safe.max(self.read);
    }
}
