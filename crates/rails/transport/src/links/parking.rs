//! Chooses the rails to let go of, and keeps an eye on the links that have none.

use std::time::{Duration, Instant};

use selvedge_wire::LinkId;

use super::state::{ANSWER_WITHIN, Parking};
use crate::Links;
use crate::crowding;
use crate::link::{self, Need, Phase};
use crate::rail::Rail;

/// How long a rail stays after its last channel has closed, in case another opens.
const UNUSED_FOR: Duration = Duration::from_millis(300);
/// How often a parked link's peer is called, if something depends on it and if not.
const PROBE_EVERY: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];
/// The most links that one look considers, and the most that it probes.
const LOOKS_MAX: usize = 1024;
const PROBES_MAX: usize = 8;

impl Links {
    /// Whether [`park_idle`](Self::park_idle) and the calls after it have anything to do.
    #[inline]
    pub fn has_parking(&self) -> bool {
        self.parking.crowding.is_crowded() || !(self.parking.unused.is_empty() && self.parking.parked.links.is_empty())
    }

    /// While descriptors are short, offers rails to `ask`, the least used first. That says whether it asked the peer.
    pub fn park_idle(&mut self, mut ask: impl FnMut(&mut Self, LinkId) -> bool) {
        if !self.parking.crowding.is_crowded() {
            return;
        }
        let (now, excess) = (Instant::now(), crowding::excess());
        self.parking.crowding.set_crowded(excess > 0 && !self.parking.railed.links.is_empty());
        let Parking { asked, railed, .. } = &mut self.parking;
        asked.retain(|&(id, at)| railed.links.contains(id) && now - at < ANSWER_WITHIN);
        // A rail that was used since the hand last passed is spared once.
        for _ in 0..2 * railed.links.len() {
            let Some(id) = self.parking.railed.next().filter(|_| self.parking.asked.len() < excess) else { return };
            let mark = self.rails[id as usize].mark();
            let Some(link) = link::open(&mut self.table, id) else { continue };
            if std::mem::replace(&mut link.spared_at, mark) == mark && !link.replay.has_unsent() && ask(self, id) {
                self.parking.asked.push_back((id, now));
            }
        }
    }

    /// Notes that a link may have lost its last channel.
    pub fn note_unused(&mut self, id: LinkId) {
        if link::open(&mut self.table, id).is_some_and(|link| link.route.is_some())
            && !self.parking.is_unused.contains(id)
        {
            self.parking.is_unused.push(id);
            self.parking.unused.push_back((id, Instant::now() + UNUSED_FOR, self.rails[id as usize].mark()));
        }
    }

    /// Offers such links to `settle`, with whether they have been idle since. It returns false to be asked again.
    pub fn park_unused(&mut self, mut settle: impl FnMut(&mut Self, LinkId, bool) -> bool) {
        let now = Instant::now();
        while let Some((id, _, mark)) = self.parking.unused.pop_front_if(|(_, due, _)| *due <= now) {
            self.parking.is_unused.remove(id);
            let idle = self.rails[id as usize].mark() == mark;
            let stays = |link: &mut link::Open| !matches!(link.phase, Phase::Parked(_) | Phase::Parking { .. });
            if link::open(&mut self.table, id).is_some_and(stays) && !settle(self, id, idle) {
                self.note_unused(id);
            }
        }
    }

    /// Calls the peers of a few links that have long been parked, since only a rail tells of a death.
    pub fn probe_parked(&mut self, depends_on: impl Fn(LinkId) -> bool) {
        let (now, mut probes) = (Instant::now(), 0);
        self.parking.is_behind = self.parking.parked.links.len() > LOOKS_MAX;
        for _ in 0..self.parking.parked.links.len().min(LOOKS_MAX) {
            if probes == PROBES_MAX {
                self.parking.is_behind = true;
                return;
            }
            let Some(id) = self.parking.parked.next() else { return };
            if let Some(&mut link::Open { phase: Phase::Parked(since), .. }) = link::open(&mut self.table, id)
                && (now - since >= PROBE_EVERY[1] || now - since >= PROBE_EVERY[0] && depends_on(id))
            {
                probes += 1;
                self.unpark(id);
                self.note_unused(id);
            }
        }
    }

    pub(crate) fn start_parking(&mut self, id: LinkId) {
        let Some(link) = link::open(&mut self.table, id) else { return };
        if let Phase::Stranded(Need::Lost { .. }) = link.phase {
            return self.finish_parking(id, false);
        } else if !self.is_greeted(id) {
            // The agreement was about an earlier rail.
            return;
        } else if let Rail::Shm(_) = self.rails[id as usize] {
            return self.finish_parking(id, false);
        }
        let Some(link) = link::open(&mut self.table, id) else { return };
        let Phase::Railed(turn) = &mut link.phase else { return };
        link.phase = Phase::Parking { woken: false, _turn: turn.take() };
        link.replay.acknowledge();
        self.send_log(id);
        self.start_draining(id);
    }

    pub(crate) fn finish_parking(&mut self, id: LinkId, woken: bool) {
        self.take_rail(id);
        let Some(link) = link::open(&mut self.table, id) else { return };
        (link.phase, link.outage) = (Phase::Parked(Instant::now()), Default::default());
        link.replay.shrink();
        self.parking.parked.links.push(id);
        // A peer that took an old request to park for an answer may have let go without reading on.
        if woken || !link.replay.is_acknowledged() {
            self.unpark(id);
        }
    }

    pub(crate) fn unpark(&mut self, id: LinkId) {
        let Some(link) = link::open(&mut self.table, id) else { return };
        match &mut link.phase {
            Phase::Parking { woken, .. } => *woken = true,
            Phase::Parked(_) => {
                link.phase = Phase::Stranded(Need::Woken);
                self.parking.parked.links.remove(id);
                self.note_change(id);
                self.mailbox.hurry();
            }
            _ => {}
        }
    }
}
