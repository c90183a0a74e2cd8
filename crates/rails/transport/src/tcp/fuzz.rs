//! However a peer cuts, places and repeats the pieces of any stream, the reader finds what it would in one piece.

use selvedge_base::error::Result;
use selvedge_base::settings::Path;
use selvedge_domain::Room;
use selvedge_test_kit::{Harness, Input, noises};
use selvedge_wire::replay::{OWN, Replay, WINDOW, padding};
use selvedge_wire::{FRAME_MAX, Head, Inbox, LinkId, WHOLE_MAX};
use zerocopy::IntoBytes;

use super::framer::{Framer, Target};
use super::piece::header;
use super::{Scratch, Stage, Stream, Subflow, TcpRail};
use crate::{Socket, Traffic};

pub const STREAM: Harness = Harness { run, samples: noises };
/// What a local socket takes at once.
const SEND_MAX: usize = 32 << 10;

/// Collects frames, and checks the promises that a link makes to its inbox.
#[derive(Default)]
pub(super) struct Frames(pub Vec<(Head, Vec<u8>)>);

impl Frames {
    pub fn lacking(&self) -> usize {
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
pub(super) fn open(socket: Socket, resumed: bool) -> (TcpRail, Replay) {
    let mut replay = Replay::default();
    replay.attach(Path::Tcp, Default::default());
    if resumed {
        // Both ends start a new link with the same words.
        let (head, _) = zerocopy::FromBytes::read_from_prefix(replay.stream_from(0).next().unwrap()).unwrap();
        replay.arrivals(&mut Frames::default()).frame(0, &head, &[]).unwrap();
    }
    (TcpRail::new(Stream::new(socket)), replay)
}

/// Some frames as a log lays them out, but for their lies.
fn stream(input: &mut Input) -> Vec<u8> {
    let mut stream = Vec::new();
    for _ in 0..=input.below(8) {
        let len = input.near(&[0, 8, 32, 1024, WHOLE_MAX as u64, 20_000, 70_000]) as u32;
        let (link, kind) = if input.one_in(16) { (input.near(&[1]) as u32, input.pick(&[1, OWN])) } else { (0, 1) };
        let head = Head { link, kind, flags: input.byte(), len, id: input.byte().into(), ..Head::default() };
        let (len, start) = ((len as usize).min(140_000), stream.len());
        let (before, after) = padding(len);
        stream.extend(head.as_bytes());
        // Each place has its own bytes, so that a piece which lands elsewhere shows.
        let words = Vec::from_iter((start as u64..).take((before + len + after) / 8));
        stream.extend(words.as_bytes());
    }
    stream
}

fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let stream = stream(input);
    let ([near, far], [second, far_second]) = (Socket::pair(), Socket::pair());
    let ((mut rail, mut replay), mut frames, mut scratch) = (open(far, true), Frames::default(), Scratch::default());
    let sockets = if input.one_in(2) { vec![near, second] } else { vec![near] };
    if sockets.len() > 1 {
        rail.subflows.push(Subflow::new(Stream::new(far_second), Stage::Joining, false));
    }
    let mut send = |socket: &Socket, bytes: &[u8], cut: usize| {
        let (first, rest) = bytes.split_at(cut.min(bytes.len()).min(SEND_MAX));
        [first].into_iter().chain(rest.chunks(SEND_MAX)).all(|part| {
            assert_eq!(socket.send(part), Ok(part.len()));
            let mut results = std::iter::repeat_with(|| rail.deliver(0, &mut replay, &mut frames, &mut scratch).ok());
            results.find(|&any| any != Some(true)) == Some(Some(false))
        })
    };
    let (mut end, len) = (0, stream.len() as u64);
    for _ in 0..32 {
        let start = input.near(&[end, end, end + 64, end / 2, len / 2, len, 2 * WINDOW]);
        let piece = start..start.wrapping_add(input.near(&[0, 32, 4096, 30_000]));
        // A piece beyond the stream is never reached, since a gap lies before it.
        let is_beyond = start > len && (piece.end < start || piece.end - start <= 30_000);
        let (piece, body) = if is_beyond {
            (piece.clone(), &vec![0xEE; piece.count()][..])
        } else {
            end = piece.end.clamp(start.min(len), len);
            (start.min(len)..end, &stream[start.min(len) as usize..end as usize])
        };
        let (socket, cut) = (&sockets[input.below(sockets.len())], input.near(&[0, 16, 64, 96]) as usize);
        if !send(socket, &[&header(&piece), body].concat(), cut) {
            return;
        } else if input.is_empty() {
            break;
        }
    }
    let is_taken = send(&sockets[0], &[&header(&(0..len)), &stream[..]].concat(), 0);

    let (mut plain, (_, mut replay)) = (Frames::default(), open(Socket::pair().into_iter().next().unwrap(), true));
    let mut target = Target { link: 0, inbox: replay.arrivals(&mut plain), traffic: &mut Traffic::default() };
    assert_eq!(Framer::default().feed(&stream, &mut target).is_ok(), is_taken);
    assert!(frames.0 == plain.0, "the pieces gave other frames");
}

#[test]
fn seeded_inputs() {
    STREAM.check(100);
}
