//! However a stream is cut, dealt out and repeated, the reader finds the frames that the writer was given. Junk does it
//! no harm.

use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::net::sockopt::tcp_cork;
use selvedge_base::error::Error;
use selvedge_wire::replay::{LINE, Replay};
use selvedge_wire::{Head, WHOLE_MAX};

use super::fuzz::{Frames, open};
use super::piece::{HEADER, header};
use super::{Round, Scratch, Stage, Stream, Subflow, TcpRail};
use crate::Socket;
use crate::fault::{Fault, Loss};

/// Adds as much of `part` as is taken, as a loan if it is long enough.
fn add(rail: &mut TcpRail, replay: &mut Replay, part: &[u8], zero_copy: usize, round: Round) -> usize {
    let (taken, loan) = match part.len() >= zero_copy {
        // SAFETY: each test's bytes outlast its link.
        true => unsafe { replay.lend(part) },
        false => (replay.extend(part), None),
    };
    rail.send(replay, loan.is_some(), round);
    taken
}

fn write(frames: &Frames, zero_copy: usize) -> Vec<u8> {
    let [near, far] = Socket::pair();
    let ((mut rail, mut replay), mut stream, mut chunk) = (open(near, true), Vec::new(), vec![0; 1 << 16]);
    for (head, bytes) in &frames.0 {
        assert!(replay.begin(head));
        let mut taken = 0;
        while taken < bytes.len() || replay.has_unsent() {
            taken += add(&mut rail, &mut replay, &bytes[taken..], zero_copy, Round::default());
            rail.flush(&mut replay);
            while let Ok(len) = far.receive(&mut chunk) {
                stream.extend(&chunk[..len]);
            }
        }
    }
    stream
}

/// The stream that a socket's bytes carry, without the headers.
fn unwrap_pieces(mut bytes: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    while let Some((header, rest)) = bytes.split_at_checked(HEADER) {
        let ([start, end], _): ([u64; 2], _) = zerocopy::FromBytes::read_from_prefix(header).unwrap();
        assert_eq!(start, stream.len() as u64);
        stream.extend(&rest[..(end - start) as usize]);
        bytes = &rest[(end - start) as usize..];
    }
    stream
}

fn wrap(stream: &[u8], piece: Range<usize>) -> Vec<u8> {
    [&header(&(piece.start as u64..piece.end as u64)), &stream[piece]].concat()
}

/// Reads a stream that arrives in pieces of these lengths, by turns.
fn read(mut stream: &[u8], cuts: &[usize]) -> Result<Frames, Fault> {
    let [near, far] = Socket::pair();
    let ((mut rail, mut replay), mut frames, mut scratch) = (open(far, false), Frames::default(), Scratch::default());
    for &cut in cuts.iter().cycle() {
        if stream.is_empty() {
            break;
        }
        stream = &stream[near.send(&stream[..cut.min(stream.len())]).unwrap()..];
        while rail.deliver(0, &mut replay, &mut frames, &mut scratch)? {}
    }
    Ok(frames)
}

fn frames() -> impl Strategy<Value = Vec<(u32, usize)>> {
    let len = prop_oneof![0..100usize, 990..1060usize, WHOLE_MAX - 2..WHOLE_MAX + 3, 0..80_000usize];
    prop::collection::vec((any::<u32>(), len), 1..8)
}

fn fill(frames: Vec<(u32, usize)>) -> Frames {
    let frame = |(id, len): (u32, usize)| {
        let bytes = (0..251).map(|at: u8| at ^ id as u8).collect::<Vec<_>>().repeat(len / 251 + 1)[..len].into();
        (Head { kind: 1, id, len: len as u32, ..Head::default() }, bytes)
    };
    Frames(frames.into_iter().map(frame).collect())
}

fn cuts() -> impl Strategy<Value = Vec<usize>> {
    (prop::collection::vec(1..100usize, 0..6), 1000..30_000usize).prop_map(|(short, long)| [short, vec![long]].concat())
}

#[test]
fn only_a_long_burst_is_corked_and_a_flush_ends_that() {
    let listener = Socket::listen(([127, 0, 0, 1], 0).into()).unwrap();
    let _far = TcpStream::connect(listener.ends().0).unwrap();
    static BYTES: [u8; WHOLE_MAX + 1] = [0; _];
    let mut link = open(std::iter::repeat_with(|| listener.accept()).flatten().next().unwrap(), true);
    let send = |(rail, replay): &mut (TcpRail, Replay), number| {
        assert!(replay.begin(&Head { kind: 1, len: BYTES.len() as u32, ..Head::default() }));
        assert_eq!(add(rail, replay, &BYTES, 0, Round { number, corked: false }), BYTES.len());
        assert_eq!(
            rail.holds_bytes(replay),
            tcp_cork(&rail.subflows[0].stream).unwrap(),
            "a cork must ask for a flush"
        );
        rail.holds_bytes(replay)
    };
    assert_eq!([0, 0, 1, 1, 1, 1].map(|round| send(&mut link, round)), [false, false, false, false, true, true]);
    link.0.flush(&mut link.1);
    assert!(!tcp_cork(&link.0.subflows[0].stream).unwrap() && !send(&mut link, 2));
}

/// Both ends of a link, each of which sends the same frames.
struct Link {
    ends: [End; 2],
    scratch: Scratch,
    now: Instant,
}

struct End {
    rail: TcpRail,
    replay: Replay,
    got: Frames,
    /// The frames that it has begun, and how much of the last it has added.
    begun: usize,
    added: usize,
}

