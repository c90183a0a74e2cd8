//! Drives the real engine, replay and arbiter for several endpoints from one seed, and checks it against a plain model.
//!
//! The seed picks a [`Scenario`](scenario::Scenario): thresholds, budgets, the temper of the rails, and how often each
//! action and fault occurs. After the random steps the faults stop, every message is received, all work must end,
//! and closing must leave nothing behind.
//!
//! The modules `link`, `handshake` and `events` stand in for the transport and the worker, and keep to their rules.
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

mod channel;
mod coverage;
mod device;
mod direct;
mod ending;
mod events;
mod faults;
mod flushes;
pub mod fuzz;
mod handshake;
mod lifecycle;
mod link;
mod matching;
mod memory;
mod messages;
mod network;
mod nic;
mod outbox;
mod rail;
mod receives;
mod recorder;
mod remote;
mod scenario;
mod stream;
pub mod support;
pub mod timed;
mod transcript;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread;

use selvedge_base::settings::{LevelFilter, Settings};

pub use coverage::{Coverage, Seen};

/// What many seeds came to.
#[derive(Default)]
pub struct Outcome {
    /// That of the seeds that passed.
    pub coverage: Coverage,
    /// How many did.
    pub passed: u64,
    /// What [`run`] said of the others.
    pub failures: Vec<String>,
}

/// Runs seeds on every processor, and prints each failure as it comes. It stops after `failures_max`.
pub fn run_all(seeds: Range<u64>, failures_max: usize) -> Outcome {
    let (seeds, total) = (Mutex::new(seeds), Mutex::new(Outcome::default()));
    let next_seed = || seeds.lock().unwrap().next().filter(|_| total.lock().unwrap().failures.len() < failures_max);
    let work = || {
        while let Some(seed) = next_seed() {
            let (result, total) = (run(seed, false), &mut *total.lock().unwrap());
            match result {
                Ok(coverage) => {
                    total.coverage += coverage;
                    total.passed += 1;
                }
                Err(failure) => {
                    println!("{failure}");
                    total.failures.push(failure);
                }
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(work);
        }
    });
    total.into_inner().unwrap()
}

/// Runs one seed. The error names the seed and the check that failed.
pub fn run(seed: u64, traced: bool) -> Result<Coverage, String> {
    // The faults are the run's own.
    Settings { log_level: Some(LevelFilter::OFF), ..Settings::default() }.start_logging();
    catch_unwind(|| world::World::new(seed, traced).run()).map_err(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("seed {seed} failed: {}", cause.unwrap_or("a panic"))
    })
}
