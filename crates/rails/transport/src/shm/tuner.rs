//! Chooses how a long message comes: by direct copy, or as a stream through the ring.
//!
//! A stream is up to twice as fast while both ends run and the kernel's copy is slow. A direct copy wins when the
//! sender is busy elsewhere or shares a core. Neither shows in a feature bit, so the receiver times both.

use std::time::Instant;

/// Messages are timed apart on either side of these sizes, which fit different caches.
const BOUNDS: [usize; 2] = [512 << 10, 8 << 20];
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
    classes: [Class; BOUNDS.len() + 1],
}

impl Default for Tuner {
    fn default() -> Self {
        Self { due: u64::MAX, expected: 0, sample: None, classes: Default::default() }
    }
}

impl Tuner {
    /// Picks the way for a message. No direct copy is open.
    pub fn start(&mut self, len: usize, received: u64, now: Instant) -> Way {
        let (class, bytes) = (BOUNDS.iter().filter(|&&bound| len >= bound).count(), len as u64);
        let (way, alone) = (self.classes[class].way, self.expected <= received);
        if way == Way::Stream {
            self.expected = self.expected.max(received) + bytes;
        }
        match &mut self.sample {
            _ if alone => {
                self.sample = Some(Sample { class, way, start: now, bytes });
                self.due = if way == Way::Stream { self.expected } else { u64::MAX };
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
        self.classes[sample.class].record(sample, now);
        if self.expected > received {
            (self.sample, self.due) =
                (Some(Sample { start: now, bytes: self.expected - received, ..sample }), self.expected);
        }
    }

    pub fn end_direct(&mut self, now: Instant) {
        if let Some(sample) = self.sample.take_if(|sample| sample.way == Way::Direct) {
            self.classes[sample.class].record(sample, now);
        }
    }
}

impl Class {
    /// A direct copy leaves the sender free, so it wins a close tuner.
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
                if tuner.start(LEN, *received, *now) == Way::Stream {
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
    fn the_faster_way_takes_nearly_all_and_a_change_is_noticed() {
        for window in [1, 3, 20] {
            let (tuner, clock) = (&mut Tuner::default(), &mut (Instant::now(), 0));
            assert!(share(tuner, clock, window, [100, 60]) >= 98, "{window}");
            assert!(share(tuner, clock, window, [100, 10_000]) <= 2, "{window}");
            share(tuner, clock, window, [100, 60]);
            assert!(share(tuner, clock, window, [100, 60]) >= 98, "{window}");
        }
    }
}
