//! Ends operations: when their bytes have left, or when the peer answers.

use std::ops::Range;

use selvedge_error::{Error, Result};
use selvedge_memory::Buffer;
use selvedge_wire::LinkId;

use crate::frame::{Done, Flow};
use crate::ids::{MatchedId, OperationId, WireId};
use crate::send::operation::{Operation, Stage};
use crate::send::stream::{SharedCopy, Stream};
use crate::{Engine, Face, Work};

const UNKNOWN: Error = Error::Malformed("a reply names no operation that waits for it");

impl<F: Face> Engine<F> {
    /// Notes that the link has taken the last byte of an operation.
    pub(crate) fn all_sent(&mut self, id: OperationId) {
        let operation = &mut self.operations[id];
        if operation.stage == Stage::Started {
            operation.requests = self.peers[operation.link].send_credit.requests();
        }
        if !operation.awaits_ack() || operation.result.is_some() {
            let result = operation.result.unwrap_or(Ok(()));
            return self.finish(id, result);
        }
        let peer = &mut self.peers[operation.link];
        if std::mem::replace(&mut operation.stage, Stage::Sent) == Stage::Started {
            self.operations.unlink(&mut peer.queue, id);
            self.operations.push(&mut peer.waiting, id);
        } else {
            peer.streams.pop_front();
        }
        if self.operations[id].answer_is_due() {
            peer.answers_due += 1;
        } else {
            self.exempt_from_flushes(id);
        }
    }

    /// Takes an operation out of the lists of its stage.
    #[inline]
    pub(crate) fn leave_lists(&mut self, id: OperationId) {
        let operation = &self.operations[id];
        let (link, stage) = (operation.link, operation.stage);
        let peer = &mut self.peers[link];
        peer.answers_due -= u32::from(operation.answer_is_due());
        let queued = matches!(stage, Stage::Queued | Stage::Started | Stage::Offered);
        let list = match stage {
            _ if queued => &mut peer.queue,
            Stage::Returning => &mut peer.returning,
            _ => &mut peer.waiting,
        };
        self.operations.unlink(list, id);
        if let Stage::Streaming(_) = stage
            && let Some(at) = peer.streams.iter().position(|stream| matches!(stream, Stream::Message(it) if *it == id))
        {
            peer.streams.remove(at);
        }
        peer.shared_copy.take_if(|copy| copy.id == id);
        // A fence or a goodbye may have waited for this.
        if !queued && (peer.closing || !peer.queue.is_empty()) {
            self.mark_dirty(link);
        }
    }

    /// Drops an operation that is in no channel.
    #[inline]
    pub(crate) fn drop_operation(&mut self, id: OperationId) {
        self.leave_lists(id);
        let operation = &self.operations[id];
        let Operation { link, exposed, copied, .. } = *operation;
        let peer = &mut self.peers[link];
        peer.long_reads -= u32::from(operation.is_long_read());
        peer.fence_next &= peer.long_reads > 0;
        peer.copied -= copied;
        self.budget.copied -= copied;
        peer.update_fast_path();
        if let Some(name) = exposed.filter(|_| peer.is_up()) {
            self.to_conceal.push((link, name));
            self.mark_dirty(link);
        }
        self.operations.discard(id);
    }

    /// Gives an operation its one outcome.
    pub(crate) fn finish(&mut self, id: OperationId, result: Result<()>) {
        if self.operations[id].loan.is_some() {
            return self.await_return(id, result);
        }
        // Dropping the buffer waits for a device's copies.
        self.operations[id].buffer = Buffer::default();
        self.report(id, result);
        self.drop_operation(id);
    }

    /// The operation that a reply names. While we close the link, replies to cancelled operations are no fault.
    fn operation_named(&self, link: LinkId, named: WireId<OperationId>) -> Result<Option<OperationId>> {
        let sent = |it: &Operation<_>| it.link == link && !matches!(it.stage, Stage::Queued | Stage::Returning);
        match self.operations.resolve(named, sent) {
            None if !self.peers[link].closing => Err(UNKNOWN),
            found => Ok(found),
        }
    }

