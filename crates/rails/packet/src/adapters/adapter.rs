//! One path of one worker: a device, and the links that it serves.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_base::system::random;
use selvedge_domain::Extent;
use selvedge_wire::{Head, Inbox, LinkId};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::copies::{Control, Home};
use crate::datagram::{Header, Micros, Recovery};
use crate::device::{Abilities, BATCH, Contact, Device, Report, WorkCompletion};
use crate::limits::Worth;
use crate::link::{Link, Loan, Prefix, Shared, Signal, Ticket};
use crate::memory::{Access, NicId};
use crate::nics::{Nics, PORT_DOWN, Role};
use crate::pins::Wanted;
use crate::pool::Pool;
use crate::table::Table;
use crate::udp::Udp;

/// Gathered packets leave without waiting for a poll once they hold this many bytes.
const GATHER: usize = 56 << 10;
/// The smallest MTU of InfiniBand.
const PACKET_MIN: u32 = 256;

/// What one end tells the other, so that it can connect.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Offer {
    contact: Contact,
    ticket: Ticket,
}

pub(crate) struct Adapter {
    /// Dropped before the links, so that the device has stopped when their pins end.
    shared: Shared,
    links: Table<Link>,
    len: usize,
    /// The links with something to send, to acknowledge or to wait for.
    listed: Vec<LinkId>,
    path: Path,
    nic: Option<(Arc<Nics>, NicId)>,
    abilities: Abilities,
    /// From which lengths a frame's bytes leave without a copy, if they ever do.
    lending: Option<Worth>,
    timeout: Micros,
    epoch: Instant,
    polls: u64,
    gathering: bool,
}

impl Adapter {
    pub fn new(settings: &Settings, path: Path, nic: Option<(Arc<Nics>, NicId)>) -> Result<Self> {
        let hardware = nic.as_ref().and_then(|(nics, nic)| nics.get(*nic)).cloned();
        let device: Box<dyn Device> = match &hardware {
            Some(nic) => nic.clone().open(path, Role::Frames, settings)?,
            None => Box::new(Udp::new(settings)?),
        };
        if let Some(nic) = &hardware {
            tracing::info!("{path} uses {}", nic.site().name);
        }
        let abilities = device.abilities();
        let (pool, batch) = (Pool::new(abilities.packet, hardware.map(|nic| nic as _))?, Vec::with_capacity(BATCH));
        let timeout = settings.timeout(true).min(settings.silence_timeout());
        Ok(Self {
            shared: Shared { device, pool, recovery: abilities.recovery, batch, signals: VecDeque::new(), promised: 0 },
            links: Table::default(),
            len: 0,
            listed: Vec::new(),
            path,
            nic,
            abilities,
            lending: path.has_copies().then(|| Worth::new(settings.zero_copy_threshold)),
            timeout: timeout.as_micros().try_into().unwrap_or(Micros::MAX),
            epoch: Instant::now(),
            polls: 1,
            gathering: false,
        })
    }

    pub fn path(&self) -> Path {
        self.path
    }

    pub fn nic(&self) -> Option<NicId> {
        self.nic.as_ref().map(|&(_, nic)| nic)
    }

    /// How many links it has.
    pub fn len(&self) -> usize {
        self.len
    }

    fn is_active(&self) -> bool {
        self.nic.as_ref().is_none_or(|(nics, nic)| nics.is_active(*nic))
    }

    fn now(&self) -> Micros {
        self.epoch.elapsed().as_micros() as Micros
    }

    pub fn open(&mut self, id: LinkId, peer: SocketAddr) -> Result<Offer> {
        if !self.is_active() {
            return Err(PORT_DOWN);
        }
        let ticket = Ticket { link: id.into(), secret: random()? };
        let contact = Contact { nic: self.nic().unwrap_or(0), ..self.shared.device.open(id, peer)? };
        let link = Link::new(ticket, &contact, self.abilities, self.timeout, &mut self.shared);
        self.links.insert(id, link);
        self.len += 1;
        Ok(Offer { contact, ticket })
    }

    /// Returns what the link's transfers need, if the two NICs can make any.
    pub fn connect(&mut self, id: LinkId, Offer { contact, ticket }: &Offer) -> Result<Option<Home>> {
        let link = self.links.get_mut(id).ok_or(Error::Invalid("the link is not open"))?;
        if contact.packet < PACKET_MIN {
            return Err(Error::Unreachable("the network's MTU is too small"));
        }
        link.connect(*ticket, contact);
        self.shared.device.connect(id, contact)?;
        let read = if contact.reads > 0 { self.abilities.read } else { 0 };
        let write = if contact.writes > 0 { self.abilities.write } else { 0 };
        let home = |ours| Home { path: self.path, ours, theirs: contact.nic, read, write };
        Ok(self.nic().filter(|_| read > 0).map(home))
    }

