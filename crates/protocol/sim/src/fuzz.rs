//! Whatever frames a peer sends, the engine keeps its invariants, stays within its buffers, and ends all work once.
//!
//! The peer makes frames up, or sends the engine's own back, which takes each protocol to its later steps.

use std::collections::VecDeque;
use std::sync::Arc;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_domain::{Atomic, AtomicOp, Buffer, Datatype, Domain, Extent, Region, Rights, Room};
use selvedge_engine::{
    AtomicRequest, BYTE_FLOOR, Batch, Engine, Envelope, Gather, How, Level, Pattern, Posted, Protocol, Receiving,
    Remote, Usage, frame,
};
use selvedge_test_kit::{Harness, Input, noises};
use selvedge_wire::replay::{FrameRail, LINE, OWN, Replay};
use selvedge_wire::{Head, Inbox, Limits, LinkId, PeerId, PortId, WHOLE_MAX};

use crate::support::{LIMITS, Sink, Tally, info_of};

pub const FRAMES: Harness = Harness { run: |bytes| _ = run(bytes), samples: noises };

const KEY: u64 = 1;
const REGION_LEN: usize = 16384;
/// Lengths that the victim's own operations use, so that replies often fit them.
const LENGTHS: [usize; 9] = [0, 1, 8, 16, 24, 300, 600, 5000, 12_000];
const LONGEST: usize = LENGTHS[LENGTHS.len() - 1];
/// The flags of a link's own frames.
const RESUME: u8 = 1;
const ACKNOWLEDGE: u8 = 2;

struct Victim<'a> {
    engine: Engine<Tally>,
    sink: Sink,
    port: PortId,
    peer: PeerId,
    path: Path,
    /// Only a link on a network has one.
    replay: Option<Replay>,
    /// Where each frame in its log ends.
    ends: Vec<u64>,
    /// What the engine has sent on this link, and the peer has not sent back.
    heard: VecDeque<(Head, Vec<u8>)>,
    links_made: usize,
    /// The operations and receives that the face is to hear of.
    accepted: usize,
    input: Input<'a>,
}

/// A rail that takes every frame, and checks that the log gives it whole ones.
struct Drain(usize);

impl FrameRail for Drain {
    fn put(&mut self, head: &Head, payload: &[u8]) -> bool {
        self.begin(head, payload, false).is_some()
    }

    fn begin(&mut self, head: &Head, part: &[u8], _: bool) -> Option<usize> {
        assert!(self.0 == 0 && (head.kind == OWN || (1..=frame::TAKEN).contains(&head.kind)), "the log gave {head:?}");
        self.0 = head.len as usize;
        Some(self.extend(part))
    }

    fn extend(&mut self, part: &[u8]) -> usize {
        self.0 -= part.len();
        part.len()
    }
}

