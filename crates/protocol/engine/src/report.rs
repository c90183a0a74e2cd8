//! Says what the engine holds and what each piece of work waits for.

use selvedge_wire::{Address, PeerId, PeerInfo, PortId};

use crate::peer::Peer;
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
        let flushes = |peer: &Peer| peer.channels.waiting_flushes() + peer.link.incoming.waiting_pings();
        Usage {
            peers: self.peers.iter().count(),
            unfinished: self.sender.unfinished()
                + self.receiver.unfinished()
                + self.peers.iter().map(flushes).sum::<usize>(),
            copied_bytes: self.budget.copied(),
            messages: self.budget.held(),
            payload_bytes: self.receiver.payload_bytes(),
            promised_bytes: self.budget.promised(),
            refusals: self.sender.refusals(),
        }
    }

    /// Every unfinished operation and receive, and every unmatched message.
    pub fn items(&self) -> impl Iterator<Item = Item> {
        self.operation_items().chain(self.receive_items())
    }
}
