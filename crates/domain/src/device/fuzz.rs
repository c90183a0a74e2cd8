//! An offer of device memory is read whole or refused, and a run is never found outside its allocation.

use selvedge_test_kit::Harness;
use zerocopy::{FromZeros, IntoBytes};

use super::Process;
use super::offer::{Exported, Identity, Offer, Run};

pub const OFFERS: Harness = Harness { run, samples };

fn samples() -> Vec<Vec<u8>> {
    let exported = Exported { identity: Identity { id: 1, start: 4096, len: 4096 }, ..Exported::new_zeroed() };
    let runs = [Run { start: 4096, len: 8 }, Run { start: 8000, len: 192 }];
    vec![[Process::new_zeroed().as_bytes(), [0u32, 1].as_bytes(), exported.as_bytes(), runs.as_bytes()].concat()]
}

fn run(bytes: &[u8]) {
    let Ok(Offer { owner, kind, allocations, runs }) = Offer::parse(bytes) else { return };
    let counts = [kind, allocations.len() as u32];
    assert_eq!([owner.as_bytes(), counts.as_bytes(), allocations.as_bytes(), runs.as_bytes()].concat(), bytes);
    let end = |start: usize, len: usize| start as u128 + len as u128;
    for Exported { identity, .. } in allocations {
        for &run in &runs {
            let is_inside = run.start >= identity.start && end(run.start, run.len) <= end(identity.start, identity.len);
            assert_eq!(identity.offset_of(run), is_inside.then(|| run.start - identity.start));
        }
    }
}

#[test]
fn seeded_inputs() {
    OFFERS.check(3000);
}
