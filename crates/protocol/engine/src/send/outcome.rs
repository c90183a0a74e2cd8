//! Ends operations: when their bytes have left, or when the peer answers.

use selvedge_base::error::{Error, Result};
use selvedge_domain::Buffer;
use selvedge_wire::LinkId;

use zerocopy::FromBytes;

use crate::frame::{Done, Failed, Flow, Listing};
use crate::ids::{MatchedId, OperationId, WireId};
use crate::send::operation::{Operation, Pull, Stage};
use crate::send::stream::{SharedCopy, Stream};
use crate::{Engine, Face, Work};

const UNKNOWN: Error = Error::Malformed("a reply names no operation that waits for it");

impl<F: Face> Engine<F> {
    /// Notes that the link has taken the last byte of an operation.
    pub(super) fn all_sent(&mut self, id: OperationId) {
        let operation = &mut self.sender.operations[id];
        if operation.stage() == Stage::Started {
            operation.requests = self.peers[operation.link].link.send_credit.requests();
        }
        if !operation.awaits_ack() || operation.result.is_some() {
            let result = operation.result.unwrap_or(Ok(()));
            return self.finish(id, result);
        }
        if let Stage::Streaming(_) = operation.stage() {
            self.peers[operation.link].link.outgoing.streams.pop_front();
        }
        self.set_stage(id, Stage::Sent);
        if self.sender.operations[id].awaits_match() {
            self.exempt_from_flushes(id);
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn set_stage(&mut self, id: OperationId, stage: Stage) {
        let link = self.sender.operations[id].link;
        self.peers[link].sends.set_stage(&mut self.sender.operations, id, stage);
    }

    /// Makes sure that nothing more of an operation is sent or copied.
    #[inline]
    pub(super) fn stop_sending(&mut self, id: OperationId) {
        let (link, stage) = (self.sender.operations[id].link, self.sender.operations[id].stage());
        let peer = &mut self.peers[link];
        let outgoing = &mut peer.link.outgoing;
        if let Stage::Streaming(_) = stage
            && let Some(at) =
                outgoing.streams.iter().position(|stream| matches!(stream, Stream::Message(it) if *it == id))
        {
            outgoing.streams.remove(at);
        }
        outgoing.shared_copy.take_if(|copy| copy.id == id);
        // A fence or a goodbye may have waited for this.
        let queued = matches!(stage, Stage::Queued | Stage::Started | Stage::Offered);
        if !queued && (peer.link.is_closing() || peer.sends.has_queued()) {
            self.work.mark_dirty(link);
        }
    }

    /// Drops an operation that is in no channel.
    #[inline]
    pub(super) fn drop_operation(&mut self, id: OperationId) {
        self.stop_sending(id);
        let Operation { link, copied, ref lending, .. } = self.sender.operations[id];
        let exposed = lending.exposed();
        let peer = &mut self.peers[link];
        peer.sends.remove(&mut self.sender.operations, id);
        self.budget.remove_copied(copied);
        peer.update_fast_path();
        if let Some(name) = exposed.filter(|_| peer.is_up()) {
            self.sender.to_conceal.push((link, name));
            self.work.mark_dirty(link);
        }
    }

    /// Gives an operation its one outcome.
    pub(super) fn finish(&mut self, id: OperationId, result: Result<()>) {
        if self.sender.operations[id].lending.loan().is_some() {
            return self.await_return(id, result);
        }
        // Dropping the buffer waits for a device's copies.
        self.sender.operations[id].buffer = Buffer::default();
        self.report(id, result);
        self.drop_operation(id);
    }

    /// The operation that a reply names. While we close the link, replies to cancelled operations are no fault.
    fn operation_named(&self, link: LinkId, named: WireId<OperationId>) -> Result<Option<OperationId>> {
        let sent = |it: &Operation<_>| {
            it.link == link && !matches!(it.stage(), Stage::Queued | Stage::OneSided | Stage::Returning)
        };
        match self.sender.operations.resolve(named, sent) {
            None if !self.peers[link].link.is_closing() => Err(UNKNOWN),
            found => Ok(found),
        }
    }

    pub(crate) fn on_done(&mut self, link: LinkId, done: Done, fetched: &[u8]) -> Result<()> {
        let Some(id) = self.operation_named(link, done.operation)? else { return Ok(()) };
        let operation = &mut self.sender.operations[id];
        let mut result = operation.result.unwrap_or(done.status);
        match operation.stage() {
            _ if operation.work() == Work::Flush => {
                self.on_ping_answered(link, id, result, done.served);
                return Ok(());
            }
            Stage::Sent | Stage::Announced | Stage::Shared | Stage::Offered => {}
            Stage::Streaming(_) if operation.is_paused() => {}
            _ if operation.awaits_ack() => {
                operation.result = Some(result);
                operation.cursor.widen(usize::MAX);
                return Ok(());
            }
            _ => return Err(UNKNOWN),
        }
        if let Some(list) =
            operation.list.as_mut().filter(|it| it.listing == Listing::Gathered && operation.result.is_none())
        {
            list.failed = Failed::read_from_bytes(fetched).unwrap_or(Failed::ALL);
        }
        if done.placed && operation.lending.exposed().is_some() {
            result = result.and_then(|()| operation.buffer.flush_nic_writes());
        } else if result.is_ok() && !operation.sends_buffer() && !(done.placed && operation.pull == Pull::Copied) {
            if operation.cursor.moved() + fetched.len() != operation.wanted() {
                return Err(Error::Malformed("a reply has the wrong length"));
            }
            operation.buffer.write(operation.cursor.moved(), fetched);
            result = operation.buffer.settle_now();
        }
        if let Some(reach) = self.peers[link].link.reach.as_mut().filter(|_| operation.work() != Work::Send) {
            reach.note_answer(operation.requests);
        }
        if done.flushes {
            let covered = operation.requests;
            self.peers[link].link.confirm(covered);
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
        let operation = &mut self.sender.operations[id];
        if operation.stage() == Stage::Offered {
            self.set_stage(id, Stage::Started);
            self.work.mark_dirty(link);
            return Ok(());
        }
        if !matches!(operation.stage(), Stage::Announced | Stage::Shared) || !(1..=operation.wanted()).contains(&wanted)
        {
            return Err(UNKNOWN);
        }
        operation.cursor.begin_stream(wanted);
        self.set_stage(id, Stage::Streaming(receive));
        self.peers[link].link.outgoing.shared_copy.take_if(|copy| copy.id == id);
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
        if let Some(id) =
            self.sender.operations.resolve(named, |it| it.link == link && it.stage() == Stage::Streaming(receive))
        {
            self.resume(link, id, window);
        }
    }

    /// Lets a stream go on until `window` bytes have moved. One that is aborted only has to say so.
    pub(super) fn resume(&mut self, link: LinkId, id: OperationId, window: usize) {
        let operation = &mut self.sender.operations[id];
        let was_paused = operation.is_paused();
        operation.cursor.widen(if operation.aborted { usize::MAX } else { window });
        if was_paused && !operation.is_paused() {
            self.peers[link].link.outgoing.streams.push_back(Stream::Message(id));
            self.work.mark_dirty(link);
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
        let operation = &mut self.sender.operations[id];
        let readable = operation.lending.exposed().and(operation.buffer.contiguous()).is_some();
        if operation.stage() != Stage::Announced || !readable || len > operation.wanted() {
            return Err(UNKNOWN);
        }
        self.set_stage(id, Stage::Shared);
        if self.sender.operations[id].aborted {
            return Ok(());
        }
        self.peers[link].link.outgoing.shared_copy = Some(SharedCopy { id, ticket, to, len });
        self.work.mark_dirty(link);
        Ok(())
    }
}
