//! Keeps a receiver's memory bounded. A request costs its sender one frame, and an eager message also its bytes.
//!
//! A receiver tops a peer up when half its window is gone, if the budgets allow. A window doubles each time.
//! Without bytes a sender announces its messages, and without frames it waits.

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Settings;
use selvedge_wire::LinkId;

use crate::frame::{Frame, Grant};
use crate::receive::matching::TINY;
use crate::{Engine, Face};

const FIRST_FRAMES: i32 = 256;
/// The window of a peer that holds little while others have spent the budget for headers.
const FRAME_FLOOR: i32 = 64;
/// The most requests that one peer may have on their way, and so the most by which it can exceed the header budget.
pub const FRAME_WINDOW_MAX: i32 = 4096;
/// The bytes that every peer may have on their way, and so the most by which it can exceed the payload budget.
pub const BYTE_FLOOR: i32 = 128 << 10;
const BYTE_WINDOW_MAX: i32 = 8 << 20;
/// A peer that leaves this many bytes of replies, or this many streams, untaken gets no more frames.
const REPLY_BACKLOG: usize = 256 << 10;
const STREAM_BACKLOG: usize = 4096;

/// What an eager message costs. `len` is at most a frame's.
#[inline(always)]
pub fn cost(len: usize) -> i32 {
    (len & !(TINY - 1)) as i32
}

impl Frame {
    /// The bytes of credit that a request with a payload of `len` bytes costs. A reply is free.
    #[inline(always)]
    pub fn cost(&self, len: usize) -> Option<i32> {
        match self {
            Self::Message { .. } => Some(cost(len)),
            Self::Announce(_) | Self::Ping { .. } | Self::WriteList { .. } | Self::ReadList { .. } => Some(0),
            Self::Write { .. } | Self::OpenWrite { .. } | Self::Read { .. } | Self::Atomic { .. } => Some(0),
            _ => None,
        }
    }
}

/// What we may still send to a peer.
pub struct SendCredit {
    frames: i32,
    bytes: i32,
    /// Whether the peer has said that no more bytes come for now.
    spent: bool,
    /// Whether the peer has said that no more frames come for now.
    full: bool,
    /// All frames granted so far, less the pings sent, with wrapping.
    granted: u64,
}

impl Default for SendCredit {
    fn default() -> Self {
        Self { frames: FIRST_FRAMES, bytes: BYTE_FLOOR, spent: false, full: false, granted: FIRST_FRAMES as u64 }
    }
}

impl SendCredit {
    #[inline(always)]
    pub fn covers(&self, cost: i32) -> bool {
        self.frames > 0 && (cost == 0 || self.bytes >= cost)
    }

    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        self.frames > 0
    }

    #[inline]
    pub fn has_bytes(&self, cost: i32) -> bool {
        self.bytes >= cost
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: i32) {
        self.frames -= 1;
        self.bytes -= cost;
    }

    /// Whether the peer is sure to answer a shortage of this size, with more bytes or with word that it has none.
    pub fn worth_waiting_for(&self, cost: i32) -> bool {
        !self.spent && cost <= BYTE_FLOOR / 2
    }

    /// Whether no request can leave until the peer's program takes messages.
    pub fn is_withheld(&self) -> bool {
        self.full && self.frames == 0
    }

    /// Leaves the last request out of the count.
    pub fn uncount(&mut self) {
        self.granted = self.granted.wrapping_sub(1);
    }

    /// How many requests have been sent.
    pub fn requests(&self) -> u64 {
        self.granted.wrapping_sub(self.frames as u64)
    }

    pub fn receive(&mut self, grant: Grant) -> Result<()> {
        let add = |to: i32, more: u64| {
            i32::try_from(more).ok().and_then(|more| to.checked_add(more)).ok_or(Error::Malformed("too much credit"))
        };
        self.frames = add(self.frames, grant.frames)?;
        self.bytes = add(self.bytes, grant.bytes)?;
        self.granted = self.granted.wrapping_add(grant.frames);
        self.spent = grant.spent;
        self.full = grant.full;
        Ok(())
    }
}

