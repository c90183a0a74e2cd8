//! `selvedge rank`: the agent through which Open MPI starts each rank.
//!
//! Open MPI's `-x` reaches no spawned job, and cannot be given to a launcher inside a script. Its agent, and any variable
//! that starts with `OMPI_`, reach every rank. So our variables travel under such names, and the agent restores them.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;

use super::plan::Variables;
use super::preload::{self, PRELOAD};
use super::{job, open_mpi, starts_with};
use crate::status::Status;

/// The parameter of Open MPI 5, and that of 4.
const AGENTS: [&str; 2] = ["PRTE_MCA_odls_base_exec_agent", "OMPI_MCA_orte_fork_agent"];
/// Goes before the name of each variable that we have set, and of each that we only pass on.
const SET: &str = "OMPI_SELVEDGE_SET_";
const PASSED: &str = "OMPI_SELVEDGE_PASS_";
/// The user's variables that matter to Selvedge on another host.
const INHERITED: [&str; 3] = ["SELVEDGE_", "FI_", "UCX_"];

/// Start a rank with the variables that `run` has chosen
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

/// Whether this process is a rank already, so that no launcher is to come.
pub fn is_inside() -> bool {
    std::env::var_os("OMPI_COMM_WORLD_RANK").is_some()
}

pub fn is_passed_on(name: &std::ffi::OsStr) -> bool {
    starts_with(name, PASSED)
}

/// Adds the agent, and the copies of the variables that it restores.
pub fn enlist(variables: &mut Variables, libraries: &str) -> Result<()> {
    let program = std::env::current_exe()?;
    let agent = format!("{} rank", program.display());
    if agent.matches(' ').count() > 1 {
        return Err(
            Status::Usage.because(format!("Open MPI cannot start {}, which has a space in it", program.display()))
        );
    }
    let renamed = |start: &str, (name, value): (OsString, OsString)| ([start.into(), name].join("".as_ref()), value);
    let is_passed = |(name, _): &(OsString, OsString)| {
        INHERITED.iter().any(|start| starts_with(name, start)) && !variables.contains_key(name)
    };
    let passed: Vec<_> = std::env::vars_os().filter(is_passed).map(|it| renamed(PASSED, it)).collect();
    let mut set = variables.clone();
    set.insert(PRELOAD.into(), libraries.into());
    variables.extend(set.into_iter().map(|it| renamed(SET, it)).chain(passed));
    for name in AGENTS {
        // The site's own agent goes first, since it may be what makes our files visible.
        let own = std::env::var(name).unwrap_or_default();
        let both = if own.ends_with(&agent) { own } else { format!("{own} {agent}") };
        variables.insert(name.into(), both.trim_start().into());
    }
    Ok(())
}

pub fn main(Args { command }: Args) -> ExitCode {
    let carried = |start: &str| -> Variables {
        let restored = |(name, value): (OsString, _)| Some((name.to_str()?.strip_prefix(start)?.into(), value));
        std::env::vars_os().filter_map(restored).collect()
    };
    let (set, pml) = (carried(SET), OsString::from(open_mpi::variable("pml")));
    let mut rank = Command::new(job::locate(&command[0]).map_or(command[0].clone(), Into::into));
    rank.arg0(&command[0]).args(&command[1..]);
    rank.envs(carried(PASSED).into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));

    // An option inside a script has chosen another layer, for which our other parameters would be wrong.
    let is_overruled =
        set.get(&pml).is_some_and(|ours| std::env::var_os(&pml).is_some_and(|it| !open_mpi::leaves_room(&it, ours)));
    for (name, value) in set {
        let present = std::env::var_os(&name);
        match name.to_str() {
            Some(PRELOAD) => rank
                .env(PRELOAD, preload::merge(&value.to_string_lossy(), &present.unwrap_or_default().to_string_lossy())),
            _ if is_overruled && starts_with(&name, "OMPI_MCA_") => match present {
                Some(present) if present == value => rank.env_remove(name),
                _ => continue,
            },
            _ if present.is_none() || name == pml || name.to_string_lossy().to_lowercase().contains("provider") => {
                rank.env(name, value)
            }
            _ => continue,
        };
    }
    super::cannot_run(&command[0], &rank.exec())
}
