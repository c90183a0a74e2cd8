//! Accepts sends, writes, reads and atomics.

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Buffer, Rights, WORD_MAX};
use selvedge_wire::{FRAME_MAX, Head, LinkId, Outbox, PeerId};

use crate::credit::cost;
use crate::frame::{Ack, MessageHead, Update};
use crate::ids::{ChannelNumber, OperationId};
use crate::peer::Peer;
use crate::send::operation::{Cursor, Fence, Operation, Prefix, Request, Stage};
use crate::{
    ACTIVE_HEADER_MAX, ATOMIC_MAX, AtomicRequest, ChannelId, Completion, Engine, Envelope, Face, Gather, How, Level,
    Posted, Protocol, Remote, Work, frame,
};

/// Puts a frame with this head into a link, or gives nothing and does nothing.
pub trait Put<R>: FnOnce(LinkId, &Head) -> Option<R> {}

impl<R, P: FnOnce(LinkId, &Head) -> Option<R>> Put<R> for P {}

#[inline(always)]
fn whole(out: &mut impl Outbox, first: &[u8], second: &[u8]) -> impl Put<()> {
    #[inline(always)]
    move |link: LinkId, head: &Head| out.put(link, head, first, second).then_some(())
}

#[inline(always)]
fn put_now<R>(peer: &mut Peer, head: Head, len: usize, cost: i32, put: impl Put<R>) -> Option<R> {
    if len >= peer.fast_below() || !peer.link.send_credit.covers(cost) {
        return None;
    }
    put(peer.id().index, &Head { len: len as u32, ..head }).inspect(|_| peer.link.send_credit.spend(cost))
}

impl<T> Operation<T> {
    /// Whether a send or write would, if it left now, leave whole in one frame that the link copies.
    fn is_one_put(&self, peer: &Peer) -> bool {
        let len = self.prefix.bytes().len() + self.buffer.len();
        let eager =
            self.protocol == Protocol::Eager && !peer.sends.has_queued() && peer.link.send_credit.has_bytes(cost(len));
        let is_framed = |key| !peer.link.reach.as_ref().is_some_and(|reach| reach.knows(key));
        len <= peer.limits().inline
            && self.buffer.contiguous().is_some()
            && (matches!(self.request, Request::Write { remote } if is_framed(remote.key))
                || self.work() == Work::Send && eager)
    }
}

impl<F: Face> Engine<F> {
    /// Sends a message at once, or returns false and does nothing.
    #[inline(always)]
    pub fn try_send(&mut self, out: &mut impl Outbox, peer: PeerId, envelope: Envelope, bytes: &[u8]) -> bool {
        self.send_by(peer, envelope, bytes.len(), whole(out, bytes, &[])).is_some() || {
            std::hint::cold_path();
            self.try_put_in_pieces(out, peer, frame::message_head(envelope), bytes)
        }
    }

    /// Has `put` send a message of `len` bytes as one frame, if that may leave now. Nothing is sent unless it gives a value.
    #[inline(always)]
    pub fn send_by<R>(&mut self, peer: PeerId, envelope: Envelope, len: usize, put: impl Put<R>) -> Option<R> {
        put_now(self.peers.named(peer)?, frame::message_head(envelope), len, cost(len), put)
    }

    /// As [`send_by`](Self::send_by), for an active message. The lengths are those of its header and of all.
    #[inline(always)]
    pub fn send_active_by<R>(&mut self, peer: PeerId, word: u64, lens: (usize, usize), put: impl Put<R>) -> Option<R> {
        put_now(self.peers.named(peer)?, frame::active_head(word, lens.0 as u16), lens.1, cost(lens.1), put)
    }

    /// As [`send_by`](Self::send_by), for a write to a peer that only frames can reach.
    #[inline(always)]
    pub fn write_by<R>(&mut self, channel: ChannelId, remote: Remote, len: usize, put: impl Put<R>) -> Option<R> {
        let peer = self.peers.named(channel.peer).filter(|it| it.link.mapped.is_none() && it.link.reach.is_none())?;
        put_now(peer, frame::write_head(channel.number, remote), len, 0, put)
    }

