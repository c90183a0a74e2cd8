//! Opens and closes receive queues, and drops what a closing port or an ending link leaves in them.

use std::collections::BTreeSet;

use selvedge_base::error::Error;
use selvedge_wire::{LinkId, PortId};

use crate::ids::MatcherId;
use crate::receive::Incoming;
use crate::receive::Receiver;
use crate::receive::arrival::Arriving;
use crate::receive::matching::{Body, CLASSES, NOBODY};
use crate::{Class, Engine, Face, QueueId};

impl<T> Receiver<T> {
    pub fn is_open(&self, matcher: MatcherId) -> bool {
        self.matchers.is_open(matcher)
    }

    /// Notes that a port's messages go to the queue whose first matcher is given.
    pub fn attach_port(&mut self, first: MatcherId, port: PortId) {
        self.matchers[first].ports.push(port);
    }

    pub fn detach_port(&mut self, first: MatcherId, port: PortId) {
        self.matchers[first].ports.retain(|&other| other != port);
    }
}

impl<F: Face> Engine<F> {
    /// Opens a queue of receives, which ports may share.
    pub fn open_queue(&mut self) -> QueueId {
        self.receiver.matchers.open_queue()
    }

    /// Cancels a queue's unmatched receives, and drops its messages.
    pub fn close_queue(&mut self, queue: QueueId) {
        let first = MatcherId::of(queue, Class::Plain);
        if !self.receiver.matchers.is_open(first) {
            return;
        }
        self.cancel_all(queue);
        for port in std::mem::take(&mut self.receiver.matchers[first].ports) {
            self.detach_queue(port, first);
            for link in self.peers_of(port) {
                self.skip_partial(link, |matcher| matcher != MatcherId::NONE && matcher.queue() == queue);
            }
        }
        for class in CLASSES {
            for index in
                self.receiver.unexpected.ids(self.receiver.matchers[MatcherId::of(queue, class)].unexpected.order)
            {
                self.drop_unexpected(index, Err(Error::PeerClosed));
            }
        }
        self.receiver.matchers.close_queue(queue);
    }

    /// Drops the messages of a port that is closing, and cancels the receives that its devices are filling.
    pub(crate) fn drop_messages_of(&mut self, port: PortId) {
        if self.peers_of(port).into_iter().any(|link| self.peers[link].messages.held > 0) {
            for index in
                self.receiver.unexpected.select(|unexpected| self.peers[unexpected.summary.link].port() == port)
            {
                self.drop_unexpected(index, Err(Error::PeerClosed));
            }
            self.drop_actives(port);
        }
        for id in self.receiver.matched.ids(self.receiver.settling) {
            if self.peers[self.receiver.matched[id].summary.link].port() == port {
                self.end_matched(id, Err(Error::Cancelled));
            }
        }
    }

    /// Fails the receives that wait for a peer's bytes, and drops its messages that are not whole.
    pub(crate) fn stop_receiving(&mut self, link: LinkId, error: Error) {
        self.skip_partial(link, |_| true);
        let peer = &mut self.peers[link];
        // An open write still counts its bytes, to know where it ends.
        if !matches!(peer.link.incoming.arriving, Arriving::Write) {
            peer.link.incoming.arriving = Arriving::Skipped;
        }
        let Incoming { framed, direct, offered, by_nic, .. } = peer.link.incoming;
        for id in [framed, direct, offered, by_nic].map(|list| self.receiver.matched.ids(list)).concat() {
            self.end_matched(id, Err(error));
        }
        for index in self.receiver.unanswered.of(link) {
            match self.receiver.unexpected[index].body {
                Body::Announced(_) => self.lose_unexpected(index, error),
                // It is whole, and can still be received.
                _ => self.receiver.unanswered.remove(index, &self.receiver.unexpected[index].summary),
            }
        }
    }

    /// Lets receives that were directed at `alias` take what `link` has sent and will send.
    pub(crate) fn redirect_receives(&mut self, alias: LinkId, link: LinkId) {
        let moved = self.receiver.receives.select(|receive| receive.filter.from == alias);
        if moved.is_empty() {
            return;
        }
        for index in moved {
            self.receiver.receives[index].filter.from = link;
        }
        self.receiver.matchers.rehash();
        let mut moved = self
            .receiver
            .unexpected
            .select(|unexpected| unexpected.summary.link == link && unexpected.matcher != MatcherId::NONE);
        moved.sort_by_key(|&index| self.receiver.unexpected[index].sequence);
        for index in moved {
            self.match_again(index);
        }
    }

    /// The links that posted receives name. It takes linear time.
    pub(crate) fn sources_of_directed_receives(&self) -> BTreeSet<LinkId> {
        let receives = &self.receiver.receives;
        receives.select(|_| true).into_iter().map(|index| receives[index].filter.from).collect()
    }

    /// Keeps receives that are directed at a forgotten peer, and stay posted, from matching the next in its slot.
    pub(crate) fn orphan_directed_receives(&mut self) {
        for index in self.receiver.receives.select(|receive| self.peers.is_vacant(receive.filter.from)) {
            self.receiver.receives[index].filter.from = NOBODY;
        }
    }
}
