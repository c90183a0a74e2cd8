//! Whatever frames a peer sends, the engine does not panic, stays within its buffers, and ends all work once.

mod support;

use std::sync::Arc;

use fastrand::Rng;
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Settings;
use selvedge_domain::{Atomic, AtomicOp, Buffer, Datatype, Domain, Extent, Region, Rights};
use selvedge_engine::{AtomicRequest, Engine, Envelope, How, Level, Pattern, Posted, Receiving, Remote, Usage, frame};
use selvedge_wire::{Head, Inbox, LinkId, PeerId, PortId};
use support::{LIMITS, Sink, Tally, info_of};

const SEEDS: u64 = 600;
const STEPS: usize = 400;
const KEY: u64 = 1;
const REGION_LEN: usize = 8192;
/// Lengths that the test's own operations use, so that replies often fit them.
const LENGTHS: [usize; 8] = [0, 1, 8, 16, 24, 300, 600, 5000];

struct Victim {
    engine: Engine<Tally>,
    sink: Sink,
    port: PortId,
    peer: PeerId,
    /// The operations and receives that the face is to hear of.
    accepted: usize,
    rng: Rng,
}

impl Victim {
    fn link(&mut self) -> LinkId {
        let known = self.engine.link_with(self.port, info_of(0).address.identity().unwrap());
        known.filter(|&link| self.engine.is_linked(link)).unwrap_or_else(|| {
            let link = self.engine.admit(self.port, &info_of(0), None).unwrap();
            self.engine.link_up(link, info_of(0), LIMITS, &[]);
            link
        })
    }

    fn len(&mut self) -> usize {
        self.rng.choice(LENGTHS).unwrap()
    }

    fn word(&mut self) -> u64 {
        match self.rng.u8(..8) {
            0 => self.rng.u64(..),
            1 => u64::MAX - self.rng.u64(..16),
            2 => REGION_LEN as u64 - self.rng.u64(..16),
            3 | 4 => self.len() as u64,
            _ => self.rng.u64(..3),
        }
    }

    /// Gives the frames something to hit.
    fn work(&mut self) {
        let (buffer, queue) = (Buffer::from(vec![0; self.len()]), Default::default());
        let Self { engine, sink, peer, rng, .. } = self;
        let how =
            How { level: rng.choice([Level::Inject, Level::Match]).unwrap(), copy: rng.u8(..5) == 0, ..How::default() };
        let (remote, pending) =
            (Remote { key: 0, address: 0, context: 0 }, |posted: Result<Posted>| posted == Ok(Posted::Pending));
        self.accepted += usize::from(match rng.u8(..12) {
            0 | 1 => pending(engine.send(sink, *peer, Envelope::plain(), buffer, how, ())),
            2 => pending(engine.write(sink, *peer, remote, buffer, None, how, ())),
            3 => pending(engine.read(sink, *peer, remote, buffer, how, ())),
            4 => {
                let (atomic, result) = (Atomic { op: AtomicOp::Read, datatype: Datatype::U64 }, Some(buffer));
                let request = AtomicRequest { atomic, count: 1, operand: &[], compare: &[], result };
                pending(engine.atomic(sink, *peer, remote, request, how, ()))
            }
            5 => pending(engine.flush_channel(sink, *peer, ())),
            6..9 => matches!(engine.receive(sink, queue, Pattern::plain(), buffer, ()), Ok(Receiving::Pending(_))),
            9 => engine.receive_many(queue, Pattern::plain(), buffer, 8, ()).is_ok(),
            10 if rng.u8(..8) == 0 => {
                engine.disconnect(sink, *peer);
                false
            }
            _ => engine.next_active().is_some_and(|active| {
                assert!(active.header().len() + active.payload().len() <= 5000);
                let pending = active.pending.map(|id| engine.receive_claimed(sink, id, buffer, ()));
                engine.recycle(active);
                matches!(pending, Some(Ok(Receiving::Pending(_))))
            }),
        });
    }

