//! Turns frames into bytes and back. What is malformed in itself is refused here.

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Atomic, RemoteKey, Rights};
use selvedge_wire::{Head, LinkId, Name, Outbox};
use zerocopy::{FromBytes, IntoBytes};

use super::layout::*;
use super::{
    Ack, Announcement, BatchPart, Bounds, Done, Flow, Frame, Grant, Listing, MessageHead, OFFER_MAX, Origin, Update,
    fast,
};
use crate::ids::{ChannelNumber, WireId};
use crate::{ACTIVE_HEADER_MAX, ATOMIC_MAX, Envelope, Remote, Work};

const WRONG_LENGTH: Error = Error::Malformed("a payload has the wrong length");

/// The words with which a payload starts.
#[derive(Default)]
pub(crate) struct Fields {
    words: [u64; 4],
    len: usize,
}

impl Fields {
    #[inline(always)]
    fn push(&mut self, words: &[u64]) {
        self.words[self.len..][..words.len()].copy_from_slice(words);
        self.len += words.len();
    }

    /// Returns the flag that says whether there is an offer.
    #[inline(always)]
    fn push_offer(&mut self, offer: Option<Name>) -> u8 {
        let Some(name) = offer else { return 0 };
        self.push(&[name.rail, name.bits]);
        EXPOSED
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.words[..self.len].as_bytes()
    }
}

impl Frame {
    /// Sends the frame in one piece, or returns false and sends nothing.
    pub fn put(&self, out: &mut impl Outbox, link: LinkId, body: &[u8]) -> bool {
        let (head, fields) = self.encode(body.len());
        out.put(link, &head, fields.bytes(), body)
    }

    /// The head of a message, write or data, whose payload is all body.
    #[inline]
    pub fn head(&self, body_len: usize) -> Head {
        let (head, fields) = self.encode(body_len);
        debug_assert!(fields.bytes().is_empty(), "{self:?} has fields in its payload");
        head
    }

    #[inline]
    pub fn encode(&self, body_len: usize) -> (Head, Fields) {
        let mut fields = Fields::default();
        let head = match *self {
            Self::Message { origin, message } => with_origin(message_head(message), origin),
            Self::Announce(it) => {
                fields.push(&[it.len as u64, it.exposed.rail, it.exposed.bits]);
                let flags = flag(it.readable, EXPOSED)
                    | flag(it.ack_arrival, ACK_ARRIVAL)
                    | flag(it.eager, EAGER)
                    | flag(it.short_of_credit, SHORT_OF_CREDIT);
                let head = message_head(it.message);
                Head { kind: ANNOUNCE, flags: head.flags | flags, id: it.operation.to_bits(), ..head }
            }
            Self::Write { origin, remote } => access_head(WRITE, 0, origin, remote),
            Self::OpenWrite { origin, remote, len, notice, offer, placed } => {
                fields.push(&[len as u64, notice.unwrap_or(0)]);
                let flags = flag(notice.is_some(), HAS_DATA) | flag(placed, WRITE_PLACED) | fields.push_offer(offer);
                access_head(WRITE_OPEN, flags, origin, remote)
            }
            Self::Read { operation, remote, len, offer } => {
                fields.push(&[len as u64]);
                access_head(READ, fields.push_offer(offer), Origin::Operation(operation, Ack::ON_ARRIVAL), remote)
            }
            Self::WriteList { origin, context, listing, placed } => {
                let head = list_head(WRITE_LIST, origin, context, listing, &mut fields);
                Head { flags: head.flags | flag(placed, WRITE_PLACED), ..head }
            }
            Self::ReadList { operation, context, listing } => {
                list_head(READ_LIST, Origin::Operation(operation, Ack::ON_ARRIVAL), context, listing, &mut fields)
            }
            Self::Atomic { origin, remote, update } => {
                fields.push(&[u64::from(update.atomic.to_bits()) | u64::from(update.count) << 32]);
                access_head(ATOMIC, flag(update.fetch, ATOMIC_FETCH), origin, remote)
            }
            Self::Ping { operation } => head(PING, ACK_ARRIVAL, operation.to_bits(), [0; 2]),
            Self::Data { flow, offset, ends_element } => {
                flow_head(flow, flag(ends_element, DATA_ENDS_ELEMENT), [offset, 0])
            }
            Self::Offer { flow, name } => {
                let flags = flag(flow != Flow::Write, OFFER_READ);
                Head { kind: OFFER, ..flow_head(flow, flags, [name.rail, name.bits]) }
            }
            Self::Taken { operation, copied } => head(TAKEN, flag(copied, TAKEN_COPIED), operation.to_bits(), [0; 2]),
            Self::Abort { flow, error } => flow_head(flow, DATA_ABORTED, status_words(Err(error))),
            Self::Pull { operation, receive, len, window } => {
                fields.push(&[window as u64]);
                head(PULL, 0, operation.to_bits(), [receive.to_bits().into(), len as u64])
            }
            Self::Window { operation, receive, window } => {
                head(WINDOW, 0, operation.to_bits(), [receive.to_bits().into(), window as u64])
            }
            Self::Share { operation, ticket, to, len } => {
                fields.push(&[len as u64]);
                head(SHARE, 0, operation.to_bits(), [ticket, to])
            }
            Self::Done(Done { operation, status, served, flushes, placed }) => {
                let [code, detail] = status_words(status);
                let detail = if status == Err(Error::PeerClosed) { served } else { detail };
                head(DONE, flag(flushes, DONE_FLUSHES) | flag(placed, DONE_PLACED), operation.to_bits(), [code, detail])
            }
            Self::Refused { channel, work, error } => {
                Head { context: kind_of(work).into(), ..head(REFUSED, 0, channel.0, status_words(Err(error))) }
            }
            Self::Withdraw { operation } => head(WITHDRAW, 0, operation.to_bits(), [0; 2]),
            Self::Credit(Grant { frames, bytes, spent, full }) => {
                head(CREDIT, flag(spent, CREDIT_SPENT) | flag(full, CREDIT_FULL), 0, [frames, bytes])
            }
            Self::Mappable { key, memory } => {
                let words: [u64; 4] = zerocopy::transmute!(memory.to_bytes());
                fields.push(&words);
                head(MAPPABLE, 0, 0, [key, 0])
            }
            Self::Reachable { key, bounds: Bounds { base, len, rights } } => {
                fields.push(&[len]);
                let [reads, writes] = [Rights::READ, Rights::WRITE].map(|right| rights.contains(right));
                head(REACHABLE, flag(reads, REACHABLE_READ) | flag(writes, REACHABLE_WRITE), 0, [key, base])
            }
            Self::Park { served, unused, answer } => {
                head(PARK, flag(unused, PARK_UNUSED) | flag(answer, PARK_ANSWER), 0, [served, 0])
            }
            Self::Goodbye { served } => head(GOODBYE, 0, 0, [served, 0]),
        };
        (Head { len: (fields.bytes().len() + body_len) as u32, ..head }, fields)
    }

