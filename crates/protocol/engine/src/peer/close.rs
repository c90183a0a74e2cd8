//! Closes a link from our end.

use selvedge_base::error::Error;
use selvedge_wire::{LinkId, Outbox, PeerId};

use crate::frame::Frame;
use crate::ids::MatcherId;
use crate::send::pump::Step;
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Cancels unfinished work with a peer. What has completed still leaves, and then a goodbye.
    pub fn disconnect(&mut self, out: &mut impl Outbox, id: PeerId) {
        if let Ok(link) = self.peers.link_of(id) {
            self.close_link(out, link);
        }
    }

    pub(super) fn close_link(&mut self, out: &mut impl Outbox, link: LinkId) {
        let peer = &mut self.peers[link];
        if !peer.is_linked() || peer.link.is_closing() {
            return;
        }
        peer.link.begin_closing();
        peer.matchers = MatcherId::NONE;
        out.revoke(link);
        peer.link.serving.fail_open_write();
        self.requeue_one_sided(link);
        self.stop_receiving(link, Error::Cancelled);
        self.cancel_operations(link);
        let peer = &mut self.peers[link];
        peer.update_fast_path();
        if !peer.is_up() && !peer.sends.has_queued() {
            out.hang_up(link);
        }
        self.pump(out, link);
    }

    /// Whether we are closing `link`, so that its end is no news.
    pub fn is_leaving(&self, link: LinkId) -> bool {
        self.peers[link].link.is_closing() || !self.peers[link].is_linked()
    }

    /// Ends a closing link once nothing of ours is left on it.
    pub(crate) fn say_goodbye(&mut self, out: &mut impl Outbox, link: LinkId) -> Step {
        let peer = &mut self.peers[link];
        if !peer.link.parking().may_send() || peer.sends.has_queued() || peer.sends.has_waiting() {
            return Step::Idle;
        }
        let goodbye = Frame::Goodbye { served: peer.link.served() };
        if !goodbye.put(out, link, &[]) {
            return Step::Blocked;
        }
        peer.link.note_goodbye_sent();
        out.hang_up(link);
        Step::Moved
    }
}
