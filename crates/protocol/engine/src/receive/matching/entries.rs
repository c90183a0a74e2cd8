//! The receives and messages that a matcher holds, and what makes two of them match.

use selvedge_base::error::Error;
use selvedge_domain::Buffer;
use selvedge_wire::{Head, LinkId, Name};

use crate::frame::{self, Ack};
use crate::ids::{Class, MatchedId, MatcherId, OperationId, PoolId, WireId};
use crate::receive::bounce::BounceBuffer;

/// Lists up to this long are searched without hashing.
pub const SHORT: u32 = 8;
/// Messages shorter than this need no bounce buffer, and cost no byte credit.
pub const TINY: usize = 64;
/// The sender in a filter that takes any.
pub const ANYBODY: LinkId = LinkId::MAX;
/// The sender in a filter that matches nothing.
pub const NOBODY: LinkId = LinkId::MAX - 1;

/// Which messages a receive takes.
#[derive(Clone, Copy)]
pub struct Filter {
    pub tag: u64,
    pub ignore: u64,
    /// Or [`ANYBODY`].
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
        (self.tag ^ tag) & !self.ignore == 0 && (self.from == ANYBODY || self.from == link)
    }

    #[inline(always)]
    pub(super) fn mask(&self) -> Mask {
        Mask { ignore: self.ignore, directed: self.from != ANYBODY }
    }
}

impl Mask {
    /// What [`Chains`](super::chains::Chains) files a message under.
    #[inline(always)]
    pub(super) fn key(self, link: LinkId, tag: u64) -> u64 {
        let link = if self.directed { link } else { ANYBODY };
        (tag & !self.ignore).wrapping_add(u64::from(link).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

/// A receive that no message has matched.
pub struct Receive<T> {
    pub filter: Filter,
    pub token: T,
    pub buffer: Buffer,
    pub sequence: u64,
    pub matcher: MatcherId,
    /// The pool that it hands out pieces of, or [`PoolId::NONE`].
    pub pool: PoolId,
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
    pub operation: WireId<OperationId>,
    /// What the sender still waits to hear.
    pub ack: Ack,
    pub has_data: bool,
    pub tagged: bool,
}

impl Summary {
    /// For a whole message that asks for no answer.
    #[inline(always)]
    pub fn without_answer(link: LinkId, tag: u64, len: usize) -> Self {
        let (operation, ack) = (WireId::NONE, Ack::NONE);
        Self { tag, data: 0, len, link, epoch: 0, operation, ack, has_data: false, tagged: false }
    }

    /// For a [simple](frame::is_simple_message) message.
    #[inline(always)]
    pub fn simple(link: LinkId, head: &Head, len: usize) -> Self {
        let ([tag, data], tagged) = (head.words, frame::class_of(head) == Class::Tagged);
        Self { data, has_data: frame::has_data(head), tagged, ..Self::without_answer(link, tag, len) }
    }

    /// The same message, once somebody else is to answer its sender.
    pub fn without_ack(self) -> Self {
        Self { ack: Ack::NONE, ..self }
    }
}

/// A message that no receive has taken.
pub struct Unexpected {
    pub summary: Summary,
    pub body: Body,
    pub sequence: u64,
    /// [`MatcherId::NONE`] once it is claimed.
    pub matcher: MatcherId,
    /// The room that a fetch leaves after the payload, for an active message's header.
    pub spare: u16,
}

pub enum Body {
    Tiny([u8; TINY - 1]),
    Buffered(BounceBuffer),
    /// The sender still has the bytes.
    Announced(Offer),
    /// This matched receive is getting the bytes.
    Fetching(MatchedId),
    /// It is claimed, and its bytes will not come.
    Lost(Error),
}

/// The ways in which announced bytes can be had, apart from a stream.
pub struct Offer {
    pub exposed: Name,
    /// Whether that name leads to the bytes.
    pub readable: bool,
    /// Whether the send is to end without waiting for a receive.
    pub eager: bool,
    /// A local sender's offer of device memory, or a remote one's keys.
    pub device: Box<[u8]>,
}
