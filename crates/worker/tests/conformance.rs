//! What every path must do. A new one joins with a line at the end of this file.

mod support;

use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use selvedge_worker::*;
use support::{Node, Target, deadline, pattern, settings};

/// They lie on both sides of every path's thresholds, and of the sizes of its slots, rings and frames.
const LENGTHS: [usize; 16] =
    [0, 1, 32, 33, 512, 1024, 4096, 4097, 8257, 12 << 10, 65_537, 128 << 10, 262_145, 1 << 20, 2 << 20, (4 << 20) + 1];
const KEY: u64 = 7;

/// How two nodes are joined.
struct Way {
    path: Path,
    settings: Settings,
}

impl Way {
    fn node(&self) -> Node {
        Node::new(&self.settings)
    }

    /// Two nodes, or one twice, and the first one's name for the second.
    fn pair(&self) -> (Node, Node, PeerId) {
        let near = self.node();
        let far = if self.path == Path::Loopback { near.clone() } else { self.node() };
        let peer = near.peer(&far.address);
        (near, far, peer)
    }
}

fn level(level: Level) -> How {
    How { level, ..How::default() }
}

fn inject() -> How {
    How { copy: true, ..How::default() }
}

fn expected_messages_arrive_whole_on_this_path(way: Way) {
    let (near, far, peer) = way.pair();
    for (tag, len) in (0..).zip(LENGTHS) {
        let (receive, bytes) = (far.receive(tag, len), pattern(tag, len));
        let sent = near.send(peer, tag, &bytes);
        far.expect(receive, &bytes);
        assert_eq!(near.outcome(sent), Ok(()));
    }
    let used: Vec<_> = far.enter().stats().used().filter(|(_, traffic)| traffic.bytes_received > 0).collect();
    assert!(matches!(used[..], [(path, _)] if path == way.path), "{used:?}");
    assert!(way.settings.direct_copy || used[0].1.bytes_direct == 0);
}

fn later_messages_pass_unmatched_ones(way: Way) {
    let (near, far, peer) = way.pair();
    let sends: Vec<_> = (0..).zip(LENGTHS).map(|(tag, len)| near.send(peer, tag, &pattern(tag, len))).collect();
    for (tag, len) in LENGTHS.into_iter().enumerate().rev() {
        far.expect(far.receive(tag as u64, len), &pattern(tag as u64, len));
    }
    sends.into_iter().for_each(|sent| assert_eq!(near.outcome(sent), Ok(())));
    let usage = far.enter().usage();
    assert_eq!((usage.messages, usage.payload_bytes), (0, 0));
}

fn floods_in_both_directions_keep_their_order(way: Way) {
    const COUNT: u64 = 1500;
    let len = |number: u64| LENGTHS[(number * number % 23) as usize % 10];
    let (near, far, _) = way.pair();
    let flood = |from: &Node, to: &Node, stream: u64| {
        let peer = from.peer(&to.address);
        (0..COUNT).for_each(|number| _ = from.send_as(peer, stream, &pattern(number, len(number)), inject()));
        (0..COUNT)
            .for_each(|number| _ = from.expect(from.receive(1 - stream, len(number)), &pattern(number, len(number))));
    };
    thread::scope(|scope| {
        scope.spawn(|| flood(&near, &far, 0));
        flood(&far, &near, 1);
    });
}

fn a_short_vector_gets_the_start_of_a_message(way: Way) {
    let (near, far, peer) = way.pair();
    for len in [100, 70_000, 3 << 20] {
        let (parts, bytes) = ([Target::new(len / 3), Target::new(len / 2)], pattern(1, len));
        // SAFETY: targets are never freed.
        let buffer = unsafe { Buffer::vector(&parts.map(|part| Segment { start: part.0.cast(), len: part.0.len() })) };
        let (receive, sent) = (far.receive_into(Pattern::tagged(1, 0), buffer), near.send(peer, 1, &bytes));
        let received = far.received(receive);
        assert_eq!((received.result, received.len, received.full_len), (Err(Error::Truncated), len / 3 + len / 2, len));
        assert!(parts.map(Target::bytes).concat() == bytes[..received.len]);
        assert_eq!(near.outcome(sent), Ok(()));
    }
}

