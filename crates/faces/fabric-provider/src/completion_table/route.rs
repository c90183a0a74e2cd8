//! Where the outcomes of one endpoint go, and the token that leads each operation back there.

use std::sync::Arc;

use crate::abi::*;
use selvedge_worker::PortId;

use crate::counter::Tally;

/// A completion queue, by the index of its buffer in one worker's table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CqId(pub(super) u32);

impl CqId {
    /// What is sent here is dropped.
    pub const NONE: Self = Self(u32::MAX);
}

impl Default for CqId {
    fn default() -> Self {
        Self::NONE
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteId(pub(super) u32);

/// What a counter can be bound for, in the order of [`Route::counters`].
pub const COUNTED: [u64; 6] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE];

/// The default drops every outcome, as a closed endpoint does.
#[derive(Default)]
pub struct Route {
    pub port: PortId,
    pub tx_cq: CqId,
    pub rx_cq: CqId,
    /// What each receive's token gets: the marks about reporting and about sources.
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

/// Flags of our own in a token, in the bits that [`KINDS`] leaves free.
pub mod mark {
    /// A success is to be reported.
    pub const REPORT: u64 = 1;
    /// The endpoint's counters pass over it.
    pub const UNCOUNTED: u64 = 1 << 5;
    /// A multi-receive buffer.
    pub const MANY: u64 = 1 << 6;
    /// Posted to a shared receive context: the outcome goes to the endpoint at which the message arrived.
    pub const SHARED: u64 = 1 << 7;
    /// `FI_SOURCE`: look the sender up if it has no label.
    pub const SOURCE: u64 = 1 << 12;
    /// `FI_SOURCE_ERR`: an unknown sender makes an error entry.
    pub const SOURCE_ERR: u64 = 1 << 13;
    /// The token's number is that of an extension, which holds the real token.
    pub const EXTENDED: u64 = 1 << 14;

    /// [`REPORT`], if an operation's flags have `FI_COMPLETION`.
    #[inline(always)]
    pub fn report(flags: u64) -> u64 {
        u64::from(flags & super::FI_COMPLETION != 0) * REPORT
    }
}

/// The flags with which a completion tells the kind of operation.
const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE;

/// Two words, so that it travels in registers.
#[derive(Clone, Copy)]
pub struct Token {
    pub context: usize,
    /// From the bottom: 16 bits of flags, 24 of the route, and 24 of a number.
    packed: u64,
}

impl Token {
    /// Routes and numbers are below this.
    pub const LIMIT: usize = 1 << 24;

    /// `flags` holds the kind and [`mark`]s. `number` is that of an extension, or the index of a transmit's
    /// destination.
    #[inline(always)]
    pub fn new(context: usize, number: usize, route: RouteId, flags: u64) -> Self {
        Self { context, packed: (number.min(Self::LIMIT - 1) as u64) << 40 | u64::from(route.0) << 16 | flags }
    }

    #[inline(always)]
    pub fn flags(self) -> u64 {
        self.packed & 0xFFFF
    }

    #[inline(always)]
    pub fn kind(self) -> u64 {
        self.packed & KINDS
    }

    #[inline(always)]
    pub fn route(self) -> RouteId {
        RouteId((self.packed >> 16) as u32 % Self::LIMIT as u32)
    }

    pub fn number(self) -> usize {
        (self.packed >> 40) as usize
    }

    pub fn with(self, flags: u64) -> Self {
        Self { packed: self.packed | flags, ..self }
    }

    #[inline(always)]
    pub fn has(self, flags: u64) -> bool {
        self.packed & flags != 0
    }
}
