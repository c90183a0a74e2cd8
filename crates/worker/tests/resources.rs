//! What handshakes cost the whole process, in descriptors and threads.

mod support;

use std::net::TcpListener;
use std::sync::{Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use selvedge_base::system::process::descriptor_use;
use selvedge_wire::Incarnation;
use selvedge_worker::*;
use support::{Node, settings};

/// Gives a test the process to itself, with this limit on descriptors.
fn alone_with(descriptors: u64) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = selvedge_base::system::lock(&TURN);
    setrlimit(Resource::Nofile, Rlimit { current: Some(descriptors), ..getrlimit(Resource::Nofile) }).unwrap();
    turn
}

fn wait_until(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never holds, with {:?}", descriptor_use());
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn our_threads() -> usize {
    let names = std::fs::read_dir("/proc/self/task").unwrap().flatten().map(|task| task.path().join("comm"));
    names.filter(|name| std::fs::read_to_string(name).is_ok_and(|name| name.starts_with("selvedge"))).count()
}

#[test]
fn the_service_thread_ends_with_its_last_user_and_starts_again() {
    let _alone = alone_with(1024);
    for _ in 0..3 {
        let (near, far) = (Node::new(&settings(&[])), Node::new(&settings(&[])));
        near.reaches(near.peer(&far.address), &far);
        assert_eq!(our_threads(), 1);
        drop((near, far));
        wait_until(|| our_threads() == 0 && descriptor_use().held == 0);
    }
}

#[test]
fn peers_that_never_answer_neither_use_up_descriptors_nor_keep_others_out() {
    let _alone = alone_with(256);
    let settings = settings(&[("TRANSPORTS", "tcp"), ("CLOSE_TIMEOUT", "1ms")]);
    let (near, friend) = (Node::new(&settings), Node::new(&settings));
    // Its kernel takes the first calls, as that of a stopped process does, and ignores the rest.
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = mute.local_addr().unwrap();
    let before = descriptor_use().held;
    let peers = (0..300).map(|number| near.peer(&Address::full(Incarnation(number), socket.port(), &[socket.ip()])));
    let peers: Vec<_> = peers.collect();
    peers.iter().for_each(|&peer| near.enter().dial(peer));

    let sent = near.send(near.peer(&friend.address), 0, b"hello");
    let outcome = near.wait(|session| {
        assert!(descriptor_use().held <= descriptor_use().allowed);
        session.face().sent.remove(&sent)
    });
    assert_eq!(outcome, Ok(()));
    assert!(near.enter().face().down.is_empty());
    peers.iter().for_each(|&peer| near.enter().disconnect(peer));
    // The two ends of the link remain, and the event on which the wait may have slept.
    wait_until(|| descriptor_use().held <= before + 3);
}

#[test]
fn more_calls_than_permits_go_both_ways_at_once() {
    let _alone = alone_with(1024);
    for path in ["shm", "tcp"] {
        let nodes: Vec<_> = (0..16).map(|_| Node::new(&settings(&[("TRANSPORTS", path)]))).collect();
        let pairs = nodes.iter().flat_map(|from| nodes.iter().map(move |to| (from, to)));
        let sent: Vec<_> = pairs.map(|(from, to)| (from, from.send(from.peer(&to.address), 0, b"hello"))).collect();
        sent.into_iter().for_each(|(from, token)| assert_eq!(from.outcome(token), Ok(())));
    }
}

#[test]
fn a_request_whose_caller_has_left_holds_no_descriptor() {
    let _alone = alone_with(1024);
    for path in ["shm", "tcp"] {
        let settings = settings(&[("TRANSPORTS", path)]);
        let (node, (requests, incoming)) = (Node::new(&settings), mpsc::channel());
        let listener = Listener::open(&settings, ([127, 0, 0, 1], 0).into(), None, move |it| _ = requests.send(it));
        let (listener, before) = (listener.unwrap(), descriptor_use().held);
        let abandon = |_| {
            let peer = node.enter().connect(node.port, None, listener.socket_addr(), b"data").unwrap();
            let request: ConnectRequest = incoming.recv_timeout(settings.timeout(true)).unwrap();
            assert!(!request.is_abandoned());
            node.enter().disconnect(peer);
            request
        };
        let mut requests: Vec<_> = (0..20).map(abandon).collect();
        wait_until(|| descriptor_use().held == before && requests.iter().all(ConnectRequest::is_abandoned));

        let request = requests.pop().unwrap();
        assert_eq!(request.data(), b"data");
        let peer = node.enter().accept(node.port, request, &[]).unwrap();
        assert_eq!(node.wait(|session| session.face().down.remove(&peer)).0, Error::PeerDied);
    }
}
