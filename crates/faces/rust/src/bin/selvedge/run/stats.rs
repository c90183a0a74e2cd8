//! Collects the statistics that each endpoint of a program writes when it closes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use selvedge::Settings;
use selvedge_worker::{PASSING_STATS, UNUSED_MARK};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::rails::{self, Rail};
use crate::status::Status;
use crate::{console, units};

/// A fresh directory for the reports of one run.
pub struct Reports(TempDir);

#[derive(Deserialize)]
struct Report {
    pid: u32,
    paths: BTreeMap<String, Traffic>,
    rails: Vec<Rail>,
}

#[derive(Default, Serialize, Deserialize)]
struct Traffic {
    peers: u64,
    frames_sent: u64,
    /// It includes what receivers copied directly, which senders do not count.
    bytes_received: u64,
    bytes_direct: u64,
}

#[derive(Serialize)]
struct Totals {
    processes: usize,
    paths: BTreeMap<String, Traffic>,
    rails: Vec<Rail>,
}

impl Reports {
    /// Inside the user's `SELVEDGE_STATS_DIR` the directory is kept. Anywhere else it is removed afterwards.
    /// If it `must_count` ranks on other hosts, it tries the working directory, which they usually share.
    /// A job can do without one.
    pub fn new(must_count: bool) -> Result<Option<Self>> {
        let mut builder = tempfile::Builder::new();
        if let Some(chosen) = Settings::from_environment().0.stats_dir {
            let made = builder.prefix("selvedge-").disable_cleanup(true).tempdir_in(chosen).and_then(Self::marked);
            let refuse = |error| Status::Usage.because(format!("no directory for statistics: {error}"));
            return Ok(Some(made.map_err(refuse)?));
        }
        let shared = std::env::current_dir().ok().filter(|_| must_count);
        let places = shared.into_iter().chain([std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()]);
        builder.prefix(PASSING_STATS);
        Ok(places.into_iter().find_map(|place| builder.tempdir_in(place).and_then(Self::marked).ok()))
    }

    fn marked(directory: TempDir) -> std::io::Result<Self> {
        std::fs::write(directory.path().join(UNUSED_MARK), "").map(|()| Self(directory))
    }

    pub fn directory(&self) -> &Path {
        self.0.path()
    }

    /// Says whether any process has used Selvedge, and prints the totals if they are wanted.
    /// They go to standard error, since standard output is the program's.
    pub fn conclude(self, wanted: bool) -> bool {
        let totals = self.sum();
        if wanted {
            let text = if console::wants_json() { serde_json::json!(totals).to_string() } else { totals.table() };
            let _ = writeln!(std::io::stderr(), "{text}");
        }
        std::fs::remove_file(self.directory().join(UNUSED_MARK)).is_err()
    }

    fn sum(&self) -> Totals {
        let files = std::fs::read_dir(self.directory()).into_iter().flatten().flatten();
        let reports = files.filter_map(|file| serde_json::from_slice::<Report>(&std::fs::read(file.path()).ok()?).ok());
        let (mut pids, mut paths) = (BTreeSet::new(), BTreeMap::<_, Traffic>::new());
        let mut rails = Vec::new();
        for report in reports {
            report.rails.into_iter().for_each(|rail| rail.add_to(&mut rails));
            pids.insert(report.pid);
            for (path, traffic) in report.paths {
                let sum = paths.entry(path).or_default();
                sum.peers += traffic.peers;
                sum.frames_sent += traffic.frames_sent;
                sum.bytes_received += traffic.bytes_received;
                sum.bytes_direct += traffic.bytes_direct;
            }
        }
        Totals { processes: pids.len(), paths, rails }
    }
}

impl Totals {
    fn table(&self) -> String {
        let mut rows = vec![["path", "peers", "frames", "payload", "copied directly"].map(String::from).to_vec()];
        for (path, it) in &self.paths {
            let [payload, direct] = [it.bytes_received, it.bytes_direct].map(|bytes| units::bytes(bytes as f64));
            rows.push(vec![path.clone(), it.peers.to_string(), it.frames_sent.to_string(), payload, direct]);
        }
        let mut text = format!("selvedge: totals of {} processes\n{}", self.processes, console::table("  ", &rows));
        if !self.rails.is_empty() {
            let heading = rails::HEADING.map(String::from).to_vec();
            let rows: Vec<_> = [heading].into_iter().chain(self.rails.iter().map(Rail::row)).collect();
            text += &format!("\nselvedge: rails\n{}", console::table("  ", &rows));
        }
        text
    }
}
