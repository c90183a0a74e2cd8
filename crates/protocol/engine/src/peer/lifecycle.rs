//! How a peer's link is made, and how it ends.

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_wire::{Limits, LinkId, Outbox, PeerId, PeerInfo};

use crate::ids::MatcherId;
use crate::peer::directory::Key;
use crate::peer::link::Link;
use crate::peer::state::State;
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Says that the peer never learnt of a link that was opening. It is dialled afresh if anybody names it.
    pub fn link_unmade(&mut self, out: &mut impl Outbox, link: LinkId) {
        let peer = &mut self.peers[link];
        peer.link.opening = None;
        if !peer.sends.has_queued() && (peer.references == 0 || peer.link.is_closing()) {
            peer.link.begin_closing();
            self.link_down(link, Error::Cancelled, &[]);
        } else {
            out.dial(link);
        }
    }

    /// The link on which work for a peer goes. It is dialled if it must be and can be.
    #[inline]
    pub fn reach(&mut self, out: &mut impl Outbox, id: PeerId) -> Result<LinkId> {
        let link = self.peers.link_of(id)?;
        self.list_unflushed(link);
        let peer = &self.peers[link];
        match peer.state() {
            _ if peer.link.is_closing() => return Err(Error::Cancelled),
            State::Up | State::Dialling => return Ok(link),
            State::Down(error) if peer.contact.plain.is_none() && !out.may_redial(link) => return Err(error),
            _ => self.check_port(peer.port)?,
        }
        self.set_state(link, State::Dialling);
        out.dial(link);
        Ok(link)
    }

    pub(super) fn set_state(&mut self, link: LinkId, state: State) {
        let peer = &mut self.peers[link];
        let was_linked = peer.is_linked();
        peer.state.enter(state);
        peer.update_fast_path();
        if let Some(port) = self.directory.ports.get_mut(peer.port) {
            port.linked = port.linked + usize::from(peer.is_linked()) - usize::from(was_linked);
        }
    }

    /// Notes a link's rail. With its first, the peer is up.
    pub(crate) fn note_rail(&mut self, link: LinkId, path: Path, limits: Limits) {
        let peer = &mut self.peers[link];
        if let Some(opening) = peer.link.opening.take() {
            let (info, data) = *opening;
            return self.link_up(link, PeerInfo { path, ..info }, limits, &data);
        }
        peer.limits = limits;
        peer.link.note_path(path);
        if let Some(info) = &mut peer.contact.info {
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
        peer.link.note_path(info.path);
        peer.contact.info = Some(Box::new(info));
        peer.limits = limits;
        if port_closing {
            peer.link.begin_closing();
        }
        peer.matchers = if peer.link.is_closing() { MatcherId::NONE } else { matchers };
        self.set_state(link, State::Up);
        self.list_unflushed(link);
        self.work.mark_dirty(link);
        let peer = &self.peers[link];
        if !peer.link.is_closing() {
            self.face.peer_up(&peer.event(data));
        }
    }

    /// Says that the link to a peer that was admitted waits for its first rail. Work waits as it does for a dial.
    pub fn link_opening(&mut self, link: LinkId, info: PeerInfo, data: Vec<u8>) {
        self.add_names(link, info.address, &[]);
        self.peers[link].link.opening = Some(Box::new((info, data)));
        self.set_state(link, State::Dialling);
    }

    /// Says that a link has ended or could not be made. The transport touches no buffer of it any more.
    pub fn link_down(&mut self, link: LinkId, error: Error, data: &[u8]) {
        let peer = &mut self.peers[link];
        if !peer.is_linked() {
            return;
        }
        let (left, port, was_up) = (peer.link.is_closing(), peer.port, peer.is_up());
        let error = if left { Error::Cancelled } else { error };
        match error {
            Error::Cancelled | Error::PeerClosed | Error::Rejected => {
                tracing::debug!("peer {:?}: {error}", peer.contact.address)
            }
            _ => selvedge_base::fault!("peer {:?}: {error}", peer.contact.address),
        }
        peer.references += 1;
        peer.epoch += 1;
        self.set_state(link, State::Down(error));
        self.fail_unconfirmed(link, error);
        self.stop_receiving(link, error);
        self.fail_operations(link, error, was_up && !left);
        let peer = &mut self.peers[link];
        self.budget.take_back_window(&peer.link.receive_credit);
        peer.link = Link::default();
        peer.matchers = MatcherId::NONE;
        if !left {
            self.face.peer_down(&peer.event(data), error);
        }
        // Its successor on the same socket address may have come before we noticed its death.
        let successor =
            peer.contact.plain.and_then(|socket| self.directory.names.get(&(port, Key::Socket(socket))).copied());
        if let Some(successor) = successor.filter(|&other| self.peers[other].is_up()) {
            self.merge(link, successor);
        } else if Self::fails_receives(error) {
            self.fail_directed_receives(link, error);
        }
        self.drop_reference(link);
    }
}
