//! One direction of a pair: a ring of cache-line slots, and a ring of bytes for payloads that do not fit one.
//!
//! The consumer polls the next slot itself, so a short frame costs one line. A slot's first word holds its position,
//! and is written last. The producer reads how far the consumer has come only when it seems to be out of room.
//! Whatever the peer writes is checked or masked before it is used.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::*;

use selvedge_error::{Error, Result};
use selvedge_wire::{Head, Inbox, LinkId};

use super::lap::{Lap, SHORT_LAP};
use super::stores::{self, Stores};
use crate::Traffic;
use crate::sync::{AtomicU32, AtomicU64, compiler_fence, fence};

pub const SLOTS_MAX: usize = 1 << 16;
pub const PIECE_MAX: usize = 32 << 10;
const LINE: usize = 64;
const INLINE: usize = 32;
/// The size of the ring of bytes. A producer touches only as much of it as its [`Lap`] says.
pub const DATA: usize = 4 << 20;
/// Short payloads start over when they get this far and the ring is empty, so the rest stays unmapped.
const EARLY_END: usize = 4 << 10;
const SHORT: usize = 512;
/// How far a processor reads ahead grows with the run that it has read, up to about a page.
const GAP_PER_BYTE: usize = 3;
const GAP_MAX: usize = 4 << 10;
/// The most slots that one call delivers.
const BATCH: u32 = 64;
/// In a burst, both ends ask for slots this far ahead. The consumer stays short of those that the producer has claimed.
const READ_AHEAD: usize = 2;
const WRITE_AHEAD: u32 = 8;
/// For this many slots after it has had to wait, the consumer spends time on making the producer faster.
const DRY_SPELL: u32 = 2048;

/// Positions count in fours. The two low bits of a stamp say what the slot holds.
const STEP: u32 = 4;
/// Position zero is skipped, since zeroed memory would pass for its stamp.
pub const FIRST_POSITION: u32 = STEP;
const WHOLE_INLINE: u32 = 0;
const FIRST_PIECE: u32 = 1;
const LATER_PIECE: u32 = 2;

/// How the consumer learns of frames. It starts as `BY_BELL`, in zeroed memory.
const BY_BELL: u32 = 0;
const POLLED: u32 = 1;
/// As `POLLED`, but there is no barrier, so the producer must fence before it believes that.
const POLLED_FENCED: u32 = 2;

#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
pub struct Control {
    /// The consumer's position in the slots, and above it in the bytes.
    consumed: Apart<AtomicU64>,
    /// Set by a producer that sleeps until there is room.
    wants_room: Apart<AtomicU32>,
    watch: Apart<AtomicU32>,
}

#[repr(C, align(64))]
struct Slot {
    /// The stamp, and above it the head's kind, flags and context.
    first: AtomicU64,
    rest: [u64; 3],
    /// The payload, or its position and length in the ring of bytes.
    body: [u8; INLINE],
}

/// The bytes that a ring with this many slots takes.
pub fn footprint(slots: usize) -> usize {
    DATA + slots * LINE
}

/// Where a ring lies: its bytes, and then its slots.
struct Area {
    slots: NonNull<Slot>,
    /// The number of slots less one, times [`STEP`].
    mask: u32,
    control: NonNull<Control>,
}

// SAFETY: the memory is shared with another process anyway, and each end is used by one thread at a time.
unsafe impl Send for Area {}

impl Area {
    /// # Safety
    /// `control` and the [`footprint`] at `start`, which is aligned to a page, must outlive the result.
    /// `slots` is a power of two.
    unsafe fn new(control: &Control, start: NonNull<u8>, slots: usize) -> Self {
        // SAFETY: the slots lie inside the footprint.
        Self { slots: unsafe { start.add(DATA).cast() }, mask: (slots as u32 - 1) * STEP, control: control.into() }
    }

    #[inline(always)]
    fn slot(&self, position: u32) -> *mut Slot {
        self.slots.as_ptr().wrapping_byte_add((position & self.mask) as usize * (LINE / STEP as usize))
    }

    #[inline(always)]
    fn data(&self, position: u32) -> *mut u8 {
        self.slots.as_ptr().cast::<u8>().wrapping_sub(DATA).wrapping_add(position as usize % DATA)
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: the promise of `new`.
        unsafe { self.control.as_ref() }
    }
}

