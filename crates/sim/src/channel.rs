//! The frames that travel one way on a link.

use std::collections::VecDeque;

use fastrand::Rng;
use selvedge_error::Result;
use selvedge_wire::{FRAME_MAX, Head, Inbox, LinkId, WHOLE_MAX};

use crate::scenario::{Dice, Temper};

struct Frame {
    head: Head,
    /// As much of the payload as has been written.
    bytes: Vec<u8>,
    /// Whether it must arrive in one piece.
    whole: bool,
}

/// One delivery.
pub struct Piece {
    pub head: Head,
    pub first: bool,
    pub last: bool,
    pub landed: bool,
    pub result: Result<()>,
}

#[derive(Default)]
pub struct Channel {
    frames: VecDeque<Frame>,
    /// How much of the first frame's payload is delivered, once its head is.
    delivered: Option<usize>,
    /// The payload that is written and not delivered.
    held: usize,
    /// The bytes of the open frame that are still to be written.
    untaken: usize,
}

impl Channel {
    pub fn has_room(&self, temper: &Temper) -> bool {
        self.frames.len() < temper.frames && self.held < temper.bytes
    }

    pub fn put(&mut self, head: &Head, bytes: Vec<u8>) {
        assert!(bytes.len() == head.len as usize && bytes.len() <= WHOLE_MAX, "a whole frame has the wrong length");
        self.held += bytes.len();
        self.push(Frame { head: *head, bytes, whole: true });
    }

    pub fn put_in_pieces(&mut self, head: &Head, bytes: &[u8]) {
        assert!(bytes.len() == head.len as usize && bytes.len() <= FRAME_MAX, "a frame has the wrong length");
        self.held += bytes.len();
        self.push(Frame { head: *head, bytes: bytes.to_vec(), whole: false });
    }

    pub fn begin(&mut self, head: &Head) {
        assert!(head.len as usize <= FRAME_MAX, "a frame is too long");
        self.push(Frame { head: *head, bytes: Vec::new(), whole: false });
        self.untaken = head.len as usize;
    }

    fn push(&mut self, frame: Frame) {
        assert!(self.untaken == 0, "a frame began inside another");
        assert!(frame.head.kind != 0 && frame.head.link == 0, "a head uses what belongs to the transport");
        self.frames.push_back(frame);
    }

    /// Takes some of `part`.
    pub fn extend(&mut self, part: &[u8], temper: &Temper) -> usize {
        assert!(part.len() <= self.untaken, "more was written than the frame holds");
        let written = part.len().min(temper.bytes.saturating_sub(self.held));
        self.frames.back_mut().expect("a frame is open").bytes.extend_from_slice(&part[..written]);
        self.held += written;
        self.untaken -= written;
        written
    }

    /// Whether there is something to deliver.
    pub fn is_ready(&self) -> bool {
        self.frames.front().is_some_and(|frame| self.delivered.is_none_or(|done| done < frame.bytes.len()))
    }

    /// Loses what follows some point, as a connection does that breaks.
    pub fn lose_tail(&mut self, rng: &mut Rng) {
        self.frames.truncate(rng.usize(..=self.frames.len()));
    }

    /// Delivers the next piece of a channel that [`is_ready`](Self::is_ready).
    pub fn deliver(&mut self, to: &mut impl Inbox, link: LinkId, temper: &Temper, rng: &mut Rng) -> Piece {
        let frame = &self.frames[0];
        let (head, first, done) = (frame.head, self.delivered.is_none(), self.delivered.unwrap_or(0));
        let most = if frame.whole { usize::MAX } else { rng.usize(usize::from(!first)..=temper.piece) };
        let part = &frame.bytes[done..][..most.min(frame.bytes.len() - done)];
        let mut placed = part.len();
        let would_block = rng.percent(5);
        let landed = !first
            && rng.bool()
            && to.land(link, &mut |room| {
                assert!(!room.is_empty() && room.len() <= head.len as usize - done, "the room is not the frame's");
                placed = if would_block { 0 } else { room.len().min(part.len()) };
                room[..placed].copy_from_slice(&part[..placed]);
                placed
            });
        let result = match (first, landed) {
            (true, _) => to.frame(link, &head, part),
            (false, false) => to.more(link, part),
            (false, true) => Ok(()),
        };
        self.held -= placed;
        self.delivered = Some(done + placed).filter(|&done| done < head.len as usize);
        if self.delivered.is_none() {
            self.frames.pop_front();
        }
        Piece { head, first, last: self.delivered.is_none(), landed, result }
    }
}
