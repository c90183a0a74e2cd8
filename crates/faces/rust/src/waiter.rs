//! Waiting for a condition, on a thread or in a task.
//!
//! A blocked thread makes progress itself. A task does so for a moment, and yields to its runtime in between. Then it
//! hands the endpoint to the service thread, which rings the endpoint's bell once when something has happened. The bell
//! wakes a task, which hands the endpoint over again.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use selvedge_base::system::{contain_panic, lock};
use selvedge_worker::Timer;

use crate::completion_table::Session;
use crate::{Endpoint, Error, Result};

/// A task stays runnable for this long. A hand-over takes about as long.
const SPIN: Duration = Duration::from_micros(50);

/// Which news a sleeping task needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Interest {
    /// It must look again whenever anything happens.
    Everything,
    /// The completion table wakes it when its operation ends.
    Operation,
}

/// The tasks that sleep on one endpoint.
pub(crate) struct Sleepers {
    bell: Arc<Bell>,
    ring: Waker,
}

#[derive(Default)]
struct Bell {
    tasks: Mutex<BTreeMap<(Interest, u64), Waker>>,
    tickets: AtomicU64,
}

impl Default for Sleepers {
    fn default() -> Self {
        let bell = Arc::new(Bell::default());
        Self { ring: bell.clone().into(), bell }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let tasks = lock(&self.tasks);
        let mut woken: Vec<_> = tasks.range(..(Interest::Operation, 0)).map(|(_, task)| task.clone()).collect();
        if woken.is_empty() {
            woken.extend(tasks.values().next_back().cloned());
        }
        drop(tasks);
        for task in woken {
            contain_panic(|| task.wake());
        }
    }
}

/// The limit and the sleep of one wait.
pub(crate) struct Waiter<'a> {
    pub endpoint: &'a Endpoint,
    pub wait: Wait,
}

/// How far a wait has come.
#[derive(Default)]
pub(crate) struct Wait {
    /// Whether its operation ends with it, where that would go on unobserved.
    pub aborts: bool,
    deadline: Deadline,
    first_poll: Option<Instant>,
    asleep: Option<Box<Asleep>>,
}

#[derive(Clone, Copy, Default)]
enum Deadline {
    #[default]
    OfEndpoint,
    Never,
    At(Instant),
}

struct Asleep {
    ticket: (Interest, u64),
    /// With the waker that it wakes.
    timer: Option<(Timer, Waker)>,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(endpoint: &'a Endpoint) -> Self {
        Self { endpoint, wait: Wait::default() }
    }

    pub fn limit(&mut self, limit: Duration) {
        self.wait.deadline = Instant::now().checked_add(limit).map_or(Deadline::Never, Deadline::At);
        if let Some(asleep) = &mut self.wait.asleep {
            asleep.timer = None;
        }
    }

    /// The endpoint's own limit counts from the first wait.
    #[inline]
    fn deadline(&mut self) -> Option<Instant> {
        if let (Deadline::OfEndpoint, Some(limit)) = (self.wait.deadline, self.endpoint.shared.timeout) {
            self.limit(limit);
        }
        if let Deadline::At(instant) = self.wait.deadline { Some(instant) } else { None }
    }

    /// Blocks until `ready` gives a value.
    #[inline]
    pub fn block<R>(&mut self, ready: impl FnMut(&mut Session) -> Option<R>) -> Result<R> {
        self.endpoint.shared.worker.block_on(self.deadline(), ready)
    }

    /// Returns the value of `ready`, or arranges for the task to be woken when it may have one.
    pub fn poll<R>(
        &mut self,
        context: &mut Context,
        interest: Interest,
        mut ready: impl FnMut(&mut Session) -> Option<R>,
    ) -> Poll<Result<R>> {
        let mut yield_at = None;
        let (session, now) = loop {
            let mut session = self.endpoint.enter()?;
            let value = ready(&mut session).or_else(|| {
                session.progress();
                ready(&mut session)
            });
            if let Some(value) = value {
                drop(session);
                self.rise();
                return Poll::Ready(Ok(value));
            }
            let now = Instant::now();
            let waited = now - *self.wait.first_poll.get_or_insert(now);
            if self.is_asleep() || waited >= SPIN {
                break (session, now);
            }
            // Each turn is as long as the wait so far, so other tasks run soon, and a wait has few turns.
            if now >= *yield_at.get_or_insert(now + waited) {
                drop(session);
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
        };

        let (Sleepers { bell, ring }, deadline) = (&self.endpoint.shared.sleepers, self.deadline());
        let new = || Box::new(Asleep { ticket: (interest, bell.tickets.fetch_add(1, Relaxed)), timer: None });
        let asleep = self.wait.asleep.get_or_insert_with(new);
        let replaced = lock(&bell.tasks).insert(asleep.ticket, context.waker().clone());
        session.hand_over(ring);
        drop(replaced);

        let Some(deadline) = deadline else { return Poll::Pending };
        if now >= deadline {
            self.rise();
            return Poll::Ready(Err(Error::TimedOut));
        }
        let waker = context.waker();
        if !asleep.timer.as_ref().is_some_and(|(_, known)| known.will_wake(waker)) {
            asleep.timer = Some((Timer::start(deadline, waker.clone())?, waker.clone()));
        }
        Poll::Pending
    }

    #[inline(always)]
    pub fn is_asleep(&self) -> bool {
        self.wait.asleep.is_some()
    }

    /// Ends the task's sleep, if it has one.
    #[inline]
    pub fn rise(&mut self) {
        if self.is_asleep() {
            self.leave_the_bell();
        }
    }

    /// The bell may have woken this task on behalf of all, so it hands the endpoint over for those that still sleep.
    #[cold]
    fn leave_the_bell(&mut self) {
        let Some(asleep) = self.wait.asleep.take() else { return };
        if self.endpoint.shared.worker.is_inherited() {
            return std::mem::forget(asleep);
        }
        let Sleepers { bell, ring } = &self.endpoint.shared.sleepers;
        let own = lock(&bell.tasks).remove(&asleep.ticket);
        drop(own);
        let others_sleep = !lock(&bell.tasks).is_empty();
        if others_sleep && let Ok(session) = self.endpoint.enter() {
            session.hand_over(ring);
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.rise();
    }
}
