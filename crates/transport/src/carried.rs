//! Links whose frames go by UDP or RDMA.
//!
//! Such a link is a TCP link with a [`Lane`]. Its socket carries only notes, as frames of kind zero, and its hang-up
//! is still the death notice. The engine hears that the link is up when the path is agreed, or when a frame shows that
//! the peer has agreed. If the path is TCP, the lane goes and a plain link remains.

use std::sync::Weak;
use std::task::Poll;

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_error::{Error, Result};
use selvedge_memory::{Extent, Grip};
use selvedge_rdma::{Carriers, Event, Note};
use selvedge_settings::{Path, Paths, Settings};
use selvedge_wire::{Head, Inbox, LinkId, PeerInfo, Pulled, Transfer};

use crate::link::Link;
use crate::{Links, Traffic, limits};

/// Stands for all carriers in the worker's `epoll`.
pub const TOKEN: LinkId = LinkId::MAX;
/// Sockets that only wait for a hang-up are looked at in one of this many polls.
const SOCKETS_EVERY: u64 = 256;

/// What a TCP link has while something else carries its frames.
pub struct Lane {
    /// The path that is agreed, or on trial.
    pub path: Path,
    pub traffic: Traffic,
    /// What the handshake learnt and brought, until the engine hears of it.
    unannounced: Option<(PeerInfo, Vec<u8>)>,
}

impl Lane {
    /// What the handshake learnt, while the engine does not know it.
    pub fn unannounced(&self) -> Option<&PeerInfo> {
        self.unannounced.as_ref().map(|(info, _)| info)
    }

    /// Tells the engine that the link is up, unless it knows.
    #[inline]
    fn announce(&mut self, id: LinkId, settings: &Settings, inbox: &mut impl Inbox) {
        if self.unannounced.is_some() {
            announce(&mut self.unannounced, id, self.path, settings, inbox);
        }
    }
}

#[cold]
fn announce(
    unannounced: &mut Option<(PeerInfo, Vec<u8>)>,
    id: LinkId,
    path: Path,
    settings: &Settings,
    inbox: &mut impl Inbox,
) {
    if let Some((info, data)) = unannounced.take() {
        inbox.path_agreed(id, PeerInfo { path, ..info }, limits(settings, path), &data);
    }
}

/// A worker's carriers. It exists from the first link that needs it.
pub struct Carried {
    carriers: Carriers,
    lanes: usize,
    /// The links that have hung up, and still hold packets.
    closing: Vec<LinkId>,
}

impl Carried {
    /// Lets go of a link that had a lane.
    pub fn remove(&mut self, id: LinkId) {
        self.carriers.remove(id);
        self.lanes -= 1;
        self.closing.retain(|&other| other != id);
    }
}

#[inline]
fn lane(table: &mut [Link], id: LinkId) -> Option<&mut Lane> {
    let Some(Link::Tcp(link)) = table.get_mut(id as usize) else { return None };
    link.lane.as_deref_mut()
}

impl Links {
    /// Starts to agree on a path with the peer at the other end of a new socket.
    pub(crate) fn open_lane(&mut self, id: LinkId, shared: Paths, info: &PeerInfo, data: &[u8]) -> Result<Box<Lane>> {
        let carried = match &mut self.carried {
            Some(carried) => carried,
            None => {
                let carriers = Carriers::new(&self.settings)?;
                epoll::add(&self.mailbox.epoll, &carriers, EventData::new_u64(TOKEN.into()), EventFlags::ONESHOT)
                    .map_err(Error::system("watching the carriers"))?;
                self.carried.insert(Box::new(Carried { carriers, lanes: 0, closing: Vec::new() }))
            }
        };
        carried.carriers.meet(id, info.ends.1, shared);
        carried.lanes += 1;
        let unannounced = Some((info.clone(), data.to_vec()));
        Ok(Box::new(Lane { path: info.path, traffic: Traffic::default(), unannounced }))
    }

    /// Does something to a link's carrier and counts it, if the link has a lane.
    #[inline]
    fn on_lane<R>(&mut self, id: LinkId, act: impl FnOnce(&mut Carriers, &mut Traffic) -> R) -> Option<R> {
        let carriers = &mut self.carried.as_mut()?.carriers;
        let result = act(carriers, &mut lane(&mut self.table, id)?.traffic);
        if carriers.is_gathering() && !self.sockets.round.corked {
            self.mailbox.hurry();
        }
        Some(result)
    }

    #[inline(never)]
    pub(crate) fn put_carried(&mut self, id: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        let put = |carriers: &mut Carriers, traffic: &mut Traffic| {
            carriers.put(id, head, first, second).then(|| traffic.sent(true, head.len as usize))
        };
        self.on_lane(id, put).flatten().is_some()
    }

    pub(crate) fn begin_carried(&mut self, id: LinkId, head: &Head, part: &[u8]) -> Option<usize> {
        self.on_lane(id, |carriers, traffic| {
            // SAFETY: the engine keeps the bytes of a frame that is not fleeting until they are taken or it revokes.
            let taken = unsafe { carriers.begin(id, head, part, head.flags & Head::FLEETING == 0) };
            taken.inspect(|&taken| traffic.sent(true, taken))
        })?
    }

