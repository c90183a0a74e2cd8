//! Finds the links that have news, and prepares them for sleep.
//!
//! A few busy rings and one busy socket are polled directly. The other rings ring the doorbell, and the other sockets
//! are in `epoll`, so idle peers cost nothing.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_error::Error;
use selvedge_system::Barrier;
use selvedge_wire::{Inbox, LinkId};

use crate::link::Link;
use crate::service::timespec;
use crate::shm::{BELLS, CHORES, SOCKETS};
use crate::tcp::{Round, Scratch};
use crate::{Links, carried};

const HOT_MAX: usize = 16;
/// A ring is polled directly once it has rung this often without our sleeping.
const RINGS_TO_HEAT: u32 = 8;
/// A ring that has been idle for this long goes back to the doorbell.
const COOL_AFTER: Duration = Duration::from_millis(15);
const CHORES_EVERY: Duration = Duration::from_millis(100);
/// While one socket is hot, the others are looked at in one of this many polls.
const OTHERS_EVERY: u64 = 8;
/// A hot socket leaves `epoll` after this many reads with news, which spares the kernel a call for each packet.
const HITS_TO_UNWATCH: u32 = 32;
/// After this many empty polls, sockets are looked at seldom, so as not to slow the rings.
const SOCKETS_IDLE: u32 = 1024;
const IDLE_SOCKETS_EVERY: u64 = 32;
/// How soon to look again at something that no event announces.
const SOON: Duration = Duration::from_millis(1);

/// Whether a worker may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// There is work.
    No,
    /// Until its descriptor is readable, or this time has come.
    Until(Option<Instant>),
}

#[derive(Default)]
pub(crate) struct Rings {
    /// The rings that are polled directly, each with how far it had come at the last chores.
    hot: Vec<(LinkId, u32)>,
    by_bell: Vec<Vec<LinkId>>,
    /// Counts our naps, and says whether the doorbell shows one.
    naps: u32,
    napping: bool,
    last_cooling: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Sockets {
    all: Vec<LinkId>,
    hot: Option<LinkId>,
    /// How often the hot socket has had news.
    hits: u32,
    /// The only socket that had news when `epoll` last had any.
    last_alone: Option<LinkId>,
    empty_polls: u32,
    pub round: Round,
    /// The links that hold bytes, or found no room.
    pub unflushed: Vec<LinkId>,
    pub draining: Vec<LinkId>,
    pub scratch: Scratch,
}

impl Rings {
    pub fn add(&mut self, id: LinkId, bell: u8) {
        self.by_bell.resize_with(BELLS.into(), Vec::new);
        self.by_bell[usize::from(bell)].push(id);
    }

    pub fn remove(&mut self, id: LinkId, bell: u8) {
        self.hot.retain(|&(hot, _)| hot != id);
        self.by_bell[usize::from(bell)].retain(|&other| other != id);
    }
}

impl Sockets {
    pub fn add(&mut self, id: LinkId) {
        self.all.push(id);
        self.empty_polls = 0;
    }

    pub fn remove(&mut self, id: LinkId) {
        self.hot.take_if(|hot| *hot == id);
        for list in [&mut self.all, &mut self.unflushed, &mut self.draining] {
            list.retain(|&other| other != id);
        }
    }
}

impl Links {
    /// Delivers what the hot rings hold, and says whether they held anything.
    #[inline(always)]
    pub fn poll_hot(&mut self, inbox: &mut impl Inbox) -> bool {
        let (mut at, mut any) = (0, false);
        while let Some(&(id, _)) = self.rings.hot.get(at) {
            if let Some(Link::Shm(link)) = self.table.get_mut(id as usize)
                && link.consumer.has_frame()
            {
                any = true;
                if let Err(error) = link.deliver(id, inbox) {
                    self.end(id, error);
                }
            }
            at += 1;
        }
        any
    }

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

    fn answer_bells(&mut self, mut bells: u64, inbox: &mut impl Inbox) -> bool {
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
        let Link::Shm(link) = &mut self.table[id as usize] else { return };
        link.rings_heard = if link.heard_at == self.rings.naps { link.rings_heard.saturating_add(1) } else { 1 };
        link.heard_at = self.rings.naps;
        let hot = &mut self.rings.hot;
        if link.rings_heard >= RINGS_TO_HEAT && hot.len() < HOT_MAX && hot.iter().all(|&(other, _)| other != id) {
            link.consumer.set_polled(true);
            hot.push((id, 0));
        } else if link.consumer.has_frame() {
            self.mailbox.doorbell.ring(link.bell);
        }
    }

    /// Hands rings over to the doorbell: all of them, or those that have been idle since the last call.
    /// Returns them for [`recheck`](Self::recheck), which must follow a barrier.
    fn cool(&mut self, all: bool) -> Vec<LinkId> {
        let cooled = self.rings.hot.extract_if(.., |(id, progress)| {
            let Link::Shm(link) = &mut self.table[*id as usize] else { return true };
            let cool = std::mem::replace(progress, link.consumer.progress()) == *progress || all;
            if cool {
                link.consumer.set_polled(false);
                link.rings_heard = 0;
            }
            cool
        });
        cooled.map(|(id, _)| id).collect()
    }

    /// Rings for the frames that came as their rings cooled.
    fn recheck(&self, cooled: &[LinkId]) {
        for &id in cooled {
            if let Link::Shm(link) = &self.table[id as usize]
                && link.consumer.has_frame()
            {
                self.mailbox.doorbell.ring(link.bell);
            }
        }
    }

