//! The seeds that every change must pass. `make soak` runs more.

use selvedge_sim::{run, run_all};

#[test]
fn the_first_seeds_pass() {
    let outcome = run_all(0..1500, 1);
    assert!(outcome.failures.is_empty(), "{}", outcome.failures[0]);
    assert_eq!(outcome.coverage.gaps(), [], "the seeds no longer reach everything");
}

/// A link that is replaced before its first frame is read; a failed post that carried a fence; a flush of all channels
/// that ends the close of one; and work under a second name for a peer whose link is closing, or about to be replaced;
/// a write to bytes that are on loan for a cancelled read; and a read that a NIC makes after it has failed a write.
#[test]
fn rare_seeds_pass() {
    for seed in [55887, 96426, 70398, 210749, 133707, 186635, 31509, 706522, 5486, 319840] {
        assert!(run_all(seed..seed + 1, 1).failures.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_seed_always_runs_the_same() {
    for seed in 0..50 {
        assert_eq!(run(seed, false), run(seed, false));
    }
}
