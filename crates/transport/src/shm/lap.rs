//! How much of its ring of bytes a producer uses before it starts over.
//!
//! A line is twice as quick to write again once it has left the producer's own cache, so a lap should be several
//! times that cache. That much memory is given only to a process's first few busy rings.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::ring::DATA;

pub const SHORT_LAP: usize = 256 << 10;
const LONG_LAPS_MAX: usize = 4;
/// A ring counts as busy after this many short laps.
const LAPS_TO_LENGTHEN: u32 = 8;

static LONG_LAPS: AtomicUsize = AtomicUsize::new(0);

pub struct Lap {
    pub len: usize,
    finished: u32,
}

impl Default for Lap {
    fn default() -> Self {
        Self { len: SHORT_LAP, finished: 0 }
    }
}

impl Lap {
    /// Notes that a lap has been run to its end.
    #[cold]
    pub fn finish(&mut self) {
        self.finished = self.finished.saturating_add(1);
        let take_place =
            || LONG_LAPS.try_update(Relaxed, Relaxed, |taken| (taken < LONG_LAPS_MAX).then_some(taken + 1));
        if self.len == SHORT_LAP && self.finished >= LAPS_TO_LENGTHEN && take_place().is_ok() {
            // SAFETY: it only reads a figure, which is zero or negative if unknown.
            let cache = usize::try_from(unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) }).unwrap_or(0);
            self.len = (4 * cache).next_power_of_two().clamp(4 * SHORT_LAP, DATA);
        }
    }
}

impl Drop for Lap {
    fn drop(&mut self) {
        LONG_LAPS.fetch_sub(usize::from(self.len > SHORT_LAP), Relaxed);
    }
}
