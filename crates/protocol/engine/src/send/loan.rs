//! Operations that are over but for a link that still holds their buffers, in case it must send them again.

use selvedge_base::error::Result;
use selvedge_wire::{LinkId, Outbox, Recall};

use crate::ids::OperationId;
use crate::send::operation::Stage;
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
            match operation.loan.map_or(Recall::Returned, |loan| out.recall(link, loan, urgent)) {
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

    pub(super) fn end_returned(&mut self, id: OperationId) {
        let operation = &mut self.sender.operations[id];
        operation.loan = None;
        let result = operation.result.unwrap_or(Ok(()));
        self.finish(id, result);
    }
}
