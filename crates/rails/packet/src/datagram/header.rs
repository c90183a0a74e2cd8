//! What the two ends tell each other.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most packets that a sender may have unacknowledged.
pub const WINDOW_LIMIT: usize = 512;

/// The payload of an acknowledgement: bit `n` is set if packet `ack + n` has arrived.
pub type Selective = [u8; WINDOW_LIMIT / 8];

/// The start of every packet. Its counters wrap.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub(crate) flags: U32,
    /// The packet's place in the stream.
    pub(crate) sequence: U32,
    /// Numbers transmissions, so that a copy of a packet can be told from the original.
    pub(crate) serial: U32,
    /// Every packet before this one has arrived.
    pub(crate) ack: U32,
    /// The highest serial that has arrived.
    pub(crate) echo: U32,
}

impl Header {
    /// The payload is a [`Selective`], and no part of the stream.
    pub(crate) const ACK: u32 = 1;
    /// The sender is waiting, so the acknowledgement must not be delayed.
    pub(crate) const URGENT: u32 = 2;

    /// That of a packet about which only its place is known.
    pub fn at(sequence: u32) -> Self {
        Self { sequence: sequence.into(), ..Self::default() }
    }

    /// The packet's place in the stream.
    pub fn sequence(&self) -> u32 {
        self.sequence.get()
    }

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }
}

/// How far the wrapping counter `to` is ahead of `from`.
pub(crate) fn distance(from: u32, to: u32) -> i32 {
    to.wrapping_sub(from) as i32
}
