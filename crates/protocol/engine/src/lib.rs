//! Every protocol, written once: matching, eager and rendezvous messages, remote access, credits, and peers' lives.
//!
//! The engine does no I/O and reads no clock. It sends through an [`Outbox`](selvedge_wire::Outbox), and links
//! deliver to it as an [`Inbox`](selvedge_wire::Inbox). It never sends during a delivery: what a delivery makes it owe
//! leaves at the next [`Engine::flush`].
//!
//! | Where | What it owns |
//! | --- | --- |
//! | `peer/` | Ports, the directory of peers, and the life of each link |
//! | `send/` | Our operations with their channels and flushes, and all that goes into a link |
//! | `receive/` | Arriving frames, matching, and messages until a receive or a handler has them |
//! | `access/` | Peers' writes, reads and atomics on our memory |
//! | `remote/` | Peers' regions that we reach without frames: by a mapping, or by a NIC's keys |
//! | `credit` | Windows and budgets |
//! | `progress` | The peers that have work, and their turns |
//! | `frame/` | What each frame means, and its bytes |
//!
//! Each keeps its part of the engine, of a peer and of a link in fields that the others cannot reach.

mod access;
mod collections;
mod credit;
mod face;
#[doc(hidden)]
pub mod frame;
mod ids;
mod invariants;
mod machine;
mod peer;
mod progress;
mod receive;
mod remote;
mod report;
mod request;
mod send;

use std::sync::Arc;

use selvedge_base::settings::Settings;
use selvedge_domain::Domain;

pub use credit::{BYTE_FLOOR, FRAME_WINDOW_MAX};
pub use face::{Access, Face, Loss, NO_LABEL, PeerEvent, Received, Source, Work};
pub use frame::SHORT_READ;
pub use ids::{Class, GroupId, QueueId};
pub use receive::active::{Active, Fetched};
pub use receive::take::{ShortActive, Taken, Tell};
pub use report::{Item, PeerReport, Usage};
pub use request::{
    ACTIVE_HEADER_MAX, ATOMIC_MAX, AtomicRequest, BATCH_MAX, Batch, Envelope, Gather, How, INJECT_MAX, Level,
    MessageId, Pattern, Posted, Protocol, ReceiveId, Receiving, Remote, RemoteRange,
};
pub use send::channel::ChannelId;
pub use send::group::Completion;

/// The protocol state of one worker.
pub struct Engine<F: Face> {
    /// Where outcomes go.
    pub face: F,
    peers: peer::table::Peers,
    /// Numbers receives, unexpected messages and operations in the order of their birth.
    sequence: u64,
    work: progress::WorkLists,
    receiver: receive::Receiver<F::Token>,
    sender: send::Sender<F::Token>,
    directory: peer::Directory,
    budget: credit::Budget,
    server: access::Server,
}

impl<F: Face> Engine<F> {
    /// An engine without ports. `seed` keeps peers from choosing tags that collide in its hash tables.
    ///
    /// # Safety
    /// It lends its operations' memory to links, and takes it back by their word. So every call must get the same
    /// outbox, which is not used once the engine has gone, and a link must have let go of all memory when it is
    /// reported down. Before a region of `regions` closes, its [`Holder`](selvedge_domain::Holder) must pass that on.
    pub unsafe fn new(settings: &Settings, regions: Arc<Domain>, face: F, seed: u64) -> Self {
        Self {
            face,
            peers: Default::default(),
            sequence: 0,
            work: Default::default(),
            receiver: receive::Receiver::new(seed),
            sender: send::Sender::new(settings),
            directory: Default::default(),
            budget: credit::Budget::new(settings),
            server: access::Server::new(regions),
        }
    }

    #[inline(always)]
    pub(crate) fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }
}
