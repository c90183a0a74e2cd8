//! `selvedge stress`: storage-like traffic among processes that are killed and restarted.
//!
//! The director starts the clients and decides every kill. The keeper, which may be on another host, starts and
//! kills the servers on its orders.

mod client;
mod director;
mod keeper;
mod protocol;
mod server;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::bootstrap::{self, Bootstrap, Hello};
use crate::channel::Channel;
use crate::console;
use crate::helper::Job;
use crate::pair::Role;
use crate::placement::Placement;
use crate::status::Status;
use crate::units::{Size, Time};
pub use client::request;
pub use server::serve;

const EXAMPLES: &str = "\
Clients store blocks of random sizes on servers and read them back, by messages and by RMA. Both check every byte.
It fails on a wrong byte, a stalled request, or the loss of a peer that it did not kill. Between hosts, the
servers run on the side that listens.

Examples:
  selvedge stress                              Ten seconds on this host
  selvedge stress --duration 10min --clients 16 --servers 4
  selvedge stress --seed 4242                  Make the same choices as an earlier run
  selvedge stress --listen                     On node1
  selvedge stress --connect node1              On another host";

/// Run storage-like traffic among many processes, while killing and restarting them
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    plan: Plan,
    #[command(flatten)]
    bootstrap: Bootstrap,
}

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Plan {
    /// How long to run
    #[arg(long, value_name = "TIME", default_value = "10s")]
    duration: Time,
    /// The number of client processes
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u16).range(1..=512))]
    clients: u16,
    /// The number of server processes
    #[arg(long, value_name = "N", default_value = "2", value_parser = clap::value_parser!(u16).range(1..=512))]
    servers: u16,
    /// The requests that each client keeps in flight
    #[arg(long, value_name = "N", default_value = "32", value_parser = clap::value_parser!(u16).range(1..))]
    window: u16,
    /// The largest block
    #[arg(long, value_name = "SIZE", default_value = "1MiB")]
    max_size: Size,
    /// How often a random process is killed and restarted
    #[arg(long, value_name = "TIME", default_value = "2s")]
    kill_every: Time,
    /// Kill nothing
    #[arg(long, conflicts_with = "kill_every")]
    no_kills: bool,
    /// How long a request may take before it counts as stalled
    #[arg(long, value_name = "TIME", default_value = "10s")]
    stall: Time,
    /// Decides the requests and the kills, though not their timing [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    #[serde(flatten)]
    placement: Placement,
}

impl bootstrap::Plan for Plan {
    const COMMAND: &str = "stress";
    const HELPER: Job = Job::Stress;
}

pub fn main(Args { mut plan, bootstrap }: Args, given: &[String]) -> Result<Status> {
    if let Some(listener) = bootstrap.listener()? {
        let (mut channel, plan) = listener.one_client(&plan, given)?;
        let kept = keeper::keep(&mut channel, &plan);
        channel.share(kept)?;
        console::text(format_args!("{} has the results", channel.other));
        console::json(&serde_json::json!({ "served": channel.other }));
        return Ok(Status::Success);
    }
    plan.placement.check(Role::Client, bootstrap.is_local())?;
    let seed = *plan.seed.get_or_insert_with(|| fastrand::u32(..).into());
    let mut keeper = bootstrap.join(&plan)?;
    let directed = director::direct(&mut keeper.channel, &plan, seed);
    let status = keeper.channel.share(directed)?;
    keeper.part()?;
    Ok(status)
}

/// The keeper of a director on the same host.
pub fn help(channel: &mut Channel) -> Result<()> {
    let plan = Hello::from_parent(channel)?;
    keeper::keep(channel, &plan)
}
