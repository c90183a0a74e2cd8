//! What a caller sees while a link is being made.

mod support;

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Duration;

use selvedge_worker::*;
use support::{Node, settings};

#[test]
fn a_link_is_not_up_while_its_path_is_being_agreed() {
    let settings = settings(&[("TRANSPORTS", "udp")]);
    let (near, far) = (Node::new(&settings), Node::new(&settings));
    let peer = near.peer(&far.address);
    // The service thread finishes the handshake, but only the worker can agree on a path.
    let held = far.enter();
    near.enter().dial(peer);
    let soon = std::time::Instant::now() + Duration::from_millis(300);
    assert_eq!(near.worker.block_on(Some(soon), |session| session.peer_limits(peer)), Err(Error::TimedOut));
    drop(held);
    near.reaches(peer, &far);
    assert_eq!(near.enter().peer_info(peer).unwrap().path, Path::Udp);
}

#[test]
fn a_handshake_that_is_cut_short_is_tried_again() {
    let settings = settings(&[("TRANSPORTS", "tcp")]);
    let (near, far) = (Node::new(&settings), Node::new(&settings));
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let (socket, target) = (relay.local_addr().unwrap(), far.address.socket_addr());
    std::thread::spawn(move || {
        let caller = relay.incoming().nth(8).unwrap().unwrap();
        let callee = TcpStream::connect(target).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &caller, &mut &callee));
            _ = std::io::copy(&mut &callee, &mut &caller);
        });
    });
    let peer = near.peer(&Address::full(far.address.incarnation().unwrap(), socket.port(), &[socket.ip()]));
    near.reaches(peer, &far);
    assert_eq!(near.enter().peer_info(peer).unwrap().candidates, [socket, target]);
}

#[test]
fn a_commit_that_comes_after_its_caller_has_called_again_ends_no_link() {
    let settings = settings(&[("TRANSPORTS", "tcp")]);
    let mut nodes = [Node::new(&settings), Node::new(&settings)];
    // The callee is not the one that sees to it that they have one link.
    nodes.sort_by_key(|node| node.address.identity());
    let ([near, far], relay) = (nodes, TcpListener::bind("127.0.0.1:0").unwrap());
    let (socket, target) = (relay.local_addr().unwrap(), far.address.socket_addr());
    let read_message = |mut from: &TcpStream| {
        let mut bytes = vec![0; 1 << 16];
        let len = from.read(&mut bytes).unwrap();
        bytes[..len].to_vec()
    };
    let (hold, held) = mpsc::channel();
    std::thread::spawn(move || {
        let (mut caller, mut callee) = (relay.accept().unwrap().0, TcpStream::connect(target).unwrap());
        callee.write_all(&read_message(&caller)).unwrap();
        caller.write_all(&read_message(&callee)).unwrap();
        hold.send((callee, read_message(&caller))).unwrap();
        drop(caller);
        let (caller, callee) = (relay.accept().unwrap().0, TcpStream::connect(target).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &caller, &mut &callee));
            _ = std::io::copy(&mut &callee, &mut &caller);
        });
    });
    let peer = near.peer(&Address::full(far.address.incarnation().unwrap(), socket.port(), &[socket.ip()]));
    near.reaches(peer, &far);
    let (mut callee, commit) = held.recv().unwrap();
    callee.write_all(&commit).unwrap();
    assert!(!read_message(&callee).is_empty(), "the commit came too late to be answered");
    assert!(read_message(&callee).is_empty(), "the callee took the socket for a rail");
    near.reaches(peer, &far);
    assert!(far.enter().face().down.is_empty());
}

#[test]
fn the_error_tells_a_successor_from_a_refusal_and_from_no_answer() {
    let mut settings = settings(&[]);
    settings.network_timeout = Some(Duration::from_secs(2));
    let (near, far) = (Node::new(&settings), Node::new(&settings));
    let rude = TcpListener::bind("127.0.0.1:0").unwrap();
    let sockets = [far.address.socket_addr(), ([127, 0, 0, 1], 1).into(), rude.local_addr().unwrap()];
    std::thread::spawn(move || rude.incoming().for_each(drop));
    let sent = sockets.map(|socket| {
        let address = Address::full(selvedge_wire::Incarnation(socket.port().into()), socket.port(), &[socket.ip()]);
        near.send(near.peer(&address), 0, b"hello")
    });
    let errors = sent.map(|token| near.outcome(token).unwrap_err());
    assert!(matches!(errors, [Error::PeerReplaced, Error::NobodyListens, Error::NoAnswer(_)]), "{errors:?}");
}

#[test]
fn each_connection_has_a_client_address_of_its_own() {
    for path in ["shm", "tcp"] {
        let settings = settings(&[("TRANSPORTS", path)]);
        let (client, server, (requests, incoming)) = (Node::new(&settings), Node::new(&settings), mpsc::channel());
        let listener = Listener::open(&settings, ([127, 0, 0, 1], 0).into(), None, move |it| _ = requests.send(it));
        let listener = listener.unwrap();
        let connect = |from: Option<SocketAddr>| {
            let peer = client.enter().connect(client.port, from, listener.socket_addr(), &[]).unwrap();
            let request = incoming.recv_timeout(settings.timeout(true)).unwrap();
            let ((ours, theirs), mut session) = (request.ends(), server.enter());
            let back = session.accept(server.port, request, &[]).unwrap();
            assert_eq!((session.connection_ends(back), ours), (Some((ours, theirs)), listener.socket_addr()));
            drop(session);
            assert_eq!(client.wait(|session| session.connection_ends(peer)), (theirs, ours));
            theirs
        };
        assert_eq!((0..20).map(|_| connect(None)).collect::<HashSet<_>>().len(), 20);
        let source = SocketAddr::from(([127, 0, 0, 9], 0));
        assert_eq!(connect(Some(source)).ip(), source.ip());
        let exact = TcpListener::bind(source).unwrap().local_addr().unwrap();
        assert_eq!(connect(Some(exact)), exact);
        let taken = client.enter().connect(client.port, Some(listener.socket_addr()), listener.socket_addr(), &[]);
        assert!(matches!(taken, Err(Error::System(..))), "{taken:?}");
    }
}
