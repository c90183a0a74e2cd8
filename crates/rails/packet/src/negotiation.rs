//! How two peers agree on a path. Both go through the same steps for each path that they share, best first.
//!
//! In each step both say whether they succeeded, and wait for the other's word. One failure moves both to the next
//! path.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use selvedge_base::error::Error;
use selvedge_base::settings::{Path, Paths, Settings};

use crate::verbs;

/// The paths between hosts, best first.
const RANKING: [Path; 5] = [Path::Efa, Path::Rc, Path::Ud, Path::Tcp, Path::Udp];
/// How long a first packet may take, if another path is left to try.
const PROBE_TIME: Duration = Duration::from_secs(2);

/// The paths that the settings allow, less those for which this host has no device.
pub fn usable_paths(settings: &Settings) -> Paths {
    let needs_device = |path| matches!(path, Path::Rc | Path::Ud | Path::Efa);
    let served = if settings.transports.iter().any(needs_device) { verbs::served(settings) } else { Paths::default() };
    settings.transports.iter().filter(|&path| !needs_device(path) || served.contains(path)).collect()
}

/// The best of `paths` between hosts.
pub fn best_path(paths: Paths) -> Option<Path> {
    RANKING.into_iter().find(|&path| paths.contains(path))
}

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

/// One end's progress towards a path.
pub(crate) struct Negotiation {
    untried: Paths,
    pub step: Step,
    /// What we said of this step.
    pub ours: Option<bool>,
    /// What the peer said of it, and perhaps of the next.
    pub theirs: VecDeque<Vec<u8>>,
    /// Why the last path was given up.
    pub failure: Error,
}

impl Negotiation {
    pub fn new(shared: Paths) -> Self {
        let failure = Error::Unreachable("it allows none of our paths");
        Self { untried: shared, step: Step::Open, ours: None, theirs: VecDeque::new(), failure }
    }

    /// Starts on the next path.
    pub fn next_path(&mut self) -> Option<Path> {
        let path = best_path(self.untried)?;
        self.untried = self.untried.iter().filter(|&other| other != path).collect();
        self.step = Step::Open;
        Some(path)
    }

    /// The step after this one, unless the path is agreed.
    pub fn next_step(&self) -> Option<Step> {
        match self.step {
            Step::Open => Some(Step::Connect),
            Step::Connect => best_path(self.untried).map(|_| Step::Probe { until: Instant::now() + PROBE_TIME }),
            Step::Probe { .. } => None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.step {
            Step::Probe { until } if self.ours.is_none() => Some(until),
            _ => None,
        }
    }
}
