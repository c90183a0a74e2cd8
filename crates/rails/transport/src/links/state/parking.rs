//! The links that could be parked, and those that are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_wire::LinkId;

use crate::crowding::Crowding;
use crate::link_set::LinkSet;

/// A peer that has not agreed to park by then may be stopped, so another is asked.
pub const ANSWER_WITHIN: Duration = Duration::from_millis(200);
const LOOK_EVERY: Duration = Duration::from_secs(2);
const LOOK_WHEN_BEHIND: Duration = Duration::from_millis(100);

pub(crate) struct Parking {
    pub crowding: Arc<Crowding>,
    pub railed: Rotation,
    pub parked: Rotation,
    /// The links whose peers have been asked because descriptors are short, and when.
    pub asked: VecDeque<(LinkId, Instant)>,
    /// The links that may have no channel left: when to look, and the mark that their rails had.
    pub unused: VecDeque<(LinkId, Instant, u64)>,
    pub is_unused: LinkSet,
    /// The last look left parked links that may be due for a probe.
    pub is_behind: bool,
}

/// Links that are visited in turn.
#[derive(Default)]
pub(crate) struct Rotation {
    pub links: LinkSet,
    hand: usize,
}

impl Rotation {
    pub fn next(&mut self) -> Option<LinkId> {
        self.hand = (self.hand + 1).checked_rem(self.links.len())?;
        Some(self.links[self.hand])
    }
}

impl Parking {
    pub fn new(crowding: Arc<Crowding>) -> Self {
        Self {
            crowding,
            railed: Rotation::default(),
            parked: Rotation::default(),
            asked: VecDeque::new(),
            unused: VecDeque::new(),
            is_unused: LinkSet::default(),
            is_behind: false,
        }
    }

    pub fn add_railed(&mut self, id: LinkId) {
        self.railed.links.push(id);
        self.crowding.set_has_rails(true);
    }

    pub fn remove(&mut self, id: LinkId) {
        self.railed.links.remove(id);
        self.parked.links.remove(id);
        self.crowding.set_has_rails(!self.railed.links.is_empty());
    }

    /// When a sleeper must look at it.
    pub fn next_look(&self) -> Option<Instant> {
        let crowded = self.crowding.is_crowded().then(|| Instant::now() + ANSWER_WITHIN);
        let pause = if self.is_behind { LOOK_WHEN_BEHIND } else { LOOK_EVERY };
        let probe = (!self.parked.links.is_empty()).then(|| Instant::now() + pause);
        [crowded, probe, self.unused.front().map(|&(_, due, _)| due)].into_iter().flatten().min()
    }
}
