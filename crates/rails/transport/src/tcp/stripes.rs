//! Deals a rail's stream out to its sockets. Each takes the next piece when its kernel has room, so each runs full.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use selvedge_wire::replay::{Replay, WINDOW};

use super::load::{Fitness, PIECE_MIN, Sample};
use super::subflow::{self, Stage, Subflow};

/// How often the kernel is asked what has arrived.
const LOOK_EVERY: Duration = Duration::from_micros(200);
/// A piece is overdue after this and four round trips. An acknowledgement may be delayed by 40 ms.
const PATIENCE: Duration = Duration::from_millis(100);
/// A socket that is this many times slower than another holds a transfer up by more than it carries.
const TOO_SLOW: f64 = 16.0;
/// The most pieces that a socket takes in one call, so that arrivals get their turn.
const PASSES: usize = 8;
/// Only the first socket may run further than this ahead of the peer's worker, as it may have before there were others.
const REACH: u64 = WINDOW + WINDOW / 2;

pub struct Stripes {
    /// The pieces that a lost or late socket has given up: their ends, by their starts.
    again: BTreeMap<u64, u64>,
    last_look: Instant,
    /// What all sockets together have carried.
    pub carried: Sample,
}

impl Stripes {
    pub(super) fn new(first: &mut Subflow, replay: &mut Replay, now: Instant) -> Self {
        replay.advance_to(first.sending().end);
        first.load.restart(first.written, first.stream.unacknowledged());
        first.load.give(replay.confirmed()..replay.taken(), first.committed(), now);
        let stripes = Self { again: BTreeMap::new(), last_look: now, carried: Sample::default() };
        choose(std::slice::from_mut(first), now);
        stripes
    }

    pub(super) fn holds_pieces(&self) -> bool {
        !self.again.is_empty()
    }

    /// Has others carry these pieces.
    pub(super) fn take_back(&mut self, pieces: impl Iterator<Item = Range<u64>>) {
        for piece in pieces {
            let end = self.again.entry(piece.start).or_default();
            *end = piece.end.max(*end);
        }
    }

    /// What no socket has been given, or has to be given again, from its lowest byte up to a gap.
    fn waiting(&mut self, replay: &Replay) -> Range<u64> {
        while let Some(first) = self.again.first_entry() {
            let piece = replay.confirmed().max(*first.key())..*first.get();
            if !piece.is_empty() {
                return piece;
            }
            first.remove();
        }
        replay.taken()..replay.stream_len()
    }

    /// Starts the next piece on a socket, and says whether there was one and the socket took it.
    fn give(&mut self, subflow: &mut Subflow, is_first: bool, replay: &mut Replay, now: Instant) -> bool {
        let (waiting, len) = (self.waiting(replay), subflow.load.piece() as u64);
        // A crumb would cost as much as a piece.
        let end = if waiting.end - waiting.start <= len + len / 4 { waiting.end } else { waiting.start + len };
        let may_take = is_first || end <= replay.confirmed() + REACH;
        if !(may_take && waiting.start < end && subflow.start(replay, waiting.start..end)) {
            return false;
        }
        subflow.load.give(waiting.start..end, subflow.committed(), now);
        match self.again.pop_first() {
            Some(_) => self.take_back((end < waiting.end).then_some(end..waiting.end).into_iter()),
            None => replay.advance_to(end),
        }
        true
    }

    /// Says whether a kernel took anything.
    pub(super) fn write(&mut self, subflows: &mut [Subflow], replay: &mut Replay, now: Instant) -> bool {
        self.look(subflows, replay, now);
        let waiting = self.waiting(replay);
        let is_free = |it: &Subflow| it.is_between_pieces() && !it.load.is_full;
        // Short messages keep to one socket, and need not ask the kernel for room.
        let mut any = waiting.end - waiting.start < PIECE_MIN as u64
            && subflows
                .iter()
                .position(|it| it.load.takes_pieces)
                .is_some_and(|at| is_free(&subflows[at]) && self.give(&mut subflows[at], at == 0, replay, now));
        for _ in 0..PASSES {
            if !self.pass(subflows, replay, now) {
                break;
            }
            any = true;
        }
        any
    }