pub struct Producer {
    area: Area,
    position: u32,
    /// The position at which the slots were last known to run out.
    limit: u32,
    data: u32,
    data_limit: u32,
    /// The consumer's word when a frame was last refused, unless one has been taken since.
    refused_at: Option<u64>,
    refused_position: u32,
    stores: Stores,
    lap: Lap,
}

impl Producer {
    /// # Safety
    /// As [`Area::new`].
    pub unsafe fn new(control: &Control, start: NonNull<u8>, slots: usize) -> Self {
        // SAFETY: the caller's promise.
        let area = unsafe { Area::new(control, start, slots) };
        let limit = FIRST_POSITION + slots as u32 * STEP;
        Self {
            area,
            position: FIRST_POSITION,
            limit,
            data: 0,
            data_limit: DATA as u32,
            refused_at: None,
            refused_position: 0,
            stores: Stores::default(),
            lap: Lap::default(),
        }
    }

    #[inline(always)]
    pub fn put(&mut self, head: &Head, first: &[u8], second: &[u8]) -> bool {
        if first.len() + second.len() > INLINE || self.position == self.limit {
            std::hint::cold_path();
            return self.put_slowly(&{ *head }, first, second);
        }
        self.put_inline(head, first, second);
        true
    }

    #[inline(always)]
    fn put_inline(&mut self, head: &Head, first: &[u8], second: &[u8]) {
        let (position, slot) = (self.position, self.area.slot(self.position));
        // SAFETY: the slot is in the ring, and the consumer is done with it.
        let body = unsafe { &mut (*slot).body };
        selvedge_memory::copy(body, first);
        selvedge_memory::copy(&mut body[first.len()..], second);
        self.publish(slot, position, head, WHOLE_INLINE);
    }

    #[inline(never)]
    fn put_slowly(&mut self, head: &Head, first: &[u8], second: &[u8]) -> bool {
        let len = first.len() + second.len();
        if len <= INLINE {
            return self.has_room(0).then(|| self.put_inline(head, first, second)).is_some();
        }
        let offset = self.data as usize % DATA;
        if len <= SHORT && (EARLY_END..EARLY_END + SHORT).contains(&offset) {
            self.start_over_if_empty();
        }
        self.make_room(len).then(|| self.put_data(head, FIRST_PIECE, first, second)).is_some()
    }

    /// Takes the lines for another `len` bytes in pieces of `piece`, as far as the consumer is done with them.
    /// They lie past a gap, because the consumer's processor reads beyond the last payload and would take them back.
    pub fn prepare(&mut self, len: usize, piece: usize) {
        if self.lap.crowded {
            return;
        }
        let free = (self.data_limit.wrapping_sub(self.data) as usize)
            .min(self.lap.len.saturating_sub(self.data as usize % DATA));
        let gap = (GAP_PER_BYTE * len).next_multiple_of(LINE).min(GAP_MAX).min(free);
        self.data = self.data.wrapping_add(gap as u32);
        if !self.stores.would_stream(piece, self.lap.len) {
            stores::claim(self.area.data(self.data), len.min(free - gap).min(PIECE_MAX));
        }
    }

    /// Whether a slot and `len` bytes in a row are free. If the lap has too few left, the next begins.
    #[inline]
    fn make_room(&mut self, len: usize) -> bool {
        let offset = self.data as usize % DATA;
        // Stores that pass the cache gain nothing from a long lap, and would pay for its pages.
        let ended =
            offset + len > SHORT_LAP && (offset + len > self.lap.len || self.stores.would_stream(len, self.lap.len));
        let skipped = if ended { DATA - offset } else { 0 };
        let room = self.has_room(skipped + len);
        if room && skipped > 0 {
            self.data = self.data.wrapping_add(skipped as u32);
            self.lap.finish();
        }
        room
    }

    /// Sends `part`, of at most [`PIECE_MAX`] bytes, as the first piece of a frame, or without a head as the next.
    /// Returns its length.
    pub fn put_piece(&mut self, head: Option<&Head>, part: &[u8]) -> Option<usize> {
        if self.lap.crowded && head.is_some() {
            self.start_over_if_crowded();
        }
        self.make_room(part.len()).then(|| {
            self.put_reserved(head, part);
            part.len()
        })
    }