impl Victim<'_> {
    fn limits(&self) -> Limits {
        Limits { local: self.path == Path::Shm, ..LIMITS }
    }

    fn link(&mut self) -> LinkId {
        let known = self.engine.link_with(self.port, info_of(0).address.identity().unwrap());
        known.filter(|&link| self.engine.is_linked(link)).unwrap_or_else(|| {
            let link = self.engine.admit(self.port, &info_of(0), None).unwrap();
            self.engine.link_up(link, info_of(0), self.limits(), &[]);
            (self.replay, self.ends) = ((self.path != Path::Shm).then(Replay::default), vec![0]);
            self.links_made += 1;
            self.heard.clear();
            self.new_rail(link, 0).unwrap();
            link
        })
    }

    /// Gives a link on a network another rail, on which the peer says that it stands at `position`.
    fn new_rail(&mut self, link: LinkId, position: u64) -> Result<()> {
        let limits = self.limits();
        let Some(replay) = &mut self.replay else { return Ok(()) };
        replay.detach();
        replay.attach(self.path, limits);
        let head = Head { kind: OWN, flags: RESUME, words: [position, 0], ..Head::default() };
        replay.arrivals(&mut self.engine).frame(link, &head, &[])
    }

    fn len(&mut self) -> usize {
        self.input.pick(&LENGTHS)
    }

    fn word(&mut self) -> u64 {
        let len = self.len() as u64;
        self.input.near(&[0, 0, 1, 1, 2, len, len, REGION_LEN as u64 - len, REGION_LEN as u64, u64::MAX])
    }

    fn position(&mut self) -> u64 {
        self.input.near(&self.ends[self.ends.len().saturating_sub(4)..])
    }

    /// Gives the frames something to hit.
    fn work(&mut self) {
        let (len, queue) = (self.len(), Default::default());
        let Self { engine, sink, peer, input, .. } = self;
        let (buffer, peer) = (Buffer::from(vec![0; len]), *peer);
        let how = How {
            level: input.pick(&[Level::Inject, Level::Delivery, Level::Match]),
            protocol: input.pick(&[Protocol::Auto, Protocol::Eager, Protocol::Paced, Protocol::Rendezvous]),
            gather: input.pick(&[Gather::No, Gather::No, Gather::More]),
            copy: input.one_in(5),
            ..How::default()
        };
        let remote = Remote { key: input.pick(&[KEY, KEY, 0]), address: 0, context: 0 };
        let ranges = [remote.range(len / 2), Remote { key: KEY, ..remote }.range(len - len / 2)];
        let (batch, pending) = (Batch { ranges: &ranges, context: 0 }, |posted| posted == Ok(Posted::Pending));
        let waits = |receiving| matches!(receiving, Ok(Receiving::Pending(_)));
        self.accepted += usize::from(match input.below(16) {
            0 | 1 => pending(engine.send(sink, peer, Envelope::plain(), buffer, how, ())),
            2 => pending(engine.write(sink, peer, remote, buffer, None, how, ())),
            3 => pending(engine.read(sink, peer, remote, buffer, how, ())),
            4 => {
                let (atomic, result) = (Atomic { op: AtomicOp::Read, datatype: Datatype::U64 }, Some(buffer));
                let request = AtomicRequest { atomic, count: 1, operand: &[], compare: &[], result };
                pending(engine.atomic(sink, peer, remote, request, how, ()))
            }
            5 => pending(engine.flush_channel(sink, peer, ())),
            6..9 => waits(engine.receive(sink, queue, Pattern::plain(), buffer, ())),
            9 => engine.receive_many(queue, Pattern::plain(), buffer, 8, ()).is_ok(),
            10 => pending(engine.write_batch(sink, peer, batch, buffer, None, how, ())),
            11 => pending(engine.read_batch(sink, peer, batch, buffer, how, ())),
            12 => {
                match input.below(8) {
                    0 => engine.disconnect(sink, peer),
                    1 => engine.cancel_channel(sink, peer.into()),
                    2 => engine.cancel_all(queue),
                    3 => engine.fence(),
                    _ => {
                        if let Some((id, _)) = engine.peek(queue, Pattern::plain()) {
                            engine.discard(id, 1);
                        }
                    }
                }
                false
            }
            _ => engine.next_active().is_some_and(|active| {
                assert!(active.header().len() + active.payload().len() <= 2 * LONGEST);
                let pending = active.pending.map(|id| engine.receive_claimed(sink, id, buffer, ()));
                engine.recycle(active);
                pending.is_some_and(waits)
            }),
        });
    }

    /// Lets the engine send, through the log if there is one.
    fn flush(&mut self) {
        self.engine.flush(&mut self.sink);
        for (_, head, payload) in self.sink.frames.extract_if(.., |(_, head, bytes)| head.len as usize == bytes.len()) {
            if let Some(replay) = &mut self.replay
                && replay.put(&head, &payload, &[])
            {
                self.ends.push(replay.acknowledged() + replay.stream_len() - replay.confirmed().max(LINE as u64));
            }
            self.heard.push_back((head, payload));
        }
        if let Some(replay) = self.replay.as_mut().filter(|_| !self.input.one_in(4)) {
            replay.acknowledge_if_due();
            match self.path {
                Path::Tcp => replay.advance(replay.stream_from(replay.taken()).map(<[u8]>::len).sum()),
                _ => _ = replay.feed(&mut Drain(0)),
            }
            assert!(!replay.has_unsent(), "the log is stuck");
        }
        self.sink.full = self.input.one_in(4);
    }

    /// A frame that is well formed as a transport sees it, and otherwise arbitrary.
    fn invent(&mut self) -> (Head, Vec<u8>) {
        let kind = self.input.below(usize::from(frame::TAKEN) + 1) as u8 + 1;
        let natural = match kind {
            frame::READ | frame::SHARE | frame::PULL => 8,
            frame::ANNOUNCE | frame::WRITE_LIST | frame::READ_LIST | frame::REACHABLE => 24,
            frame::MAPPABLE => 32,
            frame::WRITE_OPEN | frame::ATOMIC => 16,
            _ => self.len(),
        };
        let len = if self.input.one_in(8) { self.input.near(&[0, 24, 32, 48]) as usize % LONGEST } else { natural };
        let mut payload: Vec<u8> = (0..len.min(56) / 8).flat_map(|_| self.word().to_le_bytes()).collect();
        payload.resize(len, 0x55);
        if kind == frame::ATOMIC && len >= 8 && !self.input.one_in(8) {
            let atomic = Atomic { op: self.input.pick(AtomicOp::ALL), datatype: self.input.pick(Datatype::ALL) };
            let fields = u64::from(atomic.to_bits()) | self.input.near(&[1, 2]) << 32;
            payload[..8].copy_from_slice(&fields.to_le_bytes());
        }
        let known = self.heard.back().map_or(0, |(head, _)| head.id.into());
        let head = Head {
            link: 0,
            kind,
            flags: self.input.byte() & self.input.byte(),
            context: self.input.near(&[0]) as u16,
            len: len as u32,
            id: self.input.near(&[0, 1, 2, known]) as u32,
            words: [self.word(), self.word()],
        };
        (head, payload)
    }

    /// One of the engine's own frames, perhaps with a lie in it.
    fn reflect(&mut self) -> Option<(Head, Vec<u8>)> {
        let (mut head, mut payload) = self.heard.pop_front()?;
        match self.input.below(24) {
            1 => head.flags ^= self.input.byte(),
            2 => head.kind = self.input.byte() % frame::TAKEN + 1,
            3 => head.id ^= u32::from(self.input.byte()),
            4 => head.words[self.input.below(2)] = self.word(),
            5 => payload.resize(self.len(), 0x55),
            6 => {
                let (at, word) = (self.input.below(6), self.word());
                if let Some(field) = payload.as_chunks_mut().0.get_mut(at) {
                    *field = word.to_le_bytes();
                }
            }
            7 => self.heard.push_front((head, payload.clone())),
            _ => {}
        }
        Some((Head { len: payload.len() as u32, ..head }, payload))
    }

    fn step(&mut self, link: LinkId) -> Result<()> {
        let (mut head, mut payload) = match self.input.below(16) {
            0 if self.replay.is_some() => {
                let words = [self.position(), 0];
                (Head { kind: OWN, flags: ACKNOWLEDGE, words, ..Head::default() }, Vec::new())
            }
            1 if self.replay.is_some() => {
                let position = self.position();
                return self.new_rail(link, position);
            }
            ..8 => self.invent(),
            _ => self.reflect().unwrap_or_else(|| self.invent()),
        };
        // An eager active message is fetched whole, whatever the budget. So a long one is made too long for any allocator.
        if head.kind == frame::ANNOUNCE
            && head.flags & frame::ACTIVE != 0
            && let Some(len) = payload.first_chunk_mut().filter(|len| u64::from_le_bytes(**len) > 2 * REGION_LEN as u64)
        {
            *len = (u64::from_le_bytes(*len) | 1 << 60).to_le_bytes();
        }
        match self.input.below(16) {
            1 if self.path == Path::Tcp => head.link = (self.position() / LINE as u64) as u32,
            // A ring passes on whatever lengths its peer wrote.
            1 if self.path == Path::Shm => payload.resize(self.len(), 0x55),
            2 if self.path == Path::Shm => return self.engine.more(link, &payload),
            // Enough to use up a window.
            3 if payload.len() <= WHOLE_MAX => {
                return (0..self.input.byte()).try_for_each(|_| self.begin(link, &head, &payload));
            }
            _ => {}
        }
        self.deliver(link, &head, &payload)
    }

    fn begin(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        match &mut self.replay {
            Some(replay) => replay.arrivals(&mut self.engine).frame(link, head, part),
            None => self.engine.frame(link, head, part),
        }
    }

    fn deliver(&mut self, link: LinkId, head: &Head, payload: &[u8]) -> Result<()> {
        let cut = if self.input.one_in(4) { self.input.below(payload.len() + 1) } else { payload.len() };
        let (first, mut rest) = payload.split_at(cut);
        self.begin(link, head, first)?;
        while !rest.is_empty() {
            self.work();
            self.flush();
            if self.replay.is_some() && self.input.one_in(8) {
                // A frame that was cut short comes again from its head.
                let position = self.position();
                self.new_rail(link, position)?;
                return self.deliver(link, head, payload);
            }
            let (part, lands) = (&rest[..rest.len() - self.input.below(rest.len())], self.input.one_in(2));
            rest = &rest[match &mut self.replay {
                Some(replay) => go_on(&mut replay.arrivals(&mut self.engine), link, part, lands)?,
                None => go_on(&mut self.engine, link, part, lands)?,
            }..];
        }
        Ok(())
    }
}

