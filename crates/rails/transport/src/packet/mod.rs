//! Rails whose frames go by UDP or RDMA.
//!
//! Each keeps the socket of its handshake for [`Notes`], and ends with it. The two ends first agree on a path. If that
//! is TCP, the socket becomes a TCP rail.

mod arrivals;
mod notes;

use std::net::SocketAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths, Settings};
use selvedge_packet::{Adapters, Event};
use selvedge_wire::replay::{FrameRail, Replay};
use selvedge_wire::{Head, Inbox, LinkId, Pulled, Transfer};

use crate::link::{self, Phase};
use crate::poll::LinkSet;
use crate::rail::{Fault, Loss, Rail};
use crate::tcp::Stream;
use crate::{Links, Traffic, limits};
use arrivals::Arrivals;
use notes::Notes;

/// Stands for all adapters in the worker's `epoll`.
pub const TOKEN: LinkId = LinkId::MAX;
/// Sockets that only wait for a hang-up are looked at in one of this many polls.
const SOCKETS_EVERY: u64 = 256;
/// The most notes that one delivery reads.
const NOTES_MAX: usize = 64;

/// How long a rail that has left its device goes on by its socket: the first time, and at most.
const RENEW_AFTER: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(60));

pub struct PacketRail {
    /// The path that is agreed, or on trial.
    pub path: Path,
    pub traffic: Traffic,
    pub notes: Notes,
    is_attached: bool,
    /// When it was first seen to have left its device.
    halted_at: Option<Instant>,
}

impl PacketRail {
    #[inline]
    fn attach(&mut self, replay: &mut Replay, settings: &Settings) {
        if !std::mem::replace(&mut self.is_attached, true) {
            replay.attach(self.path, limits(settings, self.path));
        }
    }
}

/// What a worker's packet rails share. It exists from the first of them on.
pub struct Packets {
    adapters: Adapters,
    rails: usize,
    /// The links whose logs hold more than their adapters have taken.
    unfed: LinkSet,
}

impl Packets {
    pub fn remove(&mut self, id: LinkId) {
        self.adapters.remove(id);
        self.unfed.remove(id);
        self.rails -= 1;
    }

    /// Gives a link's adapter what it takes of the log.
    #[inline]
    pub fn feed(&mut self, id: LinkId, replay: &mut Replay) {
        replay.acknowledge_if_due();
        replay.feed(&mut Feeder(&mut self.adapters, id));
        if replay.has_unsent() {
            self.unfed.push(id);
        }
    }

    #[inline]
    pub fn is_gathering(&self) -> bool {
        self.adapters.is_gathering() || !self.unfed.is_empty()
    }

    /// Whether all that a link's adapter took has arrived, or has gone to its notes.
    pub fn is_drained(&mut self, id: LinkId) -> bool {
        self.adapters.is_drained(id)
    }
}

struct Feeder<'a>(&'a mut Adapters, LinkId);

impl FrameRail for Feeder<'_> {
    #[inline]
    fn put(&mut self, head: &Head, payload: &[u8]) -> bool {
        self.0.put(self.1, head, payload, &[])
    }

    fn begin(&mut self, head: &Head, part: &[u8], stable: bool) -> Option<usize> {
        // SAFETY: a stable frame is a loan, which is returned only once it is taken, or the card is left or removed.
        unsafe { self.0.begin(self.1, head, part, stable) }
    }

    fn extend(&mut self, part: &[u8]) -> usize {
        // SAFETY: as in `begin`.
        unsafe { self.0.extend(self.1, part) }
    }
}

impl Links {
    /// Starts to agree on one of the `shared` paths with the peer at the other end of a new socket.
    pub(crate) fn packet_rail(
        &mut self,
        id: LinkId,
        stream: Stream,
        peer: SocketAddr,
        path: Path,
        shared: Paths,
    ) -> Result<Rail> {
        let packets = match &mut self.packets {
            Some(packets) => packets,
            None => {
                let adapters = Adapters::new(&self.settings)?;
                epoll::add(&self.mailbox.epoll, &adapters, EventData::new_u64(TOKEN.into()), EventFlags::ONESHOT)
                    .map_err(Error::system("watching the adapters"))?;
                self.packets.insert(Box::new(Packets { adapters, rails: 0, unfed: LinkSet::default() }))
            }
        };
        packets.adapters.meet(id, peer, shared);
        packets.rails += 1;
        let (traffic, notes) = (Traffic::default(), Notes::new(stream));
        Ok(Rail::Packet(Box::new(PacketRail { path, traffic, notes, is_attached: false, halted_at: None })))
    }