/// What a peer may still send to us.
pub struct ReceiveCredit {
    /// The credit above half the window. The peer needs credit when either is negative.
    frame_slack: i32,
    byte_slack: i32,
    frame_window: i32,
    byte_window: i32,
    /// As [`SendCredit::granted`].
    granted: u64,
    told_spent: bool,
    told_full: bool,
    /// Whether it announced a message for want of credit.
    wants_more: bool,
}

impl Default for ReceiveCredit {
    fn default() -> Self {
        Self {
            frame_slack: FIRST_FRAMES / 2,
            byte_slack: BYTE_FLOOR / 2,
            frame_window: FIRST_FRAMES,
            byte_window: BYTE_FLOOR,
            granted: FIRST_FRAMES as u64,
            told_spent: false,
            told_full: false,
            wants_more: false,
        }
    }
}

impl ReceiveCredit {
    /// Whether a request would leave the peer in no new need of credit.
    #[inline(always)]
    pub fn has_slack_for(&self, cost: i32) -> bool {
        self.frame_slack > 0 && (cost == 0 || self.byte_slack >= cost)
    }

    /// Charges a request, and says whether the peer is short of credit now.
    #[inline(always)]
    pub fn charge(&mut self, cost: i32) -> bool {
        self.frame_slack -= 1;
        self.byte_slack -= cost;
        self.frame_slack | self.byte_slack < 0
    }

    /// Leaves the last request out of the count.
    pub fn uncount(&mut self) {
        self.granted = self.granted.wrapping_sub(1);
    }

    /// How many requests have come.
    pub fn requests(&self) -> u64 {
        self.granted.wrapping_sub(self.frames() as u64)
    }

    fn frames(&self) -> i32 {
        self.frame_slack + self.frame_window / 2
    }

    fn bytes(&self) -> i32 {
        self.byte_slack + self.byte_window / 2
    }

    /// The part of the window that is set aside from the budget.
    fn promised(&self) -> usize {
        (self.byte_window - BYTE_FLOOR) as usize
    }

    /// Fills a window of a new size, and returns the credit that this takes.
    fn fill_frames(&mut self, window: i32) -> u64 {
        let (had, window) = (self.frames(), window.max(self.frames()));
        self.frame_window = window;
        self.frame_slack = window - window / 2;
        self.granted = self.granted.wrapping_add((window - had) as u64);
        (window - had) as u64
    }

    fn fill_bytes(&mut self, window: i32) -> u64 {
        let (had, window) = (self.bytes(), window.max(self.bytes()));
        self.byte_window = window;
        self.byte_slack = window - window / 2;
        (window - had) as u64
    }
}

pub struct Budget {
    payloads: usize,
    headers: usize,
    /// The unexpected messages.
    held: usize,
    /// The sum of every [`ReceiveCredit::promised`].
    promised: usize,
    /// The bytes of operations that own a copy of what they send.
    copied: usize,
    warned: bool,
}

impl Budget {
    pub fn new(settings: &Settings) -> Self {
        Self {
            payloads: settings.payload_budget,
            headers: settings.header_budget,
            held: 0,
            promised: 0,
            copied: 0,
            warned: false,
        }
    }

    #[inline(always)]
    pub fn held(&self) -> usize {
        self.held
    }

    #[inline(always)]
    pub fn promised(&self) -> usize {
        self.promised
    }

    #[inline(always)]
    pub fn copied(&self) -> usize {
        self.copied
    }

    #[inline(always)]
    pub fn add_held(&mut self, count: usize) {
        self.held += count;
    }

    #[inline(always)]
    pub fn remove_held(&mut self, count: usize) {
        self.held -= count;
    }

    #[inline(always)]
    pub fn add_copied(&mut self, bytes: usize) {
        self.copied += bytes;
    }

    #[inline(always)]
    pub fn remove_copied(&mut self, bytes: usize) {
        self.copied -= bytes;
    }

    /// Frees what was set aside for a link that has ended.
    pub fn take_back_window(&mut self, credit: &ReceiveCredit) {
        self.promised -= credit.promised();
    }
}

impl<F: Face> Engine<F> {
    #[inline(always)]
    pub(crate) fn charge(&mut self, link: LinkId, cost: i32) -> Result<()> {
        if self.peers[link].link.receive_credit.charge(cost) { self.note_low_credit(link) } else { Ok(()) }
    }

