//! Posting receives, and peeking at, claiming and discarding messages (`fi_tagged(3)`).

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::discovery::limits::IOV_LIMIT;
use selvedge_worker::{Buffer, Class, Error, Face, MessageId, Pattern, PeerId, Received, Receiving, Session};

use super::transmit::class_flag;
use super::{Channel, peer_at};
use crate::call::*;
use crate::completion_table::{CompletionTable, Token, mark};
use crate::counter::Tally;
use crate::endpoint::Endpoint;

/// The flags that make a receive more than a plain one.
pub const UNUSUAL: u64 = FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_TRIGGER | FI_AUTH_KEY;

pub struct Receive {
    /// Its sender is still `address`.
    pattern: Pattern,
    address: fi_addr_t,
    pub buffer: Buffer,
    /// The address of the buffer's first byte.
    start: usize,
    /// With `FI_CLAIM`, the address of an `fi_context`, which is read or written.
    context: usize,
    flags: u64,
    /// Whether the endpoint's queue and counter hear of it without being asked by a flag.
    pub heard: bool,
    /// The free bytes below which a multi-receive buffer is released.
    min_free: usize,
}

/// # Safety
/// The message's buffers last until the receive ends, and so does the `fi_context` of a claim.
pub unsafe fn decode_receive(
    endpoint: &Endpoint,
    class: Class,
    message: &fi_msg_tagged,
    flags: u64,
) -> Result<Receive> {
    let (channel, has) = (endpoint.channel()?, |flag| flags & flag != 0);
    if !channel.receives {
        return refuse(FI_EOPNOTSUPP, "receives go to the endpoint's receive context");
    }
    if has(FI_AUTH_KEY) || has(FI_DISCARD) && !has(FI_PEEK | FI_CLAIM) {
        return refuse(FI_EBADFLAGS, "the receive has a flag that is not supported, or FI_DISCARD alone");
    }
    if has(FI_CLAIM) && message.context.is_null() {
        return refuse(FI_EINVAL, "a claim needs an fi_context");
    }
    let flags = if has(FI_PEEK | FI_CLAIM) { flags & !FI_MULTI_RECV } else { flags };
    let parts = if has(FI_PEEK | FI_DISCARD) {
        &[]
    } else {
        // SAFETY: any other receive has `iov_count` ranges.
        unsafe { array(message.msg_iov, message.iov_count, IOV_LIMIT) }?
    };
    let start = parts.first().map_or(ptr::null_mut(), |first| first.iov_base);
    // On connections, fabtests posts a null buffer with a length for messages that it knows are empty. It has no room.
    let count = if start.is_null() && parts.len() == 1 && endpoint.kind() == FI_EP_MSG { 0 } else { parts.len() };
    // SAFETY: `count` is within `parts`, whose buffers last until the receive ends.
    let buffer = unsafe { channel.memory.vector(parts.as_ptr(), count, message.desc) }?;
    if flags & FI_MULTI_RECV != 0 && count > 1 {
        return refuse(FI_EINVAL, "a multi-receive buffer is one range");
    }
    Ok(Receive {
        pattern: Pattern { class, ..Pattern::tagged(message.tag, message.ignore) },
        address: message.addr,
        buffer,
        start: start.expose_provenance(),
        context: message.context.expose_provenance(),
        flags,
        heard: true,
        min_free: endpoint.min_multi_recv.load(Relaxed),
    })
}

impl Channel {
    /// The sender that a receive waits for, if it is known without a look at the address vector.
    #[inline(always)]
    pub(super) fn known_sender(
        &self,
        completion_table: &CompletionTable,
        pattern: Pattern,
        address: fi_addr_t,
    ) -> Option<Option<PeerId>> {
        if address == FI_ADDR_UNSPEC || !self.directed[pattern.class as usize] {
            return Some(None);
        }
        completion_table.peer(self.port, address as usize).map(Some)
    }

    #[cold]
    fn meet_sender(&self, session: &mut Session<CompletionTable>, address: fi_addr_t) -> Result<Option<PeerId>> {
        let port = match self.rx_flags & mark::SHARED {
            0 => self.port,
            _ => match session.face().only_port_of(self.queue) {
                Some(only) => only,
                None => {
                    return refuse(FI_EOPNOTSUPP, "a directed receive on a shared context needs exactly one endpoint");
                }
            },
        };
        peer_at(session, port, self.split(address).0).map(Some)
    }

    #[inline(always)]
    fn direct(&self, session: &mut Session<CompletionTable>, pattern: Pattern, address: fi_addr_t) -> Result<Pattern> {
        let from = self.known_sender(session.face(), pattern, address);
        Ok(Pattern { from: from.map_or_else(|| self.meet_sender(session, address), Ok)?, ..pattern })
    }

    /// Receives a message that has come whole.
    #[inline(always)]
    pub(super) fn receive_early(
        &self,
        pattern: Pattern,
        address: fi_addr_t,
        buffer: &mut Buffer,
        token: Token,
    ) -> Option<()> {
        let mut shortcut = self.owner.shortcut()?;
        let from = self.known_sender(shortcut.face(), pattern, address)?;
        shortcut.take_early(
            self.queue,
            Pattern { from, ..pattern },
            buffer.contiguous_mut()?,
            #[inline(always)]
            |table, message| table.plain_completion(token, message).map(|(cq, it)| table.complete(cq, it)),
        )
    }

