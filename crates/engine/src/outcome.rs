//! Ends operations: when their bytes have left, or when the peer answers.

use selvedge_error::{Error, Result};
use selvedge_wire::{Head, LinkId};

use crate::operation::{Operation, Stage};
use crate::stream::{Help, Stream};
use crate::{Engine, Face, frame};

const UNKNOWN: Error = Error::Malformed("a reply names no operation that waits for it");

impl<F: Face> Engine<F> {
    /// Notes that the link has taken the last byte of an operation.
    pub(crate) fn all_sent(&mut self, id: u32) {
        let operation = &mut self.operations[id];
        if !operation.awaits_verdict() || operation.verdict.is_some() {
            let result = operation.verdict.unwrap_or(Ok(()));
            return self.finish(id, result);
        }
        let peer = &mut self.peers[operation.link];
        if std::mem::replace(&mut operation.stage, Stage::Sent) == Stage::Started {
            operation.requests = peer.allowance.requests();
            self.operations.unlink(&mut peer.queue, id);
            self.operations.push(&mut peer.waiting, id);
        } else {
            peer.streams.pop_front();
        }
    }

    /// Takes an operation out of every list, and drops it. That waits for a device's copies.
    #[inline]
    pub(crate) fn drop_operation(&mut self, id: u32) {
        let Operation { link, stage, exposed, .. } = self.operations[id];
        let peer = &mut self.peers[link];
        let queued = matches!(stage, Stage::Queued | Stage::Started | Stage::Offered);
        self.operations.unlink(if queued { &mut peer.queue } else { &mut peer.waiting }, id);
        if let Stage::Streaming(_) = stage
            && let Some(at) = peer.streams.iter().position(|stream| matches!(stream, Stream::Message(it) if *it == id))
        {
            peer.streams.remove(at);
        }
        peer.help.take_if(|help| help.id == id);
        peer.refresh();
        // A fence or a goodbye may have waited for this.
        let unblocks = !queued && (peer.closing || !peer.queue.is_empty());
        if let Some(name) = exposed.filter(|_| peer.is_up()) {
            self.to_conceal.push((link, name));
        }
        if unblocks || exposed.is_some() {
            self.mark_dirty(link);
        }
        self.operations.discard(id);
    }

    /// Gives an operation its one outcome.
    pub(crate) fn finish(&mut self, id: u32, result: Result<()>) {
        let token = self.operations[id].token;
        self.drop_operation(id);
        if id == self.posting {
            self.posted = Some(result);
        } else if let Some(token) = token {
            self.face.sent(token, result);
        }
    }

    /// The operation that a reply names. While we take leave, replies to cancelled operations are no fault.
    pub(crate) fn addressee(&mut self, link: LinkId, id: u32) -> Result<Option<&mut Operation<F::Token>>> {
        match self.operations.get_mut(id).filter(|it| it.link == link && it.stage != Stage::Queued) {
            None if !self.peers[link].closing => Err(UNKNOWN),
            found => Ok(found),
        }
    }

    pub(crate) fn on_done(&mut self, link: LinkId, head: &Head, fetched: &[u8]) -> Result<()> {
        let Some(operation) = self.addressee(link, head.id)? else { return Ok(()) };
        let mut result = operation.verdict.unwrap_or(frame::status(head.words));
        match operation.stage {
            Stage::Sent | Stage::Announced | Stage::Offered => {}
            _ if operation.awaits_verdict() => {
                operation.verdict = Some(result);
                return Ok(());
            }
            _ => return Err(UNKNOWN),
        }
        let placed = head.flags & frame::EXPOSED != 0 && operation.exposed.is_some();
        if result.is_ok() && !operation.sends_buffer() && !placed {
            if operation.moved + fetched.len() != operation.wanted {
                return Err(Error::Malformed("a reply has the wrong length"));
            }
            operation.buffer.write(operation.moved, fetched);
            result = operation.buffer.settle_now();
        }
        if operation.head.kind == frame::PING || head.flags & frame::FLUSHES != 0 {
            let covered = operation.requests;
            self.peers[link].flushed = self.peers[link].flushed.max(covered);
        }
        self.finish(head.id, result);
        Ok(())
    }

    pub(crate) fn on_pull(&mut self, link: LinkId, head: &Head) -> Result<()> {
        let [landing, wanted] = head.words;
        let Some(operation) = self.addressee(link, head.id)? else {
            // A cancelled write has been aborted already.
            if wanted > 0 {
                self.abort_data(link, frame::DATA, landing as u32);
            }
            return Ok(());
        };
        if operation.stage == Stage::Offered {
            operation.stage = Stage::Started;
            self.mark_dirty(link);
            return Ok(());
        }
        if operation.stage != Stage::Announced || !(1..=operation.wanted as u64).contains(&wanted) {
            return Err(UNKNOWN);
        }
        (operation.stage, operation.wanted) = (Stage::Streaming(landing as u32), wanted as usize);
        let peer = &mut self.peers[link];
        peer.help.take_if(|help| help.id == head.id);
        peer.streams.push_back(Stream::Message(head.id));
        self.mark_dirty(link);
        Ok(())
    }

    pub(crate) fn on_share(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let len = frame::payload::<u64>(part)? as usize;
        let Some(operation) = self.addressee(link, head.id)? else { return Ok(()) };
        let readable = operation.exposed.and(operation.buffer.contiguous()).is_some();
        if operation.stage != Stage::Announced || !readable || len > operation.wanted {
            return Err(UNKNOWN);
        }
        self.peers[link].help = Some(Help { id: head.id, ticket: head.words[0], to: head.words[1], len });
        self.mark_dirty(link);
        Ok(())
    }
}
