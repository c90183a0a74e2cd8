//! Where the engine records outcomes until their operations collect them.

use std::collections::{HashMap, VecDeque};

use selvedge_endpoint::{Access, Face, PeerEvent, PeerId, Received};

use crate::slots::{Ended, Slots};
use crate::{Error, Event, Header, Notice, Peer, Result};

/// A program need not read events, so they must not pile up.
const EVENTS_KEPT: usize = 1 << 16;

pub(crate) type Session<'a> = selvedge_endpoint::Session<'a, Ledger>;

pub(crate) struct Ledger {
    endpoint: u32,
    pub slots: Slots,
    pub events: VecDeque<Event>,
    pub notices: VecDeque<Notice>,
    /// The peers that the endpoint retains, each once, and whether each has come up under that name.
    pub connected: HashMap<PeerId, bool>,
}

impl Ledger {
    pub fn new(endpoint: u32) -> Self {
        let (events, notices) = Default::default();
        Self { endpoint, slots: Slots::default(), events, notices, connected: HashMap::new() }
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

impl Face for Ledger {
    type Token = usize;

    #[inline]
    fn sent(&mut self, token: usize, result: Result<()>) {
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
        self.connected.entry(event.source.peer).and_modify(|up| *up = true);
        self.note(Event::PeerUp(self.peer(event.source.peer)));
    }

    fn peer_down(&mut self, event: &PeerEvent, error: Error) {
        self.note(Event::PeerDown(self.peer(event.source.peer), error));
        // A second name for a peer never comes up.
        self.slots.mourn(event.source.peer, error, |name| self.connected.get(&name) == Some(&false));
    }

    #[inline]
    fn unread(&self) -> usize {
        self.notices.len()
    }
}
