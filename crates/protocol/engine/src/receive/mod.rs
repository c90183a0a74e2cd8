//! Frames that arrive, and the receives and handlers that take their messages.

pub mod active;
mod answer;
mod arrival;
mod bounce;
mod cancel;
mod direct;
mod fetch;
mod inspect;
mod matched;
pub mod matching;
mod message;
mod nic;
mod partial;
mod pool;
mod post;
mod queues;
pub mod take;
mod unexpected;

use std::collections::VecDeque;

use crate::Active;
use crate::collections::barriers::Barriers;
use crate::collections::slab::{List, Slab};
use crate::ids::{MatchedId, OperationId, PoolId, PostedId, UnexpectedId, WireId};
use crate::receive::active::Actives;
use crate::receive::arrival::Arriving;
use crate::receive::bounce::BounceBuffers;
use crate::receive::fetch::Unanswered;
use crate::receive::matched::MatchedReceive;
use crate::receive::matching::{Matchers, Receive, Unexpected};
use crate::receive::pool::Pool;

/// The receiving half of an engine.
pub struct Receiver<T> {
    matchers: Matchers,
    receives: Slab<PostedId, Receive<T>>,
    unexpected: Slab<UnexpectedId, Unexpected>,
    matched: Slab<MatchedId, MatchedReceive<T>>,
    /// Matched receives that wait for a device.
    settling: List<MatchedId>,
    pools: Slab<PoolId, Pool>,
    actives: Actives,
    unanswered: Unanswered,
    bounce_buffers: BounceBuffers,
    seed: u64,
}

impl<T> Receiver<T> {
    pub fn new(seed: u64) -> Self {
        Self {
            matchers: Matchers::default(),
            receives: Slab::new(),
            unexpected: Slab::new(),
            matched: Slab::new(),
            settling: List::EMPTY,
            pools: Slab::new(),
            actives: Actives::default(),
            unanswered: Unanswered::default(),
            bounce_buffers: BounceBuffers::default(),
            seed,
        }
    }

    /// How many receives wait for a device.
    #[inline(always)]
    pub fn settling(&self) -> usize {
        self.settling.len as usize
    }

    /// How many announced messages wait for room in the budget.
    #[inline(always)]
    pub fn wanted_fetches(&self) -> usize {
        self.unanswered.wanted()
    }

    /// The bytes of the bounce buffers in use.
    pub fn payload_bytes(&self) -> usize {
        self.bounce_buffers.held
    }

    /// What it costs to look at every posted receive.
    pub fn receive_capacity(&self) -> usize {
        self.receives.capacity()
    }
}

/// What is arriving on one link.
#[derive(Default)]
pub struct Incoming {
    arriving: Arriving,
    /// The bytes that the arriving frame still lacks.
    arriving_left: usize,
    /// The peer's pings, which wait for the matched receives before them.
    pings: Barriers<WireId<OperationId>>,
    /// Matched receives whose bytes come as frames.
    framed: List<MatchedId>,
    /// Those whose buffers must catch up before more may come.
    throttled: Vec<MatchedId>,
    /// Matched receives that are copied directly, one at a time.
    direct: List<MatchedId>,
    /// Those that our NICs are to read, and those that they are reading.
    offered: List<MatchedId>,
    by_nic: List<MatchedId>,
}

impl Incoming {
    #[inline(always)]
    pub fn has_partial_message(&self) -> bool {
        matches!(self.arriving, Arriving::Unexpected(_))
    }

    #[inline(always)]
    pub fn awaits_data(&self) -> bool {
        !self.framed.is_empty()
    }

    #[inline(always)]
    pub fn is_throttled(&self) -> bool {
        !self.throttled.is_empty()
    }

    #[inline(always)]
    pub fn has_direct_copies(&self) -> bool {
        !self.direct.is_empty()
    }

    #[inline(always)]
    pub fn uses_nics(&self) -> bool {
        !(self.offered.is_empty() && self.by_nic.is_empty())
    }

    #[inline(always)]
    pub fn holds_up_no_ping(&self) -> bool {
        self.pings.is_clear()
    }

    #[inline(always)]
    pub fn waiting_pings(&self) -> usize {
        self.pings.waiting()
    }
}

/// The messages of one peer that we hold. They may outlive their link.
#[derive(Default)]
pub struct HeldMessages {
    held: u32,
    taken: u32,
    /// Its active messages, from the first that waits for its payload.
    backlog: VecDeque<Active>,
}

impl HeldMessages {
    /// How many no receive or handler has taken.
    pub fn held(&self) -> u32 {
        self.held
    }

    /// How many active messages the face has taken and not recycled.
    pub fn taken(&self) -> u32 {
        self.taken
    }
}
