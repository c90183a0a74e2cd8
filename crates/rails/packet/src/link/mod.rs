//! One link of an adapter.

mod framing;
mod head;
mod loan;
mod window;

use std::collections::VecDeque;

use selvedge_base::error::Error;
use selvedge_wire::{Head, Inbox, LinkId};
use zerocopy::IntoBytes;

use crate::copies::Control;
use crate::datagram::{Header, Micros, NotKept, Receiver, Recovery, Verdict, Watchdog};
use crate::device::{Abilities, BATCH, Contact, Device, Packet, WorkCompletion};
use crate::pool::Pool;
use framing::{PREFIX_LEN, Reader, Writer};
pub(crate) use framing::{Prefix, Ticket};
pub(crate) use loan::Loan;
use window::Window;

/// What a link needs from whoever has its socket.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Signal {
    /// Ask the peer whether it runs.
    Ask,
    /// The device gave the link up, and it has been halted.
    Broken(Error),
    /// The link is over.
    Failed(Error),
    /// The peer has said something about a lane.
    Control(Control),
}

/// What links share.
pub(crate) struct Shared {
    pub device: Box<dyn Device>,
    pub pool: Pool,
    pub recovery: Recovery,
    /// Space for the packets of one call to the device.
    pub batch: Vec<Packet>,
    pub signals: VecDeque<(LinkId, Signal)>,
    /// The receive buffers that all windows come to.
    pub promised: usize,
}

pub(crate) struct Link {
    id: LinkId,
    pub ours: Ticket,
    theirs: Ticket,
    /// Our queue's number.
    pub queue: u32,
    /// Only a connection has one.
    window: Option<Window>,
    /// Only the device can tell of a death or a delivery, so it must report on every packet.
    lacks_socket: bool,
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
    /// It is on the adapter's list of links to tend.
    pub listed: bool,
    /// The poll after which it last sent, and how many times it has since.
    pub burst: (u64, u32),
}

impl Link {
    pub fn new(ours: Ticket, contact: &Contact, abilities: Abilities, timeout: Micros, shared: &mut Shared) -> Self {
        let window = abilities.is_connected.then(|| Window::new(contact.window));
        if let Some(window) = &window {
            // Beyond the most buffers, windows overlap. That stalls a peer only if many send at once.
            shared.promised += window.buffers();
            shared.device.stock(shared.promised);
        }
        Self {
            id: ours.link.get(),
            ours,
            theirs: Ticket::default(),
            queue: contact.queue,
            writer: Writer::new(
                abilities.recovery,
                contact.packet as usize,
                if window.is_some() { 0 } else { PREFIX_LEN },
            ),
            window,
            lacks_socket: false,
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
            listed: false,
            burst: (0, 0),
        }
    }

    pub fn connect(&mut self, theirs: Ticket, contact: &Contact) {
        self.theirs = theirs;
        self.writer.packet = self.writer.packet.min(contact.packet as usize);
        if let Some(window) = &mut self.window {
            window.open(contact.window);
        }
    }

    /// Takes the word beside a packet of a connection, and returns the packet's place if it has one.
    #[inline]
    pub fn handle_word(&mut self, word: u32) -> Option<u32> {
        self.window.as_mut()?.receive(word)
    }

    /// Takes a packet. An error is signalled once, and nothing is delivered after it.
    #[inline]
    pub fn receive(
        &mut self,
        header: &Header,
        payload: &[u8],
        now: Micros,
        inbox: &mut dyn Inbox,
        signals: &mut VecDeque<(LinkId, Signal)>,
    ) {
        if self.failed {
            return;
        }
        self.heard = true;
        let mut result = Ok(());
        let deliver = |payload: &[u8]| result = result.and_then(|()| self.reader.read(self.id, payload, inbox));
        let placed = self.receiver.handle_packet(header, payload, now, deliver);
        let placed = placed.map_err(|reason| match reason {
            NotKept::TooFarAhead => Error::Malformed("a packet lies outside the window"),
            NotKept::OutOfMemory => Error::OutOfMemory,
        });
        if !self.reader.controls.is_empty() {
            signals.extend(self.reader.controls.drain(..).map(|control| (self.id, Signal::Control(control))));
        }
        if let Err(error) = result.and(placed) {
            self.failed = true;
            signals.push_back((self.id, Signal::Failed(error)));
        }
    }

