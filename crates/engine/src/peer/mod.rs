//! What the engine knows of each peer.

pub mod lifecycle;
pub mod park;
pub mod ports;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use selvedge_error::{Error, Result};
use selvedge_wire::{Address, Identity, Limits, LinkId, PeerId, PeerInfo, PortId};

use crate::access::serve::OpenWrite;
use crate::collections::barriers::Barriers;
use crate::collections::slab::List;
use crate::credit::{ReceiveCredit, SendCredit};
use crate::ids::{MatchedId, MatcherId, OperationId, WireId};
use crate::peer::park::Parking;
use crate::receive::active::Backlog;
use crate::receive::arrival::Arriving;
use crate::send::channel::Channels;
use crate::send::pump::OpenFrame;
use crate::send::replies::Replies;
use crate::send::stream::{SharedCopy, Stream};
use crate::{NO_LABEL, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The slot holds no peer.
    Free,
    /// Nobody has needed a link yet.
    Idle,
    Dialling,
    Up,
    Down(Error),
    /// It turned out to be another name for this peer.
    Merged(LinkId),
}

/// The fields that a small message touches come first.
#[repr(C, align(64))]
pub struct Peer {
    pub id: PeerId,
    /// Payloads shorter than this can be put at once. It is zero while anything must go first.
    pub fast_below: usize,
    pub label: u64,
    pub port: PortId,
    /// The first matcher of the port's first queue, or [`MatcherId::NONE`] if messages must not be taken in the usual way.
    pub matchers: MatcherId,
    pub send_credit: SendCredit,
    pub receive_credit: ReceiveCredit,

    pub state: State,
    /// Counts the links that have ended.
    pub epoch: u32,
    pub limits: Limits,
    /// Whether we are closing the link. Only what is complete for its caller still goes out.
    pub closing: bool,
    pub said_goodbye: bool,
    /// Whether it is in the engine's lists of these names.
    pub dirty: bool,
    pub needs_credit: bool,
    /// Whether it is in the engine's list of peers to flush.
    pub listed: bool,
    /// Whether a fence holds up the next operation.
    pub fence_next: bool,
    /// The face's holds, messages, matched receives and merged peers.
    pub references: u32,
    /// Its unexpected messages.
    pub held: u32,
    pub backlog: Backlog,
    pub channels: Channels,
    /// Its share of the budget for copies.
    pub copied: usize,
    /// How many of its operations are long reads, and how many it will answer whatever its program does.
    pub long_reads: u32,
    pub answers_due: u32,
    /// Its active messages that the face has taken and not recycled.
    pub taken: u32,

    /// Operations that are not all sent, in order.
    pub queue: List<OperationId>,
    /// Operations that have left the queue and not ended.
    pub waiting: List<OperationId>,
    /// Operations whose buffers the link still holds.
    pub returning: List<OperationId>,
    pub parking: Parking,
    /// Whether the face wants to hear of its failure.
    pub watched: bool,
    /// What a handshake has learnt and brought, until the link has its first rail.
    pub opening: Option<Box<(PeerInfo, Vec<u8>)>>,
    pub streams: VecDeque<Stream>,
    pub replies: Replies,
    pub open_frame: OpenFrame,
    pub streams_turn: bool,
    pub shared_copy: Option<SharedCopy>,
    /// How many of our requests it is known to have served.
    pub confirmed: u64,
    /// How many of its requests we had served when we began to close the link.
    pub served: u64,

    pub arriving: Arriving,
    /// The bytes that the arriving frame still lacks.
    pub arriving_left: usize,
    pub open_write: Option<Box<OpenWrite>>,
    /// Its pings, which wait for the matched receives before them.
    pub pings: Barriers<WireId<OperationId>>,
    /// Matched receives whose buffers must catch up before more may come.
    pub throttled: Vec<MatchedId>,
    /// Matched receives whose bytes come as frames.
    pub framed: List<MatchedId>,
    /// Matched receives that are copied directly, one at a time.
    pub direct: List<MatchedId>,

    pub address: Address,
    pub identity: Option<Identity>,
    /// The socket address under which it was resolved. Whoever listens there next takes its place.
    pub plain: Option<SocketAddr>,
    /// Whether it is one connection, which no address resolves to.
    pub connection: bool,
    /// The peers that turned out to be other names for it.
    pub merged: Vec<LinkId>,
    pub info: Option<Box<PeerInfo>>,
}

