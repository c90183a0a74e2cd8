//! The replies that a peer is owed, as frames laid end to end.

use selvedge_base::error::Result;
use selvedge_wire::{HEAD_LEN, Head, LinkId, Outbox};
use zerocopy::{FromBytes, IntoBytes};

use crate::frame::{Done, Frame};
use crate::ids::{OperationId, WireId};
use crate::{Engine, Face};

/// An emptied buffer keeps at most this much, so that a burst costs no memory for good.
const SPARE_CAPACITY: usize = 16 << 10;

#[derive(Default)]
pub struct Replies {
    bytes: Vec<u8>,
    sent: usize,
}

impl Replies {
    pub fn len(&self) -> usize {
        self.bytes.len() - self.sent
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn push(&mut self, frame: Frame, body: &[u8]) {
        let (head, fields) = frame.encode(body.len());
        self.bytes.extend_from_slice(head.as_bytes());
        self.bytes.extend_from_slice(fields.bytes());
        self.bytes.extend_from_slice(body);
    }

    /// Sends as many as the link takes, and says whether it took any.
    pub fn send(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let before = self.sent;
        while let Ok((head, rest)) = Head::read_from_prefix(&self.bytes[self.sent..])
            && out.put(link, &head, &rest[..head.len as usize], &[])
        {
            self.sent += HEAD_LEN + head.len as usize;
        }
        let any = self.sent > before;
        if self.sent >= self.len() {
            self.bytes.drain(..std::mem::take(&mut self.sent));
            self.bytes.shrink_to(SPARE_CAPACITY.max(2 * self.bytes.len()));
        }
        any
    }
}

impl<F: Face> Engine<F> {
    pub(crate) fn reply(&mut self, link: LinkId, frame: Frame) {
        self.reply_with(link, frame, &[]);
    }

    pub(crate) fn reply_with(&mut self, link: LinkId, frame: Frame, body: &[u8]) {
        let peer = &mut self.peers[link];
        if !peer.link.has_said_goodbye() {
            peer.link.outgoing.replies.push(frame, body);
            self.work.mark_dirty(link);
        }
    }

    /// Ends an operation of the peer.
    pub(crate) fn reply_done(&mut self, link: LinkId, operation: WireId<OperationId>, status: Result<()>) {
        self.reply(link, Frame::Done(Done::new(operation, status)));
    }
}
