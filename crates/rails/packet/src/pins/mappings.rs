//! Has the monitor watch whole mappings. Watching a part would split one, and the program's `mremap` of it would fail.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::time::{Duration, Instant};

use selvedge_domain::Extent;

use super::monitor::Monitor;

/// Reading the list of mappings may take one part in so many of the time, after a burst of so many readings.
const SHARE: u32 = 16;
const BURST: usize = 16;

#[derive(Default)]
pub struct Mappings {
    /// The ends of the ranges that are thought to be watched, by their starts.
    watched: BTreeMap<usize, usize>,
    readings: Readings,
}

/// When each reading of the list will have been paid for, oldest first.
#[derive(Default)]
struct Readings(VecDeque<Instant>);

impl Readings {
    /// They are counted, so that one which was slow, as when its thread lost the core, does not use up the burst.
    fn allows_another(&mut self, now: Instant) -> bool {
        self.0.retain(|&paid_at| paid_at > now);
        self.0.len() < BURST
    }

    fn add(&mut self, start: Instant, took: Duration) {
        self.0.push_back(self.0.back().map_or(start, |&last| last.max(start)) + took * SHARE);
    }
}

impl Mappings {
    /// Whether the monitor will hear of any change to the pages of `memory`.
    pub fn watch(&mut self, monitor: &Monitor, memory: Extent) -> bool {
        let page = rustix::param::page_size();
        let Some(end) = memory.start.checked_add(memory.len).and_then(|end| end.checked_next_multiple_of(page)) else {
            return false;
        };
        let pages = memory.start / page * page..end;
        if self.watched.range(..=pages.start).next_back().is_some_and(|(_, &end)| pages.end <= end) {
            // Another thread may have changed the mapping while it was looked up, so only the kernel knows.
            return monitor.watch(&pages);
        }
        let start = Instant::now();
        if !self.readings.allows_another(start) {
            return false;
        }
        let whole = anonymous_around(&pages);
        self.readings.add(start, start.elapsed());
        let Some(whole) = whole.filter(|whole| monitor.watch(whole)) else { return false };
        self.forget(whole.clone());
        self.watched.insert(whole.start, whole.end);
        true
    }

    pub fn forget(&mut self, range: Range<usize>) {
        while let Some((&start, &end)) =
            self.watched.range(..range.end).next_back().filter(|(_, end)| **end > range.start)
        {
            self.watched.remove(&start);
            let parts = [(start, range.start), (range.end, end)];
            self.watched.extend(parts.into_iter().filter(|(start, end)| start < end));
        }
    }
}

/// The mappings that hold `pages`, if all are private and anonymous. Others can lose a page to another process unheard.
fn anonymous_around(pages: &Range<usize>) -> Option<Range<usize>> {
    let mut whole: Option<Range<usize>> = None;
    for line in BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
        if end <= pages.start {
            continue;
        }
        let is_anonymous = fields.next()?.ends_with('p') && fields.nth(2)? == "0";
        if !is_anonymous || start > whole.as_ref().map_or(pages.start, |whole| whole.end) {
            return None;
        }
        whole = Some(whole.map_or(start, |whole| whole.start)..end);
        if end >= pages.end {
            return whole;
        }
    }
    None
}

#[test]
fn a_slow_reading_leaves_the_rest_of_the_burst() {
    let (mut readings, now, slow) = (Readings::default(), Instant::now(), Duration::from_millis(10));
    readings.add(now, slow);
    for _ in 1..BURST {
        assert!(readings.allows_another(now));
        readings.add(now, slow / 1000);
    }
    assert!(!readings.allows_another(now + slow * (SHARE - 1)));
    assert!(readings.allows_another(now + slow * SHARE));
}
