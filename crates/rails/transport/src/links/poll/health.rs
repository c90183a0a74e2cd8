//! Watches the rails that cross a network: whether they are silent, have delivered everything, or have fallen idle.

use std::time::{Duration, Instant};

use selvedge_base::error::Error;
use selvedge_wire::{Inbox, LinkId};

use crate::Links;
use crate::fault::Loss;
use crate::link::{self, Phase};
use crate::rail::Rail;

/// How soon to look again at a socket that has just begun to drain, since no event announces its end.
const SOON: Duration = Duration::from_millis(1);
/// A link that has carried nothing for this long frees what only a busy one needs.
const IDLE_AFTER: Duration = Duration::from_secs(1);

impl Links {
    /// Sends what was added to a link's log by other means than the engine's calls.
    pub(crate) fn send_log(&mut self, id: LinkId) {
        if let (Some(link), Rail::Packet(_), Some(packets)) =
            (link::open(&mut self.table, id), &self.rails[id as usize], &mut self.packets)
        {
            // SAFETY: it is the link's own log.
            unsafe { packets.feed(id, &mut link.replay) };
        }
        self.sent_on(id);
    }

    /// Whether a link's rail crosses a network, and the peer's kernel or NIC has all of the log.
    pub(crate) fn has_delivered(&mut self, id: LinkId) -> bool {
        let Some(link) = link::open(&mut self.table, id) else { return false };
        let written = match (&self.rails[id as usize], &mut self.packets) {
            (Rail::Tcp(rail), _) => rail.has_delivered(&link.replay),
            (Rail::Packet(rail), Some(it)) => {
                !link.replay.has_unsent() && it.is_drained(id) && !rail.notes.holds_bytes()
            }
            _ => false,
        };
        written && link.replay.is_resumed() && self.rails[id as usize].stream().is_none_or(|it| it.is_acknowledged())
    }

    /// Lets go of a link's rail once it has delivered everything.
    pub(crate) fn start_draining(&mut self, id: LinkId) {
        self.leave_nic(id);
        self.sockets.draining.push(id);
        self.sockets.draining_since = Some(Instant::now());
    }

    pub(super) fn check_draining(&mut self) {
        for at in (0..self.sockets.draining.len()).rev() {
            let id = self.sockets.draining[at];
            let delivered = self.has_delivered(id);
            let Some(link) = link::open(&mut self.table, id) else { continue };
            match link.phase {
                _ if link.leaving && (delivered || link.replay.is_acknowledged()) => self.end(id, Error::Cancelled),
                Phase::Parking { woken, .. } if delivered && link.replay.is_acknowledged() => {
                    self.finish_parking(id, woken)
                }
                _ => {}
            }
        }
    }

    /// This runs on a caller's thread, in the middle of its sends and receives, so it allocates nothing.
    pub(super) fn check_active(&mut self, now: Instant, inbox: &mut impl Inbox) {
        for at in (0..self.sockets.active.len()).rev() {
            let Some(&id) = self.sockets.active.get(at) else { continue };
            if self.is_due_for_renewal(id, now) {
                self.give_up_rail(id, Loss::HungUp, inbox);
                continue;
            }
            self.check_sockets_of(id, now, inbox);
            let (rail, mark) = (&self.rails[id as usize], self.rails[id as usize].mark());
            let Some(link) = link::open(&mut self.table, id) else { continue };
            let holds = matches!(rail, Rail::Tcp(rail) if rail.holds_bytes(&link.replay));
            if !rail.crosses_network() {
                continue;
            }
            let mut stream = self.rails[id as usize].stream();
            let owed = holds || stream.as_mut().is_some_and(|stream| !stream.is_acknowledged());
            if owed && stream.is_some_and(|stream| stream.is_silent(self.settings.silence_timeout())) {
                self.give_up_rail(id, Loss::Silent, inbox);
            } else if link.idle.0 != mark {
                link.idle = (mark, now);
            } else if link.replay.owes_acknowledgement() && link.replay.is_resumed() {
                link.replay.acknowledge();
                self.send_log(id);
            } else if !owed && now - link.idle.1 >= IDLE_AFTER {
                link.replay.shrink();
                self.sockets.active.remove(id);
            }
        }
    }

    /// A peer that has left counts what our kernel holds as delivered, and will not send it again.
    fn give_up_rail(&mut self, id: LinkId, loss: Loss, inbox: &mut impl Inbox) {
        self.drain(id, inbox);
        if let Rail::Packet(_) = self.rails[id as usize] {
            self.drain_nics(inbox);
            self.handle_nic_events();
        }
        if self.rails[id as usize].crosses_network() {
            self.lose_rail(id, loss);
        }
    }

    /// When a sleeper must look at these rails.
    pub(super) fn next_socket_check(&self) -> Option<Instant> {
        let (sockets, seldom) = (&self.sockets, self.settings.silence_timeout() / 16);
        let stripes = self.next_look_at_stripes(seldom);
        let others = match sockets.draining_since {
            // A peer that is stopped may keep a socket from draining for any time.
            Some(since) if !sockets.draining.is_empty() => {
                Some(Instant::now() + (since.elapsed() / 2).min(seldom).max(SOON))
            }
            _ => (!sockets.active.is_empty()).then(|| self.next_housekeeping.max(Instant::now()) + seldom),
        };
        stripes.into_iter().chain(others).min()
    }
}
