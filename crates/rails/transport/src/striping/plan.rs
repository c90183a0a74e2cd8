//! Which sockets a link should have while bulk data waits, and which of them are being called for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use super::growth::{Conditions, Growth};
use super::pairs::{self, Pair};
use crate::handshake::Route;
use crate::interfaces::{self, is_slow};
use crate::service::Task;
use crate::tcp::{Ends, Stage, TcpRail};

/// How long to wait before a pair is called again: at first, at most if it has ever worked, and at most.
const PAUSES: [Duration; 3] = [Duration::from_millis(20), Duration::from_millis(250), Duration::from_secs(8)];
/// A socket that has had no answer for this long no longer stands for its pair.
pub const STALLED_AFTER: Duration = Duration::from_millis(300);

struct Way {
    pair: Pair,
    /// Where the peer listens, if that is known.
    to: Option<SocketAddr>,
    has_worked: bool,
    /// The calls that have failed in a row, and when the next may be made.
    failures: u32,
    not_before: Option<Instant>,
}

struct Call {
    serial: u64,
    ends: Ends,
    _task: Task,
}

/// It outlives the link's rails, and so does what it has learnt.
#[derive(Default)]
pub struct Plan {
    /// The rail for which `ways` were chosen. That of its own socket is first.
    rail: Option<u64>,
    ways: Vec<Way>,
    calls: Vec<Call>,
    pub growth: Growth,
}

/// From which address the kernel would reach `ip`. Nothing is sent.
fn source(ip: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((ip, 9)).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

impl Plan {
    /// Chooses the pairs, unless it has for this rail.
    pub fn prepare(&mut self, number: u64, rail: &TcpRail, route: &Route) {
        if self.rail.replace(number) == Some(number) {
            return;
        }
        let (port, first) = (&route.link.port, rail.subflows()[0].ends);
        let ours = interfaces::allowed(port.interfaces.clone(), &port.settings);
        let way = |pair: Pair| {
            let known = route.candidates.iter().copied().find(|it| it.ip() == pair.ends.1);
            let told =
                (pair.ends != first && route.address.port() != 0).then(|| (pair.ends.1, route.address.port()).into());
            let has_worked =
                pair.ends == first || self.ways.iter().any(|it| it.pair.ends == pair.ends && it.has_worked);
            Way { pair, to: known.or(told), has_worked, failures: 0, not_before: None }
        };
        self.ways = pairs::choose(&ours, &route.adverts, first, source).into_iter().map(way).collect();
        self.rest();
    }

    /// Stops calling and measuring.
    pub fn rest(&mut self) {
        self.calls.clear();
        self.growth.note_idle();
    }

    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Whether a pair states a speed far below that of another which may work.
    pub fn is_slow(&self, ends: Ends) -> bool {
        let best = self.ways.iter().filter(|way| way.failures == 0).filter_map(|way| way.pair.speed).max();
        self.ways.iter().any(|way| way.pair.ends == ends && is_slow(way.pair.speed, best))
    }

    fn used(&self) -> impl Iterator<Item = &Way> {
        self.ways.iter().filter(|way| !self.is_slow(way.pair.ends))
    }

    /// Until when the rail's own socket is all that it should have, if so.
    pub fn is_single_until(&self, now: Instant) -> Option<Instant> {
        let is_single = self.growth.sockets() == 1 && self.used().all(|way| way.pair == self.ways[0].pair);
        self.growth.paused_until(now).filter(|_| is_single)
    }

    fn count(&self, rail: &TcpRail, ends: Ends, is_stalled: bool) -> usize {
        let sockets = rail.subflows()[usize::from(is_stalled)..].iter();
        let sockets = sockets.filter(|it| it.ends == ends && matches!(it.stage, Stage::Joining | Stage::Open));
        sockets.count() + self.calls.iter().filter(|call| call.ends == ends).count()
    }

    /// The pair that lacks most sockets, and where to call. If the rail's own socket `is_stalled`, any pair will do.
    pub fn next_call(&self, rail: &TcpRail, most: usize, is_stalled: bool, now: Instant) -> Option<(Ends, SocketAddr)> {
        let lacking = self.ways.iter().filter_map(|way| {
            let (ends, count) = (way.pair.ends, self.count(rail, way.pair.ends, is_stalled));
            let wanted = if self.is_slow(ends) { usize::from(is_stalled) } else { self.growth.sockets() };
            // One call shows whether it works again.
            let is_on_trial = way.failures > 0 && self.calls.iter().any(|call| call.ends == ends);
            let is_due = way.not_before.is_none_or(|time| now >= time) && !is_on_trial;
            (is_due && count < wanted).then_some((count, ends, way.to?))
        });
        let (_, ends, to) = lacking.min_by_key(|&(count, ..)| count)?;
        (rail.subflows().len() + self.calls.len() < most).then_some((ends, to))
    }

    /// A socket that we asked for and no longer want.
    pub fn surplus(&self, rail: &TcpRail, is_stalled: bool) -> Option<usize> {
        let is_surplus = |ends| self.count(rail, ends, is_stalled) > self.growth.sockets();
        rail.subflows().iter().rposition(|it| it.dialled && it.stage == Stage::Open && is_surplus(it.ends))
    }

    pub fn add_call(&mut self, serial: u64, ends: Ends, task: Task) {
        self.calls.push(Call { serial, ends, _task: task });
    }

    /// The pair of a call that has ended, unless it was given up.
    pub fn end_call(&mut self, serial: u64) -> Option<Ends> {
        let at = self.calls.iter().position(|call| call.serial == serial)?;
        Some(self.calls.swap_remove(at).ends)
    }

    pub fn note_failure(&mut self, ends: Ends, now: Instant) {
        if let Some(way) = self.ways.iter_mut().find(|way| way.pair.ends == ends) {
            let pause = PAUSES[0] * (1 << way.failures.min(12));
            way.not_before = Some(now + pause.min(PAUSES[if way.has_worked { 1 } else { 2 }]));
            way.failures = way.failures.saturating_add(1);
        }
        self.growth.note_change();
    }

    /// Notes that the peer's worker has taken a socket.
    pub fn note_success(&mut self, ends: Ends) {
        if let Some(way) = self.ways.iter_mut().find(|way| way.pair.ends == ends) {
            (way.has_worked, way.failures) = (true, 0);
        }
    }

    /// Lets the number of sockets follow what the rail carries. It may have `most` in all.
    pub fn observe(&mut self, rail: &TcpRail, most: usize, now: Instant) {
        let is_fresh = |call: &Call| self.ways.iter().any(|way| way.pair.ends == call.ends && way.failures == 0);
        let is_changing = self.calls.iter().any(is_fresh) || rail.subflows().iter().any(|it| it.stage != Stage::Open);
        let Some(carried) = rail.striped().filter(|_| !is_changing) else { return self.growth.note_change() };
        if self.growth.paused_until(now).is_none() {
            let working = || self.used().filter(|way| way.failures == 0);
            let stated = working().map(|way| way.pair.speed.map(|speed| f64::from(speed) * 1e6 / 8.0)).sum();
            let (most, round_trip) = (most / working().count().max(1), rail.subflows()[0].stream.round_trip());
            self.growth.observe(carried, Conditions { most, stated, round_trip }, now);
        }
    }
}