    /// The frame of which `part` has come, and as much of its body. Only those with no fields there come in pieces.
    #[inline(always)]
    pub fn decode<'a>(head: &Head, part: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let has = |flag: u8| head.flags & flag != 0;
        let [first, second] = head.words;
        let operation = WireId::from_bits(head.id);
        let remote = Remote { key: first, address: second, context: head.context };
        let mut body = part;
        let frame = match head.kind {
            MESSAGE => Self::Message { origin: origin_of(head), message: message_of(head, head.len as usize)? },
            WRITE => Self::Write { origin: origin_of(head), remote },
            WRITE_DATA => data_of(head, Flow::Write)?,
            DATA => data_of(head, Flow::Message(WireId::from_bits(head.id)))?,
            READ_DATA => data_of(head, Flow::Read(operation))?,
            _ if part.len() != head.len as usize => return Err(Error::Malformed("a short frame came in pieces")),
            ANNOUNCE => Self::Announce(announcement_of(head, &mut body)?),
            WRITE_OPEN => {
                let [len, notice] = take::<[u64; 2]>(&mut body)?;
                let (notice, offer) = (has(HAS_DATA).then_some(notice), take_offer(head, &mut body)?);
                Self::OpenWrite {
                    origin: origin_of(head),
                    remote,
                    len: len as usize,
                    notice,
                    offer,
                    placed: has(WRITE_PLACED),
                }
            }
            READ => {
                let len = take::<u64>(&mut body)? as usize;
                Self::Read { operation, remote, len, offer: take_offer(head, &mut body)? }
            }
            ATOMIC => Self::Atomic { origin: origin_of(head), remote, update: update_of(head, &mut body)? },
            WRITE_LIST => Self::WriteList {
                origin: origin_of(head),
                context: head.context,
                listing: listing_of(head, &mut body)?,
                placed: has(WRITE_PLACED),
            },
            REACHABLE => {
                let grant = |bit, right| if has(bit) { right } else { Rights::NONE };
                let rights = grant(REACHABLE_READ, Rights::READ) | grant(REACHABLE_WRITE, Rights::WRITE);
                let len = take::<u64>(&mut body)?.min(u64::MAX - second);
                Self::Reachable { key: first, bounds: Bounds { base: second, len, rights } }
            }
            READ_LIST => Self::ReadList { operation, context: head.context, listing: listing_of(head, &mut body)? },
            MAPPABLE => Self::Mappable { key: first, memory: RemoteKey::from_bytes(take(&mut body)?) },
            OFFER => {
                let flow = if has(OFFER_READ) { Flow::Read(operation) } else { Flow::Write };
                Self::Offer { flow, name: Name { rail: first, bits: second } }
            }
            TAKEN => Self::Taken { operation, copied: has(TAKEN_COPIED) },
            PING => Self::Ping { operation },
            PULL => {
                let window = take::<u64>(&mut body)? as usize;
                Self::Pull { operation, receive: WireId::from_bits(first as u32), len: second as usize, window }
            }
            WINDOW => Self::Window { operation, receive: WireId::from_bits(first as u32), window: second as usize },
            SHARE => Self::Share { operation, ticket: first, to: second, len: take::<u64>(&mut body)? as usize },
            DONE => {
                let status = status(head.words);
                let served = if status == Err(Error::PeerClosed) { second } else { 0 };
                Self::Done(Done { operation, status, served, flushes: has(DONE_FLUSHES), placed: has(DONE_PLACED) })
            }
            REFUSED => {
                let error = status(head.words).err().ok_or(Error::Malformed("a refusal names no failure"))?;
                Self::Refused { channel: ChannelNumber(head.id), work: work_of(head.context as u8), error }
            }
            WITHDRAW => Self::Withdraw { operation },
            CREDIT => {
                Self::Credit(Grant { frames: first, bytes: second, spent: has(CREDIT_SPENT), full: has(CREDIT_FULL) })
            }
            PARK => Self::Park { served: first, unused: has(PARK_UNUSED), answer: has(PARK_ANSWER) },
            GOODBYE => Self::Goodbye { served: first },
            _ => return Err(Error::Malformed("a frame is of no known kind")),
        };
        let may_offer = matches!(head.kind, WRITE_OPEN | READ);
        if (may_offer && !has(EXPOSED) || matches!(head.kind, PULL | SHARE | MAPPABLE)) && !body.is_empty() {
            return Err(WRONG_LENGTH);
        }
        Ok((frame, body))
    }
}

