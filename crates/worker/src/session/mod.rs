//! A turn as a worker's owner: how it makes progress, and the ways in which it ends.

mod channels;
mod peers;
mod transfers;

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Instant;

use selvedge_engine::Face;
use selvedge_transport::Sleep;

use crate::gate::Entry;
use crate::pace;
use crate::state::State;
use crate::worker::Shared;

/// The sole right to a worker. Dropping it wakes those who sleep on the worker.
pub struct Session<'a, F: Face> {
    shared: &'a Shared<F>,
    entry: Entry<'a, State<F>>,
    /// Whether progress has found something.
    stirred: bool,
}

/// Who is to watch the worker when a session has ended.
#[derive(Clone, Copy)]
enum Successor<'a> {
    Nobody,
    /// A caller that sleeps on the worker's descriptor.
    Sleeper(&'a Waker),
    /// The service thread, on behalf of this waker.
    Delegate(&'a Waker),
    /// The service thread, which is the one that leaves.
    BackgroundTask,
}

impl<'a, F: Face> Session<'a, F> {
    #[inline(always)]
    pub(crate) fn new(shared: &'a Shared<F>, mut entry: Entry<'a, State<F>>) -> Self {
        entry.is_calm = false;
        Self { shared, entry, stirred: false }
    }

    #[inline(always)]
    pub(crate) fn state(&mut self) -> &mut State<F> {
        &mut self.entry
    }

    /// The face.
    #[inline(always)]
    pub fn face(&mut self) -> &mut F {
        &mut self.entry.engine.face
    }

    /// Takes in what has arrived and sends what waits. Returns whether anything happened.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.shared.gate.polled.store(true, Relaxed);
        let moved = self.entry.progress();
        if moved {
            (self.stirred, self.entry.pace.worked) = (true, true);
        }
        moved
    }

    /// Leaves after a poll that found nothing for the caller. After about 50 µs of those, it yields the core.
    #[inline(always)]
    pub fn leave_idle(mut self) {
        let tired = self.entry.pace.idle();
        self.leave_quietly();
        if tired {
            pace::give_way();
        }
    }

    /// Leaves, and wakes sleepers only if progress has found something.
    #[inline(always)]
    pub(crate) fn leave_quietly(self) {
        let mut this = ManuallyDrop::new(self);
        let stirred = this.stirred;
        // SAFETY: it is not dropped.
        unsafe { this.leave(stirred) };
    }

    /// Leaves in order to sleep on a [`WaitSet`](crate::WaitSet) that has the worker and this waker.
    /// False means that there is work, so the caller must make progress and try again.
    pub fn arm(mut self, waker: &Waker) -> bool {
        if self.entry.engine.take_served() && self.linger() {
            return false;
        }
        let mailbox = &self.shared.mailbox;
        match self.prepare_to_sleep(waker) {
            Sleep::Until(alarm) => {
                alarm.inspect(|_| mailbox.hurry());
                true
            }
            Sleep::No => false,
        }
    }

    /// Polls for a moment, and says whether anything came. A peer's pages follow each other closely, and to arm between
    /// them would cost both ends more than the pages do.
    fn linger(&mut self) -> bool {
        let start = Instant::now();
        while !self.progress() {
            if pace::has_spun_enough(start) {
                return false;
            }
        }
        true
    }

    pub(crate) fn prepare_to_sleep(mut self, waker: &Waker) -> Sleep {
        // What the caller has posted since its last poll must leave, or be known to wait for room.
        let State { engine, links, .. } = &mut *self.entry;
        let moved = engine.flush(links);
        let sleep = if moved || engine.needs_polling() { Sleep::No } else { self.entry.arm() };
        self.stirred |= moved;
        if sleep == Sleep::No {
            self.leave_idle();
        } else {
            self.end(Successor::Sleeper(waker));
        }
        sleep
    }

    /// Leaves the worker to the service thread. `waker` is woken once, at the next news, whoever finds it.
    pub fn hand_over(self, waker: &Waker) {
        self.end(Successor::Delegate(waker));
    }

    pub(crate) fn park(self) {
        self.end(Successor::BackgroundTask);
    }

    pub(crate) fn forget_watcher(&mut self, waker: &Waker) {
        self.entry.watchers.retain(|watcher| !watcher.will_wake(waker));
    }

    fn end(self, successor: Successor) {
        let this = ManuallyDrop::new(self);
        // SAFETY: the entry is moved out of a session that is not dropped.
        leave_slowly(this.shared, unsafe { std::ptr::read(&this.entry) }, this.stirred, successor);
    }

    /// # Safety
    /// The session must not be used again.
    #[inline(always)]
    unsafe fn leave(&mut self, news: bool) {
        // SAFETY: the caller's promise. Nobody watches a worker that was entered without the mutex.
        unsafe {
            if self.entry.is_locked() {
                leave_slowly(self.shared, std::ptr::read(&self.entry), news, Successor::Nobody);
            } else {
                self.entry.leave(false);
            }
        }
    }
}

#[cold]
fn leave_slowly<F: Face>(shared: &Shared<F>, mut entry: Entry<State<F>>, news: bool, successor: Successor) {
    let handed_over = shared.handed_over.load(Relaxed);
    // Sleepers rely on armed links, unless the service thread is there to arm them again.
    let disarmed = matches!(successor, Successor::Nobody) && !handed_over && !entry.links.is_armed();
    let mut woken = if news || disarmed { std::mem::take(&mut entry.watchers) } else { Vec::new() };
    if let Successor::Sleeper(waker) | Successor::Delegate(waker) = successor {
        if matches!(successor, Successor::Sleeper(_)) {
            woken.retain(|other| !other.will_wake(waker));
        }
        if !entry.watchers.iter().any(|other| other.will_wake(waker)) {
            entry.watchers.push(waker.clone());
        }
    }
    let handed_over = handed_over && !news || matches!(successor, Successor::Delegate(_));
    let parks = matches!(successor, Successor::BackgroundTask);
    shared.handed_over.store(handed_over, Relaxed);
    let was_parked = shared.parked.load(Relaxed);
    if was_parked != parks {
        shared.parked.store(parks, SeqCst);
    }
    let watched = parks || !entry.watchers.is_empty();
    // SAFETY: the entry is ours, and ends here.
    unsafe { entry.leave(watched) };
    if !parks && (was_parked || handed_over) {
        shared.mailbox.poke();
    }
    for task in woken {
        selvedge_base::system::contain_panic(|| task.wake());
    }
}

impl<F: Face> Drop for Session<'_, F> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        unsafe { self.leave(true) };
    }
}
