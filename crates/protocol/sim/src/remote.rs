//! Writes, reads and atomics. Each name has a window of its own, so its operations apply in their order.

use std::ops::Range;

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Atomic, AtomicOp, Datatype, Extent, Region, Rights};
use selvedge_engine::{Access, AtomicRequest, Batch, Completion, How, Level, Posted, Remote, RemoteRange};

use crate::coverage::Seen;
use crate::memory::{Block, Lent, lend, text};
use crate::recorder::Token;
use crate::scenario::Dice;
use crate::world::World;

const BASE: u64 = 0x1000;
/// A longer read may see the writes that follow it.
const ORDERED_READ: usize = 4096;

pub struct Window {
    pub name: usize,
    pub worker: usize,
    pub block: Block,
    /// What the block holds once every accepted operation is served.
    pub shadow: Vec<u8>,
    /// False once a write may have been lost or cut short.
    pub trusted: bool,
    pub closed: bool,
    /// The last request that changes it.
    pub last_change: Option<usize>,
}

pub struct Request {
    pub window: usize,
    pub kind: Seen,
    range: Range<usize>,
    pub block: Option<Block>,
    /// Whether it was ended early.
    pub aborted: bool,
    /// Whether a fence has come since, so that later changes cannot reach what it reads.
    pub fenced: bool,
    /// What a read or atomic must fetch.
    fetches: Option<Vec<u8>>,
    /// Whether its success means that the target has served it.
    confirmed: bool,
    /// The error that it was made to get.
    pub mistake: Option<Error>,
    pub faulty: bool,
    /// Whether the target is yet to be told of it.
    pub notice_due: bool,
    pub outcome: Option<Result<()>>,
}

impl World {
    /// The window that a name uses now. A closed or doubtful one is replaced.
    fn window_of(&mut self, name: usize) -> Option<usize> {
        let current = self.names[name].window.filter(|&it| self.windows[it].trusted && !self.windows[it].closed);
        if current.is_some() {
            return current;
        }
        let target = self.names[name].only.or_else(|| self.occupant(self.names[name].slot))?;
        let (worker, number) = (self.endpoints[target].worker, self.windows.len());
        let shadow = text(&mut self.rng, self.scenario.longest + 64).to_vec();
        let block = self.arena.holding(&shadow);
        let cut = if self.rng.percent(self.scenario.vectors) { self.rng.usize(..block.len()) & !7 } else { 0 };
        let memory =
            [block.part(0, cut), block.part(cut, block.len() - cut)].map(|it| Extent::host(it.start(), it.len()));
        let region =
            Region { memory: memory.into(), base: BASE, rights: Rights::READ | Rights::WRITE, ..Region::default() };
        // SAFETY: the arena outlives the workers.
        unsafe { self.workers[worker].regions.register(number as u64, region) }.unwrap();
        let (closed, last_change) = Default::default();
        self.windows.push(Window { name, worker, block, shadow, trusted: true, closed, last_change });
        self.names[name].window = Some(number);
        Some(number)
    }

    pub fn close_window(&mut self, name: usize) {
        let Some(number) = self.names[name].window.take() else { return };
        trace!(self, "window {number} closes");
        self.note(Seen::RegionClosed);
        self.refused.insert(self.slots_of(name));
        let window = &mut self.windows[number];
        window.closed = true;
        let (worker, block) = (window.worker, window.block);
        self.workers[worker].regions.deregister(number as u64);
        if self.workers[worker].alive {
            // As a worker does for its domain.
            let (engine, mut out) = self.engine(worker);
            engine.abort_buffers(&mut out, |_| false);
        }
        self.arena.retire(block);
    }