    /// Spares an eager message that is too long to go inline the cost of an operation.
    #[inline(never)]
    fn try_put_in_pieces(&mut self, out: &mut impl Outbox, id: PeerId, head: Head, bytes: &[u8]) -> bool {
        let Some(peer) = self.peers.named(id).filter(|peer| peer.fast_below() > 0) else { return false };
        let len = bytes.len();
        let sent = (peer.fast_below()..peer.limits().rendezvous.min(FRAME_MAX)).contains(&len)
            && peer.link.send_credit.covers(cost(len))
            && out.put_in_pieces(id.index, &Head { len: len as u32, ..head }, bytes);
        if sent {
            peer.link.send_credit.spend(cost(len));
        }
        sent
    }

    /// Sends a short active message at once, or returns false and does nothing.
    #[inline(always)]
    pub fn try_send_active(
        &mut self,
        out: &mut impl Outbox,
        peer: PeerId,
        word: u64,
        header: &[u8],
        bytes: &[u8],
    ) -> bool {
        self.send_active_by(peer, word, (header.len(), header.len() + bytes.len()), whole(out, header, bytes)).is_some()
    }

    /// Sends a short write at once, or returns false and does nothing. Its failure is a [`Loss`](crate::Loss).
    #[inline(always)]
    pub fn try_write(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        remote: Remote,
        bytes: &[u8],
    ) -> bool {
        let ChannelId { peer, number } = channel.into();
        if self.peers.named(peer).is_some_and(|peer| peer.link.mapped.is_some()) {
            std::hint::cold_path();
            if self.put_mapped(out, peer.index, remote, bytes) {
                return true;
            }
            self.peers[peer.index].link.note_access();
        } else if let Some(reach) = self.peers.named(peer).and_then(|peer| peer.link.reach.as_ref()) {
            if reach.knows(remote.key) {
                return false;
            }
            self.peers[peer.index].link.note_access_by_frames(out, peer.index);
        }
        let head = frame::write_head(number, remote);
        self.peers.named(peer).and_then(|peer| put_now(peer, head, bytes.len(), 0, whole(out, bytes, &[]))).is_some()
    }

    /// Sends a message.
    pub fn send(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        envelope: Envelope,
        buffer: Buffer,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        let request = Request::Message(MessageHead::Queued(envelope));
        let operation = Operation::new(completion.into(), request, Ack::NONE, Prefix::EMPTY, buffer);
        self.post_message(out, channel.into(), operation, how)
    }

    /// Sends a message that the peer's face hands to a handler. The header is copied.
    #[expect(clippy::too_many_arguments, reason = "a send's arguments, with a header")]
    pub fn send_active(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        word: u64,
        header: &[u8],
        buffer: Buffer,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        if header.len() > ACTIVE_HEADER_MAX {
            return Err(Error::TooLarge("the header of an active message is longer than 8192 bytes"));
        }
        let request = Request::Message(MessageHead::Active { word, header_len: header.len() as u16 });
        let operation = Operation::new(completion.into(), request, Ack::NONE, Prefix::new(&[header]), buffer);
        self.post_message(out, channel.into(), operation, How { level: how.level.min(Level::Delivery), ..how })
    }

    #[inline]
    fn post_message(
        &mut self,
        out: &mut impl Outbox,
        channel: ChannelId,
        mut operation: Operation<F::Token>,
        how: How,
    ) -> Result<Posted> {
        let link = self.reach_by(out, channel)?;
        operation.ack = match how.level {
            Level::Inject => Ack::NONE,
            // Shared memory outlives the sender.
            Level::Transmit if self.peers[link].is_up() && self.peers[link].limits().local => Ack::NONE,
            Level::Transmit | Level::Delivery => Ack::ON_ARRIVAL,
            Level::Match => Ack::ON_MATCH,
        };
        // The caller of an injection may be gone by the time a receive is posted.
        operation.protocol = if how.copy && how.protocol == Protocol::Auto { Protocol::Eager } else { how.protocol };
        self.post(out, link, channel.number, operation, how)
    }

