//! A port's rail to itself.

use selvedge_base::error::Result;
use selvedge_wire::{Head, Inbox, LinkId};
use zerocopy::{FromBytes, IntoBytes};

use crate::Traffic;
use crate::generation::Generation;

/// Small enough to stay in the cache between the two copies.
const CAPACITY: usize = 128 << 10;

/// Pieces laid end to end, each behind a head whose `link` is the piece's length. Kind zero continues a frame.
#[derive(Default)]
pub struct LoopbackRail {
    pieces: Vec<u8>,
    pub traffic: Traffic,
    /// Whether the engine has heard of it.
    pub greeted: bool,
    /// For the device memory that is offered.
    pub generation: Generation,
}

impl LoopbackRail {
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn put(&mut self, head: &Head, first: &[u8], second: &[u8]) -> bool {
        if self.pieces.len() >= CAPACITY {
            return false;
        }
        let len = first.len() + second.len();
        for part in [Head { link: len as u32, ..*head }.as_bytes(), first, second] {
            self.pieces.extend_from_slice(part);
        }
        self.traffic.sent(head.kind != 0, len);
        true
    }

    pub fn begin(&mut self, head: &Head, part: &[u8]) -> Option<usize> {
        let part = &part[..part.len().min(CAPACITY / 2)];
        self.put(head, part, &[]).then_some(part.len())
    }

    pub fn deliver(&mut self, link: LinkId, inbox: &mut impl Inbox) -> Result<()> {
        let mut rest = &self.pieces[..];
        while let Ok((head, after)) = Head::read_from_prefix(rest) {
            let part;
            (part, rest) = after.split_at(head.link as usize);
            self.traffic.received(head.kind != 0, part.len());
            if head.kind == 0 { inbox.more(link, part) } else { inbox.frame(link, &head, part) }?;
        }
        self.pieces.clear();
        Ok(())
    }
}