    /// A request for `len` bytes at a multiple of `align`, and the place that it names, which may be wrong.
    fn draw_request(&mut self, kind: Seen, window: usize, len: usize, align: usize) -> (Request, Remote) {
        let size = self.windows[window].block.len();
        let start = self.rng.usize(..=size - len) / align * align;
        let mut remote = Remote { key: window as u64, address: BASE + start as u64, context: 0 };
        let mistaken = len > 0 && self.rng.percent(self.scenario.mistakes);
        let mistake = mistaken.then(|| self.rng.pick(&[Error::WrongKey, Error::OutOfBounds]));
        match mistake {
            Some(Error::WrongKey) => remote.key = u64::MAX - window as u64,
            Some(_) => remote.address = self.rng.pick(&[0, BASE + (size - len + 8) as u64, u64::MAX - 7]),
            None => {}
        }
        let range = start..start + len;
        (
            Request {
                aborted: false,
                fenced: false,
                window,
                kind,
                range,
                block: None,
                fetches: None,
                confirmed: false,
                mistake,
                faulty: false,
                notice_due: false,
                outcome: None,
            },
            remote,
        )
    }

    /// Options for a request that changes a window. It is fenced if a long read could see it.
    fn how_to_change(&mut self, change: &Request) -> How {
        let how = self.scenario.how(&mut self.rng);
        let could_see = |read: &Request| {
            let overlaps = read.range.start < change.range.end && change.range.start < read.range.end;
            let long = read.kind == Seen::Read && read.range.len() > ORDERED_READ;
            read.window == change.window && read.outcome.is_none() && !read.fenced && long && overlaps
        };
        How { fence: how.fence || self.requests.iter().any(could_see), ..how }
    }

    /// Posts one, or several in a row.
    pub fn in_a_run(&mut self, name: usize, post: fn(&mut Self, usize)) {
        let count = if self.rng.percent(self.scenario.gathers / 2) { self.rng.usize(2..6) } else { 1 };
        for _ in 0..count {
            post(self, name);
        }
    }

    /// The ranges into which a request is cut, if it is to be a batch. A mistake in the address could fail just some.
    fn draw_batch(&mut self, request: &Request, remote: Remote) -> Option<Vec<RemoteRange>> {
        (request.mistake != Some(Error::OutOfBounds) && self.rng.percent(self.scenario.batches)).then_some(())?;
        self.note(Seen::Batch);
        let (len, count) = (request.range.len(), self.rng.pick(&[1, 2, 5, 5, 40, 600]));
        let mut cuts: Vec<_> = (0..count).map(|_| self.rng.usize(..=len)).chain([0, len]).collect();
        cuts.sort_unstable();
        let range = |cut: &[usize]| Remote { address: remote.address + cut[0] as u64, ..remote }.range(cut[1] - cut[0]);
        Some(cuts.windows(2).map(range).collect())
    }

    pub fn write(&mut self, name: usize) {
        let Some(window) = self.window_of(name) else { return };
        let (len, number) = (self.scenario.len(&mut self.rng), self.requests.len());
        let (mut request, remote) = self.draw_request(Seen::Write, window, len, 1);
        let (how, bytes) = (self.how_to_change(&request), text(&mut self.rng, len));
        let notice = self.rng.percent(25).then_some(number as u64);
        let block = self.arena.holding(bytes);
        // SAFETY: the arena outlives the engines.
        let Lent { buffer, faulty } = unsafe { lend(block, &self.scenario, &mut self.rng) };
        (request.block, request.faulty) = (Some(block).filter(|_| !how.copy), faulty);
        (request.confirmed, request.notice_due) = (how.level > Level::Inject, notice.is_some());
        let tries = !request.confirmed && !how.fence && notice.is_none() && self.rng.bool();
        let (batch, token) = (self.draw_batch(&request, remote), Token::Request(number));

        let (channel, (engine, mut out)) = (self.names[name].channel, self.engine(self.worker_of(name)));
        let posted = match &batch {
            _ if tries && engine.try_write(&mut out, channel, remote, bytes) => Ok(Posted::Done),
            Some(ranges) => {
                engine.write_batch(&mut out, channel, Batch { ranges, context: 0 }, buffer, notice, how, token)
            }
            None => engine.write(&mut out, channel, remote, buffer, notice, how, token),
        };
        if how.copy {
            self.arena.retire(block);
        }
        self.requested(request, how, posted, Some(bytes));
    }

