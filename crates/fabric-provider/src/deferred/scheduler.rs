//! Work that waits for a counter, and the thread that starts it.
//!
//! A counter moves inside a session, from where no worker may be entered. So it only rings its bell, and a thread of
//! the domain's own, which exists from the first piece of work on, does the rest.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};

use selvedge_fabric_abi::*;
use selvedge_system::spawn_without_signals;

use crate::call::*;
use crate::counter::Tally;
use crate::transfer::{Channel, Operation};

pub enum Task {
    /// The counter, if any, counts its end.
    Transfer(Box<(Channel, Operation)>, Option<Arc<Tally>>),
    /// A change to a counter.
    Count(Arc<Tally>, fn(&Tally, u64), u64),
}

pub struct Work {
    pub task: Task,
    /// The address of the `fi_deferred_work`. A triggered operation has none.
    pub request: Option<usize>,
}

impl Work {
    fn transfer(&self) -> Option<&(Channel, Operation)> {
        if let Task::Transfer(transfer, _) = &self.task { Some(transfer) } else { None }
    }

    fn start(self) {
        match self.task {
            Task::Transfer(transfer, counter) => transfer.1.fire(&transfer.0, counter),
            Task::Count(tally, change, value) => change(&tally, value),
        }
    }
}

/// The work that waits for one counter, by threshold and then by age.
struct Line {
    tally: Arc<Tally>,
    /// Deferred work counts errors too, and triggered operations do not.
    with_errors: bool,
    work: BTreeMap<(u64, u64), Work>,
}

#[derive(Default)]
struct Lines {
    lines: Vec<Line>,
    queued: u64,
    closing: bool,
}

impl Lines {
    /// Starts all that is due, and has `waker` hear of the next change.
    fn start_due(&mut self, waker: &Waker) {
        for line in &mut self.lines {
            line.tally.bell.listen(waker);
            let reached = || if line.with_errors { line.tally.total() } else { line.tally.successes() };
            while let Some(first) = line.work.first_entry().filter(|first| first.key().0 <= reached()) {
                first.remove().start();
            }
        }
        self.lines.retain(|line| !line.work.is_empty());
    }

    /// Takes out the first work that `is` picks.
    fn take(&mut self, is: impl Fn(&Work) -> bool) -> Option<Work> {
        self.lines.iter_mut().find_map(|line| line.work.extract_if(.., |_, work| is(work)).next()).map(|(_, work)| work)
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

struct Starter {
    thread: JoinHandle<()>,
    waker: Waker,
    process: u32,
}

/// Work starts under its lock, so none is half started when a call that withdraws it returns.
#[derive(Default)]
pub struct Scheduler {
    lines: Arc<Mutex<Lines>>,
    starter: Mutex<Option<Starter>>,
}

impl Scheduler {
    pub fn queue(&self, tally: &Arc<Tally>, threshold: u64, work: Work) -> Outcome {
        let waker = self.waker()?;
        let mut all = lock(&self.lines);
        let Lines { lines, queued, .. } = &mut *all;
        let with_errors = work.request.is_some();
        let found = lines.iter().position(|line| Arc::ptr_eq(&line.tally, tally) && line.with_errors == with_errors);
        let at = found.unwrap_or_else(|| {
            lines.push(Line { tally: tally.clone(), with_errors, work: BTreeMap::new() });
            lines.len() - 1
        });
        *queued += 1;
        lines[at].work.insert((threshold, *queued), work);
        all.start_due(&waker);
        Ok(())
    }

    /// Drops the deferred work that was queued from `request`, if it still waits.
    pub fn cancel_request(&self, request: usize) -> bool {
        lock(&self.lines).take(|work| work.request == Some(request)).is_some()
    }

    /// Ends an endpoint's operation that still waits, with an error entry.
    pub fn cancel_operation(&self, channel: &Channel, context: usize) -> bool {
        let is_it = |(on, operation): &(Channel, Operation)| on.is(channel) && operation.context() == context;
        let found = lock(&self.lines).take(|work| work.request.is_none() && work.transfer().is_some_and(is_it));
        let Some(Work { task: Task::Transfer(transfer, _), .. }) = found else { return false };
        transfer.1.fail(channel, Errno(FI_ECANCELED));
        true
    }

    /// Drops all deferred work, or that which waits for one counter.
    pub fn flush(&self, only: Option<&Arc<Tally>>) {
        let is_meant = |line: &Line| line.with_errors && only.is_none_or(|tally| Arc::ptr_eq(tally, &line.tally));
        lock(&self.lines).lines.retain(|line| !is_meant(line));
    }

    /// Whether a triggered operation waits for a counter.
    pub fn awaits(&self, tally: &Arc<Tally>) -> bool {
        let is_waiting = |line: &Line| !line.with_errors && Arc::ptr_eq(tally, &line.tally) && !line.work.is_empty();
        lock(&self.lines).lines.iter().any(is_waiting)
    }

    /// Drops the work of an endpoint that is closing.
    pub fn forget(&self, channel: &Channel) {
        for line in &mut lock(&self.lines).lines {
            line.work.retain(|_, work| !work.transfer().is_some_and(|(on, _)| on.is(channel)));
        }
    }

    fn waker(&self) -> Outcome<Waker> {
        let mut starter = lock(&self.starter);
        if let Some(starter) = &*starter {
            return Ok(starter.waker.clone());
        }
        let lines = self.lines.clone();
        let thread = spawn_without_signals("selvedge-work", move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            loop {
                match &mut *lock(&lines) {
                    Lines { closing: true, .. } => return,
                    lines => lines.start_due(&waker),
                }
                thread::park();
            }
        })?;
        let waker = Waker::from(Arc::new(Unpark(thread.thread().clone())));
        Ok(starter.insert(Starter { thread, waker, process: std::process::id() }).waker.clone())
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        match lock(&self.starter).take() {
            Some(Starter { thread, waker, process }) if process == std::process::id() => {
                lock(&self.lines).closing = true;
                waker.wake();
                let _ = thread.join();
            }
            // A child has the handle, but not the thread.
            inherited => std::mem::forget(inherited),
        }
    }
}
