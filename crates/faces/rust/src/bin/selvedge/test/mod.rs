//! `selvedge test`: checks every operation between two processes.

mod atomics;
mod catalog;
mod exit_early;
mod messages;
mod qualify;
mod remote;
mod report;
mod trial;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::bootstrap::{self, Bootstrap, Hello, Listener};
use crate::channel::Channel;
use crate::console::{self, Progress};
use crate::helper::Job;
use crate::pair::{Pair, Role, Route};
use crate::placement::Placement;
use crate::status::Status;
use crate::units::{Size, Time};
use catalog::Entry;
pub use exit_early::leave;
use qualify::Qualification;
use report::{Junit, Report, Verdict};

/// A side that fails a case closes its endpoint before it says so, and that takes up to the close timeout.
const CLOSING: Duration = Duration::from_secs(10);

const EXAMPLES: &str = "\
A case is named PROFILE/OPERATION. Each profile is a set of thresholds. A case runs in both directions,
at sizes on each side of every threshold, and checks every byte. The server follows the client's options.

Examples:
  selvedge test                                Two processes on this host
  SELVEDGE_TRANSPORTS=tcp selvedge test        The same, over TCP
  selvedge test --listen --clients 8           On node1: serve eight clients
  selvedge test --connect node1 --exit-early   On each of the others
  selvedge test --connect node1 --qualify      Check and time every path and port, and write a report
  selvedge test --only default/ --skip atomic --junit report.xml
  selvedge test --memory cuda --way h2d";

/// Check every operation, across sizes and thresholds, with the data verified
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print the names of the cases, and run none
    #[arg(long)]
    list: bool,
    /// Also write the results to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Where --qualify writes its report
    #[arg(
        long,
        value_name = "FILE",
        default_value = "selvedge-report.json",
        requires = "qualify",
        conflicts_with = "listen"
    )]
    report: PathBuf,
    #[command(flatten)]
    plan: Plan,
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// How many clients the server serves, in turn or at once, before it ends
    #[arg(long, value_name = "N", default_value = "1", requires = "listen", help_heading = "Between hosts")]
    clients: std::num::NonZeroUsize,
}

#[derive(clap::Args, Serialize, Deserialize)]
pub struct Plan {
    /// Run only the cases whose names contain one of these
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    only: Vec<String>,
    /// Leave out the cases whose names contain one of these
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    skip: Vec<String>,
    /// Add the cases in which a peer exits in mid-conversation
    #[arg(long)]
    exit_early: bool,
    /// Check and time every path and RDMA port that the two sides share, and write a report
    #[arg(long)]
    qualify: bool,
    #[arg(skip)]
    is_local: bool,
    /// Leave out messages longer than this
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    max_size: Size,
    /// How long one case may take
    #[arg(long, value_name = "TIME", default_value = "30s")]
    timeout: Time,
    #[command(flatten)]
    #[serde(flatten)]
    placement: Placement,
}

impl bootstrap::Plan for Plan {
    const COMMAND: &str = "test";
    const HELPER: Job = Job::Test;
}

pub fn main(mut args: Args, given: &[String]) -> Result<Status> {
    let entries = catalog::select(&args.plan)?;
    if args.list {
        let names: Vec<_> = entries.iter().map(|entry| &entry.name).collect();
        names.iter().for_each(console::text);
        console::json(&names);
        return Ok(Status::Success);
    }
    let junit = Junit::create(args.junit.as_deref())?;
    if let Some(listener) = args.bootstrap.listener()? {
        let reports = serve(listener, args.plan, given, args.clients.get());
        junit.write(&reports)?;
        return Ok(report::conclude_clients(&reports));
    }

    args.plan.placement.check(Role::Client, args.bootstrap.is_local())?;
    args.plan.is_local = args.bootstrap.is_local();
    let file = args.plan.qualify.then(|| console::create(&args.report)).transpose()?;
    let mut server = args.bootstrap.join(&args.plan)?;
    let mut report = Report::new("selvedge test");
    let ran = if let Some(file) = file {
        let qualification = Qualification::run(&mut server.channel, Role::Client, &args.plan)?;
        qualification.write(file)?;
        console::remark(format_args!("the report is in {}", args.report.display()));
        report.merge(qualification.into_reports()?)
    } else {
        let progress = Progress::new(entries.len());
        let mut on_verdict = |verdict: &Verdict| {
            console::text(verdict);
            progress.advance();
        };
        run(&mut server.channel, Role::Client, &args.plan, &Route::default(), &mut report, &mut on_verdict)
    };
    report.end(ran.and_then(|()| server.part()));
    junit.write(std::slice::from_ref(&report))?;
    Ok(report.conclude())
}

