//! How peers are named, found, merged and forgotten.

use std::net::SocketAddr;

use selvedge_base::error::{Error, Result};
use selvedge_wire::{Address, Identity, LinkId, PeerId, PeerInfo, PortId};

use crate::ids::Id;
use crate::peer::state::State;
use crate::{Engine, Face, NO_LABEL};

/// Slots are reused once there is one for this many receives.
const RECEIVES_PER_SLOT: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Identity(Identity),
    Socket(SocketAddr),
}

impl<F: Face> Engine<F> {
    /// The peer at an address, retained. It is dialled when first used.
    pub fn resolve(&mut self, port: PortId, address: &Address) -> Result<PeerId> {
        self.check_port(port)?;
        let key = address.identity().map_or_else(|| Key::Socket(address.socket_addr()), Key::Identity);
        let link = match self.directory.names.get(&(port, key)) {
            Some(&link) => link,
            None => self.create_peer(port, *address)?,
        };
        self.directory.names.insert((port, key), link);
        let peer = &mut self.peers[link];
        match key {
            Key::Identity(identity) => peer.contact.identity = Some(identity),
            Key::Socket(socket) => _ = peer.contact.plain.get_or_insert(socket),
        }
        if address.incarnation().is_some() {
            peer.contact.address = *address;
        }
        peer.references += 1;
        Ok(peer.id)
    }

    fn create_peer(&mut self, port: PortId, address: Address) -> Result<LinkId> {
        let link = self.peers.create(port, address)?;
        self.directory.ports[port].peers.insert(link);
        Ok(link)
    }

    /// A retained peer for one connection, whose link the caller is making.
    pub fn open_connection(&mut self, port: PortId, other_end: SocketAddr) -> Result<PeerId> {
        self.check_port(port)?;
        let link = self.create_peer(port, Address::plain(other_end))?;
        self.set_state(link, State::Dialling);
        let peer = &mut self.peers[link];
        peer.contact.connection = true;
        peer.references = 1;
        Ok(peer.id)
    }

    /// Keeps a peer's name valid after it has gone.
    pub fn retain(&mut self, id: PeerId) {
        if self.peers.link_of(id).is_ok() {
            self.peers[id.index].references += 1;
        }
    }

    /// Undoes one [`retain`](Self::retain) or [`resolve`](Self::resolve). A link stays, since the peer may use it.
    pub fn release(&mut self, id: PeerId) {
        if self.peers.link_of(id).is_ok() && self.peers[id.index].references > 0 {
            self.drop_reference(id.index);
        }
    }

    /// Sets the word that comes with everything that the peer does.
    pub fn set_label(&mut self, id: PeerId, label: u64) {
        if let Ok(link) = self.peers.link_of(id) {
            self.peers[link].label = label;
        }
    }

    /// The link that a port has with an endpoint.
    pub fn link_with(&self, port: PortId, identity: Identity) -> Option<LinkId> {
        self.directory.names.get(&(port, Key::Identity(identity))).copied()
    }

    /// The peer that a new link belongs to. `dialled` is the peer for which it was made, if we made it.
    /// An [older link](Self::link_with) must be down by now, or its end would take that peer's work with it.
    pub fn admit(&mut self, port: PortId, info: &PeerInfo, dialled: Option<LinkId>) -> Result<LinkId> {
        let find = |key| self.directory.names.get(&(port, key)).copied();
        let known = info.address.identity().and_then(|identity| find(Key::Identity(identity)));
        debug_assert!(known.is_none_or(|known| !self.peers[known].is_up()), "a peer has two links");
        let vacant = |&link: &LinkId| {
            self.peers[link].contact.plain.is_some()
                && !self.peers[link].is_up()
                && self.peers[link].link.opening.is_none()
        };
        let by_socket = || info.aliases.iter().filter_map(|&socket| find(Key::Socket(socket))).find(vacant);
        match (known, dialled.or_else(by_socket)) {
            (Some(known), Some(alias)) if known != alias => {
                self.merge(alias, known);
                Ok(known)
            }
            (Some(link), _) | (None, Some(link)) => Ok(link),
            (None, None) => {
                self.check_port(port)?;
                self.create_peer(port, info.address)
            }
        }
    }

