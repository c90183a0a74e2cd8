//! A session's calls that move data. Each lends the links to the engine's call of the same name.

use selvedge_engine::{
    Active, AtomicRequest, Engine, Envelope, Face, How, MessageId, Notice, Pattern, Posted, QueueId, ReceiveId,
    Received, Receiving, Remote,
};
use selvedge_error::Result;
use selvedge_memory::Buffer;
use selvedge_transport::Links;
use selvedge_wire::PeerId;

use crate::Session;
use crate::state::State;

impl<F: Face> Session<'_, F> {
    #[inline(always)]
    fn post(&mut self, call: impl FnOnce(&mut Engine<F>, &mut Links) -> Result<Posted>) -> Result<Posted> {
        let state = &mut *self.entry;
        let posted = call(&mut state.engine, &mut state.links);
        state.dial_wanted();
        posted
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
        peer: PeerId,
        envelope: Envelope,
        buffer: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        self.post(|engine, links| engine.send(links, peer, envelope, buffer, how, token))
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
        peer: PeerId,
        word: u64,
        header: &[u8],
        buffer: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        self.post(|engine, links| engine.send_active(links, peer, word, header, buffer, how, token))
    }

    /// As [`try_send`](Self::try_send), for a write. Only a flush tells of its failure.
    #[inline(always)]
    pub fn try_write(&mut self, peer: PeerId, remote: Remote, bytes: &[u8]) -> bool {
        let State { engine, links, .. } = &mut *self.entry;
        engine.try_write(links, peer, remote, bytes)
    }

    /// Writes to a peer's memory.
    #[inline]
    pub fn write(
        &mut self,
        peer: PeerId,
        remote: Remote,
        buffer: Buffer,
        notice: Option<Notice>,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        self.post(|engine, links| engine.write(links, peer, remote, buffer, notice, how, token))
    }

    /// Reads from a peer's memory.
    #[inline]
    pub fn read(&mut self, peer: PeerId, remote: Remote, buffer: Buffer, how: How, token: F::Token) -> Result<Posted> {
        self.post(|engine, links| engine.read(links, peer, remote, buffer, how, token))
    }

    /// Updates elements of a peer's memory, each atomically. The operands are copied.
    #[inline]
    pub fn atomic(
        &mut self,
        peer: PeerId,
        remote: Remote,
        request: AtomicRequest,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        self.post(|engine, links| engine.atomic(links, peer, remote, request, how, token))
    }

    /// Whether a flush would succeed at once.
    #[inline]
    pub fn is_flushed(&self, peer: PeerId) -> bool {
        self.entry.engine.is_flushed(peer)
    }

    /// Ends when the peer has served every earlier request, with the first failure that nobody else was told of.
    /// It does not wait for messages to be matched.
    #[inline]
    pub fn flush(&mut self, peer: PeerId, token: F::Token) -> Result<Posted> {
        self.post(|engine, links| engine.flush_peer(links, peer, token))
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

    /// Withdraws the first unmatched receive of a queue whose token `is` picks.
    pub fn cancel_where(&mut self, queue: QueueId, is: impl FnMut(&F::Token) -> bool) -> bool {
        self.entry.engine.cancel_where(queue, is)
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

    /// Returns an active message's memory to the budget. A pending payload stays to be received or discarded.
    #[inline(always)]
    pub fn recycle(&mut self, active: Active) {
        self.entry.engine.recycle(active);
    }
}
