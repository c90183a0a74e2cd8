//! Opens and closes ports.

use std::collections::BTreeSet;

use selvedge_base::error::{Error, Result};
use selvedge_wire::{LinkId, Outbox, PortId};

use crate::ids::MatcherId;
use crate::{Class, Engine, Face, QueueId};

pub(super) struct Port {
    /// The first matcher of each context's queue, or [`MatcherId::NONE`] if that is closed.
    matchers: Vec<MatcherId>,
    closing: bool,
    /// Its peers that have a link or are being dialled.
    pub linked: usize,
    pub peers: BTreeSet<LinkId>,
    /// Why something that was complete for its caller did not leave while the port closed.
    loss: Option<Error>,
}

impl<F: Face> Engine<F> {
    /// Stops a port's messages from going to the queue whose first matcher is given.
    pub(crate) fn detach_queue(&mut self, port: PortId, first: MatcherId) {
        let port = &mut self.directory.ports[port];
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
        if !matchers.iter().all(|&first| self.receiver.is_open(first)) {
            return Err(Error::Invalid("the receive queue is closed"));
        }
        self.directory.ports.reserve()?;
        let port = Port { matchers, closing: false, linked: 0, peers: BTreeSet::new(), loss: None };
        let port = self.directory.ports.insert(port);
        for &first in &self.directory.ports[port].matchers {
            self.receiver.attach_port(first, port);
        }
        Ok(port)
    }

    /// The first matcher of the queue that serves a context.
    #[inline]
    pub(crate) fn matchers_of(&self, port: PortId, context: u16) -> Result<MatcherId> {
        let first = self.directory.ports.get(port).and_then(|port| port.matchers.get(usize::from(context)));
        first
            .copied()
            .filter(|&first| first != MatcherId::NONE)
            .ok_or(Error::Invalid("the port has no such receive context"))
    }

    pub(super) fn check_port(&self, port: PortId) -> Result<()> {
        self.directory
            .ports
            .get(port)
            .filter(|port| !port.closing)
            .map(drop)
            .ok_or(Error::Invalid("the port is closed"))
    }

    /// Closes every link of a port, and drops its messages.
    pub fn begin_close(&mut self, out: &mut impl Outbox, port: PortId) {
        if self.check_port(port).is_err() {
            return;
        }
        self.directory.ports[port].closing = true;
        self.drop_messages_of(port);
        for link in self.links_of(port) {
            self.close_link(out, link);
        }
    }

    /// Whether a port still has links, or is dialling.
    pub fn has_links(&self, port: PortId) -> bool {
        self.directory.ports.get(port).is_some_and(|port| port.linked > 0)
    }

    /// Keeps a failure for [`end_close`](Self::end_close), if the port is closing.
    pub(crate) fn note_loss(&mut self, port: PortId, error: Error) {
        if let Some(port) = self.directory.ports.get_mut(port).filter(|port| port.closing) {
            port.loss.get_or_insert(error);
        }
    }

    /// The links that a port still has, or is dialling.
    pub fn links_of(&self, port: PortId) -> Vec<LinkId> {
        self.peers_of(port).into_iter().filter(|&link| self.peers[link].is_linked()).collect()
    }

    pub(crate) fn peers_of(&self, port: PortId) -> Vec<LinkId> {
        self.directory.ports.get(port).map_or_else(Vec::new, |port| port.peers.iter().copied().collect())
    }

    /// Forgets a port and its peers. Every link of the port has been reported down.
    /// It fails if something that was complete for its caller could not leave.
    pub fn end_close(&mut self, id: PortId) -> Result<()> {
        if self.directory.ports.get(id).is_none() {
            return Ok(());
        }
        self.forget_peers_of(id);
        let port = self.directory.ports.remove(id);
        for first in port.matchers.into_iter().filter(|&first| first != MatcherId::NONE) {
            self.receiver.detach_port(first, id);
        }
        port.loss.map_or(Ok(()), Err)
    }
}
