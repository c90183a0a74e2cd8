//! A session's calls on ports, queues, peers and connections.

use std::net::{Ipv4Addr, SocketAddr};

use selvedge_base::error::{Error, Result};
use selvedge_engine::{Face, QueueId, Usage};
use selvedge_transport::{Binding, CONNECT_DATA_MAX, ConnectRequest, check_source};
use selvedge_wire::{Address, Limits, PeerId, PeerInfo, PortId};

use crate::state::State;
use crate::{Session, Stats};

impl<F: Face> Session<'_, F> {
    /// Opens a queue of receives, which ports may share.
    pub fn open_queue(&mut self) -> QueueId {
        self.entry.engine.open_queue()
    }

    /// Cancels a queue's unmatched receives, and drops its messages.
    pub fn close_queue(&mut self, queue: QueueId) {
        self.entry.engine.close_queue(queue);
    }

    /// Starts to answer a binding's callers. Messages for context `n` go to `queues[n]`.
    pub fn open_port(&mut self, binding: Binding, queues: &[QueueId]) -> Result<PortId> {
        let port = self.entry.engine.open_port(queues)?;
        self.entry.links.attach(port, binding);
        Ok(port)
    }

    /// A port's full address.
    ///
    /// # Panics
    /// If the port is closed.
    pub fn address(&self, port: PortId) -> Address {
        self.entry.links.address(port).expect("the port is open")
    }

    /// The peer at an address, retained. It is dialled when first used.
    pub fn resolve(&mut self, port: PortId, address: &Address) -> Result<PeerId> {
        self.entry.engine.resolve(port, address)
    }

    /// Keeps a peer's name valid after it has gone.
    pub fn retain(&mut self, peer: PeerId) {
        self.entry.engine.retain(peer);
    }

    /// Undoes one [`retain`](Self::retain) or [`resolve`](Self::resolve). A link stays, since the peer may use it.
    pub fn release(&mut self, peer: PeerId) {
        self.entry.engine.release(peer);
    }

    /// Makes the link now, so that the peer's death is noticed.
    pub fn dial(&mut self, peer: PeerId) {
        let State { engine, links, .. } = &mut *self.entry;
        _ = engine.reach(links, peer);
        self.entry.dial_wanted();
    }

    /// Says that the caller could act on the peer's failure, and so is to hear of it sooner.
    pub fn watch(&mut self, peer: PeerId) {
        self.entry.engine.watch(peer);
    }

    /// Sets the word that comes with everything that the peer does.
    pub fn set_label(&mut self, peer: PeerId, label: u64) {
        self.entry.engine.set_label(peer, label);
    }

    /// What was learnt of a peer when it was last up.
    pub fn peer_info(&self, peer: PeerId) -> Option<&PeerInfo> {
        self.entry.engine.peer_info(peer)
    }

    /// Why a peer is down, if it is.
    pub fn peer_error(&self, peer: PeerId) -> Option<Error> {
        self.entry.engine.peer_error(peer)
    }

    /// The thresholds of a peer that is up.
    pub fn peer_limits(&self, peer: PeerId) -> Option<Limits> {
        self.entry.engine.peer_limits(peer)
    }

    /// Asks a listener for a connection, which is a retained peer of its own. The face hears whether it comes up.
    /// `from` is our end, whose address may be the wildcard and whose port may be zero.
    pub fn connect(&mut self, port: PortId, from: Option<SocketAddr>, to: SocketAddr, data: &[u8]) -> Result<PeerId> {
        let from = from.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        check_source(from, to)?;
        let peer = self.open_connection(port, to, data)?;
        self.entry.links.connect(peer.index, port, from, to, data);
        Ok(peer)
    }

    /// Accepts a connection, which is a retained peer of its own. The face hears whether it comes up.
    pub fn accept(&mut self, port: PortId, request: ConnectRequest, data: &[u8]) -> Result<PeerId> {
        let peer = self.open_connection(port, request.ends().1, data)?;
        self.entry.links.accept(peer.index, port, request, data);
        Ok(peer)
    }

    /// Our end of a connection and the peer's. The server knows them from accepting on, and the client from its request.
    pub fn connection_ends(&self, peer: PeerId) -> Option<(SocketAddr, SocketAddr)> {
        let State { engine, links, .. } = &*self.entry;
        let early = || engine.link_of(peer).and_then(|link| engine.opening_ends(link).or(links.early_ends(link)));
        self.peer_info(peer).map(|info| info.ends).or_else(early)
    }

    fn open_connection(&mut self, port: PortId, other_end: SocketAddr, data: &[u8]) -> Result<PeerId> {
        if data.len() > CONNECT_DATA_MAX {
            return Err(Error::TooLarge("a connection's data is longer than 1024 bytes"));
        }
        self.entry.engine.open_connection(port, other_end)
    }

    /// Cancels unfinished work with a peer. What has completed still leaves, and then a goodbye.
    pub fn disconnect(&mut self, peer: PeerId) {
        let State { engine, links, .. } = &mut *self.entry;
        engine.disconnect(links, peer);
        self.shared.mailbox.hurry();
    }

    /// What each path has carried.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.entry)
    }

    /// What the engine holds.
    pub fn usage(&self) -> Usage {
        self.entry.engine.usage()
    }
}
