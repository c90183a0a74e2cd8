//! Where the engine records outcomes until their operations collect them.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;

use selvedge_endpoint::{Access, Face, PeerEvent, PeerId, Received};
use slab::Slab;

use crate::{Error, Event, Header, Notice, Peer, Result};

/// A program need not read events, so they must not pile up.
const EVENTS_KEPT: usize = 1 << 16;

pub(crate) type Session<'a> = selvedge_endpoint::Session<'a, Ledger>;

/// How an operation ended.
#[derive(Clone, Copy)]
pub struct Ended {
    pub(crate) result: Result<()>,
    /// Of the message that a receive matched.
    pub(crate) header: Option<Header>,
}

impl From<Result<()>> for Ended {
    #[inline]
    fn from(result: Result<()>) -> Self {
        Self { result, header: None }
    }
}

/// What has become of the one peer that a receive listens to. The engine leaves the receive posted if the peer goes,
/// so its operation must cancel it.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    Alive,
    /// A peer has gone, and this may be a second name for it.
    Doubtful,
    Gone(Error),
}

pub(crate) enum Slot {
    Waiting {
        waker: Option<Waker>,
        /// The one peer that a receive listens to.
        from: Option<PeerId>,
        fate: Fate,
    },
    Ended(Ended),
    /// The operation was dropped, and this keeps its buffer until the engine is done with it.
    Orphan(#[expect(dead_code, reason = "held for its drop")] Box<dyn Send>),
}

pub(crate) struct Ledger {
    endpoint: u32,
    /// One for each pending operation. Its index is the operation's token.
    pub slots: Slab<Slot>,
    pub events: VecDeque<Event>,
    pub notices: VecDeque<Notice>,
    /// The peers that the endpoint retains, each once, and whether each has come up under that name.
    pub connected: HashMap<PeerId, bool>,
}

impl Ledger {
    pub fn new(endpoint: u32) -> Self {
        let (events, notices) = Default::default();
        Self { endpoint, slots: Slab::new(), events, notices, connected: HashMap::new() }
    }

    /// Makes the slot of a new operation, and returns its token.
    #[inline]
    pub fn open(&mut self, from: Option<PeerId>) -> usize {
        self.slots.insert(Slot::Waiting { waker: None, from, fate: Fate::Alive })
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

    #[inline]
    fn end(&mut self, token: usize, ended: Ended) {
        match std::mem::replace(&mut self.slots[token], Slot::Ended(ended)) {
            Slot::Waiting { waker: Some(waker), .. } => waker.wake(),
            Slot::Orphan(_) => drop(self.slots.remove(token)),
            _ => {}
        }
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
        self.end(token, result.into());
    }

    #[inline]
    fn received(&mut self, token: usize, message: &Received) {
        self.end(token, self.describe(message));
    }

    #[inline]
    fn accessed(&mut self, access: &Access) {
        if let Some(notice) = &access.notice {
            let (from, offset) = (self.peer(access.source.peer), access.address as usize);
            self.notices.push_back(Notice { from, data: notice.data, offset, len: access.len });
        }
    }

    fn peer_up(&mut self, event: &PeerEvent) {
        self.connected.entry(event.source.peer).and_modify(|up| *up = true);
        self.note(Event::PeerUp(self.peer(event.source.peer)));
    }

    fn peer_down(&mut self, event: &PeerEvent, error: Error) {
        self.note(Event::PeerDown(self.peer(event.source.peer), error));
        for (_, slot) in &mut self.slots {
            let Slot::Waiting { waker, from: Some(from), fate: fate @ (Fate::Alive | Fate::Doubtful) } = slot else {
                continue;
            };
            *fate = match self.connected.get(from) {
                _ if *from == event.source.peer => Fate::Gone(error),
                Some(false) => Fate::Doubtful,
                _ => continue,
            };
            waker.take().into_iter().for_each(Waker::wake);
        }
    }

    #[inline]
    fn unread(&self) -> usize {
        self.notices.len()
    }
}
