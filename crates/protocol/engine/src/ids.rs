//! The names of what the engine holds. Each kind has its own type, so that none can pass for another.

use std::marker::PhantomData;

use selvedge_wire::PortId;

/// The place of a value in its table.
pub trait Id: Copy + Eq {
    /// The id of no value. A table finds nothing under it, which spares the fast path a test of an `Option`.
    const NONE: Self;

    fn from_index(index: u32) -> Self;
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(u32);

        impl $name {
            pub(crate) const NONE: Self = Self(u32::MAX);
        }

        impl Id for $name {
            const NONE: Self = Self::NONE;

            #[inline(always)]
            fn from_index(index: u32) -> Self {
                Self(index)
            }

            #[inline(always)]
            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    /// Names a send, write, read, atomic or ping.
    OperationId,
    /// Names a receive that no message has matched.
    PostedId,
    /// Names a message that no receive has taken.
    UnexpectedId,
    /// Names a matched receive whose bytes are not in place.
    MatchedId,
    /// Names one class of one queue.
    MatcherId,
    /// Names a buffer for many messages.
    PoolId,
    /// Names a group from [`Engine::open_group`](crate::Engine::open_group) until it is closed.
    GroupId,
}

impl Id for PortId {
    const NONE: Self = Self(u32::MAX);

    #[inline(always)]
    fn from_index(index: u32) -> Self {
        Self(index)
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names a receive queue. A closed queue's number is reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct QueueId(pub u32);

/// The two kinds of message that receives match. They never match each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    /// Without a tag.
    #[default]
    Plain = 0,
    /// With a tag.
    Tagged = 1,
}

impl MatcherId {
    #[inline(always)]
    pub fn of(queue: QueueId, class: Class) -> Self {
        Self(queue.0.wrapping_mul(2) | class as u32)
    }

    /// The matcher for `class` of the queue whose first matcher this is. [`NONE`](Self::NONE) stays so.
    #[inline(always)]
    pub fn for_class(self, class: Class) -> Self {
        Self(self.0 | class as u32)
    }

    pub fn queue(self) -> QueueId {
        QueueId(self.0 / 2)
    }

    pub fn is_tagged(self) -> bool {
        self.0 & Class::Tagged as u32 != 0
    }
}

/// Tells the channels of one peer apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChannelNumber(pub u32);

impl ChannelNumber {
    /// The channel that every peer has.
    pub const FIRST: Self = Self(0);

    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

/// An id as a frame has it: the peer's own, or what the peer claims is ours.
/// Only [`Slab::resolve`](crate::collections::slab::Slab::resolve) makes it an id of ours, and checks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WireId<I>(u32, PhantomData<I>);

impl<I: Id> WireId<I> {
    pub const NONE: Self = Self::from_bits(u32::MAX);

    pub const fn from_bits(bits: u32) -> Self {
        Self(bits, PhantomData)
    }

    pub fn to_bits(self) -> u32 {
        self.0
    }
}

impl<I: Id> From<I> for WireId<I> {
    #[inline(always)]
    fn from(id: I) -> Self {
        Self::from_bits(id.index() as u32)
    }
}
