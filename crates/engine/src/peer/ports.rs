//! Opens and closes ports and receive queues.

use std::collections::BTreeSet;

use selvedge_error::{Error, Result};
use selvedge_wire::{LinkId, Outbox, PortId};

use crate::ids::MatcherId;
use crate::receive::matching::CLASSES;
use crate::{Class, Engine, Face, QueueId};

pub struct Port {
    /// The first matcher of each context's queue, or [`MatcherId::NONE`] if that is closed.
    matchers: Vec<MatcherId>,
    pub closing: bool,
    /// Its peers that have a link or are being dialled.
    pub linked: usize,
    pub peers: BTreeSet<LinkId>,
    /// Why something that was complete for its caller did not leave while the port closed.
    pub loss: Option<Error>,
}

impl<F: Face> Engine<F> {
    /// Opens a queue of receives, which ports may share.
    pub fn open_queue(&mut self) -> QueueId {
        self.matchers.open_queue()
    }

    /// Cancels a queue's unmatched receives, and drops its messages.
    pub fn close_queue(&mut self, queue: QueueId) {
        let first = MatcherId::of(queue, Class::Plain);
        if !self.matchers.is_open(first) {
            return;
        }
        self.cancel_all(queue);
        for port in std::mem::take(&mut self.matchers[first].ports) {
            self.detach_queue(port, first);
            for link in self.peers_of(port) {
                self.skip_partial(link, |matcher| matcher != MatcherId::NONE && matcher.queue() == queue);
            }
        }
        for class in CLASSES {
            for index in self.unexpected.ids(self.matchers[MatcherId::of(queue, class)].unexpected.order) {
                self.drop_unexpected(index, Err(Error::PeerClosed));
            }
        }
        self.matchers.close_queue(queue);
    }

    /// Stops a port's messages from going to the queue whose first matcher is given.
    pub(crate) fn detach_queue(&mut self, port: PortId, first: MatcherId) {
        let port = &mut self.ports[port];
        for matcher in port.matchers.iter_mut().filter(|it| **it == first) {
            *matcher = MatcherId::NONE;
        }
        for &link in &port.peers {
            if self.peers[link].matchers == first {
                self.peers[link].matchers = MatcherId::NONE;
            }
        }
    }

    /// Opens a port whose messages for context `n` go to `queues[n]`.
    pub fn open_port(&mut self, queues: &[QueueId]) -> Result<PortId> {
        let matchers: Vec<_> = queues.iter().map(|&queue| MatcherId::of(queue, Class::Plain)).collect();
        if !matchers.iter().all(|&first| self.matchers.is_open(first)) {
            return Err(Error::Invalid("the receive queue is closed"));
        }
        self.ports.reserve()?;
        let port = Port { matchers, closing: false, linked: 0, peers: BTreeSet::new(), loss: None };
        let port = self.ports.insert(port);
        for &first in &self.ports[port].matchers {
            self.matchers[first].ports.push(port);
        }
        Ok(port)
    }

    /// The first matcher of the queue that serves a context.
    #[inline]
    pub(crate) fn matchers_of(&self, port: PortId, context: u16) -> Result<MatcherId> {
        let first = self.ports.get(port).and_then(|port| port.matchers.get(usize::from(context)));
        first
            .copied()
            .filter(|&first| first != MatcherId::NONE)
            .ok_or(Error::Invalid("the port has no such receive context"))
    }

    pub(crate) fn check_port(&self, port: PortId) -> Result<()> {
        self.ports.get(port).filter(|port| !port.closing).map(drop).ok_or(Error::Invalid("the port is closed"))
    }

    /// Closes every link of a port, and drops its messages.
    pub fn begin_close(&mut self, out: &mut impl Outbox, port: PortId) {
        if self.check_port(port).is_err() {
            return;
        }
        self.ports[port].closing = true;
        if self.ports[port].peers.iter().any(|&link| self.peers[link].held > 0) {
            for index in self.unexpected.select(|unexpected| self.peers[unexpected.summary.link].port == port) {
                self.drop_unexpected(index, Err(Error::PeerClosed));
            }
            self.drop_actives(port);
        }
        for id in self.matched.ids(self.settling) {
            if self.peers[self.matched[id].summary.link].port == port {
                self.end_matched(id, Err(Error::Cancelled));
            }
        }
        for link in self.links_of(port) {
            self.close_link(out, link);
        }
    }

    /// Whether a port still has links, or is dialling.
    pub fn has_links(&self, port: PortId) -> bool {
        self.ports.get(port).is_some_and(|port| port.linked > 0)
    }

    /// The links that a port still has, or is dialling.
    pub fn links_of(&self, port: PortId) -> Vec<LinkId> {
        self.peers_of(port).into_iter().filter(|&link| self.peers[link].is_linked()).collect()
    }

    pub(crate) fn peers_of(&self, port: PortId) -> Vec<LinkId> {
        self.ports.get(port).map_or_else(Vec::new, |port| port.peers.iter().copied().collect())
    }

    /// Forgets a port and its peers. Every link of the port has been reported down.
    /// It fails if something that was complete for its caller could not leave.
    pub fn end_close(&mut self, id: PortId) -> Result<()> {
        if self.ports.get(id).is_none() {
            return Ok(());
        }
        self.forget_peers_of(id);
        let port = self.ports.remove(id);
        for first in port.matchers.into_iter().filter(|&first| first != MatcherId::NONE) {
            self.matchers[first].ports.retain(|&other| other != id);
        }
        port.loss.map_or(Ok(()), Err)
    }
}