    /// Gives each socket that has room one piece, the fastest first.
    fn pass(&mut self, subflows: &mut [Subflow], replay: &mut Replay, now: Instant) -> bool {
        let has_more = !self.waiting(replay).is_empty();
        if !subflows.iter().any(|it| wants_room(it, has_more)) {
            return false;
        }
        let mut ready = subflow::ready(subflows, PollFlags::OUT, |it| wants_room(it, has_more));
        subflows.iter_mut().for_each(|it| it.load.is_full = wants_room(it, has_more));
        ready.sort_unstable_by_key(|&at| (std::cmp::Reverse(subflows[at].load.piece()), at));
        let mut any = false;
        for at in ready {
            let subflow = &mut subflows[at];
            subflow.load.is_full = false;
            any |= if subflow.is_between_pieces() {
                self.give(subflow, at == 0, replay, now)
            } else {
                subflow.write(replay)
            };
        }
        any
    }

    /// Measures the sockets, and takes the pieces of those that do not keep up. It does nothing if it just has.
    pub(super) fn look(&mut self, subflows: &mut [Subflow], replay: &Replay, now: Instant) {
        let interval = now - self.last_look;
        if interval < LOOK_EVERY {
            return;
        }
        self.last_look = now;
        // A socket that is late holds its bytes for as long as its link is down.
        let totals = |subflows: &[Subflow]| {
            let working = subflows.iter().filter(|it| it.load.fitness(now) != Fitness::Late);
            (
                subflows.iter().map(|it| it.load.acknowledged()).sum::<u64>(),
                working.map(|it| it.load.backlog()).sum::<u64>(),
            )
        };
        let (acknowledged, backlog) = totals(subflows);
        for at in 0..subflows.len() {
            let Subflow { load, stream, written, .. } = &mut subflows[at];
            load.confirm(replay.confirmed());
            let lacking = if load.acknowledged() < *written { stream.unacknowledged() } else { 0 };
            if let Some(rate) = load.observe(*written, lacking, interval) {
                self.judge(subflows, at, rate, now);
            }
        }
        let (gained, left) = (totals(subflows).0 - acknowledged, totals(subflows).1);
        // After a long interval with nothing left, there is no telling when the sockets ran dry.
        if backlog.max(gained) >= PIECE_MIN as u64 && (left >= PIECE_MIN as u64 || interval <= 5 * LOOK_EVERY) {
            self.carried.add(gained, interval);
        }
        self.take_overdue(subflows, now);
        choose(subflows, now);
    }

    fn judge(&self, subflows: &mut [Subflow], at: usize, rate: f64, now: Instant) {
        let others = subflows.iter().enumerate().filter(|&(other, it)| other != at && it.load.takes_pieces);
        // One that has never been seen busy is at least as fast as all have been together.
        let best = others.map(|(_, it)| it.load.rate().unwrap_or(self.carried.rate())).fold(0.0, f64::max);
        if rate * TOO_SLOW < best {
            subflows[at].load.rest(now);
        }
    }

    /// If all are held up, the cause is the peer, and no other socket would do better.
    fn take_overdue(&mut self, subflows: &mut [Subflow], now: Instant) {
        let keeps_up = |it: &Subflow| {
            it.stage == Stage::Open && it.load.fitness(now) != Fitness::Late && it.load.waiting_for(now) < PATIENCE / 2
        };
        if subflows.iter().any(keeps_up) {
            for Subflow { load, stream, .. } in subflows {
                let waiting_for = load.waiting_for(now);
                if waiting_for > PATIENCE && waiting_for > PATIENCE + 4 * stream.round_trip() {
                    self.take_back(load.give_up_overdue(now));
                }
            }
        }
    }
}

/// Whether a socket has something to write, if `has_more` pieces wait.
pub(super) fn wants_room(subflow: &Subflow, has_more: bool) -> bool {
    !matches!(subflow.stage, Stage::Lost(_)) && (!subflow.is_between_pieces() || has_more && subflow.load.takes_pieces)
}

/// Picks the sockets that take pieces, and has each kernel ask for the next when it is down to one.
pub(super) fn choose(subflows: &mut [Subflow], now: Instant) {
    let fitness = |it: &Subflow| (it.stage == Stage::Open).then(|| it.load.fitness(now));
    let best = subflows.iter().filter_map(fitness).min();
    for subflow in subflows {
        subflow.load.takes_pieces = best.is_some() && fitness(subflow) == best;
        let wanted = 2 * subflow.load.piece();
        if wanted.abs_diff(subflow.load.unsent_max) > wanted / 4 {
            subflow.load.unsent_max = wanted;
            subflow.stream.limit_unsent(Some(wanted));
        }
    }
}
