//! Operations, and peers' reads, that are over but for a link that still holds their bytes, in case it must send
//! them again.

use selvedge_base::error::Result;
use selvedge_wire::{LinkId, Outbox, Recall};

use crate::ids::OperationId;
use crate::send::operation::Stage;
use crate::send::stream::Stream;
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Keeps an operation's outcome until the link has let go of its buffer.
    pub(super) fn await_return(&mut self, id: OperationId, result: Result<()>) {
        self.stop_sending(id);
        self.set_stage(id, Stage::Returning);
        let operation = &mut self.sender.operations[id];
        operation.result = Some(result);
        self.work.mark_dirty(operation.link);
    }

    /// Ends the operations whose buffers the link has let go of. Returns whether there were any.
    pub(crate) fn recall_loans(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let mut any = false;
        while let Some(operation) = self.sender.operations.get(self.peers[link].sends.returning().first) {
            // A caller with one send is probably waiting for it, and one with many has acknowledgements coming.
            let (id, urgent) =
                (self.peers[link].sends.returning().first, self.peers[link].sends.returning().len == 1 && !any);
            match operation.lending.loan().map_or(Recall::Returned, |loan| out.recall(link, loan, urgent)) {
                Recall::Returned => self.end_returned(id),
                Recall::Soon => {
                    self.work.keep_polling();
                    break;
                }
                Recall::Later => break,
            }
            any = true;
        }
        any
    }

    /// Answers the peer's reads whose bytes the link has let go of. Returns whether there were any.
    pub(crate) fn recall_reads(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let mut any = false;
        loop {
            let outgoing = &mut self.peers[link].link.outgoing;
            let urgent = outgoing.returning.len() == 1 && outgoing.streams.is_empty();
            let recall =
                outgoing.returning.front().and_then(|read| read.loan).map(|loan| out.recall(link, loan, urgent));
            let Some(read) = outgoing.returning.pop_front_if(|_| recall == Some(Recall::Returned)) else {
                if recall == Some(Recall::Soon) {
                    self.work.keep_polling();
                }
                return any;
            };
            self.answer_read(link, &read);
            any = true;
        }
    }

    /// Makes every link let go of the regions' bytes, since a region is being closed.
    pub(super) fn recall_regions(&mut self, out: &mut impl Outbox) {
        while let Some(link) = self.sender.lending.pop() {
            let outgoing = &self.peers[link].link.outgoing;
            let is_lent = |stream: &Stream| matches!(stream, Stream::Read(read) if read.loan.is_some());
            if outgoing.has_returning_reads() || outgoing.streams.iter().any(is_lent) {
                out.revoke(link);
            }
        }
    }

    pub(super) fn end_returned(&mut self, id: OperationId) {
        let operation = &mut self.sender.operations[id];
        operation.lending.end_loan();
        let result = operation.result.unwrap_or(Ok(()));
        self.finish(id, result);
    }
}
