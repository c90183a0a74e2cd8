//! Finds how many sockets each pair of addresses should have, by trying more and keeping them if the rate rises.
//! One sample can mislead on a busy host, so each later round first tries fewer. It does no I/O and reads no clock.

use std::time::{Duration, Instant};

use crate::tcp::Sample;

const FACTOR: usize = 4;
/// More sockets stay if they raise the rate by this much.
const WORTHWHILE: f64 = 1.25;
/// If they bring this share of what they could, more are tried at once.
const PROMISING: f64 = 0.6;
/// No socket can raise a rate that is this close to what the interfaces state.
const FULL: f64 = 0.85;
/// The busy time that is left out after a change, and that which is then measured. Each also takes some round trips.
const SETTLING: (Duration, u32) = (Duration::from_millis(1), 8);
const MEASURING: (Duration, u32) = (Duration::from_millis(6), 16);
/// How long to wait before the next trial: at first, and at most.
const PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(256));

/// What a rail is like now.
#[derive(Clone, Copy)]
pub struct Conditions {
    /// The most sockets that a pair may have.
    pub most: usize,
    /// What the pairs can carry together, in bytes a second, if all say.
    pub stated: Option<f64>,
    pub round_trip: Duration,
}

pub struct Growth {
    sockets: usize,
    /// During a trial: the number before it, and the rate that those had.
    before: Option<(usize, f64)>,
    /// The rate that the sockets had in the last round. It outweighs one slow sample, and no more.
    earned: f64,
    /// What the rail had carried when it last changed, and when it had settled.
    changed: Option<Sample>,
    settled: Option<Sample>,
    paused_until: Option<Instant>,
    pause: Duration,
}

impl Default for Growth {
    fn default() -> Self {
        Self {
            sockets: 1,
            before: None,
            earned: 0.0,
            changed: None,
            settled: None,
            paused_until: None,
            pause: PAUSES.0,
        }
    }
}

impl Growth {
    /// How many sockets each pair should have.
    pub fn sockets(&self) -> usize {
        self.sockets
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|&until| now < until)
    }

    /// Notes that sockets are coming or going, so that what was measured counts for nothing.
    pub fn note_change(&mut self) {
        (self.changed, self.settled) = (None, None);
    }

    /// Gives up a trial that the traffic did not outlast.
    pub fn note_idle(&mut self) {
        self.sockets = self.before.take().map_or(self.sockets, |(sockets, _)| sockets);
        self.note_change();
    }

    /// Takes what the rail has `carried` so far with the sockets that were asked for.
    pub fn observe(&mut self, carried: Sample, conditions: Conditions, now: Instant) {
        let is_over = |start: Sample, (time, trips): (Duration, u32)| {
            carried.since(start).busy >= time + trips * conditions.round_trip
        };
        if self.paused_until(now).is_some() || !is_over(*self.changed.get_or_insert(carried), SETTLING) {
            return;
        }
        let start = *self.settled.get_or_insert(carried);
        if is_over(start, MEASURING) {
            self.note_change();
            self.conclude(carried.since(start).rate(), conditions, now);
        }
    }

    fn conclude(&mut self, rate: f64, Conditions { most, stated, .. }: Conditions, now: Instant) {
        // The rate that more sockets would have to beat, if they are worth a trial.
        let to_beat = match self.before.take() {
            None if self.sockets > 1 => {
                self.before = Some((self.sockets, rate));
                self.sockets = self.sockets.div_ceil(FACTOR);
                return;
            }
            None => Some(rate),
            Some((more, before)) if more > self.sockets && before.max(self.earned) >= WORTHWHILE * rate => {
                (self.sockets, self.earned) = (more, before);
                Some(before)
            }
            Some((more, _)) if more > self.sockets => {
                (self.earned, self.pause) = (rate, PAUSES.0);
                None
            }
            Some((fewer, before)) if rate < WORTHWHILE * before => {
                self.sockets = fewer;
                None
            }
            Some((fewer, before)) => {
                (self.earned, self.pause) = (rate, PAUSES.0);
                (rate / before >= PROMISING * self.sockets as f64 / fewer as f64).then_some(rate)
            }
        };
        if let Some(rate) = to_beat
            && self.sockets < most
            && stated.is_none_or(|stated| rate < FULL * stated)
        {
            self.before = Some((self.sockets, rate));
            self.sockets = most.min(FACTOR * self.sockets);
        } else {
            self.paused_until = Some(now + self.pause);
            self.pause = PAUSES.1.min(FACTOR as u32 * self.pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The numbers of sockets that a second of traffic goes through, if each flow and the whole have these limits.
    fn numbers(flow: u64, whole: u64, stated: Option<f64>) -> Vec<usize> {
        numbers_in(1000, stated, |sockets, _| whole.min(flow * sockets))
    }

    /// The same for `milliseconds`, in each of which so many sockets carry `bytes`.
    fn numbers_in(milliseconds: u64, stated: Option<f64>, bytes: impl Fn(u64, u64) -> u64) -> Vec<usize> {
        let (mut growth, mut carried, start) = (Growth::default(), Sample::default(), Instant::now());
        let conditions = Conditions { most: 32, stated, round_trip: Duration::from_micros(100) };
        let step = |at| {
            let sockets = growth.sockets();
            carried.add(bytes(sockets as u64, at), Duration::from_millis(1));
            growth.observe(carried, conditions, start + Duration::from_millis(at));
            sockets
        };
        let mut numbers: Vec<_> = (0..milliseconds).map(step).collect();
        numbers.dedup();
        numbers
    }

    #[test]
    fn sockets_stay_only_if_they_raise_the_rate() {
        assert_eq!(numbers(100, 800, None), [1, 4, 16]);
        assert_eq!(numbers(100, 100_000, None), [1, 4, 16, 32]);
        assert_eq!(numbers(100, 400, None), [1, 4, 16, 4]);
        assert_eq!(numbers(100, 110, None), [1, 4, 1]);
    }

    #[test]
    fn sockets_that_a_slow_start_made_look_good_go_again() {
        assert_eq!(numbers_in(3000, None, |_, at| if at < 11 { 60 } else { 100 }), [1, 4, 1]);
    }

    #[test]
    fn sockets_that_one_burst_made_look_good_go_again() {
        let numbers = numbers_in(15_000, None, |sockets, at| if sockets == 4 && at < 100 { 150 } else { 100 });
        assert_eq!(numbers.last(), Some(&1), "{numbers:?}");
    }

    #[test]
    fn sockets_that_help_outlast_a_slow_moment() {
        let bytes =
            |sockets: u64, at| if sockets == 16 && at > 2000 && at < 2045 { 100 } else { 800.min(100 * sockets) };
        let kept = *numbers_in(20_000, None, bytes).last().unwrap();
        assert_eq!(bytes(kept as u64, 20_000), 800, "{kept} sockets do not fill the link");
        assert_eq!(numbers_in(3000, None, |sockets, _| 800.min(100 * sockets)), [1, 4, 16, 4, 32, 16]);
    }

    #[test]
    fn none_is_tried_on_a_link_that_is_full() {
        assert_eq!(numbers(100, 100, Some(110e3)), [1]);
    }
}
