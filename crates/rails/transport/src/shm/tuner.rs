//! Chooses how a long message comes: by direct copy, or as a stream through the ring.
//!
//! A stream is up to twice as fast while both ends run and the kernel's copy is slow. A direct copy wins when the
//! sender is busy elsewhere or shares a core. Neither shows in a feature bit, so the receiver times both.
//!
//! In an exchange, a stream is slow while its sender is busy with a direct copy of its own, so neither end would gain by
//! changing alone. There one end leads, and the other does as it does.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

/// Messages are timed apart on either side of these sizes, which fit different caches.
const BOUNDS: [usize; 2] = [512 << 10, 8 << 20];
const SIZES: usize = BOUNDS.len() + 1;
/// The follower chooses for itself once it has had this many messages of a size and the leader none.
const FOLLOWED_MAX: u32 = 64;
/// A way is judged by the median of this many samples, which make a round.
const SAMPLES: usize = 3;
/// Streams that overlap make one sample, up to this many bytes.
const SAMPLE_MAX: u64 = 8 << 20;
/// The rounds between two tries of the slower way. The gap doubles while it stays slower.
const GAPS: (u32, u32) = (8, 512);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Way {
    #[default]
    Direct,
    Stream,
}

/// For each size, the leader's next way in an exchange, and above that bit a count of its messages. It lies in the pair's memory.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Lead([AtomicU32; SIZES]);

#[derive(Clone, Copy, Default)]
struct Class {
    way: Way,
    /// Nanoseconds for each 4 KiB in the last round of each way, or zero.
    costs: [u64; 2],
    samples: [u64; SAMPLES],
    taken: usize,
    gap: u32,
    rounds: u32,
}

#[derive(Clone, Copy)]
struct Sample {
    class: usize,
    way: Way,
    start: Instant,
    bytes: u64,
}

/// Its counts of bytes are those that the ring has delivered.
pub struct Tuner {
    /// The count at which a stream's sample ends.
    due: u64,
    /// The count at which every stream has ended.
    expected: u64,
    sample: Option<Sample>,
    /// The sample is a direct copy that nobody helps with, so the caller's own work until its first pull is no cost of it.
    awaits_pull: bool,
    /// Each size alone, and then in an exchange.
    classes: [Class; 2 * SIZES],
    lead: NonNull<Lead>,
    /// Unless we lead: the leader's last word for each size, and for how many more messages that holds.
    followed: Option<[(u32, u32); SIZES]>,
}

// SAFETY: the pointer leads to atomics that outlive it.
unsafe impl Send for Tuner {}

impl Tuner {
    /// # Safety
    /// `lead` must outlive the result.
    pub unsafe fn new(lead: &Lead, leads: bool) -> Self {
        let (classes, followed) = (Default::default(), (!leads).then(Default::default));
        Self { due: u64::MAX, expected: 0, sample: None, awaits_pull: false, classes, lead: lead.into(), followed }
    }

    fn lead(&self, size: usize) -> &AtomicU32 {
        // SAFETY: the promise of `new`.
        &unsafe { self.lead.as_ref() }.0[size]
    }

    /// The leader's way for an exchange, if that is another end and has one.
    fn follow(&mut self, size: usize) -> Option<Way> {
        let word = self.lead(size).load(Relaxed);
        let (last, left) = &mut self.followed.as_mut()?[size];
        *left = if std::mem::replace(last, word) == word { left.checked_sub(1)? } else { FOLLOWED_MAX };
        Some(if word & 1 == Way::Stream as u32 { Way::Stream } else { Way::Direct })
    }

    fn publish(&self, class: usize) {
        if let Some(size) = class.checked_sub(SIZES).filter(|_| self.followed.is_none()) {
            let count = (self.lead(size).load(Relaxed) | 1).wrapping_add(1);
            self.lead(size).store(count | self.classes[class].way as u32, Relaxed);
        }
    }

    fn record(&mut self, sample: Sample, now: Instant) {
        self.classes[sample.class].record(sample, now);
        self.publish(sample.class);
    }

    /// Picks the way for a message. No direct copy is open.
    pub fn start(&mut self, len: usize, is_exchange: bool, received: u64, now: Instant) -> Way {
        let (size, bytes) = (BOUNDS.iter().filter(|&&bound| len >= bound).count(), len as u64);
        let class = size + if is_exchange { SIZES } else { 0 };
        let way = is_exchange.then(|| self.follow(size)).flatten().unwrap_or(self.classes[class].way);
        let alone = self.expected <= received;
        if way == Way::Stream {
            self.expected = self.expected.max(received) + bytes;
        }
        match &mut self.sample {
            _ if alone => {
                self.sample = Some(Sample { class, way, start: now, bytes });
                self.due = if way == Way::Stream { self.expected } else { u64::MAX };
                self.awaits_pull = is_exchange && way == Way::Direct;
            }
            Some(sample) if way == Way::Stream && sample.bytes < SAMPLE_MAX => {
                (sample.bytes, self.due) = (sample.bytes + bytes, self.due.saturating_add(bytes));
            }
            _ => {}
        }
        way
    }

