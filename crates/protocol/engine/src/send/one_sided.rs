//! Writes and reads that our NICs make in the peer's regions, whatever the peer is doing.
//!
//! They start and end in their order, and many are under way. One waits for those before it if it meets their bytes,
//! follows a fence, or writes a word, which may be a flag. Requests that go as frames wait for them all.

use selvedge_domain::{Rights, WORD_MAX};
use selvedge_wire::{Copying, LinkId, Outbox, Purpose, Span};

use crate::frame::{BatchPart, Listing};
use crate::ids::OperationId;
use crate::remote::reach::Reach;
use crate::send::operation::{Fence, Gathering, Operation, Request, Route, Stage};
use crate::send::pump::Step;
use crate::{Engine, Face, RemoteRange, Work};

/// The most that one link has under way, and the bytes beyond which a third waits.
const WINDOW: u32 = 64;
const WINDOW_BYTES: usize = 16 << 20;

fn end(range: &RemoteRange) -> u64 {
    range.address + range.len as u64
}

/// Whether two sorted lists may name the same byte. Regions with different keys may lie over each other.
fn meet(mut these: &[RemoteRange], mut those: &[RemoteRange]) -> bool {
    let key = these[0].key;
    if [&these[these.len() - 1], &those[0], &those[those.len() - 1]].iter().any(|range| range.key != key) {
        return true;
    }
    while let ([this, after_this @ ..], [that, after_that @ ..]) = (these, those) {
        if end(this) <= that.address {
            these = after_this;
        } else if end(that) <= this.address {
            those = after_that;
        } else {
            return true;
        }
    }
    false
}

/// Whether a sorted list of writes has a word, which may be a flag, or names a byte twice, even by two keys.
fn needs_order(ranges: &[RemoteRange], reach: &Reach) -> bool {
    let clash = |pair: &[RemoteRange]| end(&pair[0]) > pair[1].address || pair.iter().any(|it| it.len <= WORD_MAX);
    if ranges[0].key == ranges[ranges.len() - 1].key {
        return ranges.windows(2).any(clash);
    }
    let Some(mut located) = ranges.iter().map(|&range| reach.locate(range)).collect::<Option<Vec<_>>>() else {
        return true;
    };
    located.sort_unstable_by_key(|range| range.address);
    located.windows(2).any(clash)
}

impl<T> Operation<T> {
    fn rights(&self) -> Rights {
        if self.work() == Work::Write { Rights::WRITE } else { Rights::READ }
    }

    fn has_notice(&self) -> bool {
        let of_batch = |listing| matches!(listing, Listing::Part(BatchPart { notice: Some(_), .. }));
        matches!(self.request, Request::OpenWrite { notice: Some(_), .. })
            || self.list.as_ref().is_some_and(|list| of_batch(list.listing))
    }

    /// Its ranges, if it is a write or read and the NICs have keys to them all.
    fn reachable_ranges(&self, reach: &Reach) -> Option<Vec<RemoteRange>> {
        let lone = matches!(self.work(), Work::Write | Work::Read).then(|| self.place())??.range(self.wanted());
        let ranges = self.list.as_ref().map_or(std::slice::from_ref(&lone), |list| &list.ranges);
        let is_reached = |&range: &RemoteRange| reach.find(range, self.rights()).is_some();
        (self.wanted() > 0 && ranges.iter().all(is_reached)).then(|| ranges.to_vec())
    }

    /// Pairs the ranges with its buffer, unless a NIC cannot reach that.
    fn spans<'a>(&self, ranges: &[RemoteRange], reach: &'a Reach) -> Option<Vec<Span<'a>>> {
        let (mut extents, mut spans) = (self.buffer.as_extents(self.wanted())?.into_iter(), Vec::new());
        let mut extent = extents.next()?;
        for &range in ranges {
            let ((keys, mut offset), mut left) = (reach.find(range, self.rights())?, range.len);
            while left > 0 {
                if extent.len == 0 {
                    extent = extents.next()?;
                }
                let local = extent.take(left);
                spans.push(Span { local, keys, offset });
                (offset, left) = (offset + local.len as u64, left - local.len);
            }
        }
        Some(spans)
    }

    fn must_follow(&self, ranges: &[RemoteRange], earlier: &Self) -> bool {
        let Some(moving) = earlier.route.nic_ranges() else { return false };
        let [writes, wrote] = [self, earlier].map(Self::sends_buffer);
        let is_flag = writes && wrote && self.wanted() <= WORD_MAX;
        self.fences != earlier.fences || is_flag || (writes || wrote) && meet(ranges, moving)
    }
}

