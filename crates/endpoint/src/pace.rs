//! Decides when a thread that polls in vain gives up its core, for jobs with more ranks than cores.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long a thread spins before it yields, while it seems to have its core to itself.
const PATIENCE: Duration = Duration::from_micros(50);
/// A yield that takes longer than this let somebody else run.
const SHARED: Duration = Duration::from_micros(4);
/// The clock is read once in this many empty polls.
const POLLS_PER_LOOK: u32 = 64;

thread_local! {
    /// When any worker on this thread was last seen to work, and how long it spins after that.
    /// They are the thread's, so that an idle worker does not slow a busy one beside it.
    static RUN: Cell<(Option<Instant>, Duration)> = const { Cell::new((None, PATIENCE)) };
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
        due && self.look()
    }

    #[cold]
    fn look(&mut self) -> bool {
        let (now, (last_work, patience)) = (Instant::now(), RUN.get());
        let last_work = last_work.filter(|_| !std::mem::take(&mut self.worked)).unwrap_or(now);
        RUN.set((Some(last_work), patience));
        let spent = now - last_work >= patience;
        self.countdown =
            if spent { 0 } else { POLLS_PER_LOOK * patience.as_micros() as u32 / PATIENCE.as_micros() as u32 };
        spent
    }
}

/// Yields the core. Patience halves if somebody took it, and grows back if nobody did.
#[cold]
pub fn give_way() {
    let (start, (last_work, patience)) = (Instant::now(), RUN.get());
    std::thread::yield_now();
    let patience = match start.elapsed() > SHARED {
        true => patience / 2,
        false => (patience + patience / 4 + Duration::from_nanos(100)).min(PATIENCE),
    };
    RUN.set((last_work, patience));
}

/// Whether a thread that has polled in vain since `since` should sleep.
pub fn has_spun_enough(since: Instant) -> bool {
    since.elapsed() >= PATIENCE
}
