//! Starting sends, reads, writes and atomics.

use std::sync::Arc;

use crate::abi::*;
use selvedge_worker::{
    Atomic, AtomicRequest, Batch, Buffer, Class, Completion, Envelope, Error, Face, Gather, How, Level,
};
use selvedge_worker::{PeerId, Posted, RemoteRange, Session};
use smallvec::SmallVec;

use super::{Channel, peer_at};
use crate::call::*;
use crate::completion_table::{CompletionTable, CqId, Token, mark};
use crate::counter::Tally;
use crate::endpoint::Family;

/// Ranges at the target.
pub type Targets = SmallVec<[RemoteRange; 1]>;

pub enum Action {
    Send(Envelope),
    Write(Targets, Option<u64>),
    Read(Targets),
    /// The operand is the transmit's buffer.
    Atomic {
        atomic: Atomic,
        targets: Targets,
        compare: Buffer,
        result: Option<Buffer>,
    },
}

pub struct Transmit {
    action: Action,
    buffer: Buffer,
    address: fi_addr_t,
    pub context: usize,
    /// It has `FI_COMPLETION` exactly if a success is to be reported.
    pub flags: u64,
    /// Whether the endpoint's counters count it.
    pub counted: bool,
}

impl Transmit {
    #[inline]
    pub fn new(
        channel: &Channel,
        action: Action,
        buffer: Buffer,
        address: fi_addr_t,
        context: usize,
        mut flags: u64,
    ) -> Result<Self> {
        let (family, len) = match &action {
            Action::Send(Envelope { class: Class::Plain, .. }) => (Family::Message, buffer.len()),
            Action::Send(_) => (Family::Tagged, buffer.len()),
            Action::Write(..) | Action::Read(_) => (Family::Rma, buffer.len()),
            Action::Atomic { result, .. } => (Family::Atomic, result.as_ref().unwrap_or(&buffer).len()),
        };
        if let Action::Read(_) = action {
            flags &= !FI_INJECT;
        }
        if !channel.transmits {
            return refuse(FI_EOPNOTSUPP, "a receive context does not transmit");
        }
        if flags & (FI_MULTICAST | FI_COMMIT_COMPLETE | FI_AUTH_KEY) != 0 {
            return refuse(FI_EBADFLAGS, "the operation has a flag that is not supported");
        }
        if len > channel.sizes.limit(family, flags & FI_INJECT != 0) {
            return refuse(FI_EMSGSIZE, "the operation is larger than the endpoint's limit for it");
        }
        let transmit = Self { action, buffer, address, context, flags, counted: true };
        if channel.tx_cq == CqId::NONE && channel.counted & transmit.kind() == 0 && flags & FI_INJECT == 0 {
            return refuse(FI_ENOCQ, "no completion queue or counter would tell when the operation ends");
        }
        Ok(transmit)
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        let others = match &self.action {
            Action::Atomic { compare, result, .. } => [Some(compare), result.as_ref()],
            _ => [None; 2],
        };
        std::iter::once(&self.buffer).chain(others.into_iter().flatten())
    }

    /// Copies the bytes of an inject that will not start before its call returns.
    pub fn keep_injected(&mut self) -> Result<(), Error> {
        let compare = if let Action::Atomic { compare, .. } = &mut self.action { Some(compare) } else { None };
        for buffer in std::iter::once(&mut self.buffer).chain(compare).filter(|_| self.flags & FI_INJECT != 0) {
            let mut copy = Vec::new();
            buffer.read_now(0, buffer.len(), &mut copy)?;
            *buffer = copy.into();
        }
        Ok(())
    }

    /// The flags of its completion.
    #[inline]
    fn kind(&self) -> u64 {
        match &self.action {
            Action::Send(envelope) => FI_SEND | class_flag(envelope.class),
            Action::Write(..) => FI_RMA | FI_WRITE,
            Action::Read(_) => FI_RMA | FI_READ,
            Action::Atomic { result: None, .. } => FI_ATOMIC | FI_WRITE,
            Action::Atomic { .. } => FI_ATOMIC | FI_READ,
        }
    }

    #[inline]
    pub fn token(&self, channel: &Channel) -> Token {
        let uncounted = if self.counted && channel.counted & self.kind() != 0 { 0 } else { mark::UNCOUNTED };
        let flags = self.kind() | mark::report(self.flags) | uncounted;
        Token::new(self.context, channel.split(self.address).0, channel.route, flags)
    }

    #[inline]
    fn how(&self, token: Token) -> How {
        let has = |flag| self.flags & flag != 0;
        let heard = token.has(mark::REPORT | mark::EXTENDED) || !token.has(mark::UNCOUNTED);
        let level = match self.action {
            _ if has(FI_INJECT) && !heard => Level::Inject,
            // Only the target can tell whether the key and the range were right.
            Action::Write(..) | Action::Read(_) | Action::Atomic { .. } => Level::Delivery,
            Action::Send(_) if has(FI_MATCH_COMPLETE) => Level::Match,
            Action::Send(_) if has(FI_DELIVERY_COMPLETE) => Level::Delivery,
            Action::Send(_) if has(FI_TRANSMIT_COMPLETE) => Level::Transmit,
            Action::Send(_) => Level::Inject,
        };
        let gather = if has(FI_MORE) { Gather::More } else { Gather::IfWaiting };
        How { level, fence: has(FI_FENCE), copy: has(FI_INJECT), gather, ..How::default() }
    }

