//! A link gets its own packets back from a network that loses, reorders, repeats and damages them.
//!
//! Until one is damaged, every frame arrives once and in order. After that the link keeps its promises to its inbox.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{Sender, channel};

use selvedge_base::error::Result;
use selvedge_base::settings::Paths;
use selvedge_test_kit::{Harness, Input, noise, noises};
use selvedge_wire::{FRAME_MAX, Head, Inbox, LinkId, WHOLE_MAX};
use zerocopy::FromBytes;

use super::adapter::receive;
use super::negotiation::{Negotiation, Verdict};
use crate::copies::Control;
use crate::datagram::{Header, Recovery};
use crate::device::{Abilities, Contact, Device, PACKET_MAX, Packet, Report, WorkCompletion};
use crate::link::{Link, Prefix, Shared, Signal, Ticket};
use crate::pool::Pool;
use crate::table::Table;

const PREFIX_LEN: usize = size_of::<Prefix>();

pub const PACKETS: Harness = Harness { run: run_link, samples: noises };
pub const NEGOTIATION: Harness = Harness { run: negotiate, samples: noises };

/// A device whose packets go to the harness.
struct Mirror(Abilities, Sender<(Packet, Vec<u8>)>);

impl Device for Mirror {
    fn abilities(&self) -> Abilities {
        self.0
    }

    fn open(&mut self, _: LinkId, _: SocketAddr) -> Result<Contact> {
        unreachable!("the harness makes the link")
    }

    fn connect(&mut self, _: LinkId, _: &Contact) -> Result<()> {
        unreachable!("the harness makes the link")
    }

    fn close(&mut self, _: LinkId, _: &mut Pool) {}

    fn room(&self, _: LinkId) -> usize {
        8
    }

