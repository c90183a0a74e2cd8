//! Polls a few busy rings directly. The others ring the doorbell.

use std::time::{Duration, Instant};

use selvedge_base::system::Barrier;
use selvedge_wire::{Inbox, LinkId};

use super::LinkSet;
use crate::Links;
use crate::rail::Rail;
use crate::shm::BELLS;

const HOT_MAX: usize = 16;
/// A ring is polled directly once it has rung this often without our sleeping.
const RINGS_TO_HEAT: u32 = 8;
/// A ring that has been idle for this long goes back to the doorbell.
const COOL_AFTER: Duration = Duration::from_millis(15);

#[derive(Default)]
pub(crate) struct Rings {
    /// The rings that are polled directly, each with how far it had come at the last chores.
    pub(super) hot: Vec<(LinkId, u32)>,
    pub(super) all: LinkSet,
    by_bell: Vec<Vec<LinkId>>,
    /// Counts our naps, and says whether the doorbell shows one.
    pub(super) naps: u32,
    pub(super) napping: bool,
    last_cooling: Option<Instant>,
}

/// Rings that were hot. It needs no allocation.
#[derive(Default)]
pub(super) struct Cooled {
    ids: [LinkId; HOT_MAX],
    len: usize,
}

impl Cooled {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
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

impl Links {
    /// Delivers what the hot rings hold, and says whether they held anything.
    #[inline(always)]
    pub fn poll_hot(&mut self, inbox: &mut impl Inbox) -> bool {
        let (mut at, mut any) = (0, false);
        while let Some(&(id, _)) = self.rings.hot.get(at) {
            if let Some(Rail::Shm(rail)) = self.rails.get_mut(id as usize)
                && rail.consumer.has_frame()
            {
                any = true;
                if let Err(error) = rail.deliver(id, inbox) {
                    self.end(id, error);
                }
            }
            at += 1;
        }
        any
    }

    pub(super) fn answer_bells(&mut self, mut bells: u64, inbox: &mut impl Inbox) -> bool {
        let any = bells != 0;
        while bells != 0 {
            let bell = bells.trailing_zeros() as usize;
            bells &= bells - 1;
            for at in (0..self.rings.by_bell.get(bell).map_or(0, Vec::len)).rev() {
                let id = self.rings.by_bell[bell][at];
                if self.deliver(id, inbox) {
                    self.heard(id);
                }
            }
        }
        any
    }

    /// Notes that a ring had frames when its bell rang.
    fn heard(&mut self, id: LinkId) {
        let Rail::Shm(rail) = &mut self.rails[id as usize] else { return };
        rail.rings_heard = if rail.heard_at == self.rings.naps { rail.rings_heard.saturating_add(1) } else { 1 };
        rail.heard_at = self.rings.naps;
        let hot = &mut self.rings.hot;
        if rail.rings_heard >= RINGS_TO_HEAT && hot.len() < HOT_MAX && hot.iter().all(|&(other, _)| other != id) {
            rail.consumer.set_polled(true);
            hot.push((id, 0));
        } else if rail.consumer.has_frame() {
            self.mailbox.doorbell.ring(rail.bell);
        }
    }

    /// Hands rings over to the doorbell: all of them, or those that have been idle since the last call.
    /// Returns them for [`recheck`](Self::recheck), which must follow a barrier.
    pub(super) fn cool(&mut self, all: bool) -> Cooled {
        let cooled = self.rings.hot.extract_if(.., |(id, progress)| {
            let Rail::Shm(rail) = &mut self.rails[*id as usize] else { return true };
            let cool = std::mem::replace(progress, rail.consumer.progress()) == *progress || all;
            if cool {
                rail.consumer.set_polled(false);
                rail.rings_heard = 0;
            }
            cool
        });
        let mut list = Cooled::default();
        for (id, _) in cooled {
            list.ids[list.len] = id;
            list.len += 1;
        }
        list
    }

    /// Rings for the frames that came as their rings cooled.
    pub(super) fn recheck(&self, cooled: &Cooled) {
        for &id in &cooled.ids[..cooled.len] {
            if let Rail::Shm(rail) = &self.rails[id as usize]
                && rail.consumer.has_frame()
            {
                self.mailbox.doorbell.ring(rail.bell);
            }
        }
    }

    pub(super) fn cool_idle_rings(&mut self, now: Instant) {
        // The only busy ring costs nothing to poll, and a barrier would.
        if self.rings.hot.len() > 1 && self.rings.last_cooling.is_none_or(|last| now - last >= COOL_AFTER) {
            self.rings.last_cooling = Some(now);
            let cooled = self.cool(false);
            if !cooled.is_empty() {
                Barrier::Processes.raise();
                self.recheck(&cooled);
            }
        }
    }
}
