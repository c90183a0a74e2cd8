//! Opens and closes ports and receive queues.

use std::collections::BTreeSet;

use selvedge_error::{Error, Result};
use selvedge_wire::{LinkId, Outbox, PortId};

use crate::collections::slab::NONE;
use crate::receive::matching::Matcher;
use crate::receive::post::matcher_of;
use crate::{Class, Engine, Face, QueueId};

pub struct Port {
    /// The first matcher of each context's queue, or [`NONE`] if that is closed.
    matchers: Vec<u32>,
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
        let queue = self.free_queues.pop().unwrap_or_else(|| {
            self.matchers.resize_with(self.matchers.len() + 2, Matcher::default);
            QueueId(self.matchers.len() as u32 / 2 - 1)
        });
        self.matchers_mut(queue).iter_mut().for_each(|matcher| matcher.open = true);
        queue
    }

    fn matchers_mut(&mut self, queue: QueueId) -> &mut [Matcher] {
        let first = matcher_of(queue, Class::Plain) as usize;
        self.matchers.get_mut(first..first + 2).unwrap_or_default()
    }

    /// Cancels a queue's unmatched receives, and drops its messages.
    pub fn close_queue(&mut self, queue: QueueId) {
        if !self.matchers_mut(queue).first().is_some_and(|matcher| matcher.open) {
            return;
        }
        self.cancel_all(queue);
        let first = matcher_of(queue, Class::Plain);
        for port in std::mem::take(&mut self.matchers[first as usize].ports) {
            self.ports[port.0].matchers.iter_mut().filter(|it| **it == first).for_each(|it| *it = NONE);
            for link in self.peers_of(port) {
                if self.peers[link].matchers == first {
                    self.peers[link].matchers = NONE;
                }
                self.skip_partial(link, |matcher| matcher & !1 == first);
            }
        }
        for at in [first as usize, first as usize + 1] {
            for index in self.unexpected.indices(self.matchers[at].unexpected.order) {
                self.drop_unexpected(index, Err(Error::PeerClosed));
            }
            self.matchers[at] = Matcher::default();
        }
        self.free_queues.push(queue);
    }

    /// Opens a port whose messages for context `n` go to `queues[n]`.
    pub fn open_port(&mut self, queues: &[QueueId]) -> Result<PortId> {
        let matchers: Vec<_> = queues.iter().map(|&queue| matcher_of(queue, Class::Plain)).collect();
        if !matchers.iter().all(|&first| self.matchers.get(first as usize).is_some_and(|matcher| matcher.open)) {
            return Err(Error::Invalid("the receive queue is closed"));
        }
        self.ports.reserve()?;
        let port = Port { matchers, closing: false, linked: 0, peers: BTreeSet::new(), loss: None };
        let port = PortId(self.ports.insert(port));
        for &first in &self.ports[port.0].matchers {
            self.matchers[first as usize].ports.push(port);
        }
        Ok(port)
    }

    /// The first matcher of the queue that serves a context.
    #[inline]
    pub(crate) fn matchers_of(&self, port: PortId, context: u16) -> Result<u32> {
        let first = self.ports.get(port.0).and_then(|port| port.matchers.get(usize::from(context)));
        first.copied().filter(|&first| first != NONE).ok_or(Error::Invalid("the port has no such receive context"))
    }

    pub(crate) fn check_port(&self, port: PortId) -> Result<()> {
        self.ports.get(port.0).filter(|port| !port.closing).map(drop).ok_or(Error::Invalid("the port is closed"))
    }

    /// Closes every link of a port, and drops its messages.
    pub fn begin_close(&mut self, out: &mut impl Outbox, port: PortId) {
        if self.check_port(port).is_err() {
            return;
        }
        self.ports[port.0].closing = true;
        if self.ports[port.0].peers.iter().any(|&link| self.peers[link].held > 0) {
            for index in self.unexpected.select(|unexpected| self.peers[unexpected.summary.link].port == port) {
                self.drop_unexpected(index, Err(Error::PeerClosed));
            }
            self.drop_actives(port);
        }
        for id in self.matched.indices(self.settling) {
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
        self.ports.get(port.0).is_some_and(|port| port.linked > 0)
    }

    /// The links that a port still has, or is dialling.
    pub fn links_of(&self, port: PortId) -> Vec<LinkId> {
        self.peers_of(port).into_iter().filter(|&link| self.peers[link].is_linked()).collect()
    }

    pub(crate) fn peers_of(&self, port: PortId) -> Vec<LinkId> {
        self.ports.get(port.0).map_or_else(Vec::new, |port| port.peers.iter().copied().collect())
    }

    /// Forgets a port and its peers. Every link of the port has been reported down.
    /// It fails if something that was complete for its caller could not leave.
    pub fn end_close(&mut self, id: PortId) -> Result<()> {
        if self.ports.get(id.0).is_none() {
            return Ok(());
        }
        self.forget_peers_of(id);
        let port = self.ports.remove(id.0);
        for first in port.matchers.into_iter().filter(|&first| first != NONE) {
            self.matchers[first as usize].ports.retain(|&other| other != id);
        }
        port.loss.map_or(Ok(()), Err)
    }
}