    pub(crate) fn extend_carried(&mut self, id: LinkId, part: &[u8]) -> usize {
        let extend = |carriers: &mut Carriers, traffic: &mut Traffic| {
            // SAFETY: as in `begin_carried`.
            let taken = unsafe { carriers.extend(id, part) };
            traffic.sent(false, taken);
            taken
        };
        self.on_lane(id, extend).unwrap_or(0)
    }

    pub(crate) fn offer_carried(&mut self, id: LinkId, memory: Extent, writable: bool) -> Option<u64> {
        // SAFETY: the engine keeps the memory until the peer has done with it, or it revokes.
        self.on_lane(id, |carriers, _| unsafe { carriers.offer(id, memory, writable) })?
    }

    pub(crate) fn conceal_carried(&mut self, id: LinkId, name: u64) {
        self.on_lane(id, |carriers, _| carriers.conceal(id, name));
    }

    pub(crate) fn start_carried(
        &mut self,
        id: LinkId,
        transfer: Transfer,
        memory: Extent,
        name: u64,
    ) -> Option<Weak<dyn Grip>> {
        // SAFETY: the engine keeps the memory until the transfer is over, its grip is ended, or it revokes.
        self.on_lane(id, |carriers, _| unsafe { carriers.start_transfer(id, transfer, memory, name) })?
    }

    pub(crate) fn advance_carried(&mut self, id: LinkId, transfer: Transfer) -> Pulled {
        let advance = |carriers: &mut Carriers, traffic: &mut Traffic| {
            let Poll::Ready(moved) = carriers.poll_transfer(id, transfer) else { return Pulled::Waiting };
            let Some(len) = moved else { return Pulled::Failed };
            if transfer == Transfer::FromRegion {
                traffic.sent(false, len);
            } else {
                traffic.received(false, len);
                traffic.bytes_direct += len as u64;
            }
            Pulled::All
        };
        self.on_lane(id, advance).unwrap_or(Pulled::Failed)
    }

    pub(crate) fn revoke_carried(&mut self, id: LinkId) {
        if self.on_lane(id, |carriers, _| carriers.leave(id)).is_some() {
            self.mailbox.hurry();
        }
    }

    pub(crate) fn hang_up_carried(&mut self, id: LinkId) {
        self.revoke_carried(id);
        // The peer is owed a goodbye, which needs a path. The engine hangs up again when it has said that.
        if lane(&mut self.table, id).is_some_and(|lane| lane.unannounced.is_some()) {
            return;
        }
        self.carried.iter_mut().for_each(|carried| carried.closing.push(id));
    }

    /// Whether this poll may leave the sockets alone.
    #[inline]
    pub(crate) fn sockets_only_watch(&self, count: usize) -> bool {
        let watching = |carried: &Carried| carried.lanes == count && !carried.carriers.needs_sockets();
        self.carried.as_deref().is_some_and(watching) && !self.sockets.round.number.is_multiple_of(SOCKETS_EVERY)
    }

    /// Delivers what the carriers have, and says whether anything happened.
    #[inline(never)]
    pub(crate) fn poll_carried(&mut self, inbox: &mut impl Inbox) -> bool {
        let Some(carried) = self.carried.as_mut().filter(|carried| carried.lanes > 0) else { return false };
        let counting = &mut Counting { table: &mut self.table, settings: &self.settings, inbox };
        carried.carriers.poll(counting) | self.handle_carried_events(inbox)
    }

    /// Reads the socket of a link that has a lane, and says whether anything happened.
    #[inline(never)]
    pub(crate) fn deliver_carried(&mut self, id: LinkId, inbox: &mut impl Inbox) -> bool {
        let (Some(carried), Link::Tcp(link)) = (&mut self.carried, &mut self.table[id as usize]) else { return false };
        let carriers = &mut carried.carriers;
        // The link is borrowed while its socket is read.
        let unannounced = link.lane.as_mut().and_then(|lane| lane.unannounced.take());
        let mut notes = Notes { carriers, packets: Vec::new(), unannounced, settings: &self.settings, inbox };
        let mut result = link.deliver(id, &mut notes, &mut self.sockets.scratch);
        let Notes { packets, unannounced, .. } = notes;
        if let Some(lane) = &mut link.lane {
            lane.unannounced = unannounced;
        }
        let counting = &mut Counting { table: &mut self.table, settings: &self.settings, inbox };
        for packet in packets {
            result = carriers.handle_note(id, Note::Packet, &packet, counting).and(result);
        }
        if result.is_err() {
            carriers.drain(counting);
        }
        // A goodbye among the last packets says more than the hang-up after it.
        self.handle_carried_events(inbox);
        result.unwrap_or_else(|error| {
            if matches!(self.table[id as usize], Link::Tcp(_)) {
                self.end(id, error);
            }
            true
        })
    }

    fn handle_carried_events(&mut self, inbox: &mut impl Inbox) -> bool {
        let mut any = false;
        while let Some((id, event)) = self.carried.as_mut().and_then(|carried| carried.carriers.next_event()) {
            any = true;
            match event {
                Event::Up(path) => self.settle(id, path, inbox),
                Event::Down(error) => self.end(id, error),
            }
        }
        any
    }

