//! How two peers agree on a path. Both go through the same steps for each path that they share, best first.
//!
//! In each step both say whether they succeeded, and wait for the other's word. One failure moves both to the next
//! pair of ports, or to the next path.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths};

use crate::paths::best_path;

/// How long a first packet may take if something else is left to try: on a path's best ports, and on later ones.
const PROBE_TIME: [Duration; 2] = [Duration::from_secs(2), Duration::from_millis(500)];
/// The most pairs of ports that are tried for one path.
const TRIES_MAX: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Prepare the link, and tell how to reach it.
    Open,
    Connect,
    /// Wait for a packet: two hosts can both have a device, and no network between them.
    Probe {
        until: Instant,
    },
}

/// What follows from both ends' words on a step.
pub(crate) enum Verdict {
    Failed,
    /// With what the peer said.
    Next(Step, Vec<u8>),
    Agreed,
}

/// One end's progress towards a path.
pub(crate) struct Negotiation {
    untried: Paths,
    /// The path on trial, and how many pairs of ports it has had before.
    trial: Option<(Path, usize)>,
    /// How many ports we would try for it, and the peer. With none, the path is given up.
    tries: [usize; 2],
    step: Step,
    /// What we said of this step.
    ours: Option<bool>,
    /// What the peer said of it, and perhaps of the next: its tries, and then nothing more if it failed.
    theirs: VecDeque<Vec<u8>>,
    /// Why the last path was given up.
    pub failure: Error,
    pub is_busy: bool,
}

impl Negotiation {
    pub fn new(untried: Paths, is_busy: bool) -> Self {
        let failure = Error::Unreachable("it allows none of our paths");
        Self {
            untried,
            trial: None,
            tries: [0; 2],
            step: Step::Open,
            ours: None,
            theirs: VecDeque::new(),
            failure,
            is_busy,
        }
    }

    /// Whether a path is left to try.
    pub fn may_use(&self, path: Path) -> bool {
        self.untried.contains(path)
    }

    fn next_ports(&self) -> Option<(Path, usize)> {
        let ((path, attempt), [ours, theirs]) = (self.trial?, self.tries);
        (ours.min(theirs) > 0 && attempt + 1 < ours.max(theirs).min(TRIES_MAX)).then_some((path, attempt + 1))
    }

    /// Starts on the next pair of ports, or the next path.
    pub fn next_attempt(&mut self) -> Option<(Path, usize)> {
        let (path, attempt) = self.next_ports().or_else(|| Some((best_path(self.untried)?, 0)))?;
        self.untried = self.untried.iter().filter(|&other| other != path).collect();
        (self.trial, self.step) = (Some((path, attempt)), Step::Open);
        self.trial
    }

    pub fn set_tries(&mut self, tries: usize) {
        self.tries[0] = tries.min(TRIES_MAX);
    }

    /// Notes how our step went, which must not be empty if it succeeded, and returns what to tell the peer.
    pub fn speak(&mut self, outcome: Result<&[u8]>) -> Vec<u8> {
        self.ours = Some(outcome.is_ok());
        self.failure = outcome.err().unwrap_or(self.failure);
        [&[self.tries[0] as u8], outcome.unwrap_or_default()].concat()
    }

    pub fn hear(&mut self, word: &[u8]) -> Result<()> {
        // The peer needs our word on one step before it can speak of the one after the next.
        if word.is_empty() || self.theirs.len() == 2 {
            return Err(Error::Malformed("a note came out of turn"));
        }
        self.theirs.push_back(word.to_vec());
        Ok(())
    }

    /// Ends the step, if both ends have spoken.
    pub fn conclude(&mut self) -> Option<Verdict> {
        let (ours, mut theirs) = (self.ours?, self.theirs.pop_front()?);
        (self.ours, self.tries[1]) = (None, theirs.remove(0).into());
        if ours && theirs.is_empty() {
            self.failure = Error::Unreachable("it could not set up any path that we share");
        }
        let has_other = self.next_ports().is_some() || best_path(self.untried).is_some();
        let patience = PROBE_TIME[usize::from(self.trial.is_some_and(|(_, attempt)| attempt > 0))];
        self.step = match self.step {
            _ if !ours || theirs.is_empty() => return Some(Verdict::Failed),
            Step::Open => Step::Connect,
            Step::Connect if has_other => Step::Probe { until: Instant::now() + patience },
            Step::Connect | Step::Probe { .. } => return Some(Verdict::Agreed),
        };
        Some(Verdict::Next(self.step, theirs))
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.step {
            Step::Probe { until } if self.ours.is_none() => Some(until),
            _ => None,
        }
    }
}
