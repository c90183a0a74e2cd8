//! Lets a link outlive its rails, so that each frame arrives once and in order. It does no I/O and reads no clock.
//!
//! A [`Replay`] keeps what a link has sent until the peer acknowledges it. On each new rail both ends first say how far
//! they have received, and go on from there. An [`Arbiter`] makes both ends settle on the same rail.
//!
//! Positions count the bytes of frames as [`padding`] lays them out. A socket is written straight from the log, so
//! keeping a frame costs no copy of its own. Offsets count the bytes of one rail's stream: its resumption, and then the
//! log from where the peer stood.

mod arbiter;
mod feed;
mod log;
mod receiver;

use std::num::NonZeroU64;

use crate::{HEAD_LEN, Head, Inbox, Limits, Loan, Recall, WHOLE_MAX};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use zerocopy::IntoBytes;

pub use arbiter::Arbiter;
pub use feed::FrameRail;
pub use receiver::Arrivals;

/// Frames are padded to this. The kernel's copy is up to three times slower on some processors when source and target
/// lie a few bytes apart within a page.
pub const LINE: usize = 64;
/// Frames are refused while this many bytes wait for the rail. It is just under the largest segment that a kernel builds.
pub const GATHER: usize = 60 << 10;
/// An open frame gathers this many, so that its pages share system calls.
const GATHER_IN_FRAME: usize = 4 * GATHER;
/// On a striped rail, frames are refused while this many bytes wait for an acknowledgement. That bounds what the peer
/// must keep until its turn.
pub const WINDOW: u64 = 32 << 20;
/// Frames are refused while this many copied bytes wait for an acknowledgement.
pub const KEPT_MAX: usize = 4 << 20;
/// Payloads from this size up start on a line.
const ALIGNED: usize = 1024;
/// A frame with up to this many bytes is laid out in the log without a call.
const SHORT: usize = 4 * LINE - HEAD_LEN;
/// A loan that is not urgent is copied after this many recalls in which nothing was sent or acknowledged.
const QUIET_RECALLS: u32 = 64;
const ZEROS: [u8; LINE] = [0; LINE];

/// The kind of a link's own frames, which the engine never sees.
pub const OWN: u8 = u8::MAX;
/// Their flags. Their first word is a position.
/// A resumption starts each rail, and is not in the log.
const RESUME: u8 = 1;
const ACKNOWLEDGE: u8 = 2;

/// The padding before and after a payload.
#[inline]
pub fn padding(len: usize) -> (usize, usize) {
    let before = if len >= ALIGNED { LINE - HEAD_LEN } else { 0 };
    (before, (HEAD_LEN + before + len).wrapping_neg() % LINE)
}

/// What a frame with `len` bytes of payload adds to a position.
#[inline]
fn span(len: usize) -> u64 {
    let (before, after) = padding(len);
    (HEAD_LEN + before + len + after) as u64
}

/// What is known of the rail that a link has.
#[derive(Clone, Copy)]
struct Attached {
    path: Path,
    limits: Limits,
    /// Our resumption, and how much of it has left.
    resumption: [u8; LINE],
    resumption_sent: usize,
    /// Whether the peer's has come. Until then we do not know where to go on.
    resumed: bool,
    /// Where it said that it stood.
    start: u64,
}

/// One end of a link on a network.
#[derive(Default)]
pub struct Replay {
    log: log::Log,
    rail: Option<Attached>,
    /// How far the rail has taken the log.
    sent: u64,
    is_striped: bool,
    /// The end of the last frame in the log that is the engine's.
    last_frame: u64,
    /// What the frame that is being added still lacks, its padding, and whether it may borrow.
    lacking: usize,
    tail: usize,
    may_borrow: bool,
    feed: feed::Feed,
    receiver: receiver::Receiver,
    /// What `sent` and the log's start were at the last recall, and for how many they have been.
    quiet: ((u64, u64), u32),
}

