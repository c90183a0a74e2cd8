//! `selvedge run`: starts a program with our libraries in place of libfabric's and UCX's.

mod libraries;
mod mpi;
mod relay;
mod stats;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use serde_json::json;

use crate::console;
use crate::status::Status;
use mpi::Launch;

const EXAMPLES: &str = "\
Open MPI gets the UCP face, which is faster under it, if it was built with UCX. MPICH and Intel MPI get the
libfabric face. Any other program gets both. Variables that you have set yourself are kept. Ranks on other
hosts need Selvedge under the same path. The exit status is the program's.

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

type Variables = BTreeMap<OsString, OsString>;

pub fn main(Args { face, stats, lib, dry_run, mut command }: Args) -> Result<ExitCode> {
    let launch = Launch::of(&command[0], face)?;
    let unset = |(name, _): &(&str, &str)| std::env::var_os(name).is_none_or(|value| value.is_empty());
    let settings = launch.settings().into_iter().filter(unset);
    let mut variables: Variables = settings.map(|(name, value)| (name.into(), value.into())).collect();

    let mut preload = OsString::new();
    for face in launch.faces() {
        let library = libraries::find(face, lib.as_deref())?;
        preload.extend([library.as_os_str(), ":".as_ref()]);
        variables.extend(launch.library_variable(face).map(|name| (name.into(), library.into())));
    }
    preload.extend(std::env::var_os("LD_PRELOAD"));
    variables.insert("LD_PRELOAD".into(), preload.to_string_lossy().trim_end_matches(':').into());

    if dry_run {
        launch.forward(&mut variables, &mut command);
        print_plan(&variables, &command);
        return Ok(Status::Success.into());
    }
    let reports = stats::Reports::new()?;
    variables.insert("SELVEDGE_STATS_DIR".into(), reports.directory().into());
    launch.forward(&mut variables, &mut command);

    let relay = relay::Relay::new()?;
    let child = Command::new(&command[0]).args(&command[1..]).envs(variables).spawn();
    let status = match child {
        Ok(child) => relay.await_end(child)?,
        Err(error) => {
            console::remark(format_args!("cannot run {}: {error}", command[0].display()));
            return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    reports.conclude(stats, status.success());
    Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
}

fn print_plan(variables: &Variables, command: &[OsString]) {
    let text = |word: &OsString| word.to_string_lossy().into_owned();
    let environment: BTreeMap<_, _> = variables.iter().map(|(name, value)| (text(name), text(value))).collect();
    let command: Vec<_> = command.iter().map(text).collect();
    for (name, value) in &environment {
        console::text(format_args!("export {name}={}", quote(value)));
    }
    console::text(command.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "));
    console::json(&json!({ "environment": environment, "command": command }));
}

fn quote(word: &str) -> String {
    let plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,=@+".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
