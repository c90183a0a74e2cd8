//! Memory and work grow with the pairs that talk, and with nothing else.

use selvedge_base::settings::Settings;
use selvedge_engine::{Engine, Envelope, How, Pattern, QueueId};
use selvedge_sim::support::{LIMITS, Sink, Tally, info_of};
use selvedge_test_kit::Counting;
use selvedge_wire::{Inbox, PeerId};

#[global_allocator]
static HEAP: Counting = Counting;

/// What one endpoint spends on one peer.
#[derive(Debug)]
struct Cost {
    bytes: f64,
    allocations: f64,
    frames: f64,
}

/// Endpoints in a ring, each linked to as many before it as after it.
struct Ring {
    engines: Vec<Engine<Tally>>,
    /// The peers of any engine. All engines name them alike.
    peers: Vec<PeerId>,
}

impl Ring {
    fn new(endpoints: usize, peers: usize) -> Self {
        let (settings, mut names) = (Settings::default(), Vec::new());
        let engines = (0..endpoints).map(|endpoint| {
            // SAFETY: its outbox borrows nothing.
            let mut engine = unsafe { Engine::new(&settings, Default::default(), Tally::default(), endpoint as u64) };
            let queue = engine.open_queue();
            let port = engine.open_port(&[queue]).unwrap();
            names.clear();
            for link in 0..peers {
                let info = info_of(far_end(endpoint, link, endpoints).0);
                names.push(engine.resolve(port, &info.address).unwrap());
                let link = engine.admit(port, &info, None).unwrap();
                engine.link_up(link, info, LIMITS, &[]);
            }
            engine
        });
        Self { engines: engines.collect(), peers: names }
    }

    /// Delivers what an endpoint has sent, and says how many frames that was.
    fn carry(&mut self, endpoint: usize, mut sink: Sink) -> usize {
        self.engines[endpoint].flush(&mut sink);
        for (link, head, payload) in &sink.frames {
            let (far, link) = far_end(endpoint, *link as usize, self.engines.len());
            self.engines[far].frame(link as u32, head, payload).unwrap();
        }
        sink.frames.len()
    }
}

/// The endpoint and link at the other end of a link. Even links lead forwards, and odd ones backwards.
fn far_end(endpoint: usize, link: usize, endpoints: usize) -> (usize, usize) {
    let distance = link / 2 + 1;
    ((endpoint + if link.is_multiple_of(2) { distance } else { endpoints - distance }) % endpoints, link ^ 1)
}

/// Has every endpoint send each of its peers one eager message and one announced one.
fn measure(endpoints: usize, peers: usize) -> Cost {
    let (bytes, allocations) = (HEAP.bytes(), HEAP.allocations());
    let (mut ring, mut frames) = (Ring::new(endpoints, peers), 0);
    for len in [8, LIMITS.rendezvous] {
        for endpoint in 0..endpoints {
            let (engine, mut sink) = (&mut ring.engines[endpoint], Sink::default());
            for &peer in &ring.peers {
                let pattern = Pattern { from: Some(peer), ..Pattern::plain() };
                engine.receive(&mut sink, QueueId(0), pattern, vec![0; len].into(), ()).unwrap();
                engine.send(&mut sink, peer, Envelope::plain(), vec![1; len].into(), How::default(), ()).unwrap();
            }
            frames += ring.carry(endpoint, sink);
        }
        while let moved @ 1.. = (0..endpoints).map(|endpoint| ring.carry(endpoint, Sink::default())).sum::<usize>() {
            frames += moved;
        }
    }
    for engine in &ring.engines {
        assert_eq!((engine.usage().unfinished, engine.usage().messages, engine.face.failed), (0, 0, 0));
    }
    let pairs = (endpoints * peers) as f64;
    let (bytes, allocations) = ((HEAP.bytes() - bytes) as f64, (HEAP.allocations() - allocations) as f64);
    let cost = Cost { bytes: bytes / pairs, allocations: allocations / pairs, frames: frames as f64 / pairs };
    println!("{endpoints} endpoints with {peers} peers each, for each peer: {cost:.1?}");
    cost
}

fn assert_linear(small: &Cost, large: &Cost) {
    const BYTES_MAX: f64 = 4096.0;
    assert!(large.bytes <= (1.1 * small.bytes).min(BYTES_MAX), "{small:?} became {large:?}");
    assert!(large.allocations <= 1.1 * small.allocations, "{small:?} became {large:?}");
    assert_eq!(large.frames, small.frames);
}

#[test]
fn a_pair_costs_the_same_among_more_endpoints_or_more_peers() {
    let small = measure(120, 24);
    assert_linear(&small, &measure(1200, 24));
    assert_linear(&small, &measure(120, 96));
}

#[test]
#[ignore = "it takes 2 GB; `make soak` runs it"]
fn ten_thousand_endpoints_with_a_hundred_peers_each() {
    assert_linear(&measure(200, 100), &measure(10_000, 100));
}

#[test]
fn only_the_peer_that_a_receive_names_is_depended_on() {
    let mut ring = Ring::new(4, 2);
    let (engine, pattern) = (&mut ring.engines[0], Pattern { from: Some(ring.peers[1]), ..Pattern::plain() });
    engine.receive(&mut Sink::default(), QueueId(0), pattern, vec![0; 8].into(), ()).unwrap();
    assert_eq!([0, 1].map(engine.depends_on()), [false, true]);
}