    #[inline(always)]
    pub fn note_received(&mut self, received: u64) {
        if received >= self.due {
            self.end_stream(received, Instant::now());
        }
    }

    #[cold]
    fn end_stream(&mut self, received: u64, now: Instant) {
        self.due = u64::MAX;
        let Some(sample) = self.sample.take() else { return };
        self.record(sample, now);
        if self.expected > received {
            (self.sample, self.due) =
                (Some(Sample { start: now, bytes: self.expected - received, ..sample }), self.expected);
        }
    }

    pub fn note_pull(&mut self) {
        if let (true, Some(sample)) = (std::mem::take(&mut self.awaits_pull), &mut self.sample) {
            sample.start = Instant::now();
        }
    }

    pub fn end_direct(&mut self, now: Instant) {
        if let Some(sample) = self.sample.take_if(|sample| sample.way == Way::Direct) {
            self.record(sample, now);
        }
    }
}

impl Class {
    /// A direct copy leaves the sender free, so it wins a close contest.
    fn best(&self) -> Way {
        let [direct, stream] = self.costs;
        if stream + stream / 16 < direct { Way::Stream } else { Way::Direct }
    }

    fn record(&mut self, Sample { way, start, bytes, .. }: Sample, now: Instant) {
        if way != self.way {
            return;
        }
        self.samples[self.taken] = ((now - start).as_nanos() * 4096 / u128::from(bytes.max(1))).max(1) as u64;
        self.taken = (self.taken + 1) % SAMPLES;
        if self.taken > 0 {
            return;
        }
        let before = self.best();
        self.costs[way as usize] = *self.samples.select_nth_unstable(SAMPLES / 2).1;
        self.way = self.best();
        if self.way != before {
            (self.gap, self.rounds) = (GAPS.0, 0);
        }
        self.rounds += 1;
        if self.rounds > self.gap {
            (self.gap, self.rounds) = ((2 * self.gap).min(GAPS.1), 0);
            self.way = if self.way == Way::Direct { Way::Stream } else { Way::Direct };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Runs windows of messages that take the given microseconds by each way, and returns the share of streams.
    fn share(tuner: &mut Tuner, (now, received): &mut (Instant, u64), window: usize, costs: [u64; 2]) -> usize {
        const LEN: usize = 1 << 20;
        let mut streams = 0;
        for _ in 0..2000 {
            let mut open = 0;
            for _ in 0..window {
                if tuner.start(LEN, false, *received, *now) == Way::Stream {
                    open += 1;
                } else {
                    *now += Duration::from_micros(costs[0]);
                    tuner.end_direct(*now);
                }
            }
            for _ in 0..open {
                (*now, *received) = (*now + Duration::from_micros(costs[1]), *received + LEN as u64);
                if *received >= tuner.due {
                    tuner.end_stream(*received, *now);
                }
            }
            streams += open;
        }
        100 * streams / (2000 * window)
    }

    #[test]
    fn an_exchange_finds_the_way_that_is_faster_only_when_both_take_it() {
        const LEN: usize = 1 << 20;
        let (lead, mut now, mut received, mut streams) = (Lead::default(), Instant::now(), [0; 2], 0);
        // SAFETY: the lead is dropped last.
        let mut ends = [true, false].map(|leads| unsafe { Tuner::new(&lead, leads) });
        for _ in 0..2000 {
            let ways = [0, 1].map(|end| ends[end].start(LEN, true, received[end], now));
            streams += usize::from(ways == [Way::Stream; 2]);
            for (end, tuner) in ends.iter_mut().enumerate() {
                if ways[end] == Way::Direct {
                    tuner.end_direct(now + Duration::from_micros(100));
                } else {
                    received[end] += LEN as u64;
                    let took = if ways[1 - end] == Way::Stream { 60 } else { 130 };
                    tuner.end_stream(received[end], now + Duration::from_micros(took));
                }
            }
            now += Duration::from_millis(1);
        }
        assert!(streams > 1950, "{streams}");
    }

    #[test]
    fn the_faster_way_takes_nearly_all_and_a_change_is_noticed() {
        for window in [1, 3, 20] {
            let (lead, clock) = (Lead::default(), &mut (Instant::now(), 0));
            // SAFETY: the lead is dropped last.
            let tuner = &mut unsafe { Tuner::new(&lead, true) };
            assert!(share(tuner, clock, window, [100, 60]) >= 98, "{window}");
            assert!(share(tuner, clock, window, [100, 10_000]) <= 2, "{window}");
            share(tuner, clock, window, [100, 60]);
            assert!(share(tuner, clock, window, [100, 60]) >= 98, "{window}");
        }
    }
}
