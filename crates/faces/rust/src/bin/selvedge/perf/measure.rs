//! Runs traffic in rounds until enough time has been measured.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use selvedge::Place;

use super::pages::Pages;
use super::row::Row;
use super::traffic::Traffic;
use super::{Op, Plan};
use crate::bootstrap::PATIENCE;
use crate::pair::{Pair, Role};
use crate::units::{self, Size};

/// The default window stops at this many bytes, so that its buffers stay in the cache.
const WINDOW_BYTES: usize = 4 << 20;
/// Likewise, the default batch.
const BATCH_BYTES: usize = 16 << 20;
const LONGEST_ROUND: Duration = Duration::from_secs(1);

/// The times between calls of [`lap`](Self::lap), in nanoseconds.
pub struct Laps {
    times: Histogram<u64>,
    last: Option<Instant>,
}

impl Laps {
    /// Call it while an operation is in flight, so that reading the clock delays nothing.
    #[inline]
    pub fn lap(&mut self) {
        let now = Instant::now();
        if let Some(last) = self.last.replace(now) {
            self.times.saturating_record((now - last).as_nanos() as u64);
        }
    }
}

/// Measures one operation at one size. Only the client's row means anything.
pub fn row(pair: &mut Pair, place: Place, plan: &Plan, op: Op, size: usize) -> Result<Row> {
    let batch = plan.pages.map_or((BATCH_BYTES / size.max(1)).clamp(1, 1024), |pages| pages as usize);
    let pages = if op.is_paged() { batch } else { 1 };
    let bytes = size.checked_mul(pages).filter(|&bytes| bytes <= Size::MAX).context("a batch is at most 1GiB")?;
    let window = plan.window.map_or((WINDOW_BYTES / bytes.max(1)).clamp(2, 64), usize::from).max(1);
    pair.allow(PATIENCE);
    let mut traffic = Traffic::new(pair, place, op, bytes, op.is_paged().then(|| Pages::new(size, pages)), window)?;

    let mut laps = Laps { times: Histogram::new_with_max(PATIENCE.as_nanos() as u64, 3)?, last: None };
    rounds(pair, plan, |pair, count, timed| {
        laps.last = None;
        let took = traffic.one_by_one(pair, count, &mut laps);
        if !timed {
            laps.times.reset();
        }
        took
    })?;
    let (windows, took) = rounds(pair, plan, |pair, count, _| traffic.stream(pair, count, plan.both))?;

    let microseconds = |nanoseconds: f64| nanoseconds / if op.is_message() { 2000.0 } else { 1000.0 };
    let percentile = |percent| microseconds(laps.times.value_at_percentile(percent) as f64);
    let rate = (windows * window * pages * if plan.both { 2 } else { 1 }) as f64 / took.as_secs_f64();
    Ok(Row {
        path: pair.path.name(),
        op: units::name(&op),
        size,
        p50_us: percentile(50.0),
        p99_us: percentile(99.0),
        p999_us: percentile(99.9),
        mean_us: microseconds(laps.times.mean()),
        messages_per_second: rate,
        bytes_per_second: rate * size as f64,
    })
}

/// Calls `round` on both sides with a count that the client picks, and whether the warm-up is over.
/// Returns the sums of the counts and of the times after the warm-up.
fn rounds(
    pair: &mut Pair,
    plan: &Plan,
    mut round: impl FnMut(&mut Pair, usize, bool) -> Result<Duration>,
) -> Result<(usize, Duration)> {
    let (mut total, mut measured) = (0, Duration::ZERO);
    let (mut count, mut warmed) = (2, Duration::ZERO);
    loop {
        let wanted = (measured < plan.time.0).then_some((count, warmed >= plan.warmup.0));
        let next = if pair.role == Role::Client { pair.tell(&wanted).map(|()| wanted) } else { pair.hear() }?;
        let Some((agreed, timed)) = next else { return Ok((total, measured)) };
        let took = round(pair, agreed, timed)?;
        if timed {
            (total, measured) = (total + agreed, measured + took);
        } else {
            warmed += took;
        }
        let aim = (if warmed < plan.warmup.0 { plan.warmup.0 } else { plan.time.0 } / 4).min(LONGEST_ROUND);
        count = ((agreed as f64 * aim.div_duration_f64(took).min(8.0)) as usize + 1).max(2);
    }
}
