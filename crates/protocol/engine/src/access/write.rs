//! A peer's write whose bytes are still coming.

use selvedge_base::error::Result;
use selvedge_domain::{Buffer, Extent, RegionCache, RegionPin, Rights, Room, WORD_MAX};

use crate::RemoteRange;
use crate::access::device::Pulling;
use crate::access::nic::NicCopy;
use crate::access::ranges::Ranges;
use crate::frame::Origin;

/// The bytes of a range that has failed are dropped.
pub struct OpenWrite {
    pub origin: Origin,
    pub ranges: Ranges,
    /// The range that was last checked as a whole, and its memory if that is on a device.
    admitted: Option<usize>,
    region_pin: Option<RegionPin>,
    /// A range that may be one word is gathered here, and stored whole.
    word: [u8; WORD_MAX],
    pub nic: NicCopy,
    pub pulling: Option<Pulling>,
}

impl OpenWrite {
    pub fn new(origin: Origin, ranges: Ranges) -> Self {
        Self { origin, ranges, admitted: None, region_pin: None, word: [0; _], nic: NicCopy::Unused, pulling: None }
    }

    /// Checks the range that is next, before any of it is touched. Returns whether it may be written.
    pub fn admit(&mut self, regions: &mut RegionCache) -> bool {
        let index = self.ranges.index();
        if self.admitted.replace(index) != Some(index) && !self.ranges.has_failed() {
            let (RemoteRange { key, address, len }, _) = self.ranges.current();
            let pin = match regions.check(key, address, len, Rights::WRITE) {
                Ok(true) => regions.regions().region_pin([(key, address, len)], Rights::WRITE),
                checked => checked.map(|_| None),
            };
            self.region_pin = pin.inspect_err(|&error| self.ranges.fail(index, error)).unwrap_or_default();
        }
        !self.ranges.has_failed()
    }

    /// Notes that the writer's NIC has put every byte in place.
    pub fn note_placed(&mut self, regions: &mut RegionCache) {
        let mut flushed = Vec::new();
        // One flush serves a device.
        let mut flush = |target: &mut Buffer| {
            let mut fresh = target.as_extents(target.len()).unwrap_or_default();
            fresh.retain(|it| !flushed.contains(&it.place));
            Extent::flush_nic_writes(&fresh).map(|()| flushed.extend(fresh.iter().map(|it| it.place)))
        };
        while self.ranges.left() > 0 {
            if self.admit(regions)
                // SAFETY: it leaves the buffer as it is.
                && let Some(Ok(Err(error))) = self.region_pin.as_ref().map(|pin| unsafe { pin.with(&mut flush) })
            {
                self.ranges.fail(self.ranges.index(), error);
            }
            self.ranges.advance(self.ranges.rest().len);
        }
    }

    /// Stores the next bytes, which are no more than it lacks.
    pub fn fill(&mut self, regions: &mut RegionCache, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.ranges.rest().len));
            if self.admit(regions)
                && let Err(error) = self.fill_range(regions, part)
            {
                self.ranges.fail(self.ranges.index(), error);
            }
            self.ranges.advance(part.len());
        }
    }

    /// A device copies while more bytes arrive, and is waited for after the last.
    fn fill_range(&mut self, regions: &mut RegionCache, bytes: &[u8]) -> Result<()> {
        let ((range, within), rest) = (self.ranges.current(), self.ranges.rest());
        let is_last = bytes.len() == rest.len;
        if range.len <= WORD_MAX {
            self.word[within..][..bytes.len()].copy_from_slice(bytes);
            return if is_last { regions.store(range.key, range.address, &self.word[..range.len]) } else { Ok(()) };
        }
        let Some(region_pin) = &self.region_pin else {
            return regions.store(rest.key, rest.address, bytes);
        };
        let write = |target: &mut Buffer| {
            target.write(within, bytes);
            if is_last { target.settle_now() } else { Ok(()) }
        };
        // SAFETY: it was pinned for writing.
        unsafe { region_pin.with(write) }?
    }

    /// Lets `fill` place up to `most` of the next bytes, unless their target is not host memory.
    pub fn land(
        &mut self,
        regions: &mut RegionCache,
        most: usize,
        fill: &mut dyn FnMut(&mut Room) -> usize,
    ) -> Option<usize> {
        if !self.admit(regions) || self.region_pin.is_some() || self.ranges.current().0.len <= WORD_MAX {
            return None;
        }
        let first = self.ranges.rest();
        let alike = self.ranges.following().take_while(|it| it.key == first.key && it.len > WORD_MAX);
        let ranges = std::iter::once(first).chain(alike);
        // If any of them is at fault, the first goes alone.
        let placed = land_in(regions, ranges.clone().take(Room::RUNS_MAX), most, fill)
            .or_else(|| land_in(regions, ranges.take(1), most, fill))?;
        self.ranges.advance(placed);
        Some(placed)
    }
}

/// The ranges have one key. One access that spans them all checks them all, and keeps their region open.
fn land_in(
    regions: &mut RegionCache,
    ranges: impl Iterator<Item = RemoteRange> + Clone,
    mut most: usize,
    fill: &mut dyn FnMut(&mut Room) -> usize,
) -> Option<usize> {
    let (mut key, mut start, mut end) = (0, u64::MAX, 0);
    for range in ranges.clone() {
        (key, start, end) =
            (range.key, start.min(range.address), range.address.checked_add(range.len as u64)?.max(end));
    }
    let parts = ranges.map_while(|range| {
        let len = range.len.min(most);
        most -= len;
        (len > 0).then_some(((range.address - start) as usize, len))
    });
    let place = |span: &mut Buffer| {
        let mut room = Room::default();
        room.add(span, parts);
        (!room.is_empty()).then(|| fill(&mut room))
    };
    // SAFETY: the room is gone when `place` returns.
    unsafe { regions.access(key, start, (end - start) as usize, Rights::WRITE, place) }.ok().flatten()
}
