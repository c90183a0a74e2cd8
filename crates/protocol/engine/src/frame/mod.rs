//! What each frame means.
//!
//! Requests cost one frame credit each and keep their order. Replies cost nothing and never wait behind requests.
//! A frame's fields lie in its head and at the start of its payload. The rest of the payload is its body.

mod codec;
mod fast;
mod layout;
mod list;
#[cfg(test)]
mod tests;

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Atomic, RemoteKey, Rights};
use selvedge_wire::Name;

pub(crate) use fast::{
    active_head, class_of, has_data, is_simple_message, message_head, simple_active_header, write_head,
};
pub use layout::*;
pub use list::LIST_MAX;
pub(crate) use list::{BatchPart, Failed, Listing, ranges_of};

use crate::ids::{ChannelNumber, MatchedId, OperationId, WireId};
use crate::{Class, Envelope, Remote, Work};

/// Reads up to this size are answered in the body of their acknowledgement.
pub const SHORT_READ: usize = 4096;
/// The longest offer of device memory. In an announcement, the header counts too.
pub const OFFER_MAX: usize = crate::ACTIVE_HEADER_MAX + KEYS_MAX;
/// The most that a peer on another host may send in its place.
pub const KEYS_MAX: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Frame {
    /// A whole message. Body: an active message's header, and the payload.
    Message {
        origin: Origin,
        message: MessageHead,
    },
    /// A message whose payload stays with its sender. Body: an active message's header, and a device's offer or keys.
    Announce(Announcement),
    /// A write whose bytes are the body.
    Write {
        origin: Origin,
        remote: Remote,
    },
    /// A write whose bytes follow as data, unless the sender's NIC has `placed` them. If its source is offered, the
    /// body has the keys, and they come only after a pull.
    OpenWrite {
        origin: Origin,
        remote: Remote,
        len: usize,
        notice: Option<u64>,
        offer: Option<Name>,
        placed: bool,
    },
    /// `offer` names the reader's buffer for our NICs, and the body has its keys.
    Read {
        operation: WireId<OperationId>,
        remote: Remote,
        len: usize,
        offer: Option<Name>,
    },
    /// A write to the ranges in its body. Their bytes follow as data, end to end, unless they are `placed`.
    WriteList {
        origin: Origin,
        context: u16,
        listing: Listing,
        placed: bool,
    },
    /// A read of the ranges in its body. Its data leaves out those that are refused.
    ReadList {
        operation: WireId<OperationId>,
        context: u16,
        listing: Listing,
    },
    /// Body: the operands, and the values to compare.
    Atomic {
        origin: Origin,
        remote: Remote,
        update: Update,
    },
    /// Asks for an acknowledgement once every earlier request is served. Counts of requests leave it out.
    Ping {
        operation: WireId<OperationId>,
    },

    /// The body is the next bytes of a flow.
    Data {
        /// Whether its sender has packed it, and it ends where an element does.
        ends_element: bool,
        flow: Flow,
        offset: u64,
    },
    /// Stands for all the data of a write or a read. The body says where that lies on the sender's device.
    Offer {
        flow: Flow,
        /// For a write: tells whether the offer has been revoked.
        name: Name,
    },
    /// The reader has done with an offer. Unless it has `copied` the bytes, it asks for them as data.
    Taken {
        operation: WireId<OperationId>,
        copied: bool,
    },
    /// No more data comes for a flow.
    Abort {
        flow: Flow,
        error: Error,
    },
    /// Asks for `len` bytes of an announced message as data, of which `window` may come at once.
    /// With no length and no receive, it asks for an offered write.
    Pull {
        operation: WireId<OperationId>,
        receive: WireId<MatchedId>,
        len: usize,
        window: usize,
    },
    /// Lets `window` bytes of a pulled message come in all.
    Window {
        operation: WireId<OperationId>,
        receive: WireId<MatchedId>,
        window: usize,
    },
    /// Invites the sender to help with a direct copy of `len` bytes to the address `to`.
    Share {
        operation: WireId<OperationId>,
        ticket: u64,
        to: u64,
        len: usize,
    },
    /// Acknowledges an operation. Body: what a short read or an atomic fetched, or the ranges of a list that failed.
    Done(Done),
    /// A request that asked for no answer has failed.
    Refused {
        channel: ChannelNumber,
        work: Work,
        error: Error,
    },
    /// The sender has cancelled a message. It still waits for the acknowledgement.
    Withdraw {
        operation: WireId<OperationId>,
    },
    Credit(Grant),
    /// The region with this key can be mapped.
    Mappable {
        key: u64,
        memory: RemoteKey,
    },
    /// NICs can reach the region with this key, by the keys in the body. Its address in memory comes before those.
    Reachable {
        key: u64,
        bounds: Bounds,
    },
    /// No frame follows on this rail. Its sender is `unused` if it has no channel left, and may `answer` our own.
    Park {
        served: u64,
        unused: bool,
        answer: bool,
    },
    /// Nothing follows. It says how many requests were served.
    Goodbye {
        served: u64,
    },
}

