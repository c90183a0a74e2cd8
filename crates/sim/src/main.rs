//! Runs many seeds, or traces one.

use std::ops::Range;
use std::process::ExitCode;

use selvedge_sim::{Coverage, run};

const FAILURES_SHOWN: usize = 10;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let numbers: Vec<_> = arguments.iter().map(|text| text.parse::<u64>().ok()).collect();
    match numbers[..] {
        [Some(count)] => soak(0..count, false),
        [Some(first), Some(count)] => soak(first..first + count, false),
        [None, Some(seed)] if arguments[0] == "--trace" => soak(seed..seed + 1, true),
        _ => {
            eprintln!("usage: selvedge-sim [FIRST] COUNT\n       selvedge-sim --trace SEED");
            ExitCode::from(2)
        }
    }
}

fn soak(seeds: Range<u64>, traced: bool) -> ExitCode {
    let (mut total, mut passed, mut failed) = (Coverage::default(), 0, 0);
    for seed in seeds {
        match run(seed, traced) {
            Ok(coverage) => {
                total += coverage;
                passed += 1;
            }
            Err(failure) => {
                println!("{failure}");
                failed += 1;
            }
        }
        if failed == FAILURES_SHOWN {
            break;
        }
    }
    println!("{total}{passed} seeds passed, {failed} failed");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
