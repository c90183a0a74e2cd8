//! Parks a link's rail, and wakes it when there is something to send. The link and all its work go on.
//!
//! Either end asks. The other sends what it has ready and answers, and neither sends more on that rail.

use std::cell::LazyCell;

use selvedge_wire::{LinkId, Outbox, PeerId};

use crate::frame::Frame;
use crate::machine::Transitions;
use crate::{Engine, Face};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Parking {
    /// The link has its rail, or is getting it back after a fault.
    #[default]
    No,
    /// We have asked, and wait for the answer.
    Asked,
    /// The peer has asked. It is `unused` if it has no channel left, and else short of descriptors.
    PeerAsked {
        unused: bool,
    },
    /// Both have spoken, and the transport is yet to be told.
    Agreed,
    Parked,
    /// The transport has been asked for a rail.
    Waking,
}

impl Parking {
    pub fn may_send(self) -> bool {
        matches!(self, Self::No | Self::PeerAsked { .. })
    }
}

impl Transitions for Parking {
    fn may_become(self, next: Self) -> bool {
        use Parking::{Agreed, Asked, No, Parked, PeerAsked, Waking};
        // A new rail may come at any time.
        matches!(
            (self, next),
            (No, Asked | PeerAsked { .. })
                | (Asked | PeerAsked { .. }, Agreed)
                | (Agreed, Parked)
                | (Parked, Waking)
                | (_, No)
        )
    }
}

impl<F: Face> Engine<F> {
    /// Says that the face wants to hear of the peer's failure, and not only of its operations'.
    pub fn watch(&mut self, peer: PeerId) {
        if let Ok(link) = self.peers.link_of(peer) {
            self.peers[link].watched = true;
        }
    }

    /// Whether the caller has asked to hear of the peer's failure, or has shown that it could act on one.
    pub fn is_watched(&self, link: LinkId) -> bool {
        let peer = &self.peers[link];
        F::WATCHES_EVERY_PEER || peer.watched || peer.contact.connection || peer.contact.plain.is_some()
    }

    /// Tells for any link whether anything would fail, or anybody be told, if its peer had gone.
    pub fn depends_on(&self) -> impl Fn(LinkId) -> bool {
        let awaited = LazyCell::new(|| self.sources_of_directed_receives());
        move |link| {
            let peer = &self.peers[link];
            self.is_watched(link)
                || peer.sends.has_waiting()
                || peer.link.incoming.awaits_data()
                || awaited.contains(&link)
        }
    }

    /// Whether a link that has lost its rail needs another now.
    pub fn needs_rail(&self, link: LinkId) -> bool {
        !matches!(self.peers[link].link.parking(), Parking::Agreed | Parking::Parked)
    }

    /// Whether the face has closed every channel that it had opened to the peer.
    pub fn is_unused(&self, link: LinkId) -> bool {
        self.peers[link].channels.are_all_closed()
    }

    /// Asks the peer to park the link's rail, unless it is in use. Returns whether it did.
    pub fn park(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let peer = &self.peers[link];
        let quiet = peer.is_up()
            && !peer.link.is_closing()
            && !self.work.is_dirty(link)
            && peer.link.outgoing.is_between_frames();
        if !quiet || peer.link.parking() != Parking::No || !self.put_park(out, link) {
            return false;
        }
        self.set_parking(link, Parking::Asked);
        true
    }

    /// The frame says what was served, so that a flush need not wake the link.
    fn put_park(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let peer = &self.peers[link];
        let served = if peer.link.would_answer_ping() { peer.link.served() } else { 0 };
        Frame::Park { served, unused: self.is_unused(link), answer: peer.link.parking() != Parking::No }.put(
            out,
            link,
            &[],
        )
    }

    fn set_parking(&mut self, link: LinkId, parking: Parking) {
        let peer = &mut self.peers[link];
        peer.link.parking.enter(parking);
        peer.update_fast_path();
        self.work.mark_dirty(link);
    }

    pub(crate) fn on_park(&mut self, link: LinkId, served: u64, unused: bool, answer: bool) {
        self.peers[link].link.confirm(served);
        match self.peers[link].link.parking() {
            Parking::Asked => self.set_parking(link, Parking::Agreed),
            // An answer that is replayed after its rail was lost comes too late.
            Parking::No if !answer => self.set_parking(link, Parking::PeerAsked { unused }),
            _ => {}
        }
    }

    /// Notes that a link has a rail again. Whatever was said about parking was about the last one.
    pub(super) fn unpark(&mut self, link: LinkId) {
        self.set_parking(link, Parking::No);
    }

    /// Takes the next step of parking or waking. Returns whether it must be tried again.
    #[cold]
    pub(crate) fn advance_parking(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let mut watching = false;
        if let Parking::PeerAsked { unused } = self.peers[link].link.parking() {
            let peer = &self.peers[link];
            if peer.link.is_closing() && !peer.sends.has_queued() && !peer.sends.has_waiting() {
                // The goodbye does as well, unless it waits for the peer, which says nothing until it is answered.
                return false;
            }
            if !peer.link.outgoing.is_between_frames() || !self.put_park(out, link) {
                return true;
            }
            // Only a rail tells of a death at once, so one that the peer merely has no use for comes back.
            watching = unused && self.peers[link].watched && !self.is_unused(link);
            self.set_parking(link, Parking::Agreed);
        }
        if self.peers[link].link.parking() == Parking::Agreed {
            out.park(link);
            self.peers[link].link.parking.enter(Parking::Parked);
        }
        let peer = &mut self.peers[link];
        let has_frames = peer.sends.has_unsent() || peer.link.outgoing.has_frames();
        if peer.link.parking() == Parking::Parked && (has_frames || watching || peer.link.is_closing()) {
            peer.link.parking.enter(Parking::Waking);
            out.wake(link);
        }
        false
    }
}
