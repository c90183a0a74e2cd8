//! Says what the engine holds and what each piece of work waits for.

use selvedge_wire::{Address, PeerId, PeerInfo, PortId};

use crate::ids::MatcherId;
use crate::peer::State;
use crate::receive::matched::Method;
use crate::receive::matching::{ANYBODY, Body};
use crate::send::operation::{Fence, Operation, Request, Stage};
use crate::{Engine, Face};

/// One peer.
#[derive(Clone, Debug)]
pub struct PeerReport<'a> {
    /// Its name.
    pub id: PeerId,
    /// Its port.
    pub port: PortId,
    /// Its address.
    pub address: Address,
    /// Whether it is up, and if not, why.
    pub state: String,
    /// What was learnt when it was last up.
    pub info: Option<&'a PeerInfo>,
}

/// An unfinished operation or receive, or an unmatched message.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    /// `send`, `write`, `read`, `atomic`, `flush`, `receive` or `message`.
    pub kind: &'static str,
    /// The index of the peer, unless a receive takes any.
    pub peer: Option<u32>,
    /// The tag, if it has one.
    pub tag: Option<u64>,
    /// The bits of the tag that a receive ignores.
    pub ignore: u64,
    /// Its bytes.
    pub len: usize,
    /// What it waits for.
    pub waits_for: &'static str,
    /// The engine's [`sequence`](Engine::sequence) at its birth.
    pub sequence: u64,
}

/// What the engine holds. All but `refusals` return to zero when everything is closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Peers, in any state.
    pub peers: usize,
    /// Unfinished operations and receives.
    pub unfinished: usize,
    /// Messages that nobody has taken.
    pub messages: usize,
    /// The bytes that hold their payloads.
    pub payload_bytes: usize,
    /// The bytes of the budget that are set aside for peers' windows.
    pub promised_bytes: usize,
    /// The bytes of sends that are complete for their callers, and have not left.
    pub copied_bytes: usize,
    /// How often an operation was refused as busy.
    pub refusals: u64,
}

impl<F: Face> Engine<F> {
    /// A number that grows with each receive, unexpected message and operation.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Counts what the engine holds.
    pub fn usage(&self) -> Usage {
        Usage {
            peers: self.peers.iter().count(),
            unfinished: self.operations.iter().count()
                + self.receives.iter().count()
                + self.matched.iter().count()
                + self.groups.iter().count()
                + self.waiting_flushes(),
            copied_bytes: self.budget.copied,
            messages: self.budget.held,
            payload_bytes: self.bounce_buffers.held,
            promised_bytes: self.budget.promised,
            refusals: self.refusals,
        }
    }

    /// Every peer.
    pub fn peer_reports(&self) -> impl Iterator<Item = PeerReport<'_>> {
        self.peers.iter().map(|peer| {
            let state = match peer.state {
                _ if peer.closing => "closing".to_owned(),
                State::Free | State::Idle => "unused".to_owned(),
                State::Dialling => "connecting".to_owned(),
                State::Up if !peer.parking.may_send() => "parked".to_owned(),
                State::Up => "up".to_owned(),
                State::Down(error) => error.to_string(),
                State::Merged(other) => format!("the same as peer {other}"),
            };
            let (id, port, address) = (peer.id, peer.port, peer.address);
            PeerReport { id, port, address, state, info: peer.info.as_deref() }
        })
    }

    /// Every unfinished operation and receive, and every unmatched message.
    pub fn items(&self) -> impl Iterator<Item = Item> {
        let operations = self.operations.iter().map(move |(_, it)| Item {
            kind: it.work().name(),
            peer: Some(it.link),
            tag: match it.request {
                Request::Message(message) => message.tag(),
                _ => None,
            },
            ignore: 0,
            len: it.buffer.len(),
            waits_for: self.obstacle(it),
            sequence: it.sequence,
        });
        let receives = self.receives.iter().map(move |(_, it)| Item {
            kind: "receive",
            peer: Some(it.filter.from).filter(|&from| from != ANYBODY),
            tag: it.matcher.is_tagged().then_some(it.filter.tag),
            ignore: it.filter.ignore,
            len: self.pools.get(it.pool).map_or(it.buffer.len(), |pool| pool.buffer.len() - pool.used),
            waits_for: "a matching message",
            sequence: it.sequence,
        });
        let matched = self.matched.iter().map(move |(_, it)| Item {
            kind: "receive",
            peer: Some(it.summary.link),
            tag: it.summary.tagged.then_some(it.summary.tag),
            ignore: 0,
            len: it.len,
            waits_for: if matches!(it.method, Method::Device(_) | Method::Settling) {
                "a device"
            } else {
                "the sender's bytes"
            },
            sequence: it.sequence,
        });
        let messages = self.unexpected.iter().map(move |(_, it)| Item {
            kind: "message",
            peer: Some(it.summary.link),
            tag: it.summary.tagged.then_some(it.summary.tag),
            ignore: 0,
            len: it.summary.len,
            waits_for: match it.body {
                _ if it.matcher == MatcherId::NONE => "the receive that claimed it",
                Body::Announced(_) => "a matching receive, while its sender waits",
                _ => "a matching receive",
            },
            sequence: it.sequence,
        });
        operations.chain(receives).chain(matched).chain(messages)
    }

    /// The tags of the messages that no receive has taken.
    pub fn unexpected_tags(&self) -> impl Iterator<Item = u64> {
        self.unexpected.iter().map(|(_, unexpected)| unexpected.summary.tag)
    }

    fn obstacle(&self, operation: &Operation<F::Token>) -> &'static str {
        let peer = &self.peers[operation.link];
        match operation.stage {
            _ if operation.awaits_match() => "a matching receive at the peer",
            Stage::Sent | Stage::Shared | Stage::Returning => "the peer's answer",
            _ if operation.is_paused() => "the receiver's buffer",
            _ if !peer.is_up() || !peer.parking.may_send() => "a link to the peer",
            Stage::Queued if operation.fence != Fence::None && peer.answers_due > 0 => "earlier operations",
            Stage::Queued if !peer.dirty => "credit from the peer",
            _ => "room in the link",
        }
    }
}
