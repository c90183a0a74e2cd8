//! `selvedge env`: the variables of `selvedge run`, for a shell or a modulefile.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::plan::{Plan, Variables, Verdict};
use super::preload::PRELOAD;
use super::{Face, job, quote};
use crate::console;
use crate::status::Status;

const EXAMPLES: &str = "\
They are those for the mpirun on the PATH, or without one for any program. They know nothing of your programs, so one that
uses MPI sessions under Open MPI needs --face fabric.

Examples:
  eval \"$(selvedge env)\"
  selvedge env --format lua > modulefiles/selvedge/0.1.lua";

/// Print the variables that put programs on Selvedge
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The language to print them in
    #[arg(long, ignore_case = true, default_value = "sh")]
    format: Format,
    /// The interface through which programs use Selvedge [default: the faster]
    #[arg(long, ignore_case = true)]
    face: Option<Face>,
    /// The directory of Selvedge's libraries [default: ../lib from this program]
    #[arg(long, value_name = "DIR")]
    lib: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// sh, bash and zsh
    Sh,
    Csh,
    Fish,
    /// A modulefile for Environment Modules
    Tcl,
    /// A modulefile for Lmod
    Lua,
}

pub fn main(Args { format, face, lib }: Args) -> Result<Status> {
    let launcher = job::locate("mpirun".as_ref()).map(Into::into);
    let mut plan = match Plan::make(Vec::from_iter(launcher), face, lib.as_deref())? {
        Verdict::On(plan) => plan,
        Verdict::Off(reason) => return Err(Status::Usage.because(format!("this MPI cannot use Selvedge: {reason}"))),
    };
    plan.reach_ranks()?;
    if matches!(format, Format::Tcl | Format::Lua) {
        // A modulefile is for other users, who have preloads and settings of their own.
        plan.variables.insert(PRELOAD.into(), plan.libraries.into());
        plan.variables.retain(|name, _| !super::rank::is_passed_on(name));
    }
    print(&plan.variables, format);
    console::json(&json!({ "environment": as_json(&plan.variables) }));
    Ok(Status::Success)
}

/// The key is never printed.
fn holds_key(name: &str) -> bool {
    name.ends_with("SELVEDGE_KEY")
}

pub fn as_json(variables: &Variables) -> serde_json::Value {
    let shown = variables.iter().filter(|(name, _)| !holds_key(&name.to_string_lossy()));
    shown.map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy())).collect()
}

pub fn print(variables: &Variables, format: Format) {
    if format == Format::Tcl {
        console::text("#%Module");
    }
    for (name, value) in variables.iter().map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy())) {
        let word = if holds_key(&name) { "\"$SELVEDGE_KEY\"".to_owned() } else { quote(&value) };
        console::text(match (format, name == PRELOAD) {
            (Format::Sh, _) => format!("export {name}={word}"),
            (Format::Csh, _) => format!("setenv {name} {word};"),
            (Format::Fish, _) => format!("set -gx {name} {word};"),
            (Format::Tcl, false) => format!("setenv {name} {{{value}}}"),
            (Format::Tcl, true) => format!("prepend-path {name} {{{value}}}"),
            (Format::Lua, false) => format!("setenv(\"{name}\", [==[{value}]==])"),
            (Format::Lua, true) => format!("prepend_path(\"{name}\", [==[{value}]==])"),
        });
    }
}