    /// Whether a whole frame of `len` bytes, in pieces of `piece`, has room in a row.
    #[inline]
    pub fn reserve(&mut self, len: usize, piece: usize) -> bool {
        if !(1..=PIECE_MAX).contains(&len) {
            return false;
        }
        if self.lap.crowded {
            self.start_over_if_crowded();
        }
        let pieces = len.div_ceil(piece);
        let has_slots = |it: &Self| (it.limit.wrapping_sub(it.position) / STEP) as usize >= pieces;
        if !has_slots(self) {
            self.look_at_consumer();
        }
        has_slots(self) && self.make_room(len + (pieces - 1) * LINE)
    }

    /// As [`put_piece`](Self::put_piece), for a piece that is known to have room.
    #[inline(never)]
    pub fn put_reserved(&mut self, head: Option<&Head>, part: &[u8]) {
        let form = if head.is_some() { FIRST_PIECE } else { LATER_PIECE };
        self.put_data(head.unwrap_or(&Head::default()), form, part, &[]);
    }

    #[inline(always)]
    fn put_data(&mut self, head: &Head, form: u32, first: &[u8], second: &[u8]) {
        let len = first.len() + second.len();
        assert!(self.data as usize % DATA + len <= DATA, "a payload runs past the end of the ring");
        // SAFETY: the bytes and the slot are in the ring, and the consumer is done with them.
        unsafe {
            let room = slice::from_raw_parts_mut(self.area.data(self.data), len);
            match (first, second) {
                (whole, []) | ([], whole) if len >= stores::SHORTEST => self.stores.copy(room, whole, self.lap.len),
                _ => {
                    selvedge_memory::copy(room, first);
                    selvedge_memory::copy(&mut room[first.len()..], second);
                }
            }
            (&raw mut (*self.area.slot(self.position)).body).cast::<[u32; 2]>().write([self.data, len as u32]);
        }
        self.data = self.data.wrapping_add(len.next_multiple_of(LINE) as u32);
        self.publish(self.area.slot(self.position), self.position, head, form);
    }

    #[inline(always)]
    fn publish(&mut self, slot: *mut Slot, position: u32, head: &Head, form: u32) {
        let [first, rest @ ..]: [u64; 4] = zerocopy::transmute!(Head { link: position | form, ..*head });
        // SAFETY: the slot is in the ring, and the consumer reads it only after it has seen the first word.
        unsafe {
            (*slot).rest = rest;
            (*slot).first.store(first, Release);
        }
        self.position = position.wrapping_add(STEP);
        // Without this, the stores of a burst wait for their lines one after another.
        stores::claim(self.area.slot(position.wrapping_add(WRITE_AHEAD * STEP)).cast(), LINE);
    }

    /// Whether exactly one slot has been filled since `mark`, which then moves here.
    #[inline(always)]
    pub fn has_sent_one_since(&self, mark: &mut u32) -> bool {
        self.position.wrapping_sub(std::mem::replace(mark, self.position)) == STEP
    }

    /// Whether a slot and `len` bytes are free.
    #[inline]
    fn has_room(&mut self, len: usize) -> bool {
        let fits = |it: &Self| it.position != it.limit && it.data_limit.wrapping_sub(it.data) as usize >= len;
        if fits(self) {
            return true;
        }
        let consumed = self.look_at_consumer();
        if !fits(self) {
            (self.refused_at, self.refused_position) = (Some(consumed), self.position);
        }
        fits(self)
    }

    fn look_at_consumer(&mut self) -> u64 {
        let consumed = self.area.control().consumed.0.load(Acquire);
        // Limits only move forward, and never further than a whole ring ahead.
        let advance = |limit: u32, wish: u32, at: u32, size: u32| {
            if (limit.wrapping_sub(at)..=size).contains(&wish.wrapping_sub(at)) { wish } else { limit }
        };
        let slots = self.area.mask + STEP;
        let wish = (consumed as u32 & !(STEP - 1)).wrapping_add(STEP).wrapping_add(slots);
        self.limit = advance(self.limit, wish, self.position, slots);
        let wish = ((consumed >> 32) as u32 & !(LINE as u32 - 1)).wrapping_add(DATA as u32);
        self.data_limit = advance(self.data_limit, wish, self.data, DATA as u32);
        consumed
    }

