//! Seeded runs of two ends over rails that break, and of one end against a peer that says anything.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_test_kit::Counting;
use selvedge_wire::replay::{Arbiter, FrameRail, GATHER, KEPT_MAX, LINE, Replay, padding};
use selvedge_wire::{FRAME_MAX, HEAD_LEN, Head, Inbox, Limits, LinkId, Loan, Recall, WHOLE_MAX};
use zerocopy::FromBytes;

#[global_allocator]
static HEAP: Counting = Counting;

const PATHS: [Path; 2] = [Path::Tcp, Path::Udp];

fn for_seeds(count: u64, run: impl Fn(&mut Rng) + std::panic::RefUnwindSafe) {
    for seed in 0..count {
        std::panic::catch_unwind(|| run(&mut Rng::with_seed(seed))).unwrap_or_else(|_| panic!("seed {seed} failed"));
    }
}

/// Frames, of which the last may be unfinished. It serves as an engine and as a rail.
#[derive(Debug, Default, PartialEq)]
struct Frames(VecDeque<(Head, Vec<u8>)>);

impl Frames {
    fn add(&mut self, part: &[u8]) {
        let (head, bytes) = self.0.back_mut().expect("a piece follows a head");
        bytes.extend_from_slice(part);
        assert!(bytes.len() <= head.len as usize, "a frame has more bytes than it said");
    }
}

impl Inbox for Frames {
    fn frame(&mut self, _: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        assert!(self.0.back().is_none_or(|(head, bytes)| bytes.len() == head.len as usize), "a frame was cut short");
        self.0.push_back((Head { link: 0, ..*head }, part.to_vec()));
        Ok(())
    }

    fn more(&mut self, _: LinkId, part: &[u8]) -> Result<()> {
        self.add(part);
        Ok(())
    }
}

impl FrameRail for Frames {
    fn put(&mut self, head: &Head, payload: &[u8]) -> bool {
        self.0.push_back((*head, payload.to_vec()));
        true
    }

    fn begin(&mut self, head: &Head, part: &[u8], _: bool) -> Option<usize> {
        self.put(head, part).then_some(part.len())
    }

    fn extend(&mut self, part: &[u8]) -> usize {
        self.add(part);
        part.len()
    }
}

/// All that a rail would take now. No frame is open.
fn take(replay: &mut Replay, path: Path) -> Frames {
    let mut frames = Frames::default();
    if path != Path::Tcp {
        replay.feed(&mut frames);
        return frames;
    }
    let bytes = replay.stream_from(replay.taken()).collect::<Vec<_>>().concat();
    replay.advance(bytes.len());
    let mut rest = &bytes[..];
    while let Ok((head, after)) = Head::read_from_prefix(rest) {
        let (len, (before, tail)) = (head.len as usize, padding(head.len as usize));
        frames.put(&head, &after[before..][..len]);
        rest = &after[before + len + tail..];
    }
    frames
}

/// The head with which a peer starts a rail, and that with which it acknowledges.
fn own_heads(position: u64) -> [Head; 2] {
    let (mut peer, mut heads) = (Replay::default(), [Head::default(); 2]);
    peer.attach(Path::Udp, Limits::default());
    heads[0] = take(&mut peer, Path::Udp).0[0].0;
    peer.arrivals(&mut Frames::default()).frame(0, &heads[0], &[]).unwrap();
    peer.acknowledge();
    heads[1] = take(&mut peer, Path::Udp).0[0].0;
    heads.map(|head| Head { words: [position, 0], ..head })
}

fn resumed(path: Path) -> Replay {
    let mut replay = Replay::default();
    replay.attach(path, Limits::default());
    take(&mut replay, path);
    hear(&mut replay, &own_heads(0)[0]).unwrap();
    replay
}

fn hear(replay: &mut Replay, head: &Head) -> Result<()> {
    replay.arrivals(&mut Frames::default()).frame(0, head, &[])
}

fn span(len: usize) -> u64 {
    (HEAD_LEN + padding(len).0 + len + padding(len).1) as u64
}

#[derive(Default)]
struct End {
    /// It is dropped before the loans.
    replay: Replay,
    loans: VecDeque<(Loan, Vec<u8>)>,
    sent: Frames,
    received: Frames,
    /// What the rail has taken before the log.
    passed: Frames,
}