impl Peer {
    fn new(id: PeerId, port: PortId, address: Address) -> Self {
        Self {
            id,
            fast_below: 0,
            label: NO_LABEL,
            port,
            matchers: MatcherId::NONE,
            send_credit: SendCredit::default(),
            receive_credit: ReceiveCredit::default(),
            state: State::Idle,
            epoch: 0,
            limits: Limits::default(),
            closing: false,
            said_goodbye: false,
            dirty: false,
            needs_credit: false,
            references: 0,
            held: 0,
            listed: false,
            fence_next: false,
            backlog: Backlog::default(),
            channels: Channels::default(),
            copied: 0,
            long_reads: 0,
            answers_due: 0,
            taken: 0,
            queue: List::EMPTY,
            waiting: List::EMPTY,
            returning: List::EMPTY,
            parking: Parking::No,
            watched: false,
            opening: None,
            streams: VecDeque::new(),
            replies: Replies::default(),
            open_frame: OpenFrame::Nothing,
            streams_turn: true,
            shared_copy: None,
            confirmed: 0,
            served: 0,
            arriving: Arriving::Skipped,
            arriving_left: 0,
            open_write: None,
            pings: Barriers::default(),
            throttled: Vec::new(),
            framed: List::EMPTY,
            direct: List::EMPTY,
            address,
            identity: None,
            plain: None,
            connection: false,
            merged: Vec::new(),
            info: None,
        }
    }

    #[inline(always)]
    pub fn source(&self) -> Source {
        Source { port: self.port, peer: self.id, label: self.label }
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up)
    }

    /// Whether a link exists or is being made.
    pub fn is_linked(&self) -> bool {
        matches!(self.state, State::Up | State::Dialling)
    }

    /// Whether it is known to have served every request that has left.
    #[inline]
    pub fn is_confirmed(&self) -> bool {
        self.send_credit.requests() <= self.confirmed
    }

    /// How many of its requests we have served in full.
    pub fn served_so_far(&self) -> u64 {
        self.receive_credit.requests() - u64::from(self.open_write.is_some() || self.arriving.is_message())
    }

    pub fn confirm(&mut self, requests: u64) {
        self.confirmed = self.confirmed.max(requests.min(self.send_credit.requests()));
    }

    /// Opens or shuts the fast path for sends.
    pub fn update_fast_path(&mut self) {
        let idle = self.queue.is_empty()
            && matches!(self.open_frame, OpenFrame::Nothing)
            && !self.fence_next
            && self.parking == Parking::No;
        let clear = idle && self.listed && self.is_up() && !self.closing;
        self.fast_below = if clear { (self.limits.inline + 1).min(self.limits.rendezvous) } else { 0 };
    }
}

#[derive(Default)]
pub struct Peers {
    all: Vec<Peer>,
    free: Vec<LinkId>,
    /// Slots without a peer that receives may still be directed at.
    vacated: Vec<LinkId>,
}

impl Peers {
    pub fn create(&mut self, port: PortId, address: Address) -> Result<LinkId> {
        let Some(index) = self.free.pop() else {
            self.all.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
            let index = self.all.len() as LinkId;
            self.all.push(Peer::new(PeerId { index, generation: NonZeroU32::MIN }, port, address));
            return Ok(index);
        };
        let old = &self[index];
        // The engine's lists may still name the slot.
        let (dirty, needs_credit, listed, backlog) = (old.dirty, old.needs_credit, old.listed, old.backlog.inherit());
        self[index] = Peer { dirty, needs_credit, listed, backlog, ..Peer::new(old.id, port, address) };
        Ok(index)
    }

    /// Ends a peer, and says how many slots wait to be [`reuse`](Self::reuse)d.
    pub fn destroy(&mut self, index: LinkId) -> usize {
        let peer = &mut self[index];
        peer.id.generation = peer.id.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        (peer.state, peer.info, peer.channels) = (State::Free, None, Channels::default());
        self.vacated.push(index);
        self.vacated.len()
    }

    /// Lets new peers have the slots of those that have ended. No receive is directed at them any more.
    pub fn reuse(&mut self) {
        self.free.append(&mut self.vacated);
    }

    pub fn is_vacant(&self, link: LinkId) -> bool {
        self.all.get(link as usize).is_some_and(|peer| peer.state == State::Free)
    }

    /// The peer that `id` names, without following a merger.
    #[inline(always)]
    pub fn named(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.all.get_mut(id.index as usize).filter(|peer| peer.id.generation == id.generation)
    }

    /// The link that serves `id`.
    #[inline(always)]
    pub fn link_of(&self, id: PeerId) -> Result<LinkId> {
        match self.all.get(id.index as usize).filter(|peer| peer.id.generation == id.generation) {
            Some(Peer { state: State::Merged(other), .. }) => Ok(*other),
            Some(Peer { state: State::Free, .. }) | None => Err(Error::Unreachable("it has left and is forgotten")),
            Some(_) => Ok(id.index),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.all.iter().filter(|peer| peer.state != State::Free)
    }
}

impl Index<LinkId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, link: LinkId) -> &Peer {
        &self.all[link as usize]
    }
}

impl IndexMut<LinkId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, link: LinkId) -> &mut Peer {
        &mut self.all[link as usize]
    }
}
