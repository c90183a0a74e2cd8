//! Counts what arrives, and drops what arrives again.

use crate::{Head, Inbox, LinkId};
use selvedge_base::error::{Error, Result};
use selvedge_domain::Room;

use crate::replay::{ACKNOWLEDGE, LINE, OWN, RESUME, Replay, span};

/// An acknowledgement that found no frame to ride on gets its own after this many bytes. Where none can ride, it also
/// spares the sender a copy of each loan.
const DUE_AFTER: u64 = 512 << 10;
const DUE_AFTER_WITHOUT_RIDES: u64 = 32 << 10;

#[derive(Default)]
pub struct Receiver {
    /// The end of the last whole frame, and of the last that was the engine's.
    position: u64,
    last_frame: u64,
    /// What the peer has been told.
    told: u64,
    /// The length of the frame that has partly come, and how much of it has.
    open: Option<(usize, usize)>,
    /// Set from a new rail's start until it has caught up with the open frame: how much of that it has brought.
    again: Option<Again>,
}

#[derive(Clone, Copy)]
enum Again {
    Head,
    Payload(usize),
}

impl Receiver {
    /// Prepares for a new rail, and says where it is to start. A frame that was cut short comes again from its head.
    pub fn restart(&mut self) -> u64 {
        self.again = self.open.map(|_| Again::Head);
        self.tell()
    }

    pub fn tell(&mut self) -> u64 {
        self.told = self.position;
        self.position
    }

    /// The acknowledgement for a head: the low bits of the position in lines.
    #[inline]
    pub fn stamp(&mut self, rides: bool) -> u32 {
        if rides {
            self.told = self.position;
        }
        (self.position / LINE as u64) as u32
    }

    pub fn is_owed(&self) -> bool {
        self.told < self.last_frame
    }

    #[inline]
    pub fn is_due(&self, rides: bool) -> bool {
        self.position - self.told >= if rides { DUE_AFTER } else { DUE_AFTER_WITHOUT_RIDES }
    }

    #[inline]
    pub fn is_half_due(&self) -> bool {
        self.position - self.told >= DUE_AFTER_WITHOUT_RIDES / 2
    }

    #[inline]
    fn count(&mut self, len: usize, arrived: usize) {
        if arrived < len {
            self.open = Some((len, arrived));
        } else {
            self.position += span(len);
            (self.open, self.last_frame) = (None, self.position);
        }
    }
}

/// Stands between a rail and the engine.
pub struct Arrivals<'a, I> {
    pub(crate) replay: &'a mut Replay,
    pub(crate) inbox: &'a mut I,
}

impl<I: Inbox> Arrivals<'_, I> {
    /// Takes a frame that is the link's own, or comes before the peer's resumption, or comes again.
    #[cold]
    fn unusual_frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let (replay, own) = (&mut *self.replay, head.kind == OWN && head.len == 0);
        match (replay.receiver.again, replay.receiver.open) {
            _ if own && head.flags == RESUME => {
                let (path, limits) = replay.handle_resumption(head.words[0])?;
                self.inbox.rail_up(link, path, limits);
                Ok(())
            }
            _ if !replay.is_resumed() => Err(Error::Malformed("a frame came before the rail was resumed")),
            (Some(Again::Head), Some((len, _))) if head.len as usize == len => {
                replay.receiver.again = Some(Again::Payload(0));
                self.more(link, part)
            }
            (None, None) if own && head.flags == ACKNOWLEDGE => {
                replay.receiver.position += span(0);
                replay.handle_acknowledgement(head.words[0])
            }
            _ => Err(Error::Malformed("a frame is out of place")),
        }
    }

    /// Takes the acknowledgement in a head. A frame that is sent again carries an old one.
    #[inline]
    fn handle_stamp(&mut self, stamp: u32) -> Result<()> {
        let start = self.replay.log.start();
        match stamp.wrapping_sub((start / LINE as u64) as u32) as i32 {
            lines @ 1.. => self.replay.handle_acknowledgement(start + lines as u64 * LINE as u64),
            _ => Ok(()),
        }
    }
}

impl<I: Inbox> Inbox for Arrivals<'_, I> {
    #[inline(always)]
    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        if head.kind == OWN || self.replay.receiver.open.is_some() || !self.replay.is_resumed() {
            return self.unusual_frame(link, head, part);
        }
        if self.replay.acknowledgements_ride() {
            self.handle_stamp(head.link)?;
        }
        self.replay.receiver.count(head.len as usize, part.len());
        self.inbox.frame(link, head, part)
    }

    fn more(&mut self, link: LinkId, mut part: &[u8]) -> Result<()> {
        let receiver = &mut self.replay.receiver;
        let (len, arrived) = receiver.open.ok_or(Error::Malformed("a piece belongs to no frame"))?;
        if let Some(Again::Payload(brought)) = receiver.again {
            let known = part.len().min(arrived - brought);
            receiver.again = (brought + known < arrived).then_some(Again::Payload(brought + known));
            part = &part[known..];
        }
        if part.is_empty() {
            return Ok(());
        }
        receiver.count(len, arrived + part.len());
        self.inbox.more(link, part)
    }

    fn land(&mut self, link: LinkId, fill: &mut dyn FnMut(&mut Room) -> usize) -> bool {
        let receiver = &mut self.replay.receiver;
        let (None, Some((len, arrived))) = (receiver.again, receiver.open) else { return false };
        self.inbox.land(link, &mut |room| {
            let placed = fill(room);
            receiver.count(len, arrived + placed);
            placed
        })
    }
}
