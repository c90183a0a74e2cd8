//! Where the engine records outcomes until their operations collect them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;

use selvedge_worker::{Access, Face, PeerEvent, PeerId, Received};

use crate::slots::{Ended, Party, Slots, Watcher};
use crate::unheard::Unheard;
use crate::{Error, Event, Header, Notice, Peer, Result};

/// A program need not read events, so they must not pile up.
const EVENTS_KEPT: usize = 1 << 16;

pub(crate) type Session<'a> = selvedge_worker::Session<'a, CompletionTable>;

pub(crate) struct CompletionTable {
    endpoint: u32,
    pub slots: Slots,
    pub events: VecDeque<Event>,
    pub notices: VecDeque<Notice>,
    /// The peers that the endpoint retains, each once.
    pub connected: HashSet<PeerId>,
    pub unheard: Unheard,
    /// How many operations other than receives the engine has yet to end.
    pub unsent: usize,
    /// For the log: the last peer to come up at each index, with its socket address.
    names: HashMap<u32, (PeerId, SocketAddr)>,
}

impl CompletionTable {
    pub fn new(endpoint: u32) -> Self {
        let (slots, events, notices, connected, unheard, names) = Default::default();
        Self { endpoint, slots, events, notices, connected, unheard, unsent: 0, names }
    }

    /// Keeps the failure of an operation that was dropped, unless it is a receive.
    #[cold]
    pub fn failed_unheard(&mut self, token: usize, error: Error) {
        if let Party::To(peer) | Party::Flushed(peer) = self.slots[token].party {
            self.unheard.keep(peer, error);
            let name = self.names.get(&peer.index).filter(|(known, _)| *known == peer);
            let name = name.map_or_else(|| format!("{:?}", self.peer(peer)), |(_, socket)| socket.to_string());
            selvedge_base::fault!("a dropped operation to {name} failed: {error}");
        }
    }

    /// Adds to a flush's result what dropped operations could not tell.
    #[inline]
    pub fn with_unheard(&mut self, token: usize, result: Result<()>) -> Result<()> {
        if let Party::Flushed(peer) = self.slots[token].party { self.unheard.take(peer).and(result) } else { result }
    }

    #[inline]
    pub fn peer(&self, id: PeerId) -> Peer {
        Peer { id, endpoint: self.endpoint }
    }

    #[inline]
    pub fn describe(&self, message: &Received) -> Ended {
        let Received { tag, data, full_len: len, .. } = *message;
        let header = message.source.as_ref().map(|source| Header { from: self.peer(source.peer), tag, data, len });
        Ended { result: message.result, header }
    }

    fn note(&mut self, event: Event) {
        if self.events.len() == EVENTS_KEPT {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }
}

impl Face for CompletionTable {
    type Token = usize;
    const GOODBYE_FAILS_RECEIVES: bool = true;
    const WATCHES_EVERY_PEER: bool = true;

    #[inline]
    fn sent(&mut self, token: usize, result: Result<()>) {
        let result = self.with_unheard(token, result);
        if let (Err(error), Some(Watcher::Orphan(_))) = (result, &self.slots[token].watcher) {
            self.failed_unheard(token, error);
        }
        self.unsent -= 1;
        self.slots.end(token, result.into());
    }

    #[inline(always)]
    fn received(&mut self, token: usize, message: &Received) {
        self.slots.end(token, self.describe(message));
    }

    #[inline]
    fn accessed(&mut self, access: &Access) {
        if let Some(data) = access.notice {
            let (from, offset) = (self.peer(access.source.peer), access.address as usize);
            self.notices.push_back(Notice { from, data, offset, len: access.len });
        }
    }

    fn peer_up(&mut self, event: &PeerEvent) {
        let peer = event.source.peer;

        self.names.extend(event.info.map(|info| (peer.index, (peer, info.address.socket_addr()))));
        self.note(Event::PeerUp(self.peer(peer)));
    }

    fn peer_down(&mut self, event: &PeerEvent, error: Error) {
        self.note(Event::PeerDown(self.peer(event.source.peer), error));
    }

    #[inline]
    fn unread(&self) -> usize {
        self.notices.len()
    }
}
