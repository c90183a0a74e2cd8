//! Flushes, fences, and the ends of channels. A flush that succeeds is checked against everything before it.

use std::time::Duration;

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Buffer, Extent};
use selvedge_engine::{Loss, Posted};

use crate::coverage::Seen;
use crate::memory::Block;
use crate::messages::Fate;
use crate::receives::Due;
use crate::recorder::Token;
use crate::scenario::Dice;
use crate::world::{Name, World};

/// What a name's flushes have to answer for.
#[derive(Default)]
pub struct FlushRecord {
    /// The first message and request for which no flush has answered.
    answered: (usize, usize),
    /// Whether anything under it has failed.
    failed: bool,
    closing: bool,
}

pub struct Flush {
    pub name: usize,
    /// The first message and request that came after it.
    before: (usize, usize),
    closes: bool,
    /// Whether it flushes every channel of the worker.
    all: bool,
    pub has_ended: bool,
}

impl World {
    pub fn has_own_channel(&self, name: usize) -> bool {
        self.names[name].channel != self.names[name].peer.into()
    }

    /// A face that opens channels does not use the first, so flushes of all and the end of a link may pass that over.
    fn is_first_beside_others(&self, name: usize) -> bool {
        let opened = |other: usize| self.has_own_channel(other) && self.slots_of(other) == self.slots_of(name);
        !self.has_own_channel(name) && (0..self.names.len()).any(opened)
    }

    /// Makes one more name for a peer, with a channel of its own.
    pub fn open_channel(&mut self, name: usize) {
        let (Name { owner, peer, slot, only, connection, .. }, worker) = (&self.names[name], self.worker_of(name));
        let engine = &mut self.workers[worker].engine;
        let channel = engine.open_channel(*peer).expect("a retained peer is known");
        engine.retain(*peer);
        self.add_name(*owner, *peer, *slot, *only, *connection);
        self.names.last_mut().expect("it was just added").channel = channel;
    }

    pub fn flush(&mut self, name: usize) {
        let all = self.rng.percent(20);
        self.start_flush(name, false, all);
    }

    pub fn close_channel(&mut self, name: usize) {
        if self.has_own_channel(name) {
            (self.names[name].released, self.names[name].flush_record.closing) = (true, true);
            self.start_flush(name, true, false);
        }
    }

    fn start_flush(&mut self, name: usize, closes: bool, all: bool) {
        let (number, worker, channel) = (self.flushes.len(), self.worker_of(name), self.names[name].channel);
        let before = (self.messages.len(), self.requests.len());
        self.flushes.push(Flush { name, before, closes, all, has_ended: false });
        let ((engine, mut out), token) = (self.engine(worker), Token::Flush(number));
        let posted = match (closes, all) {
            (true, _) => engine.close_channel(&mut out, channel, token),
            (false, true) => engine.flush_channels(&mut out, token),
            (false, false) => engine.flush_channel(&mut out, channel, token),
        };
        trace!(self, "name {name} flush {number}: closes: {closes}, all: {all}, {posted:?}");
        self.check_events(worker);
        if posted != Ok(Posted::Pending) {
            self.flush_ended(number, posted.map(drop));
        }
    }

