//! Whatever the sizes and the ways of sending, a ring delivers every byte in order, and an empty one takes any frame.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fuzz::{Expected, send};
use super::*;
use crate::Traffic;
use crate::shm::mapping::Mapping;

#[derive(Clone, Copy, Debug)]
struct Step {
    len: usize,
    /// The size of its pieces, if their room is reserved first.
    piece: Option<usize>,
    leaves_gap: bool,
    delivers: bool,
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![1..100usize, 400..1200usize, 1..=PIECE_MAX, Just(PIECE_MAX)];
    let piece = prop::option::of(prop_oneof![Just(8192usize), 1000..9000usize]);
    (len, piece, any::<bool>(), prop::bool::weighted(0.1)).prop_map(|(len, piece, leaves_gap, delivers)| Step {
        len,
        piece,
        leaves_gap,
        delivers,
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn frames_survive_gaps_laps_and_a_full_ring(
        slots in prop::sample::select(&[2, 16, 256, 4096][..]),
        steps in prop::collection::vec(step(), 1..60),
    ) {
        let (mapping, _) = Mapping::create("test", footprint(slots) + size_of::<Control>()).unwrap();
        // SAFETY: the mapping is zeroed, holds the ring and then its control, and outlives both ends.
        let (mut producer, mut consumer) = unsafe {
            let control = mapping.start().add(footprint(slots)).cast().as_ref();
            (Producer::new(control, mapping.start(), slots), Consumer::new(control, mapping.start(), slots))
        };
        let text: Vec<u8> = (0..PIECE_MAX as u32 + 1000).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
        let mut expected = Expected::default();
        let mut drain = |expected: &mut Expected| {
            while consumer.has_frame() {
                consumer.deliver(0, expected, &mut Traffic::default(), false).unwrap();
            }
            assert!(expected.0.is_empty(), "a frame was lost");
        };
        for (number, step) in steps.iter().cycle().take(2000).enumerate() {
            let bytes = &text[number % 1000..][..step.len];
            let piece = step.piece.filter(|&piece| step.len.div_ceil(piece) <= slots);
            if !send(&mut producer, &mut expected, bytes, piece) {
                drain(&mut expected);
                prop_assert!(send(&mut producer, &mut expected, bytes, piece), "an empty ring refused a frame");
            }
            if step.leaves_gap {
                producer.prepare(step.len, piece.unwrap_or(step.len));
            }
            if step.delivers {
                drain(&mut expected);
            }
        }
        drain(&mut expected);
    }
}