impl Link {
    fn new() -> Self {
        let end = |socket| {
            let (rail, replay) = open(socket, false);
            End { rail, replay, got: Frames::default(), begun: 0, added: 0 }
        };
        let mut link = Self { ends: Socket::pair().map(end), scratch: Scratch::default(), now: Instant::now() };
        link.ends.iter_mut().for_each(|end| _ = end.rail.flush(&mut end.replay));
        (0..2).for_each(|side| link.deliver(side));
        link
    }

    fn send(&mut self, side: usize, frames: &Frames) {
        let End { rail, replay, begun, added, .. } = &mut self.ends[side];
        rail.make_room(replay);
        if !replay.is_in_frame() && frames.0.get(*begun).is_some_and(|(head, _)| replay.begin(head)) {
            (*begun, *added) = (*begun + 1, 0);
        }
        if replay.is_in_frame() {
            *added += add(rail, replay, &frames.0[*begun - 1].1[*added..], 30_000, Round::default());
        }
        rail.flush(replay);
    }

    fn deliver(&mut self, side: usize) {
        let End { rail, replay, got, .. } = &mut self.ends[side];
        rail.deliver(0, replay, got, &mut self.scratch).unwrap();
        while rail.remove_lost(self.now).is_some() {}
        rail.look(replay, self.now);
    }

    fn step(&mut self, (action, side, which): (u8, bool, usize), frames: &Frames) {
        let side = usize::from(side);
        let rail = &mut self.ends[side].rail;
        let further = (rail.subflows.len() > 1).then(|| 1 + which % (rail.subflows.len() - 1));
        match (action, further) {
            (0, _) if rail.subflows.len() < 6 => {
                for (end, socket) in self.ends.iter_mut().zip(Socket::pair()) {
                    end.rail.join(Stream::new(socket), false, &mut end.replay, self.now);
                }
            }
            // Whatever it holds unread is lost with it.
            (1, Some(at)) => rail.subflows[at].stage = Stage::Lost(Loss::Silent),
            (2, Some(at)) => rail.retire(at),
            (3, _) => self.now += Duration::from_millis(60),
            (4, _) => _ = self.ends[side].rail.stop_stripes(&mut self.ends[side].replay),
            (5, _) => self.ends[side].replay.acknowledge(),
            (6..9, _) => self.deliver(side),
            _ => self.send(side, frames),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn frames_survive_any_cuts(frames in frames(), zero_copy in 0..20_000usize, cuts in cuts()) {
        let sent = fill(frames);
        prop_assert!(read(&write(&sent, zero_copy), &cuts).unwrap().0 == sent.0);
    }

    #[test]
    fn pieces_may_come_on_any_socket_in_any_order_and_again(
        frames in frames(),
        cuts in prop::collection::vec(any::<prop::sample::Index>(), 0..12),
        order in prop::collection::vec((0..13usize, 1..4usize, 0..3usize), 0..20),
    ) {
        let sent = fill(frames);
        let stream = unwrap_pieces(&write(&sent, 0));
        let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(stream.len())).chain([0, stream.len()]).collect();
        cuts.sort_unstable();
        let (near, mut far): (Vec<_>, Vec<_>) = (0..3).map(|_| Socket::pair().into()).unzip();
        let ((mut rail, mut replay), mut got, mut scratch) = (open(far.remove(0), false), Frames::default(), Scratch::default());
        rail.subflows.extend(far.into_iter().map(|socket| Subflow::new(Stream::new(socket), Stage::Open, false)));
        let cut = |at: usize| cuts[at.min(cuts.len() - 1)];
        for (first, count, socket) in order.into_iter().chain((0..cuts.len()).rev().map(|at| (at, 1, at % 3))) {
            for part in wrap(&stream, cut(first)..cut(first + count)).chunks(20_011) {
                prop_assert_eq!(near[socket].send(part), Ok(part.len()));
                while rail.deliver(0, &mut replay, &mut got, &mut scratch).unwrap() {}
            }
        }
        prop_assert!(got.0 == sent.0);
    }

    #[test]
    fn frames_survive_sockets_that_come_lag_and_go(
        frames in prop::collection::vec((any::<u32>(), prop_oneof![0..100usize, 0..400_000usize]), 1..20),
        steps in prop::collection::vec((0..16u8, any::<bool>(), 0..8usize), 0..200),
    ) {
        let (frames, mut link) = (fill(frames), Link::new());
        steps.into_iter().for_each(|step| link.step(step, &frames));
        let is_done = |link: &Link| link.ends.iter().all(|end| end.got.0.len() == frames.0.len() && end.got.lacking() == 0);
        for round in 0.. {
            prop_assert!(round < 10_000, "it hangs");
            link.send(round % 2, &frames);
            link.deliver(round % 2);
            if is_done(&link) {
                break;
            }
        }
        let without_stamps = |got: &Frames| got.0.iter().map(|(head, bytes)| (Head { link: 0, ..*head }, bytes.clone())).collect::<Vec<_>>();
        prop_assert!(link.ends.iter().all(|end| without_stamps(&end.got) == frames.0));
    }

    #[test]
    fn a_damaged_header_breaks_no_promise(frames in frames(), at in 0..16usize, value: u8, cuts in cuts()) {
        let mut stream = write(&fill(frames), 0);
        stream[at] = value;
        prop_assert!(matches!(read(&stream, &cuts).map(drop), Ok(()) | Err(Fault::Link(Error::Malformed(_)))));
    }

    #[test]
    fn a_damaged_length_breaks_no_promise(frames in frames(), at in 8..12usize, value: u8, cuts in cuts()) {
        let mut stream = write(&fill(frames), 0);
        stream[HEADER + LINE + at] = value;
        prop_assert!(matches!(read(&stream, &cuts).map(drop), Ok(()) | Err(Fault::Link(Error::Malformed(_)))));
    }
}
