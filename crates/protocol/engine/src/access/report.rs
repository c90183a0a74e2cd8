//! Tells the face and the regions' observers of the accesses that have been served.

use selvedge_domain::Rights;
use selvedge_wire::LinkId;

use crate::access::ranges::Ranges;
use crate::frame::{BatchPart, Listing};
use crate::{Access, Engine, Face, Remote};

/// The parts of a batch so far, all of which have succeeded.
pub struct ServedParts {
    batch: u64,
    start: Remote,
    len: usize,
}

impl<F: Face> Engine<F> {
    #[inline]
    pub(super) fn served(
        &mut self,
        link: LinkId,
        at: Remote,
        len: usize,
        rights: Rights,
        atomic: bool,
        notice: Option<u64>,
    ) {
        self.server.regions.regions().observe(at.key, rights);
        if self.server.regions.regions().has_mappable() && !atomic {
            self.offer_mapping(link, at.key);
        }
        if !atomic {
            self.note_reached(link, at.key);
        }
        self.face.accessed(&Access {
            source: self.peers[link].source(),
            rights,
            atomic,
            len,
            address: at.address,
            context: at.context,
            notice,
        });
    }

    /// Tells of those among the ranges of a finished write or read that have succeeded.
    pub(crate) fn served_ranges(&mut self, link: LinkId, ranges: &Ranges, rights: Rights) {
        if let Some(Listing::Part(part)) = ranges.listing() {
            if self.peers[link].link.reach.is_some() {
                let mut keys: Vec<_> = ranges.succeeded().map(|range| range.key).collect();
                keys.dedup();
                for key in keys {
                    self.note_reached(link, key);
                }
            }
            return self.served_part(link, ranges, part, rights);
        }
        for range in ranges.succeeded() {
            self.served(link, range.start(ranges.context), range.len, rights, false, ranges.notice());
        }
    }

    /// A batch is told of once, and only if no part of it has failed or been cancelled.
    fn served_part(&mut self, link: LinkId, ranges: &Ranges, part: BatchPart, rights: Rights) {
        let slot = &mut self.peers[link].link.serving.parts[usize::from(rights == Rights::READ)];
        let first = ServedParts { batch: part.batch, start: ranges.all()[0].start(ranges.context), len: 0 };
        let mut parts = slot.take().filter(|it| it.batch == part.batch).map_or(first, |it| *it);
        if ranges.status().is_err() || parts.len as u64 != part.offset {
            return;
        }
        parts.len = parts.len.saturating_add(ranges.len());
        let ServedParts { start, len, .. } = parts;
        *slot = (!part.last).then(|| Box::new(parts));
        let mut keys: Vec<_> = ranges.all().iter().map(|range| range.key).filter(|&key| key != start.key).collect();
        keys.sort_unstable();
        keys.dedup();
        for key in keys {
            self.server.regions.regions().observe(key, rights);
            self.offer_mapping(link, key);
        }
        if part.last {
            self.served(link, start, len, rights, false, part.notice);
        }
    }
}