fn a_synchronous_send_waits_for_its_receive(way: Way) {
    let (near, far, peer) = way.pair();
    let synchronous = near.send_as(peer, 1, b"first", level(Level::Match));
    assert_eq!(near.outcome(near.send_as(peer, 2, b"second", level(Level::Delivery))), Ok(()));
    assert!(far.enter().peek(far.queue, Pattern::tagged(2, 0)).is_some());
    assert!(!near.enter().face().sent.contains_key(&synchronous));
    far.expect(far.receive(1, 5), b"first");
    assert_eq!(near.outcome(synchronous), Ok(()));
}

fn active_messages_bring_header_and_payload(way: Way) {
    let (near, far, peer) = way.pair();
    for (word, len) in (0..).zip(LENGTHS) {
        let (header, bytes) = (pattern(99, len.min(ACTIVE_HEADER_MAX)), pattern(word, len));
        let sent = near.post(|session, token| {
            session.send_active(peer, word, &header, bytes.clone().into(), How::default(), token)
        });
        let active = far.wait(|session| session.next_active());
        assert!(active.word == word && active.header() == header);
        if let Some(id) = active.pending {
            let target = Target::new(len);
            far.enter().receive_claimed(id, target.buffer(), u64::MAX).unwrap();
            far.expect((u64::MAX, target), &bytes);
        } else {
            assert!(active.payload() == bytes);
        }
        far.enter().recycle(active);
        assert_eq!(near.outcome(sent), Ok(()));
    }
}

fn register(node: &Node, len: usize) -> Target {
    let window = Target::new(len);
    let memory = vec![Extent::host(window.0.cast(), len)];
    let region = Region { memory, rights: Rights::READ | Rights::WRITE, ..Region::default() };
    // SAFETY: targets are never freed.
    unsafe { node.regions.register(KEY, region) }.unwrap();
    window
}

fn remote_access_needs_no_call_at_the_target(way: Way) {
    let (near, far, peer) = way.pair();
    register(&far, 5 << 20);
    for (data, len) in (0..).zip(LENGTHS) {
        let (remote, bytes, back) =
            (Remote { key: KEY, address: data, context: 0 }, pattern(data, len), Target::new(len));
        let notice = Some(data);
        let write = near.post(|it, token| it.write(peer, remote, bytes.clone().into(), notice, How::default(), token));
        let read = near.post(|it, token| it.read(peer, remote, back.buffer(), How::default(), token));
        assert_eq!((near.outcome(write), near.outcome(read)), (Ok(()), Ok(())));
        assert!(back.bytes() == bytes, "a read of {len} bytes did not see the write before it");
    }
    assert_eq!(far.enter().face().notices, Vec::from_iter(0..LENGTHS.len() as u64));
}

fn atomics_apply_in_order_and_a_flush_tells_of_a_refusal(way: Way) {
    let (near, far, peer) = way.pair();
    let window = register(&far, 8);
    let add = |address: u64, result: Option<Target>| {
        near.post(|session, token| {
            let (atomic, result) = (Atomic { op: AtomicOp::Sum, datatype: Datatype::U64 }, result.map(Target::buffer));
            let request = AtomicRequest { atomic, count: 1, operand: &3u64.to_ne_bytes(), compare: &[], result };
            session.atomic(peer, Remote { key: KEY, address, context: 0 }, request, How::default(), token)
        })
    };
    let (flush, fetched) = (|| near.outcome(near.post(|session, token| session.flush(peer, token))), Target::new(8));
    (0..500).for_each(|_| _ = add(0, None));
    assert_eq!((near.outcome(add(0, Some(fetched))), fetched.bytes()), (Ok(()), 1500u64.to_ne_bytes().into()));
    add(8, None);
    add(0, None);
    assert_eq!((flush(), flush()), (Err(Error::OutOfBounds), Ok(())));
    // ThreadSanitizer cannot see that the flush has come after the target's thread.
    let _session = far.enter();
    assert_eq!(window.bytes(), 1506u64.to_ne_bytes());
}

