//! One transfer, which is cut into pieces as lanes have room.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use selvedge_domain::{Extent, NicPin, Place, Registration};
use selvedge_wire::{Completer, Copying, Keys, Purpose};

use super::lane::{Flight, Lane, Part, Via};
use super::lanes::{Choice, Lanes, Route};
use super::queues::CopyQueues;
use crate::device::PACKET_MAX;
use crate::limits::Worth;
use crate::memory::{Access, NicId, Span};
use crate::pins::{Pin, Wanted};

/// From this size a transfer uses every NIC that suits its memory.
pub const STRIPES_FROM: usize = 1 << 20;
const STRIPE: usize = 256 << 10;
/// Memory that cannot stay pinned is registered in pieces of this size, each while those before it travel.
const UNKEPT_PIECE: usize = 1 << 20;
const UNKEPT_AHEAD: usize = 4 * UNKEPT_PIECE;
/// A write up to this size is quicker to copy than to look up, and may then fit in its request.
const SHORT: usize = 256;
/// How many lanes may break under a job before it is left to frames.
const BREAKS_MAX: u32 = 3;

/// Ends a pin that others may share, if a region is closed while a job uses the pin for it.
struct Tie(Arc<Pin>);

impl NicPin for Tie {
    fn end(&self) {
        self.0.end();
    }
}

/// How the next piece is reached, and how long it may be.
struct Way {
    via: Via,
    longest: usize,
    has_registered: bool,
}

/// Why a job stops cutting pieces.
pub enum Stop {
    /// It has none left.
    Cut,
    Wait,
    /// A lane should be rung before the next registration.
    Ring,
}

pub struct Job {
    pub completer: Completer,
    pub purpose: Purpose,
    handle: Option<Registration>,
    keys: Vec<Keys>,
    /// Our memory, with neighbouring spans joined. Each is pinned whole, so that a later job finds the same pin.
    runs: Vec<Extent>,
    parts: VecDeque<Part>,
    writes: bool,
    stripes: bool,
    route: Option<(u32, Place, Route)>,
    /// For each NIC, the last run that was looked up and its pin.
    pins: Vec<(NicId, u32, Option<Arc<Pin>>)>,
    ties: Vec<Arc<Tie>>,
    /// Which of its keys have been found closed.
    closed: Vec<u32>,
    pub in_flight: usize,
    breaks: u32,
    has_begun: bool,
    pub has_failed: bool,
}

impl Job {
    pub fn new(copying: Copying, completer: Completer) -> Self {
        let Copying { purpose, writes, handle, spans } = copying;
        let (mut keys, mut runs) = (Vec::<Keys>::new(), Vec::<Extent>::new());
        let part = |span: &selvedge_wire::Span| {
            if keys.last() != Some(span.keys) {
                keys.push(*span.keys);
            }
            match runs.last_mut() {
                Some(run) if run.place == span.local.place && run.start + run.len == span.local.start => {
                    run.len += span.local.len
                }
                _ => runs.push(span.local),
            }
            Part {
                local: span.local,
                writes,
                is_answered: false,
                run: runs.len() as u32 - 1,
                keys: keys.len() as u32 - 1,
                offset: span.offset,
            }
        };
        let parts = spans.iter().map(part).collect();
        let stripes = runs.iter().map(|run| run.len).sum::<usize>() >= STRIPES_FROM;
        Self {
            completer,
            purpose,
            handle: handle.cloned(),
            keys,
            runs,
            parts,
            writes,
            stripes,
            route: None,
            pins: Vec::new(),
            ties: Vec::new(),
            closed: Vec::new(),
            in_flight: 0,
            breaks: 0,
            has_begun: false,
            has_failed: false,
        }
    }

    pub fn is_cut(&self) -> bool {
        self.parts.is_empty()
    }

    /// Moves no more bytes. What it has written is still settled, or that could land on top of a later write.
    pub fn fail(&mut self) {
        self.has_failed = true;
        self.parts.retain(|part| part.is_answered);
    }

    /// Cuts no more pieces. It ends when those in flight have.
    pub fn abandon(&mut self) {
        self.has_failed = true;
        self.parts.clear();
    }

    /// Whether it is a write of which the peer may have seen a part, so that failing it would store that part twice.
    pub fn is_writing(&self) -> bool {
        self.writes && self.has_begun && matches!(self.purpose, Purpose::Access { .. }) && !self.completer.has_ended()
    }

    /// Takes back a piece whose lane has broken.
    pub fn take_back(&mut self, part: Part) {
        if part.is_answered && self.closed.contains(&part.keys) {
            return;
        }
        self.parts.push_front(part);
        self.route = None;
        if self.breaks >= BREAKS_MAX {
            self.abandon();
        } else if self.has_failed {
            self.fail();
        }
    }

    /// Notes that the region of an answered write has been closed, so that no other write to it can be settled.
    pub fn note_closed(&mut self, part: Part) {
        self.closed.push(part.keys);
        self.parts.retain(|other| !(other.is_answered && other.keys == part.keys));
    }

    pub fn note_break(&mut self) {
        self.breaks += 1;
    }