    pub fn flush_ended(&mut self, number: usize, result: Result<()>) {
        let flush = &mut self.flushes[number];
        assert!(!std::mem::replace(&mut flush.has_ended, true), "flush {number} ended twice");
        let Flush { name, before, closes, all, .. } = *flush;
        let worker = self.worker_of(name);
        // Names share the first channel of a peer, so each may get the failures of the others.
        let shares = |other: usize| match (all, self.has_own_channel(name)) {
            (true, _) => self.worker_of(other) == worker,
            (false, true) => other == name,
            (false, false) => self.slots_of(other) == self.slots_of(name) && !self.has_own_channel(other),
        };
        let sharing: Vec<_> = (0..self.names.len()).filter(|&other| shares(other)).collect();
        match result {
            Ok(()) => {
                // A close that is under way is not waited for.
                let flushed = |other: usize| match all {
                    true => {
                        (other == name || !self.names[other].flush_record.closing)
                            && !self.is_first_beside_others(other)
                    }
                    false => other == name,
                };
                // A peer that has gone, and that nobody names any more, is forgotten with its failures.
                let known = |other: usize| self.workers[worker].engine.link_of(self.names[other].peer).is_some();
                for &other in sharing.iter().filter(|&&other| flushed(other) && known(other) && !self.is_leaving(other))
                {
                    self.check_delivered(number, other, before, closes);
                }
                self.note(if closes { Seen::ChannelClosed } else { Seen::Flush });
            }
            Err(error) => {
                let troubled = |&other: &usize| {
                    let refused = self.refused.contains(&self.slots_of(other));
                    self.names[other].flush_record.failed || refused || self.is_disturbed(other)
                };
                assert!(sharing.iter().any(troubled), "flush {number} ended with {error:?}");
                // It has answered for some failure, which may have come after it was posted.
                let now = (self.messages.len(), self.requests.len());
                for other in sharing {
                    self.names[other].flush_record.answered = now;
                }
                if error == Error::TimedOut {
                    self.note(Seen::CloseTimedOut);
                }
            }
        }
    }

    /// Whether the name's own end has cancelled its work with the peer.
    fn is_leaving(&self, name: usize) -> bool {
        let (near, far) = self.slots_of(name);
        self.left.contains(&(near, far))
    }

    fn check_delivered(&self, flush: usize, name: usize, before: (usize, usize), closes: bool) {
        // An earlier flush that still waits may be the one to tell of a failure.
        let earlier_waits = self.flushes[..flush].iter().any(|other| !other.has_ended);
        let unwatched = self.is_disturbed(name) && self.is_first_beside_others(name);
        let (messages, requests) =
            if earlier_waits || unwatched { before } else { self.names[name].flush_record.answered };
        for (number, message) in self.messages[..before.0].iter().enumerate().filter(|(_, it)| it.name == name) {
            if message.eager || closes {
                assert!(message.outcome.is_some(), "flush {flush} ended before message {number}");
                let promised = number >= messages && message.outcome == Some(Ok(()));

                let arrived = !matches!(message.fate, Fate::Travelling | Fate::Arriving);
                assert!(!promised || arrived, "flush {flush} ended before message {number} arrived");
            }
        }
        let ours = |window: usize| self.windows[window].name == name;
        for (number, request) in self.requests[..before.1].iter().enumerate().filter(|(_, it)| ours(it.window)) {
            assert!(request.outcome.is_some(), "flush {flush} ended before request {number}");
            let promised = number >= requests && request.outcome == Some(Ok(())) && !request.faulty;
            assert!(!promised || request.mistake.is_none(), "flush {flush} hid the failure of request {number}");
            assert!(!promised || !request.notice_due, "flush {flush} ended before request {number} was served");
        }
        for (number, window) in self.windows.iter().enumerate().filter(|&(number, _)| ours(number)) {
            if self.is_reliable(number) && window.last_change.is_none_or(|last| last < before.1) {
                assert!(
                    self.arena.holds(window.block, &window.shadow),
                    "flush {flush} ended before earlier writes were done"
                );
            }
        }
    }

    pub fn note_failure(&mut self, name: usize) {
        self.names[name].flush_record.failed = true;
    }

    pub fn lost(&mut self, worker: usize, loss: &Loss) {
        self.note(Seen::Loss);
        let link = self.workers[worker].engine.link_of(loss.source.peer);
        let is_its = |name: &usize| {
            self.worker_of(*name) == worker && self.workers[worker].engine.link_of(self.names[*name].peer) == link
        };
        for name in (0..self.names.len()).filter(is_its).collect::<Vec<_>>() {
            self.note_failure(name);
        }
    }

    pub fn fence(&mut self, name: usize) {
        let worker = self.worker_of(name);
        trace!(self, "worker {worker} fences");
        self.note(Seen::Fence);
        self.workers[worker].engine.fence();
        for number in 0..self.requests.len() {
            self.requests[number].fenced |= self.worker_of(self.windows[self.requests[number].window].name) == worker;
        }
    }