    /// Does something to a link's adapter and counts it, if the link has a packet rail.
    #[inline]
    pub(crate) fn on_card<R>(&mut self, id: LinkId, act: impl FnOnce(&mut Adapters, &mut Traffic) -> R) -> Option<R> {
        let Rail::Packet(rail) = self.rails.get_mut(id as usize)? else { return None };
        let adapters = &mut self.packets.as_mut()?.adapters;
        let result = act(adapters, &mut rail.traffic);
        if adapters.is_gathering() && !self.sockets.round.corked {
            self.mailbox.hurry();
        }
        Some(result)
    }

    pub(crate) fn advance_transfer(&mut self, id: LinkId, transfer: Transfer) -> Pulled {
        let advance = |adapters: &mut Adapters, traffic: &mut Traffic| {
            let Poll::Ready(moved) = adapters.poll_transfer(id, transfer) else { return Pulled::Waiting };
            let Some(len) = moved else { return Pulled::Failed };
            if transfer == Transfer::FromRegion {
                traffic.sent(false, len);
            } else {
                traffic.received(false, len);
                traffic.bytes_direct += len as u64;
            }
            Pulled::All
        };
        self.on_card(id, advance).unwrap_or(Pulled::Failed)
    }

    /// Stops the card from touching a link's memory. The rail's last packets go as notes.
    pub(crate) fn leave_card(&mut self, id: LinkId) {
        if self.on_card(id, |adapters, _| adapters.leave(id)).is_some() {
            self.mailbox.hurry();
        }
    }

    /// Whether to let go of a rail that has left its device, after an error or a revocation, so that the next may use
    /// that again.
    pub(crate) fn is_due_for_renewal(&mut self, id: LinkId, now: Instant) -> bool {
        let (Some(link), Rail::Packet(rail), Some(packets)) =
            (link::open(&mut self.table, id), &mut self.rails[id as usize], &mut self.packets)
        else {
            return false;
        };
        let leads = link.route.as_ref().is_some_and(|route| route.link.leads);
        if !(leads && !link.leaving && matches!(link.phase, Phase::Railed(_)) && packets.adapters.is_halted(id)) {
            return false;
        }
        let due = now - *rail.halted_at.get_or_insert(now)
            >= (RENEW_AFTER.0 * (1 << link.renewals.min(8))).min(RENEW_AFTER.1);

        link.renewals += u32::from(due);
        due
    }

    /// Whether this poll may leave the sockets alone.
    #[inline]
    pub(crate) fn sockets_only_watch(&self, count: usize) -> bool {
        let watching = |packets: &Packets| packets.rails == count && !packets.adapters.needs_sockets();
        self.packets.as_deref().is_some_and(watching) && !self.sockets.round.number.is_multiple_of(SOCKETS_EVERY)
    }

    fn receive_packets<I: Inbox, R>(
        &mut self,
        inbox: &mut I,
        act: impl FnOnce(&mut Adapters, &mut Arrivals<I>) -> R,
    ) -> Option<R> {
        let Packets { adapters, unfed, .. } = self.packets.as_deref_mut().filter(|packets| packets.rails > 0)?;
        let Self { rails, table, settings, sockets, .. } = self;
        Some(act(adapters, &mut Arrivals { rails, table, settings, active: &mut sockets.active, unfed, inbox }))
    }

    /// Delivers what the adapters have, and says whether anything happened.
    #[inline(never)]
    pub(crate) fn poll_packets(&mut self, inbox: &mut impl Inbox) -> bool {
        self.receive_packets(inbox, |adapters, arrivals| adapters.poll(arrivals)).unwrap_or(false)
            | self.handle_card_events()
    }

