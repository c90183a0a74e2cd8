//! Which rings a worker polls directly, and which ring its doorbell.

use std::time::Instant;

use selvedge_wire::LinkId;

use crate::link_set::LinkSet;
use crate::shm::BELLS;

#[derive(Default)]
pub(crate) struct Rings {
    /// The rings that are polled directly, each with how far it had come at the last housekeeping.
    pub hot: Vec<(LinkId, u32)>,
    /// Which of those gave a frame to the last poll for one.
    pub turn: usize,
    pub all: LinkSet,
    pub by_bell: Vec<Vec<LinkId>>,
    /// Counts our naps, and says whether the doorbell shows one.
    pub naps: u32,
    pub napping: bool,
    pub last_cooling: Option<Instant>,
    /// When the latest request for a bell is sure to be known, if the rings have not been looked at since then.
    pub second_look: Option<Instant>,
}

impl Rings {
    pub fn add(&mut self, id: LinkId, bell: u8) {
        self.all.push(id);
        self.by_bell.resize_with(BELLS.into(), Vec::new);
        self.by_bell[usize::from(bell)].push(id);
    }

    pub fn remove(&mut self, id: LinkId, bell: u8) {
        self.all.remove(id);
        self.hot.retain(|&(hot, _)| hot != id);
        self.by_bell[usize::from(bell)].retain(|&other| other != id);
    }
}
