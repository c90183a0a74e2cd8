//! What callers, reports and checks learn of peers.

use std::collections::HashMap;
use std::net::SocketAddr;

use selvedge_base::error::Error;
use selvedge_wire::{Address, Limits, LinkId, PeerId, PeerInfo, PortId};

use crate::ids::MatcherId;
use crate::peer::park::Parking;
use crate::peer::state::State;
use crate::{Engine, Face, PeerReport};

impl<F: Face> Engine<F> {
    /// What was learnt of a peer when it was last up.
    pub fn peer_info(&self, id: PeerId) -> Option<&PeerInfo> {
        self.peers[self.peers.link_of(id).ok()?].contact.info.as_deref()
    }

    /// Our end and the peer's of a link that waits for its first rail.
    pub fn opening_ends(&self, link: LinkId) -> Option<(SocketAddr, SocketAddr)> {
        self.peers[link].link.opening.as_ref().map(|opening| opening.0.ends)
    }

    /// Why a peer is down, if it is.
    pub fn peer_error(&self, id: PeerId) -> Option<Error> {
        match self.peers.link_of(id).map(|link| self.peers[link].state()) {
            Ok(State::Down(error)) | Err(error) => Some(error),
            Ok(_) => None,
        }
    }

    /// The thresholds of a peer that is up.
    pub fn peer_limits(&self, id: PeerId) -> Option<Limits> {
        Some(&self.peers[self.peers.link_of(id).ok()?]).filter(|peer| peer.is_up()).map(|peer| peer.limits)
    }

    /// The link that serves a peer, unless its name is stale. Peers that were merged share one.
    pub fn link_of(&self, id: PeerId) -> Option<LinkId> {
        self.peers.link_of(id).ok()
    }

    /// Whether a link is up or being dialled. A merger ends the dialling of the peer that it absorbs.
    pub fn is_linked(&self, link: LinkId) -> bool {
        self.peers[link].is_linked()
    }

    /// Whether `link` is up.
    pub fn is_up(&self, link: LinkId) -> bool {
        self.peers[link].is_up()
    }

    /// The port and address for a link that the engine has asked for.
    pub fn dial_target(&self, link: LinkId) -> (PortId, Address) {
        let peer = &self.peers[link];
        (peer.port, peer.contact.plain.map_or(peer.contact.address, Address::plain))
    }

    /// Whether the engine waits for the outcome of dialling `link`, and if so, whether its peer has never answered.
    pub fn dialling(&self, link: LinkId) -> Option<bool> {
        Some(&self.peers[link]).filter(|peer| peer.state() == State::Dialling).map(|peer| peer.contact.info.is_none())
    }

    /// What is known of the peer on `link`, if it is on this host.
    pub fn local_peer(&self, link: LinkId) -> Option<&PeerInfo> {
        self.peers[link].contact.info.as_deref().filter(|_| self.peers[link].limits().local)
    }

    /// Where the peer on `link` said that it listens, when it was last up.
    pub fn known_candidates(&self, link: LinkId) -> &[SocketAddr] {
        let peer = &self.peers[link];
        peer.contact.info.as_ref().filter(|_| peer.contact.plain.is_none()).map_or(&[], |info| &info.candidates)
    }

    /// Every peer.
    pub fn peer_reports(&self) -> impl Iterator<Item = PeerReport<'_>> {
        self.peers.iter().map(|peer| {
            let state = match peer.state() {
                _ if peer.link.is_closing() => "closing".to_owned(),
                State::Free | State::Idle => "unused".to_owned(),
                State::Dialling => "connecting".to_owned(),
                State::Up if !peer.link.parking().may_send() => "parked".to_owned(),
                State::Up => "up".to_owned(),
                State::Down(error) => error.to_string(),
                State::Merged(other) => format!("the same as peer {other}"),
            };
            let (id, port, address) = (peer.id, peer.port, peer.contact.address);
            PeerReport { id, port, address, state, info: peer.contact.info.as_deref() }
        })
    }

    pub(crate) fn check_peers(&self) {
        let mut linked = HashMap::<PortId, usize>::new();
        for peer in self.peers.iter() {
            let link = peer.id.index;
            *linked.entry(peer.port).or_default() += usize::from(peer.is_linked());
            assert!(
                self.directory.ports.get(peer.port).is_none_or(|port| port.peers.contains(&link)),
                "a port lacks a peer"
            );
            assert!(peer.references > 0 || peer.is_linked() || peer.state() == State::Idle, "a peer is not forgotten");
            assert!(
                peer.is_linked() || matches!(peer.state(), State::Merged(_)) || !peer.link.is_closing(),
                "a link that has ended is closing"
            );
            assert!(peer.is_up() || peer.link.parking() == Parking::No, "a link that is not up is parked");
            let open = peer.is_up() && !peer.link.is_closing();
            assert!(open || peer.matchers == MatcherId::NONE, "messages take the fast path on a link that is not open");
            assert!(
                peer.may_send_at_once() || peer.fast_below == 0,
                "the fast path is open while something must go first"
            );
            assert!(peer.references >= peer.messages.held() + peer.messages.taken(), "a peer has too few references");
            if let State::Merged(other) = peer.state() {
                assert!(!matches!(self.peers[other].state(), State::Free | State::Merged(_)), "an alias leads nowhere");
            }
        }
        for (id, port) in self.directory.ports.iter() {
            assert_eq!(port.linked, linked.get(&id).copied().unwrap_or(0), "a port's count of links");
        }
    }
}