    /// Says that dialling `link` reached an endpoint that has a link already. False means that that link has ended,
    /// or is about to.
    pub fn found_linked(&mut self, link: LinkId, identity: Identity) -> bool {
        let known = self.link_with(self.peers[link].port, identity).filter(|&known| known != link);
        // On a closing link, new operations could take the numbers of cancelled ones and get their replies.
        let usable = |&known: &LinkId| {
            (self.peers[known].is_up() || self.peers[known].link.opening.is_some())
                && !self.peers[known].link.is_closing()
        };
        let Some(known) = known.filter(usable) else { return false };
        self.merge(link, known);
        true
    }

    /// Makes `alias`, which is not up, another name for `link`.
    pub(super) fn merge(&mut self, alias: LinkId, link: LinkId) {
        self.remove_names(alias);
        self.set_state(alias, State::Merged(link));
        let old = &mut self.peers[alias];
        let (label, port, watched) = (old.label, old.port, old.watched);
        let (plain, merged) = (old.contact.plain.take(), std::mem::take(&mut old.contact.merged));
        self.peers[link].contact.merged.extend(merged.iter().chain([&alias]));
        for other in merged {
            self.set_state(other, State::Merged(link));
            self.peers[alias].references -= 1;
            self.peers[link].references += 1;
        }
        let peer = &mut self.peers[link];
        peer.references += 1;
        peer.contact.plain = peer.contact.plain.or(plain);
        peer.watched |= watched;
        if peer.label == NO_LABEL {
            peer.label = label;
        }
        if let Some(socket) = peer.contact.plain {
            self.directory.names.insert((port, Key::Socket(socket)), link);
        }
        self.move_operations(alias, link);
        self.redirect_receives(alias, link);
        self.forget_if_unused(alias);
    }

    /// Makes the names that a handshake has learnt lead to a peer, in place of those that did.
    pub(super) fn add_names(&mut self, link: LinkId, address: Address, aliases: &[SocketAddr]) {
        if self.peers[link].contact.connection {
            return;
        }
        self.remove_names(link);
        let peer = &mut self.peers[link];
        if peer.contact.identity != address.identity() {
            peer.contact.identity = address.identity();
            peer.contact.address = address;
        }
        let sockets = aliases.iter().chain(&peer.contact.plain).map(|&socket| Key::Socket(socket));
        let keys = sockets.chain(peer.contact.identity.map(Key::Identity));
        self.directory.names.extend(keys.map(|key| ((peer.port, key), link)));
    }

    /// Removes the names that lead to a peer.
    fn remove_names(&mut self, link: LinkId) {
        let peer = &self.peers[link];
        let aliases = peer.contact.info.iter().flat_map(|info| &info.aliases).chain(&peer.contact.plain);
        for key in aliases.map(|&socket| Key::Socket(socket)).chain(peer.contact.identity.map(Key::Identity)) {
            if self.directory.names.get(&(peer.port, key)) == Some(&link) {
                self.directory.names.remove(&(peer.port, key));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn drop_reference(&mut self, link: LinkId) {
        let peer = &mut self.peers[link];
        peer.references -= 1;
        if peer.references == 0 && !peer.is_linked() {
            self.forget_if_unused(link);
        }
    }

    /// Forgets a peer that has no link, if nothing refers to it.
    #[cold]
    fn forget_if_unused(&mut self, link: LinkId) {
        let peer = &self.peers[link];
        if peer.references > 0 || peer.is_linked() {
            return;
        }
        let (state, port) = (peer.state(), peer.port);
        self.remove_names(link);
        if let Some(port) = self.directory.ports.get_mut(port) {
            port.peers.remove(&link);
        }
        self.sender.inherit_failure(&self.peers[link].channels);
        // Slots are reused in batches, each of which pays for one look at every receive.
        if self.peers.destroy(link) * RECEIVES_PER_SLOT >= self.receiver.receive_capacity() {
            self.orphan_directed_receives();
            self.peers.reuse();
        }
        if let State::Merged(other) = state {
            self.peers[other].contact.merged.retain(|&alias| alias != link);
            self.drop_reference(other);
        }
    }

    pub(super) fn forget_peers_of(&mut self, port: PortId) {
        for link in self.peers_of(port) {
            self.remove_names(link);
            self.set_state(link, State::Down(Error::Cancelled));
            let peer = &mut self.peers[link];
            peer.port = PortId::NONE;
            // Only active messages that the face has not recycled still name it.
            peer.references = peer.messages.taken();
            peer.contact.plain = None;
            self.forget_if_unused(link);
        }
    }
}
