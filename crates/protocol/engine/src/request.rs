//! What callers ask for.

use selvedge_domain::{Atomic, Buffer};
use selvedge_wire::PeerId;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Received;
use crate::ids::{Class, Id, PostedId, UnexpectedId};

/// The most that faces should offer to copy at once.
pub const INJECT_MAX: usize = 4096;
/// The most bytes that one atomic may update.
pub const ATOMIC_MAX: usize = 4096;
/// The most ranges in one batch.
pub const BATCH_MAX: usize = 1 << 20;
/// The longest header of an active message.
pub const ACTIVE_HEADER_MAX: usize = 8192;

/// What travels with a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// Which receives it can match.
    pub class: Class,
    /// Which of the peer's queues it is for.
    pub context: u16,
    /// The tag.
    pub tag: u64,
    /// A word for the receiver's completion.
    pub data: Option<u64>,
}

impl Envelope {
    /// For a message without a tag.
    #[inline(always)]
    pub const fn plain() -> Self {
        Self { class: Class::Plain, context: 0, tag: 0, data: None }
    }

    /// For a message with a tag.
    #[inline(always)]
    pub const fn tagged(tag: u64) -> Self {
        Self { class: Class::Tagged, tag, ..Self::plain() }
    }
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// The kind of message.
    pub class: Class,
    /// The only sender, or any.
    pub from: Option<PeerId>,
    /// The tag.
    pub tag: u64,
    /// The bits of the tag that need not match.
    pub ignore: u64,
}

impl Pattern {
    /// Any message without a tag.
    #[inline(always)]
    pub const fn plain() -> Self {
        Self { class: Class::Plain, from: None, tag: 0, ignore: u64::MAX }
    }

    /// Anybody's message with this tag.
    #[inline(always)]
    pub const fn tagged(tag: u64, ignore: u64) -> Self {
        Self { class: Class::Tagged, from: None, tag, ignore }
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The key of the region.
    pub key: u64,
    /// The address, counted from the region's base.
    pub address: u64,
    /// The receive context that hears of the access.
    pub context: u16,
}

/// A range of a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RemoteRange {
    /// The key of the region.
    pub key: u64,
    /// The address, counted from the region's base.
    pub address: u64,
    /// The number of bytes.
    pub len: usize,
}

impl Remote {
    /// The `len` bytes from here on.
    #[inline]
    pub fn range(self, len: usize) -> RemoteRange {
        RemoteRange { key: self.key, address: self.address, len }
    }
}

impl RemoteRange {
    /// Its start, for a receive context.
    #[inline]
    pub fn start(self, context: u16) -> Remote {
        Remote { key: self.key, address: self.address, context }
    }
}

/// The ranges of one write or read. Its buffer has their bytes end to end.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// At most [`BATCH_MAX`], in any regions.
    pub ranges: &'a [RemoteRange],
    /// The receive context that hears of the access.
    pub context: u16,
}

/// One atomic operation on `count` elements.
pub struct AtomicRequest<'a> {
    /// The operation and type.
    pub atomic: Atomic,
    /// The number of elements.
    pub count: usize,
    /// The operands, or nothing for a read.
    pub operand: &'a [u8],
    /// The values to compare, or nothing.
    pub compare: &'a [u8],
    /// Where the old values go.
    pub result: Option<Buffer>,
}

/// When an operation counts as complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Its buffer is free.
    #[default]
    Inject,
    /// It no longer depends on this process.
    Transmit,
    /// The peer has processed it.
    Delivery,
    /// A receive has taken it.
    Match,
}

/// The caller's wish for how a message travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    /// By its size.
    #[default]
    Auto,
    /// Without waiting for a receive, if the peer's budget has room. A handler always gets the whole message.
    Eager,
    /// As `Eager`, but beyond the credit an active message's payload stays until the peer's face asks for it.
    Paced,
    /// When it is matched.
    Rendezvous,
}

/// Whether later writes or reads may join one, so that they travel together. Each keeps its own outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gather {
    /// No.
    #[default]
    No,
    /// For as long as it has to wait anyway.
    IfWaiting,
    /// More are about to be posted, so it waits for them, until progress has found none a few times.
    More,
}

/// The options of an operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct How {
    /// When it completes.
    pub level: Level,
    /// Whether it waits until all earlier operations to the peer have ended, but for sends that no receive has matched.
    pub fence: bool,
    /// How a message travels.
    pub protocol: Protocol,
    /// Whether the buffer must be free when the call returns.
    pub copy: bool,
    /// Whether it waits in line however long that is. Otherwise a full line gives `Busy`.
    pub queue: bool,
    /// Whether later operations may join it.
    pub gather: Gather,
}

/// What became of an accepted operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It has succeeded, and its token is not reported.
    Done,
    /// The face will hear of it.
    Pending,
}

/// What became of an accepted receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receiving {
    /// It has ended, and its token is not reported.
    Done(Received),
    /// The face will hear of it.
    Pending(ReceiveId),
}

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($id:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(u64);

        impl $name {
            #[inline(always)]
            pub(crate) fn new(id: $id, sequence: u64) -> Self {
                Self(sequence << 32 | id.index() as u64)
            }

            pub(crate) fn slot(self) -> $id {
<$id>::from_index(self.0 as u32)
            }

            /// The name as one number.
            #[inline(always)]
            pub fn to_bits(self) -> u64 {
                self.0
            }

            /// The reverse of [`to_bits`](Self::to_bits).
            #[inline(always)]
            pub fn from_bits(bits: u64) -> Self {
                Self(bits)
            }
        }
    };
}

handle! {
    /// Names a posted receive. It goes stale when the receive is matched.
    ReceiveId(PostedId)
}
handle! {
    /// Names a message that no receive has taken.
    MessageId(UnexpectedId)
}
