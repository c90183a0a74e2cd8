//! Lets writes, or reads, that are posted in a row join the one that is last in the queue, and leave as one list.

use selvedge_base::error::Error;
use selvedge_domain::{Buffer, WORD_MAX};
use selvedge_wire::{FRAME_MAX, LinkId, Outbox};

use crate::frame::{LIST_MAX, Listing, SHORT_READ};
use crate::ids::{ChannelNumber, OperationId};
use crate::send::list::List;
use crate::send::operation::{Operation, Request, Stage};
use crate::{Completion, Engine, Face, Gather, How, Remote};

/// With this many bytes, an operation gains nothing from company, and the peer had better start on it.
pub(super) const ENOUGH: usize = 256 << 10;

/// A local peer copies the ranges of a list of device memory all at once, and one list at a time.
const DEVICE_LIST_MAX: usize = 32 << 20;

/// A lone write or read that may have company.
#[derive(Clone, Copy)]
pub(super) struct Candidate<T> {
    remote: Remote,
    token: T,
}

impl<T> Operation<T> {
    /// How many have joined it.
    #[inline]
    pub(super) fn joined(&self) -> usize {
        self.list.as_ref().map_or(0, |list| list.joined.len())
    }

    /// Its own token, and theirs.
    pub(super) fn tokens(&self) -> impl DoubleEndedIterator<Item = &T> {
        let own = if let Completion::Token(token) = &self.completion { Some(token) } else { None };
        own.into_iter().chain(self.list.iter().flat_map(|list| &list.joined))
    }
    /// Makes it wait for more, if they are promised and it would gain.
    #[inline]
    pub(super) fn await_company(&mut self, how: How) {
        let waits = how.gather == Gather::More && self.gathering.is_open() && self.wanted() < ENOUGH;
        self.gathering.set_waiting(waits);
    }

    /// Makes a list of a lone write or read.
    pub(super) fn make_list(&mut self, first: Remote) {
        self.list = Some(List::new(vec![first.range(self.wanted())], first.context, Listing::Gathered));
        self.request = if self.sends_buffer() { Request::WriteList } else { Request::ReadList };
    }

    /// Where its first range starts, if it is a write or read.
    pub(super) fn place(&self) -> Option<Remote> {
        match (self.request, &self.list) {
            (Request::Write { remote } | Request::OpenWrite { remote, notice: None } | Request::Read { remote }, _) => {
                Some(remote)
            }
            (_, Some(list)) => Some(list.ranges[0].start(list.context)),
            _ => None,
        }
    }
}

impl<F: Face> Engine<F> {
    /// The length from which an operation has no company, and the most in a list.
    fn gathering_limits(&self, link: LinkId, buffer: &Buffer) -> (usize, usize) {
        let is_pulled = buffer.is_on_device() && self.peers[link].limits().local;
        if is_pulled { (DEVICE_LIST_MAX, DEVICE_LIST_MAX) } else { (ENOUGH, FRAME_MAX) }
    }

    /// A word goes alone, since it is one access.
    pub(super) fn candidate(
        &self,
        link: LinkId,
        operation: &Operation<F::Token>,
        how: How,
    ) -> Option<Candidate<F::Token>> {
        let fits =
            operation.wanted() > WORD_MAX && operation.wanted() < self.gathering_limits(link, &operation.buffer).0;
        let Completion::Token(token) = operation.completion else { return None };
        let is_plain = !how.copy && operation.buffer.can_append(&operation.buffer);
        operation.place().filter(|_| fits && is_plain).map(|remote| Candidate { remote, token })
    }

    /// The operation that a candidate may join. They share a key and a handle, so the closing of either ends them all.
    pub(super) fn company(
        &self,
        link: LinkId,
        channel: ChannelNumber,
        next: &Operation<F::Token>,
        Candidate { remote, .. }: Candidate<F::Token>,
    ) -> Option<OperationId> {
        let sends = &self.peers[link].sends;
        let last = self
            .sender
            .operations
            .get(sends.queued().last)
            .filter(|it| it.gathering.is_open() && sends.has_queued())?;
        let alike = last.work() == next.work()
            && last.ack == next.ack
            && last.fences == self.sender.fences
            && last.membership.is_some_and(|it| it.channel == channel)
            && last.place().is_some_and(|it| (it.key, it.context) == (remote.key, remote.context))
            && last.buffer.can_append(&next.buffer);
        let has_room = last.list.as_ref().is_none_or(|it| it.ranges.len() < LIST_MAX)
            && last.wanted() + next.wanted() <= self.gathering_limits(link, &next.buffer).1;
        let waits = last.stage() == Stage::Queued && last.lending.exposed().is_none();
        (alike && has_room && waits && !sends.is_fenced_for(next.work())).then_some(sends.queued().last)
    }

    pub(super) fn join(
        &mut self,
        out: &mut impl Outbox,
        id: OperationId,
        Candidate { remote, token }: Candidate<F::Token>,
        buffer: Buffer,
        how: How,
    ) {
        let operation = &mut self.sender.operations[id];
        let (link, len, reads) = (operation.link, buffer.len(), !operation.sends_buffer());
        let sends = &mut self.peers[link].sends;
        if operation.list.is_none() {
            operation.make_list(operation.place().expect("it was a candidate"));
            if reads && operation.wanted() <= SHORT_READ {
                sends.add_long_read();
                sends.fence_changes();
            }
        }
        if reads && len <= SHORT_READ {
            sends.fence_changes();
        }
        let list = operation.list.as_mut().expect("it has just got one");
        list.ranges.push(remote.range(len));
        list.joined.push(token);
        operation.buffer.append(buffer);
        operation.cursor.resize(operation.cursor.wanted() + len);
        sends.note_joined();
        operation.gathering.set_open(how.gather != Gather::No && list.ranges.len() < LIST_MAX);
        // A list that found no room when it was ready is tried again by progress, or as it fills.
        let was_ready = operation.wanted() - len >= ENOUGH && operation.gathering.is_open();
        operation.await_company(how);
        let waits = operation.gathering.is_waiting() || how.gather == Gather::More && was_ready;
        if self.sender.cancel_index.is_some() {
            self.note_name(id);
        }
        if waits {
            self.work.mark_dirty(link);
        } else {
            self.pump(out, link);
        }
    }

    /// Cancels one of the operations in a list that is queued. The others go on.
    pub(super) fn cancel_joined(&mut self, id: OperationId, index: usize) {
        let operation = &mut self.sender.operations[id];
        let (Some(list), Completion::Token(first)) = (&mut operation.list, &mut operation.completion) else { return };
        let token = match index {
            0 => std::mem::replace(first, list.joined.remove(0)),
            _ => list.joined.remove(index - 1),
        };
        let start = list.ranges[..index].iter().map(|range| range.len).sum();
        let (end, whole) = (start + list.ranges.remove(index).len, &operation.buffer);
        // SAFETY: a gathered buffer only borrows, from callers who keep their bytes until their own outcomes.
        let (mut before, after) = unsafe { (whole.part(0, start), whole.part(end, whole.len() - end)) };
        before.append(after);
        operation.cursor.resize(before.len());
        operation.buffer = before;
        self.peers[operation.link].sends.note_parted();
        self.face.sent(token, Err(Error::Cancelled));
    }
}
