//! One link of an adapter.

use std::collections::VecDeque;

use crate::datagram::{Header, Micros, NotKept, Receiver, Recovery, Verdict, Watchdog};
use selvedge_base::error::{Error, Result};
use selvedge_wire::{Inbox, LinkId, Transfer};
use zerocopy::IntoBytes;

use crate::device::{BATCH, Device, Outcome, Packet};
use crate::direct::{Copying, Loan};
use crate::framing::{PREFIX_LEN, Prefix, Reader, Ticket, Writer};
use crate::pool::Pool;
use crate::verbs::Registration;

/// What a link needs from whoever has its socket.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Signal {
    /// Ask the peer whether it runs.
    Ask,
    /// The device gave the link up, and it has been halted.
    Broken(Error),
    /// The link is over.
    Failed(Error),
}

/// What links share.
pub(crate) struct Shared {
    pub device: Box<dyn Device>,
    pub pool: Pool,
    pub recovery: Recovery,
    /// Space for the packets of one call to the device.
    pub batch: Vec<Packet>,
    pub signals: Vec<(LinkId, Signal)>,
}

pub(crate) struct Link {
    id: LinkId,
    pub ours: Ticket,
    pub theirs: Ticket,
    pub writer: Writer,
    receiver: Receiver,
    reader: Reader,
    pub watchdog: Watchdog,
    /// A packet has come.
    pub heard: bool,
    failed: bool,
    /// Why the device gave up, until the link is halted.
    pub broken: Option<Error>,
    /// Once the link is halted, its packets wait here to leave through the socket.
    spilled: Option<VecDeque<Vec<u8>>>,
    /// The open frame's bytes may be used after the call that offers them.
    pub stable: bool,
    pub loan: Option<Loan>,
    /// Bytes of an ended loan that the engine does not know are taken.
    pub unreported: usize,
    /// By the kind of transfer.
    pub copies: [Option<Copying>; Transfer::KINDS],
    pub peer_reads: bool,
    pub peer_writes: bool,
    pub exposed: Vec<Registration>,
    /// It is on the adapter's list of links to tend.
    pub listed: bool,
    /// The poll after which it last sent, and how many times it has since.
    pub burst: (u64, u32),
}

impl Link {
    pub fn new(ours: Ticket, recovery: Recovery, packet: usize, timeout: Micros) -> Self {
        Self {
            id: ours.link.get(),
            ours,
            theirs: Ticket::default(),
            writer: Writer::new(recovery, packet),
            receiver: Receiver::new(0),
            reader: Reader::default(),
            watchdog: Watchdog::new(timeout),
            heard: false,
            failed: false,
            broken: None,
            spilled: None,
            stable: false,
            loan: None,
            unreported: 0,
            copies: Default::default(),
            peer_reads: false,
            peer_writes: false,
            exposed: Vec::new(),
            listed: false,
            burst: (0, 0),
        }
    }

    /// Takes a packet. An error comes once, and nothing is delivered after it.
    #[inline]
    pub fn receive(&mut self, header: &Header, payload: &[u8], now: Micros, inbox: &mut dyn Inbox) -> Result<()> {
        if self.failed {
            return Ok(());
        }
        self.heard = true;
        let mut result = Ok(());
        let deliver = |payload: &[u8]| result = result.and_then(|()| self.reader.read(self.id, payload, inbox));
        let placed = self.receiver.handle_packet(header, payload, now, deliver);
        let placed = placed.map_err(|reason| match reason {
            NotKept::TooFarAhead => Error::Malformed("a packet lies outside the window"),
            NotKept::OutOfMemory => Error::OutOfMemory,
        });
        result.and(placed).inspect_err(|_| self.failed = true)
    }

    #[inline]
    pub fn handle_outcome(&mut self, outcome: Outcome, now: impl FnOnce() -> Micros) {
        self.watchdog.reset();
        match outcome {
            Outcome::Delivered(sequence) => self.writer.sender.handle_delivery(sequence),
            Outcome::Refused(sequence) => self.writer.sender.handle_refusal(sequence, now()),
            Outcome::Copied(transfer) => self.copies[transfer as usize].iter_mut().for_each(|it| it.in_flight -= 1),
            Outcome::Broken(error) => self.broken = self.broken.or(Some(error)),
        }
    }

    /// Hands the device every packet that may leave now.
    #[inline]
    pub fn transmit(&mut self, shared: &mut Shared, now: Micros) {
        while self.writer.sender.can_transmit() && !self.is_halted() && self.broken.is_none() {
            let room = shared.device.room(self.id).min(BATCH);
            shared.batch.clear();
            while shared.batch.len() < room
                && let Some((mut header, packet)) = self.writer.sender.poll_transmit(now)
            {
                self.receiver.stamp(&mut header);
                let prefix = Prefix { ticket: self.theirs, header };
                shared.pool.bytes(packet.slot)[..PREFIX_LEN].copy_from_slice(prefix.as_bytes());
                shared.batch.push(Packet { sequence: header.sequence(), ..*packet });
            }
            if shared.batch.is_empty() {
                return;
            }
            self.broken = shared.device.send(self.id, &shared.batch, &mut shared.pool).err();
        }
    }

