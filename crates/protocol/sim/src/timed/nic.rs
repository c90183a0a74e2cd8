//! A NIC that takes time. It is a model: its costs are published figures and estimates, and none was measured here.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use selvedge_base::error::Result;
use selvedge_base::settings::{Path, Paths, Settings};
use selvedge_base::system::lock;
use selvedge_domain::Extent;
use selvedge_packet::Site;
use selvedge_packet::datagram::Recovery;
use selvedge_packet::hardware::*;
use selvedge_wire::LinkId;

/// Times are in nanoseconds.
pub type Time = f64;

/// 400 Gb/s.
pub const BYTES_PER_NS: f64 = 50.0;
const MTU: usize = 4096;
/// The headers and checksums of each packet on the wire.
const OVERHEAD: usize = 58;
/// From one host's memory to the other's.
const LATENCY: Time = 1000.0;
const REQUEST: Time = 75.0;
/// For a poll, and for each completion that it takes.
const POLL: Time = 25.0;
const REGISTRATION: Time = 16_000.0;
const REGISTRATION_PER_BYTE: Time = 0.06;
/// Into or out of a packet's buffer.
pub const COPY_PER_BYTE: Time = 0.1;
const READS_AT_ONCE: usize = 16;
const DEPTHS: [usize; 2] = [128, 512];
const POLL_BATCH: usize = 32;

/// Two hosts, and the wires between them.
#[derive(Default)]
pub struct Fabric {
    /// How far each host's one processor has come.
    pub clocks: [Time; 2],
    /// When each NIC of each host will have sent what it has.
    wires: BTreeMap<(usize, usize), Time>,
    pairs: Vec<QueuePair>,
}

#[derive(Default)]
struct QueuePair {
    wire: (usize, usize),
    peer: usize,
    /// In their order: when each request completes, with the slot that it holds.
    sent: VecDeque<(Time, WorkCompletion, Option<Slot>)>,
    reads: VecDeque<Time>,
    /// When its last packet arrives.
    arrives: Time,
    received: VecDeque<(Time, u32, Vec<u8>)>,
}

fn on_wire(len: usize) -> Time {
    (len + OVERHEAD * len.div_ceil(MTU).max(1)) as Time / BYTES_PER_NS
}

impl Fabric {
    /// Sends bytes behind all that a NIC has, and says when the last has left.
    fn transmit(&mut self, wire: (usize, usize), from: Time, len: usize) -> Time {
        let free = self.wires.entry(wire).or_default();
        *free = free.max(from) + on_wire(len);
        *free
    }
}

pub struct Modelled {
    pub fabric: Arc<Mutex<Fabric>>,
    /// Its host, and its number there.
    pub wire: (usize, usize),
    pub site: Site,
}

/// Ending a registration costs half as much as making it.
struct Registered(Arc<Modelled>, Time);

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&self.0.fabric).clocks[self.0.wire.0] += self.1 / 2.0;
    }
}

impl Registrar for Modelled {
    unsafe fn register(self: Arc<Self>, memory: Extent, access: Access) -> Result<Pinned> {
        let cost = REGISTRATION + REGISTRATION_PER_BYTE * memory.len as Time;
        lock(&self.fabric).clocks[self.wire.0] += cost;
        let (is_relaxed, hold) = (access != Access::PeerFills, Box::new(Registered(self, cost)));
        Ok(Pinned { base: memory.start as u64, local_key: 1, remote_key: 1, is_relaxed, hold })
    }
}

impl Nic for Modelled {
    fn site(&self) -> &Site {
        &self.site
    }

    fn paths(&self) -> Paths {
        Paths::from_iter([Path::Rc])
    }

    fn open(self: Arc<Self>, _: Path, role: Role, _: &Settings) -> Result<Box<dyn Device>> {
        Ok(Box::new(Queues { nic: self, pairs: BTreeMap::new(), depth: DEPTHS[role as usize] }))
    }
}

struct Queues {
    nic: Arc<Modelled>,
    pairs: BTreeMap<LinkId, usize>,
    depth: usize,
}

fn pointer(span: Span) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(span.address as usize)
}

impl Queues {
    /// Charges the processor for requests and the bytes that it has copied, and says when the doorbell rings.
    fn ring(&self, fabric: &mut Fabric, requests: usize, copied: u32) -> Time {
        fabric.clocks[self.nic.wire.0] += REQUEST * requests as Time + COPY_PER_BYTE * Time::from(copied);
        fabric.clocks[self.nic.wire.0]
    }
}

impl Device for Queues {
    fn abilities(&self) -> Abilities {
        let (recovery, longest) = (Recovery::Device, 1 << 30);
        Abilities { recovery, is_connected: true, packet: PACKET_MAX, burst: 16, read: longest, write: longest }
    }

    fn open(&mut self, link: LinkId, _: SocketAddr) -> Result<Contact> {
        self.open_lane(link, true)
    }

    fn open_lane(&mut self, lane: LinkId, _: bool) -> Result<Contact> {
        let pairs = &mut lock(&self.nic.fabric).pairs;
        let queue = pairs.len() as u32;
        self.pairs.insert(lane, pairs.len());
        pairs.push(QueuePair { wire: self.nic.wire, ..QueuePair::default() });
        Ok(Contact { queue, packet: PACKET_MAX as u32, window: 16, reads: 16, writes: 1, ..Contact::default() })
    }

    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()> {
        lock(&self.nic.fabric).pairs[self.pairs[&link]].peer = contact.queue as usize;
        Ok(())
    }

