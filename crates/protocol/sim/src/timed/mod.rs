//! Runs the real engine, replay, pins and lanes of two hosts on modelled NICs, to see whether they keep a wire busy.

mod nic;
mod rail;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use selvedge_base::error::Result;
use selvedge_base::settings::{Path, Settings};
use selvedge_base::system::lock;
use selvedge_domain::{Buffer, Domain, Extent, Region, Registration, Rights};
use selvedge_engine::{Batch, Engine, Envelope, Face, How, Pattern, Posted, QueueId, Received, Receiving, RemoteRange};
use selvedge_packet::hardware::{Nic, Nics};
use selvedge_packet::{Adapters, Event, Site, limits};
use selvedge_wire::{Address, Incarnation, LinkId, PeerId, PeerInfo};

use nic::{BYTES_PER_NS, Fabric, Modelled, Time};
use rail::Rail;

const LINK: LinkId = 0;
const KEY: u64 = 1;
/// The face's work for an operation, and for a poll.
const OPERATION: Time = 100.0;
const POLL: Time = 30.0;
/// Each measurement moves this much for each NIC, after as much again to warm up.
const VOLUME: usize = 32 << 20;

/// What the first host does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    /// It sends messages.
    Messages,
    /// It writes batches of this many scattered pages.
    Writes(usize),
    /// It reads such batches.
    Reads(usize),
}

/// One measurement.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// What is moved.
    pub traffic: Traffic,
    /// The length of a message or a page.
    pub size: usize,
    /// How many operations are under way.
    pub window: usize,
    /// How many NICs each host has.
    pub nics: usize,
    /// Whether the buffers' pins are kept. A look-up costs as much as in the cache, but here a handle keeps them.
    pub keeps_pins: bool,
}

#[derive(Default)]
struct Ended(usize);

impl Face for Ended {
    type Token = ();

    fn sent(&mut self, (): (), result: Result<()>) {
        result.expect("nothing fails");
        self.0 += 1;
    }

    fn received(&mut self, (): (), message: &Received) {
        self.sent((), message.result);
    }
}

struct Host {
    engine: Engine<Ended>,
    rail: Rail,
    peer: PeerId,
    handle: Option<Registration>,
    posted: usize,
    memory: Vec<u8>,
}

impl Host {
    fn new(host: usize, fabric: &Arc<Mutex<Fabric>>, trial: Trial, mut memory: Vec<u8>) -> Self {
        let settings = Settings { rdma_cache: false, ..Settings::default() };
        let nic = |number| Modelled {
            fabric: fabric.clone(),
            wire: (host, number),
            site: Site::new(format!("model{number}"), 400),
        };
        let nics = (0..trial.nics).map(|number| Arc::new(nic(number)) as Arc<dyn Nic>).collect();
        let mut adapters = Adapters::new(&settings).expect("there are descriptors");
        adapters.use_nics(Arc::new(Nics::new(nics, &settings))).expect("as above");

        let (regions, whole) = (Arc::new(Domain::default()), vec![Extent::host(memory.as_mut_ptr(), memory.len())]);
        let region = Region {
            memory: whole.clone(),
            base: 0,
            rights: Rights::READ | Rights::WRITE,
            observer: None,
            mappable: None,
        };
        // SAFETY: the memory is dropped after the engine.
        unsafe { regions.register(KEY, region) }.expect("the key is free");
        // SAFETY: a host keeps its engine and its rail together, and closes no region.
        let mut engine = unsafe { Engine::new(&settings, regions, Ended::default(), host as u64) };
        let queue = engine.open_queue();
        let port = engine.open_port(&[queue]).expect("there is room");

        let socket = SocketAddr::from((Ipv4Addr::new(10, 0, 0, 2 - host as u8), 1));
        let address = Address::full(Incarnation(2 - host as u128), socket.port(), &[socket.ip()]).public();
        let (aliases, candidates) = (vec![socket], vec![socket]);
        let info = PeerInfo { address, aliases, candidates, ends: (socket, socket), pid: None, path: Path::Rc };
        let peer = engine.resolve(port, &address).expect("the address is good");
        let link = engine.admit(port, &info, None).expect("the peer is new");
        engine.link_opening(link, info, Vec::new());
        adapters.meet(link, socket, [Path::Rc].into_iter().collect(), false);
        let mut rail = Rail { adapters, replay: Default::default(), fabric: fabric.clone(), host };
        rail.replay.attach(Path::Rc, limits(&settings, Path::Rc));
        let handle = trial.keeps_pins.then(|| Registration::new(whole));
        Self { engine, rail, peer, handle, posted: 0, memory }
    }

