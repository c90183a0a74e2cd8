//! How much of its ring of bytes a producer uses before it starts over.
//!
//! A line is twice as quick to write again once it has left the producer's own cache, so a lap should be several
//! times that cache. That much memory is given only to a process's first few busy rings, and only while their thread
//! has its core to itself. Ranks that share a core share its cache, and do best with as few lines as possible.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::ring::DATA;

pub const SHORT_LAP: usize = 256 << 10;
const LONG_LAPS_MAX: usize = 4;
/// A ring counts as busy after this many short laps in a row with the core to itself.
const LAPS_TO_LENGTHEN: u32 = 8;
const RESTARTS_PER_LAP: u32 = 16;

static LONG_LAPS: AtomicUsize = AtomicUsize::new(0);

pub struct RingWindow {
    pub len: usize,
    finished: u32,
    /// Whether the thread lost its core more than once in the last short lap, and how often it had by its end.
    pub crowded: bool,
    switches: i64,
    restarts: u32,
}

impl Default for RingWindow {
    fn default() -> Self {
        Self { len: SHORT_LAP, finished: 0, crowded: false, switches: 0, restarts: 0 }
    }
}

impl RingWindow {
    /// Notes that a crowded ring has started over. A number of those count as a lap.
    pub fn note_restart(&mut self) {
        self.restarts = self.restarts.wrapping_add(1);
        if self.restarts.is_multiple_of(RESTARTS_PER_LAP) {
            self.finish();
        }
    }

    /// Notes that a lap has been run to its end.
    #[cold]
    pub fn finish(&mut self) {
        if self.len > SHORT_LAP {
            return;
        }
        let switches = involuntary_switches();
        self.crowded = switches.abs_diff(std::mem::replace(&mut self.switches, switches)) > 1;
        self.finished = if self.crowded { 0 } else { self.finished.saturating_add(1) };
        let take_place =
            || LONG_LAPS.try_update(Relaxed, Relaxed, |taken| (taken < LONG_LAPS_MAX).then_some(taken + 1));
        if self.finished >= LAPS_TO_LENGTHEN && take_place().is_ok() {
            let cache = selvedge_domain::cache_size(libc::_SC_LEVEL2_CACHE_SIZE).unwrap_or(0);
            self.len = (4 * cache).next_power_of_two().clamp(4 * SHORT_LAP, DATA);
        }
    }
}

/// How often this thread has yielded its core or been put off it.
fn involuntary_switches() -> i64 {
    // SAFETY: zeros are a valid record, which the kernel fills.
    unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}

impl Drop for RingWindow {
    fn drop(&mut self) {
        LONG_LAPS.fetch_sub(usize::from(self.len > SHORT_LAP), Relaxed);
    }
}