    fn acknowledge(&mut self, shared: &mut Shared) {
        let Some(slot) = (shared.device.room(self.id) > 0).then(|| shared.pool.take()).flatten() else { return };
        let (header, arrived) = self.receiver.acknowledge();
        let (prefix, payload) = shared.pool.bytes(slot).split_at_mut(PREFIX_LEN);
        prefix.copy_from_slice(Prefix { ticket: self.theirs, header }.as_bytes());
        payload[..arrived.len()].copy_from_slice(&arrived);
        let packet = Packet { slot, len: (PREFIX_LEN + arrived.len()) as u32, lent: None, sequence: 0, wake: true };
        self.broken = shared.device.send(self.id, &[packet], &mut shared.pool).err();
        shared.pool.release(slot);
    }

    /// Does whatever is due, and says whether the link has to be tended again.
    pub fn tend(&mut self, shared: &mut Shared, now: Micros) -> bool {
        if self.is_halted() {
            return false;
        }
        while let Some(packet) = self.writer.sender.poll_arrived() {
            shared.pool.release(packet.slot);
            self.watchdog.reset();
            if let (Some(loan), Some(lent)) = (&mut self.loan, packet.lent) {
                loan.arrived += lent.len as usize;
            }
        }
        self.writer.sender.handle_timeout(now);
        self.transmit(shared, now);
        if self.broken.is_none() && self.acknowledgement_due(shared).is_some_and(|due| due <= now) {
            self.acknowledge(shared);
        }
        if let Some(error) = self.broken {
            self.halt(shared);
            shared.signals.push((self.id, Signal::Broken(error)));
            return false;
        }
        let sender = &self.writer.sender;
        let sending = sender.waiting() > 0 || !(sender.is_empty() || shared.device.is_quiet(self.id));
        if !sending && self.copies.iter().flatten().all(|copy| copy.in_flight == 0) {
            self.watchdog.reset();
            return self.acknowledgement_due(shared).is_some();
        }
        match self.watchdog.poll(now) {
            Verdict::Wait => {}
            Verdict::Ask => shared.signals.push((self.id, Signal::Ask)),
            Verdict::Silent => shared.signals.push((self.id, Signal::Failed(Error::NetworkSilent))),
        }
        true
    }

    fn acknowledgement_due(&self, shared: &Shared) -> Option<Micros> {
        self.receiver.deadline().filter(|_| shared.recovery == Recovery::Peer)
    }

    /// When the link has to be tended even if the device reports nothing.
    pub fn deadline(&self, shared: &Shared) -> Option<Micros> {
        let acknowledgement = self.acknowledgement_due(shared).filter(|_| shared.device.room(self.id) > 0);
        let deadlines = [self.writer.sender.deadline(), acknowledgement, self.watchdog.deadline()];
        deadlines.into_iter().flatten().min().filter(|_| !self.is_halted())
    }

    #[inline]
    pub fn is_halted(&self) -> bool {
        self.spilled.is_some()
    }

    /// Takes the link off the device, which then touches none of the user's memory. Whatever may not have arrived,
    /// and whatever is sent later, leaves through [`spill`](Self::spill).
    pub fn halt(&mut self, shared: &mut Shared) {
        if self.is_halted() {
            return;
        }
        shared.device.close(self.id, &mut shared.pool);
        self.spilled = Some(self.copy_unconfirmed(&mut shared.pool));
        self.unreported += self.loan.take().map_or(0, |loan| loan.queued);
        self.copies = Default::default();
        self.exposed.clear();
    }

    fn copy_unconfirmed(&mut self, pool: &mut Pool) -> VecDeque<Vec<u8>> {
        let mut copies = VecDeque::new();
        for (header, packet) in self.writer.sender.abandon() {
            if let Some(header) = header {
                let lent = packet.lent.map_or(&[][..], |span| {
                    let start = std::ptr::with_exposed_provenance(span.address as usize);
                    // SAFETY: the loan lasts until its packets have arrived or been copied here.
                    unsafe { std::slice::from_raw_parts(start, span.len as usize) }
                });
                let own = &pool.bytes(packet.slot)[PREFIX_LEN..packet.len as usize];
                copies.push_back([Prefix { ticket: self.theirs, header }.as_bytes(), own, lent].concat());
            }
            pool.release(packet.slot);
        }
        copies
    }

    /// Offers the packets of a halted link to `send` until it refuses one.
    pub fn spill(&mut self, pool: &mut Pool, mut send: impl FnMut(&[u8]) -> bool) {
        while let Some(spilled) = &mut self.spilled {
            match spilled.front() {
                Some(packet) if send(packet) => drop(spilled.pop_front()),
                None if !self.writer.sender.is_empty() => self.spilled = Some(self.copy_unconfirmed(pool)),
                _ => return,
            }
        }
    }

    /// Whether every packet has arrived or has been spilled.
    pub fn is_drained(&self) -> bool {
        self.writer.sender.is_empty() && self.spilled.as_ref().is_none_or(VecDeque::is_empty)
    }

    /// Drops the link's packets.
    pub fn close(mut self, shared: &mut Shared) {
        if !self.is_halted() {
            shared.device.close(self.id, &mut shared.pool);
        }
        for (_, packet) in self.writer.sender.abandon() {
            shared.pool.release(packet.slot);
        }
    }
}