    /// Reads the socket of a packet rail, and says whether anything happened.
    #[inline(never)]
    pub(crate) fn deliver_notes(&mut self, id: LinkId, inbox: &mut impl Inbox) -> bool {
        for count in 0..NOTES_MAX {
            let Rail::Packet(rail) = &mut self.rails[id as usize] else { break };
            let fault = match rail.notes.receive() {
                Ok(None) => return count > 0,
                Ok(Some((note, payload))) => {
                    let handle = |adapters: &mut Adapters, arrivals: &mut Arrivals<_>| {
                        adapters.handle_note(id, note, &payload, arrivals)
                    };
                    self.receive_packets(inbox, handle).and_then(Result::err).map(fault_of)
                }
                Err(fault) => Some(fault),
            };
            if fault.is_some() {
                self.receive_packets(inbox, |adapters, arrivals| adapters.drain(arrivals));
            }
            // A goodbye among the last packets says more than the hang-up after it.
            self.handle_card_events();
            if let (Some(fault), Rail::Packet(_)) = (fault, &self.rails[id as usize]) {
                self.fail(id, fault);
            }
        }
        true
    }

    fn handle_card_events(&mut self) -> bool {
        let mut any = false;
        while let Some((id, event)) = self.packets.as_mut().and_then(|packets| packets.adapters.next_event()) {
            any = true;
            let is_new = link::open(&mut self.table, id).is_some_and(|link| !link.was_up && !link.replay.is_resumed());
            match event {
                Event::Up(path) => self.settle(id, path),
                // No path could be agreed on, and there is no work under way to wait for one.
                Event::Down(error) if is_new => self.end(id, error),
                Event::Down(error) => self.fail(id, fault_of(error)),
            }
        }
        any
    }

    #[cold]
    fn settle(&mut self, id: LinkId, path: Path) {
        self.send_notes();
        let (Some(link), Rail::Packet(rail)) = (link::open(&mut self.table, id), &mut self.rails[id as usize]) else {
            return;
        };
        rail.path = path;
        if path != Path::Tcp {
            rail.attach(&mut link.replay, &self.settings);
        } else if rail.notes.holds_bytes() {
            // A socket that has carried only a few notes has room for the last, unless it has failed.
            return self.lose_rail(id, Loss::HungUp);
        } else if let Rail::Packet(rail) = std::mem::take(&mut self.rails[id as usize]) {
            self.packets.iter_mut().for_each(|packets| packets.remove(id));
            self.rails[id as usize] = self.tcp_rail(id, rail.notes.stream);
        }
        self.send_log(id);
    }

    fn send_notes(&mut self) -> bool {
        let Some(packets) = &mut self.packets else { return false };
        let (mut any, mut used) = (false, Vec::new());
        packets.adapters.send_notes(|id, note, payload| {
            let Rail::Packet(rail) = &mut self.rails[id as usize] else { return false };
            if used.last() != Some(&id) {
                used.push(id);
            }
            let taken = rail.notes.put(note, payload);
            any |= taken;
            taken
        });
        for &id in &used {
            if let Rail::Packet(rail) = &mut self.rails[id as usize] {
                // The peer sends no frame on a path before it has had our notes about it.
                rail.path = packets.adapters.latest_path(id).unwrap_or(rail.path);
                rail.notes.flush();
            }
        }
        used.into_iter().for_each(|id| self.sent_on(id));
        any
    }

    /// Sends what the logs and the adapters hold, and says whether an adapter or a socket took anything.
    #[inline(never)]
    pub(crate) fn flush_packets(&mut self) -> bool {
        let Some(Packets { adapters, unfed, .. }) = self.packets.as_deref_mut() else { return false };
        let mut any = false;
        if !unfed.is_empty() {
            unfed.retain(|id| {
                let Some(link) = link::open(&mut self.table, id) else { return false };
                any |= link.replay.feed(&mut Feeder(adapters, id));
                link.replay.has_unsent()
            });
        }
        adapters.flush();
        any | (adapters.needs_sockets() && self.send_notes())
    }

    /// Makes the adapters wake the worker's descriptor. False means that they have work.
    pub(crate) fn arm_packets(&mut self) -> bool {
        if self.flush_packets() {
            return false;
        }
        let Some(packets) = self.packets.as_mut().filter(|packets| packets.rails > 0) else { return true };
        // Their descriptor stays readable until they are armed again, so it must be reported only once.
        let (token, once) = (EventData::new_u64(TOKEN.into()), EventFlags::IN | EventFlags::ONESHOT);
        packets.adapters.arm() && epoll::modify(&self.mailbox.epoll, &packets.adapters, token, once).is_ok()
    }
}

/// The adapters also pass on what the engine has said of a frame.
fn fault_of(error: Error) -> Fault {
    match error {
        Error::PeerClosed | Error::Malformed(_) | Error::OutOfMemory => Fault::Link(error),
        _ => Fault::Rail(Loss::Device(error)),
    }
}
