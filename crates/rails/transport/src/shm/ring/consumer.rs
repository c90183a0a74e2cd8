//! The end of a ring that empties it.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::*;

use selvedge_base::error::{Error, Result};
use selvedge_wire::{Head, Inbox, LinkId};

use super::*;
use crate::Traffic;
use crate::shm::stores;
use crate::sync::compiler_fence;

/// The most slots that one call delivers.
const BATCH: u32 = 64;
/// Frames that are taken one by one give room in steps of this many, or of half the ring.
const ROOM_STEP: usize = 16;
/// In a burst, it asks for the slot this far ahead.
const READ_AHEAD: usize = 2;
/// For this many slots after it has had to wait, the consumer spends time on making the producer faster.
const DRY_SPELL: u32 = 2048;

pub struct Consumer {
    area: Area,
    position: u32,
    data: u32,
    /// The position at which a burst last found the producer behind.
    ran_dry_at: u32,
    /// The bits of a position that are clear at each step of room.
    room_every: u32,
}

/// The slot that a consumer has found filled, its first word, and its position.
pub struct NextFrame(*mut Slot, u64, u32);

impl Consumer {
    /// # Safety
    /// As [`Area::new`].
    pub unsafe fn new(control: &Control, start: NonNull<u8>, slots: usize) -> Self {
        // SAFETY: the caller's promise.
        let area = unsafe { Area::new(control, start, slots) };
        let room_every = ((slots / 2).clamp(1, ROOM_STEP) as u32 - 1) * STEP;
        Self { area, position: FIRST_POSITION, data: 0, ran_dry_at: 0, room_every }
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

    #[inline(always)]
    pub fn next_frame(&self) -> Option<NextFrame> {
        let (position, slot) = (self.position, self.area.slot(self.position));
        // SAFETY: the slot is in the ring.
        let first = unsafe { (*slot).first.load(Acquire) };
        (first as u32 ^ position < STEP).then_some(NextFrame(slot, first, position))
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

    /// Passes over a slot that has come, and holds nothing. A delivery gives its room.
    pub fn skip(&mut self) {
        self.position = self.position.wrapping_add(STEP);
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
                stores::prefetch(slot.wrapping_add(READ_AHEAD).cast());
            }
            let (head, form) = (Self::head(slot, first), first as u32 ^ self.position);
            let part = if let Some(part) = Self::inline_payload(slot, form, &head) {
                if takes_lines {
                    self.take_line(first);
                }
                part
            } else {
                let piece = self.piece(slot).filter(|_| matches!(form, FIRST_PIECE | LATER_PIECE));
                let part;
                (part, self.data) = piece.ok_or(Error::Malformed("the ring is corrupted"))?;
                if one {
                    Self::prefetch_start(part);
                }
                part
            };
            traffic.received(form != LATER_PIECE, part.len());
            let pause = match form {
                LATER_PIECE => inbox.more(link, part).map(|()| false)?,
                _ => inbox.frame_or_pause(link, &head, part)?,
            };
            self.position = self.position.wrapping_add(STEP);
            if part.len() > SHORT {
                self.give_room();
            }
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

    /// Lends `take` the next frame, if all of it has come, and passes it if that gives a value.
    /// With `IN_SLOT`, it leaves any frame whose payload lies elsewhere.
    ///
    /// # Safety
    /// The frame must be this consumer's [next](Self::next_frame).
    #[inline(always)]
    pub unsafe fn take_one<const IN_SLOT: bool, T>(
        &mut self,
        NextFrame(slot, first, position): NextFrame,
        is_awaited: bool,
        take: impl FnOnce(&Head, &[u8]) -> Option<T>,
    ) -> Option<T> {
        let (head, form) = (Self::head(slot, first), first as u32 ^ position);
        let (payload, data) = if let Some(payload) = Self::inline_payload(slot, form, &head) {
            (payload, None)
        } else if IN_SLOT {
            return None;
        } else {
            let piece = self.piece(slot).filter(|(part, _)| form == FIRST_PIECE && part.len() == head.len as usize)?;
            Self::prefetch_start(piece.0);
            (piece.0, Some(piece.1))
        };
        if !is_awaited {
            stores::prefetch(slot.wrapping_add(READ_AHEAD).cast());
        }
        let taken = take(&head, payload)?;
        (self.position, self.data) = (self.position.wrapping_add(STEP), data.unwrap_or(self.data));
        // A producer that has run ahead keeps reading the word, and would take its line away after every frame.
        if self.position & self.room_every == 0 || data.is_some() && (is_awaited || payload.len() > SHORT) {
            self.give_room();
        }
        Some(taken)
    }

    /// They come while the message is matched. More would get in the way of the processor's own read-ahead.
    #[inline(always)]
    fn prefetch_start(payload: &[u8]) {
        payload.chunks(LINE).take(2).for_each(|line| stores::prefetch(line.as_ptr()));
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

    /// The payload that a slot holds, if it does. It is valid until room is given.
    #[inline(always)]
    fn inline_payload<'a>(slot: *mut Slot, form: u32, head: &Head) -> Option<&'a [u8]> {
        // SAFETY: the payload is in the slot.
        (form == WHOLE_INLINE && head.len as usize <= INLINE)
            .then(|| unsafe { slice::from_raw_parts((&raw const (*slot).body).cast(), head.len as usize) })
    }

    /// The payload that a slot points to, and the position after it. It is valid until room is given.
    #[inline(always)]
    fn piece<'a>(&self, slot: *mut Slot) -> Option<(&'a [u8], u32)> {
        // SAFETY: the slot is in the ring.
        let [start, len] = unsafe { (&raw const (*slot).body).cast::<[u32; 2]>().read_volatile() };
        (start as usize % DATA + len as usize <= DATA).then(|| {
            // SAFETY: the range is in the ring.
            let part = unsafe { slice::from_raw_parts(self.area.data(start), len as usize) };
            (part, start.wrapping_add(len.next_multiple_of(LINE as u32)))
        })
    }

    #[inline(always)]
    pub fn give_room(&self) {
        let last = self.position.wrapping_sub(STEP);
        self.area.control().consumed.0.store(u64::from(self.data) << 32 | u64::from(last), Release);
    }

    /// Checked after each delivery.
    #[inline(always)]
    pub fn may_owe_bell(&self) -> bool {
        compiler_fence(SeqCst);
        self.area.control().wants_room.0.load(Relaxed) != 0
    }

    pub fn owes_bell(&self) -> bool {
        self.area.control().wants_room.0.swap(0, Relaxed) != 0
    }

    /// Says whether the ring is polled directly.
    pub fn set_polled(&self, polled: bool) {
        self.area.control().watch.0.store(if polled { POLLED } else { BY_BELL }, Relaxed);
    }
}
