//! The operations for one peer. Each is in the list of its stage, and counted.

use selvedge_wire::LinkId;

use crate::Work;
use crate::collections::slab::List;
use crate::ids::OperationId;
use crate::send::operation::{Fence, Operation, Operations, Stage};

#[derive(Clone, Copy, PartialEq, Eq)]
enum StageList {
    /// Not all sent, in order.
    Queue,
    /// With the NICs, in order.
    OneSided,
    /// Sent or announced, and not ended.
    Waiting,
    /// The link still holds its buffer.
    Returning,
}

impl StageList {
    #[inline]
    fn of(stage: Stage) -> Self {
        match stage {
            Stage::Queued | Stage::Started | Stage::Offered => Self::Queue,
            Stage::Sent | Stage::Announced | Stage::Shared | Stage::Streaming(_) => Self::Waiting,
            Stage::OneSided => Self::OneSided,
            Stage::Returning => Self::Returning,
        }
    }
}

#[derive(Default)]
pub struct Sends {
    /// By [`StageList`].
    lists: [List<OperationId>; 4],
    /// Their share of the budget for copies.
    copied: usize,
    /// How many have joined those in the queue.
    joined: usize,
    long_reads: u32,
    /// How many the peer will answer whatever its program does.
    answers_due: u32,
    /// Whether a fence holds up the next operation.
    fenced: bool,
    /// Whether one holds up the next that could change what the peer's memory holds.
    changes_fenced: bool,
}

impl Sends {
    #[inline(always)]
    pub(super) fn queued(&self) -> List<OperationId> {
        self.lists[StageList::Queue as usize]
    }

