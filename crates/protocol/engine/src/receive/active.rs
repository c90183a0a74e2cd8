//! Active messages, from their arrival until the face gives them back. Those of one peer keep their order.

use std::collections::VecDeque;

use selvedge_wire::{LinkId, PortId};

use crate::collections::link_queue::LinkQueue;
use crate::ids::UnexpectedId;
use crate::receive::bounce::BounceBuffer;
use crate::receive::matching::{Body, Summary};
use crate::{BYTE_FLOOR, Engine, Face, MessageId, Source};

/// How an active message's payload is aligned.
const ALIGNMENT: usize = 16;

/// How far the engine has come with getting a payload that was announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetched {
    /// Nobody asked for that.
    No,
    /// The face never sees this.
    Due,
    /// The payload is here.
    Yes,
    /// Its sender has withdrawn it, or has gone.
    Failed,
}

/// A message for a handler. It counts against the budget until it is recycled.
pub struct Active {
    /// The sender.
    pub source: Source,
    /// What the sender attached.
    pub word: u64,
    /// The length of the payload, here or at the sender.
    pub len: usize,
    /// Set if the sender still has the payload, which must then be fetched, received or discarded.
    pub pending: Option<MessageId>,
    /// Whether the engine fetched the payload.
    pub fetched: Fetched,
    /// The header, padding and the payload.
    bounce: BounceBuffer,
    header_len: u32,
}

impl Active {
    /// The bytes that a bounce buffer needs beside those of header and payload.
    pub(crate) const OVERHEAD: usize = ALIGNMENT;

    /// An announcement costs no byte credit, so a long header counts as this many more messages while it waits.
    #[inline]
    pub(super) fn surcharge(&self) -> usize {
        if self.pending.is_some() { self.header_len as usize / 128 } else { 0 }
    }

    /// Where the payload starts in a bounce buffer.
    #[inline]
    pub(crate) fn payload_at(bounce: &BounceBuffer, header_len: usize) -> usize {
        let start = bounce.0.as_ptr().addr();
        (start + header_len).next_multiple_of(ALIGNMENT) - start
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        match self.fetched {
            Fetched::Yes => &self.bounce.0[self.len..][..self.header_len as usize],
            _ => &self.bounce.0[..self.header_len as usize],
        }
    }

    /// The payload, if it is here. It does not move with this value, and no other message has its address.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        if self.fetched == Fetched::Yes {
            return &self.bounce.0[..self.len];
        }
        let len = if self.pending.is_some() || self.fetched == Fetched::Failed { 0 } else { self.len };
        &self.bounce.0[Self::payload_at(&self.bounce, self.header_len as usize)..][..len]
    }
}

#[derive(Default)]
pub struct Actives {
    pub ready: VecDeque<Active>,
    /// The peers whose first message waits for its payload.
    stalled: LinkQueue,
}

impl<F: Face> Engine<F> {
    /// If its payload is `pending` and `eager`, the face sees it only once that is fetched.
    #[inline(always)]
    pub(super) fn queue_active(
        &mut self,
        summary: &Summary,
        bounce: BounceBuffer,
        header_len: usize,
        pending: Option<MessageId>,
        eager: bool,
    ) {
        self.hold(summary.link);
        let (peer, header_len) = (&self.peers[summary.link], header_len as u32);
        let (source, word, len) = (peer.source(), summary.tag, summary.len);
        let mut active = Active { source, word, len, pending, fetched: Fetched::No, bounce, header_len };
        self.budget.add_held(active.surcharge());
        if eager {
            active.fetched = Fetched::Due;
        } else if peer.messages.backlog.is_empty() {
            return self.receiver.actives.ready.push_back(active);
        }
        self.hold_back(active);
    }

    #[cold]
    fn hold_back(&mut self, active: Active) {
        let link = active.source.peer.index;
        if let Some(index) =
            self.awaited(&active).filter(|&index| matches!(self.receiver.unexpected[index].body, Body::Announced(_)))
        {
            let unexpected = &mut self.receiver.unexpected[index];
            unexpected.spare = active.header_len as u16;
            self.receiver.unanswered.want(index, &unexpected.summary);
        }
        self.peers[link].messages.backlog.push_back(active);
        self.receiver.actives.stalled.push(link);
        self.release_actives(link);
    }

    /// The unexpected message whose payload an active message waits for.
    fn awaited(&self, active: &Active) -> Option<UnexpectedId> {
        self.index_of(active.pending.filter(|_| active.fetched == Fetched::Due)?)
    }