    pub fn read(&mut self, name: usize) {
        let Some(window) = self.window_of(name) else { return };
        let (len, how) = (self.scenario.len(&mut self.rng), self.scenario.how(&mut self.rng));
        let (mut request, remote) = self.draw_request(Seen::Read, window, len, 1);
        let (buffer, token) = (self.fetch_into(&mut request), Token::Request(self.requests.len()));
        // The parts of a group are never refused, and a mistake in the address could fail just one.
        let cut = (request.mistake.is_none() && self.rng.percent(20)).then(|| self.rng.usize(..=len));
        let how = How { queue: how.queue || cut.is_some(), ..how };
        if cut.is_some() {
            self.note(Seen::Group);
        }
        let batch = self.draw_batch(&request, remote);
        let (channel, (engine, mut out)) = (self.names[name].channel, self.engine(self.worker_of(name)));
        let posted = match cut {
            _ if let Some(ranges) = &batch => {
                engine.read_batch(&mut out, channel, Batch { ranges, context: 0 }, buffer, how, token)
            }
            None => engine.read(&mut out, channel, remote, buffer, how, token),
            Some(cut) => {
                let group = engine.open_group(token).unwrap();
                let posted = [(0, cut), (cut, len - cut)].into_iter().try_for_each(|(offset, len)| {
                    // SAFETY: the arena outlives the engines.
                    let part = unsafe { buffer.part(offset, len) };
                    let remote = Remote { address: remote.address + offset as u64, ..remote };
                    engine.read(&mut out, channel, remote, part, how, Completion::Part(group)).map(drop)
                });
                engine.close_group(group, posted)
            }
        };
        self.requested(request, how, posted, None);
    }

    fn fetch_into(&mut self, request: &mut Request) -> selvedge_domain::Buffer {
        let block = self.arena.blank(request.range.len());
        // SAFETY: the arena outlives the engines.
        let Lent { buffer, faulty } = unsafe { lend(block, &self.scenario, &mut self.rng) };
        request.fetches = Some(self.windows[request.window].shadow[request.range.clone()].to_vec());
        (request.block, request.faulty, request.confirmed) = (Some(block), faulty, true);
        buffer
    }

    pub fn atomic(&mut self, name: usize) {
        let Some(window) = self.window_of(name) else { return };
        let count = self.rng.pick(&[1, 1, 2, 30, 512]).min(self.scenario.longest / 8);
        let (mut request, remote) = self.draw_request(Seen::Atomic, window, 8 * count, 8);
        let (how, operand) = (self.how_to_change(&request), text(&mut self.rng, 8 * count));
        let before = self.windows[window].shadow[request.range.clone()].to_vec();
        let (op, compare, after) = if self.rng.bool() {
            (AtomicOp::SwapIfEqual, &before[..], operand.to_vec())
        } else {
            (AtomicOp::BitXor, &[][..], before.iter().zip(operand).map(|(old, new)| old ^ new).collect())
        };
        request.confirmed = how.level > Level::Inject;
        let result = self.rng.bool().then(|| self.fetch_into(&mut request));
        let update = AtomicRequest { atomic: Atomic { op, datatype: Datatype::U64 }, count, operand, compare, result };
        let token = Token::Request(self.requests.len());
        let (channel, (engine, mut out)) = (self.names[name].channel, self.engine(self.worker_of(name)));
        let posted = engine.atomic(&mut out, channel, remote, update, how, token);
        self.requested(request, how, posted, Some(&after));
    }

