//! What becomes of a peer's operations when its link is closed, ends, or turns out to be another's.

use selvedge_base::error::Error;
use selvedge_wire::LinkId;

use crate::frame::Flow;
use crate::send::operation::{Request, Stage};
use crate::send::pump::OpenFrame;
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Cancels all but what must leave, because we close the link.
    pub(crate) fn cancel_operations(&mut self, link: LinkId) {
        let open_frame = &self.peers[link].link.outgoing.open_frame;
        if !matches!(*open_frame, OpenFrame::Operation { id, .. } if self.sender.operations[id].must_leave()) {
            self.detach_open_frame(link);
        }
        // The goodbye may wait long for a message to be matched, so the peer hears now of what will not come.
        self.refuse_reads(link);
        for id in self.peers[link].sends.ids(&self.sender.operations) {
            let operation = &mut self.sender.operations[id];
            operation.lending.end_loan();
            if operation.stage() == Stage::Returning {
                self.end_returned(id);
                continue;
            }
            if operation.must_leave() {
                continue;
            }
            match (operation.stage(), operation.request) {
                _ if operation.cursor.is_at_end() => {}
                (Stage::Started | Stage::Offered, Request::OpenWrite { .. } | Request::WriteList) => {
                    self.abort_data(link, Flow::Write)
                }
                (Stage::Streaming(receive), _) => self.abort_data(link, Flow::Message(receive)),
                _ => {}
            }
            self.finish(id, Err(Error::Cancelled));
        }
    }

    /// Ends every operation of a link that has ended. It `was_open` if it was up and we were not closing it.
    pub(crate) fn fail_operations(&mut self, link: LinkId, error: Error, was_open: bool) {
        self.sender.to_conceal.retain(|&(other, _)| other != link);
        // That spares each stream a search.
        self.peers[link].link.outgoing.streams.clear();
        for id in self.peers[link].sends.ids(&self.sender.operations) {
            let operation = &mut self.sender.operations[id];
            operation.lending.end_loan();
            let arrived = operation.awaits_ack() || self.peers[link].link.has_confirmed(operation.requests);
            match operation.request {
                _ if operation.stage() == Stage::Returning && arrived => self.end_returned(id),
                // What a ping was to learn is known now.
                Request::Ping if was_open => self.on_ping_answered(link, id, Err(error), 0),
                _ => self.finish(id, Err(error)),
            }
        }
    }

    /// Gives `link` the operations and channels of `alias`, which has sent nothing.
    pub(crate) fn move_operations(&mut self, alias: LinkId, link: LinkId) {
        let sends = std::mem::take(&mut self.peers[alias].sends);
        self.peers[link].sends.absorb(&mut self.sender.operations, sends, link);
        self.merge_channels(alias, link);
        self.list_unflushed(link);
        self.peers[link].update_fast_path();
        self.work.mark_dirty(link);
    }
}
