//! Links through shared memory.
//!
//! A pair shares one sealed `memfd` with a ring for each direction, and keeps one Unix socket. The socket wakes a
//! sleeper, and its hang-up is the death notice. Each worker also has a doorbell that all its local peers map.

mod direct;
mod doorbell;
mod mapping;
mod ring;
mod stores;
mod tuner;
mod window;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::io::Errno;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::process::Descriptor;
use selvedge_wire::{Head, Inbox, LinkId, Pulled};

pub use direct::{allow_ptrace, direct_copy_allowed};
pub use doorbell::{BELLS, Doorbell, HOUSEKEEPING, SOCKETS};
use mapping::{Mapping, PAGE};
#[cfg(fuzzing)]
pub use ring::fuzz::RING;
use ring::{Consumer, Producer};
pub use ring::{INLINE, SLOTS_MAX};
use tuner::{Tuner, Way};

use crate::{Socket, Traffic};

/// The first page of a pair's memory. Each array has the dialler's direction first.
#[repr(C)]
struct Header {
    rings: [ring::Control; 2],
    sides: [direct::Side; 2],
    lead: tuner::Lead,
}

/// The memory of a pair, before it is a link.
pub struct Memory {
    mapping: Mapping,
    slots: usize,
}

impl Memory {
    fn len(slots: usize) -> usize {
        PAGE + 2 * ring::footprint(slots).next_multiple_of(PAGE)
    }

    pub fn create(slots: usize) -> Result<(Self, Descriptor)> {
        let (mapping, file) = Mapping::create("selvedge-ring", Self::len(slots))?;
        Ok((Self { mapping, slots }, file))
    }

    pub fn open(file: &Descriptor, slots: usize) -> Result<Self> {
        if !slots.is_power_of_two() || slots > SLOTS_MAX {
            return Err(Error::Malformed("a ring has an impossible size"));
        }
        Ok(Self { mapping: Mapping::open(file, Self::len(slots))?, slots })
    }
}

/// What the two sides agreed on when they met.
pub struct Terms {
    pub dialled: bool,
    /// Our bit in the peer's doorbell, and the peer's in ours.
    pub their_bell: u8,
    pub our_bell: u8,
    /// Whether both sides allow direct copies.
    pub direct: bool,
    pub pid: Option<u32>,
}

#[repr(C)]
pub struct ShmRail {
    producer: Producer,
    pub consumer: Consumer,
    pub traffic: Traffic,
    /// How often the peer has rung since our nap number `heard_at`.
    pub rings_heard: u32,
    pub heard_at: u32,
    pub bell: u8,
    /// Whether the peer's first slot has come, which shows that its worker has the rail.
    pub greeted: bool,
    /// The size of the open frame's pieces.
    piece: usize,
    /// How far the peer's ring had come at our last long frame.
    last_heard: u32,
    /// How far our ring had come at the last delivery.
    last_said: u32,
    tuner: Tuner,
    /// The peer's nap that we have ended already.
    woken: u32,
    their_bell: u8,
    doorbell: Doorbell,
    pub direct: direct::Direct,
    socket: Socket,
    /// Everything above points into it.
    _memory: Mapping,
}

impl ShmRail {
    pub fn new(socket: Socket, memory: Memory, doorbell: Doorbell, terms: Terms) -> Self {
        let Memory { mapping, slots } = memory;
        let (ours, theirs) = if terms.dialled { (0, 1) } else { (1, 0) };
        // SAFETY: the mapping has the length that these offsets assume, and the link keeps it while it uses them.
        let (producer, consumer, direct, tuner) = unsafe {
            let header = mapping.start().cast::<Header>().as_ref();
            let area = |side: usize| mapping.start().add(PAGE + side * ring::footprint(slots).next_multiple_of(PAGE));
            (
                Producer::new(&header.rings[ours], area(ours), slots),
                Consumer::new(&header.rings[theirs], area(theirs), slots),
                direct::Direct::new(&header.sides[ours], &header.sides[theirs], terms.direct, terms.pid),
                Tuner::new(&header.lead, terms.dialled),
            )
        };
        Self {
            producer,
            consumer,
            traffic: Traffic::default(),
            rings_heard: 0,
            heard_at: 0,
            bell: terms.our_bell,
            greeted: false,
            piece: 0,
            last_heard: 0,
            last_said: ring::FIRST_POSITION,
            tuner,
            woken: 0,
            their_bell: terms.their_bell,
            doorbell,
            direct,
            socket,
            _memory: mapping,
        }
    }