    /// Starts it for a caller, who hears at once if it cannot be accepted.
    #[inline]
    pub fn start(self, channel: &Channel) -> Result {
        let token = self.token(channel);
        let how = self.how(token);
        let mut session = channel.owner.enter()?;
        let peer = peer_at(&mut session, channel.port, channel.split(self.address).0)?;
        match self.post(&mut session, channel, peer, how, token) {
            Ok(Posted::Done) => session.face().sent(token, Ok(())),
            Ok(Posted::Pending) => {}
            Err(Error::Cancelled) => return refuse(FI_ENOTCONN, "the connection was shut down"),
            Err(error) => {
                // Some callers retry without polling.
                if error == Error::Busy && !session.progress() {
                    session.leave_idle();
                }
                return Err(error.into());
            }
        }
        Ok(())
    }

    pub(super) fn fire(self, channel: &Channel, counter: Option<Arc<Tally>>) {
        let Ok(mut session) = channel.owner.enter() else { return };
        let mut token = self.token(channel);
        let peer = peer_at(&mut session, channel.port, channel.split(self.address).0);
        if counter.is_some() {
            token = session.face().extend(token, 0, counter);
        }
        let how = How { queue: true, ..self.how(token) };
        let peer = peer.or(Err(Error::Invalid("the destination is unknown")));
        let posted = peer.and_then(|peer| self.post(&mut session, channel, peer, how, token));
        settle(&mut session, token, posted);
    }

    #[inline]
    fn post(
        self,
        session: &mut Session<CompletionTable>,
        channel: &Channel,
        peer: PeerId,
        how: How,
        token: Token,
    ) -> Result<Posted, Error> {
        let Self { action, mut buffer, address, .. } = self;
        let (_, context) = channel.split(address);
        let unheard = how.level == Level::Inject && !how.fence;
        match action {
            Action::Send(envelope) => session.send(peer, Envelope { context, ..envelope }, buffer, how, token),
            Action::Write(targets, None)
                if unheard
                    && let (&[target], Some(bytes)) = (&targets[..], buffer.contiguous())
                    && session.try_write(peer, target.start(context), bytes) =>
            {
                Ok(Posted::Done)
            }
            Action::Write(ranges, data) => {
                session.write_batch(peer, Batch { ranges: &ranges, context }, buffer, data, how, token)
            }
            Action::Read(ranges) => session.read_batch(peer, Batch { ranges: &ranges, context }, buffer, how, token),
            Action::Atomic { atomic, targets, mut compare, result } => {
                let (mut operand_copy, mut compare_copy) = (Vec::new(), Vec::new());
                let (operand, compare) =
                    (on_host(&mut buffer, &mut operand_copy)?, on_host(&mut compare, &mut compare_copy)?);
                let fetches = result.is_some();
                spread(session, &targets, result.unwrap_or_default(), how, token, |session, part| {
                    let [operand, compare] =
                        [operand, compare].map(|all| all.get(part.range.clone()).unwrap_or_default());
                    let (count, result) = (part.range.len() / atomic.size(), fetches.then_some(part.buffer));
                    let request = AtomicRequest { atomic, count, operand, compare, result };
                    session.atomic(peer, part.target.start(context), request, part.how, part.completion)
                })
            }
        }
    }
}

#[inline(always)]
pub fn class_flag(class: Class) -> u64 {
    match class {
        Class::Plain => FI_MSG,
        Class::Tagged => FI_TAGGED,
    }
}

/// Reports an operation that the engine will not.
fn settle(session: &mut Session<CompletionTable>, token: Token, posted: Result<Posted, Error>) {
    if !matches!(posted, Ok(Posted::Pending)) {
        session.face().sent(token, posted.map(drop));
    }
}

/// A buffer's bytes in one range of host memory, which is `copy` if need be.
fn on_host<'a>(buffer: &'a mut Buffer, copy: &'a mut Vec<u8>) -> Result<&'a [u8], Error> {
    if buffer.contiguous().is_none() {
        buffer.read_now(0, buffer.len(), copy)?;
    }
    Ok(buffer.contiguous().unwrap_or(copy))
}

/// The share of an atomic that goes to one range at the target.
struct Part {
    target: RemoteRange,
    /// Where it lies in the whole.
    range: std::ops::Range<usize>,
    buffer: Buffer,
    how: How,
    completion: Completion<Token>,
}

/// Posts one operation for each target, and makes them end as one. `whole` is empty, or as long as the targets.
#[inline]
fn spread(
    session: &mut Session<CompletionTable>,
    targets: &[RemoteRange],
    whole: Buffer,
    mut how: How,
    token: Token,
    mut post: impl FnMut(&mut Session<CompletionTable>, Part) -> Result<Posted, Error>,
) -> Result<Posted, Error> {
    if let &[target] = targets {
        return post(session, Part { target, range: 0..target.len, buffer: whole, how, completion: token.into() });
    }
    session.group(token, |session, group| {
        let (mut offset, completion) = (0, Completion::Part(group));
        for &target @ RemoteRange { len, .. } in targets {
            // SAFETY: the memory is the caller's until the group ends, or an inject's, which each part copies.
            let buffer = if whole.is_empty() { Buffer::default() } else { unsafe { whole.part(offset, len) } };
            post(session, Part { target, range: offset..offset + len, buffer, how, completion })?;
            // The first part was accepted, so the rest may not be refused.
            (offset, how) = (offset + len, How { queue: true, fence: false, ..how });
        }
        Ok(())
    })
}
