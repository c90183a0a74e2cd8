//! What one socket of a striped rail has been given, and how well it keeps up. It does no I/O and reads no clock.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

/// A piece takes about this long on its socket. So unequal sockets finish a transfer at nearly the same time.
const PIECE_TIME: Duration = Duration::from_micros(250);
pub const PIECE_MIN: usize = 16 << 10;
const PIECE_FIRST: usize = 32 << 10;
const PIECE_MAX: usize = 1 << 20;
/// A socket that takes this much and never falls behind has no rate to measure, and gets longer pieces.
const EFFORTLESS: u64 = 2 << 20;
/// The busy time over which the rate for pieces is measured, and that by which a socket is judged.
const BRIEF: Duration = Duration::from_millis(4);
const THOROUGH: Duration = Duration::from_millis(40);
/// Pieces that follow each other within this time are remembered as one.
const MERGE_WITHIN: Duration = Duration::from_millis(1);
/// How long a socket that was late or slow is left alone: at first, and when that keeps happening.
const RESTS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(4));

/// Bytes that the peer's kernel acknowledged, and the time for which any were waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    pub bytes: u64,
    pub busy: Duration,
}

impl Sample {
    pub fn add(&mut self, bytes: u64, busy: Duration) {
        *self = Self { bytes: self.bytes + bytes, busy: self.busy + busy };
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { bytes: self.bytes - earlier.bytes, busy: self.busy - earlier.busy }
    }

    /// In bytes a second.
    pub fn rate(self) -> f64 {
        self.bytes as f64 / self.busy.as_secs_f64()
    }

    fn take_rate(&mut self, after: Duration) -> Option<f64> {
        (self.busy >= after).then(|| std::mem::take(self).rate())
    }
}

/// A piece that the peer's worker has not acknowledged.
struct Given {
    piece: Range<u64>,
    /// The socket's count of bytes at its end.
    mark: u64,
    at: Instant,
}

/// How fit a socket is for pieces. Only the fittest of a rail get any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    Good,
    Slow,
    Late,
}

#[derive(Default)]
pub struct Load {
    given: VecDeque<Given>,
    /// How many of the socket's bytes the peer's kernel had at the last look, and how many it lacked.
    acknowledged: u64,
    backlog: u64,
    brief: Sample,
    thorough: Sample,
    rate: Option<f64>,
    effortless: u64,
    piece: Option<usize>,
    /// From when a piece was overdue until the peer's kernel has caught up.
    is_late: bool,
    /// Its last rest: when that ends or ended, and how long it is.
    rest: Option<(Instant, Duration)>,
    /// Whether its interface states a speed far below that of another.
    pub is_shunned: bool,
    pub takes_pieces: bool,
    /// Whether the kernel had no room for a piece when it was last asked.
    pub is_full: bool,
    /// The bound on unsent bytes that the kernel has been given.
    pub unsent_max: usize,
}

impl Load {
    pub fn rate(&self) -> Option<f64> {
        self.rate
    }

    pub fn piece(&self) -> usize {
        self.piece.unwrap_or(PIECE_FIRST)
    }

    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub fn fitness(&self, now: Instant) -> Fitness {
        match self.rest {
            _ if self.is_late => Fitness::Late,
            Some((until, _)) if now < until => Fitness::Slow,
            _ if self.is_shunned => Fitness::Slow,
            _ => Fitness::Good,
        }
    }

    pub fn give(&mut self, piece: Range<u64>, mark: u64, now: Instant) {
        match self.given.back_mut() {
            Some(last) if last.piece.end == piece.start && now - last.at < MERGE_WITHIN => {
                (last.piece.end, last.mark) = (piece.end, mark);
            }
            _ => self.given.push_back(Given { piece, mark, at: now }),
        }
    }

    /// Forgets what the peer's worker has.
    pub fn confirm(&mut self, offset: u64) {
        while self.given.pop_front_if(|given| given.piece.end <= offset).is_some() {}
    }

    /// Whether the peer's worker has all that it was given.
    pub fn is_confirmed(&self) -> bool {
        self.given.is_empty()
    }

    /// Starts to measure afresh, from a socket's present counts.
    pub fn restart(&mut self, written: u64, backlog: u64) {
        (self.acknowledged, self.backlog, self.given) = (written.saturating_sub(backlog), backlog, VecDeque::new());
    }