    /// Posts a plain receive.
    #[inline(never)]
    pub(super) fn receive_plainly(&self, pattern: Pattern, address: fi_addr_t, buffer: Buffer, token: Token) -> Result {
        let mut session = self.owner.enter()?;
        let pattern = self.direct(&mut session, pattern, address)?;
        let receiving = session.receive(self.queue, pattern, buffer, token);
        settle(&mut session, token, &receiving)
    }
}

/// Reports a receive that the engine will not. The outcome is large, so it is not moved.
#[inline(always)]
fn settle(session: &mut Session<CompletionTable>, token: Token, receiving: &Result<Receiving, Error>) -> Result {
    match receiving {
        Ok(Receiving::Pending(_)) => {}
        Ok(Receiving::Done(message)) => session.face().received(token, message),
        Err(error) => return Err((*error).into()),
    }
    Ok(())
}

impl Receive {
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn token(&self, channel: &Channel) -> Token {
        let many = if self.flags & FI_MULTI_RECV != 0 { mark::MANY } else { 0 };
        let own = FI_RECV | class_flag(self.pattern.class) | mark::report(self.flags) | many;
        let inherited = if self.heard { channel.rx_flags } else { mark::UNCOUNTED };
        Token::new(self.context, 0, channel.route, own | inherited)
    }

    /// Its token, in a group if it needs one.
    fn open_token(
        &self,
        completion_table: &mut CompletionTable,
        channel: &Channel,
        counter: Option<Arc<Tally>>,
    ) -> Token {
        let token = self.token(channel);
        if token.has(mark::MANY) || counter.is_some() {
            completion_table.extend(token, self.start, counter)
        } else {
            token
        }
    }

    /// Starts it for a caller.
    pub fn start(self, channel: &Channel) -> Result {
        let mut session = channel.owner.enter()?;
        let token = self.open_token(session.face(), channel, None);
        let outcome = self.post(&mut session, channel, token);
        if outcome.is_err() && token.has(mark::EXTENDED) {
            session.face().abandon(token);
        }
        outcome
    }

    pub(super) fn fire(self, channel: &Channel, counter: Option<Arc<Tally>>) {
        let Ok(mut session) = channel.owner.enter() else { return };
        let token = self.open_token(session.face(), channel, counter);
        if let Err(error) = self.post(&mut session, channel, token) {
            session.face().refused(token, error);
        }
    }

    fn post(self, session: &mut Session<CompletionTable>, channel: &Channel, token: Token) -> Result {
        if self.flags & (FI_PEEK | FI_CLAIM) == FI_CLAIM {
            return self.take_claimed(session, token);
        }
        let pattern = channel.direct(session, self.pattern, self.address)?;
        if self.flags & FI_PEEK != 0 {
            self.peek(session, channel, pattern, token);
        } else if self.flags & FI_MULTI_RECV != 0 {
            session.receive_many(channel.queue, pattern, self.buffer, self.min_free, token)?;
        } else {
            let receiving = session.receive(channel.queue, pattern, self.buffer, token);
            settle(session, token, &receiving)?;
        }
        Ok(())
    }

    /// The `fi_context` in which a claim waits for its receive.
    fn claim_slot(&self) -> *mut u64 {
        ptr::with_exposed_provenance_mut(self.context)
    }

    fn peek(&self, session: &mut Session<CompletionTable>, channel: &Channel, pattern: Pattern, token: Token) {
        // A read that finds this peek's error entry does not poll, so a loop of peeks would never see a message.
        let found = session.peek(channel.queue, pattern).or_else(|| {
            session.progress();
            session.peek(channel.queue, pattern)
        });
        let Some((id, message)) = found else { return session.face().found_nothing(token, pattern.tag) };
        if self.flags & FI_DISCARD != 0 {
            session.discard(id, 0);
        } else if self.flags & FI_CLAIM != 0 {
            session.claim(id);
            // SAFETY: a claim's context is an `fi_context`, and was checked for null.
            unsafe { self.claim_slot().write(id.to_bits()) };
        }
        session.face().received(token.with(mark::REPORT | mark::UNCOUNTED), &message);
    }

    fn take_claimed(self, session: &mut Session<CompletionTable>, token: Token) -> Result {
        // SAFETY: a claim's context is an `fi_context`, and was checked for null.
        let id = MessageId::from_bits(unsafe { self.claim_slot().read() });
        if self.flags & FI_DISCARD == 0 {
            let receiving = session.receive_claimed(id, self.buffer, token);
            return settle(session, token, &receiving);
        }
        session.discard(id, 0);
        let nothing = Received { result: Ok(()), tag: self.pattern.tag, ..Received::CANCELLED };
        session.face().received(token.with(mark::UNCOUNTED), &nothing);
        Ok(())
    }
}