impl Replay {
    /// Starts to use a new rail. Frames wait until the peer has said where it stands.
    pub fn attach(&mut self, path: Path, limits: Limits) {
        let mut resumption = ZEROS;
        let head = Head { kind: OWN, flags: RESUME, words: [self.receiver.restart(), 0], ..Head::default() };
        resumption[..HEAD_LEN].copy_from_slice(head.as_bytes());
        self.rail = Some(Attached { path, limits, resumption, resumption_sent: 0, resumed: false, start: 0 });
        (self.feed, self.is_striped) = Default::default();
    }

    /// Stops using the rail, which touches the log no more.
    pub fn detach(&mut self) {
        self.rail = None;
    }

    /// Whether it has a rail on which both ends have said where they stand.
    pub fn is_resumed(&self) -> bool {
        self.rail.is_some_and(|rail| rail.resumed)
    }

    /// Whether its rail carries bytes as they lie in the log, with the acknowledgement in each head.
    #[inline]
    fn acknowledgements_ride(&self) -> bool {
        matches!(self.rail, Some(Attached { path: Path::Tcp, .. }))
    }

    /// Whether the next frame would be taken.
    #[inline]
    pub fn has_room(&self) -> bool {
        let is_in_window = || self.log.end() - self.log.start() < WINDOW;
        self.unsent_len() < GATHER && self.log.copied() < KEPT_MAX && (!self.is_striped || is_in_window())
    }

    /// Whether the rail must take bytes before more are copied.
    #[inline]
    pub fn has_gathered(&self) -> bool {
        self.unsent_len() >= if self.is_in_frame() { GATHER_IN_FRAME } else { GATHER }
    }

    /// Says whether the rail's bytes may arrive out of order.
    pub fn set_striped(&mut self, is_striped: bool) {
        self.is_striped = is_striped;
    }

    /// The bytes in the log that the rail has not taken.
    #[inline]
    pub fn unsent_len(&self) -> usize {
        (self.log.end() - self.sent) as usize
    }

