//! Accepts sends, writes, reads, atomics and flushes.

use selvedge_error::{Error, Result};
use selvedge_memory::Buffer;
use selvedge_wire::{FRAME_MAX, Head, LinkId, Outbox, PeerId};
use zerocopy::IntoBytes;

use crate::credit::cost;
use crate::operation::{Operation, Prefix, Stage};
use crate::peer::State;
use crate::slab::NONE;
use crate::{
    ACTIVE_HEADER_MAX, ATOMIC_MAX, AtomicRequest, Engine, Envelope, Face, How, Level, Notice, Posted, Protocol, Remote,
    frame,
};

impl<F: Face> Engine<F> {
    /// Sends a message at once, or returns false and does nothing.
    #[inline(always)]
    pub fn try_send(&mut self, out: &mut impl Outbox, peer: PeerId, envelope: Envelope, bytes: &[u8]) -> bool {
        let head = frame::message_head(envelope);
        self.try_put(out, peer, head, bytes, &[], cost(bytes.len())) || {
            std::hint::cold_path();
            self.try_put_in_pieces(out, peer, head, bytes)
        }
    }

    /// Spares an eager message that is too long to go inline the cost of an operation.
    #[inline(never)]
    fn try_put_in_pieces(&mut self, out: &mut impl Outbox, id: PeerId, head: Head, bytes: &[u8]) -> bool {
        let Some(peer) = self.peers.named(id).filter(|peer| peer.clear_below > 0) else { return false };
        let len = bytes.len();
        let sent = (peer.clear_below..peer.limits.rendezvous.min(FRAME_MAX)).contains(&len)
            && peer.allowance.covers(cost(len))
            && out.put_in_pieces(id.index, &Head { len: len as u32, ..head }, bytes);
        if sent {
            peer.allowance.spend(cost(len));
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
        self.try_put(out, peer, active_head(word, header), header, bytes, cost(header.len() + bytes.len()))
    }

    /// Sends a short write at once, or returns false and does nothing. Only a flush tells of its failure.
    #[inline(always)]
    pub fn try_write(&mut self, out: &mut impl Outbox, peer: PeerId, remote: Remote, bytes: &[u8]) -> bool {
        self.try_put(out, peer, remote_head(frame::WRITE, remote), bytes, &[], 0)
    }

    #[inline(always)]
    fn try_put(
        &mut self,
        out: &mut impl Outbox,
        id: PeerId,
        head: Head,
        first: &[u8],
        second: &[u8],
        cost: i32,
    ) -> bool {
        let Some(peer) = self.peers.named(id) else { return false };
        let len = first.len() + second.len();
        let sent = len < peer.clear_below
            && peer.allowance.covers(cost)
            && out.put(id.index, &Head { len: len as u32, ..head }, first, second);
        if sent {
            peer.allowance.spend(cost);
        }
        sent
    }

    /// Sends a message.
    pub fn send(
        &mut self,
        out: &mut impl Outbox,
        peer: PeerId,
        envelope: Envelope,
        buffer: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        self.post_message(out, peer, Operation::new(token, frame::message_head(envelope), Prefix::EMPTY, buffer), how)
    }

    /// Sends a message that the peer's face hands to a handler. The header is copied.
    #[expect(clippy::too_many_arguments, reason = "a send's arguments, with a header")]
    pub fn send_active(
        &mut self,
        out: &mut impl Outbox,
        peer: PeerId,
        word: u64,
        header: &[u8],
        buffer: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        if header.len() > ACTIVE_HEADER_MAX {
            return Err(Error::TooLarge("the header of an active message is longer than 4096 bytes"));
        }
        let operation = Operation::new(token, active_head(word, header), Prefix::new(&[header]), buffer);
        self.post_message(out, peer, operation, How { level: how.level.min(Level::Delivery), ..how })
    }

    #[inline]
    fn post_message(
        &mut self,
        out: &mut impl Outbox,
        peer: PeerId,
        mut operation: Operation<F::Token>,
        how: How,
    ) -> Result<Posted> {
        let link = self.reach(out, peer)?;
        operation.head.flags |= match how.level {
            Level::Inject => 0,
            // Shared memory outlives the sender.
            Level::Transmit if self.peers[link].is_up() && self.peers[link].limits.local => 0,
            Level::Transmit | Level::Delivery => frame::ACK_ARRIVAL,
            Level::Match => frame::ACK_MATCH,
        };
        // The caller of an injection may be gone by the time a receive is posted.
        operation.protocol = if how.copy && how.protocol == Protocol::Auto { Protocol::Eager } else { how.protocol };
        self.post(out, link, operation, how)
    }

    /// Writes to a peer's memory.
    #[expect(clippy::too_many_arguments, reason = "a send's arguments, with a notice")]
    pub fn write(
        &mut self,
        out: &mut impl Outbox,
        peer: PeerId,
        remote: Remote,
        mut buffer: Buffer,
        notice: Option<Notice>,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        let link = self.reach(out, peer)?;
        let mut head = Head { flags: verdict_flag(how), ..remote_head(frame::WRITE, remote) };
        let mut prefix = Prefix::EMPTY;
        if notice.is_some() || buffer.len() > self.fragment || buffer.as_staged().is_some() {
            head.kind = frame::WRITE_OPEN;
            head.flags |= notice.map_or(0, |_| frame::HAS_DATA);
            head.context = notice.map_or(0, |notice| notice.context);
            prefix = Prefix::new(&[[buffer.len() as u64, notice.map_or(0, |notice| notice.data)].as_bytes()]);
        }
        // A buffer that is free on return cannot be offered.
        let protocol = if how.copy { Protocol::Eager } else { Protocol::Auto };
        self.post(out, link, Operation { protocol, ..Operation::new(token, head, prefix, buffer) }, how)
    }

    /// Reads from a peer's memory.
    pub fn read(
        &mut self,
        out: &mut impl Outbox,
        peer: PeerId,
        remote: Remote,
        buffer: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        let link = self.reach(out, peer)?;
        let head = Head { flags: frame::ACK_ARRIVAL, ..remote_head(frame::READ, remote) };
        let prefix = Prefix::new(&[(buffer.len() as u64).as_bytes()]);
        self.post(out, link, Operation::new(token, head, prefix, buffer), How { copy: false, ..how })
    }

    /// Updates elements of a peer's memory, each atomically.
    pub fn atomic(
        &mut self,
        out: &mut impl Outbox,
        peer: PeerId,
        remote: Remote,
        request: AtomicRequest,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        let AtomicRequest { atomic, count, operand, compare, result } = request;
        if count.saturating_mul(atomic.size()) > ATOMIC_MAX {
            return Err(Error::TooLarge("an atomic may update at most 4096 bytes"));
        }
        let len = atomic.check(count, operand, compare)?;
        if result.as_ref().is_some_and(|result| result.len() < len) {
            return Err(Error::Invalid("the result of an atomic does not match its count"));
        }
        let link = self.reach(out, peer)?;
        let flags = if result.is_some() { frame::FETCH | frame::ACK_ARRIVAL } else { verdict_flag(how) };
        let head = Head { flags, context: atomic.to_bits(), ..remote_head(frame::ATOMIC, remote) };
        let prefix = Prefix::new(&[(count as u64).as_bytes(), operand, compare]);
        let wanted = if result.is_some() { len } else { 0 };
        let operation = Operation { wanted, ..Operation::new(token, head, prefix, result.unwrap_or_default()) };
        self.post(out, link, operation, how)
    }

    /// Whether a flush would succeed at once.
    #[inline]
    pub fn is_flushed(&self, peer: PeerId) -> bool {
        self.peers.link_of(peer).map(|link| &self.peers[link]).is_ok_and(|peer| {
            let served = peer.queue.is_empty() && peer.allowance.requests() == peer.flushed;
            served && matches!(peer.state, State::Idle | State::Up)
        })
    }

    /// Ends when the peer has served every earlier request, with the first failure that nobody else was told of.
    /// It does not wait for messages to be matched.
    pub fn flush_peer(&mut self, out: &mut impl Outbox, peer: PeerId, token: F::Token) -> Result<Posted> {
        if self.is_flushed(peer) {
            return Ok(Posted::Done);
        }
        let link = self.reach(out, peer)?;
        let head = Head { flags: frame::ACK_ARRIVAL, ..frame::head(frame::PING, 0, [0; 2]) };
        let how = How { queue: true, ..How::default() };
        self.post(out, link, Operation::new(token, head, Prefix::EMPTY, Buffer::default()), how)
    }

    #[inline(always)]
    fn post(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        mut operation: Operation<F::Token>,
        how: How,
    ) -> Result<Posted> {
        let peer = &self.peers[link];
        let done_on_return = how.copy && !operation.awaits_verdict();
        // Waiting would cost such an operation a copy, so while the link works the caller had better try again.
        let refusable = done_on_return && !how.queue && !how.fence && peer.is_up();
        if !how.queue && peer.queue.len as usize >= self.send_queue {
            return self.refuse();
        }
        let mut borrowed = how.copy && operation.sends_buffer();
        if borrowed && !operation.is_one_put(peer) {
            operation.own_buffer()?;
            borrowed = false;
        }
        self.operations.reserve()?;
        (operation.link, operation.fence, operation.sequence) = (link, how.fence, self.next_sequence());
        let id = self.operations.append(&mut self.peers[link].queue, operation);

        self.start(out, id, refusable, borrowed, done_on_return)
    }

    /// Sends what it can of an operation that has just joined its queue.
    #[inline(never)]
    fn start(
        &mut self,
        out: &mut impl Outbox,
        id: u32,
        refusable: bool,
        borrowed: bool,
        done_on_return: bool,
    ) -> Result<Posted> {
        self.posting = id;
        self.pump(out, self.operations[id].link);
        self.posting = NONE;
        if let Some(result) = self.posted.take() {
            return result.map(|()| Posted::Done);
        }

        let operation = &mut self.operations[id];
        if operation.stage == Stage::Queued {
            let kept = match (refusable, borrowed) {
                (true, _) => Err(Error::Busy),
                (false, true) => operation.own_buffer(),
                (false, false) => Ok(()),
            };
            if let Err(error) = kept {
                self.drop_operation(id);
                return if error == Error::Busy { self.refuse() } else { Err(error) };
            }
        }
        if done_on_return {
            operation.token = None;
            return Ok(Posted::Done);
        }
        Ok(Posted::Pending)
    }

    fn refuse(&mut self) -> Result<Posted> {
        self.refusals += 1;
        Err(Error::Busy)
    }
}

#[inline(always)]
fn active_head(word: u64, header: &[u8]) -> Head {
    Head { flags: frame::ACTIVE, context: header.len() as u16, ..frame::head(frame::MESSAGE, 0, [word, 0]) }
}

#[inline(always)]
fn remote_head(kind: u8, remote: Remote) -> Head {
    frame::head(kind, 0, [remote.key, remote.address])
}

fn verdict_flag(how: How) -> u8 {
    if how.level > Level::Inject { frame::ACK_ARRIVAL } else { 0 }
}
