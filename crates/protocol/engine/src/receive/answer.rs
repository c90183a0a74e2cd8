//! Answers senders that wait: for their messages, and for their pings.

use selvedge_base::error::{Error, Result};
use selvedge_wire::LinkId;

use crate::frame::{Done, Frame};
use crate::ids::{OperationId, WireId};
use crate::receive::matching::Summary;
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    pub(super) fn on_ping(&mut self, link: LinkId, operation: WireId<OperationId>) {
        let sequence = self.next_sequence();
        let peer = &mut self.peers[link];
        peer.link.receive_credit.uncount();
        peer.link.incoming.pings.raise(sequence, operation);
        self.answer_pings(link);
    }

    /// Answers the pings before which no message is still arriving.
    pub(super) fn answer_pings(&mut self, link: LinkId) {
        while let Some((_, operation)) = self.peers[link].link.incoming.pings.next_passed() {
            let peer = &self.peers[link];
            // What came after we began to close the link was not served, so the answer says how much was.
            let done = if peer.link.is_closing() {
                Done { served: peer.link.served(), ..Done::new(operation, Err(Error::PeerClosed)) }
            } else {
                Done::new(operation, Ok(()))
            };
            self.reply(link, Frame::Done(done));
        }
    }

    /// Tells a message's sender how it ended, if the sender waits for that.
    #[inline]
    pub(super) fn acknowledge(&mut self, message: &Summary, status: Result<()>) {
        if message.ack.is_wanted() && self.peers[message.link].epoch() == message.epoch {
            self.reply_done(message.link, message.operation, status);
        }
    }

    /// Drops the message, unless a receive has matched it. That receive then asks for it, and is told.
    pub(super) fn on_withdraw(&mut self, link: LinkId, operation: WireId<OperationId>) {
        if let Some(index) = self.receiver.unanswered.find(link, operation) {
            self.lose_unexpected(index, Error::PeerClosed);
        }
    }
}
