//! The seeds that every change must pass. `make soak` runs more.

use selvedge_sim::{run, run_all};

#[test]
fn the_first_seeds_pass() {
    let outcome = run_all(0..1500, 1);
    assert!(outcome.failures.is_empty(), "{}", outcome.failures[0]);
    assert_eq!(outcome.coverage.gaps(), [], "the seeds no longer reach everything");
}

#[test]
fn a_seed_always_runs_the_same() {
    for seed in 0..50 {
        assert_eq!(run(seed, false), run(seed, false));
    }
}