    /// Records a request that stores `change` in its range.
    fn requested(&mut self, mut request: Request, how: How, posted: Result<Posted>, change: Option<&[u8]>) {
        let (number, name) = (self.requests.len(), self.windows[request.window].name);
        let Request { kind, window, range, mistake, .. } = &request;
        trace!(
            self,
            "name {name} request {number}: {kind:?} {range:?} of window {window}, {mistake:?} {how:?} {posted:?}"
        );
        if posted == Err(Error::Busy) {
            assert!(!how.queue, "an operation that may wait in line was refused");
            self.note(Seen::BusyCaller);
            return self.check_events(self.worker_of(name));
        }
        if request.mistake.is_some() {
            request.notice_due = false;
            if !request.confirmed {
                self.refused.insert(self.slots_of(name));
            }
        } else if let Some(change) = change {
            let window = &mut self.windows[request.window];
            window.shadow[request.range.clone()].copy_from_slice(change);
            window.last_change = Some(number);
        }
        self.requests.push(request);
        if posted != Ok(Posted::Pending) {
            self.request_ended(number, posted.map(drop));
        }
        self.check_events(self.worker_of(name));
    }

    /// Whether every change that was accepted for a window must reach it.
    pub fn is_reliable(&self, window: usize) -> bool {
        let Window { name, trusted, closed, .. } = self.windows[window];
        trusted && !closed && !self.lossy.contains(&self.slots_of(name))
    }

    pub fn request_ended(&mut self, number: usize, result: Result<()>) {
        let request = &mut self.requests[number];
        assert!(request.outcome.replace(result).is_none(), "request {number} ended twice");
        let Request { window, kind, block, confirmed, mistake, faulty, aborted, .. } = *request;
        let Window { name, closed, .. } = self.windows[window];
        if result.is_err() {
            self.note_failure(name);
        }
        match result {
            Ok(()) => {
                assert!(mistake.is_none() || !confirmed, "request {number} succeeded in spite of {mistake:?}");
                if confirmed {
                    self.check_served(number);
                }
                self.note(kind);
            }
            Err(error) if Some(error) == mistake => self.note(Seen::RefusedAccess),

            Err(error) => {
                let explained = match error {
                    Error::Device(_) => faulty,
                    Error::Cancelled | Error::TimedOut if aborted => true,
                    // Another process may have taken the address slot.
                    Error::WrongKey => closed || self.is_disturbed(name),
                    _ => self.fault_explains(name, error),
                };
                assert!(explained, "request {number} ended with {error:?}");
                self.windows[window].trusted = false;
            }
        }
        if let Some(block) = block {
            self.arena.retire(block);
        }
    }

    fn check_served(&self, number: usize) {
        let request = &self.requests[number];
        let window = &self.windows[request.window];
        if !window.trusted || self.lossy.contains(&self.slots_of(window.name)) {
            return;
        }
        assert!(!request.notice_due, "request {number} ended before its target was told");
        if let (Some(expected), Some(block)) = (&request.fetches, request.block) {
            assert!(self.arena.holds(block, expected), "request {number} fetched wrong bytes");
        }
        if !window.closed && window.last_change <= Some(number) {
            assert!(
                self.arena.holds(window.block, &window.shadow),
                "request {number} ended before earlier writes were done"
            );
        }
    }

    /// Returns whether there were any.
    pub fn read_notices(&mut self, worker: usize) -> bool {
        std::mem::take(&mut self.workers[worker].engine.face.unread) > 0
    }

    pub fn accessed(&mut self, access: &Access) {
        let Some(number) = access.notice else { return };
        let request = &mut self.requests[number as usize];
        assert!(std::mem::take(&mut request.notice_due), "the target was told of request {number} twice or wrongly");
        assert_eq!((access.address, access.len), (BASE + request.range.start as u64, request.range.len()));
        let (window, range) = (&self.windows[request.window], request.range.clone());
        if !window.closed && window.trusted && window.last_change == Some(number as usize) {
            assert!(
                self.arena.holds(window.block.part(range.start, range.len()), &window.shadow[range]),
                "request {number} was told of early"
            );
        }
    }
}