    fn send(&mut self, _: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()> {
        for packet in packets {
            assert!(packet.len as usize <= self.0.packet, "a packet is too long");
            self.1.send((*packet, pool.bytes(packet.slot)[..packet.len as usize].into())).unwrap();
        }
        Ok(())
    }

    fn stock(&mut self, buffers: usize) -> bool {
        buffers < 100
    }

    fn poll(&mut self, _: &mut Pool, _: &mut dyn FnMut(Report)) -> bool {
        false
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

#[derive(Default)]
struct Frames {
    /// The frames that have not arrived, as long as the network is honest.
    expected: VecDeque<(Head, Vec<u8>)>,
    is_damaged: bool,
    lacking: usize,
}

impl Inbox for Frames {
    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        let len = head.len as usize;
        assert!(self.lacking == 0 && head.kind != 0 && len <= FRAME_MAX && (part.len() == len || len > WHOLE_MAX));
        assert!(self.is_damaged || self.expected[0].0 == *head, "a head has changed");
        self.lacking = len;
        self.more(link, part)
    }

    fn more(&mut self, _: LinkId, part: &[u8]) -> Result<()> {
        if !self.is_damaged {
            let payload = &self.expected[0].1;
            assert!(payload[payload.len() - self.lacking..].starts_with(part), "a payload has changed");
            self.expected.pop_front_if(|_| self.lacking == part.len());
        }
        self.lacking = self.lacking.checked_sub(part.len()).expect("a frame is longer than it said");
        Ok(())
    }
}

fn frame(input: &mut Input) -> (Head, Vec<u8>) {
    let len = input.near(&[0, 8, 200, 1400, WHOLE_MAX as u64, 20_000]) as usize % 30_000;
    let [id, first, second] = [(); 3].map(|()| input.near(&[0, 0x100, 0x1_0000, u64::MAX]));
    let head = Head { kind: 1, len: len as u32, id: id as u32, words: [first, second], ..Head::default() };
    (head, noise(id, len))
}

fn run_link(bytes: &[u8]) {
    let input = &mut Input(bytes);
    // As on `udp` and `ud`, on `efa`, and on `rc`.
    let (recovery, is_connected) =
        input.pick(&[(Recovery::Peer, false), (Recovery::Device, false), (Recovery::Device, true)]);
    let packet = input.pick(&[256, 1400, PACKET_MAX]);
    let (abilities, (sender, sent)) =
        (Abilities { recovery, is_connected, packet, burst: 1, read: 0, write: 0 }, channel());
    let (device, pool) = (Box::new(Mirror(abilities, sender)), Pool::new(packet, None).unwrap());
    let shared = &mut Shared { device, pool, recovery, batch: Vec::new(), signals: VecDeque::new(), promised: 0 };
    let ticket = Ticket { link: 0.into(), secret: 0x5EC2E7.into() };
    let contact = Contact { packet: packet as u32, window: input.pick(&[1, 16]), ..Contact::default() };
    let mut links = Table::default();
    links.insert(0, Link::new(ticket, &contact, abilities, u32::MAX.into(), shared));
    links.get_mut(0).unwrap().connect(ticket, &contact);

    let (mut frames, mut network, mut unsent, mut now) = (Frames::default(), VecDeque::new(), Vec::new(), 0);
    // When the input ends, the network delivers in order. Each round then brings some packet nearer.
    for round in 0.. {
        let (link, pool, is_calm) = (links.get_mut(0).unwrap(), &mut shared.pool, input.is_empty());
        if is_calm && (frames.is_damaged || frames.expected.is_empty()) {
            break;
        }
        assert!(round < bytes.len() + 20_000, "the link has stalled");
        match input.below(16) {
            _ if !unsent.is_empty() => drop(unsent.drain(..link.writer.extend(&unsent, pool))),
            1..5 => {
                let (head, payload) = frame(input);
                if payload.len() > WHOLE_MAX && link.writer.begin(&head, pool) {
                    unsent.clone_from(&payload);
                    frames.expected.push_back((head, payload));
                } else if payload.len() <= WHOLE_MAX && link.writer.put(&head, &payload, pool) {
                    frames.expected.push_back((head, payload));
                }
            }
            5 => _ = link.writer.tell(Control::read_from_bytes(&noise(0, size_of::<Control>())).unwrap(), pool),
            _ => {}
        }
        now = if network.is_empty() { link.deadline(shared).unwrap_or(0).max(now) } else { now + 10 };
        link.tend(shared, now);
        network.extend(sent.try_iter());

        let at = if !is_connected && input.one_in(4) { input.below(network.len().max(1)) } else { 0 };
        let Some((mut packet, mut bytes)) = network.remove(at) else { continue };
        match input.below(32) {
            1..4 if recovery == Recovery::Peer => continue,
            1..4 if !is_connected => {
                link.handle_completion(WorkCompletion::Refused(packet.sequence), || now);
                continue;
            }
            4..6 if recovery == Recovery::Peer => network.push_back((packet, bytes.clone())),
            31 => {
                let start = input.below(bytes.len().min(PREFIX_LEN + 64) + 1);
                let len = input.pick(&[1, 4, 32, PACKET_MAX]).min(bytes.len() - start);
                let count = input.pick(&[1, 4, 32]);
                bytes.splice(start..start + len, input.bytes(count).iter().copied());
                packet.word = input.near(&[packet.word.into(), 1 << 29, 1 << 30, 1 << 31]) as u32;
                frames.is_damaged = true;
            }
            _ => {}
        }
        if recovery == Recovery::Device {
            link.handle_completion(WorkCompletion::Delivered(packet.sequence), || now);
        }
        if !is_connected {
            let has_ticket = bytes.len() >= PREFIX_LEN && Ticket::ref_from_prefix(&bytes).unwrap().0 == &ticket;
            let taken = receive(&mut links, &bytes, recovery, now, &mut frames, &mut shared.signals);
            assert_eq!(taken.is_some(), has_ticket);
        } else if let Some(sequence) = link.handle_word(packet.word) {
            link.receive(&Header::at(sequence), &bytes, now, &mut frames, &mut shared.signals);
        }
        if shared.signals.drain(..).any(|(_, signal)| matches!(signal, Signal::Failed(_))) {
            assert!(frames.is_damaged, "a sound link failed");
            break;
        }
    }
    let mut link = links.remove(0).unwrap();
    if bytes.len() % 2 == 1 {
        link.halt(shared);
        link.spill(&mut shared.pool, |packet| packet.len() <= WHOLE_MAX);
        assert!(link.is_drained(), "a packet is too long for a note");
    }
    link.close(shared);
    assert_eq!((shared.pool.used(), shared.promised), (0, 0), "the link kept buffers");
}

/// Whatever the peer says, only paths that we allow are tried, and each only a few times.
fn negotiate(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let paths = Paths::from_bits(input.byte());
    let (mut negotiation, mut attempts) = (Negotiation::new(paths, false), 0);
    while let Some((path, _)) = negotiation.next_attempt() {
        attempts += 1;
        assert!(paths.contains(path) && attempts <= 4 * paths.iter().count());
        negotiation.set_tries(input.below(6));
        for step in 0.. {
            assert!(step < 3, "an attempt has too many steps");
            negotiation.speak(if input.one_in(4) { Err(negotiation.failure) } else { Ok(b"done") });
            for _ in 0..input.pick(&[1, 1, 1, 1, 1, 1, 0, 2]) {
                let len = input.pick(&[1, 1, 1, 2, 2, 2, 2, 0]);
                if negotiation.hear(input.bytes(len)).is_err() {
                    return;
                }
            }
            match negotiation.conclude() {
                Some(Verdict::Next(_, said)) => assert!(!said.is_empty()),
                Some(Verdict::Failed) => break,
                Some(Verdict::Agreed) | None => return,
            }
        }
    }
}

#[test]
fn seeded_inputs() {
    PACKETS.check(200);
    NEGOTIATION.check(2000);
}
