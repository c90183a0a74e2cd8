//! Writes and reads that are plain copies, in the regions that local peers have allocated.
//!
//! The first access to such a region goes as frames, and its owner answers that it can be mapped. Whatever a mapping
//! cannot do goes as frames too, so the owner gives every error.

use std::collections::BTreeMap;

use selvedge_domain::{Buffer, MappedRegion, RemoteKey, Rights};
use selvedge_wire::{LinkId, Outbox};

use crate::frame::Frame;
use crate::{Engine, Face, Remote, RemoteRange};

/// The most regions that one link maps, and that it remembers having offered.
const REGIONS_MAX: usize = 256;
/// A peer that still sends frames may have failed to map a region, and is told again after this many.
const REMIND_AFTER: u32 = 4096;

/// The peer's regions, by key.
#[derive(Default)]
pub struct Mapped {
    regions: BTreeMap<u64, MappedRegion>,
    /// Those that are mapped at their next use.
    offered: BTreeMap<u64, RemoteKey>,
    /// The count of requests that includes our last access by frames. A copy must not pass that.
    last_access: u64,
}

/// How many accesses have come for each of our regions since the peer was told of it.
#[derive(Default)]
pub struct Offers(BTreeMap<u64, u32>);

impl Mapped {
    /// Notes an access by frames, which makes this many requests.
    #[inline]
    pub fn note_access(&mut self, requests: u64) {
        self.last_access = requests;
    }

    fn region(&mut self, out: &mut impl Outbox, key: u64) -> Option<&MappedRegion> {
        if let Some(memory) = self.offered.remove(&key) {
            self.regions.retain(|_, region| region.is_open());
            if self.regions.len() < REGIONS_MAX && !self.regions.contains_key(&key) {
                self.regions.extend(out.map(memory).map(|region| (key, region)));
            }
        }
        self.regions.get(&key).filter(|region| region.is_open())
    }
}

impl<F: Face> Engine<F> {
    /// Tells a local peer that has just reached a region by frames that it can map it.
    #[cold]
    pub(crate) fn offer_mapping(&mut self, link: LinkId, key: u64) {
        let peer = &mut self.peers[link];
        let Some(memory) = peer.limits().local.then(|| self.server.regions().regions().mappable(key)).flatten() else {
            return;
        };
        let offers = &mut peer.link.offers.get_or_insert_default().0;
        if offers.len() == REGIONS_MAX && !offers.contains_key(&memory.key) {
            offers.pop_first();
        }
        let count = offers.entry(memory.key).and_modify(|count| *count = (*count + 1) % REMIND_AFTER).or_default();
        if *count == 0 && !self.face.counts_accesses(peer.port()) {
            self.reply(link, Frame::Mappable { key, memory });
        }
    }

    pub(crate) fn on_mappable(&mut self, link: LinkId, key: u64, memory: RemoteKey) {
        let peer = &mut self.peers[link];
        if peer.limits().local {
            let last_access = peer.link.send_credit.requests();
            let mapped = peer.link.mapped.get_or_insert_with(|| Box::new(Mapped { last_access, ..Mapped::default() }));
            if mapped.offered.len() == REGIONS_MAX {
                mapped.offered.pop_first();
            }
            mapped.offered.insert(key, memory);
        }
    }

    /// The peer's regions, if a copy would pass no earlier access.
    #[inline]
    fn mapped(&mut self, link: LinkId) -> Option<&mut Mapped> {
        let peer = &mut self.peers[link];
        let is_served = peer.link.has_confirmed(peer.link.mapped.as_ref()?.last_access);
        let is_idle =
            peer.is_up() && !(peer.link.is_closing() || peer.sends.has_queued() || peer.sends.has_long_reads());
        peer.link.mapped.as_deref_mut().filter(|_| is_served && is_idle)
    }

    /// Writes `bytes` by a copy, or returns false.
    pub(crate) fn put_mapped(&mut self, out: &mut impl Outbox, link: LinkId, remote: Remote, bytes: &[u8]) -> bool {
        let region = self.mapped(link).and_then(|mapped| mapped.region(out, remote.key));
        region.filter(|region| region.contains(remote.address, bytes.len())).is_some_and(|region| {
            region.put(remote.address, bytes);
            region.is_open()
        })
    }

    /// Writes or reads all of `ranges` by copies, or returns false.
    #[inline]
    pub(crate) fn copy_mapped(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        access: Rights,
        ranges: &[RemoteRange],
        buffer: &mut Buffer,
    ) -> bool {
        let Some(mapped) = self.mapped(link).filter(|_| buffer.as_staged().is_none()) else { return false };
        let mut is_mapped =
            |it: &RemoteRange| mapped.region(out, it.key).is_some_and(|region| region.contains(it.address, it.len));
        let mut offset = 0;
        ranges.iter().all(&mut is_mapped)
            && ranges.iter().all(|&RemoteRange { key, address, len }| {
                mapped.regions.get(&key).is_some_and(|region| {
                    region.copy(access, address, len, buffer, offset);
                    offset += len;
                    region.is_open()
                })
            })
    }
}