    fn close(&mut self, link: LinkId, _: &mut Pool) {
        self.pairs.remove(&link);
    }

    fn room(&self, link: LinkId) -> usize {
        self.depth - lock(&self.nic.fabric).pairs[self.pairs[&link]].sent.len()
    }

    fn stock(&mut self, buffers: usize) -> bool {
        buffers <= 4096
    }

    /// A NIC takes its queues by turns, so a packet waits for one other and not for a long copy.
    fn send(&mut self, link: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()> {
        let (fabric, ours) = (&mut *lock(&self.nic.fabric), self.pairs[&link]);
        let now = self.ring(fabric, packets.len(), packets.iter().map(|packet| packet.len).sum());
        for packet in packets {
            // SAFETY: what is lent stays valid until its packet has arrived.
            let lent = packet.lent.map(|span| unsafe { std::slice::from_raw_parts(pointer(span), span.len as usize) });
            let bytes = [&pool.bytes(packet.slot)[..packet.len as usize], lent.unwrap_or_default()].concat();
            let left = fabric.transmit(self.nic.wire, now, bytes.len()).min(now + on_wire(MTU) + on_wire(bytes.len()));
            let pair = &mut fabric.pairs[ours];
            pair.arrives = (left + LATENCY).max(pair.arrives + on_wire(bytes.len()));
            pair.sent.push_back((pair.arrives + LATENCY, WorkCompletion::Delivered(packet.sequence), None));
            let (peer, arrives) = (pair.peer, pair.arrives);
            fabric.pairs[peer].received.push_back((arrives, packet.word, bytes));
        }
        Ok(())
    }

    fn copy(&mut self, link: LinkId, pieces: &[Piece], pool: &mut Pool) -> Result<()> {
        let (fabric, ours) = (&mut *lock(&self.nic.fabric), self.pairs[&link]);
        let now =
            self.ring(fabric, pieces.len(), pieces.iter().filter(|it| it.slot.is_some()).map(|it| it.local.len).sum());
        let far_wire = fabric.pairs[fabric.pairs[ours].peer].wire;
        for &Piece { id, writes, local, slot, remote, .. } in pieces {
            let ((from, to), len) = (if writes { (local, remote) } else { (remote, local) }, local.len as usize);
            // SAFETY: both are registered, and here a NIC's addresses are the process's.
            unsafe { std::ptr::copy(pointer(from), pointer(to), len) };
            let done = if writes {
                fabric.transmit(self.nic.wire, now, len) + 2.0 * LATENCY
            } else {
                let reads = &mut fabric.pairs[ours].reads;
                let asked = if reads.len() == READS_AT_ONCE { reads.pop_front().unwrap_or(now).max(now) } else { now };
                let done = fabric.transmit(far_wire, asked + LATENCY, len) + LATENCY;
                fabric.pairs[ours].reads.push_back(done);
                done
            };
            if let Some(slot) = slot {
                pool.hold(slot);
            }
            fabric.pairs[ours].sent.push_back((done, WorkCompletion::Copied(id), slot));
        }
        Ok(())
    }

    fn probe(&mut self, link: LinkId) -> Result<()> {
        let fabric = &mut *lock(&self.nic.fabric);
        let done = self.ring(fabric, 1, 0) + 2.0 * LATENCY;
        fabric.pairs[self.pairs[&link]].sent.push_back((done, WorkCompletion::Reached, None));
        Ok(())
    }

    fn is_idle(&self) -> bool {
        let fabric = lock(&self.nic.fabric);
        self.pairs.values().all(|&pair| fabric.pairs[pair].sent.is_empty())
    }

    fn poll(&mut self, pool: &mut Pool, report: &mut dyn FnMut(Report)) -> bool {
        let (mut arrivals, mut completions) = (Vec::new(), Vec::new());
        {
            let Fabric { clocks, pairs, .. } = &mut *lock(&self.nic.fabric);
            let clock = &mut clocks[self.nic.wire.0];
            for (&link, &number) in &self.pairs {
                let QueuePair { sent, received, .. } = &mut pairs[number];
                let due = std::iter::from_fn(|| received.pop_front_if(|(at, ..)| at <= clock));
                arrivals.extend(due.take(POLL_BATCH).map(|(_, word, bytes)| (link, number as u32, word, bytes)));
                let due = std::iter::from_fn(|| sent.pop_front_if(|(at, ..)| at <= clock));
                completions.extend(due.take(POLL_BATCH).map(|(_, outcome, slot)| (link, outcome, slot)));
            }
            let copied = arrivals.iter().map(|(.., bytes)| bytes.len()).sum::<usize>();
            *clock += POLL * (2 + 2 * arrivals.len() + completions.len()) as Time + COPY_PER_BYTE * copied as Time;
        }
        for &(link, queue, word, ref bytes) in &arrivals {
            report(Report::Next { link, queue, word, bytes });
        }
        for &(link, outcome, slot) in &completions {
            if let Some(slot) = slot {
                pool.release(slot);
            }
            report(Report::Completion(link, outcome));
        }
        arrivals.len() + completions.len() > 0
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
