//! Drives the real engine for several endpoints from one seed, and checks it against a plain model.
//!
//! The seed picks a [`Scenario`](scenario::Scenario): thresholds, budgets, the temper of the links, and how often each
//! action and fault occurs. After the random steps the faults stop, every message is received, all work must end,
//! and closing must leave nothing behind.
//!
//! To follow a failing seed: `cargo run -p selvedge-sim -- --trace SEED`.

/// Prints a step of a traced run.
macro_rules! trace {
    ($world:expr, $($format:tt)*) => {
        if $world.traced {
            println!($($format)*);
        }
    };
}

mod card;
mod channel;
mod coverage;
mod device;
mod direct;
mod ending;
mod flushes;
mod lifecycle;
mod matching;
mod memory;
mod messages;
mod network;
mod receives;
mod recorder;
mod remote;
mod scenario;
mod world;

use std::panic::catch_unwind;

pub use coverage::{Coverage, Seen};

/// Runs one seed. The error names the seed and the check that failed.
pub fn run(seed: u64, traced: bool) -> Result<Coverage, String> {
    // The faults are the run's own.
    let mut quiet = selvedge_settings::Settings::default();
    quiet.log_level = Some(selvedge_settings::LevelFilter::OFF);
    quiet.start_logging();
    catch_unwind(|| world::World::new(seed, traced).run()).map_err(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("seed {seed} failed: {}", cause.unwrap_or("a panic"))
    })
}