    #[inline]
    pub fn handle_completion(&mut self, completion: WorkCompletion, now: impl FnOnce() -> Micros) {
        self.watchdog.reset();
        match completion {
            WorkCompletion::Delivered(sequence) => self.writer.sender.handle_delivery(sequence),
            WorkCompletion::Refused(sequence) => self.writer.sender.handle_refusal(sequence, now()),
            WorkCompletion::Copied(_) | WorkCompletion::Denied(_) | WorkCompletion::Reached => {}
            WorkCompletion::Broken(error) => self.broken = self.broken.or(Some(error)),
        }
    }

    /// Hands the device every packet that may leave now.
    #[inline]
    pub fn transmit(&mut self, shared: &mut Shared, now: Micros) {
        while self.writer.sender.can_transmit() && !self.is_halted() && self.broken.is_none() {
            let room = shared.device.room(self.id).min(self.window.as_ref().map_or(BATCH, |it| it.room().min(BATCH)));
            shared.batch.clear();
            while shared.batch.len() < room
                && let Some((header, &mut packet)) = self.writer.sender.poll_transmit(now)
            {
                shared.batch.push(self.address(packet, header, &mut shared.pool));
            }
            if shared.batch.is_empty() {
                return;
            }
            self.broken = shared.device.send(self.id, &shared.batch, &mut shared.pool).err();
        }
    }

    /// As [`Adapters::send_alone`](crate::Adapters::send_alone).
    #[inline(always)]
    pub fn send_alone(&mut self, head: &Head, payload: &[u8], shared: &mut Shared) -> bool {
        let is_open = self.writer.sender.is_clear() && !self.is_halted() && self.broken.is_none();
        if is_open
            && self.window.as_ref().is_none_or(|window| window.room() > 0)
            && shared.device.room(self.id) > 0
            && let Some(packet) = self.writer.pack_alone(head, payload, &mut shared.pool)
        {
            let header = self.writer.sender.push_transmitted(packet);
            let packet = self.address(packet, header, &mut shared.pool);
            if let Err(error) = shared.device.send(self.id, &[packet], &mut shared.pool) {
                self.broken = Some(error);
            }
            return true;
        }
        false
    }

    /// Makes a packet ready for the device.
    #[inline(always)]
    fn address(&mut self, packet: Packet, mut header: Header, pool: &mut Pool) -> Packet {
        let mut packet = Packet { sequence: header.sequence(), is_awaited: self.lacks_socket, ..packet };
        if let Some(window) = &mut self.window {
            packet.word = window.send();
            packet.wake |= window.room() == 0;
        } else {
            self.receiver.stamp(&mut header);
            pool.bytes(packet.slot)[..PREFIX_LEN].copy_from_slice(Prefix { ticket: self.theirs, header }.as_bytes());
        }
        packet
    }

    /// How many times it has sent since the poll with this number.
    #[inline]
    pub fn sends_since(&self, poll: u64) -> u32 {
        if self.burst.0 == poll { self.burst.1 } else { 0 }
    }

