//! One path of one worker: a device, and the links that it serves.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::datagram::{Micros, Recovery};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_base::system::random;
use selvedge_domain::{Extent, NicPin};
use selvedge_wire::{Head, INLINE_MAX, Inbox, Limits, LinkId, Transfer};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::device::{Abilities, BATCH, Contact, Report};
use crate::direct::{Copying, Loan};
use crate::framing::{Prefix, Ticket};
use crate::link::{Link, Shared, Signal};
use crate::pool::Pool;
use crate::udp::Udp;
use crate::verbs::{self, Access, Domain};
use crate::{find, place, take};

/// Gathered packets leave without waiting for a poll once they hold this many bytes.
const GATHER: usize = 56 << 10;
/// The smallest MTU of InfiniBand.
const PACKET_MIN: u32 = 256;
/// Below this size, copying is taken to be cheaper than registering.
const WORTH_REGISTERING: usize = 256 << 10;

/// The sizes at which a link on `path` changes protocol.
pub fn limits(settings: &Settings, path: Path) -> Limits {
    let registered = |threshold: Option<usize>| match path {
        Path::Rc | Path::Efa => threshold.unwrap_or(WORTH_REGISTERING),
        _ => usize::MAX,
    };
    Limits {
        inline: settings.inline_limit.min(INLINE_MAX),
        zero_copy: registered(settings.zero_copy_threshold),
        rendezvous: settings.rendezvous_threshold.unwrap_or(WORTH_REGISTERING),
        direct: registered(settings.direct_threshold),
        local: false,
    }
}

/// What one end tells the other, so that it can connect.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Offer {
    contact: Contact,
    ticket: Ticket,
}

pub(crate) struct Adapter {
    /// Dropped before the links, so that the device has stopped when their registrations end.
    shared: Shared,
    links: Vec<Option<Link>>,
    /// The links with something to send, to acknowledge or to wait for.
    listed: Vec<LinkId>,
    abilities: Abilities,
    zero_copy: usize,
    timeout: Micros,
    epoch: Instant,
    polls: u64,
    gathering: bool,
    /// A registration has failed, and the log has said so.
    warned: bool,
}

impl Adapter {
    pub fn new(settings: &Settings, path: Path) -> Result<Self> {
        let device = if path == Path::Udp { Box::new(Udp::new(settings)?) } else { verbs::open(settings, path)? };
        let abilities = device.abilities();
        let pool = Pool::new(abilities.packet, abilities.domain.clone())?;
        let batch = Vec::with_capacity(BATCH);
        Ok(Self {
            shared: Shared { device, pool, recovery: abilities.recovery, batch, signals: Vec::new() },
            links: Vec::new(),
            listed: Vec::new(),
            abilities,
            zero_copy: limits(settings, path).zero_copy.max(1),
            timeout: settings
                .timeout(true)
                .min(settings.silence_timeout())
                .as_micros()
                .try_into()
                .unwrap_or(Micros::MAX),
            epoch: Instant::now(),
            polls: 1,
            gathering: false,
            warned: false,
        })
    }

    fn now(&self) -> Micros {
        self.epoch.elapsed().as_micros() as Micros
    }

    pub fn open(&mut self, id: LinkId, peer: SocketAddr) -> Result<Offer> {
        let ticket = Ticket { link: id.into(), secret: random()? };
        let contact = self.shared.device.open(id, peer)?;
        place(&mut self.links, id, Link::new(ticket, self.shared.recovery, contact.packet as usize, self.timeout));
        Ok(Offer { contact, ticket })
    }

    pub fn connect(&mut self, id: LinkId, offer: &Offer) -> Result<()> {
        let link = find(&mut self.links, id).ok_or(Error::Invalid("the link is not open"))?;
        if offer.contact.packet < PACKET_MIN {
            return Err(Error::Unreachable("the network's MTU is too small"));
        }
        link.theirs = offer.ticket;
        link.writer.packet = link.writer.packet.min(offer.contact.packet as usize);
        (link.peer_reads, link.peer_writes) = (offer.contact.reads > 0, offer.contact.writes > 0);
        self.shared.device.connect(id, &offer.contact)
    }

