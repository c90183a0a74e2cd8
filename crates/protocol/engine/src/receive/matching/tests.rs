//! Compares both sides of a matcher with a search of plain vectors.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use selvedge_domain::Buffer;
use selvedge_wire::LinkId;

use super::*;
use crate::collections::slab::Slab;
use crate::ids::{PoolId, PostedId, UnexpectedId};

#[derive(Clone, Debug)]
enum Step {
    Receive { tag: u64, ignore: u64, from: LinkId },
    Message { tag: u64, link: LinkId },
    Cancel(prop::sample::Index),
}

fn step() -> impl Strategy<Value = Step> {
    let ignore = prop::sample::select(vec![0, 0, 0, 0, 1, 2, 64, 128]);
    let from = prop::sample::select(vec![ANYBODY, 0, 1, 2]);
    prop_oneof![
        8 => (0..256u64, ignore, from).prop_map(|(tag, ignore, from)| Step::Receive { tag, ignore, from }),
        8 => (0..256u64, 0..3u32).prop_map(|(tag, link)| Step::Message { tag, link }),
        1 => any::<prop::sample::Index>().prop_map(Step::Cancel),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_oldest_match_wins(seed: u64, steps in prop::collection::vec(step(), 0..1500)) {
        let (mut matcher, mut receives, mut messages) = (Matcher::default(), Slab::new(), Slab::new());
        let mut posted = Vec::<(PostedId, Filter)>::new();
        let mut unexpected = Vec::<(UnexpectedId, LinkId, u64)>::new();
        let (id, pool) = (MatcherId::NONE, PoolId::NONE);
        for (sequence, step) in (0..).zip(steps) {
            match step {
                Step::Receive { tag, ignore, from } => {
                    let filter = Filter { tag, ignore, from };
                    let at = unexpected.iter().position(|&(_, link, tag)| filter.matches(link, tag));
                    let expected = at.map(|at| unexpected.remove(at).0);
                    prop_assert_eq!(matcher.unexpected.find(&messages, seed, filter), expected);
                    if let Some(index) = expected {
                        matcher.unexpected.unlink(&mut messages, index);
                        messages.remove(index);
                    } else {
                        receives.reserve().unwrap();
                        let buffer = Buffer::default();
                        let index = receives.insert(Receive { filter, token: (), buffer, sequence, matcher: id, pool });
                        receives.push(&mut matcher.posted.order, index);
                        posted.push((index, filter));
                    }
                }
                Step::Message { tag, link } => {
                    let at = posted.iter().position(|(_, filter)| filter.matches(link, tag));
                    let expected = at.map(|at| posted.remove(at).0);
                    prop_assert_eq!(matcher.posted.find(&receives, link, tag), expected);
                    if let Some(index) = expected {
                        matcher.posted.remove(&mut receives, index);
                    } else {
                        messages.reserve().unwrap();
                        let summary = Summary::without_answer(link, tag, 0);
                        let body = Body::Tiny([0; _]);
                        let index = messages.insert(Unexpected { summary, body, sequence, matcher: id, spare: 0 });
                        messages.push(&mut matcher.unexpected.order, index);
                        unexpected.push((index, link, tag));
                    }
                }
                Step::Cancel(_) if posted.is_empty() => {}
                Step::Cancel(which) => {
                    matcher.posted.remove(&mut receives, posted.remove(which.index(posted.len())).0);
                }
            }
        }
    }
}
