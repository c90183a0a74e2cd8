//! Our operations, from the call that posts them to their outcome, and all else that goes into a link.

mod abort;
mod batch;
mod cancel;
pub mod channel;
mod device;
mod flush;
mod gather;
pub mod group;
mod inspect;
mod link_end;
mod list;
mod loan;
mod offer;
mod one_sided;
pub mod operation;
mod outcome;
mod post;
pub mod pump;
pub mod queue;
mod replies;
mod start;
pub mod stream;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Settings;
use selvedge_domain::{Buffer, RegionPin};
use selvedge_wire::{FRAME_MAX, LinkId, Name, Outbox};

use crate::access::read::Read;
use crate::collections::link_queue::LinkQueue;
use crate::collections::slab::Slab;
use crate::ids::{ChannelNumber, OperationId, WireId};
use crate::send::flush::ClosingChannel;
use crate::send::group::Group;
use crate::send::operation::{Operations, Stage};
use crate::send::pump::OpenFrame;
use crate::send::replies::Replies;
use crate::send::stream::{SharedCopy, Stream};
use crate::{GroupId, Work};

/// The sending half of an engine.
pub struct Sender<T> {
    operations: Operations<T>,
    groups: Slab<GroupId, Group<T>>,
    /// Peers that may have something to flush.
    unflushed: Vec<LinkId>,
    closing: Vec<ClosingChannel>,
    /// The links that may have borrowed the bytes of a region.
    lending: LinkQueue,
    last_channel: ChannelNumber,
    cancel_index: Option<Box<cancel::CancelIndex>>,
    /// A failure that no flush had taken when its peer was forgotten.
    orphaned_failure: Option<Error>,
    /// Exposures that ended during a delivery, when there was no outbox to tell.
    to_conceal: Vec<(LinkId, Name)>,
    /// The operation that the caller is posting now. Its outcome is returned, not reported.
    posting: Option<OperationId>,
    posted: Option<Result<()>>,
    /// Whether that caller has promised more, and the bytes that the NICs have not been told of for that reason.
    more_follow: bool,
    unrung: usize,
    fences: u32,
    /// Where the body of an announcement is put together.
    scratch: Vec<u8>,
    queue_limit: usize,
    close_timeout: Duration,
    fragment: usize,
    refusals: u64,
}

impl<T> Sender<T> {
    pub fn new(settings: &Settings) -> Self {
        Self {
            operations: Slab::new(),
            groups: Slab::new(),
            unflushed: Vec::new(),
            closing: Vec::new(),
            lending: LinkQueue::default(),
            last_channel: ChannelNumber::FIRST,
            cancel_index: None,
            orphaned_failure: None,
            to_conceal: Vec::new(),
            posting: None,
            posted: None,
            more_follow: false,
            unrung: 0,
            fences: 0,
            scratch: Vec::new(),
            queue_limit: settings.send_queue.max(1),
            close_timeout: settings.close_timeout,
            fragment: settings.fragment_size.unwrap_or(FRAME_MAX).clamp(1, FRAME_MAX),
            refusals: 0,
        }
    }

    /// Whether the caller is in the call that posts an operation.
    pub fn is_posting(&self) -> bool {
        self.posting.is_some()
    }

    /// Whether the NICs are to hear of new transfers now, rather than with those that are promised.
    pub fn rings_nics(&mut self) -> bool {
        let rings = !self.more_follow || self.unrung >= gather::ENOUGH;
        self.unrung *= usize::from(!rings);
        rings
    }

    /// Keeps for the next flush of all channels what the channels of a peer that is being forgotten could not tell.
    pub fn inherit_failure(&mut self, channels: &channel::Channels) {
        self.orphaned_failure = self.orphaned_failure.or(channels.unreported());
    }

    /// Takes back what operations that have ended had exposed.
    pub fn conceal_ended(&mut self, out: &mut impl Outbox) {
        for (link, name) in self.to_conceal.drain(..) {
            out.conceal(link, name);
        }
    }

    /// The read that a data frame names, and the range that it still lacks.
    pub fn read_named(&self, link: LinkId, named: WireId<OperationId>) -> Option<(OperationId, Range<usize>)> {
        let id = self
            .operations
            .resolve(named, |it| it.link == link && it.work() == Work::Read && it.stage() == Stage::Sent)?;
        Some((id, self.operations[id].cursor.rest()))
    }

    /// Lets a list of reads go on at `offset`, since the peer leaves out the ranges that it refuses.
    pub fn skip_refused(&mut self, link: LinkId, named: WireId<OperationId>, offset: u64) {
        if let Some((id, room)) = self.read_named(link, named)
            && self.operations[id].list.is_some()
            && room.contains(&(offset as usize))
        {
            self.operations[id].cursor.seek(offset as usize);
        }
    }

    /// Copies the next bytes of a read to its buffer. [`advance_read`](Self::advance_read) counts them.
    pub fn fill_read(&mut self, id: OperationId, bytes: &[u8]) {
        let read = &mut self.operations[id];
        read.buffer.write_piece(read.cursor.moved(), bytes, read.wanted());
    }

    /// The buffer of a read, and where in it the next bytes go.
    pub fn target_of_read(&mut self, id: OperationId) -> (&mut Buffer, usize) {
        let read = &mut self.operations[id];
        (&mut read.buffer, read.cursor.moved())
    }

    pub fn advance_read(&mut self, id: OperationId, len: usize) {
        let cursor = &mut self.operations[id].cursor;
        cursor.seek(cursor.moved() + len);
    }
}

/// What goes into one link, beside the peer's queue of requests.
#[derive(Default)]
pub struct Outgoing {
    replies: Replies,
    pub streams: VecDeque<Stream>,
    /// The peer's reads that its device is copying, each with its bytes.
    pub offered: Vec<(Box<Read>, RegionPin)>,
    /// Our reads that our device is copying.
    pulling: VecDeque<WireId<OperationId>>,
    /// The peer's reads that are all sent, and are answered when the link has let go of their bytes.
    returning: VecDeque<Box<Read>>,
    open_frame: OpenFrame,
    /// Whether a request goes next, if a stream is ready too.
    requests_turn: bool,
    shared_copy: Option<SharedCopy>,
}

impl Outgoing {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        matches!(self.open_frame, OpenFrame::Nothing)
    }

    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        !self.replies.is_empty() || !self.streams.is_empty()
    }

    #[inline(always)]
    pub fn has_shared_copy(&self) -> bool {
        self.shared_copy.is_some()
    }

    #[inline(always)]
    pub fn reply_bytes(&self) -> usize {
        self.replies.len()
    }

    #[inline(always)]
    pub fn stream_count(&self) -> usize {
        self.streams.len() + self.returning.len() + self.offered.len()
    }

    #[inline(always)]
    pub fn is_pulling(&self) -> bool {
        !self.pulling.is_empty()
    }

    #[inline(always)]
    pub fn has_returning_reads(&self) -> bool {
        !self.returning.is_empty()
    }

    pub fn add_read(&mut self, read: Read) {
        self.streams.push_back(Stream::Read(Box::new(read)));
    }

    /// Whether the first stream is a read that a NIC is to serve.
    #[inline]
    pub fn has_nic_read(&self) -> bool {
        matches!(self.streams.front(), Some(Stream::Read(read)) if read.nic.is_used())
    }

    pub fn nic_read(&mut self) -> Option<&mut Read> {
        match self.streams.front_mut() {
            Some(Stream::Read(read)) if read.nic.is_used() => Some(read),
            _ => None,
        }
    }
}
