//! Pairs messages with receives, each in its order of arrival.
//!
//! Both sides are plain lists, and most look-ups end at the first entry. A longer search hashes the entries that it
//! passes, so each is passed once, and a deep queue costs a constant for each mask in use.

mod chains;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

use selvedge_error::Error;
use selvedge_memory::Buffer;
use selvedge_wire::{LinkId, Name, PortId};

use crate::collections::slab::NONE;
use crate::receive::bounce::BounceBuffer;
use crate::receive::cancel::Names;

/// Lists up to this long are searched without hashing.
pub const SHORT: u32 = 8;
/// Messages shorter than this are kept without a bounce buffer, and cost no byte credit.
pub const TINY: usize = 32;

/// The receives and messages of one class of one queue.
#[derive(Default)]
pub struct Matcher {
    pub posted: posted::PostedQueue,
    pub unexpected: unexpected::UnexpectedQueue,
    pub open: bool,
    pub names: Option<Box<Names>>,
    /// The ports whose messages it takes.
    pub ports: Vec<PortId>,
}

/// Which messages a receive takes.
#[derive(Clone, Copy)]
pub struct Filter {
    pub tag: u64,
    pub ignore: u64,
    /// [`NONE`] for anybody.
    pub from: LinkId,
}

/// The part of a message that a filter looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mask {
    ignore: u64,
    directed: bool,
}

impl Filter {
    #[inline(always)]
    pub fn matches(&self, link: LinkId, tag: u64) -> bool {
        (self.tag ^ tag) & !self.ignore == 0 && (self.from == NONE || self.from == link)
    }

    #[inline(always)]
    fn mask(&self) -> Mask {
        Mask { ignore: self.ignore, directed: self.from != NONE }
    }
}

impl Mask {
    /// What [`Chains`](chains::Chains) files a message under.
    #[inline(always)]
    fn key(self, link: LinkId, tag: u64) -> u64 {
        let link = if self.directed { link } else { NONE };
        (tag & !self.ignore).wrapping_add(u64::from(link).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

/// A receive that no message has matched.
pub struct Receive<T> {
    pub filter: Filter,
    pub token: T,
    pub buffer: Buffer,
    pub sequence: u64,
    pub matcher: u32,
    /// The pool that it hands out pieces of, or [`NONE`].
    pub pool: u32,
}

/// What is known of a message before its bytes.
#[derive(Clone, Copy)]
pub struct Summary {
    pub tag: u64,
    pub data: u64,
    pub len: usize,
    pub link: LinkId,
    /// The life of the link in which it came. Replies to an earlier one are dropped.
    pub epoch: u32,
    /// The sender's operation.
    pub id: u32,
    /// The frame's flags. The bits that ask for an acknowledgement stay while one is owed.
    pub flags: u8,
}

/// A message that no receive has taken.
pub struct Unexpected {
    pub summary: Summary,
    pub body: Body,
    pub sequence: u64,
    /// [`NONE`] once it is claimed.
    pub matcher: u32,
    /// The room that a fetch leaves after the payload, for an active message's header.
    pub spare: u16,
}

pub enum Body {
    Tiny([u8; TINY]),
    Buffered(BounceBuffer),
    /// The sender still has the bytes.
    Announced(Offer),
    /// This matched receive is getting the bytes.
    Fetching(u32),
    /// It is claimed, and its bytes will not come.
    Lost(Error),
}

/// The ways in which announced bytes can be had, apart from a stream.
pub struct Offer {
    pub exposed: Name,
    pub device: Box<[u8]>,
}
