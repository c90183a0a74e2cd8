//! The buffers of a link's operations that the peer's NICs may reach.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrayvec::ArrayVec;
use selvedge_domain::{Extent, NicPin};
use selvedge_wire::{Keys, PORTS_MAX};

use crate::pins::Pin;

pub type Pinned = ArrayVec<Arc<Pin>, PORTS_MAX>;

#[derive(Default)]
pub struct Offers {
    open: BTreeMap<u64, (Extent, Pinned)>,
    last: u64,
}

impl Offers {
    pub fn add(&mut self, memory: Extent, pins: Pinned) -> u64 {
        self.last += 1;
        self.open.insert(self.last, (memory, pins));
        self.last
    }

    pub fn keys(&self, offer: u64) -> Keys {
        self.open
            .get(&offer)
            .map(|(memory, pins)| pins.iter().map(|pin| pin.key(*memory)).collect())
            .unwrap_or_default()
    }

    pub fn remove(&mut self, offer: u64) {
        self.open.remove(&offer);
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The peer may be about to use a key, and only ending its pin stops that. Whoever shares the pin falls back on frames.
    pub fn revoke(&mut self) {
        std::mem::take(&mut self.open).into_values().flat_map(|(_, pins)| pins).for_each(|pin| pin.end());
    }
}
