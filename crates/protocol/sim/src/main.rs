//! Runs many seeds, traces one, or times the model of a NIC.

use std::ops::Range;
use std::process::ExitCode;

use selvedge_sim::{Outcome, run, run_all};

const FAILURES_SHOWN: usize = 10;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let numbers: Vec<_> = arguments.iter().map(|text| text.parse::<u64>().ok()).collect();
    match numbers[..] {
        [Some(count)] => soak(0..count),
        [Some(first), Some(count)] => soak(first..first + count),
        [None, Some(seed)] if arguments[0] == "--trace" => {
            run(seed, true).map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS)
        }
        [None] if arguments[0] == "--timed" => {
            print!("{}", selvedge_sim::timed::table());
            ExitCode::SUCCESS
        }
        _ => {
            eprintln!(
                "usage: selvedge-sim [FIRST] COUNT\n       selvedge-sim --trace SEED\n       selvedge-sim --timed"
            );
            ExitCode::from(2)
        }
    }
}

fn soak(seeds: Range<u64>) -> ExitCode {
    let Outcome { coverage, passed, failures } = run_all(seeds, FAILURES_SHOWN);
    println!("{coverage}{passed} seeds passed, {} failed", failures.len());
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