impl End {
    /// Adds a whole frame, which a rail of frames may get first.
    fn put(&mut self, rng: &mut Rng, path: Path) {
        let len = rng.choice([0, 1, 32, 33, 96, 97, 224, 225, 1024]).unwrap();
        let head = Head { kind: 1, len: len as u32, words: [rng.u64(..), 0], ..Head::default() };
        let bytes: Vec<_> = (0..len).map(|_| rng.u8(1..)).collect();
        let (first, second) = bytes.split_at(rng.usize(..=len));
        let pass = || rng.u8(..4) > 0 && self.passed.put(&head, &bytes);
        if path != Path::Tcp && self.replay.put_through(&head, &bytes, pass) || self.replay.put(&head, first, second) {
            self.sent.put(&head, &bytes);
        }
    }

    fn take(&mut self, path: Path) -> Frames {
        let mut frames = std::mem::take(&mut self.passed);
        frames.0.append(&mut take(&mut self.replay, path).0);
        frames
    }

    /// Adds a frame if there is room, and returns its length. No byte of the payload is zero.
    fn send(&mut self, rng: &mut Rng) -> Option<usize> {
        let len = rng.choice([0, 1, 32, 33, 1023, 1024, WHOLE_MAX, WHOLE_MAX + 1, 20_000]).unwrap();
        let head = Head { kind: 1, len: len as u32, words: [rng.u64(..), 0], ..Head::default() };
        let mut bytes = vec![rng.u8(..) | 1; len];
        bytes.iter_mut().step_by(499).for_each(|byte| *byte = rng.u8(..) | 1);
        (self.replay.unsent_len() + len < GATHER - 2 * LINE && self.replay.begin(&head)).then_some(())?;
        self.sent.put(&head, &bytes);
        let (first, second) = bytes.split_at(rng.choice([0, len / 3, len]).unwrap());
        assert_eq!(self.replay.extend(first), first.len());
        // SAFETY: the bytes stay in `loans` until they are returned.
        let (taken, loan) = unsafe { self.replay.lend(second) };
        assert_eq!(taken, second.len());
        self.loans.extend(loan.map(|loan| (loan, bytes)));
        Some(len)
    }

    /// Spoils the loans that come back, and keeps their memory from being reused.
    fn recall(&mut self, urgent: bool) {
        for (loan, bytes) in &mut self.loans {
            if bytes[0] != 0 && self.replay.recall(*loan, urgent) == Recall::Returned {
                bytes.fill(0);
            }
        }
    }

    /// Takes frames, in pieces, until `budget` bytes are spent. Returns whether all of them came.
    fn receive(&mut self, frames: Frames, mut budget: usize, rng: &mut Rng) -> bool {
        for (head, bytes) in frames.0 {
            let Some(left) = budget.checked_sub(HEAD_LEN) else { return false };
            let (first, rest) = bytes[..bytes.len().min(left)].split_at(rng.usize(..=bytes.len().min(left)));
            let mut arrivals = self.replay.arrivals(&mut self.received);
            arrivals.frame(0, &head, first).unwrap();
            rest.chunks(rng.usize(500..9000)).for_each(|piece| arrivals.more(0, piece).unwrap());
            let Some(left) = left.checked_sub(bytes.len()) else { return false };
            budget = left;
        }
        true
    }
}

fn attach_both(ends: &mut [End; 2], rng: &mut Rng) -> Path {
    let path = rng.choice(PATHS).unwrap();
    for end in ends {
        end.passed.0.clear();
        end.replay.detach();
        end.replay.attach(path, Limits::default());
    }
    path
}

