//! A clock that leaves out the time for which the process was stopped. Deadlines that judge a peer use it.
//!
//! Nothing tells a library that it was stopped, so the clock takes a long gap between two readings for a stop.
//! Whoever waits for a deadline must therefore see to it that the clock is read at every [`TICK`], as sleeping until
//! [`RunTime::next_look`] does. Any thread's reading will do. Unread, the clock runs slow, and never fast.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// How often the clock must be read in order to keep time.
pub const TICK: Duration = Duration::from_millis(100);
/// The most that a gap between two readings counts for, and so the most that a stop does.
const GAP_MAX: Duration = Duration::from_millis(250);

/// A reading of the clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunTime(Duration);

impl RunTime {
    /// Reads the clock.
    pub fn now() -> Self {
        static CLOCK: Clock = Clock::new();
        CLOCK.read(clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default())
    }

    /// How long the process has run since then.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    /// When to wake while waiting for this deadline. `None` means that it has passed.
    pub fn next_look(self) -> Option<Instant> {
        let left = self - Self::now();
        (!left.is_zero()).then(|| Instant::now() + left.min(TICK))
    }
}

impl Add<Duration> for RunTime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

/// The difference is zero if `earlier` is later.
impl Sub for RunTime {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// It has no lock, so the child of a `fork` can go on reading it.
struct Clock {
    last_read_ns: AtomicU64,
    run_ns: AtomicU64,
}

impl Clock {
    const fn new() -> Self {
        Self { last_read_ns: AtomicU64::new(0), run_ns: AtomicU64::new(0) }
    }

    fn read(&self, monotonic: Duration) -> RunTime {
        let now = monotonic.as_nanos() as u64;
        let gap = now.saturating_sub(self.last_read_ns.fetch_max(now, Relaxed));
        let step = gap.min(GAP_MAX.as_nanos() as u64);
        RunTime(Duration::from_nanos(self.run_ns.fetch_add(step, Relaxed) + step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_count_in_full_and_a_stop_hardly_at_all() {
        let clock = Clock::new();
        let start = clock.read(TICK);
        let ticked = (2..=101).map(|tick| clock.read(tick * TICK)).max().unwrap();
        assert_eq!(ticked - start, 100 * TICK);
        let resumed = clock.read(Duration::from_secs(3600));
        assert_eq!(resumed - ticked, GAP_MAX);
        assert_eq!(clock.read(Duration::from_secs(3599)), resumed, "a thread that was overtaken adds nothing");
    }
}