    /// Writes to a peer's memory. With a `notice`, the peer's face gets that word when the bytes are in place.
    #[expect(clippy::too_many_arguments, reason = "a send's arguments, with a notice")]
    pub fn write(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        remote: Remote,
        mut buffer: Buffer,
        notice: Option<u64>,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        let channel = channel.into();
        let link = self.reach_by(out, channel)?;
        let range = [remote.range(buffer.len())];
        if notice.is_none() && !how.fence && self.copy_mapped(out, link, Rights::WRITE, &range, &mut buffer) {
            return Ok(Posted::Done);
        }
        let one_frame = notice.is_none() && buffer.len() <= self.sender.fragment && buffer.as_staged().is_none();
        let request = if one_frame { Request::Write { remote } } else { Request::OpenWrite { remote, notice } };
        // A buffer that is free on return cannot be offered.
        let protocol = if how.copy { Protocol::Eager } else { Protocol::Auto };
        let operation = Operation::new(completion.into(), request, ack_for(how), Prefix::EMPTY, buffer);
        self.post_access(out, link, channel.number, Operation { protocol, ..operation }, how)
    }

    /// Reads from a peer's memory.
    pub fn read(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        remote: Remote,
        mut buffer: Buffer,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        let channel = channel.into();
        let link = self.reach_by(out, channel)?;
        if !how.fence && self.copy_mapped(out, link, Rights::READ, &[remote.range(buffer.len())], &mut buffer) {
            return Ok(Posted::Done);
        }
        let operation =
            Operation::new(completion.into(), Request::Read { remote }, Ack::ON_ARRIVAL, Prefix::EMPTY, buffer);
        self.post_access(out, link, channel.number, operation, How { copy: false, ..how })
    }

    /// Posts a lone write or read, or has it join others.
    #[inline(always)]
    fn post_access(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        channel: ChannelNumber,
        mut operation: Operation<F::Token>,
        how: How,
    ) -> Result<Posted> {
        if (how.gather != Gather::No || self.peers[link].sends.has_queued())
            && let Some(candidate) = self.candidate(link, &operation, how)
        {
            let may_join = !how.fence && (how.queue || self.peers[link].sends.backlog() < self.sender.queue_limit);
            if may_join && let Some(id) = self.company(link, channel, &operation, candidate) {
                self.join(out, id, candidate, operation.buffer, how);
                return Ok(Posted::Pending);
            }
            operation.gathering.set_open(how.gather != Gather::No);
            operation.await_company(how);
        }
        if let Request::Read { remote } = operation.request
            && (WORD_MAX + 1..=frame::SHORT_READ).contains(&operation.wanted())
            && operation.buffer.is_on_device()
        {
            return self.post_short_device_read(out, link, channel, remote, operation, how);
        }
        self.post(out, link, channel, operation, how)
    }

    /// The answer to a short read has its bytes, which would be staged at both ends. That to a list need not.
    #[cold]
    fn post_short_device_read(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        channel: ChannelNumber,
        remote: Remote,
        mut operation: Operation<F::Token>,
        how: How,
    ) -> Result<Posted> {
        operation.make_list(remote);
        let posted = self.post(out, link, channel, operation, how);
        self.peers[link].sends.fence_changes();
        self.peers[link].update_fast_path();
        posted
    }

    /// Updates elements of a peer's memory, each atomically.
    pub fn atomic(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        remote: Remote,
        mut request: AtomicRequest,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        let AtomicRequest { atomic, count, operand, compare, ref result } = request;
        if count.saturating_mul(atomic.size()) > ATOMIC_MAX {
            return Err(Error::TooLarge("an atomic may update at most 4096 bytes"));
        }
        let len = atomic.check(count, operand, compare)?;
        if result.as_ref().is_some_and(|result| result.len() < len) {
            return Err(Error::Invalid("the result of an atomic does not match its count"));
        }
        let channel = channel.into();
        let link = self.reach_by(out, channel)?;
        if self.update_own(link, remote, &mut request) {
            return Ok(Posted::Done);
        }
        let result = request.result;
        let update = Update { atomic, count: count as u32, fetch: result.is_some() };
        let (ack, wanted) = if update.fetch { (Ack::ON_ARRIVAL, len) } else { (ack_for(how), 0) };
        let (request, prefix) = (Request::Atomic { remote, update }, Prefix::new(&[operand, compare]));
        let operation = Operation::new(completion.into(), request, ack, prefix, result.unwrap_or_default());
        self.post(out, link, channel.number, Operation { cursor: Cursor::new(wanted), ..operation }, how)
    }