    #[cold]
    fn start_over_if_empty(&mut self) {
        self.look_at_consumer();
        if self.limit.wrapping_sub(self.position) == self.area.mask + STEP {
            self.data = self.data.wrapping_add(DATA as u32) & !(DATA as u32 - 1);
            self.data_limit = self.data.wrapping_add(DATA as u32);
        }
    }

    /// Keeps a crowded ring to its first lines, and finds out now and then whether it still is.
    #[cold]
    fn start_over_if_crowded(&mut self) {
        self.start_over_if_empty();
        self.lap.note_restart();
    }

    /// Checked after each slot. The consumer's barrier orders the slot before this load.
    #[inline(always)]
    pub fn may_need_bell(&self) -> bool {
        compiler_fence(SeqCst);
        self.area.control().watch.0.load(Relaxed) != POLLED
    }

    pub fn needs_bell(&self) -> bool {
        let by_bell = || self.area.control().watch.0.load(Relaxed) == BY_BELL;
        by_bell() || {
            fence(SeqCst);
            by_bell()
        }
    }

    pub fn ask_for_room(&mut self) -> bool {
        self.refused_at.take_if(|_| self.refused_position != self.position);
        if self.refused_at.is_some() {
            self.area.control().wants_room.0.store(1, Relaxed);
        }
        self.refused_at.is_some()
    }

    pub fn got_room(&mut self) -> bool {
        let consumed = self.area.control().consumed.0.load(Acquire);
        self.refused_at.take_if(|then| *then != consumed).is_some()
    }
}

pub struct Consumer {
    area: Area,
    position: u32,
    data: u32,
    /// The position at which a burst last found the producer behind.
    ran_dry_at: u32,
    fenced: bool,
}

impl Consumer {
    /// # Safety
    /// As [`Area::new`].
    pub unsafe fn new(control: &Control, start: NonNull<u8>, slots: usize, fenced: bool) -> Self {
        // SAFETY: the caller's promise.
        let area = unsafe { Area::new(control, start, slots) };
        Self { area, position: FIRST_POSITION, data: 0, ran_dry_at: 0, fenced }
    }

    #[inline(always)]
    fn first_word(&self) -> u64 {
        // SAFETY: the slot is in the ring.
        unsafe { (*self.area.slot(self.position)).first.load(Acquire) }
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.first_word() as u32 ^ self.position < STEP
    }

    /// How many slots have been delivered, with wrapping.
    pub fn progress(&self) -> u32 {
        self.position
    }

    /// Checks that the next slot is from this lap or the last. Any other stamp would stall the ring for good.
    pub fn check(&self) -> Result<()> {
        let stamp = self.first_word() as u32 & !(STEP - 1);
        let sound = [0, self.position, self.position.wrapping_sub(self.area.mask + STEP)].contains(&stamp);
        if sound { Ok(()) } else { Err(Error::Malformed("the ring is corrupted")) }
    }

    /// Delivers a batch of slots, or just `one`.
    #[inline(always)]
    pub fn deliver(&mut self, link: LinkId, inbox: &mut impl Inbox, traffic: &mut Traffic, one: bool) -> Result<()> {
        let end = self.position.wrapping_add(if one { STEP } else { BATCH * STEP });
        let (mut first, mut takes_lines) = (self.first_word(), false);
        while first as u32 ^ self.position < STEP {
            let slot = self.area.slot(self.position);
            // Without this, a burst is read one cache miss after another.
            if !one {
                stores::foresee(slot.wrapping_add(READ_AHEAD).cast());
            }
            let head = Self::head(slot, first);
            let pause = if first as u32 == self.position | WHOLE_INLINE && head.len as usize <= INLINE {
                if takes_lines {
                    self.take_line(first);
                }
                // SAFETY: the payload is in the slot.
                let part = unsafe { slice::from_raw_parts((&raw const (*slot).body).cast(), head.len as usize) };
                traffic.received(true, part.len());
                let pause = inbox.frame_or_pause(link, &head, part)?;
                self.position = self.position.wrapping_add(STEP);
                pause
            } else {
                self.deliver_piece(link, inbox, traffic, first, one)?
            };
            if pause || self.position == end {
                break;
            }
            (first, takes_lines) = (self.first_word(), self.position.wrapping_sub(self.ran_dry_at) < DRY_SPELL * STEP);
            if first as u32 ^ self.position >= STEP {
                self.ran_dry_at = self.position;
            }
        }
        self.give_room();
        Ok(())
    }

