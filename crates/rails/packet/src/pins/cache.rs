//! The pins that are kept between operations.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use selvedge_domain::{Device, Extent};

use super::Pin;
use crate::memory::{Access, NicId};

/// Why a pin is known to hold the pages that its addresses have now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keeper {
    /// The monitor would have told otherwise.
    Monitor,
    /// The registration with this id promises it.
    Handle(u64),
    /// The allocation on a GPU still has this id.
    Allocation(Device, u64),
}

/// Pins that can stand in for each other. None of them lies within another, so their ends are in order too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shelf {
    pub keeper: Keeper,
    pub nic: NicId,
    pub access: Access,
}

struct Entry {
    pin: Arc<Pin>,
    used: u64,
    /// Peers use its key unasked, so it is never evicted.
    is_published: bool,
}

#[derive(Default)]
pub struct Cache {
    entries: BTreeMap<(Shelf, usize), Entry>,
    clock: u64,
}

impl Cache {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn find(&mut self, wanted: Shelf, memory: Extent) -> Option<Arc<Pin>> {
        self.clock += 1;
        wanted.access.served_by().iter().find_map(|&access| {
            let shelf = Shelf { access, ..wanted };
            let (_, entry) = self.entries.range_mut((shelf, 0)..=(shelf, memory.start)).next_back()?;
            entry.pin.covers(memory).then(|| {
                entry.used = self.clock;
                entry.pin.clone()
            })
        })
    }

    /// Keeps a pin in place of those within it. If another thread was first, that one's pin is returned.
    pub fn insert(&mut self, shelf: Shelf, pin: Arc<Pin>, is_published: bool) -> Arc<Pin> {
        let memory = pin.memory;
        if let Some(first) = self.find(shelf, memory) {
            return first;
        }
        let within = (shelf, memory.start)..(shelf, memory.start + memory.len);
        self.entries.extract_if(within, |_, entry| memory.contains(entry.pin.memory)).for_each(drop);
        while let Some((&ended, _)) =
            self.entries.range((shelf, 0)..(shelf, memory.start)).next_back().filter(|(_, it)| it.pin.has_ended())
        {
            self.entries.remove(&ended);
        }
        self.entries.insert((shelf, memory.start), Entry { pin: pin.clone(), used: self.clock, is_published });
        pin
    }

    /// Forgets the monitor's pins that meet `range`. Each ends when its last operation has.
    pub fn forget(&mut self, range: &Range<usize>) {
        let mut rest = self.entries.keys().next().map(|&(shelf, _)| shelf);
        while let Some(shelf) = rest.filter(|shelf| shelf.keeper == Keeper::Monitor) {
            while let Some((&key, entry)) = self.entries.range((shelf, 0)..(shelf, range.end)).next_back()
                && entry.pin.memory.start + entry.pin.memory.len > range.start
            {
                self.entries.remove(&key);
            }
            rest = self.entries.range((shelf, usize::MAX)..).next().map(|(&(shelf, _), _)| shelf);
        }
    }

    /// Forgets the pins that have ended, and those whose allocations have been freed.
    pub fn sweep(&mut self) {
        self.entries.retain(|(shelf, _), Entry { pin, .. }| match shelf.keeper {
            Keeper::Allocation(_, id) => !pin.has_ended() && pin.memory.allocation().is_ok_and(|(_, now)| now == id),
            _ => !pin.has_ended(),
        });
    }

    /// Ends idle pins, the least lately used first, until it has freed so many bytes and pins. Says whether it freed any.
    pub fn evict(&mut self, mut bytes: usize, mut pins: usize) -> bool {
        let is_idle =
            |entry: &Entry| entry.pin.has_ended() || !entry.is_published && Arc::strong_count(&entry.pin) == 1;
        let age = |entry: &Entry| if entry.pin.has_ended() { 0 } else { entry.used };
        let mut idle: Vec<_> =
            self.entries.iter().filter(|(_, it)| is_idle(it)).map(|(&key, it)| (age(it), key)).collect();
        idle.sort_unstable();
        for (_, key) in &idle {
            if bytes == 0 && pins == 0 {
                break;
            }
            let freed = self.entries.remove(key).filter(|it| !it.pin.has_ended()).map_or(0, |it| it.pin.memory.len);
            (bytes, pins) = (bytes.saturating_sub(freed), pins.saturating_sub(1));
        }
        !idle.is_empty()
    }
}