#[inline(always)]
fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}

#[inline(always)]
fn head(kind: u8, flags: u8, id: u32, words: [u64; 2]) -> Head {
    Head { kind, flags, id, words, ..Head::default() }
}

#[inline]
fn message_head(message: MessageHead) -> Head {
    match message {
        MessageHead::Queued(envelope) => fast::message_head(envelope),
        MessageHead::Active { word, header_len } => fast::active_head(word, header_len),
    }
}

#[inline]
fn access_head(kind: u8, flags: u8, origin: Origin, remote: Remote) -> Head {
    with_origin(Head { context: remote.context, ..head(kind, flags, 0, [remote.key, remote.address]) }, origin)
}

fn list_head(kind: u8, origin: Origin, context: u16, listing: Listing, fields: &mut Fields) -> Head {
    let (flags, words) = match listing {
        Listing::Gathered => (0, [0; 2]),
        Listing::Part(BatchPart { batch, offset, last, notice }) => {
            fields.push(&[notice.unwrap_or(0)]);
            (LIST_PART | flag(last, LIST_LAST) | flag(notice.is_some(), HAS_DATA), [batch, offset])
        }
    };
    with_origin(Head { context, ..head(kind, flags, 0, words) }, origin)
}

fn listing_of(head: &Head, payload: &mut &[u8]) -> Result<Listing> {
    if head.flags & LIST_PART == 0 {
        return Ok(Listing::Gathered);
    }
    let ([batch, offset], last) = (head.words, head.flags & LIST_LAST != 0);
    let notice = Some(take(payload)?).filter(|_| head.flags & HAS_DATA != 0);
    Ok(Listing::Part(BatchPart { batch, offset, last, notice }))
}

#[inline]
fn with_origin(head: Head, origin: Origin) -> Head {
    match origin {
        Origin::Operation(operation, ack) => {
            let flags = head.flags | flag(ack.on_arrival, ACK_ARRIVAL) | flag(ack.on_match, ACK_MATCH);
            Head { flags, id: operation.to_bits(), ..head }
        }
        Origin::Channel(channel) => Head { id: channel.0, ..head },
    }
}

#[inline]
fn flow_head(flow: Flow, flags: u8, words: [u64; 2]) -> Head {
    match flow {
        Flow::Write => head(WRITE_DATA, flags, 0, words),
        Flow::Message(receive) => head(DATA, flags, receive.to_bits(), words),
        Flow::Read(operation) => head(READ_DATA, flags, operation.to_bits(), words),
    }
}

/// Takes a field from the front of a payload.
#[inline]
fn take<T: FromBytes>(payload: &mut &[u8]) -> Result<T> {
    let (field, rest) = T::read_from_prefix(payload).map_err(|_| WRONG_LENGTH)?;
    *payload = rest;
    Ok(field)
}