impl Frame {
    /// The same write, once a NIC has moved its bytes.
    pub fn placed(mut self) -> Self {
        if let Self::OpenWrite { placed, .. } | Self::WriteList { placed, .. } = &mut self {
            *placed = true;
        }
        self
    }
}

/// The addresses of a region, and what peers may do there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub base: u64,
    pub len: u64,
    pub rights: Rights,
}

/// What the sender of a request waits to hear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ack {
    /// That all bytes have arrived.
    pub on_arrival: bool,
    /// That a receive has them.
    pub on_match: bool,
}

impl Ack {
    pub const NONE: Self = Self { on_arrival: false, on_match: false };
    pub const ON_ARRIVAL: Self = Self { on_arrival: true, on_match: false };
    pub const ON_MATCH: Self = Self { on_arrival: false, on_match: true };

    #[inline(always)]
    pub fn is_wanted(self) -> bool {
        self.on_arrival | self.on_match
    }
}

/// Whom the answer to a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Operation(WireId<OperationId>, Ack),
    /// Nothing waits, and the channel hears only of a failure.
    Channel(ChannelNumber),
}

impl Origin {
    /// The operation that waits, if one does, and what for.
    #[inline]
    pub fn waiter(self) -> (WireId<OperationId>, Ack) {
        match self {
            Self::Operation(operation, ack) => (operation, ack),
            Self::Channel(_) => (WireId::NONE, Ack::NONE),
        }
    }
}

/// What travels with a message, whole or announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MessageHead {
    /// For a receive.
    Queued(Envelope),
    /// For a handler.
    Active { word: u64, header_len: u16 },
}

impl MessageHead {
    #[inline]
    pub fn header_len(&self) -> usize {
        match *self {
            Self::Queued(_) => 0,
            Self::Active { header_len, .. } => header_len.into(),
        }
    }

    pub fn tag(&self) -> Option<u64> {
        match self {
            Self::Queued(envelope) if envelope.class == Class::Tagged => Some(envelope.tag),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Announcement {
    pub operation: WireId<OperationId>,
    pub message: MessageHead,
    pub len: usize,
    /// The name of the sender's buffer, and whether that leads to its bytes.
    pub exposed: Name,
    pub readable: bool,
    /// Whether the sender waits for an acknowledgement even after a stream.
    pub ack_arrival: bool,
    /// Whether the send is to end without waiting for a receive.
    pub eager: bool,
    /// Whether more credit would have let it go whole.
    pub short_of_credit: bool,
}

/// What an atomic does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Update {
    pub atomic: Atomic,
    pub count: u32,
    /// Whether the old values are wanted.
    pub fetch: bool,
}

/// What the bytes of a data frame belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// The link's open write.
    Write,
    Message(WireId<MatchedId>),
    Read(WireId<OperationId>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Done {
    pub operation: WireId<OperationId>,
    pub status: Result<()>,
    /// For a ping that fails because the peer is closing: how many requests it has served.
    pub served: u64,
    /// Whether a ping in its place would have been answered at once.
    pub flushes: bool,
    /// For a read: whether the peer's NIC, or our device, has filled the buffer.
    pub placed: bool,
}

impl Done {
    #[inline]
    pub fn new(operation: WireId<OperationId>, status: Result<()>) -> Self {
        Self { operation, status, served: 0, flushes: false, placed: false }
    }
}

/// More credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub frames: u64,
    pub bytes: u64,
    /// The budget for payloads is spent, so messages must be announced.
    pub spent: bool,
    /// The budget for headers is spent, so no request may come until messages are received.
    pub full: bool,
}