/// Continues the open frame with some of `part`, and says how much.
fn go_on(inbox: &mut impl Inbox, link: LinkId, part: &[u8], lands: bool) -> Result<usize> {
    let mut len = part.len();
    let mut fill = |room: &mut Room| {
        len = room.fill(part);
        len
    };
    if !(lands && inbox.land(link, &mut fill)) {
        inbox.more(link, part)?;
    }
    Ok(len)
}

/// Returns how many frames the engine took, and how many it refused.
fn run(bytes: &[u8]) -> (usize, usize) {
    let (mut memory, regions) = (vec![0u8; 3 * REGION_LEN], Arc::<Domain>::default());
    let extent = Extent::host(memory[REGION_LEN..].as_mut_ptr(), REGION_LEN);
    let region = Region { memory: vec![extent], rights: Rights::READ | Rights::WRITE, ..Region::default() };
    // SAFETY: the memory outlives the engine.
    unsafe { regions.register(KEY, region) }.unwrap();
    let mut input = Input(bytes);
    let (payload_budget, header_budget) = input.pick(&[(1 << 20, 10_000), (0, 1)]);
    let fragment_size = input.pick(&[None, Some(1000)]);
    let settings = Settings { payload_budget, header_budget, fragment_size, ..Settings::default() };
    // SAFETY: its outbox borrows nothing.
    let mut engine = unsafe { Engine::new(&settings, regions, Tally::default(), 0) };
    let queue = engine.open_queue();
    let port = engine.open_port(&[queue]).unwrap();
    let peer = engine.resolve(port, &info_of(0).address).unwrap();
    let path = input.pick(&[Path::Shm, Path::Tcp, Path::Udp]);
    let (sink, replay, ends, heard, links_made, accepted) = Default::default();
    let mut victim = Victim { engine, sink, port, peer, path, replay, ends, heard, links_made, accepted, input };

    let (mut taken, mut refused) = (0, 0);
    while !victim.input.is_empty() {
        let link = victim.link();
        (0..victim.input.below(3)).for_each(|_| victim.work());
        if let Err(error) = victim.step(link) {
            refused += 1;
            victim.engine.link_down(link, error, &[]);
            victim.sink.frames.clear();
        } else {
            taken += 1;
        }
        victim.flush();
        victim.engine.check_invariants();
        // Each link may overdraw the budget by a window on its way, and one that is fetched for a handler.
        let usage = victim.engine.usage();
        let most = payload_budget + victim.links_made * 2 * BYTE_FLOOR as usize + usage.messages * 128;
        assert!(usage.payload_bytes <= 2 * most, "the budget for payloads is overdrawn: {usage:?}");
    }

    let link = victim.link();
    victim.engine.begin_close(&mut victim.sink, port);
    victim.engine.link_down(link, Error::PeerDied, &[]);
    _ = victim.engine.end_close(port);
    victim.engine.close_queue(queue);
    assert_eq!(victim.engine.usage(), Usage { refusals: victim.engine.usage().refusals, ..Usage::default() });
    assert_eq!(victim.engine.face.ended, victim.accepted);
    assert!(memory[..REGION_LEN] == [0; REGION_LEN] && memory[2 * REGION_LEN..] == [0; REGION_LEN]);
    (taken, refused)
}