    /// Sends an empty packet, from which the peer learns that the path works.
    pub fn greet(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(id) {
            link.writer.greet(&mut self.shared.pool);
            link.burst = (0, 0);
            self.dispatch(id);
        }
    }

    /// Sends something that fails if the peer has gone, unless such a thing is under way.
    pub fn probe(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(id).filter(|link| !link.is_halted()) else { return };
        let device = &mut self.shared.device;
        if !self.abilities.is_connected && link.is_drained() {
            self.greet(id);
        } else if self.abilities.is_connected && device.is_quiet(id) && device.room(id) > 0 {
            link.broken = link.broken.or(device.probe(id).err());
            list(&mut self.listed, link);
        }
    }

    pub fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id)
    }

    pub fn shrink_window(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(id) {
            link.shrink_window(&mut self.shared);
        }
    }

    pub fn close(&mut self, id: LinkId) {
        if let Some(link) = self.links.remove(id) {
            link.close(&mut self.shared);
            self.len -= 1;
            self.listed.retain(|&listed| listed != id);
            self.shared.signals.retain(|&(link, _)| link != id);
        }
    }

    /// Sends a message about a lane, as soon as no frame is open.
    pub fn tell(&mut self, id: LinkId, control: Control) {
        let Some(link) = self.links.get_mut(id) else { return };
        if let Err(error) = link.writer.tell(control, &mut self.shared.pool) {
            self.shared.signals.push_back((id, Signal::Failed(error)));
        }
        self.dispatch(id);
    }

    #[inline]
    pub fn put(&mut self, id: LinkId, head: &Head, payload: &[u8]) -> bool {
        self.links.get_mut(id).is_some_and(|link| link.writer.put(head, payload, &mut self.shared.pool))
    }

    #[inline(always)]
    pub fn send_alone(&mut self, id: LinkId, head: &Head, payload: &[u8]) -> bool {
        let Some(link) = self.links.get_mut(id) else { return false };
        let sends = link.sends_since(self.polls);
        let is_sent = sends < self.abilities.burst && link.send_alone(head, payload, &mut self.shared);
        if is_sent {
            link.burst = (self.polls, sends + 1);
            list(&mut self.listed, link);
        }
        is_sent
    }

    /// # Safety
    /// As [`extend`](Self::extend).
    pub unsafe fn begin(&mut self, id: LinkId, head: &Head, part: &[u8], stable: bool) -> Option<usize> {
        let link = self.links.get_mut(id)?;
        let begun = link.writer.begin(head, &mut self.shared.pool);
        link.stable = stable;
        // SAFETY: the caller's promise.
        begun.then(|| unsafe { self.extend(id, part) })
    }

    /// # Safety
    /// In a stable frame, `part` must stay valid until it is reported taken, or the link is halted or closed.
    pub unsafe fn extend(&mut self, id: LinkId, part: &[u8]) -> usize {
        let Some(link) = self.links.get_mut(id) else { return 0 };
        if let Some(loan) = link.loan.take_if(|loan| loan.is_repaid()) {
            link.unreported = loan.queued;
        }
        if link.unreported > 0 {
            let taken = link.unreported.min(part.len());
            link.unreported -= taken;
            return taken;
        }
        if let (Some(worth), Some((nics, nic))) = (self.lending, &self.nic)
            && part.len() >= worth.keeping.max(1)
            && std::mem::take(&mut link.stable)
            && !link.is_halted()
        {
            let memory = Extent::host(part.as_ptr(), part.len());
            // SAFETY: the caller's promise.
            let pin = unsafe { nics.pins.any(Wanted { nic: *nic, memory, access: Access::Send, handle: None }, worth) };
            link.loan = pin.map(|pin| Loan::new(pin, memory));
        }
        let Some(loan) = &mut link.loan else { return link.writer.extend(part, &mut self.shared.pool) };
        if loan.advance(&mut link.writer, &mut self.shared.pool) {
            // Nothing can join these packets, so there is no point in gathering.
            link.burst = (0, 0);
        }
        0
    }

    /// Transmits a link's new packets, or gathers them if they are part of a burst.
    #[inline]
    pub fn dispatch(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(id) else { return };
        list(&mut self.listed, link);
        let sends = link.sends_since(self.polls);
        link.burst = (self.polls, sends.saturating_add(1));
        let gathers = sends >= self.abilities.burst && link.writer.sender.waiting() * link.writer.packet < GATHER;
        if gathers || link.is_halted() {
            self.gathering = true;
            return;
        }
        // Only retransmission needs to know when a packet left.
        let now = if self.shared.recovery == Recovery::Peer { self.epoch.elapsed().as_micros() as Micros } else { 0 };
        link.transmit(&mut self.shared, now);
    }

    /// Delivers what has come and sends what is due. Says whether anything happened.
    #[inline]
    pub fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        self.polls += 1;
        let Self { shared: Shared { device, pool, recovery, signals, .. }, links, listed, epoch, .. } = self;
        let mut clock = None;
        let mut now = || *clock.get_or_insert_with(|| epoch.elapsed().as_micros() as Micros);
        let happened = device.poll(pool, &mut |report| {
            let link = match report {
                Report::Packet(packet) => receive(links, packet, *recovery, now(), inbox, signals),
                Report::Next { link, queue, .. } => links.get_mut(link).filter(|link| link.queue == queue),
                Report::Completion(link, _) => links.get_mut(link),
            };
            let Some(link) = link else { return };
            if let Report::Completion(_, completion) = report {
                link.handle_completion(completion, &mut now);
            } else if let Report::Next { word, bytes, .. } = report
                && let Some(sequence) = link.handle_word(word)
            {
                link.receive(&Header::at(sequence), bytes, 0, inbox, signals);
            }
            list(listed, link);
        });
        self.flush();
        happened
    }

    /// Sends what has been gathered, and whatever else is due.
    #[inline]
    pub fn flush(&mut self) {
        self.gathering = false;
        if self.listed.is_empty() {
            return;
        }
        let now = self.now();
        // Links that share a send queue take turns at being first.
        self.listed.rotate_left(1);
        self.listed.retain(|&id| {
            self.links.get_mut(id).is_some_and(|link| {
                link.listed = link.tend(&mut self.shared, now);
                link.listed
            })
        });
    }

    /// Does what is due now and then. The links of a port that has gone down need not wait for their time-outs.
    pub fn look(&mut self) {
        self.shared.device.tidy();
        if !self.is_active() {
            for link in self.links.values_mut().filter(|link| !link.is_halted()) {
                link.handle_completion(WorkCompletion::Broken(PORT_DOWN), || 0);
                list(&mut self.listed, link);
            }
        }
    }

    pub fn is_gathering(&self) -> bool {
        self.gathering
    }

    /// Takes a packet that came through the socket.
    pub fn receive_spilled(&mut self, packet: &[u8], inbox: &mut dyn Inbox) {
        let now = self.now();
        receive(&mut self.links, packet, Recovery::Device, now, inbox, &mut self.shared.signals);
    }

    pub fn halt(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(id) {
            link.halt(&mut self.shared);
        }
    }

    pub fn spill(&mut self, id: LinkId, send: impl FnMut(&[u8]) -> bool) {
        if let Some(link) = self.links.get_mut(id) {
            link.spill(&mut self.shared.pool, send);
        }
    }

    pub fn next_signal(&mut self) -> Option<(LinkId, Signal)> {
        self.shared.signals.pop_front()
    }

    /// Prepares for sleep. False means that there is something to poll for.
    pub fn arm(&mut self) -> bool {
        self.flush();
        self.shared.device.arm() && self.shared.signals.is_empty()
    }

    /// Whether a packet could come that would wake nobody.
    pub fn needs_naps(&self) -> bool {
        self.len > 0 && self.descriptor().is_none()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let links = self.listed.iter().filter_map(|&id| self.links.get(id));
        let first = links.filter_map(|link| link.deadline(&self.shared)).min()?;
        self.epoch.checked_add(Duration::from_micros(first))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.shared.device.descriptor()
    }
}

#[inline]
fn list(listed: &mut Vec<LinkId>, link: &mut Link) {
    if !std::mem::replace(&mut link.listed, true) {
        listed.push(link.ours.link.get());
    }
}

/// Gives a packet to the link whose ticket it has, if there is one.
#[inline]
pub(super) fn receive<'a>(
    links: &'a mut Table<Link>,
    packet: &[u8],
    recovery: Recovery,
    now: Micros,
    inbox: &mut dyn Inbox,
    signals: &mut VecDeque<(LinkId, Signal)>,
) -> Option<&'a mut Link> {
    let (Prefix { ticket, header }, payload) = Prefix::ref_from_prefix(packet).ok()?;
    let link = links.get_mut(ticket.link.get()).filter(|link| link.ours == *ticket)?;
    if recovery == Recovery::Peer {
        link.writer.sender.handle_packet(header, payload, now);
    }
    link.receive(header, payload, now, inbox, signals);
    Some(link)
}