#[inline]
fn take_offer(head: &Head, payload: &mut &[u8]) -> Result<Option<Name>> {
    if head.flags & EXPOSED != 0 { take(payload).map(Some) } else { Ok(None) }
}

#[inline(always)]
fn origin_of(head: &Head) -> Origin {
    if head.flags & ACK == 0 {
        return Origin::Channel(ChannelNumber(head.id));
    }
    let ack = Ack { on_arrival: head.flags & ACK_ARRIVAL != 0, on_match: head.flags & ACK_MATCH != 0 };
    Origin::Operation(WireId::from_bits(head.id), ack)
}

/// An active message's header must lie within `body_len` bytes.
#[inline(always)]
fn message_of(head: &Head, body_len: usize) -> Result<MessageHead> {
    let [tag, data] = head.words;
    if head.flags & ACTIVE == 0 {
        let data = fast::has_data(head).then_some(data);
        return Ok(MessageHead::Queued(Envelope { class: fast::class_of(head), context: head.context, tag, data }));
    }
    if usize::from(head.context) > body_len.min(ACTIVE_HEADER_MAX) {
        return Err(Error::Malformed("a header is too long"));
    }
    Ok(MessageHead::Active { word: tag, header_len: head.context })
}

fn announcement_of(head: &Head, payload: &mut &[u8]) -> Result<Announcement> {
    let (len, exposed) = (take::<u64>(payload)?, take(payload)?);
    let message = message_of(head, payload.len())?;
    if payload.len() > OFFER_MAX || len > isize::MAX as u64 {
        return Err(Error::Malformed("an announcement makes no sense"));
    }
    Ok(Announcement {
        operation: WireId::from_bits(head.id),
        message,
        len: len as usize,
        exposed,
        readable: head.flags & EXPOSED != 0,
        ack_arrival: head.flags & ACK_ARRIVAL != 0,
        eager: head.flags & EAGER != 0,
        short_of_credit: head.flags & SHORT_OF_CREDIT != 0,
    })
}

/// What is left of the payload holds at least the operands.
#[inline]
fn update_of(head: &Head, payload: &mut &[u8]) -> Result<Update> {
    let malformed = Error::Malformed("an atomic makes no sense");
    let [bits, count] = take::<[u32; 2]>(payload)?;
    let atomic = bits.try_into().ok().and_then(Atomic::from_bits).ok_or(malformed)?;
    let len = (count as usize).saturating_mul(atomic.size());
    if len > ATOMIC_MAX || atomic.has_operand() && len > payload.len() {
        return Err(malformed);
    }
    Ok(Update { atomic, count, fetch: head.flags & ATOMIC_FETCH != 0 })
}

#[inline]
fn data_of(head: &Head, flow: Flow) -> Result<Frame> {
    match (head.flags & DATA_ABORTED != 0, head.len) {
        (false, 1..) => {
            Ok(Frame::Data { flow, offset: head.words[0], ends_element: head.flags & DATA_ENDS_ELEMENT != 0 })
        }
        (true, 0) => Ok(Frame::Abort { flow, error: status(head.words).err().unwrap_or(Error::Cancelled) }),
        _ => Err(WRONG_LENGTH),
    }
}

fn kind_of(work: Work) -> u8 {
    match work {
        Work::Send => MESSAGE,
        Work::Write => WRITE,
        Work::Read => READ,
        Work::Atomic => ATOMIC,
        Work::Flush => PING,
    }
}

fn work_of(kind: u8) -> Work {
    match kind {
        MESSAGE => Work::Send,
        READ => Work::Read,
        ATOMIC => Work::Atomic,
        PING => Work::Flush,
        _ => Work::Write,
    }
}

fn status_words(status: Result<()>) -> [u64; 2] {
    match status {
        Ok(()) => [0, 0],
        Err(Error::WrongKey) => [1, 0],
        Err(Error::OutOfBounds) => [2, 0],
        Err(Error::NotAllowed) => [3, 0],
        Err(Error::Refused(code)) => [4, code as u64],
        Err(Error::Device(_)) => [5, 0],
        Err(Error::OutOfMemory) => [6, 0],
        Err(Error::PeerClosed | Error::Cancelled) => [7, 0],
        Err(_) => [8, 0],
    }
}

fn status([code, detail]: [u64; 2]) -> Result<()> {
    Err(match code {
        0 => return Ok(()),
        1 => Error::WrongKey,
        2 => Error::OutOfBounds,
        3 => Error::NotAllowed,
        4 => Error::Refused(detail as i32),
        5 => Error::Device("a copy failed at the peer"),
        6 => Error::OutOfMemory,
        7 => Error::PeerClosed,
        _ => Error::Invalid("the peer cannot serve the request"),
    })
}
