//! However a stream is cut, the reader finds the frames that the writer was given, and junk does it no harm.

use std::net::TcpStream;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::net::sockopt::tcp_cork;
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_domain::Room;
use selvedge_wire::replay::{LINE, Replay};
use selvedge_wire::{FRAME_MAX, Head, Inbox, LinkId, WHOLE_MAX};

use super::{Round, Scratch, Stream, TcpRail};
use crate::Socket;
use crate::rail::Fault;

/// Collects frames, and checks the promises that a link makes to its inbox.
#[derive(Default)]
struct Frames(Vec<(Head, Vec<u8>)>);

impl Frames {
    fn lacking(&self) -> usize {
        self.0.last().map_or(0, |(head, bytes)| head.len as usize - bytes.len())
    }
}

impl Inbox for Frames {
    fn frame(&mut self, _: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let len = head.len as usize;
        assert!(self.lacking() == 0 && len <= FRAME_MAX && (part.len() == len || len > WHOLE_MAX.max(part.len())));
        self.0.push((*head, part.into()));
        Ok(())
    }

    fn more(&mut self, _: LinkId, part: &[u8]) -> Result<()> {
        assert!(part.len() <= self.lacking());
        self.0.last_mut().unwrap().1.extend(part);
        Ok(())
    }

    /// Frames with an odd id land.
    fn land(&mut self, link: LinkId, fill: &mut dyn FnMut(&mut Room) -> usize) -> bool {
        let mut bytes = vec![0; self.lacking().min(10_000)];
        self.0.last().unwrap().0.id % 2 == 1 && {
            let mut room = Room::default();
            assert!(bytes.chunks_mut(3000).all(|run| room.add_run(run)));
            let len = fill(&mut room);
            drop(room);
            self.more(link, &bytes[..len]).is_ok()
        }
    }
}

/// One end of a new link, which has heard from the other if `resumed`.
fn open(socket: Socket, resumed: bool) -> (TcpRail, Replay) {
    let mut replay = Replay::default();
    replay.attach(Path::Tcp, Default::default());
    if resumed {
        // Both ends start a new link with the same words.
        let (head, _) = zerocopy::FromBytes::read_from_prefix(replay.unsent().next().unwrap()).unwrap();
        replay.arrivals(&mut Frames::default()).frame(0, &head, &[]).unwrap();
    }
    (TcpRail::new(Stream::new(socket)), replay)
}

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

/// Reads a stream that arrives in pieces of these lengths, by turns.
fn read(mut stream: &[u8], cuts: &[usize]) -> std::result::Result<Frames, Fault> {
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
        assert_eq!(rail.holds_bytes(replay), tcp_cork(&rail.stream).unwrap(), "a cork must ask for a flush");
        rail.holds_bytes(replay)
    };
    assert_eq!([0, 0, 1, 1, 1, 1].map(|round| send(&mut link, round)), [false, false, false, false, true, true]);
    link.0.flush(&mut link.1);
    assert!(!tcp_cork(&link.0.stream).unwrap() && !send(&mut link, 2));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn frames_survive_any_cuts(frames in frames(), zero_copy in 0..20_000usize, cuts in cuts()) {
        let sent = fill(frames);
        prop_assert!(read(&write(&sent, zero_copy), &cuts).unwrap().0 == sent.0);
    }

    #[test]
    fn a_damaged_length_breaks_no_promise(frames in frames(), at in 8..12usize, value: u8, cuts in cuts()) {
        let mut stream = write(&fill(frames), 0);
        stream[LINE + at] = value;
        prop_assert!(matches!(read(&stream, &cuts).map(drop), Ok(()) | Err(Fault::Link(Error::Malformed(_)))));
    }
}