    fn poll_sockets(&mut self, inbox: &mut impl Inbox) -> bool {
        let Sockets { round, empty_polls, .. } = self.sockets;
        if empty_polls > SOCKETS_IDLE && !self.rings.hot.is_empty() && round.number % IDLE_SOCKETS_EVERY != 0 {
            return false;
        }
        let any = match (self.sockets.hot, &self.sockets.all[..]) {
            (_, &[only]) => self.poll_directly(only, inbox),
            (Some(hot), _) if round.number % OTHERS_EVERY != 0 => self.poll_directly(hot, inbox),
            _ => self.poll_epoll(inbox),
        };
        self.sockets.empty_polls = if any { 0 } else { empty_polls.saturating_add(1) };
        any
    }

    fn poll_directly(&mut self, id: LinkId, inbox: &mut impl Inbox) -> bool {
        self.set_hot(Some(id));
        let any = self.deliver(id, inbox);
        if any
            && self.sockets.hits < HITS_TO_UNWATCH
            && let Link::Tcp(link) = &self.table[id as usize]
            && link.lane.is_none()
        {
            self.sockets.hits += 1;
            if self.sockets.hits == HITS_TO_UNWATCH {
                _ = epoll::delete(&self.mailbox.epoll, link.as_fd());
            }
        }
        any
    }

    /// Names the socket that is read directly, and gives the last one back to `epoll`.
    #[inline]
    fn set_hot(&mut self, hot: Option<LinkId>) {
        let before = std::mem::replace(&mut self.sockets.hot, hot);
        if before != hot
            && std::mem::take(&mut self.sockets.hits) == HITS_TO_UNWATCH
            && let Some(id) = before
            && let Link::Tcp(link) = &mut self.table[id as usize]
        {
            link.watches_room = false;
            if let Err(error) = self.mailbox.watch(link.as_fd(), id) {
                self.end(id, error);
            }
        }
    }

    fn poll_epoll(&mut self, inbox: &mut impl Inbox) -> bool {
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.mailbox.epoll, &mut space, Some(&timespec(Duration::ZERO))) else {
            return false;
        };
        for event in events.iter().filter(|event| event.data.u64() != u64::from(carried::TOKEN)) {
            let (id, flags) = (event.data.u64() as LinkId, event.flags);
            match &mut self.table[id as usize] {
                Link::Shm(link) if link.check_socket() => self.drain(id, inbox),
                Link::Tcp(link) => {
                    if flags.contains(EventFlags::OUT) {
                        link.got_room();
                        link.watches_room = false;
                        _ = epoll::modify(&self.mailbox.epoll, link.as_fd(), event.data, EventFlags::IN);
                    }
                    let alone = (events.len() == 1).then_some(id);
                    let again = std::mem::replace(&mut self.sockets.last_alone, alone) == alone;
                    self.set_hot(alone.filter(|_| again));
                    self.sockets.empty_polls = 0;
                    self.deliver(id, inbox);
                }
                _ => {}
            }
        }
        !events.is_empty()
    }

    fn flush_sockets(&mut self) -> bool {
        let mut any = false;
        self.sockets.unflushed.retain(|&id| {
            let Link::Tcp(link) = &mut self.table[id as usize] else { return false };
            any |= link.flush();
            link.listed = link.holds_bytes() || link.is_blocked();
            link.listed
        });
        any
    }

    /// Ends a TCP link if its network is silent. Says whether the peer's kernel has everything.
    fn check_socket(&mut self, id: LinkId) -> bool {
        let Link::Tcp(link) = &mut self.table[id as usize] else { return false };
        link.check(self.settings.network_timeout).unwrap_or_else(|error| {
            self.end(id, error);
            false
        })
    }

    fn unacknowledged(&self) -> impl Iterator<Item = LinkId> {
        let lacks = |&id: &LinkId| matches!(&self.table[id as usize], Link::Tcp(link) if link.is_unacknowledged());
        self.sockets.all.iter().copied().filter(lacks)
    }

    fn do_chores(&mut self) {
        let now = Instant::now();
        // The only busy ring costs nothing to poll, and a barrier would.
        if self.rings.hot.len() > 1 && self.rings.last_cooling.is_none_or(|last| now - last >= COOL_AFTER) {
            self.rings.last_cooling = Some(now);
            let cooled = self.cool(false);
            if !cooled.is_empty() {
                Barrier::Processes.raise();
                self.recheck(&cooled);
            }
        }
        if now < self.next_chores {
            return;
        }
        (self.next_chores, self.chores_done) = (now + CHORES_EVERY, true);
        for id in self.unacknowledged().collect::<Vec<_>>() {
            self.check_socket(id);
        }
        for id in self.rings.by_bell.concat() {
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
        let mut wanting = self.rings.by_bell.concat();
        wanting.retain(|&id| match &mut self.table[id as usize] {
            Link::Shm(link) => link.ask_for_room(),
            _ => false,
        });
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
        for &id in &self.sockets.unflushed {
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
        let checks = self
            .unacknowledged()
            .next()
            .map(|_| self.next_chores.max(Instant::now()) + self.settings.network_timeout / 16);
        Sleep::Until(if self.sockets.draining.is_empty() { checks } else { Some(Instant::now() + SOON) })
    }
}
