//! Starts work when its counter is high enough.
//!
//! A counter moves inside a session, from where no worker may be entered. So it only rings its bell, and a thread of
//! the domain's own, which exists from the first piece of work on, does the rest.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};

use selvedge_base::system::spawn_without_signals;
use selvedge_worker::Registration;

use super::agenda::{Agenda, Line, Name, Work};
use crate::call::*;
use crate::counter::Tally;
use crate::transfer::Channel;

fn key_of(tally: &Arc<Tally>) -> usize {
    Arc::as_ptr(tally).addr()
}

/// The counters that have moved since the thread last looked.
type Moved = Arc<Mutex<BTreeSet<usize>>>;

/// Tells the thread that one counter has moved.
struct Alarm {
    counter: usize,
    moved: Moved,
    thread: Thread,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        lock(&self.moved).insert(self.counter);
        self.thread.unpark();
    }
}

#[derive(Default)]
struct State {
    agenda: Agenda,
    /// The open counters that work has waited for, each with its alarm.
    counters: HashMap<usize, (Arc<Tally>, Waker)>,
    closing: bool,
}

impl State {
    /// Starts what is due on one counter, and listens for its next change.
    fn start_due(&mut self, counter: usize) {
        let Some((tally, alarm)) = self.counters.get(&counter) else { return };
        for line in [false, true].map(|deferred| Line { counter, deferred }) {
            if self.agenda.first(line, u64::MAX).is_some() {
                tally.bell.listen(alarm);
            }
            let reached = || if line.deferred { tally.total() } else { tally.successes() };
            while let Some(due) = self.agenda.first(line, reached()) {
                self.agenda.take(due).start();
            }
        }
    }

    fn take_named(&mut self, first: Name, last: Name) -> Option<Work> {
        self.agenda.named(first, last).map(|at| self.agenda.take(at))
    }

    fn drop_deferred(&mut self, counter: usize) {
        while let Some(at) = self.agenda.first(Line { counter, deferred: true }, u64::MAX) {
            self.agenda.take(at);
        }
    }
}

struct Starter {
    thread: JoinHandle<()>,
    process: u32,
}

/// Work starts under its lock, so none is half started when a call that withdraws it returns.
#[derive(Default)]
pub struct Scheduler {
    state: Arc<Mutex<State>>,
    moved: Moved,
    starter: Mutex<Option<Starter>>,
}

impl Scheduler {
    pub fn queue(&self, tally: &Arc<Tally>, threshold: u64, work: Work) -> Result {
        let (thread, counter) = (self.thread()?, key_of(tally));
        let mut state = lock(&self.state);
        let alarm = || Arc::new(Alarm { counter, moved: self.moved.clone(), thread }).into();
        state.counters.entry(counter).or_insert_with(|| (tally.clone(), alarm()));
        state.agenda.add(Line { counter, deferred: work.request.is_some() }, threshold, work);
        state.start_due(counter);
        Ok(())
    }

    /// Drops the deferred work that was queued from `request`, if it still waits.
    pub fn cancel_request(&self, request: usize) -> bool {
        lock(&self.state).take_named(Name::Request(request), Name::Request(request)).is_some()
    }

    /// Ends an endpoint's operation that still waits, with an error entry.
    pub fn cancel_operation(&self, channel: &Channel, context: usize) -> bool {
        let name = Name::transfer(channel, Some(context));
        lock(&self.state).take_named(name, name).map(Work::cancel).is_some()
    }

    /// Ends the transfers that name a region which is closing, each with an error entry.
    pub fn cancel_carriers(&self, registration: &Registration) {
        let agenda = &mut lock(&self.state).agenda;
        for at in agenda.select(|work| work.transfer().is_some_and(|(_, it)| it.carries(registration))) {
            agenda.take(at).cancel();
        }
    }

    /// Drops all deferred work, or that which waits for one counter.
    pub fn flush(&self, only: Option<&Arc<Tally>>) {
        let mut state = lock(&self.state);
        match only {
            Some(tally) => state.drop_deferred(key_of(tally)),
            None => while state.take_named(Name::Request(0), Name::Request(usize::MAX)).is_some() {},
        }
    }

    /// Whether a triggered operation waits for a counter.
    pub fn awaits(&self, tally: &Arc<Tally>) -> bool {
        lock(&self.state).agenda.first(Line { counter: key_of(tally), deferred: false }, u64::MAX).is_some()
    }

    /// Drops the deferred work of a counter that is closing.
    pub fn forget_counter(&self, tally: &Arc<Tally>) {
        let mut state = lock(&self.state);
        state.drop_deferred(key_of(tally));
        state.counters.remove(&key_of(tally));
    }

    /// Drops the work of an endpoint that is closing.
    pub fn forget(&self, channel: &Channel) {
        let mut state = lock(&self.state);
        while state.take_named(Name::transfer(channel, None), Name::transfer(channel, Some(usize::MAX))).is_some() {}
    }

    fn thread(&self) -> Result<Thread> {
        let mut starter = lock(&self.starter);
        if let Some(starter) = &*starter {
            return Ok(starter.thread.thread().clone());
        }
        let (state, moved) = (self.state.clone(), self.moved.clone());
        let thread = spawn_without_signals("selvedge-work", move || {
            loop {
                let counters = std::mem::take(&mut *lock(&moved));
                match &mut *lock(&state) {
                    State { closing: true, .. } => return,
                    state => counters.into_iter().for_each(|counter| state.start_due(counter)),
                }
                thread::park();
            }
        })?;
        Ok(starter.insert(Starter { thread, process: std::process::id() }).thread.thread().clone())
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        match lock(&self.starter).take() {
            Some(Starter { thread, process }) if process == std::process::id() => {
                lock(&self.state).closing = true;
                thread.thread().unpark();
                let _ = thread.join();
            }
            // A child has the handle, but not the thread.
            inherited => std::mem::forget(inherited),
        }
    }
}
