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

/// Whether it is a message for the first context that asks for no answer. Its words are tag and data.
#[inline(always)]
pub fn is_simple_message(head: &Head) -> bool {
    let [_, kind_flags_and_context, ..]: [u32; 8] = zerocopy::transmute!(*head);
    let harmless = u32::from(!(ACTIVE | ACK)) << 8;
    kind_flags_and_context & !harmless == MESSAGE.into()
}

/// Whether it is an active message that asks for no answer. Its context is the length of its header.
#[inline(always)]
pub fn is_simple_active(head: &Head) -> bool {
    u16::from_le_bytes([head.kind, head.flags]) == u16::from_le_bytes([MESSAGE, ACTIVE])
}

#[inline(always)]
pub fn class_of(head: &Head) -> Class {
    if head.flags & TAGGED != 0 { Class::Tagged } else { Class::Plain }
}

#[inline(always)]
pub fn has_data(head: &Head) -> bool {
    head.flags & HAS_DATA != 0
}
