//! Finds the links that have news, and prepares them for sleep.

mod rings;
mod set;
mod sockets;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_error::Error;
use selvedge_system::Barrier;
use selvedge_wire::{Inbox, LinkId};

use crate::Links;
use crate::link::Link;
use crate::shm::{BELLS, CHORES, SOCKETS};
use crate::tcp::Round;
pub(crate) use rings::Rings;
pub(crate) use set::LinkSet;
pub(crate) use sockets::Sockets;

const CHORES_EVERY: Duration = Duration::from_millis(100);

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
    pub fn has_errands(&self) -> bool {
        self.errands || self.mailbox.doorbell.has_rung()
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
            if bells & 1 << CHORES != 0 {
                self.mail.extend(self.mailbox.collect());
                self.do_chores();
            }
        }
        if bells & 1 << SOCKETS != 0 {
            any |= self.poll_epoll(inbox);
        } else if !self.sockets.all.is_empty() && !self.sockets_only_watch(self.sockets.all.len()) {
            any |= self.poll_sockets(inbox);
        }
        any |= self.carried.is_some() && self.poll_carried(inbox);
        while let Some(id) = self.loops.pop() {
            any |= self.deliver(id, inbox);
        }
        any
    }

    /// Writes what the sockets have gathered.
    pub fn finish_poll(&mut self) -> bool {
        let noted = self.carried.is_some() && self.flush_carried();
        self.sockets.round.corked = false;
        let any = noted | (!self.sockets.unflushed.is_empty() && self.flush_sockets());
        for at in (0..self.sockets.draining.len()).rev() {
            let id = self.sockets.draining[at];
            if self.check_socket(id) {
                self.end(id, Error::Cancelled);
            }
        }
        self.errands = !(self.sockets.all.is_empty() && self.loops.is_empty() && self.changed.is_empty());
        any
    }

    /// Delivers one batch of a link's frames, and says whether there were any or the link ended.
    fn deliver(&mut self, id: LinkId, inbox: &mut impl Inbox) -> bool {
        let result = match &mut self.table[id as usize] {
            Link::Shm(link) if link.consumer.has_frame() => link.deliver(id, inbox).map(|()| true),
            Link::Tcp(link) if link.lane.is_some() => return self.deliver_carried(id, inbox),
            Link::Tcp(link) => link.deliver(id, inbox, &mut self.sockets.scratch),
            Link::Loopback(link) if !link.is_empty() => link.deliver(id, inbox).map(|()| true),
            _ => Ok(false),
        };
        result.unwrap_or_else(|error| {
            self.end(id, error);
            true
        })
    }

    /// Delivers the last frames of a link whose peer has let go of it, and ends it.
    pub fn drain(&mut self, id: LinkId, inbox: &mut impl Inbox) {
        /// More batches than a ring or a socket holds. A peer that fills it again is not waited for.
        const BATCHES: usize = 4096;
        for _ in 0..BATCHES {
            if self.table.get(id as usize).and_then(Link::traffic).is_none() || !self.deliver(id, inbox) {
                break;
            }
        }
        if self.table.get(id as usize).and_then(Link::traffic).is_some() {
            self.end(id, Error::PeerDied);
        }
    }

    fn do_chores(&mut self) {
        let now = Instant::now();
        self.cool_idle_rings(now);
        if now < self.next_chores {
            return;
        }
        (self.next_chores, self.chores_done) = (now + CHORES_EVERY, true);
        // This runs on a caller's thread, in the middle of its sends and receives, so it allocates nothing.
        for at in (0..self.sockets.unacknowledged.len()).rev() {
            let id = self.sockets.unacknowledged[at];
            if self.check_socket(id) {
                self.sockets.unacknowledged.remove(id);
            }
        }
        for at in (0..self.rings.all.len()).rev() {
            let id = self.rings.all[at];
            if let Link::Shm(link) = &self.table[id as usize]
                && let Err(error) = link.consumer.check()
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
    pub fn take_chores_done(&mut self) -> bool {
        std::mem::take(&mut self.chores_done)
    }

    /// Makes every link wake the worker's descriptor, and says whether the worker may sleep on it.
    pub fn arm(&mut self) -> Sleep {
        self.set_hot(None);
        if !(self.loops.is_empty() && self.changed.is_empty() && self.mail.is_empty()) || self.flush_sockets() {
            return Sleep::No;
        }
        self.sockets.empty_polls = 0;
        if self.carried.is_some() && !self.arm_carried() {
            return Sleep::No;
        }
        let cooled = self.cool(true);
        let asks = |&id: &LinkId| match &mut self.table[id as usize] {
            Link::Shm(link) => link.ask_for_room(),
            _ => false,
        };
        let wanting: Vec<_> = self.rings.all.iter().copied().filter(asks).collect();
        if !(cooled.is_empty() && wanting.is_empty()) {
            Barrier::Processes.raise();
        }
        self.recheck(&cooled);
        let mut got_room = false;
        for id in wanting {
            if let Link::Shm(link) = &mut self.table[id as usize] {
                got_room |= link.got_room();
            }
        }
        for &id in self.sockets.unflushed.iter() {
            if let Link::Tcp(link) = &mut self.table[id as usize]
                && !std::mem::replace(&mut link.watches_room, true)
            {
                _ = epoll::modify(
                    &self.mailbox.epoll,
                    link.as_fd(),
                    EventData::new_u64(id.into()),
                    EventFlags::IN | EventFlags::OUT,
                );
            }
        }
        (self.rings.napping, self.rings.naps) = (true, self.rings.naps.wrapping_add(1));
        if !self.mailbox.doorbell.start_nap() || got_room || self.mailbox.check_sockets() {
            return Sleep::No;
        }
        Sleep::Until(self.next_socket_check())
    }
}
