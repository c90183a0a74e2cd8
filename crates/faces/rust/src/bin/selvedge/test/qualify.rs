//! `selvedge test --qualify`: checks and times every path and port between two hosts, for a report.

use std::fs::File;

use anyhow::{Context, Result};
use selvedge::{Path, Settings};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Plan;
use super::report::{Report, Verdict};
use crate::bootstrap::PATIENCE;
use crate::channel::Channel;
use crate::pair::{Role, Route};
use crate::status::Status;
use crate::{console, info, perf};

/// What one side says of itself.
#[derive(Serialize, Deserialize)]
struct Host {
    /// Each path that it can use, with its RDMA ports for that.
    paths: Vec<(String, Vec<String>)>,
    kernel: String,
    locked_memory_limit: Option<u64>,
    /// As `selvedge info --json`.
    info: Value,
}

/// One path, through every port or through one on each side.
#[derive(Serialize)]
struct Trial {
    #[serde(flatten)]
    checks: Report,
    timings: Vec<perf::Row>,
}

#[derive(Serialize)]
pub struct Qualification {
    client: Host,
    server: Host,
    trials: Vec<Trial>,
}

impl Host {
    fn this(is_local: bool) -> Result<Self> {
        let settings = Settings::process();
        let mut ports = selvedge_packet::devices(settings).unwrap_or_default();
        ports.sort_by_key(|port| (port.name.len(), port.site.name.clone()));
        let ports_for = |path| {
            let serving = ports.iter().filter(|port| port.paths.is_ok_and(|paths| paths.contains(path)));
            (path.name().to_owned(), serving.map(|port| port.site.name.clone()).collect())
        };
        let is_between_them = |&path: &Path| path != Path::Loopback && (is_local || path != Path::Shm);
        Ok(Self {
            paths: selvedge_packet::usable_paths(settings).iter().filter(is_between_them).map(ports_for).collect(),
            kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned(),
            locked_memory_limit: rustix::process::getrlimit(rustix::process::Resource::Memlock).current,
            info: info::as_json()?,
        })
    }
}

impl Qualification {
    /// Runs every trial in step with the other side. One that fails does not keep the next from running.
    pub fn run(channel: &mut Channel, role: Role, plan: &Plan) -> Result<Self> {
        let ours = Host::this(plan.is_local)?;
        channel.send(&ours)?;
        let theirs = channel.receive(PATIENCE)?;
        let (client, server) = if role == Role::Client { (ours, theirs) } else { (theirs, ours) };
        let mut trials = Vec::new();
        for (name, route) in routes(&client, &server, role) {
            let (mut checks, mut timings) = (Report::new(&name), Vec::new());
            let mut show = |verdict: &Verdict| {
                if role == Role::Client && verdict.has_failed() {
                    console::text(verdict);
                }
            };
            let checked = super::run(channel, role, plan, &route, &mut checks, &mut show);
            let timed =
                |()| perf::sample(channel, role, &route, &plan.placement, plan.max_size, &mut |row| timings.push(row));
            let ran = checked.and_then(timed);
            checks.end(channel.share(ran));
            let in_step = channel.fall_in(&name, 2 * PATIENCE);
            if role == Role::Client {
                checks.summarise();
                timings.iter().take(1).for_each(|_| console::text(perf::TABLE_HEADING));
                timings.iter().for_each(console::text);
            }
            if let Err(error) = in_step {
                checks.end(Err(error));
                trials.push(Trial { checks, timings });
                break;
            }
            trials.push(Trial { checks, timings });
        }
        Ok(Self { client, server, trials })
    }

    pub fn write(&self, file: File) -> Result<()> {
        serde_json::to_writer_pretty(file, self).context("cannot write the report")
    }

    pub fn into_reports(self) -> Result<Vec<Report>> {
        if self.trials.is_empty() {
            return Err(Status::Usage.because("the two sides share no path"));
        }
        Ok(self.trials.into_iter().map(|trial| trial.checks).collect())
    }
}

/// Each path that both have, and then each pair of its ports if either has several.
fn routes(client: &Host, server: &Host, role: Role) -> Vec<(String, Route)> {
    let mut routes = Vec::new();
    for (path, ours) in &client.paths {
        let Some((_, theirs)) = server.paths.iter().find(|(other, _)| other == path) else { continue };
        routes.push((path.clone(), Route { path: Some(path.clone()), port: None }));
        let count = if ours.is_empty() || theirs.is_empty() { 0 } else { ours.len().max(theirs.len()) };
        for (ours, theirs) in ours.iter().cycle().zip(theirs.iter().cycle()).take(if count > 1 { count } else { 0 }) {
            let port = Some(if role == Role::Client { ours } else { theirs }.clone());
            routes.push((format!("{path} from {ours} to {theirs}"), Route { path: Some(path.clone()), port }));
        }
    }
    routes
}
