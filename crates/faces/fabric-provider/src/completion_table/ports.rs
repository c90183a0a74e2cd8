//! What a worker's face knows of its ports and their peers.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::abi::*;
use selvedge_worker::{Address, Error, PeerId, PeerInfo, QueueId};

use super::RouteId;
use crate::av::Addresses;
use crate::eq::{Event, EventQueue, Subject};
use crate::report::Report;

/// The default stands for a port that is not open.
#[derive(Default)]
pub struct PortState {
    /// The peer for each index of the address vector that has been used. A connection's peer is at index 0.
    pub peers: Vec<Option<PeerId>>,
    pub addresses: Option<Arc<Addresses>>,
    /// The route of each receive context, once it is enabled.
    pub contexts: Vec<Option<RouteId>>,
    /// Whether device memory must pass through the host.
    pub stages: bool,
    pub shared_queue: Option<QueueId>,
    pub connection: Option<Connection>,
}

impl PortState {
    #[inline(always)]
    pub fn peer(&self, index: usize) -> Option<PeerId> {
        *self.peers.get(index)?
    }

    pub fn route(&self, context: u16) -> Option<RouteId> {
        *self.contexts.get(usize::from(context))?
    }

    /// The name of a destination, for an error.
    pub fn name(&self, index: usize) -> Option<SocketAddr> {
        match &self.connection {
            Some(connection) => Some(connection.remote),
            None => self.addresses.as_ref()?.get(index).map(|address| address.socket_addr()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Connected,
    Ended,
}

/// The connection of an `FI_EP_MSG` endpoint.
pub struct Connection {
    pub eq: Arc<EventQueue>,
    /// The `fid` that events name.
    pub endpoint: Subject,
    pub remote: SocketAddr,
    pub local: Option<SocketAddr>,
    pub phase: Phase,
}

impl Connection {
    pub fn came_up(&mut self, local: Option<SocketAddr>, data: &[u8]) {
        if self.phase == Phase::Connecting {
            self.phase = Phase::Connected;
            self.local = self.local.or(local);
            self.eq.push(self.endpoint.address(), Event::Connection(FI_CONNECTED, data.to_vec()));
        }
    }

    pub fn ended(&mut self, error: Error, data: &[u8]) {
        let event = match (std::mem::replace(&mut self.phase, Phase::Ended), error) {
            (Phase::Ended, _) => return,
            (Phase::Connected, _) => Event::Connection(FI_SHUTDOWN, Vec::new()),
            (Phase::Connecting, Error::Rejected) => {
                Event::Failure(self.endpoint, Report::with_data(FI_ECONNREFUSED, data.to_vec()))
            }
            // Clients try again on this number, until their server listens.
            (Phase::Connecting, _) if error.is_unreachable() => {
                let mut report = Report::new(error, Some(self.remote));
                report.err = FI_ECONNREFUSED;
                Event::Failure(self.endpoint, report)
            }
            (Phase::Connecting, _) => Event::Failure(self.endpoint, Report::new(error, Some(self.remote))),
        };
        self.eq.push(self.endpoint.address(), event);
    }
}

/// Who each peer is that has been up. A message may outlast its sender, so an entry stays until its index is reused.
#[derive(Default)]
pub struct Senders(Vec<Option<(PeerId, PeerInfo)>>);

impl Senders {
    pub fn remember(&mut self, peer: PeerId, info: &PeerInfo) {
        let index = peer.index as usize;
        if self.0.len() <= index {
            self.0.resize(index + 1, None);
        }
        self.0[index] = Some((peer, info.clone()));
    }

    pub fn get(&self, peer: PeerId) -> Option<&PeerInfo> {
        self.0.get(peer.index as usize)?.as_ref().filter(|(known, _)| *known == peer).map(|(_, info)| info)
    }

    /// The socket address by which people know a peer.
    pub fn name(&self, peer: PeerId) -> Option<SocketAddr> {
        self.get(peer).map(|info| info.aliases.first().copied().unwrap_or(info.ends.1))
    }

    /// An address at which to answer a peer.
    pub fn address(&self, peer: PeerId, plain: bool) -> Option<Address> {
        if plain { self.name(peer).map(Address::plain) } else { self.get(peer).map(|info| info.address) }
    }
}