    /// Gives lanes what they have room for.
    ///
    /// # Safety
    /// The job's memory must still be its own.
    pub unsafe fn cut(&mut self, id: u64, lanes: &mut Lanes, queues: &mut CopyQueues, worth: Worth) -> Stop {
        while let Some(&(mut rest)) = self.parts.front() {
            let (keys, place) = (&self.keys[rest.keys as usize], rest.local.place);
            self.route.take_if(|(known, at, _)| (*known, *at) != (rest.keys, place));
            let (.., route) = self.route.get_or_insert_with(|| (rest.keys, place, lanes.route(queues, place, keys)));
            let stripes = self.stripes && route.len() > 1;
            let lane = match lanes.choose(queues, route, stripes) {
                Choice::Lane(index) => &mut lanes.all[index],
                Choice::Wait => return Stop::Wait,
                Choice::Nothing => break,
            };
            let Some(&key) = keys.all().iter().find(|key| key.port == lane.theirs) else { break };
            let longest = if rest.writes { lanes.home.write } else { lanes.home.read };
            let longest = longest.min(if stripes { STRIPE } else { usize::MAX });
            // SAFETY: the caller's promise.
            let Way { via, longest, has_registered } = match unsafe { self.way_to(rest, longest, lane, queues, worth) }
            {
                Poll::Ready(Some(way)) => way,
                Poll::Ready(None) => break,
                Poll::Pending => return Stop::Wait,
            };
            let (nic_queues, part) = (queues.get(lane.ours), Part { local: rest.local.take(longest), ..rest });
            if let (Via::Slot(slot), true) = (&via, part.writes) {
                // SAFETY: the caller's promise, and the memory is the host's.
                let bytes = unsafe { std::slice::from_raw_parts(part.local.pointer(), part.local.len) };
                nic_queues.pool.bytes(*slot)[..bytes.len()].copy_from_slice(bytes);
            }
            rest.offset += part.local.len as u64;
            self.parts[0] = rest;
            self.parts.pop_front_if(|rest| rest.local.len == 0);
            self.in_flight += 1;
            self.has_begun = true;
            let remote =
                Span { address: key.address.wrapping_add(part.offset), len: part.local.len as u32, key: key.key };
            let flight =
                Flight { job: id, part, via, is_relaxed: part.writes && !part.is_answered && key.relaxed != 0 };
            lane.add(nic_queues, flight, remote, self.is_cut() || part.local.len >= STRIPE / 4);
            if has_registered && !self.is_cut() {
                return Stop::Ring;
            }
        }
        if !self.is_cut() {
            self.abandon();
        }
        Stop::Cut
    }

    /// How a lane's NIC can reach the start of `part`, if it can.
    ///
    /// # Safety
    /// As [`cut`](Self::cut).
    unsafe fn way_to(
        &mut self,
        part: Part,
        longest: usize,
        lane: &Lane,
        queues: &mut CopyQueues,
        worth: Worth,
    ) -> Poll<Option<Way>> {
        let way = |via, longest, has_registered| Poll::Ready(Some(Way { via, longest, has_registered }));
        if part.is_answered {
            return way(Via::Nothing, usize::MAX, false);
        }
        let may_copy = part.local.place.is_host() && !matches!(self.purpose, Purpose::Serving(_));
        if !(may_copy && part.writes && part.local.len <= SHORT) {
            // SAFETY: the caller's promise.
            if let Some(pin) = unsafe { self.kept_pin(queues, lane.ours, part, worth) } {
                return way(Via::Pin(pin), longest, false);
            } else if !may_copy || part.local.len >= worth.once {
                if lane.bytes >= UNKEPT_AHEAD {
                    return Poll::Pending;
                }
                let longest = longest.min(UNKEPT_PIECE);
                let wanted = self.wanted(lane.ours, { part.local }.take(longest), part.writes);
                // SAFETY: the caller's promise.
                if let Some(pin) = unsafe { queues.nics.pins.once(wanted) }.filter(|pin| self.tie(pin)) {
                    return way(Via::Pin(pin), longest, true);
                }
            }
        }
        let pool = &mut queues.get(lane.ours).pool;
        if !may_copy {
            Poll::Ready(None)
        } else if pool.has_plenty() && pool.reserve(1) {
            way(Via::Slot(pool.take().expect("the slot was reserved")), longest.min(PACKET_MAX / 4096 * 4096), false)
        } else {
            Poll::Pending
        }
    }

    fn wanted(&self, nic: NicId, memory: Extent, writes: bool) -> Wanted<'_> {
        Wanted { nic, memory, access: if writes { Access::Send } else { Access::Fill }, handle: self.handle.as_ref() }
    }

    unsafe fn kept_pin(&mut self, queues: &CopyQueues, nic: NicId, part: Part, worth: Worth) -> Option<Arc<Pin>> {
        let run = self.runs[part.run as usize];
        if let Some(at) = self.pins.iter().position(|(known, ..)| *known == nic) {
            match &self.pins[at] {
                (_, _, Some(pin)) if pin.covers(run) => return Some(pin.clone()),
                (_, asked, None) if *asked == part.run => return None,
                _ => drop(self.pins.swap_remove(at)),
            }
        }
        // SAFETY: the caller's promise.
        let pin =
            unsafe { queues.nics.pins.kept(self.wanted(nic, run, part.writes), worth) }.filter(|pin| self.tie(pin));
        self.pins.push((nic, part.run, pin.clone()));
        pin
    }

    /// Whether the pin may be used: one for a region must end with that.
    fn tie(&mut self, pin: &Arc<Pin>) -> bool {
        let (Purpose::Serving(_), Some(handle)) = (self.purpose, &self.handle) else { return true };
        let tie = Arc::new(Tie(pin.clone()));
        // A pin that only its tie holds has served its piece.
        self.ties.retain(|tie| Arc::strong_count(&tie.0) > 1);
        self.ties.push(tie.clone());
        handle.keep(Arc::<Tie>::downgrade(&tie))
    }

    /// Gives the engine the outcome, and lets go of the memory.
    pub fn end(&mut self) {
        (self.handle, self.pins, self.ties) = Default::default();
        self.completer.end(!self.has_failed && (self.writes || Extent::flush_nic_writes(&self.runs).is_ok()));
    }
}