    /// The read that a data frame names, and the range that it still lacks.
    pub(crate) fn read_named(&self, link: LinkId, named: WireId<OperationId>) -> Option<(OperationId, Range<usize>)> {
        let id = self
            .operations
            .resolve(named, |it| it.link == link && it.work() == Work::Read && it.stage == Stage::Sent)?;
        Some((id, self.operations[id].moved..self.operations[id].wanted))
    }

    pub(crate) fn on_done(&mut self, link: LinkId, done: Done, fetched: &[u8]) -> Result<()> {
        let Some(id) = self.operation_named(link, done.operation)? else { return Ok(()) };
        let operation = &mut self.operations[id];
        let mut result = operation.result.unwrap_or(done.status);
        match operation.stage {
            _ if operation.work() == Work::Flush => {
                self.on_ping_answered(link, id, result, done.served);
                return Ok(());
            }
            Stage::Sent | Stage::Announced | Stage::Shared | Stage::Offered => {}
            Stage::Streaming(_) if operation.is_paused() => {}
            _ if operation.awaits_ack() => {
                (operation.result, operation.window) = (Some(result), usize::MAX);
                return Ok(());
            }
            _ => return Err(UNKNOWN),
        }
        let placed = done.placed && operation.exposed.is_some();
        if result.is_ok() && !operation.sends_buffer() && !placed {
            if operation.moved + fetched.len() != operation.wanted {
                return Err(Error::Malformed("a reply has the wrong length"));
            }
            operation.buffer.write(operation.moved, fetched);
            result = operation.buffer.settle_now();
        }
        if done.flushes {
            let covered = operation.requests;
            self.peers[link].confirm(covered);
        }
        self.finish(id, result);
        Ok(())
    }

    pub(crate) fn on_pull(
        &mut self,
        link: LinkId,
        named: WireId<OperationId>,
        receive: WireId<MatchedId>,
        wanted: usize,
        window: usize,
    ) -> Result<()> {
        let Some(id) = self.operation_named(link, named)? else {
            // A cancelled write has been aborted already.
            if wanted > 0 {
                self.abort_data(link, Flow::Message(receive));
            }
            return Ok(());
        };
        let operation = &mut self.operations[id];
        if operation.stage == Stage::Offered {
            operation.stage = Stage::Started;
            self.mark_dirty(link);
            return Ok(());
        }
        if !matches!(operation.stage, Stage::Announced | Stage::Shared) || !(1..=operation.wanted).contains(&wanted) {
            return Err(UNKNOWN);
        }
        (operation.stage, operation.wanted) = (Stage::Streaming(receive), wanted);
        operation.window = 0;
        self.peers[link].shared_copy.take_if(|copy| copy.id == id);
        self.resume(link, id, window);
        Ok(())
    }

    /// The stream may have ended while this was on its way.
    pub(crate) fn on_window(
        &mut self,
        link: LinkId,
        named: WireId<OperationId>,
        receive: WireId<MatchedId>,
        window: usize,
    ) {
        if let Some(id) = self.operations.resolve(named, |it| it.link == link && it.stage == Stage::Streaming(receive))
        {
            self.resume(link, id, window);
        }
    }

    /// Lets a stream go on until `window` bytes have moved. One that is aborted only has to say so.
    pub(crate) fn resume(&mut self, link: LinkId, id: OperationId, window: usize) {
        let operation = &mut self.operations[id];
        let was_paused = operation.is_paused();
        operation.window = if operation.aborted { usize::MAX } else { operation.window.max(window) };
        if was_paused && !operation.is_paused() {
            self.peers[link].streams.push_back(Stream::Message(id));
            self.mark_dirty(link);
        }
    }

    pub(crate) fn on_share(
        &mut self,
        link: LinkId,
        named: WireId<OperationId>,
        ticket: u64,
        to: u64,
        len: usize,
    ) -> Result<()> {
        let Some(id) = self.operation_named(link, named)? else { return Ok(()) };
        let operation = &mut self.operations[id];
        let readable = operation.exposed.and(operation.buffer.contiguous()).is_some();
        if operation.stage != Stage::Announced || !readable || len > operation.wanted {
            return Err(UNKNOWN);
        }
        operation.stage = Stage::Shared;
        if operation.aborted {
            return Ok(());
        }
        self.peers[link].shared_copy = Some(SharedCopy { id, ticket, to, len });
        self.mark_dirty(link);
        Ok(())
    }
}