    /// Whether the budget for payloads has room for `len` more bytes.
    pub fn has_room_for(&self, len: usize) -> bool {
        len <= self.budget.payloads.saturating_sub(self.receiver.payload_bytes() + self.budget.promised)
    }

    /// Whether we may keep one more copy of something for a peer. One peer cannot use up another's share.
    pub(crate) fn may_copy_for(&self, link: LinkId) -> bool {
        self.budget.copied < self.budget.payloads || self.peers[link].sends.copied() < BYTE_FLOOR as usize
    }

    pub(crate) fn ask_for_wider_window(&mut self, link: LinkId) -> Result<()> {
        let credit = &mut self.peers[link].link.receive_credit;
        credit.wants_more = !credit.told_spent;
        self.note_low_credit(link)
    }

    #[cold]
    pub(crate) fn note_low_credit(&mut self, link: LinkId) -> Result<()> {
        let peer = &self.peers[link];
        if peer.link.receive_credit.frames() < 0 || peer.link.receive_credit.bytes() < 0 {
            return Err(Error::Malformed("the peer sent more than its credit"));
        }
        self.work.note_needs_credit(link);
        Ok(())
    }

    /// Gives a peer what the budgets allow. Returns whether it still needs credit.
    pub(crate) fn grant_credit_to(&mut self, link: LinkId, unread: usize) -> bool {
        let (peer, budget) = (&mut self.peers[link], &mut self.budget);
        let closing = peer.link.is_closing();
        let credit = &mut peer.link.receive_credit;
        let (mut frames, mut bytes) = (0, 0);
        let (was_spent, was_full) = (credit.told_spent, credit.told_full);

        let backlog =
            peer.link.outgoing.reply_bytes() > REPLY_BACKLOG || peer.link.outgoing.stream_count() > STREAM_BACKLOG;
        if credit.frame_slack < 0 && !backlog {
            if closing || budget.held + unread < budget.headers {
                let widest = budget.headers.clamp(FIRST_FRAMES as usize, FRAME_WINDOW_MAX as usize) as i32;
                frames = credit.fill_frames((2 * credit.frame_window).min(widest));
            } else if peer.messages.held() < FRAME_FLOOR as u32 && unread < budget.headers {
                frames = credit.fill_frames(FRAME_FLOOR);
            } else if !std::mem::replace(&mut budget.warned, true) {
                selvedge_base::fault!(
                    "{} messages are unmatched or unread, so new messages wait",
                    budget.held + unread
                );
            }
            credit.told_full = frames == 0;
        }

        if credit.byte_slack < 0 || credit.wants_more {
            let others = budget.promised - credit.promised();
            let free = budget.payloads.saturating_sub(self.receiver.payload_bytes() + others);
            // After a shortage, a trickle of free bytes is not worth a frame each time.
            let enough = if was_spent { budget.payloads / 16 } else { 0 };
            let spent = free <= enough && !closing;
            if !spent {
                let extra = free.min((budget.payloads / 4).saturating_sub(others)).min(BYTE_WINDOW_MAX as usize);
                let growth = if credit.wants_more { 4 } else { 2 };
                bytes = credit.fill_bytes((growth * credit.byte_window).min(BYTE_FLOOR + extra as i32));
                budget.promised = others + credit.promised();
            }
            credit.told_spent = spent && credit.byte_slack < 0;
            credit.wants_more = false;
        }

        let (spent, still) = (credit.told_spent, credit.frame_slack | credit.byte_slack < 0);
        if frames > 0 || bytes > 0 || spent != was_spent || credit.told_full != was_full {
            let full = credit.told_full;
            self.reply(link, Frame::Credit(Grant { frames, bytes, spent, full }));
        }
        still
    }

    pub(crate) fn check_credit(&self) {
        let promised = self.peers.iter().map(|peer| peer.link.receive_credit.promised()).sum();
        assert_eq!(self.budget.promised, promised, "the budget for payloads");
        for peer in self.peers.iter() {
            assert!(
                peer.link.send_credit.frames >= 0 && peer.link.send_credit.bytes >= 0,
                "more was sent than the credit"
            );
            assert!(!peer.link.has_confirmed(peer.link.send_credit.requests() + 1), "more is confirmed than was sent");
        }
    }
}