    /// Lets a peer's messages go on to the face, up to the first whose payload is still to come.
    pub(super) fn release_actives(&mut self, link: LinkId) {
        while let Some(first) = self.peers[link].messages.backlog.front() {
            let awaited = self.awaited(first);
            if awaited.is_some_and(|index| {
                matches!(self.receiver.unexpected[index].body, Body::Announced(_) | Body::Fetching(_))
            }) {
                return;
            }
            let Some(mut active) = self.peers[link].messages.backlog.pop_front() else { return };
            if active.fetched == Fetched::Due {
                self.budget.remove_held(active.surcharge());
                active.pending = None;
                active.fetched = Fetched::Failed;
            }
            if let Some(index) = awaited {
                if let Body::Buffered(mut bounce) = self.take_unexpected(index).body {
                    bounce.0[active.len..][..active.header().len()].copy_from_slice(active.header());
                    self.receiver.bounce_buffers.give_back(std::mem::replace(&mut active.bounce, bounce));
                    active.fetched = Fetched::Yes;
                }
                self.drop_reference(link);
            }
            self.receiver.actives.ready.push_back(active);
        }
    }

    /// Once the face has taken every message, lets one peer's next few come beyond the budget. Unmatched messages may
    /// hold all of that while their program waits for an active one.
    pub(crate) fn overdraw_for_actives(&mut self) -> bool {
        if !self.receiver.actives.ready.is_empty() {
            return false;
        }
        for _ in 0..self.receiver.actives.stalled.len() {
            let Some(link) = self.receiver.actives.stalled.pop() else { break };
            if !self.peers[link].messages.backlog.is_empty() {
                self.receiver.actives.stalled.push(link);
                if self.fetch_first_actives(link) {
                    return true;
                }
            }
        }
        false
    }

    fn fetch_first_actives(&mut self, link: LinkId) -> bool {
        let (mut ids, mut bytes) = (Vec::new(), 0usize);
        for active in &self.peers[link].messages.backlog {
            bytes = bytes.saturating_add(active.len + active.header_len as usize + Active::OVERHEAD);
            match self
                .awaited(active)
                .filter(|&index| matches!(self.receiver.unexpected[index].body, Body::Announced(_)))
            {
                Some(index) if ids.is_empty() || bytes <= BYTE_FLOOR as usize => ids.push(index),
                _ => break,
            }
        }
        let mut any = false;
        for index in ids {
            any |= self.start_fetch(index);
        }
        any
    }

    /// Whether an active message waits.
    #[inline(always)]
    pub fn has_active(&self) -> bool {
        !self.receiver.actives.ready.is_empty()
    }

    /// The oldest active message. Give it back with [`recycle`](Self::recycle).
    #[inline(always)]
    pub fn next_active(&mut self) -> Option<Active> {
        let mut active = self.receiver.actives.ready.pop_front()?;
        let peer = &mut self.peers[active.source.peer.index];
        peer.messages.held -= 1;
        peer.messages.taken += 1;
        self.budget.remove_held(1 + active.surcharge());
        active.source.label = peer.source().label;
        Some(active)
    }

    /// Takes back an active message whose payload is pending. It comes again when that is here, or has failed.
    pub fn fetch_active(&mut self, mut active: Active) {
        let peer = &mut self.peers[active.source.peer.index];
        peer.messages.taken -= 1;
        peer.messages.held += 1;
        self.budget.add_held(1 + active.surcharge());
        active.fetched = Fetched::Due;
        self.hold_back(active);
    }

    /// Returns an active message's memory to the budget. A pending payload stays to be received or discarded.
    #[inline(always)]
    pub fn recycle(&mut self, active: Active) {
        self.receiver.bounce_buffers.give_back(active.bounce);
        self.peers[active.source.peer.index].messages.taken -= 1;
        self.drop_reference(active.source.peer.index);
    }

    /// Drops the active messages of a port, whose unexpected messages are gone.
    pub(super) fn drop_actives(&mut self, port: PortId) {
        for link in self.peers_of(port) {
            self.release_actives(link);
        }
        for _ in 0..self.receiver.actives.ready.len() {
            if self.receiver.actives.ready[0].source.port != port {
                self.receiver.actives.ready.rotate_left(1);
            } else if let Some(active) = self.next_active() {
                self.recycle(active);
            }
        }
    }
}
