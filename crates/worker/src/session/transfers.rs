//! A session's calls that move data. Each lends the links to the engine's call of the same name.

use selvedge_base::error::Result;
use selvedge_domain::Buffer;
use selvedge_engine::{
    Active, AtomicRequest, Batch, ChannelId, Completion, Engine, Envelope, Face, Gather, How, MessageId, Pattern,
    Posted, QueueId, ReceiveId, Received, Receiving, Remote,
};
use selvedge_transport::Links;
use selvedge_wire::{PeerId, PortId};

use crate::Session;
use crate::state::State;

impl<F: Face> Session<'_, F> {
    #[inline(always)]
    pub(super) fn post(&mut self, call: impl FnOnce(&mut Engine<F>, &mut Links) -> Result<Posted>) -> Result<Posted> {
        let state = &mut *self.entry;
        let posted = call(&mut state.engine, &mut state.links);
        state.dial_wanted();
        posted
    }

    #[inline(always)]
    fn post_access(
        &mut self,
        how: How,
        len: usize,
        call: impl FnOnce(&mut Engine<F>, &mut Links) -> Result<Posted>,
    ) -> Result<Posted> {
        if how.gather == Gather::More {
            self.keep_run_moving(len);
        }
        self.post(call)
    }

    /// A caller may post thousands of pages before it polls, and the peer would be idle for all that time.
    /// What waits for company leaves within about a millisecond, even if the caller stays away.
    fn keep_run_moving(&mut self, len: usize) {
        const POLL_AFTER: usize = 256 << 10;
        self.shared.mailbox.hurry();
        self.entry.posted_in_runs = self.entry.posted_in_runs.saturating_add(len);
        if self.entry.posted_in_runs > POLL_AFTER {
            self.entry.posted_in_runs = len;
            self.progress();
        }
    }

    /// Sends a message at once. False means that nothing happened, and [`send`](Self::send) must do it.
    #[inline(always)]
    pub fn try_send(&mut self, peer: PeerId, envelope: Envelope, bytes: &[u8]) -> bool {
        let State { engine, links, .. } = &mut *self.entry;
        engine.try_send(links, peer, envelope, bytes)
    }

    /// Sends a message.
    #[inline]
    pub fn send(
        &mut self,
        channel: impl Into<ChannelId>,
        envelope: Envelope,
        buffer: Buffer,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        self.post(|engine, links| engine.send(links, channel, envelope, buffer, how, completion))
    }

    /// As [`try_send`](Self::try_send), for an active message.
    #[inline(always)]
    pub fn try_send_active(&mut self, peer: PeerId, word: u64, header: &[u8], bytes: &[u8]) -> bool {
        let State { engine, links, .. } = &mut *self.entry;
        engine.try_send_active(links, peer, word, header, bytes)
    }

    /// Sends a message that the peer's face hands to a handler. The header is copied.
    #[inline]
    pub fn send_active(
        &mut self,
        channel: impl Into<ChannelId>,
        word: u64,
        header: &[u8],
        buffer: Buffer,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        self.post(|engine, links| engine.send_active(links, channel, word, header, buffer, how, completion))
    }

    /// As [`try_send`](Self::try_send), for a write. Its failure is a [`Loss`](crate::Loss).
    #[inline(always)]
    pub fn try_write(&mut self, channel: impl Into<ChannelId>, remote: Remote, bytes: &[u8]) -> bool {
        let State { engine, links, .. } = &mut *self.entry;
        engine.try_write(links, channel, remote, bytes)
    }

    /// Writes to a peer's memory. With a `notice`, the peer's face gets that word when the bytes are in place.
    #[inline]
    pub fn write(
        &mut self,
        channel: impl Into<ChannelId>,
        remote: Remote,
        buffer: Buffer,
        notice: Option<u64>,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        self.post_access(how, buffer.len(), |engine, links| {
            engine.write(links, channel, remote, buffer, notice, how, completion)
        })
    }

    /// Reads from a peer's memory.
    #[inline]
    pub fn read(
        &mut self,
        channel: impl Into<ChannelId>,
        remote: Remote,
        buffer: Buffer,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        self.post_access(how, buffer.len(), |engine, links| {
            engine.read(links, channel, remote, buffer, how, completion)
        })
    }

    /// Writes to many ranges of a peer's memory, in their order. The `notice` comes once, if all have succeeded.
    #[inline]
    pub fn write_batch(
        &mut self,
        channel: impl Into<ChannelId>,
        batch: Batch,
        buffer: Buffer,
        notice: Option<u64>,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        self.post_access(how, buffer.len(), |engine, links| {
            engine.write_batch(links, channel, batch, buffer, notice, how, token)
        })
    }

    /// Reads many ranges of a peer's memory.
    #[inline]
    pub fn read_batch(
        &mut self,
        channel: impl Into<ChannelId>,
        batch: Batch,
        buffer: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        self.post_access(how, buffer.len(), |engine, links| {
            engine.read_batch(links, channel, batch, buffer, how, token)
        })
    }

    /// Updates elements of a peer's memory, each atomically. The operands are copied.
    #[inline]
    pub fn atomic(
        &mut self,
        channel: impl Into<ChannelId>,
        remote: Remote,
        request: AtomicRequest,
        how: How,
        completion: impl Into<Completion<F::Token>>,
    ) -> Result<Posted> {
        self.post(|engine, links| engine.atomic(links, channel, remote, request, how, completion))
    }

    /// Receives one message.
    #[inline(always)]
    pub fn receive(&mut self, queue: QueueId, pattern: Pattern, buffer: Buffer, token: F::Token) -> Result<Receiving> {
        let State { engine, links, .. } = &mut *self.entry;
        engine.receive(links, queue, pattern, buffer, token)
    }

    /// Receives messages end to end in one buffer, until fewer than `min_free` bytes are left.
    /// The face hears of those that have come already before this returns.
    pub fn receive_many(
        &mut self,
        queue: QueueId,
        pattern: Pattern,
        buffer: Buffer,
        min_free: usize,
        token: F::Token,
    ) -> Result<()> {
        self.entry.engine.receive_many(queue, pattern, buffer, min_free, token)
    }

    /// Withdraws a receive that is not matched yet. The face hears of it now.
    pub fn cancel(&mut self, id: ReceiveId) -> bool {
        self.entry.engine.cancel(id)
    }

    /// As [`Engine::abort_tokens`](selvedge_engine::Engine::abort_tokens).
    pub fn abort(&mut self, picks: impl Fn(&F::Token) -> bool) {
        let crate::state::State { engine, links, .. } = &mut *self.entry;
        engine.abort_tokens(links, picks);
        self.shared.mailbox.hurry();
    }

    /// Cancels the receives that only `peer` could match.
    pub fn fail_receives_from(&mut self, peer: PeerId) {
        self.entry.engine.cancel_directed(peer);
    }

    /// Withdraws the oldest unmatched receive of a queue that [`Face::name_of`] gives this name.
    pub fn cancel_named(&mut self, queue: QueueId, name: u64) -> bool {
        self.entry.engine.cancel_named(queue, name)
    }

    /// Cancels a port's oldest operation that [`Face::name_of`] gives this name, unless some of it has left.
    pub fn cancel_queued(&mut self, port: PortId, name: u64) -> bool {
        self.entry.engine.cancel_queued(port, name)
    }

    /// Withdraws every unmatched receive of a queue.
    pub fn cancel_all(&mut self, queue: QueueId) {
        self.entry.engine.cancel_all(queue);
    }

    /// Looks at the message that a receive would take.
    pub fn peek(&mut self, queue: QueueId, pattern: Pattern) -> Option<(MessageId, Received)> {
        self.entry.engine.peek(queue, pattern)
    }

    /// Takes a message out of matching, until it is received or discarded.
    pub fn claim(&mut self, id: MessageId) {
        self.entry.engine.claim(id);
    }

    /// Receives a message that was peeked at or claimed, or the payload of an active message.
    pub fn receive_claimed(&mut self, id: MessageId, buffer: Buffer, token: F::Token) -> Result<Receiving> {
        let State { engine, links, .. } = &mut *self.entry;
        engine.receive_claimed(links, id, buffer, token)
    }

    /// Drops a message. A sender that still waits succeeds if `code` is zero, and is refused with it otherwise.
    pub fn discard(&mut self, id: MessageId, code: i32) {
        self.entry.engine.discard(id, code);
    }

    /// Whether an active message waits.
    #[inline(always)]
    pub fn has_active(&self) -> bool {
        self.entry.engine.has_active()
    }

    /// The oldest active message. Give it back with [`recycle`](Self::recycle).
    #[inline(always)]
    pub fn next_active(&mut self) -> Option<Active> {
        self.entry.engine.next_active()
    }

    /// Takes back an active message whose payload is pending. It comes again when that is here, or has failed.
    pub fn fetch_active(&mut self, active: Active) {
        self.entry.engine.fetch_active(active);
    }

    /// Whether the budget for payloads has room for `len` more bytes.
    pub fn has_room_for(&self, len: usize) -> bool {
        self.entry.engine.has_room_for(len)
    }

    /// Returns an active message's memory to the budget. A pending payload stays to be received or discarded.
    #[inline(always)]
    pub fn recycle(&mut self, active: Active) {
        self.entry.engine.recycle(active);
    }
}
