//! How peers are named, met, merged, left and forgotten.

use std::collections::HashMap;
use std::net::SocketAddr;

use selvedge_error::{Error, Result};
use selvedge_settings::Path;
use selvedge_wire::{Address, Identity, Limits, LinkId, Outbox, PeerId, PeerInfo, PortId};

use crate::frame::Flow;
use crate::ids::{Id, MatcherId, OperationId};
use crate::peer::State;
use crate::receive::arrival::Arriving;
use crate::receive::matching::{Body, NOBODY};
use crate::send::operation::{Request, Stage};
use crate::send::pump::OpenFrame;
use crate::{Engine, Face, NO_LABEL, PeerEvent};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Identity(Identity),
    Socket(SocketAddr),
}

/// Finds the peer that an address stands for.
#[derive(Default)]
pub struct Directory(HashMap<(PortId, Key), LinkId>);

impl<F: Face> Engine<F> {
    /// The peer at an address, retained. It is dialled when first used.
    pub fn resolve(&mut self, port: PortId, address: &Address) -> Result<PeerId> {
        self.check_port(port)?;
        let name = address.identity().map_or_else(|| Key::Socket(address.socket_addr()), Key::Identity);
        let link = match self.directory.0.get(&(port, name)) {
            Some(&link) => link,
            None => self.create_peer(port, *address)?,
        };
        self.directory.0.insert((port, name), link);
        let peer = &mut self.peers[link];
        match name {
            Key::Identity(identity) => peer.identity = Some(identity),
            Key::Socket(socket) => _ = peer.plain.get_or_insert(socket),
        }
        if address.incarnation().is_some() {
            peer.address = *address;
        }
        peer.references += 1;
        Ok(peer.id)
    }

    fn create_peer(&mut self, port: PortId, address: Address) -> Result<LinkId> {
        let link = self.peers.create(port, address)?;
        self.ports[port].peers.insert(link);
        Ok(link)
    }