    /// Takes the slot out of the producer's cache, by writing its `first` word again. The producer can fetch many
    /// lines at once, but regains those that it still shares one after another.
    #[inline(always)]
    fn take_line(&self, first: u64) {
        // SAFETY: the slot is in the ring, and ours until room is given.
        unsafe { (*self.area.slot(self.position)).first.store(first, Relaxed) }
    }

    #[inline(always)]
    fn head(slot: *mut Slot, first: u64) -> Head {
        // SAFETY: the slot is in the ring. Each word is read once, so the peer cannot change it after a check.
        let word = |at: usize| unsafe { (&raw const (*slot).rest).cast::<u64>().add(at).read_volatile() };
        zerocopy::transmute!([first, word(0), word(1), word(2)])
    }

    #[inline(never)]
    fn deliver_piece(
        &mut self,
        link: LinkId,
        inbox: &mut impl Inbox,
        traffic: &mut Traffic,
        first: u64,
        awaited: bool,
    ) -> Result<bool> {
        let (slot, form) = (self.area.slot(self.position), first as u32 ^ self.position);
        let part = self.piece(slot, form)?;
        if awaited {
            // They come while the message is matched. More would get in the way of the processor's own read-ahead.
            part.chunks(LINE).take(2).for_each(|line| stores::foresee(line.as_ptr()));
        }
        traffic.received(form == FIRST_PIECE, part.len());
        let pause = match form {
            FIRST_PIECE => inbox.frame_or_pause(link, &Self::head(slot, first), part)?,
            _ => inbox.more(link, part).map(|()| false)?,
        };
        self.position = self.position.wrapping_add(STEP);
        if part.len() > SHORT {
            self.give_room();
        }
        Ok(pause)
    }

    /// The payload that a slot points to. It is valid until room is given.
    #[inline(always)]
    fn piece<'a>(&mut self, slot: *mut Slot, form: u32) -> Result<&'a [u8]> {
        // SAFETY: the slot is in the ring.
        let [start, len] = unsafe { (&raw const (*slot).body).cast::<[u32; 2]>().read_volatile() };
        if !matches!(form, FIRST_PIECE | LATER_PIECE) || start as usize % DATA + len as usize > DATA {
            return Err(Error::Malformed("the ring is corrupted"));
        }
        self.data = start.wrapping_add(len.next_multiple_of(LINE as u32));
        // SAFETY: the range is in the ring.
        Ok(unsafe { slice::from_raw_parts(self.area.data(start), len as usize) })
    }

    #[inline(always)]
    fn give_room(&self) {
        let last = self.position.wrapping_sub(STEP);
        self.area.control().consumed.0.store(u64::from(self.data) << 32 | u64::from(last), Release);
    }

    /// Checked after each delivery. The producer's barrier orders the room before this load.
    #[inline(always)]
    pub fn may_owe_bell(&self) -> bool {
        compiler_fence(SeqCst);
        self.area.control().wants_room.0.load(Relaxed) | u32::from(self.fenced) != 0
    }

    pub fn owes_bell(&self) -> bool {
        fence(SeqCst);
        let wants_room = &self.area.control().wants_room.0;
        wants_room.load(Relaxed) != 0 && wants_room.swap(0, Relaxed) != 0
    }

    /// Says whether the ring is polled directly. After `false`, a barrier and one more look must follow.
    pub fn set_polled(&self, polled: bool) {
        let watch = match (polled, self.fenced) {
            (false, _) => BY_BELL,
            (true, false) => POLLED,
            (true, true) => POLLED_FENCED,
        };
        self.area.control().watch.0.store(watch, Relaxed);
    }
}