    /// Fills the first slot.
    pub fn greet(&mut self) {
        self.producer.put(&Head::default(), &[], &[]);
        self.published();
    }

    /// Takes the peer's first slot, which has come.
    pub fn take_greeting(&mut self) {
        self.consumer.skip();
        self.greeted = true;
    }

    #[inline(always)]
    pub fn put(&mut self, head: &Head, first: &[u8], second: &[u8]) -> bool {
        if !self.producer.put(head, first, second) {
            return false;
        }
        self.traffic.sent(true, head.len as usize);
        self.published();
        if head.len as usize >= stores::SHORTEST {
            std::hint::cold_path();
            self.prepare_if_answering(head.len as usize, head.len as usize);
        }
        true
    }

    /// As [`put`](Self::put), for a frame that fits a slot which is known to be free. Says whether the peer is looking.
    #[inline(always)]
    pub fn put_short(&mut self, head: &Head, first: &[u8], second: &[u8]) -> Option<bool> {
        self.producer.put_short(head, first, second).then(|| {
            self.traffic.sent(true, head.len as usize);
            !self.producer.needs_bell()
        })
    }

    /// In a conversation, the wait for the peer's answer is time in which to get ready for our next.
    #[inline(never)]
    fn prepare_if_answering(&mut self, len: usize, piece: usize) {
        if std::mem::replace(&mut self.last_heard, self.consumer.progress()) != self.last_heard {
            self.producer.prepare(len, piece);
        }
    }

    pub fn put_in_pieces(&mut self, head: &Head, payload: &[u8], fragment: Option<usize>) -> bool {
        let piece = piece_size(payload.len(), fragment);
        if !self.producer.reserve(payload.len(), piece) {
            return false;
        }
        for (number, part) in payload.chunks(piece).enumerate() {
            self.producer.put_reserved((number == 0).then_some(head), part);
            self.published();
        }
        self.traffic.sent(true, payload.len());
        self.prepare_if_answering(payload.len(), piece.min(payload.len()));
        true
    }

    pub fn begin(&mut self, head: &Head, part: &[u8], fragment: Option<usize>) -> Option<usize> {
        self.piece = piece_size(head.len as usize, fragment);
        let taken = self.producer.put_piece(Some(head), &part[..part.len().min(self.piece)])?;
        self.traffic.sent(true, taken);
        self.published();
        let taken = taken + self.extend(&part[taken..]);
        if taken == head.len as usize {
            self.prepare_if_answering(taken, self.piece.min(taken));
        }
        Some(taken)
    }

    pub fn extend(&mut self, part: &[u8]) -> usize {
        let mut taken = 0;
        while taken < part.len()
            && let Some(more) = self.producer.put_piece(None, &part[taken..part.len().min(taken + self.piece)])
        {
            taken += more;
            self.published();
        }
        self.traffic.sent(false, taken);
        taken
    }

    #[inline(always)]
    fn published(&mut self) {
        if self.producer.needs_bell() {
            std::hint::cold_path();
            self.ring();
        }
    }

    #[inline(never)]
    pub fn ring(&mut self) {
        if let Some(nap) = self.doorbell.ring(self.their_bell).filter(|&nap| nap != self.woken) {
            self.woken = nap;
            // If the socket is full, the peer has bytes enough to wake it.
            _ = self.socket.send(&[0]);
        }
    }

