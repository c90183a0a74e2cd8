//! The end of a ring that fills it.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::*;

use selvedge_wire::Head;

use super::*;
use crate::shm::stores::{self, Stores};
use crate::shm::window::{RingWindow, SHORT_LAP};
use crate::sync::compiler_fence;

/// Short payloads start over when they get this far and none is left, so the rest stays unmapped.
const EARLY_END: usize = 4 << 10;
/// How far a processor reads ahead grows with the run that it has read, up to about a page.
const GAP_PER_BYTE: usize = 3;
const GAP_MAX: usize = 4 << 10;
/// It asks for the slot this far ahead, which is further than the consumer reads ahead.
const WRITE_AHEAD: u32 = 8;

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
    window: RingWindow,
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
            window: RingWindow::default(),
        }
    }

    #[inline(always)]
    pub fn put(&mut self, head: &Head, first: &[u8], second: &[u8]) -> bool {
        self.put_short(head, first, second) || {
            std::hint::cold_path();
            self.put_slowly(&{ *head }, first, second)
        }
    }

    /// Sends a frame that fits a slot, if one is known to be free.
    #[inline(always)]
    pub fn put_short(&mut self, head: &Head, first: &[u8], second: &[u8]) -> bool {
        let fits = first.len() + second.len() <= INLINE && self.position != self.limit;
        if fits {
            self.put_inline(head, first, second);
        }
        fits
    }

    #[inline(always)]
    fn put_inline(&mut self, head: &Head, first: &[u8], second: &[u8]) {
        let (position, slot) = (self.position, self.area.slot(self.position));
        // SAFETY: the slot is in the ring, and the consumer is done with it.
        let body = unsafe { &mut (*slot).body };
        selvedge_domain::copy_short(body, first);
        selvedge_domain::copy_short(body.get_mut(first.len()..).unwrap_or_default(), second);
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
        if self.window.crowded {
            return;
        }
        let free = (self.data_limit.wrapping_sub(self.data) as usize)
            .min(self.window.len.saturating_sub(self.data as usize % DATA));
        let gap = if len > SHORT { (GAP_PER_BYTE * len).next_multiple_of(LINE).min(GAP_MAX).min(free) } else { 0 };
        self.data = self.data.wrapping_add(gap as u32);
        if !self.stores.would_stream(piece, self.window.len) {
            stores::claim(self.area.data(self.data), len.min(free - gap).min(PIECE_MAX));
        }
    }

    /// Whether a slot and `len` bytes in a row are free. If the lap has too few left, the next begins.
    #[inline]
    fn make_room(&mut self, len: usize) -> bool {
        let offset = self.data as usize % DATA;
        // Stores that pass the cache gain nothing from a long lap, and would pay for its pages.
        let ended = offset + len > SHORT_LAP
            && (offset + len > self.window.len || self.stores.would_stream(len, self.window.len));
        let skipped = if ended { DATA - offset } else { 0 };
        let room = self.has_room(skipped + len);
        if room && skipped > 0 {
            self.data = self.data.wrapping_add(skipped as u32);
            self.window.finish();
        }
        room
    }

    /// Sends `part`, of at most [`PIECE_MAX`] bytes, as the first piece of a frame, or without a head as the next.
    /// Returns its length.
    pub fn put_piece(&mut self, head: Option<&Head>, part: &[u8]) -> Option<usize> {
        if self.window.crowded && head.is_some() {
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
        if self.window.crowded {
            self.start_over_if_crowded();
        }
        let pieces = len.div_ceil(piece);
        if self.free_slots() < pieces {
            self.look_at_consumer();
        }
        self.free_slots() >= pieces && self.make_room(len + (pieces - 1) * LINE)
    }

    /// How many slots were free when the consumer was last looked at.
    #[inline]
    fn free_slots(&self) -> usize {
        (self.limit.wrapping_sub(self.position) / STEP) as usize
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
                (whole, []) | ([], whole) if len >= stores::SHORTEST => self.stores.copy(room, whole, self.window.len),
                _ => {
                    selvedge_domain::copy(room, first);
                    selvedge_domain::copy(&mut room[first.len()..], second);
                }
            }
            (&raw mut (*self.area.slot(self.position)).body).cast::<[u32; 2]>().write([self.data, len as u32]);
        }
        self.data = self.data.wrapping_add(len.next_multiple_of(LINE) as u32);
        self.publish(self.area.slot(self.position), self.position, head, form);
    }

    #[inline(always)]
    fn publish(&mut self, slot: *mut Slot, position: u32, head: &Head, form: u32) {
        // Without this, the stores of a burst wait for their lines one after another.
        stores::claim(self.area.slot(position.wrapping_add(WRITE_AHEAD * STEP)).cast(), LINE);
        self.position = position.wrapping_add(STEP);
        let [first, rest @ ..]: [u64; 4] = zerocopy::transmute!(Head { link: position | form, ..*head });
        // SAFETY: the slot is in the ring, and the consumer reads it only after it has seen the first word.
        unsafe {
            (*slot).rest = rest;
            (*slot).first.store(first, Release);
        }
    }

    /// How many slots have been filled, with wrapping.
    #[inline(always)]
    pub fn progress(&self) -> u32 {
        self.position
    }

    /// Whether exactly one slot has been filled since that [`progress`](Self::progress).
    #[inline(always)]
    pub fn has_sent_one_since(&self, mark: u32) -> bool {
        self.position.wrapping_sub(mark) == STEP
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
        let advance = |limit: u32, wanted: u32, at: u32, size: u32| {
            if (limit.wrapping_sub(at)..=size).contains(&wanted.wrapping_sub(at)) { wanted } else { limit }
        };
        let slots = self.area.mask + STEP;
        let wanted = (consumed as u32 & !(STEP - 1)).wrapping_add(STEP).wrapping_add(slots);
        self.limit = advance(self.limit, wanted, self.position, slots);
        let wanted = ((consumed >> 32) as u32 & !(LINE as u32 - 1)).wrapping_add(DATA as u32);
        self.data_limit = advance(self.data_limit, wanted, self.data, DATA as u32);
        consumed
    }

    #[cold]
    fn start_over_if_empty(&mut self) {
        self.look_at_consumer();
        if self.data_limit.wrapping_sub(self.data) as usize == DATA {
            self.data = self.data.wrapping_add(DATA as u32) & !(DATA as u32 - 1);
            self.data_limit = self.data.wrapping_add(DATA as u32);
        }
    }

    /// Keeps a crowded ring to its first lines, and finds out now and then whether it still is.
    #[cold]
    fn start_over_if_crowded(&mut self) {
        self.start_over_if_empty();
        self.window.note_restart();
    }

    /// Checked after each slot.
    #[inline(always)]
    pub fn needs_bell(&self) -> bool {
        compiler_fence(SeqCst);
        self.area.control().watch.0.load(Relaxed) != POLLED
    }

    pub fn ask_for_room(&mut self) -> bool {
        self.refused_at.take_if(|_| self.refused_position != self.position);
        self.refused_at.is_some() && self.area.control().wants_room.0.swap(1, Relaxed) == 0
    }

    pub fn got_room(&mut self) -> bool {
        let consumed = self.area.control().consumed.0.load(Acquire);
        self.refused_at.take_if(|then| *then != consumed).is_some()
    }
}
