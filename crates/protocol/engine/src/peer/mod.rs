//! Ports, peers and the lives of their links.

mod close;
mod directory;
mod inspect;
mod lifecycle;
pub mod link;
pub mod park;
mod ports;
pub mod state;
pub mod table;

use std::collections::HashMap;
use std::net::SocketAddr;

use selvedge_base::settings::Path;
use selvedge_wire::{Address, Identity, Limits, LinkId, PeerId, PeerInfo, PortId};

use crate::collections::slab::Slab;
use crate::ids::MatcherId;
use crate::machine::Machine;
use crate::peer::directory::Key;
use crate::peer::link::Link;
use crate::peer::park::Parking;
use crate::peer::ports::Port;
use crate::peer::state::State;
use crate::receive::HeldMessages;
use crate::send::channel::Channels;
use crate::send::queue::Sends;
use crate::{NO_LABEL, PeerEvent, Source};

/// The ports, and the names that lead to their peers.
#[derive(Default)]
pub struct Directory {
    ports: Slab<PortId, Port>,
    names: HashMap<(PortId, Key), LinkId>,
}

/// What lasts as long as a peer. The fields that a small message touches come first.
#[repr(C, align(64))]
pub struct Peer {
    id: PeerId,
    /// Payloads shorter than this can be put at once. It is zero while anything must go first.
    fast_below: usize,
    label: u64,
    port: PortId,
    /// The first matcher of the port's first queue, or none if messages must not take the fast path.
    matchers: MatcherId,
    pub link: Link,

    state: Machine<State>,
    /// Counts the links that have ended.
    epoch: u32,
    /// Those of its latest rail.
    limits: Limits,
    /// The face's holds, messages, matched receives and merged peers.
    references: u32,
    /// Whether it is in the list of peers to flush.
    listed: bool,
    /// Whether the face wants to hear of its failure.
    watched: bool,
    pub sends: Sends,
    pub channels: Channels,
    pub messages: HeldMessages,
    contact: Contact,
}

/// Who a peer is, and where.
struct Contact {
    address: Address,
    identity: Option<Identity>,
    /// The socket address under which it was resolved. Whoever listens there next takes its place.
    plain: Option<SocketAddr>,
    /// Whether it is one connection, which no address resolves to.
    connection: bool,
    /// The peers that turned out to be other names for it.
    merged: Vec<LinkId>,
    /// What was learnt when it was last up.
    info: Option<Box<PeerInfo>>,
}

impl Peer {
    fn new(id: PeerId, port: PortId, address: Address) -> Self {
        Self {
            id,
            fast_below: 0,
            label: NO_LABEL,
            port,
            matchers: MatcherId::NONE,
            link: Link::default(),
            state: Machine::default(),
            epoch: 0,
            limits: Limits::default(),
            references: 0,
            listed: false,
            watched: false,
            sends: Sends::default(),
            channels: Channels::default(),
            messages: HeldMessages::default(),
            contact: Contact {
                address,
                identity: None,
                plain: None,
                connection: false,
                merged: Vec::new(),
                info: None,
            },
        }
    }

    #[inline(always)]
    pub fn id(&self) -> PeerId {
        self.id
    }

    #[inline(always)]
    pub fn port(&self) -> PortId {
        self.port
    }

    #[inline(always)]
    pub fn source(&self) -> Source {
        Source { port: self.port, peer: self.id, label: self.label }
    }

    #[inline(always)]
    pub fn fast_below(&self) -> usize {
        self.fast_below
    }

    #[inline(always)]
    pub fn matchers(&self) -> MatcherId {
        self.matchers
    }

    #[inline(always)]
    pub fn state(&self) -> State {
        self.state.get()
    }

    #[inline(always)]
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    #[inline(always)]
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// That of its latest rail.
    pub fn path(&self) -> Option<Path> {
        self.contact.info.as_ref().map(|info| info.path)
    }

    #[inline(always)]
    pub fn address(&self) -> Address {
        self.contact.address
    }

    #[inline(always)]
    pub fn is_up(&self) -> bool {
        matches!(self.state(), State::Up)
    }

    /// Whether a link exists or is being made.
    #[inline]
    pub fn is_linked(&self) -> bool {
        matches!(self.state(), State::Up | State::Dialling)
    }

    pub fn serves_by_nic(&self) -> bool {
        self.link.serving.has_nic_write() || self.link.outgoing.has_nic_read()
    }

    /// Undo it with [`Engine::drop_reference`](crate::Engine::drop_reference).
    #[inline(always)]
    pub fn add_reference(&mut self) {
        self.references += 1;
    }

    /// Whether it would be kept with one reference fewer.
    #[inline(always)]
    pub fn outlasts_a_reference(&self) -> bool {
        self.references > 1 || self.is_linked()
    }

    /// Drops a reference that it [outlasts](Self::outlasts_a_reference).
    #[inline(always)]
    pub fn drop_spare_reference(&mut self) {
        self.references -= 1;
    }

    /// Notes whether it is in the list of peers to flush, and returns whether that is news.
    /// A send on the fast path does not put it there.
    #[inline]
    pub fn set_listed(&mut self, listed: bool) -> bool {
        let changed = std::mem::replace(&mut self.listed, listed) != listed;
        if changed {
            self.update_fast_path();
        }
        changed
    }

    /// Opens or shuts the fast path for sends.
    pub fn update_fast_path(&mut self) {
        self.fast_below =
            if self.may_send_at_once() { (self.limits.inline + 1).min(self.limits.rendezvous) } else { 0 };
    }

    fn may_send_at_once(&self) -> bool {
        let nothing_first =
            !self.sends.has_unsent() && !self.sends.is_fenced() && self.link.outgoing.is_between_frames();
        nothing_first && self.listed && self.is_up() && !self.link.is_closing() && self.link.parking() == Parking::No
    }

    fn event<'a>(&'a self, data: &'a [u8]) -> PeerEvent<'a> {
        PeerEvent { source: self.source(), info: self.contact.info.as_deref(), data }
    }
}