    /// Whether the rail has bytes to take.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.rail.as_ref().is_some_and(|rail| rail.resumption_sent < LINE || rail.resumed && self.sent < self.log.end())
    }

    /// Whether the peer has acknowledged every frame of the engine's.
    pub fn is_acknowledged(&self) -> bool {
        self.log.start() >= self.last_frame && self.lacking == 0
    }

    /// How far the peer has acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.log.start()
    }

    /// Whether a frame is partly added.
    #[inline]
    pub fn is_in_frame(&self) -> bool {
        self.lacking > 0
    }

    /// Adds a whole frame, or returns false.
    #[inline]
    pub fn put(&mut self, head: &Head, first: &[u8], second: &[u8]) -> bool {
        if head.len as usize <= SHORT && self.has_room() {
            self.add_short(head, first, second, self.acknowledgements_ride());
            return true;
        }
        let begun = self.begin(head);
        if begun && self.lacking > 0 {
            self.log.copy(first);
            self.log.copy(second);
            self.end_frame();
        }
        begun
    }

    #[inline(always)]
    fn add_short(&mut self, head: &Head, first: &[u8], second: &[u8], rides: bool) {
        let len = first.len() + second.len();
        self.log.begin_frame();
        self.last_frame = self.log.end() + span(len);
        let (place, payload) = self.log.add_lines((HEAD_LEN + len).div_ceil(LINE)).split_at_mut(HEAD_LEN);
        place.copy_from_slice(Head { link: self.receiver.stamp(rides), ..*head }.as_bytes());
        selvedge_domain::copy(payload, first);
        if !second.is_empty() {
            selvedge_domain::copy(&mut payload[first.len()..], second);
        }
    }

    /// Starts a frame, or returns false.
    #[inline]
    pub fn begin(&mut self, head: &Head) -> bool {
        let room = self.has_room();
        if room {
            self.last_frame = self.log.end() + span(head.len as usize);
            self.open_frame(head);
        }
        room
    }

    #[inline]
    fn open_frame(&mut self, head: &Head) {
        let (len, rides) = (head.len as usize, self.acknowledgements_ride());
        let (before, after) = padding(len);
        self.log.begin_frame();
        self.log.copy(Head { link: self.receiver.stamp(rides), ..*head }.as_bytes());
        if before > 0 {
            self.log.copy(&ZEROS[..before]);
        }
        // A short frame must lie in one piece.
        (self.lacking, self.tail, self.may_borrow) = (len, after, len > WHOLE_MAX);
        if len == 0 {
            self.end_frame();
        }
    }

    #[inline]
    fn end_frame(&mut self) {
        self.log.copy(&ZEROS[..self.tail]);
        self.lacking = 0;
    }

    fn note_added(&mut self, len: usize) {
        self.lacking -= len;
        if len > 0 && self.lacking == 0 {
            self.end_frame();
        }
    }

    /// Copies some of `part` into the open frame, and says how much.
    pub fn extend(&mut self, part: &[u8]) -> usize {
        if self.may_borrow && self.has_gathered() {
            return 0;
        }
        let part = &part[..part.len().min(GATHER_IN_FRAME)];
        if self.may_borrow {
            self.log.begin_frame();
        }
        self.log.copy(part);
        self.note_added(part.len());
        part.len()
    }

    /// As [`extend`](Self::extend), but it may keep `part` itself.
    ///
    /// # Safety
    /// The bytes must stay as they are until the loan is returned, by [`recall`](Self::recall) or
    /// [`return_loans`](Self::return_loans), or until this is dropped.
    pub unsafe fn lend(&mut self, part: &[u8]) -> (usize, Option<Loan>) {
        if !self.may_borrow || part.is_empty() {
            return (self.extend(part), None);
        }
        // SAFETY: the caller's promise.
        unsafe { self.log.borrow(part) };
        let loan = NonZeroU64::new(self.log.end()).map(Loan);
        self.note_added(part.len());
        (part.len(), loan)
    }

    /// As [`Outbox::recall`](crate::Outbox::recall).
    pub fn recall(&mut self, Loan(end): Loan, urgent: bool) -> Recall {
        if self.log.has_returned(end.get()) {
            return Recall::Returned;
        } else if self.sent < end.get() {
            // The rail may be reading it, and it may be long before the peer has room.
            return Recall::Later;
        }
        if !urgent && self.acknowledgements_ride() && self.unsent_len() >= GATHER {
            // The peer is the slower end, so its acknowledgement comes before the caller could send more.
            return Recall::Later;
        }
        let state = (self.sent, self.log.start());
        self.quiet = (state, if self.quiet.0 == state { self.quiet.1.saturating_add(1) } else { 0 });
        // Any other rail has taken a loan only when it has arrived, so the acknowledgement is about to come.
        if !(urgent && self.acknowledgements_ride()) && self.quiet.1 < QUIET_RECALLS {
            return Recall::Soon;
        }
        self.log.return_loans(end.get());
        Recall::Returned
    }

    /// Copies whatever is borrowed. The rail must have let go of it.
    pub fn return_loans(&mut self) {
        self.log.return_loans(u64::MAX);
    }

    /// The offset of a position that is not before the rail's start.
    #[inline]
    fn offset_of(&self, position: u64) -> u64 {
        LINE as u64 + self.rail.as_ref().filter(|rail| rail.resumed).map_or(0, |rail| position - rail.start)
    }

    /// The offset up to which the rail has taken its stream.
    #[inline]
    pub fn taken(&self) -> u64 {
        self.offset_of(self.sent) - self.rail.as_ref().map_or(0, |rail| LINE - rail.resumption_sent) as u64
    }

    /// The offset up to which it may.
    #[inline]
    pub fn stream_len(&self) -> u64 {
        self.offset_of(self.log.end())
    }

    /// The offset before which the peer has everything. Those bytes are gone.
    #[inline]
    pub fn confirmed(&self) -> u64 {
        Some(self.offset_of(self.log.start().min(self.sent))).filter(|&offset| offset > LINE as u64).unwrap_or(0)
    }

    /// The rail's stream from an offset that is not before [`confirmed`](Self::confirmed).
    #[inline]
    pub fn stream_from(&self, offset: u64) -> impl Iterator<Item = &[u8]> {
        let resumption = self.rail.as_ref().and_then(|rail| rail.resumption.get(offset as usize..));
        let from = match &self.rail {
            Some(rail) if rail.resumed => rail.start + offset.saturating_sub(LINE as u64),
            _ => self.log.end(),
        };
        resumption.filter(|rest| !rest.is_empty()).into_iter().chain(self.log.runs_from(from))
    }

    /// Notes that the rail has taken its stream up to `offset`, if it had not already.
    #[inline]
    pub fn advance_to(&mut self, offset: u64) {
        self.advance(offset.saturating_sub(self.taken()) as usize);
    }

    /// Notes that the rail has taken `len` more bytes.
    #[inline]
    pub fn advance(&mut self, mut len: usize) {
        if let Some(rail) = self.rail.as_mut().filter(|rail| rail.resumption_sent < LINE) {
            let part = len.min(LINE - rail.resumption_sent);
            (rail.resumption_sent, len) = (rail.resumption_sent + part, len - part);
        }
        self.sent += len as u64;
    }

    /// What the rail is to deliver to. It passes each of the engine's bytes on once.
    #[inline]
    pub fn arrivals<'a, I: Inbox>(&'a mut self, inbox: &'a mut I) -> Arrivals<'a, I> {
        Arrivals { replay: self, inbox }
    }

    /// Whether the peer is keeping frames that we have.
    pub fn owes_acknowledgement(&self) -> bool {
        self.receiver.is_owed()
    }

    /// Acknowledges if enough has come to be worth a frame. Call it after a delivery.
    #[inline]
    pub fn acknowledge_if_due(&mut self) {
        if self.receiver.is_due(self.acknowledgements_ride()) && !self.is_in_frame() {
            self.acknowledge();
        }
    }

    /// Acknowledges a little early, where that can share the packet of a frame that is about to be added.
    #[inline]
    pub fn acknowledge_in_passing(&mut self) {
        if self.receiver.is_half_due() {
            self.acknowledge();
        }
    }

    /// Says how far we have received, unless a frame is open. It needs no room, or two full logs would never empty.
    #[cold]
    pub fn acknowledge(&mut self) {
        if !self.is_in_frame() {
            let position = self.receiver.tell();
            self.open_frame(&Head { kind: OWN, flags: ACKNOWLEDGE, words: [position, 0], ..Head::default() });
        }
    }

    /// Frees the memory that only a busy link needs.
    pub fn shrink(&mut self) {
        self.log.shrink();
    }

    /// Drops what the peer has.
    fn handle_acknowledgement(&mut self, position: u64) -> Result<()> {
        if position > self.log.end() {
            return Err(Error::Malformed("the peer acknowledges what was never sent"));
        }
        self.log.acknowledge(position, self.sent);
        Ok(())
    }

    fn handle_resumption(&mut self, position: u64) -> Result<(Path, Limits)> {
        let rail = self.rail.as_mut().filter(|rail| !rail.resumed);
        let rail = rail.ok_or(Error::Malformed("the peer resumes a rail twice"))?;
        let unfinished = if self.lacking > 0 { self.lacking + self.tail } else { 0 };
        if !self.log.starts_frame(position, self.log.end() + unfinished as u64) {
            return Err(Error::Malformed("the peer resumes where no frame starts"));
        }
        (rail.resumed, self.sent) = (true, position);
        rail.start = position;
        self.log.acknowledge(position, position);
        Ok((rail.path, rail.limits))
    }
}
