//! Two ends on a seeded network that loses, delays and duplicates, in virtual time.

use std::collections::BTreeMap;

use selvedge_packet::datagram::{Header, Micros, NotKept, Receiver, Recovery, Sender, Verdict, Watchdog};

struct Random(u64);

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % bound
    }
}

#[derive(Clone, Copy, Default)]
struct Faults {
    loss_percent: u64,
    duplicate_percent: u64,
    jitter: Micros,
    /// Nothing is delivered before this time.
    dark_until: Micros,
    /// The most packets that can be on the way to one end. Others are lost.
    queue: Option<usize>,
}

struct End {
    sender: Sender<u32>,
    receiver: Receiver,
    pushed: u32,
    received: u32,
    inbox: BTreeMap<(Micros, u64), (Header, Vec<u8>)>,
}

struct Outcome {
    time: Micros,
    data_packets: u32,
    acks: u32,
}

/// Sends `counts[n]` numbered packets from end `n`, and checks that each arrives once and in order.
fn run(seed: u64, window: usize, counts: [u32; 2], faults: Faults) -> Outcome {
    let mut random = Random(seed);
    // Every run crosses the point where the counters wrap.
    let first = u32::MAX - random.below(100) as u32;
    let mut ends = [(); 2].map(|()| End {
        sender: Sender::new(Recovery::Peer, window, first),
        receiver: Receiver::new(first),
        pushed: 0,
        received: 0,
        inbox: BTreeMap::new(),
    });
    let (mut outcome, mut order) = (Outcome { time: 0, data_packets: 0, acks: 0 }, 0);
    loop {
        let now = outcome.time;
        for side in 0..2 {
            let end = &mut ends[side];
            while let Some(entry) = end.inbox.first_entry().filter(|entry| entry.key().0 <= now) {
                let (header, payload) = entry.remove();
                end.sender.handle_packet(&header, &payload, now);
                let check = |payload: &[u8]| {
                    assert_eq!(payload, end.received.to_le_bytes(), "seed {seed}");
                    end.received += 1;
                };
                end.receiver.handle_packet(&header, &payload, now, check).unwrap();
            }
            while end.sender.poll_arrived().is_some() {}
            end.sender.handle_timeout(now);
            while end.pushed < counts[side] && end.sender.room() > 0 {
                end.sender.push(end.pushed);
                end.pushed += 1;
            }
            let mut out = Vec::new();
            while let Some((mut header, number)) = end.sender.poll_transmit(now) {
                end.receiver.stamp(&mut header);
                out.push((header, number.to_le_bytes().to_vec()));
                outcome.data_packets += 1;
            }
            if end.receiver.deadline().is_some_and(|deadline| deadline <= now) {
                let (header, arrived) = end.receiver.acknowledge();
                out.push((header, arrived.to_vec()));
                outcome.acks += 1;
            }
            let inbox = &mut ends[1 - side].inbox;
            for packet in out {
                for _ in 0..1 + u8::from(random.below(100) < faults.duplicate_percent) {
                    let full = faults.queue.is_some_and(|queue| inbox.len() >= queue);
                    if now >= faults.dark_until && !full && random.below(100) >= faults.loss_percent {
                        order += 1;
                        inbox.insert((now + 10 + random.below(faults.jitter + 1), order), packet.clone());
                    }
                }
            }
        }
        let events = |end: &End| [end.sender.deadline(), end.receiver.deadline(), end.inbox.keys().next().map(|k| k.0)];
        let Some(next) = ends.iter().flat_map(events).flatten().min() else { break };
        outcome.time = next.max(now + 1);
        assert!(outcome.time < 3_600_000_000, "seed {seed} does not end");
    }
    assert_eq!([ends[1].received, ends[0].received], counts, "seed {seed} stalled");
    assert!(ends.iter().all(|end| end.sender.is_empty()), "seed {seed} kept packets");
    outcome
}

#[test]
fn every_packet_arrives_once_and_in_order() {
    for seed in 0..300 {
        let mut random = Random(!seed);
        let faults = Faults {
            loss_percent: [0, 1, 5, 30][random.below(4) as usize],
            duplicate_percent: [0, 20][random.below(2) as usize],
            jitter: [0, 30, 5_000][random.below(3) as usize],
            ..Faults::default()
        };
        let window = [1, 2, 7, 64, 512][random.below(5) as usize];
        run(seed, window, [1 + random.below(700) as u32, random.below(2) as u32 * 300], faults);
    }
}

