//! Progress: the engine records what ended, and the caller's own calls run the callbacks.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use crate::abi::*;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use selvedge_base::error::Error;
use selvedge_worker::{Face, PeerEvent, PeerId, Polled, Received, Taken as Arrived};

use crate::export::Reply;
use crate::fault::{Result, Status, outcome_of};
use crate::request::{self, Line, Request};
use crate::worker::Worker;

pub type Engine = selvedge_worker::Worker<Outcomes>;
pub type Session<'a> = selvedge_worker::Session<'a, Outcomes>;

/// How long a blocking call sleeps before it lets other threads and waiting connections have a turn.
const TURN: Duration = Duration::from_millis(2);

/// The most active messages that one call handles in a row, so that it returns while peers keep sending.
const RUN: u32 = 256;

/// What has happened and the caller has not been told.
#[derive(Default)]
pub struct Outcomes {
    ended: Line,
    /// Whether there are failures, or anything was taken from here or from the engine and is not yet handled.
    backlog: bool,
    failures: Vec<(PeerId, Error)>,
}

/// What was taken from [`Outcomes`] and waits for its turn. A callback that makes progress goes on with it.
#[derive(Default)]
pub struct Taken {
    ended: Cell<Line>,
    failures: RefCell<VecDeque<(PeerId, Error)>>,
}

impl Outcomes {
    pub fn fail(&mut self, peer: PeerId, error: Error) {
        self.failures.push((peer, error));
        self.backlog = true;
    }
}

impl Face for Outcomes {
    type Token = Request;
    const NAME: &str = "ucp";

    #[inline(always)]
    fn sent(&mut self, request: Request, result: selvedge_base::error::Result<()>) {
        request.outcome.set(outcome_of(result));
        self.ended.push(request);
    }

    #[inline(always)]
    fn received(&mut self, request: Request, message: &Received) {
        request.record(message);
        self.ended.push(request);
    }

    fn peer_down(&mut self, event: &PeerEvent, error: Error) {
        self.fail(event.source.peer, error);
    }
}

impl Worker {
    /// As [`poll`](Self::poll), if nothing waits but at most one short message for the oldest receive.
    #[inline(always)]
    fn poll_expected(&self) -> Option<u32> {
        let polled = self.shortcut()?.poll_expected(
            #[inline(always)]
            |_: &mut Outcomes, request: Request, message: &Received| {
                request.info.set(request::info_of(message));
                Some(request)
            },
        );
        match polled {
            Polled::Nothing => Some(0),
            Polled::Taken(request) => {
                request.complete_received(self);
                Some(1)
            }
            Polled::More => None,
        }
    }

    /// As [`poll`](Self::poll), if nothing waits but at most one message.
    #[inline(always)]
    fn poll_one(&self) -> Option<u32> {
        let mut shortcut = self.shortcut()?;
        let face = shortcut.face();
        if face.backlog | !face.ended.is_empty() | self.wakeup.was_knocked() {
            return None;
        }
        let polled = shortcut.poll(
            #[inline(always)]
            |_, request, message| {
                request.info.set(request::info_of(message));
                request
            },
            #[inline(always)]
            |active| self.handlers.accept(active),
        );
        drop(shortcut);
        match polled {
            Polled::Nothing => return Some(0),
            Polled::Taken(Arrived::Received(request)) => request.complete_received(self),
            Polled::Taken(Arrived::Active(accepted)) => self.handlers.run_accepted(accepted),
            Polled::Taken(Arrived::Held) => {}
            Polled::More => return None,
        }
        Some(1)
    }

    /// Makes progress and runs callbacks. Returns zero only if nothing happened.
    #[inline(always)]
    fn poll(&self) -> u32 {
        let Ok(mut session) = self.engine.enter() else { return 0 };
        let moved = session.progress();
        if session.face().backlog | self.wakeup.was_knocked() {
            return self.attend(session);
        }
        if session.has_active() {
            return self.handle_run(session);
        }
        let mut ended = session.face().ended.take();
        let Some(first) = ended.pop() else {
            if !moved {
                session.leave_idle();
            }
            return moved.into();
        };
        if !ended.is_empty() {
            return self.complete_several(session, first, ended);
        }
        drop(session);
        first.complete(self);
        1
    }

    #[inline(never)]
    fn complete_several(&self, mut session: Session, first: Request, rest: Line) -> u32 {
        // A callback that makes progress must find the rest.
        session.face().backlog = true;
        drop(session);
        self.taken.ended.set(rest);
        first.complete(self);
        let count = 1 + self.complete_taken();
        self.end_backlog();
        count
    }

    fn complete_taken(&self) -> u32 {
        let mut count = 0;
        loop {
            let mut ended = self.taken.ended.get();
            let Some(request) = ended.pop() else { return count };
            self.taken.ended.set(ended);
            request.complete(self);
            count += 1;
        }
    }