    /// Sends a packet that only says what has arrived, or how much more may come.
    fn acknowledge(&mut self, shared: &mut Shared) {
        let Some(slot) = (shared.device.room(self.id) > 0).then(|| shared.pool.take()).flatten() else { return };
        let mut packet = Packet { slot, len: 0, lent: None, sequence: 0, word: 0, wake: true, is_awaited: false };
        if let Some(window) = &mut self.window {
            (packet.word, packet.sequence) = window.send_alone();
        } else {
            let (header, arrived) = self.receiver.acknowledge();
            let (prefix, payload) = shared.pool.bytes(slot).split_at_mut(PREFIX_LEN);
            prefix.copy_from_slice(Prefix { ticket: self.theirs, header }.as_bytes());
            payload[..arrived.len()].copy_from_slice(&arrived);
            packet.len = (PREFIX_LEN + arrived.len()) as u32;
        }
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
        if let Some(window) = &mut self.window {
            window.grow(|more| {
                let is_stocked = shared.device.stock(shared.promised + more);
                shared.promised += if is_stocked { more } else { 0 };
                is_stocked
            });
        }
        let has_controls = !self.writer.put_controls(&mut shared.pool);
        self.transmit(shared, now);
        if self.broken.is_none() && self.acknowledgement_due(shared).is_some_and(|due| due <= now) {
            self.acknowledge(shared);
        }
        if let Some(error) = self.broken {
            self.halt(shared);
            shared.signals.push_back((self.id, Signal::Broken(error)));
            return false;
        }
        let sender = &self.writer.sender;
        let sending = sender.waiting() > 0 || !(sender.is_empty() || shared.device.is_quiet(self.id));
        if !sending {
            self.watchdog.reset();
            return has_controls || self.acknowledgement_due(shared).is_some();
        }
        match self.watchdog.poll(now) {
            Verdict::Wait => {}
            Verdict::Ask => shared.signals.push_back((self.id, Signal::Ask)),
            Verdict::Silent => shared.signals.push_back((self.id, Signal::Failed(Error::NetworkSilent))),
        }
        true
    }

    fn acknowledgement_due(&self, shared: &Shared) -> Option<Micros> {
        match &self.window {
            Some(window) => window.is_due().then_some(0),
            None => self.receiver.deadline().filter(|_| shared.recovery == Recovery::Peer),
        }
    }

    pub fn shrink_window(&mut self, shared: &mut Shared) {
        shared.promised -= self.window.as_mut().map_or(0, Window::shrink);
    }

    pub fn do_without_socket(&mut self) {
        self.lacks_socket = true;
        self.watchdog.forget_question();
    }

    /// Copies the rest of the open frame. Returns whether the device may still read some of it.
    pub fn stop_lending(&mut self) -> bool {
        self.stable = false;
        self.loan.as_ref().is_some_and(|loan| !loan.is_repaid())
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
        self.unreported += self.end_loan();
    }

    /// Returns how much of it is in packets. Only a connection withdraws those, and others fail without their pin.
    fn end_loan(&mut self) -> usize {
        let Some(loan) = self.loan.take() else { return 0 };
        if self.window.is_none() && !loan.is_repaid() {
            selvedge_domain::NicPin::end(loan.pin());
        }
        loan.queued
    }

    fn copy_unconfirmed(&mut self, pool: &mut Pool) -> VecDeque<Vec<u8>> {
        let mut copies = VecDeque::new();
        for (header, packet) in self.writer.sender.abandon() {
            if let Some(header) = header {
                let lent = packet.lent.zip(self.loan.as_ref()).map_or(&[][..], |(span, loan)| {
                    let start = std::ptr::with_exposed_provenance(loan.pin().start_of(span));
                    // SAFETY: the loan lasts until its packets have arrived or been copied here.
                    unsafe { std::slice::from_raw_parts(start, span.len as usize) }
                });
                let own = &pool.bytes(packet.slot)[self.writer.prefix..packet.len as usize];
                copies.push_back([Prefix { ticket: self.theirs, header }.as_bytes(), own, lent].concat());
            }
            pool.release(packet.slot);
        }
        copies
    }

    /// Offers the packets of a halted link to `send` until it refuses one.
    pub fn spill(&mut self, pool: &mut Pool, mut send: impl FnMut(&[u8]) -> bool) {
        self.writer.put_controls(pool);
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
            // Without a socket, nothing else would tell a peer that is closing that its goodbye has come.
            if self.lacks_socket && self.window.is_none() && self.acknowledgement_due(shared).is_some() {
                self.acknowledge(shared);
            }
            shared.device.close(self.id, &mut shared.pool);
        }
        self.end_loan();
        shared.promised -= self.window.as_ref().map_or(0, Window::buffers);
        for (_, packet) in self.writer.sender.abandon() {
            shared.pool.release(packet.slot);
        }
    }
}