impl<F: Face> Engine<F> {
    /// Deals with the operation that is first in the queue, unless it is to go as frames now.
    #[cold]
    pub(super) fn start_one_sided(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Option<Step> {
        let (peer, operation) = (&self.peers[link], &self.sender.operations[id]);
        let (is_busy, reach) = (peer.sends.has_one_sided(), peer.link.reach.as_deref());
        if operation.route.is_placed() {
            // Its end tells that earlier accesses are done, and those that failed on a NIC have gone again as frames.
            let waits = !(operation.has_notice() || peer.link.has_served_frames() || peer.link.is_closing());
            let step = if waits { self.await_frames(out, link, id) } else { None };
            return step.or_else(|| Some(self.end_placed(out, link, id)));
        }
        let reach = reach.filter(|_| operation.route.is_open() && !peer.link.is_closing());
        if let Some(ranges) = reach.and_then(|reach| operation.reachable_ranges(reach)) {
            if peer.link.has_served_frames() {
                return self.hand_to_nics(out, link, id, ranges).or(is_busy.then_some(Step::Idle));
            }
            // A short one is quicker as a frame than after a round trip.
            if operation.wanted() >= peer.limits().direct && !is_busy {
                return self.await_frames(out, link, id);
            }
        }
        if is_busy {
            return Some(Step::Idle);
        }
        // A flush needs nothing of a peer that only NICs have reached since it last answered.
        let is_answered = reach.is_some_and(Reach::knows_any) && peer.link.is_confirmed() && !peer.sends.has_waiting();
        (operation.work() == Work::Flush && is_answered).then(|| {
            self.on_ping_answered(link, id, Ok(()), 0);
            Step::Moved
        })
    }

    fn await_frames(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Option<Step> {
        if self.peers[link].sends.has_answers_due() {
            return Some(Step::Idle);
        }
        let probed = match self.sender.operations[id].route {
            Route::Open => Route::Probed,
            Route::Placed => Route::PlacedAndProbed,
            _ => return None,
        };
        let step = self.send_probe(out, link);
        if step == Step::Moved {
            self.sender.operations[id].route = probed;
        }
        Some(step)
    }

    fn hand_to_nics(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        id: OperationId,
        mut ranges: Vec<RemoteRange>,
    ) -> Option<Step> {
        let (peer, operations) = (&self.peers[link], &self.sender.operations);
        let (operation, under_way) = (&operations[id], peer.sends.one_sided());
        let bytes = || operations.walk(under_way).map(|(_, it)| it.wanted()).sum::<usize>();
        let has_failed = operations.walk(under_way).next().is_some_and(|(_, it)| it.route.outcome() == Some(false));
        if has_failed || under_way.len >= WINDOW || under_way.len >= 2 && bytes() >= WINDOW_BYTES {
            return Some(Step::Idle);
        }
        let reach = peer.link.reach.as_ref()?;
        let (writes, spans) = (operation.sends_buffer(), operation.spans(&ranges, reach));
        ranges.sort_unstable_by_key(|range| (range.key, range.address));
        // Frames keep the order within a list.
        let transfer = spans.filter(|_| !(writes && needs_order(&ranges, reach))).and_then(|spans| {
            let waits = operations.walk(under_way).any(|(_, earlier)| operation.must_follow(&ranges, earlier));
            let (purpose, handle) = (Purpose::Access { waits }, operation.buffer.registration());
            // SAFETY: the operation keeps its buffer until the transfer has an outcome, or it revokes the link.
            unsafe { out.start_transfer(link, Copying { purpose, writes, handle, spans: &spans }) }
        });
        let operation = &mut self.sender.operations[id];
        operation.gathering = Gathering::CLOSED;
        let Some(transfer) = transfer else {
            operation.route = Route::Frames;
            return None;
        };
        (operation.route, operation.fence) = (Route::by_nic(transfer, ranges), Fence::None);
        self.sender.unrung += operation.wanted();
        self.set_stage(id, Stage::OneSided);
        Some(Step::Moved)
    }

    /// Ends the oldest ones that are done. After a failure the rest go back to the queue. Returns whether any moved.
    #[cold]
    pub(crate) fn retire_one_sided(&mut self, link: LinkId) -> bool {
        let mut any = false;
        loop {
            let under_way = self.peers[link].sends.one_sided();
            let Some((id, oldest)) = self.sender.operations.walk(under_way).next() else { return any };
            match oldest.route.outcome() {
                Some(true) if !oldest.has_notice() => self.finish(id, Ok(())),
                Some(false) if self.sender.operations.walk(under_way).all(|(_, it)| it.route.outcome().is_some()) => {
                    self.requeue_one_sided(link);
                }
                _ => return any,
            }
            any = true;
        }
    }

    /// Sends the notice of the oldest, if that is all that it waits for.
    #[cold]
    pub(super) fn notify_one_sided(&mut self, out: &mut impl Outbox, link: LinkId) -> Option<Step> {
        let (id, oldest) = self.sender.operations.walk(self.peers[link].sends.one_sided()).next()?;
        (oldest.route.outcome() == Some(true)).then(|| self.end_placed(out, link, id))
    }

    fn end_placed(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Step {
        let (credit, operation) = (&mut self.peers[link].link.send_credit, &mut self.sender.operations[id]);
        if !operation.has_notice() {
            self.finish(id, Ok(()));
            return Step::Moved;
        } else if !credit.has_frames() {
            return Step::Idle;
        } else if !operation.first_frame(id).placed().put(out, link, operation.short_body()) {
            return Step::Blocked;
        }
        credit.spend(0);
        (operation.route, operation.requests) = (Route::Placed, credit.requests());
        operation.cursor.seek(operation.wanted());
        if operation.stage() == Stage::Queued {
            self.set_stage(id, Stage::Started);
        }
        self.all_sent(id);
        Step::Moved
    }

    /// Puts them all back at the front of the queue. The link has ended their transfers.
    pub(crate) fn requeue_one_sided(&mut self, link: LinkId) {
        let peer = &mut self.peers[link];
        for id in self.sender.operations.ids(peer.sends.one_sided()).into_iter().rev() {
            let operation = &mut self.sender.operations[id];
            let route = std::mem::replace(&mut operation.route, Route::Frames);
            let Some(ranges) = route.nic_ranges() else { continue };
            if route.outcome() == Some(true) {
                operation.route = Route::Placed;
            } else if let Some(reach) = &mut peer.link.reach {
                // The region may have been closed, and its key given to another.
                for range in ranges {
                    reach.forget(range.key);
                }
            }
            peer.sends.requeue(&mut self.sender.operations, id);
            self.work.mark_dirty(link);
        }
    }
}