    /// Delivers what has arrived, up to a limit. As a call of its own, it keeps an empty poll short.
    #[inline(never)]
    pub fn deliver(&mut self, link: LinkId, inbox: &mut impl Inbox) -> Result<()> {
        // In a conversation the next slot is empty, and a look at it may cost a cache miss before we can answer.
        let answer = self.producer.has_sent_one_since(self.last_said);
        self.last_said = self.producer.progress();
        self.consumer.deliver(link, inbox, &mut self.traffic, answer)?;
        self.tuner.note_received(self.traffic.bytes_received - self.traffic.bytes_direct);
        self.made_room();
        Ok(())
    }

    /// Lends `take` the frame that has come, if it is whole, with whether it seems to be an answer.
    ///
    /// # Safety
    /// `next` must be the next frame of its consumer.
    #[inline(always)]
    pub unsafe fn take_one<const SHORT: bool, T>(
        &mut self,
        next: ring::NextFrame,
        take: impl FnOnce(&Head, &[u8], bool) -> Option<T>,
    ) -> Option<T> {
        let is_answer = self.producer.has_sent_one_since(self.last_said);
        // SAFETY: the caller's promise.
        let (taken, len) = unsafe {
            self.consumer.take_one::<SHORT, _>(
                next,
                is_answer,
                #[inline(always)]
                |head, payload| Some((take(head, payload, is_answer)?, payload.len())),
            )
        }?;
        self.last_said = self.producer.progress();
        self.traffic.received(true, len);
        self.made_room();
        Some(taken)
    }

    #[inline(always)]
    fn made_room(&mut self) {
        if self.consumer.may_owe_bell() {
            self.ring_for_room();
        }
    }

    #[cold]
    fn ring_for_room(&mut self) {
        self.consumer.give_room();
        if self.consumer.owes_bell() {
            self.ring();
        }
    }

    /// If a frame was refused, asks the peer to ring when it makes room, and says whether that is a new request.
    pub fn ask_for_room(&mut self) -> bool {
        self.producer.ask_for_room()
    }

    /// Whether the peer has made room since a frame was refused.
    pub fn got_room(&mut self) -> bool {
        self.producer.got_room()
    }

    /// Empties the socket of wake-ups, and says whether the peer has hung up.
    pub fn check_socket(&self) -> bool {
        !matches!(self.socket.receive(&mut [0; 256]), Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Opens a direct copy, unless that is denied, or `timed` and slower than a stream.
    pub fn grant(&mut self, len: usize, is_exchange: bool, timed: bool) -> Option<u64> {
        let streamed = self.traffic.bytes_received - self.traffic.bytes_direct;
        if timed && self.direct.may_read && self.tuner.start(len, is_exchange, streamed, Instant::now()) == Way::Stream
        {
            return None;
        }
        self.direct.grant(len, is_exchange, &self.socket)
    }

    pub fn pull(&mut self, to: &mut [u8], from: u64) -> Result<Pulled> {
        self.tuner.note_pull();
        let pulled = self.direct.pull(to, from, &self.socket)?;
        if pulled == Pulled::All {
            self.traffic.received(false, to.len());
            self.traffic.bytes_direct += to.len() as u64;
            self.tuner.end_direct(Instant::now());
        }
        Ok(pulled)
    }

    pub fn push(&mut self, ticket: u64, from: &[u8], to: u64) -> bool {
        self.direct.push(ticket, from, to, &self.socket).is_some()
    }

    pub fn revoke(&mut self) {
        self.direct.revoke(&self.socket);
    }
}

/// Pieces are short enough that the peer copies one out while we copy the next in.
fn piece_size(len: usize, fragment: Option<usize>) -> usize {
    fragment.unwrap_or((len / 4).next_multiple_of(PAGE).max(2 * PAGE)).clamp(1, ring::PIECE_MAX)
}

impl AsFd for ShmRail {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for ShmRail {
    fn drop(&mut self) {
        self.direct.close(&self.socket);
    }
}