    /// Lets polls take their short way again, unless a callback has left something.
    fn end_backlog(&self) {
        if let Ok(mut session) = self.engine.enter() {
            let failures = !(session.face().failures.is_empty() && self.taken.failures.borrow().is_empty());
            session.face().backlog = failures || self.handlers.has_collected();
        }
    }

    /// Whether requests have ended whose completions are still to run.
    pub fn has_completions(&self, session: &mut Session) -> bool {
        !(session.face().ended.is_empty() && self.taken.ended.get().is_empty())
    }

    /// Handles some active messages, and then completes what has ended.
    #[inline(never)]
    fn handle_run<'a>(&'a self, mut session: Session<'a>) -> u32 {
        let mut count = 0;
        while count < RUN
            && !session.face().backlog
            && let Some(active) = session.next_active()
        {
            drop(session);
            let spent = self.handle_active(active);
            count += 1;
            let Ok(again) = self.engine.enter() else { return count };
            session = again;
            if let Some(spent) = spent {
                session.recycle(spent);
            }
        }
        if session.face().backlog {
            return count;
        }
        let mut ended = session.face().ended.take();
        count + ended.pop().map_or(0, |first| self.complete_several(session, first, ended))
    }

    /// Runs every kind of callback. A peer's failure comes after all that it delivered.
    #[cold]
    #[inline(never)]
    fn attend(&self, mut session: Session) -> u32 {
        let face = session.face();
        let mut ended = self.taken.ended.get();
        ended.append(face.ended.take());
        self.taken.ended.set(ended);
        self.taken.failures.borrow_mut().extend(mem::take(&mut face.failures));
        // A callback that makes progress must not pass what is taken here.
        face.backlog = true;
        self.handlers.collect(&mut session);
        drop(session);
        let count = self.complete_taken() + self.handle_collected();
        let next_failure = || self.taken.failures.borrow_mut().pop_front();
        while let Some((peer, error)) = next_failure() {
            self.peer_failed(peer, error);
        }
        self.end_backlog();
        if self.wakeup.take_knock() {
            self.offer_connections();
        }
        count.max(1)
    }

    #[inline(never)]
    fn poll_locked(&self, lock: &ReentrantMutex<()>) -> u32 {
        if self.engine.is_inherited() {
            return 0;
        }
        let Some(held) = lock.try_lock() else {
            // In line for the lock it would get that while it has no core, and hold up the thread that has work.
            std::thread::yield_now();
            return 0;
        };
        let count = self.poll();
        if count == 0 {
            // A thread that only polls must not starve those with something to send.
            ReentrantMutexGuard::unlock_fair(held);
        }
        count
    }

    #[inline(never)]
    fn progress(&self) -> u32 {
        match &self.lock {
            None => self.poll(),
            Some(lock) => self.poll_locked(lock),
        }
    }

    /// Whether a call to make progress has callbacks to run.
    pub fn has_news(&self, session: &mut Session) -> bool {
        if self.handlers.collect(session) {
            session.face().backlog = true;
        }
        let failures = !(session.face().failures.is_empty() && self.taken.failures.borrow().is_empty());
        failures || self.handlers.has_collected() || self.has_completions(session) || self.wakeup.was_knocked()
    }

    /// Completes the requests that `action` ends, and no others: callers cancel while they walk their own lists.
    pub fn ending_requests(&self, action: impl FnOnce(&mut Session)) -> Result<()> {
        let mut session = self.engine.enter()?;
        let earlier = session.face().ended.take();
        action(&mut session);
        let mut ended = mem::replace(&mut session.face().ended, earlier);
        let Some(first) = ended.pop() else { return Ok(()) };
        if ended.is_empty() {
            drop(session);
            first.complete(self);
            return Ok(());
        }
        // What an outer call has taken waits with the engine's half meanwhile, where only progress finds it.
        let mut outer = self.taken.ended.take();
        outer.append(session.face().ended.take());
        session.face().ended = outer;
        self.complete_several(session, first, ended);
        Ok(())
    }

    /// Makes progress until the operation that gave `reply` has ended, and frees its request.
    pub fn wait_for(&self, reply: Reply) -> Status {
        let Some(request) = Request::of(reply) else { return reply.as_status() };
        while request.status() == UCS_INPROGRESS {
            if self.progress() == 0 {
                let _held = self.hold();
                let ready = |session: &mut Session| self.has_news(session) || request.status() != UCS_INPROGRESS;
                let _ = self.engine.block_on(Some(Instant::now() + TURN), |session| ready(session).then_some(()));
            }
        }
        let status = request.status();
        request.release(true);
        status
    }
}

exports_with_shortcuts! {
    fn ucp_worker_progress(worker: &Worker) -> u32 {
        worker.poll_expected()
    } else {
        Ok(worker.poll_one().unwrap_or_else(|| worker.progress()))
    }
}