    /// Delivers a frame that is well formed as a transport sees it, and otherwise arbitrary.
    fn frame(&mut self, link: LinkId) -> Result<()> {
        let mut payload = [self.word(), self.word(), self.word()].map(u64::to_le_bytes).concat();
        let kind = self.rng.u8(1..=frame::MAPPABLE + 1);
        let natural = match kind {
            frame::READ | frame::SHARE => 8,
            frame::ANNOUNCE | frame::WRITE_LIST | frame::READ_LIST => 24,
            frame::MAPPABLE => 32,
            frame::WRITE_OPEN | frame::ATOMIC => 16,
            _ => self.len(),
        };
        payload.resize(if self.rng.u8(..8) == 0 { self.len() } else { natural }, 0x55);
        let atomic =
            Atomic { op: *self.rng.choice(AtomicOp::ALL).unwrap(), datatype: *self.rng.choice(Datatype::ALL).unwrap() };
        let contexts = [0, 0, 0, self.word() as u16, atomic.to_bits(), atomic.to_bits()];
        let head = Head {
            link: 0,
            kind,
            flags: self.rng.u8(..) & self.rng.u8(..),
            context: self.rng.choice(contexts).unwrap(),
            len: payload.len() as u32,
            id: if self.rng.u8(..8) == 0 { self.word() as u32 } else { self.rng.u32(..4) },
            words: [self.word(), self.word()],
        };
        let cut = if self.rng.u8(..4) == 0 { self.rng.usize(..=payload.len()) } else { payload.len() };
        let (first, mut rest) = payload.split_at(cut);
        self.engine.frame(link, &head, first)?;
        while !rest.is_empty() {
            self.work();
            self.engine.flush(&mut self.sink);
            let mut len = self.rng.usize(1..=rest.len());
            let mut fill = |room: &mut selvedge_domain::Room| {
                len = room.fill(&rest[..len]);
                len
            };
            if self.rng.bool() || !self.engine.land(link, &mut fill) {
                self.engine.more(link, &rest[..len])?;
            }
            rest = &rest[len..];
        }
        Ok(())
    }
}

/// Returns how many frames the engine took, and how many it refused.
fn run(seed: u64) -> (usize, usize) {
    let (mut memory, regions) = (vec![0u8; 3 * REGION_LEN], Arc::<Domain>::default());
    let extent = Extent::host(memory[REGION_LEN..].as_mut_ptr(), REGION_LEN);
    let region = Region { memory: vec![extent], rights: Rights::READ | Rights::WRITE, ..Region::default() };
    // SAFETY: the memory outlives the engine.
    unsafe { regions.register(KEY, region) }.unwrap();
    // SAFETY: its outbox borrows nothing.
    let mut engine = unsafe { Engine::new(&Settings::default(), regions, Tally::default(), seed) };
    let queue = engine.open_queue();
    let port = engine.open_port(&[queue]).unwrap();
    let peer = engine.resolve(port, &info_of(0).address).unwrap();
    let mut victim = Victim { engine, sink: Sink::default(), port, peer, accepted: 0, rng: Rng::with_seed(seed) };

    let mut refused = 0;
    for _ in 0..STEPS {
        let link = victim.link();
        for _ in 0..victim.rng.u8(..4) {
            victim.work();
        }
        if let Err(error) = victim.frame(link) {
            refused += 1;
            victim.engine.link_down(link, error, &[]);
        }
        victim.engine.flush(&mut victim.sink);
        victim.sink = Sink { full: victim.rng.u8(..4) == 0, ..Sink::default() };
    }

    let link = victim.link();
    victim.engine.begin_close(&mut victim.sink, port);
    victim.engine.link_down(link, Error::PeerDied, &[]);
    _ = victim.engine.end_close(port);
    victim.engine.close_queue(queue);
    assert_eq!(victim.engine.usage(), Usage { refusals: victim.engine.usage().refusals, ..Usage::default() });
    assert_eq!(victim.engine.face.ended, victim.accepted);
    assert!(memory[..REGION_LEN] == [0; REGION_LEN] && memory[2 * REGION_LEN..] == [0; REGION_LEN]);
    (STEPS - refused, refused)
}

#[test]
fn arbitrary_frames_do_no_harm() {
    let (mut taken, mut refused) = (0, 0);
    for seed in 0..SEEDS {
        let counts = std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed} failed"));
        (taken, refused) = (taken + counts.0, refused + counts.1);
    }
    assert!(taken > refused / 4 && refused > taken / 4, "{taken} frames were taken and {refused} refused");
}
