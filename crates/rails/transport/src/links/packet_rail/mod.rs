//! Sets packet rails up, polls them and sends on them.

mod arrivals;
mod resting;
mod transfers;

use std::net::SocketAddr;

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths};
use selvedge_packet::{Adapters, Event};
use selvedge_wire::{Inbox, LinkId};

use crate::Links;
use crate::fault::{Fault, Loss};
use crate::link;
use crate::packet_rail::{PacketRail, Packets, TOKEN};
use crate::rail::Rail;
use crate::tcp::Stream;
use arrivals::Arrivals;

/// Sockets that only wait for a hang-up are looked at in one of this many polls.
const SOCKETS_EVERY: u64 = 256;
/// The most notes that one delivery reads.
const NOTES_MAX: usize = 64;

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
                self.packets.insert(Box::new(Packets::new(adapters)))
            }
        };
        packets.adapters.meet(id, peer, shared, link::open(&mut self.table, id).is_some_and(|it| it.history.is_busy));
        packets.all.push(id);
        packets.was_unused = false;
        Ok(Rail::Packet(Box::new(PacketRail::new(stream, path))))
    }

    /// Prepares to let go of a link's rail. Its last packets go as notes, if it has a socket.
    pub(crate) fn leave_nic(&mut self, id: LinkId) {
        if self.on_nic(id, |adapters| adapters.leave(id)).is_some() {
            self.mailbox.hurry();
        }
    }

    /// Closes the socket of a rail that goes on without it.
    fn close_socket(&mut self, id: LinkId) {
        if let Rail::Packet(rail) = &mut self.rails[id as usize]
            && let Some(stream) = rail.notes.close()
        {
            _ = epoll::delete(&self.mailbox.epoll, &stream);
            self.parking.remove(id);
        }
    }

    /// Whether this poll may leave the sockets alone.
    #[inline]
    pub(crate) fn sockets_only_watch(&self, count: usize) -> bool {
        let watching = |packets: &Packets| packets.all.len() == count && !packets.adapters.needs_sockets();
        self.packets.as_deref().is_some_and(watching) && !self.sockets.round.number.is_multiple_of(SOCKETS_EVERY)
    }

    fn receive_packets<I: Inbox, R>(
        &mut self,
        inbox: &mut I,
        act: impl FnOnce(&mut Adapters, &mut Arrivals<I>) -> R,
    ) -> Option<R> {
        let Packets { adapters, unfed, .. } = self.packets.as_deref_mut().filter(|packets| !packets.all.is_empty())?;
        let Self { rails, table, settings, sockets, .. } = self;
        Some(act(adapters, &mut Arrivals { rails, table, settings, active: &mut sockets.active, unfed, inbox }))
    }

    /// Delivers what the adapters have, and says whether anything happened.
    #[inline(never)]
    pub(crate) fn poll_packets(&mut self, inbox: &mut impl Inbox) -> bool {
        self.receive_packets(inbox, |adapters, arrivals| adapters.poll(arrivals)).unwrap_or(false)
            | self.handle_nic_events()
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
                Err(Fault::Rail(_)) if self.on_nic(id, |adapters| adapters.outlives_socket(id)) == Some(true) => {
                    self.close_socket(id);
                    break;
                }
                Err(fault) => Some(fault),
            };
            if fault.is_some() {
                self.drain_nics(inbox);
            }
            // A goodbye among the last packets says more than the hang-up after it.
            self.handle_nic_events();
            if let (Some(fault), Rail::Packet(_)) = (fault, &self.rails[id as usize]) {
                self.fail(id, fault);
            }
        }
        true
    }

    /// Delivers what the NICs hold, which peers count as delivered.
    pub(crate) fn drain_nics(&mut self, inbox: &mut impl Inbox) {
        self.receive_packets(inbox, |adapters, arrivals| adapters.drain(arrivals));
    }

    pub(crate) fn handle_nic_events(&mut self) -> bool {
        let mut any = false;
        while let Some((id, event)) = self.packets.as_mut().and_then(|packets| packets.adapters.next_event()) {
            any = true;
            let is_new = link::open(&mut self.table, id).is_some_and(|link| !link.was_up && !link.replay.is_resumed());
            match event {
                Event::Up(path) => self.settle(id, path),
                // No path could be agreed on, and there is no work under way to wait for one.
                Event::Down(error) if is_new => self.end(id, error),
                Event::Down(error) => self.fail(id, fault_of(error)),
                Event::Rested => self.close_socket(id),
                Event::Stalled => self.lose_rail(id, Loss::HungUp),
                Event::Carried { nic, written, read, losses } => {
                    self.count_carried(id, nic, [written as u64, read as u64, losses.into()]);
                }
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
        link.history.note_path(path, rail.best);
        if let Some(Packets { adapters, .. }) = self.packets.as_deref_mut() {
            rail.nic = adapters.nic_of(id).and_then(|nic| adapters.nic_name(nic)).map(str::to_owned);
        }
        if path != Path::Tcp {
            rail.attach(&mut link.replay, &self.settings);
        } else if rail.notes.holds_bytes() {
            // A socket that has carried only a few notes has room for the last, unless it has failed.
            return self.lose_rail(id, Loss::HungUp);
        } else if let Some(stream) = rail.notes.close() {
            if let Some(packets) = &mut self.packets {
                packets.remove(id);
            }
            self.rails[id as usize] = self.tcp_rail(id, stream);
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
                // SAFETY: as in `Packets::feed`.
                any |= unsafe { adapters.feed(id, &mut link.replay) };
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
        let Some(packets) = self.packets.as_mut().filter(|packets| !packets.all.is_empty()) else { return true };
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
