//! `selvedge perf`: latency, message rate and bandwidth between two processes.

mod measure;
mod pages;
mod pinning;
mod plot;
mod row;
mod traffic;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use selvedge::{Endpoint, Path, Settings};
use serde::{Deserialize, Serialize};

use crate::bootstrap::{self, Bootstrap, Hello};
use crate::channel::Channel;
use crate::console::{self, Progress};
use crate::helper::Job;
use crate::pair::{Pair, Role, Route};
use crate::placement::Placement;
use crate::status::Status;
use crate::units::{self, Size, Time};
use pinning::Pinned;
pub use row::{Row, TABLE_HEADING};

const EXAMPLES: &str = "\
Latency is half a round trip for send and tagged, and the time to completion for read, write and atomic.
A paged operation is one batch of scattered pages: its size is a page's, its latency a batch's, and it counts pages as
messages. Payloads are checked between timed rounds. The server follows the client's options.

Examples:
  selvedge perf                                Tagged messages over shm and TCP, on this host
  selvedge perf --op write,read --sizes 4k,1M --both
  selvedge perf --op read-pages --sizes 4k,16k --pages 4096
  selvedge perf --csv > results.csv
  selvedge perf --listen                       On node1
  selvedge perf --connect node1 --cpus 2,2 --plot fabric.svg";

/// Measure latency, message rate and bandwidth
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print CSV instead of a table
    #[arg(long, conflicts_with_all = ["json", "listen"])]
    csv: bool,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", conflicts_with = "listen")]
    plot: Option<PathBuf>,
    /// Do not pin the two sides on this host to processors
    #[arg(long, conflicts_with = "cpus")]
    no_pin: bool,
    #[command(flatten)]
    plan: Plan,
    #[command(flatten)]
    bootstrap: Bootstrap,
}

#[derive(clap::Args, Serialize, Deserialize)]
pub struct Plan {
    /// The operations to measure. An atomic is always 8 bytes
    #[arg(long, default_value = "tagged", value_delimiter = ',', ignore_case = true)]
    op: Vec<Op>,
    /// The message sizes
    #[arg(long, value_name = "SIZE", default_value = "8,64,512,4k,32k,256k,1M,4M", value_delimiter = ',')]
    sizes: Vec<Size>,
    /// The paths to measure, in turn [default: shm,tcp on one host, else the best]
    #[arg(long, value_name = "PATH", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = ["shm", "tcp", "udp", "rc", "mlx5", "ud", "efa"])]
    transport: Vec<String>,
    /// Stream in both directions at once, and report the sum
    #[arg(long)]
    both: bool,
    /// The operations in flight while streaming [default: 64, fewer above 64 KiB]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    window: Option<u16>,
    /// The pages in a batch [default: 1024, fewer above 16 KiB]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=selvedge::BATCH_MAX as i64))]
    pages: Option<u32>,
    /// How long each measurement runs
    #[arg(long, value_name = "TIME", default_value = "250ms")]
    time: Time,
    /// How long it runs before that, untimed
    #[arg(long, value_name = "TIME", default_value = "50ms")]
    warmup: Time,
    /// The processors of the client and the server [default: two cores on one host, else none]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    placement: Placement,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    Send,
    Tagged,
    Read,
    Write,
    Atomic,
    ReadPages,
    WritePages,
}

impl Op {
    fn is_message(self) -> bool {
        matches!(self, Self::Send | Self::Tagged)
    }

    fn is_read(self) -> bool {
        matches!(self, Self::Read | Self::ReadPages)
    }

    fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WritePages)
    }

    fn is_paged(self) -> bool {
        matches!(self, Self::ReadPages | Self::WritePages)
    }
}

impl bootstrap::Plan for Plan {
    const COMMAND: &str = "perf";
    const HELPER: Job = Job::Perf;
}

impl Plan {
    fn steps(&self) -> Vec<(Op, usize)> {
        let sizes = |op| if op == Op::Atomic { vec![Size(8)] } else { self.sizes.clone() };
        self.op.iter().flat_map(|&op| sizes(op).into_iter().map(move |size| (op, size.0))).collect()
    }

    /// Nothing stands for whichever path the settings lead to.
    fn paths(&self) -> Vec<Option<&str>> {
        if self.transport.is_empty() { vec![None] } else { self.transport.iter().map(|it| Some(it.as_str())).collect() }
    }
}

