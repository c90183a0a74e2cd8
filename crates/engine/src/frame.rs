//! What each frame means.
//!
//! Requests cost one frame credit each and keep their order. Replies cost nothing and never wait behind requests.
//! `id` names the operation at the side that will read it, or the sender's operation in a request. A request that asks
//! for no answer has its channel there.

use selvedge_error::{Error, Result};
use selvedge_wire::{Head, Name};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Envelope;

/// A whole message. Words: tag and data. An active message has its header's length as `context`.
pub const MESSAGE: u8 = 1;
/// As [`MESSAGE`], but the payload is an [`Announcement`], an active message's header and a device's offer.
pub const ANNOUNCE: u8 = 2;
/// A write in one frame. Words: key and address.
pub const WRITE: u8 = 3;
/// Opens a write whose bytes follow as [`WRITE_DATA`]. Words: key and address. Payload: length and notice.
/// With [`EXPOSED`], the name of the source follows those, and the bytes come only after a [`PULL`].
pub const WRITE_OPEN: u8 = 4;
/// Words: key and address. Payload: the length, and with [`EXPOSED`] the name of the target.
pub const READ: u8 = 5;
/// Words: key and address. Payload: an [`AtomicHeader`], operands, and values to compare.
pub const ATOMIC: u8 = 6;
/// Asks for a [`DONE`] once every earlier request is served. Counts of requests leave it out.
pub const PING: u8 = 7;
/// The next bytes of the open write. Words: their offset. With [`ABORTED`], no more come.
pub const WRITE_DATA: u8 = 8;
/// Asks for an announced message as [`DATA`], or for an offered write. Words: the receiver's id and the length wanted.
/// Payload: how much of that may come before a [`WINDOW`].
pub const PULL: u8 = 9;
/// Invites the sender to help with a direct copy. Words: ticket and target. Payload: the length wanted.
pub const SHARE: u8 = 10;
/// The next bytes of a pulled message. Words: their offset. With [`ABORTED`], no more come, and the words are a status.
pub const DATA: u8 = 11;
/// The next bytes of a long read. Words: their offset.
pub const READ_DATA: u8 = 12;
/// Ends an operation. Words: a status. Payload: what a short read or an atomic fetched.
pub const DONE: u8 = 13;
/// Words: more frames and more bytes.
pub const CREDIT: u8 = 14;
/// Nothing follows. Words: how many requests were served.
pub const GOODBYE: u8 = 15;
/// A request that asked for no answer has failed. `id` is its channel, and `context` its kind. Words: a status.
pub const REFUSED: u8 = 16;
/// The sender's message `id` is cancelled. Its acknowledgement still comes.
pub const WITHDRAW: u8 = 17;
/// Lets more of a pulled message come. Words: the receiver's id, and how much in all.
pub const WINDOW: u8 = 18;
/// No frame follows on this rail. Words: how many requests were served.
pub const PARK: u8 = 19;

pub const TAGGED: u8 = 1;
pub const ACTIVE: u8 = 2;
pub const HAS_DATA: u8 = 4;
/// The sender waits to hear that all bytes have arrived.
pub const ACK_ARRIVAL: u8 = 8;
/// The sender waits to hear that a receive has the bytes.
pub const ACK_MATCH: u8 = 0x10;
pub const ACK: u8 = ACK_ARRIVAL | ACK_MATCH;
/// On an announcement: more credit would have let the message go at once.
pub const SHORT_OF_CREDIT: u8 = 0x20;
/// On an announcement, write or read: the peer may reach the buffer. On a read's [`DONE`]: it has filled the buffer.
pub const EXPOSED: u8 = 0x40;
/// On an announcement: the send is to end without waiting for a receive.
pub const EAGER: u8 = 0x80;
/// On an atomic: the old values are wanted.
pub const FETCH: u8 = 1;
/// On a result: a ping in its place would have been answered at once.
pub const FLUSHES: u8 = 1;
/// On a credit: the budget for payloads is spent, so messages must be announced.
pub const SPENT: u8 = 1;
/// On a credit: the budget for headers is spent, so no request may come until messages are received.
pub const FULL: u8 = 2;
/// On a [`PARK`]: its sender has no channel left.
pub const UNUSED: u8 = 1;
/// On a [`PARK`]: it answers the peer's.
pub const ANSWER: u8 = 2;
/// On data: the source could not be read.
pub const ABORTED: u8 = 1;

/// Reads up to this size are answered in their [`DONE`].
pub const SHORT_READ: usize = 4096;
/// The longest offer of device memory.
pub const OFFER_MAX: usize = 256;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Announcement {
    pub len: u64,
    pub exposed: Name,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicHeader {
    pub operation: u32,
    pub count: u32,
}

#[inline(always)]
pub fn head(kind: u8, id: u32, words: [u64; 2]) -> Head {
    Head { kind, id, words, ..Head::default() }
}

#[inline(always)]
pub fn message_head(envelope: Envelope) -> Head {
    let flag = |set: bool, bit: u8| if set { bit } else { 0 };
    Head {
        flags: envelope.class as u8 | flag(envelope.data.is_some(), HAS_DATA),
        context: envelope.context,
        ..head(MESSAGE, 0, [envelope.tag, envelope.data.unwrap_or(0)])
    }
}

/// Reads a payload that must be exactly one `T`.
pub fn payload<T: FromBytes>(part: &[u8]) -> Result<T> {
    T::read_from_bytes(part).map_err(|_| Error::Malformed("a payload has the wrong length"))
}

/// Splits the payload of a write or read into a `T` and the name of the buffer, if that is offered.
pub fn payload_and_offer<T: FromBytes>(head: &Head, part: &[u8]) -> Result<(T, Option<Name>)> {
    match Name::read_from_suffix(part).ok().filter(|_| head.flags & EXPOSED != 0) {
        Some((part, name)) => Ok((payload(part)?, Some(name))),
        None => Ok((payload(part)?, None)),
    }
}

pub fn status_words(status: Result<()>) -> [u64; 2] {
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

pub fn status([code, detail]: [u64; 2]) -> Result<()> {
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