fn accepted_messages_leave_without_another_call(way: Way) {
    let (near, far, peer) = way.pair();
    let mut session = near.enter();
    for tag in 0..20 {
        let how = How { queue: true, ..inject() };
        assert_eq!(session.send(peer, Envelope::tagged(tag), pattern(tag, 100).into(), how, tag), Ok(Posted::Done));
    }
    drop(session);
    (0..20).for_each(|tag| _ = far.expect(far.receive(tag, 100), &pattern(tag, 100)));
}

/// The pauses vary around the time for which a waiter spins, so that messages come as it goes to sleep.
fn sleepers_on_one_worker_all_wake(way: Way) {
    const ROUNDS: u64 = 150;
    let (near, far, _) = way.pair();
    let play = |me: &Node, other: &Node, mine: u64, theirs: u64| {
        let peer = me.peer(&other.address);
        for round in 0..ROUNDS {
            thread::sleep(Duration::from_micros(round % 15 * 10));
            me.send_as(peer, mine, &round.to_ne_bytes(), inject());
            me.expect(me.receive(theirs, 8), &round.to_ne_bytes());
        }
    };
    thread::scope(|scope| {
        for (me, other, mine, theirs) in
            [(&near, &far, 0, 1), (&far, &near, 1, 0), (&near, &far, 2, 3), (&far, &near, 3, 2)]
        {
            scope.spawn(move || play(me, other, mine, theirs));
        }
    });
}

fn a_wait_set_becomes_readable_for_a_message(way: Way) {
    let (near, far, peer) = way.pair();
    let set = WaitSet::new().unwrap();
    set.add(&far.worker).unwrap();
    for tag in 0..20 {
        let (token, _) = far.receive(tag, 0);
        let mut unsent = Some(tag);
        loop {
            set.clear();
            let mut session = far.enter();
            session.progress();
            if session.face().received.remove(&token).is_some() {
                break;
            } else if session.arm(set.waker()) {
                unsent.take().map(|tag| near.send(peer, tag, &[]));
                assert!(set.wait(deadline()));
            }
        }
    }
}

fn simultaneous_calls_make_one_link_and_lose_nothing(way: Way) {
    for _ in 0..8 {
        let ((near, far, _), start) = (way.pair(), Barrier::new(2));
        let talk = |me: &Node, other: &Node| {
            let peer = me.peer(&other.address);
            start.wait();
            (0..10).for_each(|number| _ = me.send_as(peer, 0, &[number], inject()));
            for number in 0..10 {
                assert_eq!(me.expect(me.receive(0, 1), &[number]).source.unwrap().peer, peer);
            }
            assert!(me.enter().face().down.is_empty() && me.enter().usage().peers == 1);
        };
        thread::scope(|scope| {
            scope.spawn(|| talk(&near, &far));
            talk(&far, &near);
        });
    }
}

fn closing_sends_what_was_promised_and_fails_the_rest(way: Way) {
    const COUNT: u64 = 300;
    let (near, far, peer) = way.pair();
    let back = far.peer(&near.address);
    near.reaches(peer, &far);
    let unmatched = far.send_as(back, 0, b"never", level(Level::Match));
    let cancelled = near.send_as(peer, COUNT, b"kept", How { protocol: Protocol::Rendezvous, ..How::default() });
    (0..COUNT).for_each(|tag| _ = near.send_as(peer, tag, &pattern(tag, 2000), How { queue: true, ..inject() }));
    near.worker.close_port(near.port).unwrap();
    assert_eq!(near.outcome(cancelled), Err(Error::Cancelled));
    drop(near);

    assert_eq!(far.outcome(unmatched), Err(Error::PeerClosed));
    assert_eq!(far.wait(|session| session.face().down.remove(&back)).0, Error::PeerClosed);
    (0..COUNT).for_each(|tag| _ = far.expect(far.receive(tag, 2000), &pattern(tag, 2000)));
    assert_eq!(far.outcome(far.send(back, 0, b"late")), Err(Error::PeerClosed));
    assert_eq!(far.enter().usage().messages, 0);
}

