//! Reads one busy socket directly. The others are in `epoll`.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::epoll::{self, EventFlags};
use selvedge_wire::{Inbox, LinkId};

use crate::fault::{BAD_SOURCE, Loss};
use crate::links::state::Sockets;
use crate::rail::Rail;
use crate::service::timespec;
use crate::{Links, link, packet_rail};

/// While one socket is hot, the others are looked at in one of this many polls.
const OTHERS_EVERY: u64 = 8;
/// A hot socket leaves `epoll` after this many reads with news, which spares the kernel a call for each packet.
const HITS_TO_UNWATCH: u32 = 32;
/// After this many empty polls, sockets are looked at seldom, so as not to slow the rings.
const SOCKETS_IDLE: u32 = 1024;
const IDLE_SOCKETS_EVERY: u64 = 32;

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
            && let Rail::Tcp(rail) = &self.rails[id as usize]
        {
            self.sockets.hits += 1;
            if self.sockets.hits == HITS_TO_UNWATCH {
                _ = epoll::delete(&self.mailbox.epoll, &rail.subflows()[0].stream);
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
            && let Some(stream) = self.rails[id as usize].stream()
        {
            stream.watches_room = false;
            if let Err(error) = self.mailbox.watch(stream.as_fd(), id) {
                self.lose_rail(id, Loss::Device(error));
            }
        }
    }

    pub(super) fn poll_epoll(&mut self, inbox: &mut impl Inbox) -> bool {
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.mailbox.epoll, &mut space, Some(&timespec(Duration::ZERO))) else {
            return false;
        };
        for event in events.iter().filter(|event| event.data.u64() != u64::from(packet_rail::TOKEN)) {
            let (id, flags) = (event.data.u64() as LinkId, event.flags);
            if self.rails[id as usize].stream().is_some() {
                for stream in
                    self.rails[id as usize].streams().filter(|it| it.watches_room && flags.contains(EventFlags::OUT))
                {
                    stream.watches_room = false;
                    _ = epoll::modify(&self.mailbox.epoll, stream.as_fd(), event.data, EventFlags::IN);
                }
                let alone = (events.len() == 1).then_some(id);
                let again = std::mem::replace(&mut self.sockets.last_alone, alone) == alone;
                self.set_hot(alone.filter(|_| again));
                self.sockets.empty_polls = 0;
                self.deliver(id, inbox);
            } else if matches!(&self.rails[id as usize], Rail::Shm(rail) if rail.check_socket()) {
                self.drain(id, inbox);
                if let Rail::Shm(_) = self.rails[id as usize] {
                    self.lose_rail(id, Loss::HungUp);
                }
            }
        }
        !events.is_empty()
    }

    pub(super) fn flush_sockets(&mut self) -> bool {
        let (mut any, mut faulted) = (false, None);
        self.sockets.unflushed.retain(|id| match (&mut self.rails[id as usize], link::open(&mut self.table, id)) {
            (Rail::Tcp(rail), Some(link)) => {
                any |= rail.flush(&mut link.replay);
                if rail.met_bad_source() {
                    faulted = Some(id);
                }
                if rail.striped().is_some() {
                    self.sockets.striped.push(id);
                }
                rail.holds_bytes(&link.replay)
            }
            (Rail::Packet(rail), _) => {
                any |= rail.notes.flush();
                rail.notes.holds_bytes()
            }
            _ => false,
        });
        if let Some(id) = faulted {
            self.end(id, BAD_SOURCE);
        }
        any || faulted.is_some()
    }
}