    fn post(&mut self, trial: Trial) {
        let (len, how) = (trial.size * trial.pages(), How::default());
        let start = self.posted % trial.window * len;
        // SAFETY: the memory is dropped after the engine, and the operation that had this part has ended.
        let mut buffer = unsafe { Buffer::host(self.memory.as_mut_ptr().add(start), len) };
        if let Some(handle) = &self.handle {
            buffer.carry(handle);
        }
        let page = |page| RemoteRange { key: KEY, address: (2 * (start + page * trial.size)) as u64, len: trial.size };
        let ranges: Vec<_> = (0..trial.pages()).map(page).collect();
        let (batch, Self { engine, rail, peer, .. }) = (Batch { ranges: &ranges, context: 0 }, &mut *self);
        rail.charge(OPERATION);
        let posted = match trial.traffic {
            Traffic::Messages if rail.host == 1 => match engine.receive(rail, QueueId(0), Pattern::plain(), buffer, ())
            {
                Ok(Receiving::Done(_)) => Ok(Posted::Done),
                other => other.map(|_| Posted::Pending),
            },
            Traffic::Messages => engine.send(rail, *peer, Envelope::plain(), buffer, how, ()),
            Traffic::Writes(_) => engine.write_batch(rail, *peer, batch, buffer, None, how, ()),
            Traffic::Reads(_) => engine.read_batch(rail, *peer, batch, buffer, how, ()),
        };
        engine.face.0 += usize::from(matches!(posted.expect("there is room"), Posted::Done));
        self.posted += 1;
    }

    fn poll(&mut self, other: &mut Self) {
        let Self { engine, rail, .. } = self;
        rail.charge(POLL);
        rail.adapters.poll(&mut rail.replay.arrivals(engine));
        while let Some((_, event)) = rail.adapters.next_event() {
            assert!(matches!(event, Event::Up(_) | Event::Carried { losses: 0, .. }), "{event:?}");
        }
        rail.adapters.send_notes(|_, note, payload| {
            let inbox = &mut other.rail.replay.arrivals(&mut other.engine);
            other.rail.adapters.handle_note(LINK, note, payload, inbox).expect("the notes are in order");
            true
        });
        engine.flush(rail);
        rail.feed(LINK);
        rail.adapters.flush();
    }
}

impl Trial {
    fn pages(self) -> usize {
        if let Traffic::Writes(pages) | Traffic::Reads(pages) = self.traffic { pages } else { 1 }
    }

    /// The share of all the NICs' rate that payloads get, once the buffers have been used before.
    pub fn share_of_wire(self) -> f64 {
        let (fabric, len) = (Arc::default(), self.size * self.pages());
        let (span, spread) = (len * self.window, if self.traffic == Traffic::Messages { 1 } else { 2 });
        let filled = |len: usize, seed: usize| {
            (0..len.div_ceil(251)).map(|_| [seed as u8; 251]).collect::<Vec<_>>().into_flattened()
        };
        let mut hosts =
            [Host::new(0, &fabric, self, filled(span, 1)), Host::new(1, &fabric, self, filled(spread * span, 2))];
        let count = (VOLUME * self.nics / len).max(2 * self.window);
        self.run(&mut hosts, count);
        let start = lock(&fabric).clocks.into_iter().fold(0.0, Time::max);
        lock(&fabric).clocks = [start; 2];
        self.run(&mut hosts, 2 * count);
        let pages = hosts[1].memory.chunks(self.size).step_by(spread);
        assert!(hosts[0].memory[..span].chunks(self.size).zip(pages).all(|(ours, theirs)| ours == theirs), "{self:?}");
        let elapsed = lock(&fabric).clocks[0] - start;
        (count * len) as f64 / elapsed / (BYTES_PER_NS * self.nics as f64)
    }

    /// Gives the turn to the host whose clock is behind, until `total` operations have ended.
    fn run(self, hosts: &mut [Host; 2], total: usize) {
        let totals = [total, if self.traffic == Traffic::Messages { total } else { 0 }];
        while hosts.iter().zip(totals).any(|(host, total)| host.engine.face.0 < total) {
            let [first, second] = lock(&hosts[0].rail.fabric).clocks;
            assert!(first < 1e10, "{self:?} has stalled");
            let turn = usize::from(second < first);
            let [host, other] = hosts.get_disjoint_mut([turn, 1 - turn]).expect("they differ");
            while host.posted < totals[turn].min(host.engine.face.0 + self.window) {
                host.post(self);
            }
            host.poll(other);
        }
    }
}

/// A table of what the model makes of the usual kinds of traffic.
pub fn table() -> String {
    let stream = |size: usize| Trial {
        traffic: Traffic::Messages,
        size,
        window: ((64 << 20) / size).clamp(2, 64),
        nics: 1,
        keeps_pins: true,
    };
    let batch = |traffic, size| Trial { traffic, window: 2, ..stream(size) };
    let streams = [8, 15, 16, 32, 64, 1024].map(|kib| stream(kib << 10));
    let batches =
        [4 << 10, 16 << 10].map(|size| [batch(Traffic::Writes(1024), size), batch(Traffic::Reads(1024), size)]);
    let trials =
        streams.into_iter().chain(batches.into_iter().flatten()).chain([Trial { nics: 8, ..stream(64 << 20) }]);
    let row = |trial: Trial| {
        let [kept, unkept] = [true, false].map(|keeps_pins| 100.0 * Trial { keeps_pins, ..trial }.share_of_wire());
        format!("| {:?} | {} KiB | {} | {kept:.0}% | {unkept:.0}% |\n", trial.traffic, trial.size >> 10, trial.nics)
    };
    let heading = "| Traffic | Size | NICs | Pins kept | Not kept |\n| --- | ---: | ---: | ---: | ---: |\n";
    trials.map(row).fold(heading.to_owned(), |table, row| table + &row)
}
