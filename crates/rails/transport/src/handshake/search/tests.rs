//! Searches on virtual time, against candidates that follow a script.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);
const STEP: Duration = Duration::from_millis(5);
const REPLACED: Failure = Failure::Wrong(Refusal::SomebodyElse);

/// What a candidate does to a try at some moment.
#[derive(Clone, Copy)]
enum Does {
    Answer,
    Fail(Failure),
    /// It answers, and then the rest of the handshake fails.
    AnswerAndFail(Failure),
    DropPackets,
    /// Its kernel takes the call.
    Hold,
}
use Confidence::*;
use Does::*;

fn search_of(standings: &[Confidence], patient: bool) -> Search {
    let candidate = |&confidence| Candidate { address: ([10, 0, 0, 2], 7).into(), own: false, confidence };
    Search::new(&standings.iter().map(candidate).collect::<Vec<_>>(), patient, TIMEOUT, RunTime::default())
}

/// Runs a search to its end, and says how many seconds that took. The script gets a candidate and the second.
fn run(standings: &[Confidence], patient: bool, script: impl Fn(usize, f64) -> Does) -> (Result<usize, Error>, f64) {
    let (mut search, start) = (search_of(standings, patient), RunTime::default());
    let (mut running, mut alarm) = (Vec::<(usize, bool)>::new(), Some(start));
    for now in (0..200_000).map(|step| start + step * STEP) {
        let second = (now - start).as_secs_f64();
        for (at, connected) in std::mem::take(&mut running) {
            match script(at, second) {
                Answer => return (Ok(at), second),
                AnswerAndFail(failure) => {
                    search.handle_connected(at, false, now);
                    search.handle_answer(at, now);
                    search.handle_failure(at, failure, now);
                    running.clear();
                    alarm = Some(now);
                    break;
                }
                Fail(failure) => {
                    search.handle_failure(at, failure, now);
                    alarm = Some(now);
                }
                Hold if !connected => {
                    search.handle_connected(at, false, now);
                    running.push((at, true));
                    alarm = Some(now);
                }
                Hold | DropPackets => running.push((at, connected)),
            }
        }
        while alarm.is_some_and(|alarm| alarm <= now) {
            match search.next(now) {
                Action::Try(at, _) => {
                    search.handle_start(at, now);
                    running.push((at, false));
                }
                Action::Wait(until) => alarm = until,
                Action::GiveUp(error) => return (Err(error), second),
            }
        }
    }
    panic!("the search hangs")
}

#[track_caller]
fn assert_ends(ended: (Result<usize, Error>, f64), result: Result<usize, Error>, seconds: std::ops::Range<f64>) {
    assert!(ended.0 == result && seconds.contains(&ended.1), "{ended:?}");
}

#[test]
fn candidates_are_tried_in_order_and_one_after_another() {
    assert_ends(run(&[Likely; 3], false, |_, _| Answer), Ok(0), 0.0..0.01);
    assert_ends(run(&[Likely; 3], false, |at, _| [DropPackets, DropPackets, Answer][at]), Ok(2), 0.1..0.2);
    assert_ends(run(&[Likely; 2], false, |at, _| [Hold, Answer][at]), Ok(1), 2.0..2.1);
}

#[test]
fn a_peer_is_lost_when_every_candidate_has_refused_for_a_second() {
    let refused = Fail(Failure::Refused);
    assert_ends(run(&[Likely; 3], false, |_, _| refused), Err(Error::NobodyListens), 1.0..1.5);
    assert_ends(run(&[Likely], false, |_, now| if now < 0.8 { refused } else { Answer }), Ok(0), 0.8..1.1);
    let dead_ends = |at: usize, _| [refused, Fail(Failure::NoRoute), DropPackets][at];
    assert_ends(run(&[Likely, Routed, Guess], false, dead_ends), Err(Error::NobodyListens), 1.0..1.5);
}

#[test]
fn a_refusal_proves_nothing_while_another_candidate_is_open() {
    for outage in [DropPackets, Hold, Fail(Failure::NoRoute), Fail(Failure::CutShort)] {
        let script = |at: usize, now| [Fail(Failure::Refused), if now < 20.0 { outage } else { Answer }][at];
        assert_ends(run(&[Likely; 2], false, script), Ok(1), 20.0..22.1);
    }
    let bridge = |at: usize, now| [Fail(REPLACED), if now < 5.0 { Fail(Failure::NoRoute) } else { Answer }][at];
    assert_ends(run(&[Ambiguous, Routed], false, bridge), Ok(1), 5.0..5.6);
}

