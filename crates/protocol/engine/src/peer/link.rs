//! What lasts as long as one link to a peer, over all its rails. When it ends, all of this is replaced at once.

use selvedge_base::settings::Path;
use selvedge_wire::{LinkId, Outbox, PeerInfo};

use crate::access::Serving;
use crate::credit::{ReceiveCredit, SendCredit};
use crate::machine::Machine;
use crate::peer::park::Parking;
use crate::receive::Incoming;
use crate::remote::mapped::{Mapped, Offers};
use crate::remote::reach::Reach;
use crate::send::Outgoing;

/// The credits come first, since a small message touches them.
#[derive(Default)]
#[repr(C)]
pub struct Link {
    pub send_credit: SendCredit,
    pub receive_credit: ReceiveCredit,
    /// How many of our requests the peer is known to have served.
    confirmed: u64,
    closing: Option<Closing>,
    pub(super) parking: Machine<Parking>,
    /// What a handshake has learnt and brought, until the link has its first rail.
    pub(super) opening: Option<Box<(PeerInfo, Vec<u8>)>>,
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    pub serving: Serving,
    pub mapped: Option<Box<Mapped>>,
    pub offers: Option<Box<Offers>>,
    pub reach: Option<Box<Reach>>,
}

struct Closing {
    /// How many of the peer's requests we had served when we began.
    served: u64,
    said_goodbye: bool,
}

impl Link {
    #[inline]
    pub fn parking(&self) -> Parking {
        self.parking.get()
    }

    /// Whether the peer is known to have served every request that has left.
    #[inline]
    pub fn is_confirmed(&self) -> bool {
        self.has_confirmed(self.send_credit.requests())
    }

    /// Whether the peer is known to have served this many requests.
    #[inline]
    pub fn has_confirmed(&self, requests: u64) -> bool {
        requests <= self.confirmed
    }

    pub fn confirm(&mut self, requests: u64) {
        self.confirmed = self.confirmed.max(requests.min(self.send_credit.requests()));
    }

    /// How many of the peer's requests we have served in full.
    pub fn served(&self) -> u64 {
        match &self.closing {
            Some(closing) => closing.served,
            None => {
                self.receive_credit.requests()
                    - u64::from(self.serving.has_open_write() || self.incoming.has_partial_message())
            }
        }
    }

    /// Whether a ping would be answered at once, and with success.
    #[inline]
    pub fn would_answer_ping(&self) -> bool {
        self.incoming.holds_up_no_ping() && !self.is_closing()
    }

    /// Whether we are closing it. Only what is complete for its caller still goes out, and nothing more is served.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    #[inline]
    pub fn has_said_goodbye(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| closing.said_goodbye)
    }

    pub(super) fn note_path(&mut self, path: Path) {
        let requests = self.send_credit.requests();
        self.reach = path.has_copies().then(|| {
            let mut reach = self.reach.take().unwrap_or_else(|| Box::new(Reach::new(requests)));
            reach.note_new_rail();
            reach
        });
    }

    /// Notes that the next request is a write, a read or an atomic.
    #[inline]
    pub fn note_access(&mut self) {
        if let Some(mapped) = &mut self.mapped {
            mapped.note_access(self.send_credit.requests() + 1);
        }
    }

    /// Notes that the next request is a write, a read or an atomic. The NICs meet while it travels.
    #[cold]
    pub fn note_access_by_frames(&mut self, out: &mut impl Outbox, link: LinkId) {
        if let Some(reach) = &mut self.reach {
            reach.note_access(out, link, self.send_credit.requests() + 1);
        }
    }

    /// Whether a NIC would pass no access by frames.
    pub fn has_served_frames(&self) -> bool {
        self.reach.as_ref().is_some_and(|it| it.unanswered_access().is_none_or(|last| self.has_confirmed(last)))
    }

    pub(super) fn begin_closing(&mut self) {
        let served = self.served();
        self.closing.get_or_insert(Closing { served, said_goodbye: false });
    }

    pub(super) fn note_goodbye_sent(&mut self) {
        self.closing = Some(Closing { served: self.served(), said_goodbye: true });
    }
}