    /// Notes that everything unfinished under a name may be ended early.
    fn doom(&mut self, name: usize) {
        self.note_failure(name);

        for window in self.windows.iter_mut().filter(|window| window.name == name) {
            window.trusted = false;
        }
        for request in self.requests.iter_mut().filter(|it| self.windows[it.window].name == name) {
            request.aborted = true;
        }
        for message in self.messages.iter_mut().filter(|it| it.name == name) {
            message.aborted = true;
        }
    }

    pub fn cancel_channel(&mut self, name: usize) {
        if !self.has_own_channel(name) {
            return;
        }
        trace!(self, "name {name} is cancelled");
        self.note(Seen::ChannelCancelled);
        self.doom(name);
        (self.names[name].released, self.names[name].flush_record.closing) = (true, true);
        let (worker, channel) = (self.worker_of(name), self.names[name].channel);
        let (engine, mut out) = self.engine(worker);
        engine.cancel_channel(&mut out, channel);
        self.check_events(worker);
        let unfinished = self.messages.iter().any(|it| it.name == name && it.outcome.is_none())
            || self.requests.iter().any(|it| self.windows[it.window].name == name && it.outcome.is_none());
        assert!(!unfinished, "name {name} was cancelled, and its work goes on");
    }

    /// Lets the time for closing pass while nobody posts a receive.
    pub fn let_closes_time_out(&mut self) {
        trace!(self, "time passes");
        for _ in 0..3 {
            self.pass_time(Duration::from_hours(1));
        }
        self.come_to_rest();
    }

    /// Tells the engines of a later time, at which any close may have timed out.
    pub fn pass_time(&mut self, time: Duration) {
        self.now += time;
        for number in 0..self.flushes.len() {
            if self.flushes[number].closes && !self.flushes[number].has_ended {
                self.doom(self.flushes[number].name);
            }
        }
        for worker in self.running_workers() {
            let now = self.now;
            let (engine, mut out) = self.engine(worker);
            engine.tick(&mut out, now);
            self.check_events(worker);
        }
    }

    /// Closes the local memory of one unfinished operation or receive, which must end now.
    pub fn close_buffer(&mut self, worker: usize) {
        let Some(block) = self.doom_buffer(worker) else { return };
        self.note(Seen::BufferClosed);
        let extent = Extent::host(block.start(), block.len());
        let (engine, mut out) = self.engine(worker);
        engine.abort_buffers(&mut out, |buffer: &Buffer| buffer.overlaps(extent));
        self.check_events(worker);
    }

    /// Picks a buffer that an engine holds and can recognise, and notes what closing it may do.
    fn doom_buffer(&mut self, worker: usize) -> Option<Block> {
        if self.scenario.devices > 0 {
            return None;
        }
        let usable = |block: Option<Block>| block.filter(|block| block.len() > 0);
        match self.rng.usize(..3) {
            0 => {
                let number = self.rng.index_where(&self.messages, |it| usable(it.block).is_some())?;
                (self.worker_of(self.messages[number].name) == worker).then_some(())?;
                trace!(self, "the source of message {number} is closed");
                self.messages[number].aborted = true;
                self.messages[number].block
            }
            1 => {
                let number =
                    self.rng.index_where(&self.requests, |it| it.outcome.is_none() && usable(it.block).is_some())?;
                let window = self.requests[number].window;
                (self.worker_of(self.windows[window].name) == worker).then_some(())?;
                trace!(self, "the buffer of request {number} is closed");
                (self.requests[number].aborted, self.windows[window].trusted) = (true, false);
                // These buffers have no handles, so any may travel with it.
                for request in self.requests.iter_mut().filter(|it| it.window == window) {
                    request.aborted |= self.scenario.gathers > 0;
                }
                self.requests[number].block
            }
            _ => {
                let open = |it: &crate::receives::Receive| {
                    it.worker == worker && it.block.len() > 0 && (it.posted || !it.due.is_empty())
                };
                let number = self.rng.index_where(&self.receives, open)?;
                trace!(self, "the buffer of receive {number} is closed");
                for due in &self.receives[number].due {
                    if let Due::Message { message, .. } = *due {
                        self.messages[message].aborted = true;
                    }
                }
                if self.receives[number].posted {
                    self.withdraw(number);
                }
                Some(self.receives[number].block)
            }
        }
    }
}
