//! The end of a run: the faults stop, all work must end, and closing must leave nothing.

use selvedge_engine::{How, Usage};

use crate::coverage::Seen;
use crate::link::{Link, Phase};
use crate::messages::Fate;
use crate::world::{Life, QUEUES, World};

/// A run that has not come to rest after this many rounds never will.
const ROUNDS_MAX: usize = 200_000;
/// A link that balks by chance does not do so this often in a row.
const TRIES_MAX: usize = 200;

impl World {
    pub fn end(&mut self) {
        trace!(self, "the faults stop");
        self.end_faults();
        self.come_to_rest();
        self.trace_links();
        self.check_budgets();
        self.check_nothing_waits_needlessly();
        if self.rng.bool() {
            self.let_closes_time_out();
        }
        self.receive_everything();
        self.check_busy_is_temporary();
        self.receive_everything();
        self.check_work_has_ended();
        self.close_everything();
        self.arena.check();
    }

    /// Lets every link and worker take a turn. Returns false if all of them would sleep.
    fn round(&mut self) -> bool {
        let mut moved = self.advance_calls(80) | self.end_closes();
        for key in self.network.links.keys().copied().collect::<Vec<_>>() {
            moved |= self.deliver(key, 50);
        }
        for worker in self.running_workers() {
            moved |= self.progress(worker);
        }
        moved | std::mem::take(&mut self.network.luck.stirred)
    }

    pub fn come_to_rest(&mut self) {
        assert!((0..ROUNDS_MAX).any(|_| !self.round() && !self.keep_alive()), "the engines never come to rest");
        self.check_invariants();
    }

    fn trace_links(&self) {
        for (key, link) in &self.network.links {
            trace!(self, "link {key:?} is {link}");
        }
    }

    /// Messages pass unmatched ones until the budget for headers is spent.
    fn check_nothing_waits_needlessly(&mut self) {
        let spent = |&worker: &usize| {
            let engine = &self.workers[worker].engine;
            engine.usage().messages + engine.face.unread >= self.scenario.header_budget
        };
        let any_spent = self.running_workers().iter().any(spent);
        for worker in self.running_workers() {
            let obstacles: Vec<_> = self.workers[worker].engine.items().map(|item| item.waits_for).collect();

            for obstacle in obstacles {
                if obstacle == "credit from the peer" && any_spent {
                    self.note(Seen::HeadersSpent);
                } else if obstacle == "a link to the peer" {
                    let engine = &self.workers[worker].engine;
                    let mut links = self.network.links.range((worker, 0)..(worker + 1, 0));
                    let lingers = links.any(|(key, link)| matches!(link, Link::Open(_)) && engine.is_leaving(key.1));
                    assert!(lingers, "all is at rest, and worker {worker} still dials");
                } else {
                    let of_a_caller = obstacle.starts_with("a matching") || obstacle.starts_with("the receive");
                    assert!(of_a_caller, "all is at rest, and work at worker {worker} waits for {obstacle}");
                }
            }
        }
    }

    fn receive_everything(&mut self) {
        loop {
            self.come_to_rest();
            let mut any = false;
            for worker in self.running_workers() {
                any |= self.read_notices(worker);
                while self.handle_active(worker) || self.take_claimed(worker) || self.receive_oldest(worker) {
                    any = true;
                }
            }
            if !any {
                return;
            }
        }
    }

    fn check_busy_is_temporary(&mut self) {
        for name in 0..self.names.len() {
            if !self.names[name].released && self.endpoints[self.names[name].owner].life == Life::Open {
                let (len, how) = (self.scenario.len(&mut self.rng).min(4096), How { copy: true, ..How::default() });
                let accepted = (0..TRIES_MAX).any(|_| {
                    self.receive_everything();
                    self.send_as(name, false, len, how)
                });
                assert!(accepted, "name {name} stays busy");
            }
        }
    }

    fn check_work_has_ended(&self) {
        let lives = |name: usize| self.workers[self.worker_of(name)].alive;
        for (number, message) in self.messages.iter().enumerate() {
            assert!(message.outcome.is_some() || !lives(message.name), "message {number} never ended");
            let excused = message.faulty
                || message.aborted
                || message.misdirected
                || self.lossy.contains(&self.slots_of(message.name));
            let kept_word = matches!(message.fate, Fate::Received | Fate::Discarded(_));
            assert!(message.outcome != Some(Ok(())) || kept_word || excused, "message {number} was lost");
        }
        for (number, flush) in self.flushes.iter().enumerate() {
            assert!(flush.has_ended || !lives(flush.name), "flush {number} never ended");
        }
        for (number, receive) in self.receives.iter().enumerate() {
            assert!(receive.due.is_empty() || !self.workers[receive.worker].alive, "receive {number} never ended");
        }
        for (number, request) in self.requests.iter().enumerate() {
            assert!(
                request.outcome.is_some() || !lives(self.windows[request.window].name),
                "request {number} never ended"
            );
            assert!(!request.notice_due || !self.is_reliable(request.window), "request {number} was never told of");
        }
        for (number, window) in self.windows.iter().enumerate() {
            assert!(
                !self.is_reliable(number) || self.arena.holds(window.block, &window.shadow),
                "window {number} has wrong bytes"
            );
        }
        self.check_links_hold_nothing();
        for worker in self.workers.iter().filter(|worker| worker.alive) {
            let Usage { unfinished, messages, payload_bytes, .. } = worker.engine.usage();
            assert_eq!((unfinished, messages, payload_bytes), (worker.matching.posted.len(), 0, 0), "work has leaked");
        }
    }

    fn check_links_hold_nothing(&self) {
        for (key, link) in &self.network.links {
            let Link::Open(open) = link else { continue };
            assert!(open.end.sent().borrow().is_empty(), "a frame of link {key:?} never arrived");
            let Some(rail) = &open.rail else {
                assert!(matches!(open.phase, Phase::Parked), "link {key:?} never got a rail");
                continue;
            };
            assert!(open.is_greeted() && open.replay.is_acknowledged(), "link {key:?} keeps what its peer has");
            let side = rail.near();
            assert!(side.direct.exposes_nothing() && side.nic.offers_nothing(), "memory stays exposed after its send");
        }
    }

    fn close_everything(&mut self) {
        for endpoint in 0..self.endpoints.len() {
            if self.endpoints[endpoint].life == Life::Open {
                self.close_port(endpoint);
                if self.rng.bool() {
                    self.round();
                }
            }
        }
        self.come_to_rest();
        assert!(self.endpoints.iter().all(|endpoint| endpoint.life == Life::Gone), "a port never finished closing");
        for worker in self.running_workers() {
            for context in 0..QUEUES {
                self.close_queue(worker, context);
            }
            let usage = self.workers[worker].engine.usage();
            assert_eq!(usage, Usage { refusals: usage.refusals, ..Usage::default() }, "closing left something behind");
        }
        self.check_work_has_ended();
    }
}