/// The server of a client on the same host.
pub fn help(channel: &mut Channel) -> Result<()> {
    let plan = Hello::from_parent(channel)?;
    follow(channel, &plan, &mut Report::new(""))
}

/// Does the server's part of a client's plan.
fn follow(channel: &mut Channel, plan: &Plan, report: &mut Report) -> Result<()> {
    if plan.qualify {
        return report.merge(Qualification::run(channel, Role::Server, plan)?.into_reports()?);
    }
    run(channel, Role::Server, plan, &Route::default(), report, &mut |_| {})
}

/// Gives each client a thread and endpoints of its own, and returns when `clients` of them have ended in any way.
fn serve(listener: Listener, own: Plan, given: &[String], clients: usize) -> Vec<Report> {
    let (finish, finished) = mpsc::channel();
    let options = Arc::new((own, given.to_vec()));
    listener.serve(move |mut channel, hello| {
        let mut report = Report::new(&channel.other);
        let plan = hello.admit(&mut channel, &options.0, &options.1);
        let ran = plan.and_then(|plan| follow(&mut channel, &plan, &mut report));
        report.end(ran);
        let _ = finish.send(report);
    });
    let progress = Progress::new(clients);
    let announce = |report: &Report| {
        report.announce();
        progress.advance();
    };
    finished.iter().take(clients).inspect(announce).collect()
}

/// Runs the cases in step with the other side. It fails only if the two cannot go on.
fn run(
    channel: &mut Channel,
    role: Role,
    plan: &Plan,
    route: &Route,
    report: &mut Report,
    on_verdict: &mut dyn FnMut(&Verdict),
) -> Result<()> {
    let place = channel.share(plan.placement.place(role))?;
    report.memory = plan.placement.to_string();
    let mut kept: Option<(&str, Pair)> = None;
    for (number, Entry { name, profile, case }) in catalog::select(plan)?.into_iter().enumerate() {
        let mut pair = match kept.take() {
            Some((opened_for, pair)) if opened_for == profile.name => pair,
            _ => Pair::open(channel, role, &route.hold(profile.builder()?)?)?,
        };
        report.path = Some(pair.path.name());
        pair.allow(plan.timeout.0);
        let began = Instant::now();
        let ours = trial::run(&pair, place, plan, profile, case, number).err();
        let died = ours.as_ref().is_some_and(|error| error.downcast_ref() == Some(&selvedge::Error::PeerDied));
        let ours = ours.map(|error| format!("{error:#}"));
        // After a failure both sides start afresh. Closing also frees the other side from any wait.
        let left = pair.time_left();
        kept = ours.is_none().then_some((profile.name, pair));
        channel.send(&ours)?;
        let theirs: Option<String> = channel.receive(left + CLOSING)?;
        if died && theirs.is_none() {
            // A process that is killed just after its verdict has not failed the case.
            channel.check_alive()?;
        }
        kept = kept.filter(|_| theirs.is_none());

        let (client, server) = if role == Role::Client { (ours, theirs) } else { (theirs, ours) };
        let verdict = Verdict::new(name, began.elapsed(), client, server);
        on_verdict(&verdict);
        report.add(verdict);
    }
    Ok(())
}
