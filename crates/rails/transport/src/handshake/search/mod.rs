//! Decides which of a peer's addresses to try next, and when the peer is lost. It does no I/O and reads no clock.
//!
//! The time-out counts only while no candidate shows a living host. A peer whose kernel has taken the call may be
//! stopped, and is waited for however long that lasts.

#[cfg(test)]
mod tests;

use std::time::Duration;

use rustix::io::Errno;
use selvedge_base::error::Error;
use selvedge_base::system::clock::RunTime;

use super::candidates::{Candidate, Confidence};
use super::message::Refusal;

/// How long a candidate has to itself before the next is tried: to connect, and then to answer.
const STAGGER: Duration = Duration::from_millis(50);
const STAGGER_WHEN_CONNECTED: Duration = Duration::from_secs(2);
/// A firewall may refuse for a moment, and a lost first packet is sent again after this long.
const REFUSING_FOR: Duration = Duration::from_secs(1);
/// How long the other candidates have to show life while a proven one refuses. A killed peer resets its connections if it
/// had bytes unread, and many hosts have a network that always drops calls.
const PROVEN_REFUSING_FOR: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// The pause between tries grows to this, and then with the age of the search to the longest.
const USUAL_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// For how long a first try asks for its permit. That doubles whenever it was not enough.
const FIRST_TURN: Duration = Duration::from_millis(125);
const LONGEST_TURN: Duration = Duration::from_secs(2);
/// A wait that is cut short may have been for a stopped peer, so it costs at most this share of the time-out.
const CUT_SHORT_SHARE: u32 = 8;

/// Why one try did not lead to a link, though another may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// We have no route at all.
    NoRoute,
    /// The route leads nowhere, or a router says so.
    HostUnreachable,
    Silent,
    /// Its kernel answers, but we could not stay to wait for the process.
    Slow,
    /// Nobody listens, or a firewall says so.
    Refused,
    CutShort,
    /// What answered is not the peer, and never will be.
    Wrong(Refusal),
    PeerExhausted,
    /// We are out of descriptors or memory.
    Exhausted(Errno),
}

impl Failure {
    /// How much it tells of the cause.
    fn weight(self) -> u8 {
        match self {
            Self::NoRoute => 0,
            Self::HostUnreachable => 1,
            Self::Refused => 2,
            Self::Silent | Self::Slow => 3,
            Self::CutShort => 4,
            Self::Wrong(_) => 5,
            Self::PeerExhausted => 6,
            Self::Exhausted(_) => 7,
        }
    }

