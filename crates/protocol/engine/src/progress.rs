//! Gives each peer that has work its turn.

use selvedge_wire::{LinkId, Outbox};

use crate::collections::link_queue::LinkQueue;
use crate::peer::link::Link;
use crate::peer::park::Parking;
use crate::send::pump::Step;
use crate::{Engine, Face};

#[derive(Default)]
pub struct WorkLists {
    /// Peers that have something to send or copy.
    dirty: LinkQueue,
    /// Peers that are short of credit.
    needs_credit: LinkQueue,
    /// Whether work waits for something that wakes no sleeper.
    must_poll: bool,
}

impl WorkLists {
    #[inline]
    pub fn mark_dirty(&mut self, link: LinkId) {
        self.dirty.push(link);
    }

    #[inline]
    pub fn is_dirty(&self, link: LinkId) -> bool {
        self.dirty.contains(link)
    }

    pub fn note_needs_credit(&mut self, link: LinkId) {
        self.needs_credit.push(link);
    }

    /// Says that a dirty peer waits for something that wakes no sleeper.
    #[inline]
    pub fn keep_polling(&mut self) {
        self.must_poll = true;
    }
}

impl<F: Face> Engine<F> {
    /// Sends what waits, and advances copies. Returns whether anything moved.
    #[inline(always)]
    pub fn flush(&mut self, out: &mut impl Outbox) -> bool {
        self.has_work() && self.flush_all(out)
    }

    /// Whether a [`flush`](Self::flush) has anything to do.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        let (work, receiver) = (&self.work, &self.receiver);
        work.dirty.len() | work.needs_credit.len() | receiver.settling() | receiver.wanted_fetches() != 0
    }

    /// Whether the last [`flush`](Self::flush) left work that no event will announce, so that sleep must be short.
    pub fn needs_polling(&self) -> bool {
        self.receiver.settling() > 0 || self.work.must_poll && !self.work.dirty.is_empty()
    }

    #[inline(never)]
    fn flush_all(&mut self, out: &mut impl Outbox) -> bool {
        self.work.must_poll = false;
        let mut moved = self.receiver.settling() > 0 && self.settle(out);
        if self.receiver.wanted_fetches() > 0 {
            moved |= self.start_fetches() | self.overdraw_for_actives();
        }
        if !self.work.needs_credit.is_empty() {
            self.grant_credit();
        }
        self.sender.conceal_ended(out);
        // Peers that stay dirty go to the end again.
        for _ in 0..self.work.dirty.len() {
            let Some(link) = self.work.dirty.pop() else { break };
            moved |= self.pump(out, link);
        }
        moved
    }

    /// Gives the peers that need credit what the budgets allow.
    fn grant_credit(&mut self) {
        let unread = self.face.unread();
        for _ in 0..self.work.needs_credit.len() {
            let Some(link) = self.work.needs_credit.pop() else { break };
            if self.peers[link].is_up() && self.grant_credit_to(link, unread) {
                self.work.needs_credit.push(link);
            }
        }
    }

    /// Gives one peer its turn. Returns whether anything moved.
    pub(crate) fn pump(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        if !self.peers[link].is_up() || self.peers[link].link.has_said_goodbye() {
            return false;
        }
        let mut moved = self.peers[link].sends.has_one_sided() && self.retire_one_sided(link);
        if self.peers[link].link.incoming.uses_nics() {
            moved |= self.read_by_nic(out, link);
        }
        let mut more = self.peers[link].link.incoming.is_throttled() && self.widen_windows(link);
        if self.peers[link].link.parking().may_send() {
            more |= self.send_frames(out, link, &mut moved);
        }
        if self.peers[link].sends.has_loans() {
            // Only once the caller polls does it show whether it waits for one send or has many.
            moved |= !self.sender.is_posting() && self.recall_loans(out, link);
            more |= self.peers[link].sends.has_loans();
        }
        if self.peers[link].link.outgoing.has_returning_reads() {
            moved |= self.recall_reads(out, link) && self.send_replies(out, link);
            more |= self.peers[link].link.outgoing.has_returning_reads();
        }
        let Link { outgoing, incoming, .. } = &self.peers[link].link;
        if outgoing.has_shared_copy() || incoming.has_direct_copies() {
            moved |= self.copy_directly(out, link) | self.copy_share(out, link);
            more = true;
        }
        let peer = &self.peers[link];
        if peer.serves_by_nic() || peer.sends.has_one_sided() || peer.link.incoming.uses_nics() {
            moved |= self.serve_by_nic(out, link);
            moved |= self.sender.rings_nics() && out.advance_transfers(link);
            self.work.keep_polling();
            more = true;
        }
        if self.peers[link].link.serving.is_pulling() || self.peers[link].link.outgoing.is_pulling() {
            moved |= self.finish_pulled_write(out, link) | self.finish_pulled_reads(link);
            moved |= self.send_replies(out, link);
            self.work.keep_polling();
            more = true;
        }
        if self.peers[link].link.parking() != Parking::No {
            more |= self.advance_parking(out, link);
        }
        if self.peers[link].link.is_closing() && !more {
            let step = self.say_goodbye(out, link);
            moved |= step == Step::Moved;
            more = step == Step::Blocked;
        }
        self.peers[link].update_fast_path();
        if more {
            self.work.mark_dirty(link);
        }
        moved
    }
}
