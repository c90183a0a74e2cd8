//! `selvedge run`: starts a program with our libraries in place of libfabric's and UCX's.

pub mod env;
mod job;
mod libraries;
mod open_mpi;
mod plan;
mod preload;
pub mod rank;
mod relay;
mod stats;

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use selvedge_base::system::strict::STRICT;
use serde_json::json;

use crate::console;
use crate::status::Status;
use plan::{Plan, Variables, Verdict};

const EXAMPLES: &str = "\
Open MPI gets the UCP face, which is faster under it, unless its build, its settings or the program's use of
sessions rule that out. MPICH and Intel MPI get the libfabric face. Any other program gets both. A job that
can use neither runs as it would have, and a line says why. Ranks on other hosts need Selvedge under the
same path. The exit status is the program's.

Examples:
  selvedge run -- mpirun -n 4 ./app
  selvedge run --stats --face fabric -- mpirun -n 4 ./app
  selvedge run --dry-run -- srun ./app         Print the settings, for a job script";

/// Run a program on Selvedge, in place of libfabric and UCX
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The interface through which the program uses Selvedge [default: the faster]
    #[arg(long, ignore_case = true)]
    face: Option<Face>,
    /// Afterwards, print what each path carried. Set SELVEDGE_STATS_DIR to a shared directory to count other hosts
    #[arg(long)]
    stats: bool,
    /// Fail the job if any of its ranks does not use Selvedge
    #[arg(long)]
    strict: bool,
    /// The directory of Selvedge's libraries [default: ../lib from this program]
    #[arg(long, value_name = "DIR")]
    lib: Option<PathBuf>,
    /// Print the command and its settings, and do not run it
    #[arg(long)]
    dry_run: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Face {
    /// libfabric.so.1
    Fabric,
    /// libucp.so.0
    Ucp,
}

pub fn main(Args { face, stats, strict, lib, dry_run, command }: Args) -> Result<ExitCode> {
    let mut plan = match Plan::make(command.clone(), face, lib.as_deref())? {
        Verdict::On(plan) => plan,
        Verdict::Off(reason) if strict => {
            return Err(Status::Usage.because(format!("this job cannot use Selvedge: {reason}")));
        }
        Verdict::Off(reason) => {
            console::remark(format_args!("warning: this job runs without Selvedge: {reason}"));
            if dry_run {
                return Ok(print_plan(&Variables::new(), &command));
            }
            return Ok(cannot_run(&command[0], &Command::new(&command[0]).args(&command[1..]).exec()));
        }
    };
    plan.variables.extend(strict.then(|| (STRICT.into(), "on".into())));
    let reports = (!dry_run).then(|| stats::Reports::new(strict)).transpose()?.flatten();
    plan.variables.extend(reports.as_ref().map(|it| ("SELVEDGE_STATS_DIR".into(), it.directory().into())));
    plan.reach_ranks()?;
    let Plan { variables, command, .. } = plan;
    if dry_run {
        return Ok(print_plan(&variables, &command));
    }

    let relay = relay::Relay::new()?;
    let status = match Command::new(&command[0]).args(&command[1..]).envs(variables).spawn() {
        Ok(child) => relay.await_end(child)?,
        Err(error) => return Ok(cannot_run(&command[0], &error)),
    };
    let was_used = reports.is_none_or(|reports| reports.conclude(stats));
    if status.success() && !was_used {
        console::remark(format_args!(
            "{}: the program never used Selvedge on this host. It may have libfabric or UCX linked in, \
             or have chosen another transport; SELVEDGE_LOG_LEVEL=info may tell why",
            if strict { "error" } else { "warning" }
        ));
        return Ok(ExitCode::from(u8::from(strict)));
    }
    Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
}

/// Reports it, and gives the status that a shell would.
fn cannot_run(program: &OsStr, error: &std::io::Error) -> ExitCode {
    console::remark(format_args!("cannot run {}: {error}", program.display()));
    ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

fn print_plan(variables: &Variables, command: &[OsString]) -> ExitCode {
    let command: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    env::print(variables, env::Format::Sh);
    console::text(command.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "));
    console::json(&json!({ "environment": env::as_json(variables), "command": command }));
    Status::Success.into()
}

fn starts_with(name: &OsStr, start: &str) -> bool {
    name.as_encoded_bytes().starts_with(start.as_bytes())
}

fn quote(word: &str) -> String {
    let plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,=@+".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