fn connections_are_accepted_or_rejected_with_data(way: Way) {
    let (client, server, (requests, incoming)) = (way.node(), way.node(), mpsc::channel());
    let listener = Listener::open(&way.settings, ([127, 0, 0, 1], 0).into(), None, move |it| _ = requests.send(it));
    let (listener, longest) = (listener.unwrap(), pattern(0, CONNECT_DATA_MAX));
    let call = || {
        let peer = client.enter().connect(client.port, None, listener.socket_addr(), &longest).unwrap();
        let request = incoming.recv_timeout(way.settings.timeout(true)).unwrap();
        assert!(request.data() == longest);
        (peer, request)
    };
    let (refused, request) = call();
    request.reject(b"no");
    assert_eq!(client.wait(|session| session.face().down.remove(&refused)), (Error::Rejected, b"no".into()));

    let (peer, request) = call();
    let back = server.enter().accept(server.port, request, b"yes").unwrap();
    assert_eq!(client.wait(|session| session.face().up.remove(&peer)), b"yes");
    client.reaches(peer, &server);
    server.reaches(back, &client);
    client.enter().disconnect(peer);
    assert_eq!(server.wait(|session| session.face().down.remove(&back)).0, Error::PeerClosed);
}

macro_rules! cases {
    ($($case:ident)*) => {
        $(
            #[test]
            fn $case() {
                super::$case(way());
            }
        )*
    };
}

/// Runs the cases that need only one node, and any that are named.
macro_rules! on_any_path {
    ($name:ident, $path:ident, $settings:expr $(, $more:ident)*) => {
        mod $name {
            fn way() -> super::Way {
                super::Way { path: super::Path::$path, settings: super::settings(&$settings) }
            }

            cases! {
                expected_messages_arrive_whole_on_this_path
                later_messages_pass_unmatched_ones
                floods_in_both_directions_keep_their_order
                a_short_vector_gets_the_start_of_a_message
                a_synchronous_send_waits_for_its_receive
                active_messages_bring_header_and_payload
                remote_access_needs_no_call_at_the_target
                atomics_apply_in_order_and_a_flush_tells_of_a_refusal
                accepted_messages_leave_without_another_call
                sleepers_on_one_worker_all_wake
                a_wait_set_becomes_readable_for_a_message
                $($more)*
            }
        }
    };
}

macro_rules! between_two_nodes {
    ($name:ident, $path:ident, $settings:expr) => {
        on_any_path!(
            $name,
            $path,
            $settings,
            simultaneous_calls_make_one_link_and_lose_nothing,
            closing_sends_what_was_promised_and_fails_the_rest,
            connections_are_accepted_or_rejected_with_data
        );
    };
}

on_any_path!(itself, Loopback, []);
between_two_nodes!(shm, Shm, [("TRANSPORTS", "shm")]);
between_two_nodes!(shm_cramped, Shm, [("DIRECT_COPY", "off"), ("RING_SLOTS", "2"), ("SEND_QUEUE", "32")]);
between_two_nodes!(tcp, Tcp, [("TRANSPORTS", "tcp")]);
between_two_nodes!(
    tcp_announced,
    Tcp,
    [("TRANSPORTS", "tcp"), ("ZERO_COPY_THRESHOLD", "1"), ("RENDEZVOUS_THRESHOLD", "64")]
);
between_two_nodes!(udp, Udp, [("TRANSPORTS", "udp")]);
