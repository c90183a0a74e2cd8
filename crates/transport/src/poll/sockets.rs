//! Reads one busy socket directly. The others are in `epoll`.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventFlags};
use selvedge_wire::{Inbox, LinkId};

use super::LinkSet;
use crate::link::{BAD_SOURCE, Link};
use crate::service::timespec;
use crate::tcp::{Round, Scratch};
use crate::{Links, carried};

/// While one socket is hot, the others are looked at in one of this many polls.
const OTHERS_EVERY: u64 = 8;
/// A hot socket leaves `epoll` after this many reads with news, which spares the kernel a call for each packet.
const HITS_TO_UNWATCH: u32 = 32;
/// After this many empty polls, sockets are looked at seldom, so as not to slow the rings.
const SOCKETS_IDLE: u32 = 1024;
const IDLE_SOCKETS_EVERY: u64 = 32;
/// How soon to look again at a socket that has just begun to drain, since no event announces its end.
const SOON: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Sockets {
    pub(super) all: LinkSet,
    hot: Option<LinkId>,
    /// How often the hot socket has had news.
    hits: u32,
    /// The only socket that had news when `epoll` last had any.
    last_alone: Option<LinkId>,
    pub(super) empty_polls: u32,
    pub round: Round,
    /// The links that hold bytes, or found no room.
    pub unflushed: LinkSet,
    /// The links that have sent since the peer's kernel was last seen to have everything.
    pub unacknowledged: LinkSet,
    pub(super) draining: LinkSet,
    /// When the newest of those began to drain.
    draining_since: Option<Instant>,
    pub scratch: Scratch,
}

impl Sockets {
    pub fn add(&mut self, id: LinkId) {
        self.all.push(id);
        self.empty_polls = 0;
    }

    pub fn remove(&mut self, id: LinkId) {
        self.hot.take_if(|hot| *hot == id);
        for list in [&mut self.all, &mut self.unflushed, &mut self.unacknowledged, &mut self.draining] {
            list.remove(id);
        }
    }

    /// Ends the link once the peer's kernel has everything.
    pub fn drain(&mut self, id: LinkId) {
        self.draining.push(id);
        self.draining_since = Some(Instant::now());
    }
}

impl Links {
    pub(super) fn poll_sockets(&mut self, inbox: &mut impl Inbox) -> bool {
        let Sockets { round, empty_polls, .. } = self.sockets;
        if empty_polls > SOCKETS_IDLE && !self.rings.hot.is_empty() {
            // The few polls that are left must see every socket.
            self.set_hot(None);
            if round.number % IDLE_SOCKETS_EVERY != 0 {
                return false;
            }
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
    pub(super) fn set_hot(&mut self, hot: Option<LinkId>) {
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

    pub(super) fn poll_epoll(&mut self, inbox: &mut impl Inbox) -> bool {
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

    pub(super) fn flush_sockets(&mut self) -> bool {
        let (mut any, mut faulted) = (false, None);
        self.sockets.unflushed.retain(|id| {
            let Link::Tcp(link) = &mut self.table[id as usize] else { return false };
            any |= link.flush();
            if link.met_bad_source() {
                faulted = Some(id);
            }
            link.holds_bytes() || link.is_blocked() || link.met_bad_source()
        });
        if let Some(id) = faulted {
            self.end(id, BAD_SOURCE);
        }
        any || faulted.is_some()
    }

    /// Ends a TCP link if its network is silent. Says whether the peer's kernel has everything.
    pub(super) fn check_socket(&mut self, id: LinkId) -> bool {
        let Link::Tcp(link) = &mut self.table[id as usize] else { return false };
        link.check(self.settings.network_timeout).unwrap_or_else(|error| {
            self.end(id, error);
            false
        })
    }

    /// When a sleeper must look at what the peers' kernels have acknowledged.
    pub(super) fn next_socket_check(&self) -> Option<Instant> {
        let Sockets { unacknowledged, draining, draining_since, .. } = &self.sockets;
        let seldom = self.settings.network_timeout / 16;
        match draining_since {
            // A peer that is stopped may keep a socket from draining for any time.
            Some(since) if !draining.is_empty() => Some(Instant::now() + (since.elapsed() / 2).min(seldom).max(SOON)),
            _ => (!unacknowledged.is_empty()).then(|| self.next_chores.max(Instant::now()) + seldom),
        }
    }
}
