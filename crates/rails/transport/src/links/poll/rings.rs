//! Polls a few busy rings directly. The others ring the doorbell.

use std::time::{Duration, Instant};

use selvedge_wire::{Inbox, LinkId};

use crate::Links;
use crate::rail::Rail;

const HOT_MAX: usize = 16;
/// A ring is polled directly once it has rung this often without our sleeping.
const RINGS_TO_HEAT: u32 = 8;
/// A ring that has been idle for this long goes back to the doorbell.
const COOL_AFTER: Duration = Duration::from_millis(15);

/// A peer's store is visible this long after it has missed our request for a bell. It takes less than a microsecond, but only
/// a barrier could prove that, and one between processes interrupts every rank on the host. Under loom, time makes no
/// store visible, so a slow run must not use the look up.
const SECOND_LOOK: Duration = if cfg!(loom) { Duration::from_secs(1 << 20) } else { Duration::from_millis(1) };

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
    fn cool(&mut self, all: bool) -> bool {
        let cooled = self.rings.hot.extract_if(.., |(id, progress)| {
            let Rail::Shm(rail) = &mut self.rails[*id as usize] else { return true };
            let cool = std::mem::replace(progress, rail.consumer.progress()) == *progress || all;
            if cool {
                rail.consumer.set_polled(false);
                rail.rings_heard = 0;
            }
            cool
        });
        cooled.count() > 0
    }

    /// Asks for a bell at every ring's next frame, and at room in those that have refused one.
    pub(super) fn ask_for_bells(&mut self) {
        let mut is_new = self.cool(true);
        for &id in self.rings.all.iter() {
            if let Rail::Shm(rail) = &mut self.rails[id as usize] {
                is_new |= rail.ask_for_room();
            }
        }
        if is_new {
            self.rings.second_look = Some(Instant::now() + SECOND_LOOK);
        }
    }

    /// Rings for the frames whose senders may have missed our request for that, and says whether any ring has got room.
    pub(super) fn look_again(&mut self) -> bool {
        let is_in_doubt = self.rings.second_look.is_some();
        self.rings.second_look.take_if(|due| Instant::now() >= *due);
        let mut got_room = false;
        for &id in self.rings.all.iter() {
            if let Rail::Shm(rail) = &mut self.rails[id as usize] {
                got_room |= rail.got_room();
                if is_in_doubt && rail.consumer.has_frame() {
                    self.mailbox.doorbell.ring(rail.bell);
                }
            }
        }
        got_room
    }

    pub(super) fn cool_idle_rings(&mut self, now: Instant) {
        // The only busy ring costs nothing to poll.
        if self.rings.hot.len() > 1 && self.rings.last_cooling.is_none_or(|last| now - last >= COOL_AFTER) {
            self.rings.last_cooling = Some(now);
            if self.cool(false) {
                self.rings.second_look = Some(Instant::now() + SECOND_LOOK);
            }
        }
        if self.rings.second_look.is_some() {
            self.look_again();
        }
    }
}
