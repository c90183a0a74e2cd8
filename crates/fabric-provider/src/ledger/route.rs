//! Where the outcomes of one endpoint go, and the token that leads each operation back there.

use std::sync::Arc;

use selvedge_endpoint::PortId;
use selvedge_fabric_abi::*;

use crate::counter::Tally;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LaneId(pub(super) u32);

impl LaneId {
    /// What is sent here is dropped.
    pub const NONE: Self = Self(u32::MAX);
}

impl Default for LaneId {
    fn default() -> Self {
        Self::NONE
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RouteId(pub(super) u32);

/// What a counter can be bound for, in the order of [`Route::counters`].
pub const COUNTED: [u64; 6] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE];

/// The default drops every outcome, as a closed endpoint does.
#[derive(Default)]
pub struct Route {
    pub port: PortId,
    pub tx_lane: LaneId,
    pub rx_lane: LaneId,
    /// What each receive's token gets: `FI_COMPLETION`, and the marks about sources.
    pub rx_flags: u64,
    pub counters: [Option<Arc<Tally>>; COUNTED.len()],
}

impl Route {
    /// The counter for an operation with these completion flags.
    #[inline(always)]
    pub fn counter(&self, flags: u64) -> Option<&Tally> {
        self.counters[COUNTED.iter().position(|kind| flags & kind != 0)?].as_deref()
    }
}

/// Flags of our own in a token, above those of a completion and `FI_COMPLETION`.
pub mod mark {
    /// Posted to a shared receive context: the outcome goes to the endpoint at which the message arrived.
    pub const SHARED: u64 = 1 << 26;
    /// `FI_SOURCE`: look the sender up if it has no label.
    pub const SOURCE: u64 = 1 << 27;
    /// `FI_SOURCE_ERR`: an unknown sender makes an error entry.
    pub const SOURCE_ERR: u64 = 1 << 28;
    /// The token's word is the number of a group, which holds the real token.
    pub const GROUPED: u64 = 1 << 29;
    /// The endpoint's counters pass over it.
    pub const UNCOUNTED: u64 = 1 << 30;
}

/// The flags that a completion may show.
pub(super) const SHOWN: u64 = (FI_REMOTE_CQ_DATA << 1) - 1;

#[derive(Clone, Copy)]
pub struct Token {
    pub context: usize,
    /// The start of a receive's buffer, or the index of a transmit's destination.
    pub word: usize,
    pub route: RouteId,
    flags: u32,
}

impl Token {
    /// `flags` holds those of the completion, `FI_COMPLETION` if a success is to be reported, and [`mark`]s.
    #[inline(always)]
    pub fn new(context: usize, word: usize, route: RouteId, flags: u64) -> Self {
        Self { context, word, route, flags: flags as u32 }
    }

    #[inline(always)]
    pub fn flags(self) -> u64 {
        self.flags.into()
    }

    pub fn with(self, flags: u64) -> Self {
        Self { flags: self.flags | flags as u32, ..self }
    }

    #[inline(always)]
    pub fn has(self, flags: u64) -> bool {
        self.flags() & flags != 0
    }
}
