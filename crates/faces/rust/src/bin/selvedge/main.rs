//! The `selvedge` tool.

#![forbid(unsafe_code)]

mod bootstrap;
mod channel;
mod console;
mod helper;
mod info;
mod inspect;
mod manual;
mod pair;
mod pattern;
mod perf;
mod placement;
mod rails;
mod run;
mod status;
mod stress;
mod test;
mod units;

use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use selvedge::Settings;

use status::Status;

const AFTER_HELP: &str = "\
Examples:
  selvedge perf                        Measure shared memory and TCP on this host
  selvedge run -- mpirun -n 4 ./app    Put an MPI program on Selvedge
  selvedge test --listen               Check a fabric: on one host
  selvedge test --connect node1        and on the other

Exit status:
  0    Success
  1    A check failed
  2    The options or settings are wrong, or the two sides do not match
  3    The other side was not found, or was lost
  130  Interrupted";

/// Tests, measures and diagnoses a fabric, and puts existing programs on Selvedge
#[derive(Parser)]
#[command(name = "selvedge", version, after_help = AFTER_HELP)]
struct Cli {
    /// Print JSON instead of text
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Test(test::Args),
    Perf(perf::Args),
    Stress(stress::Args),
    Info(info::Args),
    Run(run::Args),
    Env(run::env::Args),
    #[command(hide = true)]
    Rank(run::rank::Args),
    Inspect(inspect::Args),
    Completions(manual::Completions),
    /// Print the manual page, in roff
    #[command(after_help = "Example:\n  selvedge man | man -l -")]
    Man,
    /// The processes that the tool starts for itself
    #[command(hide = true)]
    Helper {
        job: helper::Job,
    },
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    console::choose_json(cli.json);
    match execute(cli.command, &given_options(&matches)) {
        Ok(code) => code,
        Err(error) => {
            console::report_error(&error);
            Status::of(&error).into()
        }
    }
}

fn execute(command: Command, given: &[String]) -> anyhow::Result<ExitCode> {
    if let Command::Test(_) | Command::Perf(_) | Command::Stress(_) = command {
        // A result under other settings than the user meant would mislead.
        if let Some(error) = Settings::from_environment().1.first() {
            return Err(Status::Usage.because(error));
        }
        console::catch_interrupts(helper::exit_with_all)?;
    }
    match command {
        Command::Test(args) => test::main(args, given).map(ExitCode::from),
        Command::Perf(args) => perf::main(args, given).map(ExitCode::from),
        Command::Stress(args) => stress::main(args, given).map(ExitCode::from),
        Command::Info(_) => Ok(info::main().into()),
        Command::Run(args) => run::main(args),
        Command::Env(args) => run::env::main(args).map(ExitCode::from),
        Command::Rank(args) => Ok(run::rank::main(args)),
        Command::Inspect(args) => inspect::main(args).map(ExitCode::from),
        Command::Completions(args) => Ok(manual::completions(args, Cli::command()).into()),
        Command::Man => Ok(manual::page(Cli::command()).into()),
        Command::Helper { job } => helper::main(job).map(ExitCode::from),
    }
}

/// The names of the subcommand's options that the user typed.
fn given_options(matches: &ArgMatches) -> Vec<String> {
    let Some((_, options)) = matches.subcommand() else { return Vec::new() };
    let typed = |name: &String| options.value_source(name) == Some(ValueSource::CommandLine);
    options.ids().map(ToString::to_string).filter(typed).collect()
}
