//! Chooses how payloads are stored in a ring: through the cache, or past it.
//!
//! An ordinary store must first take its line from the consumer's cache. Between chiplets or sockets that can be ten
//! times slower than going through memory, and within one it can be faster. No feature bit tells which, and threads
//! move, so each ring times both now and then.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::window::SHORT_LAP;

/// Shorter payloads always go through the cache.
pub const SHORTEST: usize = 512;
/// Payloads are timed apart on either side of these sizes, since passing the cache has a fixed cost.
const BOUNDS: [usize; 3] = [1 << 10, 2 << 10, 8 << 10];
/// How many times slower, in tenths, the cache must be to be passed, since the consumer must then read from memory.
/// For short payloads, the fences of a trial hide most of the difference.
const WORTH_PASSING: [u32; BOUNDS.len() + 1] = [13, 13, 20, 22];
const SAMPLES: usize = 3;
/// The bytes until the first trial, and the most laps between trials.
const FIRST_PERIOD: usize = 2 * SHORT_LAP;
const LAPS_PER_TRIAL: usize = 24;

#[derive(Clone, Copy)]
struct Choice {
    streams: bool,
    /// The bytes until the next trial.
    countdown: usize,
    period: usize,
    /// The trial's stores so far, and their nanoseconds for each 4 KiB: through the cache, and then past it.
    timed: usize,
    costs: [[u32; SAMPLES]; 2],
}

pub struct Stores([Choice; BOUNDS.len() + 1]);

impl Default for Stores {
    fn default() -> Self {
        let (countdown, period) = (FIRST_PERIOD, FIRST_PERIOD);
        Self([Choice { streams: false, countdown, period, timed: 0, costs: Default::default() }; _])
    }
}

impl Stores {
    #[inline]
    fn class(len: usize) -> usize {
        BOUNDS.iter().filter(|&&bound| len >= bound).count()
    }

    /// Whether a payload would pass the cache. The cache's speed depends on who last held a line, so a trial follows a
    /// whole `lap` through it.
    #[inline]
    pub fn would_stream(&self, len: usize, lap: usize) -> bool {
        let choice = &self.0[Self::class(len)];
        choice.streams && choice.countdown > lap + SHORT_LAP && len >= SHORTEST
    }

    /// Copies `from` to `to`, which is as long. A release store after it publishes the bytes.
    #[inline]
    pub fn copy(&mut self, to: &mut [u8], from: &[u8], lap: usize) {
        let streams = self.would_stream(from.len(), lap);
        let choice = &mut self.0[Self::class(from.len())];
        if choice.countdown == 0 {
            return choice.time(to, from, lap);
        }
        store(streams, to, from);
        choice.countdown = choice.countdown.saturating_sub(from.len());
    }
}

impl Choice {
    #[cold]
    fn time(&mut self, to: &mut [u8], from: &[u8], lap: usize) {
        let (way, sample) = (self.timed / SAMPLES, self.timed % SAMPLES);
        fence(Ordering::SeqCst);
        let start = Instant::now();
        store(way == 1, to, from);
        fence(Ordering::SeqCst);
        self.costs[way][sample] = (start.elapsed().as_nanos().min(1 << 20) as usize * 4096 / from.len()) as u32;
        self.timed = (self.timed + 1) % (2 * SAMPLES);
        if self.timed == 0 {
            let [cached, streamed] = self.costs.map(|mut costs| *costs.select_nth_unstable(SAMPLES / 2).1);
            let streams = 10 * cached > WORTH_PASSING[Stores::class(from.len())] * streamed;
            // A new choice is soon checked again. A trial is dearer while the cache is passed, since it takes a lap.
            let unit = if streams { lap } else { SHORT_LAP };
            let wanted = if std::mem::replace(&mut self.streams, streams) == streams { 2 * self.period } else { 0 };
            self.period = wanted.clamp(unit + FIRST_PERIOD, LAPS_PER_TRIAL * unit);
            self.countdown = self.period;
        }
    }
}

/// Asks for a line that is about to be read. The address need not be valid.
#[inline(always)]
pub fn prefetch(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint, which touches nothing and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast())
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
    };
    _ = line;
}

/// Asks for the lines of a range, so that a later store need not wait for them.
#[inline(always)]
pub fn claim(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..len).step_by(64) {
        // SAFETY: it is a hint, which touches nothing and never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) start.wrapping_add(line), options(nostack, readonly, preserves_flags))
        };
    }
    #[cfg(target_arch = "aarch64")]
    for line in (0..len).step_by(64) {
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) start.wrapping_add(line), options(nostack, readonly, preserves_flags))
        };
    }
    _ = (start, len);
}

#[inline]
fn store(streams: bool, to: &mut [u8], from: &[u8]) {
    if streams { selvedge_domain::copy_past_cache(to, from) } else { selvedge_domain::copy(to, from) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_and_their_trials_copy_every_byte_and_no_more() {
        #[repr(align(64))]
        struct Lines([u8; 9000]);
        let from: Vec<u8> = (0..9000u32).map(|at| (at % 251) as u8 + 1).collect();
        let mut stores = Stores::default();
        for len in (SHORTEST..8900).step_by(7) {
            for chosen in [true, false] {
                let (mut to, from) = (Lines([0; 9000]), &from[len % 64..][..len]);
                if chosen {
                    stores.copy(&mut to.0[..len], from, SHORT_LAP)
                } else {
                    store(true, &mut to.0[..len], from)
                }
                assert_eq!(&to.0[..len], from);
                assert!(to.0[len..].iter().all(|&byte| byte == 0));
            }
        }
    }
}
