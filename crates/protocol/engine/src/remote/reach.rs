//! The regions that a peer's NICs, and ours, can reach without their owner.
//!
//! The first access to a region goes as frames, and its owner answers with hardware keys. Whatever those cannot do goes
//! as frames too, so the owner gives every error.

use std::collections::BTreeMap;

use selvedge_domain::Rights;
use selvedge_wire::{Keys, LinkId, Outbox};

use crate::frame::{Bounds, Frame};
use crate::{Engine, Face, RemoteRange};

/// The most regions of which one link keeps the keys, and the most for which it counts accesses.
const REGIONS_MAX: usize = 4096;
/// A peer that still sends frames may have lost the keys. It is told again ever more seldom, but this often.
const REMIND_EVERY: u32 = 256;

/// What a link has while its rail has NICs that may copy.
#[derive(Default)]
pub struct Reach {
    /// The peer's regions, by key.
    regions: BTreeMap<u64, (Bounds, Keys)>,
    /// The count of requests that includes our last access by frames, and the last of those that was answered.
    last_access: u64,
    answered: u64,
    /// Whether the rail has been told that transfers may follow.
    is_prepared: bool,
    /// How many accesses by frames have come for each of our regions.
    accesses: BTreeMap<u64, u32>,
    /// Those whose keys the peer is to get.
    untold: Vec<u64>,
}

impl Reach {
    /// Any of the `requests` that have left may be an access.
    pub fn new(requests: u64) -> Self {
        Self { last_access: requests, ..Self::default() }
    }

    pub fn note_new_rail(&mut self) {
        self.is_prepared = false;
    }

    /// Notes an access by frames, which makes this many requests.
    pub fn note_access(&mut self, out: &mut impl Outbox, link: LinkId, requests: u64) {
        self.last_access = requests;
        if !std::mem::replace(&mut self.is_prepared, true) {
            out.prepare_transfers(link);
        }
    }

    /// The count of requests that includes our last access by frames, unless that has been answered.
    pub fn unanswered_access(&self) -> Option<u64> {
        (self.last_access > self.answered).then_some(self.last_access)
    }

    /// The keys to a range and its offset in their region, if the region allows the access.
    pub fn find(&self, range: RemoteRange, need: Rights) -> Option<(&Keys, u64)> {
        let (Bounds { base, len, rights }, keys) = self.regions.get(&range.key)?;
        let offset = range.address.checked_sub(*base)?;
        (rights.contains(need) && range.len as u64 <= len.checked_sub(offset)?).then_some((keys, offset))
    }

    pub fn knows(&self, key: u64) -> bool {
        self.regions.contains_key(&key)
    }

    pub fn knows_any(&self) -> bool {
        !self.regions.is_empty()
    }

    pub fn forget(&mut self, key: u64) {
        self.regions.remove(&key);
    }

    /// Notes that the peer has answered an access, and so has served this many requests.
    pub fn note_answer(&mut self, requests: u64) {
        self.answered = self.answered.max(requests);
    }

    #[inline]
    pub fn has_untold(&self) -> bool {
        !self.untold.is_empty()
    }
}

impl<F: Face> Engine<F> {
    /// Notes that a peer has just reached a region by frames.
    #[inline]
    pub(crate) fn note_reached(&mut self, link: LinkId, key: u64) {
        let port = self.peers[link].port();
        let Some(reach) = &mut self.peers[link].link.reach else { return };
        if reach.accesses.len() == REGIONS_MAX && !reach.accesses.contains_key(&key) {
            reach.accesses.pop_first();
        }
        let count = reach.accesses.entry(key).or_default();
        *count = count.wrapping_add(1);
        let is_due = count.is_power_of_two() || count.is_multiple_of(REMIND_EVERY);
        let has_room = reach.untold.len() < REGIONS_MAX && reach.untold.last() != Some(&key);
        if is_due && has_room && !self.face.counts_accesses(port) {
            reach.untold.push(key);
            self.work.mark_dirty(link);
        }
    }

    /// Pins regions and sends their keys. They go before the answers, so that the peer's next access has them.
    #[cold]
    pub(crate) fn tell_keys(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let is_closing = self.peers[link].link.is_closing();
        let Some(reach) = &mut self.peers[link].link.reach else { return true };
        while let Some(&key) = reach.untold.last() {
            if let Some(region) = self.server.regions().regions().pinnable(key).filter(|_| !is_closing)
                // SAFETY: a region's memory is valid for its rights until its handle ends.
                && let Some(keys) = unsafe { out.pin(link, region.memory, &region.handle, region.rights) }
            {
                let bounds = Bounds { base: region.base, len: region.memory.len as u64, rights: region.rights };
                if !(Frame::Reachable { key, bounds }).put(out, link, keys.bytes()) {
                    return false;
                }
            }
            reach.untold.pop();
        }
        true
    }

    pub(crate) fn on_reachable(&mut self, link: LinkId, key: u64, bounds: Bounds, keys: &[u8]) {
        if let Some(reach) = &mut self.peers[link].link.reach {
            if reach.regions.len() == REGIONS_MAX && !reach.knows(key) {
                reach.regions.pop_first();
            }
            reach.regions.insert(key, (bounds, Keys::from_bytes(keys)));
        }
    }
}
