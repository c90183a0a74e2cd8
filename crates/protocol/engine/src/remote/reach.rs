//! The regions that a peer's NICs, and ours, can reach without their owner.
//!
//! The first access to a region goes as frames, and its owner answers with hardware keys. Whatever those cannot do goes
//! as frames too, so the owner gives every error.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use selvedge_domain::{NicPin, Rights};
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
    regions: BTreeMap<u64, Region>,
    /// The count of requests that includes our last access by frames, and the last of those that was answered.
    last_access: u64,
    answered: u64,
    /// Whether the rail has been told that transfers may follow.
    is_prepared: bool,
    /// How many accesses by frames have come for each of our regions.
    accesses: BTreeMap<u64, Accesses>,
    /// Those whose keys the peer is to get.
    untold: Vec<u64>,
}

struct Region {
    bounds: Bounds,
    /// Where its memory starts in its owner's process, which shows whether two regions lie over each other.
    start: u64,
    keys: Keys,
}

#[derive(Default)]
struct Accesses {
    count: u32,
    /// Set when the region whose keys were sent is closed. Its key may then name another.
    closed: Option<Arc<Closed>>,
}

#[derive(Default)]
struct Closed(AtomicBool);

impl NicPin for Closed {
    fn end(&self) {
        self.0.store(true, Relaxed);
    }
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
        let Region { bounds: Bounds { base, len, rights }, keys, .. } = self.regions.get(&range.key)?;
        let offset = range.address.checked_sub(*base)?;
        (rights.contains(need) && range.len as u64 <= len.checked_sub(offset)?).then_some((keys, offset))
    }

    /// The range with its address in its owner's process and no key, if its region is known.
    pub fn locate(&self, range: RemoteRange) -> Option<RemoteRange> {
        let Region { bounds, start, .. } = self.regions.get(&range.key)?;
        let address = start.checked_add(range.address.checked_sub(bounds.base)?)?;
        address.checked_add(range.len as u64).map(|_| RemoteRange { key: 0, address, ..range })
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
        let Accesses { count, closed } = reach.accesses.entry(key).or_default();
        if closed.take_if(|closed| closed.0.load(Relaxed)).is_some() {
            *count = 0;
        }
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
                if let Some(Accesses { closed: closed @ None, .. }) = reach.accesses.get_mut(&key) {
                    region.handle.keep(Arc::<Closed>::downgrade(closed.insert(Arc::default())));
                }
                let bounds = Bounds { base: region.base, len: region.memory.len as u64, rights: region.rights };
                let body = [&(region.memory.start as u64).to_le_bytes(), keys.bytes()].concat();
                if !(Frame::Reachable { key, bounds }).put(out, link, &body) {
                    return false;
                }
            }
            reach.untold.pop();
        }
        true
    }

    pub(crate) fn on_reachable(&mut self, link: LinkId, key: u64, bounds: Bounds, body: &[u8]) {
        if let Some(reach) = &mut self.peers[link].link.reach
            && let Some((&start, keys)) = body.split_first_chunk()
        {
            if reach.regions.len() == REGIONS_MAX && !reach.knows(key) {
                reach.regions.pop_first();
            }
            reach
                .regions
                .insert(key, Region { bounds, start: u64::from_le_bytes(start), keys: Keys::from_bytes(keys) });
        }
    }
}