    fn error(self) -> Error {
        match self {
            Self::NoRoute | Self::HostUnreachable => Error::NoAnswer("no route leads to it"),
            Self::Silent | Self::Slow => Error::NoAnswer("it did not answer in time"),
            Self::Refused => Error::NobodyListens,
            Self::CutShort => Error::NoAnswer("it hangs up during the handshake, so it may not run Selvedge"),
            Self::Wrong(Refusal::SomebodyElse) => Error::PeerReplaced,
            Self::Wrong(refusal) => Error::Unreachable(refusal.cause()),
            Self::PeerExhausted => Error::NoAnswer(Refusal::Exhausted.cause()),
            Self::Exhausted(error) => Error::system("connecting")(error),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start a try of this candidate, and ask for a permit for this long.
    Try(usize, Duration),
    /// Wait for the running tries, or until then.
    Wait(Option<RunTime>),
    GiveUp(Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It may be tried from then on.
    Idle(RunTime),
    Queued,
    Connecting,
    Connected {
        since: RunTime,
        local: bool,
    },
    /// It leads to somebody else.
    Closed,
}

/// One candidate's history.
struct Track {
    candidate: Candidate,
    phase: Phase,
    first_tried: Option<RunTime>,
    failure: Option<Failure>,
    /// The first and the latest of an unbroken run of refusals.
    refusals: Option<(RunTime, RunTime)>,
    pause: Duration,
    turn: Duration,
}

impl Track {
    fn connected_since(&self) -> Option<RunTime> {
        if let Phase::Connected { since, .. } = self.phase { Some(since) } else { None }
    }

    fn shows_life(&self) -> bool {
        self.connected_since().is_some() || self.failure == Some(Failure::Slow)
    }

    fn refuses(&self) -> bool {
        self.phase == Phase::Closed || self.has_refused_for(REFUSING_FOR)
    }

    fn has_refused_for(&self, span: Duration) -> bool {
        self.refusals.is_some_and(|(first, latest)| latest - first >= span)
    }

    fn has_had_its_chance(&self, now: RunTime) -> bool {
        self.failure.is_some() || self.was_tried_a_while_ago(now)
    }

    fn was_tried_a_while_ago(&self, now: RunTime) -> bool {
        self.first_tried.is_some_and(|first| now - first >= REFUSING_FOR)
    }

    /// Whether the peer may well be behind it, whatever the other candidates say.
    fn is_open(&self, now: RunTime) -> bool {
        match self.candidate.confidence {
            _ if self.refuses() => false,
            Confidence::Proven | Confidence::Likely => true,
            Confidence::Routed => self.failure != Some(Failure::NoRoute),
            Confidence::Guess | Confidence::Ambiguous => !self.was_tried_a_while_ago(now),
        }
    }
}

pub struct Search {
    tracks: Vec<Track>,
    /// Whether to wait for somebody to start listening.
    patient: bool,
    timeout: Duration,
    began: RunTime,
    /// How much of the time-out is used up, as of when.
    spent: Duration,
    counted: RunTime,
    /// When the next candidate that was never tried may be.
    next_start: RunTime,
    /// Whether the candidates have had their one fresh start.
    restarted: bool,
}

impl Search {
    pub fn new(candidates: &[Candidate], patient: bool, timeout: Duration, now: RunTime) -> Self {
        let track = |&candidate| Track {
            candidate,
            phase: Phase::Idle(now),
            first_tried: None,
            failure: None,
            refusals: None,
            pause: FIRST_PAUSE,
            turn: FIRST_TURN,
        };
        let tracks = candidates.iter().map(track).collect();
        Self {
            tracks,
            patient,
            timeout,
            began: now,
            spent: Duration::ZERO,
            counted: now,
            next_start: now,
            restarted: false,
        }
    }

    /// What to do now. Ask again after each try that it starts, and each change that it is told of.
    pub fn next(&mut self, now: RunTime) -> Action {
        self.count(now);
        if let Some(error) = self.verdict(now) {
            return Action::GiveUp(error);
        }
        let is_new = |track: &Track| track.first_tried.is_none();
        let new_one_queued = self.tracks.iter().any(|track| is_new(track) && track.phase == Phase::Queued);
        // A peer that is slow on shared memory must not be reached by TCP instead.
        let local = self.tracks.iter().any(|track| matches!(track.phase, Phase::Connected { local: true, .. }));
        let start = |track: &Track| match track.phase {
            _ if local && track.candidate.own => None,
            Phase::Idle(_) if is_new(track) => (!new_one_queued).then_some(self.next_start),
            Phase::Idle(from) => Some(from),
            _ => None,
        };
        if let Some(at) = self.tracks.iter().position(|track| start(track).is_some_and(|start| start <= now)) {
            self.tracks[at].phase = Phase::Queued;
            return Action::Try(at, self.tracks[at].turn);
        }
        // Without a sign of life, time alone can bring a verdict.
        let review = self.is_counting().then(|| now + USUAL_PAUSE);
        Action::Wait(self.tracks.iter().filter_map(start).chain(review).min())
    }

    /// A try has its permit.
    pub fn handle_start(&mut self, at: usize, now: RunTime) {
        self.count(now);
        let track = &mut self.tracks[at];
        track.phase = Phase::Connecting;
        if track.first_tried.is_none() {
            track.first_tried = Some(now);
            self.next_start = now + STAGGER;
        }
    }

    /// A kernel has taken the call, on a `local` socket or by TCP.
    pub fn handle_connected(&mut self, at: usize, local: bool, now: RunTime) {
        self.count(now);
        let track = &mut self.tracks[at];
        (track.phase, track.refusals) = (Phase::Connected { since: now, local }, None);
        if local || track.candidate.confidence != Confidence::Ambiguous {
            self.next_start = now + STAGGER_WHEN_CONNECTED;
        }
    }

    /// The peer has answered one try, and the others are dropped.
    pub fn handle_answer(&mut self, at: usize, now: RunTime) {
        for (other, track) in self.tracks.iter_mut().enumerate() {
            if other != at && !matches!(track.phase, Phase::Idle(_) | Phase::Closed) {
                track.phase = Phase::Idle(now);
            }
        }
    }

    pub fn handle_failure(&mut self, at: usize, failure: Failure, now: RunTime) {
        self.count(now);
        let mut others = self.tracks.iter().enumerate().filter(|(other, _)| *other != at);
        let another_waits = others.any(|(_, track)| track.connected_since().is_some());
        let spare = another_waits && failure == Failure::Slow;
        let track = &mut self.tracks[at];
        let waited = track.connected_since().map_or(Duration::ZERO, |since| now - since);
        let cut_off = !waited.is_zero() && matches!(failure, Failure::Silent | Failure::HostUnreachable);
        self.spent += match failure {
            Failure::Slow => Duration::ZERO,
            // The kernel has waited out the time-out for us.
            _ if cut_off => waited,
            _ => waited.min(self.timeout / CUT_SHORT_SHARE),
        };
        track.failure = Some(failure).filter(|_| !spare);
        track.refusals = (failure == Failure::Refused).then(|| (track.refusals.map_or(now, |run| run.0), now));
        if matches!(failure, Failure::Silent | Failure::Slow) {
            track.turn = (2 * track.turn).min(LONGEST_TURN);
        }
        let age = now - self.began;
        let pause = match failure {
            // Each call that we abandon keeps a place in a stopped peer's backlog.
            Failure::Slow if spare => age,
            Failure::Slow => (age / 4).min(2 * LONGEST_PAUSE),
            _ => track.pause.min((age / 10).clamp(USUAL_PAUSE, LONGEST_PAUSE)),
        };
        track.pause = (2 * track.pause).min(LONGEST_PAUSE);
        track.phase = if matches!(failure, Failure::Wrong(_)) { Phase::Closed } else { Phase::Idle(now + pause) };
        // If one network failed under a call that had got through, that says nothing of the others.
        let restart = cut_off && !std::mem::replace(&mut self.restarted, true);
        for (other, track) in self.tracks.iter_mut().enumerate() {
            if restart && other != at && matches!(track.phase, Phase::Idle(_)) {
                (track.first_tried, track.failure, track.refusals) = (None, None, None);
            }
        }
        if !another_waits {
            self.next_start = now;
            // Those that stood back for a connected one have their turn.
            for track in &mut self.tracks {
                if matches!(track.phase, Phase::Idle(_)) && track.failure.is_none() {
                    track.phase = Phase::Idle(now);
                }
            }
        }
    }

    /// Whether this is the try to keep, if only one may wait for a slow peer.
    pub fn is_longest_connected(&self, at: usize) -> bool {
        let connected = self.tracks.iter().enumerate().filter_map(|(at, track)| Some((track.connected_since()?, at)));
        connected.min().is_some_and(|(_, longest)| longest == at)
    }

    /// Whether some host has taken the call, so that it is the process that we wait for.
    pub fn has_sign_of_life(&self) -> bool {
        self.tracks.iter().any(Track::shows_life)
    }

    /// Why there is no link so far.
    pub fn cause(&self) -> Error {
        let failure = |track: &Track| match track.phase {
            Phase::Connecting => track.failure.or(Some(Failure::Silent)),
            _ => track.failure,
        };
        let telling = self.tracks.iter().filter(|track| track.candidate.confidence != Confidence::Ambiguous);
        // While other candidates are open, one that leads to somebody else may only be the wrong host.
        let failures = telling.filter_map(failure).filter(|&it| it != Failure::Wrong(Refusal::SomebodyElse));
        failures.max_by_key(|failure| failure.weight()).unwrap_or(Failure::NoRoute).error()
    }

    /// The wait for a first permit is not the peer's fault.
    fn is_counting(&self) -> bool {
        !self.has_sign_of_life() && self.tracks.iter().any(|track| track.first_tried.is_some())
    }

    fn count(&mut self, now: RunTime) {
        if self.is_counting() {
            self.spent += now - self.counted;
        }
        self.counted = now;
    }

    fn verdict(&self, now: RunTime) -> Option<Error> {
        if self.has_sign_of_life() {
            return None;
        }
        let telling = || self.tracks.iter().filter(|track| track.candidate.confidence != Confidence::Ambiguous);
        let refusal = telling().filter(|track| track.refuses()).filter_map(|track| track.failure);
        let refusal =
            refusal.max_by_key(|failure| failure.weight()).filter(|&it| !(self.patient && it == Failure::Refused));
        let settles_it = |track: &Track| {
            track.candidate.confidence == Confidence::Proven && track.has_refused_for(PROVEN_REFUSING_FOR)
        };
        if refusal.is_some() && (telling().any(settles_it) || !self.tracks.iter().any(|track| track.is_open(now))) {
            return refusal.map(Failure::error);
        }
        // At the peer's best address another endpoint is proof enough, once the others have had time to answer.
        let all_tried = self.tracks.iter().all(|track| track.has_had_its_chance(now));
        let replaced = telling().next().is_some_and(|best| best.failure == Some(Failure::Wrong(Refusal::SomebodyElse)));
        if replaced && all_tried && self.spent >= REFUSING_FOR {
            return Some(Error::PeerReplaced);
        }
        let hopeless = self.tracks.iter().all(|track| track.phase == Phase::Closed);
        (hopeless || all_tried && self.spent >= self.timeout).then(|| self.cause())
    }
}