pub fn main(Args { csv, plot, no_pin, mut plan, bootstrap }: Args, given: &[String]) -> Result<Status> {
    if ![0, 2].contains(&plan.cpus.len()) {
        return Err(Status::Usage.because("--cpus takes two processors: the client's and the server's"));
    }
    if cfg!(debug_assertions) {
        console::remark("this is a debug build, so the figures are far too low");
    }
    if let Some(listener) = bootstrap.listener()? {
        let (mut channel, plan) = listener.one_client(&plan, given)?;
        run(&mut channel, Role::Server, &plan, &mut |_| {})?;
        console::text(format_args!("{} has the results", channel.other));
        console::json(&serde_json::json!({ "served": channel.other }));
        return Ok(Status::Success);
    }
    if bootstrap.is_local() {
        let allowed = Settings::process().transports;
        if plan.transport.is_empty() {
            let usual = [Path::Shm, Path::Tcp].into_iter().filter(|&path| allowed.contains(path));
            plan.transport = usual.map(|path| path.name().to_owned()).collect();
        }
        if plan.cpus.is_empty() && !no_pin {
            plan.cpus = pinning::two_cores();
        }
    }
    plan.placement.check(Role::Client, bootstrap.is_local())?;
    let plot = plot.as_deref().map(console::create).transpose()?;

    let mut server = bootstrap.join(&plan)?;
    let (mut rows, progress) = (Vec::new(), Progress::new(plan.paths().len() * plan.steps().len()));
    console::text(if csv { row::CSV_HEADING } else { row::TABLE_HEADING });
    run(&mut server.channel, Role::Client, &plan, &mut |row| {
        console::text(if csv { row.csv() } else { row.to_string() });
        progress.advance();
        rows.push(row);
    })?;
    drop(progress);
    server.part()?;
    console::json(&serde_json::json!({ "options": plan, "results": rows }));
    if let Some(mut file) = plot {
        file.write_all(plot::draw(&rows).as_bytes()).context("cannot write the plot")?;
    }
    Ok(Status::Success)
}

/// The server of a client on the same host.
pub fn help(channel: &mut Channel) -> Result<()> {
    let plan = Hello::from_parent(channel)?;
    run(channel, Role::Server, &plan, &mut |_| {})
}

/// Times messages, writes and reads at a few sizes up to `longest`, in step with the other side.
pub fn sample(
    channel: &mut Channel,
    role: Role,
    route: &Route,
    placement: &Placement,
    longest: Size,
    on_row: &mut dyn FnMut(Row),
) -> Result<()> {
    let usual = <Plan as clap::Args>::augment_args(clap::Command::new("perf")).try_get_matches_from(["perf"])?;
    let sizes =
        [8, 4 << 10, 64 << 10, 1 << 20, 4 << 20].into_iter().filter(|&size| size <= longest.0).map(Size).collect();
    let (op, placement) = (vec![Op::Tagged, Op::Write, Op::Read], placement.clone());
    run_on(
        channel,
        role,
        &Plan { op, sizes, placement, ..clap::FromArgMatches::from_arg_matches(&usual)? },
        route,
        on_row,
    )
}

fn run(channel: &mut Channel, role: Role, plan: &Plan, on_row: &mut dyn FnMut(Row)) -> Result<()> {
    let route = |path: Option<&str>| Route { path: path.map(str::to_owned), port: None };
    plan.paths().into_iter().try_for_each(|path| run_on(channel, role, plan, &route(path), on_row))
}

fn run_on(channel: &mut Channel, role: Role, plan: &Plan, route: &Route, on_row: &mut dyn FnMut(Row)) -> Result<()> {
    let place = channel.share(plan.placement.place(role))?;
    let mut pair = Pair::open(channel, role, &route.hold(Endpoint::builder())?)?;
    // The service thread has started by now, and stays free to use another processor.
    let measured = Pinned::to(plan.cpus.get(role as usize).copied()).and_then(|_pinned| {
        plan.steps().into_iter().try_for_each(|(op, size)| {
            let step = || format!("{} of {size} bytes", units::name(&op));
            measure::row(&mut pair, place, plan, op, size).with_context(step).map(&mut *on_row)
        })
    });

    channel.settle(measured)
}
