//! A worker's adapters, and the links that use them.

use std::time::{Duration, Instant};

use selvedge_packet::Adapters;
use selvedge_wire::LinkId;
use selvedge_wire::replay::Replay;

use crate::link_set::LinkSet;

/// Stands for all adapters in the worker's `epoll`.
pub const TOKEN: LinkId = LinkId::MAX;
pub const LOOK_EVERY: Duration = Duration::from_secs(2);

/// What a worker's packet rails share. It exists while there are any, and a little longer.
pub struct Packets {
    pub adapters: Adapters,
    pub all: LinkSet,
    pub next_look: Instant,
    /// It has had no rail since the last look.
    pub was_unused: bool,
    /// The links whose logs hold more than their adapters have taken.
    pub unfed: LinkSet,
}

impl Packets {
    pub fn new(adapters: Adapters) -> Self {
        Self {
            adapters,
            all: LinkSet::default(),
            next_look: Instant::now() + LOOK_EVERY,
            was_unused: false,
            unfed: LinkSet::default(),
        }
    }

    pub fn remove(&mut self, id: LinkId) {
        self.adapters.remove(id);
        self.unfed.remove(id);
        self.all.remove(id);
    }

    /// Gives a link's adapter what it takes of the log.
    ///
    /// # Safety
    /// It is the link's own log, which [`Links`](crate::Links) changes only after it has revoked or removed the adapter.
    #[inline]
    pub unsafe fn feed(&mut self, id: LinkId, replay: &mut Replay) {
        replay.acknowledge_if_due();
        // SAFETY: the caller's promise.
        unsafe { self.adapters.feed(id, replay) };
        if replay.has_unsent() {
            self.unfed.push(id);
        }
    }

    #[inline]
    pub fn is_gathering(&self) -> bool {
        self.adapters.is_gathering() || !self.unfed.is_empty()
    }

    /// Whether all that a link's adapter took has arrived, or has gone to its notes.
    pub fn is_drained(&mut self, id: LinkId) -> bool {
        self.adapters.is_drained(id)
    }
}
