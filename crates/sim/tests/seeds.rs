//! The seeds that every change must pass. `make soak` runs more.

use std::ops::Range;

use selvedge_sim::{Coverage, run};

fn pass(seeds: Range<u64>) {
    let mut total = Coverage::default();
    for seed in seeds {
        total += run(seed, false).unwrap_or_else(|failure| panic!("{failure}"));
    }
    assert_eq!(total.gaps(), [], "the seeds no longer reach everything");
}

#[test]
fn the_first_seeds_pass() {
    pass(0..2000);
}

#[test]
fn the_next_seeds_pass() {
    pass(2000..4000);
}

#[test]
fn a_seed_always_runs_the_same() {
    for seed in 0..50 {
        assert_eq!(run(seed, false), run(seed, false));
    }
}
