//! Has the monitor watch whole mappings. Watching a part would split one, and the program's `mremap` of it would fail.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::time::Instant;

use selvedge_domain::Extent;

use super::monitor::Monitor;

/// Reading the list of mappings may take one part in so many of the time, after a burst of so many readings.
const SHARE: u32 = 16;
const BURST: u32 = 16;

#[derive(Default)]
pub struct Mappings {
    /// The ends of the ranges that are thought to be watched, by their starts.
    watched: BTreeMap<usize, usize>,
    /// When the readings so far will have been paid for, and when the next may start.
    paid_at: Option<Instant>,
    allowed_at: Option<Instant>,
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
        if self.allowed_at.is_some_and(|allowed| start < allowed) {
            return false;
        }
        let whole = anonymous_around(&pages);
        let cost = start.elapsed() * SHARE;
        let paid_at = self.paid_at.map_or(start, |paid_at| paid_at.max(start)) + cost;
        (self.paid_at, self.allowed_at) = (Some(paid_at), paid_at.checked_sub(cost * BURST));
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