    /// A retained peer for one connection, whose link the caller is making.
    pub fn open_connection(&mut self, port: PortId, other_end: SocketAddr) -> Result<PeerId> {
        self.check_port(port)?;
        let link = self.create_peer(port, Address::plain(other_end))?;
        self.set_state(link, State::Dialling);
        let peer = &mut self.peers[link];
        (peer.connection, peer.references) = (true, 1);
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

    /// What was learnt of a peer when it was last up.
    pub fn peer_info(&self, id: PeerId) -> Option<&PeerInfo> {
        self.peers[self.peers.link_of(id).ok()?].info.as_deref()
    }

    /// Our end and the peer's of a link that waits for its first rail.
    pub fn opening_ends(&self, link: LinkId) -> Option<(SocketAddr, SocketAddr)> {
        self.peers[link].opening.as_ref().map(|opening| opening.0.ends)
    }

    /// Why a peer is down, if it is.
    pub fn peer_error(&self, id: PeerId) -> Option<Error> {
        match self.peers.link_of(id).map(|link| self.peers[link].state) {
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

    /// The port and address for a link that the engine has asked for.
    pub fn dial_target(&self, link: LinkId) -> (PortId, Address) {
        let peer = &self.peers[link];
        (peer.port, peer.plain.map_or(peer.address, Address::plain))
    }

    /// Whether the engine waits for the outcome of dialling `link`, and if so, whether its peer has never answered.
    pub fn dialling(&self, link: LinkId) -> Option<bool> {
        Some(&self.peers[link]).filter(|peer| peer.state == State::Dialling).map(|peer| peer.info.is_none())
    }

    /// The process of the peer on `link`, if it is local.
    pub fn pid_of(&self, link: LinkId) -> Option<u32> {
        self.peers[link].info.as_ref()?.pid
    }

    /// Says that the peer never learnt of a link that was opening. It is dialled afresh if anybody names it.
    pub fn link_unmade(&mut self, out: &mut impl Outbox, link: LinkId) {
        let peer = &mut self.peers[link];
        peer.opening = None;
        if peer.queue.is_empty() && (peer.references == 0 || peer.closing) {
            peer.closing = true;
            self.link_down(link, Error::Cancelled, &[]);
        } else {
            out.dial(link);
        }
    }

    /// The link that a port has with an endpoint.
    pub fn link_with(&self, port: PortId, identity: Identity) -> Option<LinkId> {
        self.directory.0.get(&(port, Key::Identity(identity))).copied()
    }

    /// Where the peer on `link` said that it listens, when it was last up.
    pub fn known_candidates(&self, link: LinkId) -> &[SocketAddr] {
        let peer = &self.peers[link];
        peer.info.as_ref().filter(|_| peer.plain.is_none()).map_or(&[], |info| &info.candidates)
    }

    /// Whether `link` is up.
    pub fn is_up(&self, link: LinkId) -> bool {
        self.peers[link].is_up()
    }

    /// The link on which work for a peer goes. It is dialled if it must be and can be.
    #[inline]
    pub fn reach(&mut self, out: &mut impl Outbox, id: PeerId) -> Result<LinkId> {
        let link = self.peers.link_of(id)?;
        self.list_unflushed(link);
        let peer = &self.peers[link];
        match peer.state {
            _ if peer.closing => return Err(Error::Cancelled),
            State::Up | State::Dialling => return Ok(link),
            State::Down(error) if peer.plain.is_none() && !out.may_redial(link) => return Err(error),
            _ => self.check_port(peer.port)?,
        }
        self.set_state(link, State::Dialling);
        out.dial(link);
        Ok(link)
    }

    fn set_state(&mut self, link: LinkId, state: State) {
        let peer = &mut self.peers[link];
        let was_linked = peer.is_linked();
        peer.state = state;
        peer.update_fast_path();
        if let Some(port) = self.ports.get_mut(peer.port) {
            port.linked = port.linked + usize::from(peer.is_linked()) - usize::from(was_linked);
        }
    }

    /// The peer that a new link belongs to. `dialled` is the peer for which it was made, if we made it.
    /// If that peer is still up, the caller reports its old link down before the new one up.
    pub fn admit(&mut self, port: PortId, info: &PeerInfo, dialled: Option<LinkId>) -> Result<LinkId> {
        let find = |name| self.directory.0.get(&(port, name)).copied();
        let known = info.address.identity().and_then(|identity| find(Key::Identity(identity)));
        let vacant = |&link: &LinkId| {
            self.peers[link].plain.is_some() && !self.peers[link].is_up() && self.peers[link].opening.is_none()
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
            (self.peers[known].is_up() || self.peers[known].opening.is_some()) && !self.peers[known].closing
        };
        known.filter(usable).inspect(|&known| self.merge(link, known)).is_some()
    }

    /// Makes `alias`, which is not up, another name for `link`.
    fn merge(&mut self, alias: LinkId, link: LinkId) {
        self.remove_names(alias);
        self.set_state(alias, State::Merged(link));
        let (label, plain, port) = (self.peers[alias].label, self.peers[alias].plain.take(), self.peers[alias].port);
        let watched = self.peers[alias].watched;
        let merged = std::mem::take(&mut self.peers[alias].merged);
        self.peers[link].merged.extend(merged.iter().chain([&alias]));
        for other in merged {
            self.peers[other].state = State::Merged(link);
            self.peers[alias].references -= 1;
            self.peers[link].references += 1;
        }
        let peer = &mut self.peers[link];
        peer.references += 1;
        peer.plain = peer.plain.or(plain);
        peer.watched |= watched;
        if peer.label == NO_LABEL {
            peer.label = label;
        }
        self.directory.0.extend(peer.plain.map(|socket| ((port, Key::Socket(socket)), link)));
        for id in self.operations.ids(self.peers[alias].queue) {
            self.operations.unlink(&mut self.peers[alias].queue, id);
            self.operations.push(&mut self.peers[link].queue, id);
            let operation = &mut self.operations[id];
            operation.link = link;
            let peer = &mut self.peers[link];
            peer.copied += operation.copied;
            peer.long_reads += u32::from(operation.is_long_read());
        }
        let old = &mut self.peers[alias];
        (old.copied, old.long_reads) = (0, 0);
        self.peers[link].fence_next |= std::mem::take(&mut old.fence_next);
        self.merge_channels(alias, link);
        self.list_unflushed(link);
        self.peers[link].update_fast_path();
        self.mark_dirty(link);
        self.redirect_receives(alias, link);
        self.forget_if_unused(alias);
    }

    /// Lets receives that were directed at `alias` take what `link` has sent and will send.
    fn redirect_receives(&mut self, alias: LinkId, link: LinkId) {
        let moved = self.receives.select(|receive| receive.filter.from == alias);
        if moved.is_empty() {
            return;
        }
        moved.iter().for_each(|&index| self.receives[index].filter.from = link);
        self.matchers.rehash();
        let mut moved = self
            .unexpected
            .select(|unexpected| unexpected.summary.link == link && unexpected.matcher != MatcherId::NONE);
        moved.sort_by_key(|&index| self.unexpected[index].sequence);
        moved.into_iter().for_each(|index| self.match_again(index));
    }

    /// Notes a link's rail. With its first, the peer is up.
    pub(crate) fn note_rail(&mut self, link: LinkId, path: Path, limits: Limits) {
        let peer = &mut self.peers[link];
        if let Some(opening) = peer.opening.take() {
            let (info, data) = *opening;
            return self.link_up(link, PeerInfo { path, ..info }, limits, &data);
        }
        peer.limits = limits;
        if let Some(info) = &mut peer.info {
            info.path = path;
        }
        self.unpark(link);
    }

    /// Says that a link works. `data` came with the acceptance of a connection.
    pub fn link_up(&mut self, link: LinkId, info: PeerInfo, limits: Limits, data: &[u8]) {
        self.add_names(link, info.address, &info.aliases);
        tracing::debug!("linked to {:?} by {}", info.address, info.path);
        let matchers = self.matchers_of(self.peers[link].port, 0).unwrap_or(MatcherId::NONE);
        let port_closing = self.check_port(self.peers[link].port).is_err();
        let peer = &mut self.peers[link];
        (peer.info, peer.limits) = (Some(Box::new(info)), limits);
        peer.closing |= port_closing;
        peer.matchers = if peer.closing { MatcherId::NONE } else { matchers };
        self.set_state(link, State::Up);
        self.list_unflushed(link);
        self.mark_dirty(link);
        let peer = &self.peers[link];
        if !peer.closing {
            self.face.peer_up(&PeerEvent { source: peer.source(), info: peer.info.as_deref(), data });
        }
    }

    /// Says that the link to a peer that was admitted waits for its first rail. Work waits as it does for a dial.
    pub fn link_opening(&mut self, link: LinkId, info: PeerInfo, data: Vec<u8>) {
        self.add_names(link, info.address, &[]);
        self.peers[link].opening = Some(Box::new((info, data)));
        self.set_state(link, State::Dialling);
    }

    /// Makes the names that a handshake has learnt lead to a peer, in place of those that did.
    fn add_names(&mut self, link: LinkId, address: Address, aliases: &[SocketAddr]) {
        if self.peers[link].connection {
            return;
        }
        self.remove_names(link);
        let peer = &mut self.peers[link];
        if peer.identity != address.identity() {
            (peer.identity, peer.address) = (address.identity(), address);
        }
        let sockets = aliases.iter().chain(&peer.plain).map(|&socket| Key::Socket(socket));
        let names = sockets.chain(peer.identity.map(Key::Identity));
        self.directory.0.extend(names.map(|name| ((peer.port, name), link)));
    }

    /// Whether we are closing `link`, so that its end is no news.
    pub fn is_leaving(&self, link: LinkId) -> bool {
        self.peers[link].closing || !self.peers[link].is_linked()
    }

    /// Says that a link has ended or could not be made. The transport touches no buffer of it any more.
    pub fn link_down(&mut self, link: LinkId, error: Error, data: &[u8]) {
        let peer = &mut self.peers[link];
        if !peer.is_linked() {
            return;
        }
        let (left, port, was_up) = (peer.closing, peer.port, peer.is_up());
        let error = if left { Error::Cancelled } else { error };
        match error {
            Error::Cancelled | Error::PeerClosed | Error::Rejected => {
                tracing::debug!("peer {:?}: {error}", peer.address)
            }
            _ => selvedge_settings::fault!("peer {:?}: {error}", peer.address),
        }
        peer.references += 1;
        peer.epoch += 1;
        self.set_state(link, State::Down(error));
        self.to_conceal.retain(|&(other, _)| other != link);
        self.fail_unconfirmed(link, error);
        self.stop_receiving(link, error);
        self.peers[link].streams = Default::default();
        for id in self.operations_of(link) {
            let operation = &mut self.operations[id];
            operation.loan = None;
            let arrived = operation.awaits_ack() || operation.requests <= self.peers[link].confirmed;
            match operation.request {
                _ if operation.stage == Stage::Returning && arrived => self.end_returned(id),
                // What a ping was to learn is known now.
                Request::Ping if was_up && !left => self.on_ping_answered(link, id, Err(error), 0),
                _ => self.finish(id, Err(error)),
            }
        }
        let peer = &mut self.peers[link];
        self.budget.promised -= peer.receive_credit.promised();
        (peer.send_credit, peer.receive_credit, peer.replies, peer.confirmed, peer.pings) = Default::default();
        (peer.open_write, peer.arriving_left, peer.closing, peer.said_goodbye) = Default::default();
        (peer.parking, peer.opening) = Default::default();
        (peer.open_frame, peer.arriving, peer.matchers) = (OpenFrame::Nothing, Arriving::Skipped, MatcherId::NONE);
        if !left {
            self.face.peer_down(&PeerEvent { source: peer.source(), info: peer.info.as_deref(), data }, error);
        }
        // Its successor on the same socket address may have come before we noticed its death.
        let successor = peer.plain.and_then(|socket| self.directory.0.get(&(port, Key::Socket(socket))).copied());
        if let Some(successor) = successor.filter(|&other| self.peers[other].is_up()) {
            self.merge(link, successor);
        } else if Self::fails_receives(error) {
            self.fail_directed_receives(link, error);
        }
        self.drop_reference(link);
    }

    /// A peer's operations, oldest first.
    fn operations_of(&self, link: LinkId) -> Vec<OperationId> {
        let peer = &self.peers[link];
        [peer.returning, peer.waiting, peer.queue].map(|list| self.operations.ids(list)).concat()
    }

    /// Fails the receives that wait for a peer's bytes, and drops its messages that are not whole.
    fn stop_receiving(&mut self, link: LinkId, error: Error) {
        self.skip_partial(link, |_| true);
        let peer = &mut self.peers[link];
        // An open write still counts its bytes, to know where it ends.
        if !matches!(peer.arriving, Arriving::Write) {
            peer.arriving = Arriving::Skipped;
        }
        for id in [peer.framed, peer.direct].map(|list| self.matched.ids(list)).concat() {
            self.end_matched(id, Err(error));
        }
        for index in self.unanswered.of(link) {
            match self.unexpected[index].body {
                Body::Announced(_) => self.lose_unexpected(index, error),
                // It is whole, and can still be received.
                _ => self.unanswered.remove(index, &self.unexpected[index].summary),
            }
        }
    }

    /// Cancels unfinished work with a peer. What has completed still leaves, and then a goodbye.
    pub fn disconnect(&mut self, out: &mut impl Outbox, id: PeerId) {
        if let Ok(link) = self.peers.link_of(id) {
            self.close_link(out, link);
        }
    }

    pub(crate) fn close_link(&mut self, out: &mut impl Outbox, link: LinkId) {
        let peer = &mut self.peers[link];
        if !peer.is_linked() || peer.closing {
            return;
        }
        (peer.closing, peer.matchers) = (true, MatcherId::NONE);
        peer.served = peer.served_so_far();
        out.revoke(link);
        self.fail_open_write(link);
        self.stop_receiving(link, Error::Cancelled);
        if !matches!(self.peers[link].open_frame, OpenFrame::Operation { id, .. } if self.operations[id].must_leave()) {
            self.detach_open_frame(link);
        }
        // The goodbye may wait long for a message that must leave to be matched, so the peer hears now of what will not come.
        self.refuse_reads(link);
        for id in self.operations_of(link) {
            let operation = &mut self.operations[id];
            operation.loan = None;
            if operation.stage == Stage::Returning {
                self.end_returned(id);
                continue;
            } else if operation.must_leave() {
                continue;
            }
            match operation.stage {
                _ if operation.moved == operation.wanted => {}
                Stage::Started | Stage::Offered if matches!(operation.request, Request::OpenWrite { .. }) => {
                    self.abort_data(link, Flow::Write)
                }
                Stage::Streaming(matched) => self.abort_data(link, Flow::Message(matched)),
                _ => {}
            }
            self.finish(id, Err(Error::Cancelled));
        }
        let peer = &mut self.peers[link];
        peer.update_fast_path();
        if !peer.is_up() && peer.queue.is_empty() {
            out.hang_up(link);
        }
        self.pump(out, link);
    }

    #[inline]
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
        let (state, port) = (peer.state, peer.port);
        self.remove_names(link);
        if let Some(port) = self.ports.get_mut(port) {
            port.peers.remove(&link);
        }
        // Slots are reused in batches, each of which pays for one look at every receive.
        if self.peers.destroy(link) * RECEIVES_PER_SLOT >= self.receives.capacity() {
            // Receives that are directed at a peer that has gone stay posted, and must not match the next in its slot.
            for index in self.receives.select(|receive| self.peers.is_vacant(receive.filter.from)) {
                self.receives[index].filter.from = NOBODY;
            }
            self.peers.reuse();
        }
        if let State::Merged(other) = state {
            self.peers[other].merged.retain(|&alias| alias != link);
            self.drop_reference(other);
        }
    }

    pub(crate) fn forget_peers_of(&mut self, port: PortId) {
        for link in self.peers_of(port) {
            self.remove_names(link);
            let peer = &mut self.peers[link];
            // Only active messages that the face has not recycled still name it.
            (peer.state, peer.port, peer.plain) = (State::Down(Error::Cancelled), <PortId as Id>::NONE, None);
            peer.references = peer.taken;
            self.forget_if_unused(link);
        }
    }

    /// Removes the names that lead to a peer.
    fn remove_names(&mut self, link: LinkId) {
        let peer = &self.peers[link];
        let aliases = peer.info.iter().flat_map(|info| &info.aliases).chain(&peer.plain);
        for name in aliases.map(|&socket| Key::Socket(socket)).chain(peer.identity.map(Key::Identity)) {
            if self.directory.0.get(&(peer.port, name)) == Some(&link) {
                self.directory.0.remove(&(peer.port, name));
            }
        }
    }
}

const RECEIVES_PER_SLOT: usize = 64;