#[test]
fn each_frame_arrives_once_and_in_order_wherever_rails_break() {
    for_seeds(300, |rng| {
        let mut ends = <[End; 2]>::default();
        let mut path = attach_both(&mut ends, rng);
        for _ in 0..200 {
            let near = rng.usize(..2);
            match rng.u8(..12) {
                0..4 => _ = ends[near].send(rng),
                10.. => ends[near].put(rng, path),
                4 => ends[near].recall(rng.bool()),
                5 => ends[near].replay.acknowledge(),
                6 => ends[near].replay.shrink(),
                _ => {
                    let budget = if rng.u8(..4) == 0 { rng.usize(..30_000) } else { usize::MAX };
                    let frames = ends[near].take(path);
                    if !ends[1 - near].receive(frames, budget, rng) {
                        path = attach_both(&mut ends, rng);
                    }
                }
            }
        }
        for near in [0, 1].repeat(3) {
            ends[near].replay.acknowledge();
            let frames = ends[near].take(path);
            ends[1 - near].receive(frames, usize::MAX, rng);
        }
        for near in 0..2 {
            assert!(ends[near].sent == ends[1 - near].received, "other frames arrived than were sent");
            ends[near].recall(false);
            assert!(ends[near].replay.is_acknowledged() && ends[near].loans.iter().all(|loan| loan.1[0] == 0));
        }
    });
}

#[test]
fn a_rail_resumes_only_where_a_kept_frame_starts() {
    for_seeds(300, |rng| {
        let path = rng.choice(PATHS).unwrap();
        let (mut end, mut starts) = (End { replay: resumed(path), ..End::default() }, vec![0]);
        for _ in 0..rng.usize(..20) {
            let last = starts[starts.len() - 1];
            starts.extend(end.send(rng).map(|len| last + span(len)));
            take(&mut end.replay, path);
        }
        let (kept, last) = (rng.usize(..starts.len()), starts[starts.len() - 1]);
        hear(&mut end.replay, &own_heads(starts[kept])[1]).unwrap();
        assert!(matches!(hear(&mut end.replay, &own_heads(last + 1)[1]), Err(Error::Malformed(_))));
        let near = *rng.choice(&starts).unwrap();
        let position = rng.choice([near, near, near + 1, near + LINE as u64, rng.clone().u64(..), u64::MAX]).unwrap();
        end.replay.attach(path, Limits::default());
        take(&mut end.replay, path);
        match (
            starts[kept..].iter().position(|&start| start == position),
            hear(&mut end.replay, &own_heads(position)[0]),
        ) {
            (Some(at), Ok(())) => {
                let again = take(&mut end.replay, path).0.into_iter().map(|(head, bytes)| (head.words, bytes));
                assert!(again.eq(end.sent.0.drain(kept + at..).map(|(head, bytes)| (head.words, bytes))));
            }
            (None, Err(Error::Malformed(_))) => {}
            (at, result) => panic!("resuming at {position}, frame {at:?}, gave {result:?}"),
        }
    });
}

#[test]
fn whatever_a_peer_says_is_taken_or_malformed() {
    let (taken, refused) = (AtomicUsize::new(0), AtomicUsize::new(0));
    for_seeds(3000, |rng| {
        let (mut path, mut position) = (rng.choice(PATHS).unwrap(), 0);
        let mut end = End { replay: resumed(path), ..End::default() };
        let (mut starts, mut lacking, mut said) = (vec![0], 0, 0);
        for _ in 0..60 {
            let start = *rng.choice(&starts).unwrap();
            let (line, any) = (rng.u64(..=position) & !63, rng.u64(..));
            said = rng.choice([said, said, said, said, start, start, position, line, line, line + 1, any]).unwrap();
            let stamp = rng.choice([0, 0, 0, (said / LINE as u64) as u32]).unwrap();
            let len = rng.choice([0, 10, 9000]).unwrap();
            let mut arrivals = end.replay.arrivals(&mut end.received);
            let result = match rng.u8(..12) {
                0..4 => {
                    position += end.send(rng).map_or(0, span);
                    starts.push(position);
                    continue;
                }
                4 | 5 => {
                    for (head, bytes) in take(&mut end.replay, path).0 {
                        assert!(bytes.len() == head.len as usize, "a frame was cut short");
                    }
                    end.recall(true);
                    continue;
                }
                6 => {
                    (path, lacking) = (rng.choice(PATHS).unwrap(), 0);
                    end.replay.attach(path, Limits::default());
                    let result = hear(&mut end.replay, &own_heads(said)[0]);
                    assert!(result.is_err() || starts.contains(&said), "a rail resumed inside a frame");
                    result
                }
                // The rail itself sees to it that a frame has as many bytes as it says.
                _ if lacking > 0 => arrivals.more(0, &vec![1; std::mem::take(&mut lacking)]),
                7 | 8 => hear(&mut end.replay, &own_heads(said)[usize::from(rng.u8(..8) > 0)]),
                _ => {
                    let kind = rng.choice([1, 1, 1, 1, 1, 1, own_heads(0)[0].kind]).unwrap();
                    let head = Head { link: stamp, kind, flags: rng.u8(..4), len: len as u32, ..own_heads(said)[0] };
                    lacking = rng.choice([0, len / 2]).unwrap();
                    arrivals.frame(0, &head, &vec![1; len - lacking])
                }
            };
            let count = match result {
                Ok(()) => &taken,
                Err(Error::Malformed(_)) => &refused,
                Err(error) => panic!("{error:?}"),
            };
            count.fetch_add(1, Relaxed);
            if result.is_err() {
                break;
            }
        }
    });
    assert!(taken.load(Relaxed) > 3000 && refused.load(Relaxed) > 1000, "{taken:?} were taken and {refused:?} refused");
}

