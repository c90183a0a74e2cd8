//! Gets a matched message's bytes by a direct copy from the sender's memory.

use selvedge_wire::{LinkId, Outbox, Pulled};

use crate::frame::Frame;
use crate::ids::MatchedId;
use crate::receive::matched::{MatchedReceive, Method};
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Copies one chunk of the peer's first direct copy.
    pub(crate) fn copy_directly(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let moved = self.open_direct(out, link);
        let id = self.peers[link].link.incoming.direct.first;
        if id == MatchedId::NONE {
            return moved;
        }
        match self.poll_direct(out, id) {
            Pulled::Some => return true,
            Pulled::Waiting => {
                self.work.keep_polling();
                return moved;
            }
            Pulled::All => self.end_matched(id, Ok(())),
            Pulled::Failed => self.change_method(id, Method::Stream),
        }
        self.open_direct(out, link);
        true
    }

    pub(super) fn poll_direct(&mut self, out: &mut impl Outbox, id: MatchedId) -> Pulled {
        let MatchedReceive { target, summary, method, len, .. } = &mut self.receiver.matched[id];
        match *method {
            Method::Direct { from, .. } => out.pull(summary.link, &mut target.buffer.run_mut(0)[..*len], from),
            _ => unreachable!("it is listed as direct"),
        }
    }

    /// Opens the first direct copy, and invites the sender to help. Those that cannot be opened become streams.
    fn open_direct(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        loop {
            let peer = &self.peers[link];
            let is_exchange = peer.sends.may_have_matched() || peer.link.outgoing.stream_count() > 0;
            let id = peer.link.incoming.direct.first;
            let Some(matched) = self.receiver.matched.get_mut(id) else { break };
            let Method::Direct { from, is_open: false } = matched.method else { break };
            let (len, buffer) = (matched.len, &matched.target.buffer);
            // SAFETY: the receive keeps its buffer until the copy is over, or it revokes the link.
            let Some(ticket) = buffer.contiguous().and_then(|_| unsafe { out.grant(link, len, is_exchange) }) else {
                self.change_method(id, Method::Stream);
                continue;
            };
            matched.method = Method::Direct { from, is_open: true };
            let to = matched.target.buffer.run_mut(0).as_mut_ptr().expose_provenance() as u64;
            let operation = matched.summary.operation;
            self.reply(link, Frame::Share { operation, ticket, to, len });
        }
        self.send_replies(out, link)
    }
}
