//! Every protocol, written once: matching, eager and rendezvous messages, remote access, credits, and peers' lives.
//!
//! The engine does no I/O and reads no clock. It sends through an [`Outbox`](selvedge_wire::Outbox), and links
//! deliver to it as an [`Inbox`](selvedge_wire::Inbox). It never sends during a delivery: what a delivery makes it owe
//! leaves at the next [`Engine::flush`].

mod access;
mod collections;
mod credit;
mod face;
#[doc(hidden)]
pub mod frame;
mod ids;
mod invariants;
mod peer;
mod receive;
mod report;
mod request;
mod send;

use std::sync::Arc;
use std::time::Duration;

use selvedge_error::Result;
use selvedge_memory::{RegionCache, Regions};
use selvedge_settings::Settings;
use selvedge_wire::{FRAME_MAX, LinkId, Name, PortId};

pub use credit::{BYTE_FLOOR, FRAME_WINDOW_MAX};
pub use face::{Access, Face, Loss, NO_LABEL, PeerEvent, Received, Source, Work};
pub use frame::SHORT_READ;
pub use ids::GroupId;
pub use receive::active::{Active, Fetched};
pub use report::{Item, PeerReport, Usage};
pub use request::{
    ACTIVE_HEADER_MAX, ATOMIC_MAX, AtomicRequest, Class, Envelope, How, INJECT_MAX, Level, MessageId, Pattern, Posted,
    Protocol, QueueId, ReceiveId, Receiving, Remote,
};
pub use send::channel::ChannelId;
pub use send::group::Completion;

use collections::slab::{List, Slab};
use ids::{ChannelNumber, MatchedId, OperationId, PoolId, PostedId, UnexpectedId};

/// The protocol state of one worker.
pub struct Engine<F: Face> {
    /// Where outcomes go.
    pub face: F,
    peers: peer::Peers,

    matchers: receive::matching::Matchers,
    receives: Slab<PostedId, receive::matching::Receive<F::Token>>,
    unexpected: Slab<UnexpectedId, receive::matching::Unexpected>,
    /// Numbers receives, unexpected messages and operations in the order of their birth.
    sequence: u64,
    /// Peers that have something to send or copy.
    dirty: Vec<LinkId>,
    /// Peers that are short of credit.
    needs_credit: Vec<LinkId>,
    /// Matched receives that wait for a device.
    settling: List<MatchedId>,

    operations: Slab<OperationId, send::operation::Operation<F::Token>>,
    matched: Slab<MatchedId, receive::matched::MatchedReceive<F::Token>>,
    pools: Slab<PoolId, receive::matched::Pool>,
    groups: Slab<GroupId, send::group::Group<F::Token>>,
    actives: receive::active::Actives,
    unanswered: receive::fetch::Unanswered,
    /// Peers that may have something to flush.
    unflushed: Vec<LinkId>,
    closing: Vec<send::flush::ClosingChannel>,
    last_channel: ChannelNumber,
    /// Exposures that ended during a delivery, when there was no outbox to tell.
    to_conceal: Vec<(LinkId, Name)>,
    /// The operation that the caller is posting now. Its outcome is returned, not reported.
    posting: Option<OperationId>,
    posted: Option<Result<()>>,
    /// Whether work waits for something that wakes no sleeper.
    must_poll: bool,

    ports: Slab<PortId, peer::ports::Port>,

    directory: peer::lifecycle::Directory,
    budget: credit::Budget,
    bounce_buffers: receive::bounce::BounceBuffers,
    regions: RegionCache,
    scratch: Vec<u8>,
    send_queue: usize,
    close_timeout: Duration,
    fragment: usize,
    seed: u64,
    refusals: u64,
}

impl<F: Face> Engine<F> {
    /// An engine without ports. `seed` keeps peers from choosing tags that collide in its hash tables.
    pub fn new(settings: &Settings, regions: Arc<Regions>, face: F, seed: u64) -> Self {
        Self {
            face,
            peers: Default::default(),
            matchers: Default::default(),
            receives: Slab::new(),
            unexpected: Slab::new(),
            sequence: 0,
            dirty: Vec::new(),
            needs_credit: Vec::new(),
            settling: List::EMPTY,
            operations: Slab::new(),
            matched: Slab::new(),
            pools: Slab::new(),
            groups: Slab::new(),
            actives: Default::default(),
            unanswered: Default::default(),
            unflushed: Vec::new(),
            closing: Vec::new(),
            last_channel: ChannelNumber::FIRST,
            to_conceal: Vec::new(),
            posting: None,
            posted: None,
            must_poll: false,
            ports: Slab::new(),

            directory: Default::default(),
            budget: credit::Budget::new(settings),
            bounce_buffers: Default::default(),
            regions: RegionCache::new(regions),
            scratch: Vec::new(),
            send_queue: settings.send_queue.max(1),
            close_timeout: settings.close_timeout,
            fragment: settings.fragment_size.unwrap_or(FRAME_MAX).clamp(1, FRAME_MAX),
            seed,
            refusals: 0,
        }
    }

    #[inline(always)]
    fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }
}