    /// Notes that the peer's kernel lacks `backlog` of the bytes `written`, some time after the last look.
    /// Returns the rate by which to judge the socket, when there is a new one.
    pub fn observe(&mut self, written: u64, backlog: u64, interval: Duration) -> Option<f64> {
        let gained = written.saturating_sub(backlog).saturating_sub(self.acknowledged);
        // An acknowledgement of a few bytes may be delayed, which says nothing of the rate.
        let was_busy = self.backlog.min(backlog) >= PIECE_MIN as u64 / 2;
        (self.acknowledged, self.backlog) = (self.acknowledged + gained, backlog);
        self.is_late &= backlog > 0;
        if !was_busy {
            self.effortless += gained;
            if self.effortless >= EFFORTLESS {
                (self.effortless, self.piece) = (0, Some((2 * self.piece()).min(PIECE_MAX)));
            }
            return None;
        }
        self.effortless = 0;
        self.brief.add(gained, interval);
        self.thorough.add(gained, interval);
        if let Some(new) = self.brief.take_rate(BRIEF) {
            let rate = *self.rate.insert(self.rate.map_or(new, |old| (old + new) / 2.0));
            let len = (rate * PIECE_TIME.as_secs_f64()) as usize;
            self.piece = Some(len.clamp(PIECE_MIN, PIECE_MAX).next_multiple_of(4096));
        }
        self.thorough.take_rate(THOROUGH)
    }

    /// For how long the oldest piece that the peer's kernel lacks has been on its way.
    pub fn waiting_for(&self, now: Instant) -> Duration {
        let oldest = self.given.get(self.given.partition_point(|given| given.mark <= self.acknowledged));
        oldest.filter(|_| self.backlog > 0).map_or(Duration::ZERO, |given| now - given.at)
    }

    /// Gives up the pieces that the peer's kernel lacks, so that others carry them.
    pub fn give_up_overdue(&mut self, now: Instant) -> impl Iterator<Item = Range<u64>> {
        self.is_late = true;
        self.rest(now);
        let arrived = self.given.partition_point(|given| given.mark <= self.acknowledged);
        self.given.drain(arrived..).map(|given| given.piece)
    }

    /// Gives up every piece, since what a kernel holds may be lost with its socket.
    pub fn give_up_all(&mut self) -> impl Iterator<Item = Range<u64>> {
        self.given.drain(..).map(|given| given.piece)
    }

    /// Takes no pieces for a while, and is then measured afresh.
    pub fn rest(&mut self, now: Instant) {
        let length = match self.rest {
            Some((until, _)) if now < until => return,
            Some((until, length)) if now - until < RESTS.1 => (2 * length).min(RESTS.1),
            _ => RESTS.0,
        };
        self.rest = Some((now + length, length));
        (self.brief, self.thorough, self.piece) = (Sample::default(), Sample::default(), Some(PIECE_MIN));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// A socket that has been busy for 40 ms, and the rate by which it is judged.
    fn busy_at(bytes_per_millisecond: u64) -> (Load, Option<f64>) {
        let mut load = Load::default();
        load.restart(1 << 20, 1 << 20);
        let look = |step| load.observe((1 << 20) + step * bytes_per_millisecond, 1 << 20, MILLISECOND);
        let judged = (1..=40).filter_map(look).last();
        (load, judged)
    }

    #[test]
    fn pieces_follow_the_rate_within_bounds() {
        assert_eq!([1000, 1 << 19, 1 << 30].map(|rate| busy_at(rate).0.piece()), [PIECE_MIN, 128 << 10, PIECE_MAX]);
        assert_eq!(busy_at(1000).1.map(f64::round), Some(1e6));
    }

    #[test]
    fn a_late_socket_gives_up_only_what_has_not_arrived_and_rests_ever_longer() {
        let (mut load, start) = (Load::default(), Instant::now());
        (0..3).for_each(|at| load.give(100 * at..100 * at + 50, 50 * (at + 1), start));
        load.observe(150, 70, MILLISECOND);
        let now = start + 200 * MILLISECOND;
        assert_eq!(load.waiting_for(now), 200 * MILLISECOND);
        assert!(load.give_up_overdue(now).eq([100..150, 200..250]) && !load.is_confirmed());
        assert_eq!(load.fitness(now + RESTS.1), Fitness::Late);
        load.observe(150, 0, MILLISECOND);
        assert_eq!([now, now + RESTS.0].map(|now| load.fitness(now)), [Fitness::Slow, Fitness::Good]);
        load.rest(now + RESTS.0);
        assert_eq!([2, 3].map(|rests| load.fitness(now + rests * RESTS.0)), [Fitness::Slow, Fitness::Good]);
    }
}