    #[inline(always)]
    pub(super) fn returning(&self) -> List<OperationId> {
        self.lists[StageList::Returning as usize]
    }

    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        !self.queued().is_empty()
    }

    #[inline(always)]
    pub(super) fn one_sided(&self) -> List<OperationId> {
        self.lists[StageList::OneSided as usize]
    }

    #[inline(always)]
    pub fn has_one_sided(&self) -> bool {
        !self.one_sided().is_empty()
    }

    /// Whether any may yet need a frame before later ones.
    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.has_queued() | self.has_one_sided()
    }

    /// The length of the queue, as callers count it.
    #[inline(always)]
    pub(super) fn backlog(&self) -> usize {
        self.queued().len as usize + self.joined
    }

    pub(super) fn note_joined(&mut self) {
        self.joined += 1;
    }

    pub(super) fn note_parted(&mut self) {
        self.joined -= 1;
    }

    #[inline(always)]
    pub fn has_waiting(&self) -> bool {
        !self.lists[StageList::Waiting as usize].is_empty()
    }

    #[inline(always)]
    pub fn has_loans(&self) -> bool {
        !self.returning().is_empty()
    }

    #[inline(always)]
    pub fn has_long_reads(&self) -> bool {
        self.long_reads > 0
    }

    #[inline(always)]
    pub fn has_answers_due(&self) -> bool {
        self.answers_due > 0
    }

    #[inline(always)]
    pub fn copied(&self) -> usize {
        self.copied
    }

    #[inline(always)]
    pub fn is_fenced(&self) -> bool {
        self.fenced | self.changes_fenced
    }

    #[inline]
    pub(super) fn is_fenced_for(&self, work: Work) -> bool {
        self.fenced || self.changes_fenced && !matches!(work, Work::Read | Work::Flush)
    }

    /// Whether any that waits may be a send that the peer has matched.
    pub fn may_have_matched(&self) -> bool {
        self.lists[StageList::Waiting as usize].len > self.answers_due
    }

    /// Makes the next operation wait for the long reads, if there are any.
    pub(super) fn fence(&mut self) {
        self.fenced = self.has_long_reads();
    }

    /// Keeps what follows from changing what a short read gets, though it travels in a list and so is served late.
    pub(super) fn fence_changes(&mut self) {
        self.changes_fenced = self.has_long_reads();
    }

    /// Notes that a short read has become a list.
    pub(super) fn add_long_read(&mut self) {
        self.long_reads += 1;
    }

    #[inline]
    pub(super) fn take_fence(&mut self, work: Work) -> bool {
        let fenced = self.is_fenced_for(work);
        (self.fenced, self.changes_fenced) = (false, self.changes_fenced && !fenced);
        fenced
    }

    pub(super) fn add_copied(&mut self, bytes: usize) {
        self.copied += bytes;
    }

    /// Queues a new operation, in the slot that was reserved.
    #[inline(always)]
    pub(super) fn append<T>(&mut self, operations: &mut Operations<T>, operation: Operation<T>) -> OperationId {
        self.long_reads += u32::from(operation.is_long_read());
        operations.append(&mut self.lists[StageList::Queue as usize], operation)
    }

    /// The one way in which an operation changes its stage.
    #[inline]
    #[track_caller]
    pub(super) fn set_stage<T>(&mut self, operations: &mut Operations<T>, id: OperationId, stage: Stage) {
        let operation = &mut operations[id];
        let (from, to) = (StageList::of(operation.stage()), StageList::of(stage));
        self.answers_due -= u32::from(operation.answer_is_due());
        operation.stage.enter(stage);
        self.answers_due += u32::from(operation.answer_is_due());
        if from != to {
            self.joined -= if from == StageList::Queue { operation.joined() } else { 0 };
            operations.unlink(&mut self.lists[from as usize], id);
            operations.push(&mut self.lists[to as usize], id);
        }
    }

    /// Takes the newest operation back from the NICs, to the front of the queue.
    pub(super) fn requeue<T>(&mut self, operations: &mut Operations<T>, id: OperationId) {
        operations[id].stage.enter(Stage::Queued);
        self.joined += operations[id].joined();
        operations.unlink(&mut self.lists[StageList::OneSided as usize], id);
        operations.push_front(&mut self.lists[StageList::Queue as usize], id);
    }

    /// Drops an operation.
    #[inline]
    pub(super) fn remove<T>(&mut self, operations: &mut Operations<T>, id: OperationId) {
        let operation = &operations[id];
        self.answers_due -= u32::from(operation.answer_is_due());
        self.long_reads -= u32::from(operation.is_long_read());
        self.fenced &= self.has_long_reads();
        self.changes_fenced &= self.has_long_reads();
        self.copied -= operation.copied;
        let stage = operation.stage();
        self.joined -= if StageList::of(stage) == StageList::Queue { operation.joined() } else { 0 };
        if stage == Stage::Queued && operation.fence != Fence::None && self.has_long_reads() {
            self.pass_fence_on(operations, id);
        }
        operations.unlink(&mut self.lists[StageList::of(stage) as usize], id);
        operations.discard(id);
    }

    /// An operation that fails or is cancelled before it starts must not take its fence with it.
    #[cold]
    fn pass_fence_on<T>(&mut self, operations: &mut Operations<T>, id: OperationId) {
        match operations.get_mut(operations.after(&self.queued(), id)) {
            Some(next) if next.fence == Fence::None => next.fence = Fence::Answers,
            Some(_) => {}
            None => self.fenced = true,
        }
    }

    /// Takes over the operations of another name for `link`, none of which has started.
    pub(super) fn absorb<T>(&mut self, operations: &mut Operations<T>, mut other: Self, link: LinkId) {
        for id in operations.ids(other.queued()) {
            operations.unlink(&mut other.lists[StageList::Queue as usize], id);
            operations.push(&mut self.lists[StageList::Queue as usize], id);
            operations[id].link = link;
        }
        self.copied += other.copied;
        self.joined += other.joined;
        self.long_reads += other.long_reads;
        self.fenced |= other.fenced;
        self.changes_fenced |= other.changes_fenced;
    }

    /// All of them, oldest first.
    pub(super) fn ids<T>(&self, operations: &Operations<T>) -> Vec<OperationId> {
        self.lists.iter().rev().flat_map(|&list| operations.walk(list)).map(|(id, _)| id).collect()
    }

    /// Checks lists and counts, and returns the number of operations.
    pub(super) fn check<T>(&self, operations: &Operations<T>, link: LinkId) -> usize {
        let (mut copied, mut long_reads, mut answers_due) = (0, 0, 0);
        for (index, &list) in self.lists.iter().enumerate() {
            assert_eq!(operations.walk(list).count(), list.len as usize, "the length of a list");
            for (id, operation) in operations.walk(list) {
                assert!(
                    StageList::of(operation.stage()) as usize == index && operation.link == link,
                    "an operation is in the wrong list"
                );
                let started = matches!(operation.stage(), Stage::Started | Stage::Offered);
                assert!(!started || id == list.first, "an operation has started out of turn");
                copied += operation.copied;
                long_reads += u32::from(operation.is_long_read());
                answers_due += u32::from(operation.answer_is_due());
            }
        }
        assert_eq!((self.copied, self.long_reads, self.answers_due), (copied, long_reads, answers_due));
        assert_eq!(self.joined, operations.walk(self.queued()).map(|(_, it)| it.joined()).sum());
        assert!(!self.is_fenced() || self.has_long_reads(), "a fence waits for nothing");
        self.lists.iter().map(|list| list.len as usize).sum()
    }
}
