//! Decides when a thread that polls in vain gives up its core, for jobs with more ranks than cores.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long a thread spins before it yields, while it seems to have its core to itself.
const PATIENCE: Duration = Duration::from_micros(50);
/// A yield that takes longer than this let somebody else run.
const SHARED: Duration = Duration::from_micros(4);
/// The clock is read once in this many empty polls.
const POLLS_PER_LOOK: u32 = 64;
/// Callers poll a few times between their own yields. This many looks in quick succession show that one is spinning.
const SPINNING: u32 = 4;
/// A thread whose polls are far apart still yields once in this many looks, since they may just be slow.
const LOOKS_PER_YIELD: u32 = 32;

/// A thread's run of empty polls. It is the thread's, so that an idle worker does not slow a busy one beside it.
#[derive(Clone, Copy)]
struct Run {
    start: Option<Instant>,
    last_look: Option<Instant>,
    /// The looks since the run began or the last yield.
    looks: u32,
    /// The latest looks that came soon after the one before.
    close_looks: u32,
    patience: Duration,
}

thread_local! {
    static RUN: Cell<Run> = const { Cell::new(Run { start: None, last_look: None, looks: 0, close_looks: 0, patience: PATIENCE }) };
}

#[derive(Default)]
pub struct Pace {
    /// The empty polls until the next look at the clock.
    countdown: u32,
    pub worked: bool,
}

impl Pace {
    /// Notes an empty poll, and says whether to [`give_way`].
    #[inline(always)]
    pub fn idle(&mut self) -> bool {
        let due = self.countdown == 0;
        self.countdown = self.countdown.wrapping_sub(1);
        due && self.look(Instant::now())
    }

    /// As [`idle`](Self::idle), unless the clock must be read. Says whether it has noted the poll.
    #[inline(always)]
    pub fn idle_quietly(&mut self) -> bool {
        self.countdown.checked_sub(1).map(|countdown| self.countdown = countdown).is_some()
    }

    #[cold]
    fn look(&mut self, now: Instant) -> bool {
        let Run { start, last_look, looks, close_looks, patience } = RUN.get();
        self.countdown = POLLS_PER_LOOK * patience.as_micros() as u32 / PATIENCE.as_micros() as u32;
        let start = start.filter(|_| !std::mem::take(&mut self.worked));
        let looks = start.map_or(0, |_| looks + 1);
        // A caller that yields between its polls is not spinning, and a second yield would only delay it.
        let close = last_look.is_some_and(|last| now - last < SHARED * (self.countdown + 1));
        let close_looks = if close { close_looks.saturating_add(1) } else { 0 };
        RUN.set(Run { start: start.or(Some(now)), last_look: Some(now), looks, close_looks, patience });
        start.is_some_and(|start| now - start >= patience) && (close_looks >= SPINNING || looks >= LOOKS_PER_YIELD)
    }
}

/// Yields the core. Patience halves if somebody took it. If nobody did, it grows back and a new run starts.
#[cold]
pub fn give_way() {
    let (before, run) = (Instant::now(), RUN.get());
    std::thread::yield_now();
    let now = Instant::now();
    RUN.set(match now - before > SHARED {
        true => Run { last_look: Some(now), looks: 0, patience: run.patience / 2, ..run },
        false => {
            let patience = (run.patience + run.patience / 4 + Duration::from_nanos(100)).min(PATIENCE);
            Run { start: Some(now), last_look: Some(now), looks: 0, patience, ..run }
        }
    });
}

/// Yields the core if this thread armed a worker a moment ago too, and so spins instead of sleeping.
/// The caller holds no lock.
pub fn note_armed() {
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });
    if LAST.get().is_some_and(|last| last.elapsed() < PATIENCE / 2) {
        std::thread::yield_now();
    }
    LAST.set(Some(Instant::now()));
}

/// Whether a thread that has polled in vain since `since` should sleep.
pub fn has_spun_enough(since: Instant) -> bool {
    since.elapsed() >= PATIENCE
}
