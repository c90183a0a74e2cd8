//! The frames of the fast path, which are made and recognised without a [`Frame`](super::Frame).

use selvedge_wire::Head;

use super::layout::*;
use crate::ids::ChannelNumber;
use crate::{Class, Envelope, Remote};

#[inline(always)]
pub fn message_head(envelope: Envelope) -> Head {
    Head {
        kind: MESSAGE,
        flags: envelope.class as u8 | if envelope.data.is_some() { HAS_DATA } else { 0 },
        context: envelope.context,
        words: [envelope.tag, envelope.data.unwrap_or(0)],
        ..Head::default()
    }
}

#[inline(always)]
pub fn active_head(word: u64, header_len: u16) -> Head {
    Head { kind: MESSAGE, flags: ACTIVE, context: header_len, words: [word, 0], ..Head::default() }
}

#[inline(always)]
pub fn write_head(channel: ChannelNumber, remote: Remote) -> Head {
    Head { kind: WRITE, context: remote.context, id: channel.0, words: [remote.key, remote.address], ..Head::default() }
}

/// Kind, flags and context. If any is read alone, the compiler takes the word apart and puts it together again.
#[inline(always)]
fn control_word(head: &Head) -> u32 {
    let [_, word, ..]: [u32; 8] = zerocopy::transmute!(*head);
    word
}

#[inline(always)]
fn has_flag(head: &Head, flag: u8) -> bool {
    control_word(head) & u32::from(flag) << 8 != 0
}

/// Whether it is a message for the first context that asks for no answer. Its words are tag and data.
#[inline(always)]
pub fn is_simple_message(head: &Head) -> bool {
    let harmless = u32::from(!(ACTIVE | ACK)) << 8;
    control_word(head) & !harmless == MESSAGE.into()
}

/// The length of its header, if it is an active message that asks for no answer.
#[inline(always)]
pub fn simple_active_header(head: &Head) -> Option<u16> {
    let word = control_word(head);
    (word as u16 == u16::from_le_bytes([MESSAGE, ACTIVE])).then_some((word >> 16) as u16)
}

#[inline(always)]
pub fn class_of(head: &Head) -> Class {
    if has_flag(head, TAGGED) { Class::Tagged } else { Class::Plain }
}

#[inline(always)]
pub fn has_data(head: &Head) -> bool {
    has_flag(head, HAS_DATA)
}
