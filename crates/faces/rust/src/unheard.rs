//! The failures of operations that were dropped, which wait for a flush or the close.

use std::collections::HashMap;

use selvedge_worker::PeerId;

use crate::{Error, Result};

/// A program need not flush, so beyond this many peers any flush gets the failure.
const PEERS_KEPT: usize = 1 << 12;

#[derive(Default)]
pub(crate) struct Unheard {
    by_peer: HashMap<PeerId, Error>,
    overflow: Option<Error>,
}

impl Unheard {
    pub fn keep(&mut self, peer: PeerId, error: Error) {
        if self.by_peer.len() < PEERS_KEPT || self.by_peer.contains_key(&peer) {
            self.by_peer.entry(peer).or_insert(error);
        } else {
            self.overflow.get_or_insert(error);
        }
    }

    /// The first failure for `peer`, which is then forgotten.
    pub fn take(&mut self, peer: PeerId) -> Result<()> {
        self.by_peer.remove(&peer).or_else(|| self.overflow.take()).map_or(Ok(()), Err)
    }

    pub fn any(&self) -> Result<()> {
        self.by_peer.values().next().copied().or(self.overflow).map_or(Ok(()), Err)
    }
}