#[test]
fn eager_active_messages_that_no_memory_holds_are_dropped() {
    // SAFETY: its outbox borrows nothing.
    let mut engine = unsafe { Engine::new(&Settings::default(), Arc::default(), Tally::default(), 0) };
    let (queue, mut sink) = (engine.open_queue(), Sink::default());
    let port = engine.open_port(&[queue]).unwrap();
    let link = engine.admit(port, &info_of(0), None).unwrap();
    engine.link_up(link, info_of(0), LIMITS, &[]);
    for id in 0..2 {
        let head = Head { kind: frame::ANNOUNCE, flags: frame::ACTIVE | frame::EAGER, len: 24, id, ..Head::default() };
        engine.frame(link, &head, [isize::MAX as u64, 0, 0].map(u64::to_le_bytes).as_flattened()).unwrap();
    }
    for _ in 0..2 {
        engine.flush(&mut sink);
        let active = engine.next_active().unwrap();
        assert!(active.payload().is_empty());
        engine.recycle(active);
    }
    engine.check_invariants();
    assert_eq!(engine.usage().payload_bytes, 0);
}

#[test]
fn arbitrary_frames_do_no_harm() {
    let (mut taken, mut refused) = (0, 0);
    for seed in 0..600 {
        let counts = std::panic::catch_unwind(|| run(&selvedge_test_kit::noise(seed, 8000)));
        let counts = counts.unwrap_or_else(|_| panic!("seed {seed} failed"));
        (taken, refused) = (taken + counts.0, refused + counts.1);
    }
    assert!(taken > refused / 4 && refused > taken / 4, "{taken} frames were taken and {refused} refused");
}