/// Hands a socket's share of the log to nobody, and says how much that was.
fn discard(replay: &mut Replay) -> u64 {
    let len = replay.stream_from(replay.taken()).map(<[u8]>::len).sum();
    replay.advance(len);
    len as u64
}

/// A vector may be twice as large as what it holds, and one more frame may follow the last that finds room.
const MEMORY_MAX: isize = (2 * (KEPT_MAX + FRAME_MAX) + 16 * GATHER) as isize;

#[test]
fn memory_is_bounded_while_a_peer_acknowledges_nothing_and_freed_when_it_does() {
    let bytes = vec![1; FRAME_MAX];
    for len in [0, 1000, WHOLE_MAX + 1, GATHER + 1, FRAME_MAX] {
        let (before, mut replay, mut position) = (HEAP.bytes(), resumed(Path::Tcp), 0);
        while replay.begin(&Head { kind: 1, len: len as u32, ..Head::default() }) {
            let mut taken = 0;
            while replay.is_in_frame() || replay.has_unsent() {
                taken += replay.extend(&bytes[taken..len]);
                position += discard(&mut replay);
            }
            assert!(HEAP.bytes() - before <= MEMORY_MAX, "frames of {len} bytes take too much");
        }
        assert!(position >= KEPT_MAX as u64, "frames of {len} bytes were refused early");
        hear(&mut replay, &own_heads(position)[1]).unwrap();
        replay.shrink();
        assert!(replay.has_room() && HEAP.bytes() - before <= 8 << 10, "frames of {len} bytes left memory behind");
    }
}

#[test]
fn memory_is_bounded_while_acknowledgements_lag() {
    for_seeds(4, |rng| {
        let (before, mut replay, mut ends) = (HEAP.bytes(), resumed(Path::Tcp), VecDeque::from([0]));
        for _ in 0..10_000 {
            let (len, [_, acknowledgement]) = (rng.usize(..=WHOLE_MAX), own_heads(0));
            assert!(replay.put(&Head { kind: 1, len: len as u32, ..Head::default() }, &[0; WHOLE_MAX][..len], &[]));
            ends.push_back(ends[ends.len() - 1] + discard(&mut replay));
            if ends.len() > 20 {
                let words = [ends.pop_front().unwrap(), 0];
                hear(&mut replay, &Head { words, ..acknowledgement }).unwrap();
            }
            assert!(HEAP.bytes() - before <= 1 << 20);
        }
    });
}

#[test]
fn an_arbiter_lets_one_rail_exist_at_a_time_and_always_another() {
    for_seeds(500, |rng| {
        let (mut arbiter, mut newest, mut exists) = (Arbiter::default(), 0, true);
        for _ in 0..100 {
            let rail = rng.choice([newest, newest, rng.clone().u64(..=newest), newest + 1, u64::MAX]).unwrap();
            if rng.bool() {
                arbiter.release(rail);
                exists &= rail != newest;
                continue;
            }
            // Only an end that has lost the newest rail may have it replaced.
            let granted = arbiter.grant(rail);
            assert_eq!(granted, (!exists || rail == newest).then_some(newest + 1));
            (newest, exists) = granted.map_or((newest, exists), |number| (number, true));
        }
    });
}
