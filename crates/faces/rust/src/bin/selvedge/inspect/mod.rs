//! `selvedge inspect`: what live processes wait for.

mod waits;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::console::{self, table};
use crate::rails::{self, Rail};
use crate::status::Status;

const EXAMPLES: &str = "\
A job is usually stuck because a waiting receive and an unmatched message differ in tag or sender.
Processes must be in this network namespace, and yours unless you are root. They go on undisturbed.

Examples:
  selvedge inspect                             Who waits for whom on this host, and any cycle
  selvedge inspect 4242                        All that one process holds
  selvedge inspect 4242 --json | jq .workers[].messages";

/// Show who waits for whom, or a live process's peers, rails, waiting operations and unmatched messages
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The processes to show in full [default: only the waits, of all on this host]
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// The most rows of each table, oldest first. JSON has up to 1000
    #[arg(long, value_name = "N", default_value = "20")]
    rows: usize,
}

#[derive(Deserialize)]
struct Process {
    pid: u32,
    workers: Vec<Worker>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Worker {
    /// A thread was inside it, and did not leave.
    busy: bool,
    interface: String,
    ports: Vec<Port>,
    peers: Vec<Peer>,
    operations: Vec<Item>,
    operation_count: usize,
    messages: Vec<Item>,
    message_count: usize,
}

#[derive(Deserialize)]
struct Port {
    address: String,
}

#[derive(Deserialize)]
struct Peer {
    peer: u32,
    address: String,
    pid: Option<u32>,
    path: Option<String>,
    state: String,
    rails: Vec<Rail>,
}

#[derive(Deserialize)]
struct Item {
    kind: String,
    peer: Option<u32>,
    tag: Option<u64>,
    ignore: u64,
    len: u64,
    age_ms: u64,
    waits_for: String,
}

pub fn main(Args { pids, rows }: Args) -> Result<Status> {
    let (mut status, mut processes, in_full) = (Status::Success, Vec::new(), !pids.is_empty());
    let pids = if in_full { pids } else { selvedge_worker::inspectable() };
    if pids.is_empty() {
        return Err(Status::Lost.because("no process that you may inspect has a Selvedge endpoint open here"));
    }
    for &pid in &pids {
        let answer = match selvedge_worker::inspect(pid) {
            Ok(answer) => answer,
            Err(error) => {
                let reason =
                    if let selvedge::Error::Unreachable(reason) = error { reason.into() } else { error.to_string() };
                console::report_error(&anyhow::anyhow!("cannot inspect process {pid}: {reason}"));
                status = Status::Lost;
                continue;
            }
        };
        let Process { workers, .. } = processes.push_mut(serde_json::from_str(&answer)?);
        if in_full {
            console::json(&serde_json::from_str::<Value>(&answer)?);
            if workers.is_empty() {
                console::text(format_args!("Process {pid} has closed all its endpoints"));
            }
            workers.iter().for_each(|worker| worker.print(pid, rows));
        }
    }
    let waits = waits::Waits::among(&processes);
    if !in_full {
        console::json(&serde_json::to_value(&waits)?);
    }
    if !in_full || pids.len() > 1 {
        waits.print();
    }
    Ok(status)
}

fn age(milliseconds: u64) -> String {
    format!("{:.1} s", milliseconds as f64 / 1000.0)
}

impl Worker {
    fn print(&self, pid: u32, limit: usize) {
        if self.busy {
            return console::text(format_args!("Process {pid}: a thread stays inside an endpoint; try a debugger"));
        }
        let addresses: Vec<_> = self.ports.iter().map(|port| port.address.as_str()).collect();
        console::text(format_args!("Process {pid}, endpoint {}", addresses.join(", ")));

        // The peers that something waits for come first.
        let mut peers: Vec<_> = self.peers.iter().collect();
        peers
            .sort_by_key(|peer| !self.operations.iter().chain(&self.messages).any(|item| item.peer == Some(peer.peer)));
        let heading = ["peer", "address", "pid", "path", "state"];
        section("Peers", &heading, peers.iter().map(|peer| peer.row()).take(limit), self.peers.len());
        let rails: Vec<_> = peers.iter().flat_map(|peer| peer.rail_rows()).collect();
        if !rails.is_empty() {
            let heading = [&["peer", "at", "connections"], &rails::HEADING[..]].concat();
            section("Rails", &heading, rails.iter().take(limit).cloned(), rails.len());
        }
        let heading = ["kind", "peer", "tag", "ignore", "bytes", "age", "waits for"];
        section(
            "Waiting operations",
            &heading,
            self.operations.iter().map(Item::row).take(limit),
            self.operation_count,
        );
        section("Unmatched messages", &heading, self.messages.iter().map(Item::row).take(limit), self.message_count);
        console::text("");
    }
}

fn section(title: &str, heading: &[&str], rows: impl Iterator<Item = Vec<String>>, count: usize) {
    let rows: Vec<_> = [heading.iter().map(ToString::to_string).collect()].into_iter().chain(rows).collect();
    console::text(format_args!("  {title}: {count}"));
    if rows.len() > 1 {
        console::text(table("    ", &rows));
    }
    if count >= rows.len() {
        console::text(format_args!("    and {} more", count + 1 - rows.len()));
    }
}

fn or(value: Option<impl ToString>, otherwise: &str) -> String {
    value.map_or(otherwise.to_owned(), |value| value.to_string())
}

impl Peer {
    fn rail_rows(&self) -> impl Iterator<Item = Vec<String>> {
        let start =
            |rail: &Rail| vec![self.peer.to_string(), or(rail.remote.as_ref(), "-"), rail.connections.to_string()];
        self.rails.iter().map(move |rail| [start(rail), rail.row()].concat())
    }
    fn row(&self) -> Vec<String> {
        vec![
            self.peer.to_string(),
            self.address.clone(),
            or(self.pid, "-"),
            or(self.path.as_ref(), "-"),
            self.state.clone(),
        ]
    }
}

impl Item {
    fn row(&self) -> Vec<String> {
        let hex = |bits: u64| format!("{bits:#018x}");
        vec![
            self.kind.clone(),
            or(self.peer, "any"),
            or(self.tag.map(hex), "-"),
            or(self.tag.filter(|_| self.ignore != 0).map(|_| hex(self.ignore)), "-"),
            self.len.to_string(),
            age(self.age_ms),
            self.waits_for.clone(),
        ]
    }
}