    /// Sends an empty packet, from which the peer learns that the path works.
    pub fn greet(&mut self, id: LinkId) {
        if let Some(link) = find(&mut self.links, id) {
            link.writer.greet(&mut self.shared.pool);
            self.dispatch(id);
        }
    }

    pub fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        find(&mut self.links, id)
    }

    pub fn close(&mut self, id: LinkId) {
        if let Some(link) = take(&mut self.links, id) {
            link.close(&mut self.shared);
            self.listed.retain(|&listed| listed != id);
            self.shared.signals.retain(|&(link, _)| link != id);
        }
    }

    #[inline]
    pub fn put(&mut self, id: LinkId, head: &Head, parts: [&[u8]; 2]) -> bool {
        let taken = find(&mut self.links, id).is_some_and(|link| link.writer.put(head, parts, &mut self.shared.pool));
        if taken {
            self.dispatch(id);
        }
        taken
    }

    /// # Safety
    /// As [`extend`](Self::extend).
    pub unsafe fn begin(&mut self, id: LinkId, head: &Head, part: &[u8], stable: bool) -> Option<usize> {
        let link = find(&mut self.links, id)?;
        let begun = link.writer.begin(head, &mut self.shared.pool);
        link.stable = stable;
        // SAFETY: the caller's promise.
        begun.then(|| unsafe { self.extend(id, part) })
    }

    /// # Safety
    /// In a stable frame, `part` must stay valid until it is reported taken, or the link is halted or closed.
    pub unsafe fn extend(&mut self, id: LinkId, part: &[u8]) -> usize {
        let Some(link) = find(&mut self.links, id) else { return 0 };
        if let Some(loan) = link.loan.take_if(|loan| loan.is_repaid()) {
            link.unreported = loan.queued;
        }
        if link.unreported > 0 {
            let taken = link.unreported.min(part.len());
            link.unreported -= taken;
            return taken;
        }
        let lendable = part.len() >= self.zero_copy && link.stable && link.loan.is_none() && !link.is_halted();
        if let Some(domain) = self.abilities.domain.as_ref().filter(|_| lendable) {
            // SAFETY: the caller's promise.
            link.loan = registered(unsafe { Loan::new(domain, part) }, &mut self.warned);
        }
        let Some(loan) = &mut link.loan else {
            let taken = link.writer.extend(part, &mut self.shared.pool);
            self.dispatch(id);
            return taken;
        };
        if loan.advance(&mut link.writer, &mut self.shared.pool) {
            // Nothing can join these packets, so there is no point in gathering.
            link.burst = (0, 0);
        }
        self.dispatch(id);
        0
    }

    /// Transmits a link's new packets, or gathers them if they are part of a burst.
    #[inline]
    fn dispatch(&mut self, id: LinkId) {
        let Some(link) = find(&mut self.links, id) else { return };
        list(&mut self.listed, link);
        let sends = if link.burst.0 == self.polls { link.burst.1 } else { 0 };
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

    /// The domain, if both ends' devices can make the transfer.
    fn domain_for(&mut self, id: LinkId, transfer: Transfer) -> Option<Arc<Domain>> {
        let link = find(&mut self.links, id).filter(|link| !link.is_halted())?;
        let theirs = if transfer == Transfer::FromRegion { link.peer_writes } else { link.peer_reads };
        self.abilities.domain.clone().filter(|_| theirs && self.abilities.longest(transfer) > 0)
    }

    /// # Safety
    /// `memory` must stay valid until it is concealed, or the link is halted or closed.
    pub unsafe fn offer(&mut self, id: LinkId, memory: Extent, writable: bool) -> Option<u64> {
        let (transfer, access) =
            if writable { (Transfer::FromRegion, Access::PeerFills) } else { (Transfer::Message, Access::PeerReads) };
        let domain = self.domain_for(id, transfer).filter(|_| memory.len > 0)?;
        // SAFETY: the caller's promise.
        let memory = registered(unsafe { domain.register(memory, access) }, &mut self.warned)?;
        let handle = memory.handle();
        find(&mut self.links, id)?.exposed.push(memory);
        Some(handle)
    }

    pub fn conceal(&mut self, id: LinkId, handle: u64) {
        if let Some(link) = find(&mut self.links, id) {
            link.exposed.retain(|memory| memory.handle() != handle);
        }
    }

    /// # Safety
    /// `memory` must stay valid until the transfer is over, its NIC pin is ended, or the link is halted or closed.
    pub unsafe fn start_transfer(
        &mut self,
        id: LinkId,
        transfer: Transfer,
        memory: Extent,
        handle: u64,
    ) -> Option<Weak<dyn NicPin>> {
        let domain = self.domain_for(id, transfer).filter(|_| memory.len > 0)?;
        let place = &mut find(&mut self.links, id)?.copies[transfer as usize];
        // The engine has lost interest in an earlier one, whose pieces must not count for this.
        place.take_if(|copy| copy.in_flight == 0);
        if place.is_some() {
            return None;
        }
        // SAFETY: the caller's promise.
        *place = registered(unsafe { Copying::new(&domain, transfer, memory, handle) }, &mut self.warned);
        place.as_ref().map(Copying::nic_pin)
    }

    pub fn poll_transfer(&mut self, id: LinkId, transfer: Transfer) -> Poll<Option<usize>> {
        let Some(link) = find(&mut self.links, id) else { return Poll::Ready(None) };
        let Some(copy) = &mut link.copies[transfer as usize] else { return Poll::Ready(None) };
        let advanced = copy.advance(id, &mut *self.shared.device, self.abilities.longest(transfer));
        link.broken = link.broken.or(advanced.err());
        let outcome = advanced.unwrap_or(Poll::Pending);
        link.copies[transfer as usize].take_if(|_| outcome.is_ready());
        list(&mut self.listed, link);
        outcome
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
                Report::Outcome(id, _) => find(links, id),
            };
            let Some(link) = link else { return };
            if let Report::Outcome(_, outcome) = report {
                link.handle_outcome(outcome, &mut now);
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
            find(&mut self.links, id).is_some_and(|link| {
                link.listed = link.tend(&mut self.shared, now);
                link.listed
            })
        });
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
        if let Some(link) = find(&mut self.links, id) {
            link.halt(&mut self.shared);
        }
    }

    pub fn spill(&mut self, id: LinkId, send: impl FnMut(&[u8]) -> bool) {
        if let Some(link) = find(&mut self.links, id) {
            link.spill(&mut self.shared.pool, send);
        }
    }

    pub fn next_signal(&mut self) -> Option<(LinkId, Signal)> {
        self.shared.signals.pop()
    }

    /// Prepares for sleep. False means that there is something to poll for.
    pub fn arm(&mut self) -> bool {
        self.flush();
        self.shared.device.arm() && self.shared.signals.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let links = self.listed.iter().filter_map(|&id| self.links[id as usize].as_ref());
        let first = links.filter_map(|link| link.deadline(&self.shared)).min()?;
        self.epoch.checked_add(Duration::from_micros(first))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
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
fn receive<'a>(
    links: &'a mut [Option<Link>],
    packet: &[u8],
    recovery: Recovery,
    now: Micros,
    inbox: &mut dyn Inbox,
    signals: &mut Vec<(LinkId, Signal)>,
) -> Option<&'a mut Link> {
    let (Prefix { ticket, header }, payload) = Prefix::ref_from_prefix(packet).ok()?;
    let link = find(links, ticket.link.get()).filter(|link| link.ours == *ticket)?;
    if recovery == Recovery::Peer {
        link.writer.sender.handle_packet(header, payload, now);
    }
    if let Err(error) = link.receive(header, payload, now, inbox) {
        signals.push((ticket.link.get(), Signal::Failed(error)));
    }
    Some(link)
}

/// Memory that cannot be registered is copied, and the log says so once.
fn registered<T>(attempt: Result<T>, warned: &mut bool) -> Option<T> {
    if let Err(error) = &attempt
        && !std::mem::replace(warned, true)
    {
        selvedge_base::fault!("large messages are being copied: {error}");
    }
    attempt.ok()
}