#[test]
fn a_clean_network_sees_no_copies_and_few_acknowledgements() {
    let outcome = run(1, 256, [10_000, 0], Faults::default());
    assert_eq!(outcome.data_packets, 10_000);
    assert!(outcome.acks <= 10_000 / 16, "{} acknowledgements", outcome.acks);
}

#[test]
fn only_lost_packets_are_sent_again() {
    let outcome = run(2, 256, [10_000, 0], Faults { loss_percent: 5, ..Faults::default() });
    assert!((10_300..10_900).contains(&outcome.data_packets), "{} packets", outcome.data_packets);
}

#[test]
fn the_window_shrinks_to_fit_a_short_queue() {
    let outcome = run(3, 512, [20_000, 0], Faults { queue: Some(20), ..Faults::default() });
    assert!(outcome.data_packets < 21_000, "{} packets", outcome.data_packets);
}

#[test]
fn an_outage_is_probed_sparingly_and_survived() {
    let outcome = run(4, 64, [100, 0], Faults { dark_until: 10_000_000, ..Faults::default() });
    assert!(outcome.data_packets < 100 + 32 + 40, "{} packets", outcome.data_packets);
    assert!(outcome.time < 11_000_000);
}

#[test]
fn a_reliable_device_may_reorder_and_refuse() {
    for seed in 0..100 {
        let mut random = Random(seed);
        let (mut sender, mut receiver) = (Sender::new(Recovery::Device, 32, u32::MAX), Receiver::new(u32::MAX));
        let (mut device, mut received, mut pushed, mut now) = (Vec::new(), Vec::new(), 0u8, 0);
        while pushed < 200 || !sender.is_empty() {
            while pushed < 200 && sender.room() > 0 {
                sender.push(pushed);
                pushed += 1;
            }
            while let Some((header, &mut number)) = sender.poll_transmit(now) {
                device.push((header, number));
            }
            if device.is_empty() {
                now = sender.deadline().expect("stalled");
                sender.handle_timeout(now);
                continue;
            }
            let (header, number) = device.swap_remove(random.below(device.len() as u64) as usize);
            if random.below(10) == 0 {
                sender.handle_refusal(header.sequence(), now);
                assert!(!sender.can_transmit(), "no pause after a refusal");
            } else {
                receiver.handle_packet(&header, &[number], now, |payload| received.push(payload[0])).unwrap();
                sender.handle_delivery(header.sequence());
            }
            while sender.poll_arrived().is_some() {}
        }
        assert!(received.into_iter().eq(0..200), "seed {seed}");
    }
}

#[test]
fn abandoned_packets_complete_the_stream_by_another_way() {
    let (mut sender, mut receiver, mut received) = (Sender::new(Recovery::Device, 8, 0), Receiver::new(0), Vec::new());
    (0..5u8).for_each(|number| sender.push(number));
    for _ in 0..3 {
        let (header, &mut number) = sender.poll_transmit(0).unwrap();
        if number != 0 {
            receiver.handle_packet(&header, &[number], 0, |payload| received.push(payload[0])).unwrap();
        }
    }
    sender.handle_delivery(1);
    let rest: Vec<_> = sender.abandon().into_iter().filter_map(|(header, number)| Some((header?, number))).collect();
    assert_eq!(rest.len(), 4);
    for (header, number) in rest {
        receiver.handle_packet(&header, &[number], 0, |payload| received.push(payload[0])).unwrap();
    }
    assert_eq!(received, [0, 1, 2, 3, 4]);
}

#[test]
fn a_packet_far_ahead_is_refused() {
    let mut sender = Sender::new(Recovery::Peer, 8, 1 << 20);
    sender.push(());
    let (header, ()) = sender.poll_transmit(0).unwrap();
    assert_eq!(Receiver::new(0).handle_packet(&header, &[], 0, |_| panic!("delivered")), Err(NotKept::TooFarAhead));
}

#[test]
fn silence_counts_only_while_the_peer_runs() {
    let mut watchdog = Watchdog::new(4_000);
    assert_eq!(watchdog.poll(0), Verdict::Wait);
    assert_eq!(watchdog.poll(1_000), Verdict::Ask);
    assert_eq!((watchdog.poll(1_000_000), watchdog.deadline()), (Verdict::Wait, None), "a stopped peer is not dead");
    let mut now = 1_000_000;
    loop {
        watchdog.handle_answer();
        if watchdog.poll(now) == Verdict::Silent {
            break;
        }
        now = watchdog.deadline().unwrap();
        assert_eq!(watchdog.poll(now), Verdict::Ask);
    }
    assert_eq!(now, 1_003_000);
    watchdog.reset();
    assert_eq!(watchdog.poll(now), Verdict::Wait);
}
