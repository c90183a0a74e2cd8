//! The frames that travel one way on a ring, or between two NICs.

use std::collections::VecDeque;

use fastrand::Rng;
use selvedge_base::error::Result;
use selvedge_wire::{Head, Inbox, LinkId};

use crate::scenario::{Dice, Temper};

struct Frame {
    head: Head,
    /// As much of the payload as has been written.
    bytes: Vec<u8>,
    /// Whether it must arrive in one piece.
    whole: bool,
}

#[derive(Default)]
pub struct Channel {
    frames: VecDeque<Frame>,
    /// How many of them are known to have reached the far NIC.
    safe: usize,
    /// How much of the first frame's payload is delivered, once its head is.
    delivered: Option<usize>,
    /// The payload that is written and not delivered.
    held: usize,
    /// The bytes of the open frame that have left, though the sender has not been told that they are taken.
    left_early: Vec<u8>,
}

impl Channel {
    pub fn has_room(&self, temper: &Temper) -> bool {
        self.frames.len() < temper.frames && self.held < temper.bytes
    }

    /// Adds a frame with all its payload, or with none if [`extend`](Self::extend) is to bring that.
    pub fn push(&mut self, head: &Head, bytes: Vec<u8>, whole: bool) {
        self.held += bytes.len();
        self.frames.push_back(Frame { head: *head, bytes, whole });
    }

    /// Takes some of `part`. If it is `late`, the bytes leave now, and later calls report them taken.
    pub fn extend(&mut self, part: &[u8], late: bool, temper: &Temper, rng: &mut Rng) -> usize {
        if self.is_taking_late() {
            assert!(part == self.left_early, "bytes changed while a NIC was reading them");
            return if rng.bool() { std::mem::take(&mut self.left_early).len() } else { 0 };
        }
        let written = if late { part.len() } else { part.len().min(temper.bytes.saturating_sub(self.held)) };
        self.frames.back_mut().expect("a frame is open").bytes.extend_from_slice(&part[..written]);
        self.held += written;
        if late {
            self.left_early = part.to_vec();
            return 0;
        }
        written
    }

    pub fn is_taking_late(&self) -> bool {
        !self.left_early.is_empty()
    }

    /// Whether there is something to deliver.
    pub fn is_ready(&self) -> bool {
        self.frames.front().is_some_and(|frame| self.delivered.is_none_or(|done| done < frame.bytes.len()))
    }

    pub fn settle(&mut self) {
        self.safe = self.frames.len();
    }

    /// Loses what follows some point. Nothing may be written afterwards.
    pub fn lose_tail(&mut self, rng: &mut Rng) {
        let kept = rng.usize(self.safe..=self.frames.len());
        self.frames.truncate(kept);
        if let Some(last) = self.frames.back_mut().filter(|last| kept > self.safe && !last.whole && rng.bool()) {
            last.bytes.truncate(rng.usize(..=last.bytes.len()));
        }
    }

    /// Delivers the next piece of a channel that [`is_ready`](Self::is_ready).
    pub fn deliver(&mut self, to: &mut impl Inbox, link: LinkId, temper: &Temper, rng: &mut Rng) -> Result<()> {
        let frame = &self.frames[0];
        let (len, first, done) = (frame.head.len as usize, self.delivered.is_none(), self.delivered.unwrap_or(0));
        let most = if frame.whole { usize::MAX } else { rng.usize(usize::from(!first)..=temper.piece) };
        let part = &frame.bytes[done..][..most.min(frame.bytes.len() - done)];
        let (placed, result) = match first {
            true => (part.len(), to.frame(link, &frame.head, part)),
            false => continue_frame(to, link, part, len - done, rng),
        };
        self.held -= placed;
        self.delivered = Some(done + placed).filter(|&done| done < len);
        if self.delivered.is_none() {
            self.frames.pop_front();
            self.safe = self.safe.saturating_sub(1);
        }
        result
    }
}

/// Delivers some of `part` for a frame that lacks `left` bytes, in either way, and says how much.
pub fn continue_frame(
    to: &mut impl Inbox,
    link: LinkId,
    part: &[u8],
    left: usize,
    rng: &mut Rng,
) -> (usize, Result<()>) {
    let (mut placed, would_block) = (part.len(), rng.percent(5));
    let landed = rng.bool()
        && to.land(link, &mut |room| {
            assert!(!room.is_empty() && room.len() <= left, "the room is not the frame's");
            placed = if would_block { 0 } else { room.fill(part) };
            placed
        });
    (placed, if landed { Ok(()) } else { to.more(link, part) })
}