    /// The link of a channel that takes operations.
    #[inline]
    pub(super) fn link_of_open(&self, channel: ChannelId) -> Result<LinkId> {
        let link = self.peers.link_of(channel.peer)?;
        let open = self.peers[link].channels.get(channel.number).is_some_and(|it| !it.is_closing());
        if open { Ok(link) } else { Err(Error::Cancelled) }
    }

    #[inline]
    pub(super) fn reach_by(&mut self, out: &mut impl Outbox, channel: ChannelId) -> Result<LinkId> {
        self.link_of_open(channel)?;
        self.reach(out, channel.peer)
    }

    #[inline(always)]
    pub(super) fn post(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        channel: ChannelNumber,
        mut operation: Operation<F::Token>,
        how: How,
    ) -> Result<Posted> {
        let peer = &self.peers[link];
        let borrowed = how.copy && operation.sends_buffer();
        let copies = borrowed && !operation.is_one_put(peer);
        if !how.queue && (peer.sends.backlog() >= self.sender.queue_limit || copies && !self.may_copy_for(link)) {
            return self.busy();
        }
        self.sender.operations.reserve()?;
        operation.fence = match (how.fence, self.peers[link].sends.take_fence(operation.work())) {
            (true, _) => Fence::Everything,
            (false, true) => Fence::Answers,
            (false, false) => Fence::None,
        };
        (operation.link, operation.fences) = (link, self.sender.fences);
        operation.sequence = self.next_sequence();
        let id = self.peers[link].sends.append(&mut self.sender.operations, operation);
        self.join_channel(id, channel);
        if self.sender.cancel_index.is_some() {
            self.note_name(id);
        }
        self.start(out, id, how, borrowed && !copies, copies)
    }

    /// Sends what it can of an operation that has just joined its queue.
    /// If it has `borrowed` a buffer, that must leave now or be copied.
    #[inline(never)]
    fn start(
        &mut self,
        out: &mut impl Outbox,
        id: OperationId,
        how: How,
        borrowed: bool,
        copies: bool,
    ) -> Result<Posted> {
        let operation = &self.sender.operations[id];
        let (link, done_on_return) = (operation.link, how.copy && !operation.awaits_ack());
        // Waiting would cost such an operation a copy, so while the link works the caller had better try again.
        let refusable = done_on_return && !how.queue && operation.fence == Fence::None && self.peers[link].is_up();
        (self.sender.posting, self.sender.more_follow) = (Some(id), how.gather == Gather::More);
        let mut accepted = if copies { self.own_buffer(id) } else { Ok(()) };
        if accepted.is_ok() {
            self.pump(out, link);
        }
        if accepted.is_ok() && self.sender.posted.is_none() && self.sender.operations[id].stage() == Stage::Queued {
            accepted = match (refusable, borrowed) {
                (true, _) => self.busy().map(drop),
                (false, true) => self.own_buffer(id),
                (false, false) => Ok(()),
            };
        }
        if accepted.is_err() {
            self.finish(id, accepted);
        }
        (self.sender.posting, self.sender.more_follow) = (None, false);
        if let Some(result) = self.sender.posted.take() {
            return result.map(|()| Posted::Done);
        }
        match self.sender.operations[id].completion {
            _ if done_on_return => {
                self.sender.operations[id].completion = Completion::Nobody;
                return Ok(Posted::Done);
            }
            Completion::Part(group) => self.add_part(group),
            _ => {}
        }
        Ok(Posted::Pending)
    }

    fn own_buffer(&mut self, id: OperationId) -> Result<()> {
        let operation = &mut self.sender.operations[id];
        let cost = operation.own_buffer()?;
        self.peers[operation.link].sends.add_copied(cost);
        self.budget.add_copied(cost);
        Ok(())
    }

    fn busy(&mut self) -> Result<Posted> {
        self.sender.refusals += 1;
        Err(Error::Busy)
    }
}

pub(super) fn ack_for(how: How) -> Ack {
    if how.level > Level::Inject { Ack::ON_ARRIVAL } else { Ack::NONE }
}
