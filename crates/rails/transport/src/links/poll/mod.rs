//! Finds the links that have news, and prepares them for sleep.

mod health;
mod rings;
mod sockets;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_base::settings::Path;
use selvedge_wire::{Inbox, LinkId};

use crate::fault::Fault;
use crate::rail::Rail;
use crate::shm::{BELLS, HOUSEKEEPING, SOCKETS};
use crate::tcp::{Round, Stream};
use crate::{Links, limits, link};

const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(100);

/// Whether a worker may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// There is work.
    No,
    /// Until its descriptor is readable, or this time has come.
    Until(Option<Instant>),
}

impl Links {
    /// Whether [`poll_rest`](Self::poll_rest), the events and [`finish_poll`](Self::finish_poll) are due.
    #[inline(always)]
    pub fn has_slow_work(&self) -> bool {
        self.slow_work || self.mailbox.doorbell.has_rung()
    }

    /// Delivers what the other links hold, and says whether anything happened.
    /// Until [`finish_poll`](Self::finish_poll), sockets gather what is sent.
    pub fn poll_rest(&mut self, inbox: &mut impl Inbox) -> bool {
        let mut any = !self.sockets.unflushed.is_empty() && self.flush_sockets();
        self.sockets.round = Round { number: self.sockets.round.number + 1, corked: true };
        let mut bells = 0;
        if self.mailbox.doorbell.has_rung() {
            bells = self.mailbox.doorbell.answer();
            self.rings.napping = false;
            any |= self.answer_bells(bells & ((1 << BELLS) - 1), inbox);
            if bells & 1 << HOUSEKEEPING != 0 {
                self.mail.extend(self.mailbox.collect());
                self.do_housekeeping(inbox);
            }
        }
        if bells & 1 << SOCKETS != 0 {
            any |= self.poll_epoll(inbox);
        } else if !self.sockets.all.is_empty() && !self.sockets_only_watch(self.sockets.all.len()) {
            any |= self.poll_sockets(inbox);
        }
        any |= self.packets.is_some() && self.poll_packets(inbox);
        while let Some(id) = self.loops.pop() {
            any |= self.deliver(id, inbox);
        }
        any
    }

    /// Writes what the sockets have gathered.
    pub fn finish_poll(&mut self) -> bool {
        let noted = self.packets.is_some() && self.flush_packets();
        if !self.sockets.striped.is_empty() {
            self.tend_stripes();
        }
        self.sockets.round.corked = false;
        let any = noted | (!self.sockets.unflushed.is_empty() && self.flush_sockets());
        if !self.sockets.draining.is_empty() {
            self.check_draining();
        }
        self.slow_work = !(self.sockets.all.is_empty() && self.loops.is_empty() && self.changed.is_empty());
        any
    }

    /// Delivers one batch of a link's frames, and says whether there were any or the link ended.
    fn deliver(&mut self, id: LinkId, inbox: &mut impl Inbox) -> bool {
        let result = match &mut self.rails[id as usize] {
            Rail::Shm(rail) if rail.consumer.has_frame() => {
                if !rail.greeted {
                    rail.take_greeting();
                    inbox.rail_up(id, Path::Shm, limits(&self.settings, Path::Shm));
                }
                rail.deliver(id, inbox).map(|()| true).map_err(Fault::Link)
            }
            Rail::Tcp(rail) => {
                let Some(link) = link::open(&mut self.table, id) else { return false };
                let result = rail.deliver(id, &mut link.replay, inbox, &mut self.sockets.scratch);
                if result == Ok(true) {
                    self.sent_on(id);
                }
                result
            }
            Rail::Packet(_) => return self.deliver_notes(id, inbox),
            Rail::Loopback(rail) if !(rail.greeted && rail.is_empty()) => {
                if !std::mem::replace(&mut rail.greeted, true) {
                    inbox.rail_up(id, Path::Loopback, limits(&self.settings, Path::Loopback));
                }
                rail.deliver(id, inbox).map(|()| true).map_err(Fault::Link)
            }
            _ => Ok(false),
        };
        result.unwrap_or_else(|fault| {
            self.fail(id, fault);
            true
        })
    }

    /// Delivers the last frames of a rail that the peer has let go of.
    pub fn drain(&mut self, id: LinkId, inbox: &mut impl Inbox) {
        /// More batches than a ring or a socket holds. A peer that fills it again is not waited for.
        const BATCHES: usize = 4096;
        (0..BATCHES).take_while(|_| (id as usize) < self.rails.len() && self.deliver(id, inbox)).for_each(drop);
    }

    #[inline(never)]
    fn do_housekeeping(&mut self, inbox: &mut impl Inbox) {
        let now = Instant::now();
        self.cool_idle_rings(now);
        self.housekeeping_done |= self.parking.crowding.is_crowded();
        if now < self.next_housekeeping {
            return;
        }
        (self.next_housekeeping, self.housekeeping_done) = (now + HOUSEKEEPING_EVERY, true);
        self.check_active(now, inbox);
        for at in (0..self.rings.all.len()).rev() {
            let id = self.rings.all[at];
            if let Rail::Shm(rail) = &self.rails[id as usize]
                && let Err(error) = rail.consumer.check()
            {
                self.end(id, error);
            }
        }
    }

    /// Whether the last [`arm`](Self::arm) still holds. A poll may end it without finding anything.
    pub fn is_armed(&self) -> bool {
        self.rings.napping
    }

    /// Whether the clock was read since the last call, which is about ten times a second.
    #[inline]
    pub fn take_housekeeping_done(&mut self) -> bool {
        std::mem::take(&mut self.housekeeping_done)
    }

    /// Makes every link wake the worker's descriptor, and says whether the worker may sleep on it.
    pub fn arm(&mut self) -> Sleep {
        self.set_hot(None);
        if !(self.loops.is_empty() && self.changed.is_empty() && self.mail.is_empty()) || self.flush_sockets() {
            return Sleep::No;
        }
        self.sockets.empty_polls = 0;
        if self.packets.is_some() && !self.arm_packets() {
            return Sleep::No;
        }
        self.ask_for_bells();
        for &id in self.sockets.unflushed.iter() {
            let watch = |stream: &mut Stream| {
                if !std::mem::replace(&mut stream.watches_room, true) {
                    let (token, events) = (EventData::new_u64(id.into()), EventFlags::IN | EventFlags::OUT);
                    _ = epoll::modify(&self.mailbox.epoll, stream.as_fd(), token, events);
                }
            };
            match (&mut self.rails[id as usize], link::open(&mut self.table, id)) {
                (Rail::Tcp(rail), Some(link)) => rail.streams_wanting_room(&link.replay).for_each(watch),
                (rail, _) => rail.streams().for_each(watch),
            }
        }
        (self.rings.napping, self.rings.naps) = (true, self.rings.naps.wrapping_add(1));
        let is_quiet = self.mailbox.doorbell.start_nap() && !self.mailbox.check_sockets();
        // After a system call, this nearly always finds what the second look would.
        if self.look_again() || !is_quiet || self.mailbox.doorbell.has_rung() {
            return Sleep::No;
        }
        let (sockets, parking) = (self.next_socket_check(), self.parking.next_look());
        let alarms = [self.rings.second_look, sockets, parking, self.next_look_at_nics()];
        Sleep::Until(alarms.into_iter().flatten().min())
    }
}