#[test]
fn refusals_where_the_peer_was_outweigh_silence_elsewhere_after_ten_seconds() {
    let refused = Fail(Failure::Refused);
    assert_ends(
        run(&[Proven, Likely], false, |at, _| [refused, DropPackets][at]),
        Err(Error::NobodyListens),
        10.0..11.5,
    );
    for (other, until) in [(DropPackets, 8.0), (Hold, 100.0)] {
        let script = |at: usize, now| [refused, if now < until { other } else { Answer }][at];
        assert_ends(run(&[Proven, Likely], false, script), Ok(1), until..until + 0.1);
    }
    let outage = |at: usize, now| [if now < 20.0 { DropPackets } else { Answer }, refused][at];
    assert_ends(run(&[Proven, Likely], false, outage), Ok(0), 20.0..20.1);
}

#[test]
fn a_patient_search_waits_out_the_time_out() {
    assert_ends(run(&[Likely], true, |_, _| Fail(Failure::Refused)), Err(Error::NobodyListens), 30.0..30.3);
}

#[test]
fn another_incarnation_is_the_end() {
    assert_ends(run(&[Likely], false, |_, _| Fail(REPLACED)), Err(Error::PeerReplaced), 0.0..0.01);
    assert_ends(
        run(&[Likely; 2], false, |at, _| [Fail(REPLACED), DropPackets][at]),
        Err(Error::PeerReplaced),
        1.0..1.5,
    );
    let wrong_host = |at: usize, _| [DropPackets, Fail(REPLACED)][at];
    assert_ends(run(&[Likely; 2], false, wrong_host), Err(Failure::Silent.error()), 30.0..30.3);
}

#[test]
fn faults_that_last_end_at_the_time_out_with_their_cause() {
    for failure in [Failure::NoRoute, Failure::CutShort, Failure::PeerExhausted, Failure::Exhausted(Errno::MFILE)] {
        assert_ends(run(&[Likely], false, |_, _| Fail(failure)), Err(failure.error()), 30.0..30.3);
    }
    let exhausted = Failure::PeerExhausted;
    for other in [AnswerAndFail(exhausted), DropPackets] {
        let script = |at: usize, _| [AnswerAndFail(exhausted), other][at];
        assert_ends(run(&[Likely; 2], false, script), Err(exhausted.error()), 30.0..30.3);
    }
}

#[test]
fn a_stopped_peer_is_waited_for_even_if_it_then_hangs_up() {
    for stopped in [Hold, Fail(Failure::Slow)] {
        let script = |_, now| match now {
            ..600.0 => stopped,
            ..610.0 => Fail(Failure::CutShort),
            _ => Answer,
        };
        assert_ends(run(&[Likely], false, script), Ok(0), 610.0..612.1);
    }
}

#[test]
fn when_a_network_fails_under_a_call_the_others_are_tried_afresh() {
    let script = |at: usize, now| match (at, now < 100.0) {
        (0, true) => Hold,
        (0, false) => Fail(Failure::Silent),
        (_, true) => Fail(Failure::NoRoute),
        (_, false) => Answer,
    };
    assert_ends(run(&[Likely; 2], false, script), Ok(1), 100.0..100.1);
}

/// A clock that moves on by anything from an instant to days between two looks.
fn jumps() -> impl Strategy<Value = Vec<Duration>> {
    proptest::collection::vec((0..28u32).prop_map(|bits| Duration::from_millis(1 << bits)), 1..60)
}

/// Starts every try that is due at each of some moments, and lets `ends` deal with it. Returns the verdict, if any.
fn jump(search: &mut Search, jumps: &[Duration], mut ends: impl FnMut(&mut Search, usize, RunTime)) -> Option<Error> {
    let mut now = RunTime::default();
    for &jump in jumps {
        now = now + jump;
        for tries in 0.. {
            assert!(tries <= search.tracks.len(), "a jump of the clock makes a burst of tries");
            match search.next(now) {
                Action::Try(at, _) => {
                    search.handle_start(at, now);
                    ends(search, at, now);
                }
                Action::Wait(_) => break,
                Action::GiveUp(error) => return Some(error),
            }
        }
    }
    None
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_jump_of_the_clock_loses_a_peer_whose_kernel_holds_the_call(jumps in jumps(), others in 0..3usize) {
        let mut search = search_of(&vec![Likely; 1 + others], false);
        let ends = |search: &mut Search, at, now| match at {
            0 => search.handle_connected(at, false, now),
            _ => search.handle_failure(at, Failure::Refused, now),
        };
        prop_assert_eq!(jump(&mut search, &jumps, ends), None);
    }

    #[test]
    fn however_the_clock_jumps_a_fault_that_lasts_takes_the_whole_time_out(jumps in jumps()) {
        let mut search = search_of(&[Likely], false);
        let verdict = jump(&mut search, &jumps, |search, at, now| search.handle_failure(at, Failure::NoRoute, now));
        // The time counts from the first try.
        let is_over = jumps[1..].iter().sum::<Duration>() >= TIMEOUT;
        prop_assert_eq!(verdict, is_over.then(|| Failure::NoRoute.error()));
    }
}