    #[cold]
    fn settle(&mut self, id: LinkId, path: Path, inbox: &mut impl Inbox) {
        // A socket that has carried nothing but a few notes has room for the last.
        self.send_notes();
        let (Some(carried), Link::Tcp(link)) = (&mut self.carried, &mut self.table[id as usize]) else { return };
        let Some(lane) = &mut link.lane else { return };
        lane.path = path;
        lane.announce(id, &self.settings, inbox);
        if path == Path::Tcp {
            link.lane = None;
            carried.remove(id);
        }
    }

    fn send_notes(&mut self) -> bool {
        let Some(carried) = &mut self.carried else { return false };
        let (mut any, mut used) = (false, Vec::new());
        carried.carriers.send_notes(|id, note, payload| {
            let Link::Tcp(link) = &mut self.table[id as usize] else { return false };
            if used.last() != Some(&id) {
                used.push(id);
            }
            let head = Head { flags: note as u8, len: payload.len() as u32, ..Head::default() };
            let taken = link.put(&head, payload, &[], self.sockets.round);
            any |= taken;
            taken
        });
        for &id in &used {
            // The peer sends no frame on a path before it has had our notes about it.
            if let (Some(lane), Some(path)) = (lane(&mut self.table, id), carried.carriers.latest_path(id)) {
                lane.path = path;
            }
        }
        used.into_iter().for_each(|id| self.sent_on(id));
        any
    }

    /// Sends what the carriers have gathered or have to say, and says whether a socket took anything.
    #[inline(never)]
    pub(crate) fn flush_carried(&mut self) -> bool {
        let Some(carried) = &mut self.carried else { return false };
        carried.carriers.flush();
        let any = carried.carriers.needs_sockets() && self.send_notes();
        let Some(Carried { carriers, closing, .. }) = self.carried.as_deref_mut() else { return any };
        for id in closing.extract_if(.., |id| carriers.is_drained(*id)).collect::<Vec<_>>() {
            carriers.remove(id);
            if let Link::Tcp(link) = &mut self.table[id as usize] {
                link.draining = true;
                self.sockets.drain(id);
            }
        }
        any
    }

    /// Makes the carriers wake the worker's descriptor. False means that they have work.
    pub(crate) fn arm_carried(&mut self) -> bool {
        if self.flush_carried() {
            return false;
        }
        let Some(carried) = self.carried.as_mut().filter(|carried| carried.lanes > 0) else { return true };
        // Their descriptor stays readable until they are armed again, so it must be reported only once.
        let (token, once) = (EventData::new_u64(TOKEN.into()), EventFlags::IN | EventFlags::ONESHOT);
        carried.carriers.arm() && epoll::modify(&self.mailbox.epoll, &carried.carriers, token, once).is_ok()
    }
}

/// Counts what the carriers deliver.
struct Counting<'a, I> {
    table: &'a mut [Link],
    settings: &'a Settings,
    inbox: &'a mut I,
}

impl<I: Inbox> Inbox for Counting<'_, I> {
    fn frame(&mut self, id: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        if let Some(lane) = lane(self.table, id) {
            lane.announce(id, self.settings, self.inbox);
            lane.traffic.received(true, part.len());
        }
        self.inbox.frame(id, head, part)
    }

    fn more(&mut self, id: LinkId, part: &[u8]) -> Result<()> {
        lane(self.table, id).into_iter().for_each(|lane| lane.traffic.received(false, part.len()));
        self.inbox.more(id, part)
    }

    fn land(&mut self, _: LinkId, _: &mut dyn FnMut(&mut [u8]) -> usize) -> bool {
        false
    }
}

/// Takes the frames from a lane's socket. The engine's may follow the note that settles on TCP.
struct Notes<'a, I> {
    carriers: &'a mut Carriers,
    /// These are delivered once the socket is no longer borrowed, so that they can be counted.
    packets: Vec<Vec<u8>>,
    unannounced: Option<(PeerInfo, Vec<u8>)>,
    settings: &'a Settings,
    inbox: &'a mut I,
}

impl<I: Inbox> Inbox for Notes<'_, I> {
    fn frame(&mut self, id: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        if self.carriers.path(id) == Some(Path::Tcp) {
            announce(&mut self.unannounced, id, Path::Tcp, self.settings, self.inbox);
            return self.inbox.frame(id, head, part);
        } else if head.kind != 0 || part.len() < head.len as usize {
            return Err(Error::Malformed("a frame came by the wrong path"));
        }
        match Note::from_byte(head.flags)? {
            Note::Packet => self.packets.push(part.to_vec()),
            note => self.carriers.handle_note(id, note, part, self.inbox)?,
        }
        Ok(())
    }

    fn more(&mut self, id: LinkId, part: &[u8]) -> Result<()> {
        self.inbox.more(id, part)
    }

    fn land(&mut self, _: LinkId, _: &mut dyn FnMut(&mut [u8]) -> usize) -> bool {
        false
    }
}
