//! Callers without the secret get a clear refusal, and cost the port's real peers nothing.

mod support;

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use selvedge_wire::Incarnation;
use selvedge_worker::*;
use support::{Node, pattern, settings};

fn on_each_path(check: impl Fn(&Settings)) {
    ["shm", "tcp", "udp"].iter().for_each(|path| check(&settings(&[("TRANSPORTS", path)])));
}

/// Why a send to `address` fails.
fn refusal(caller: &Node, address: &Address) -> String {
    match caller.outcome(caller.send(caller.peer(address), 0, b"let me in")) {
        Err(error) if error.is_unreachable() => error.to_string(),
        other => panic!("a stranger's send ended with {other:?}"),
    }
}

fn assert_untouched(host: &Node) {
    let mut session = host.enter();
    assert!(session.face().up.is_empty() && session.usage() == Usage::default());
}

#[test]
fn only_the_full_address_opens_a_private_port() {
    on_each_path(|settings| {
        let host = Node::new(settings);
        let socket = host.address.socket_addr();
        let guess = Address::full(Incarnation(1), socket.port(), &[socket.ip()]);
        assert!(refusal(&Node::new(settings), &Address::plain(socket)).contains("full address"));
        assert!(refusal(&Node::new(settings), &host.address.public()).contains("full address"));
        assert!(refusal(&Node::new(settings), &guess).contains("another has its port"));
        assert_untouched(&host);
        let friend = Node::new(settings);
        friend.reaches(friend.peer(&host.address), &host);
    });
}

#[test]
fn only_the_key_opens_a_port_that_has_one() {
    on_each_path(|settings| {
        let node = |key: Option<&[u8]>| {
            Node::with(settings, PortOptions { admit_anyone: true, key: key.map(Vec::from), listen: None })
        };
        let host = node(Some(b"right"));
        let plain = Address::plain(host.address.socket_addr());
        for (key, address) in [(None, plain), (Some(&b"wrong"[..]), plain), (None, host.address)] {
            assert!(refusal(&node(key), &address).contains("different keys"));
        }
        assert_untouched(&host);
        let friend = node(Some(b"right"));
        friend.reaches(friend.peer(&plain), &host);
    });
}

#[test]
fn junk_is_turned_away_and_silence_keeps_nobody_out() {
    on_each_path(|settings| {
        let (host, friend) = (Node::new(settings), Node::new(settings));
        let call = || TcpStream::connect(host.address.socket_addr()).unwrap();
        for junk in [b"GET / HTTP/1.1\r\n\r\n".into(), b"SELVEDGE\xff".into(), pattern(0, 1000)] {
            let mut stream = call();
            stream.set_read_timeout(Some(settings.timeout(true))).unwrap();
            _ = stream.write_all(&junk);
            let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "{end:?}");
        }
        let _silent: Vec<_> = (0..100).map(|_| call()).collect();
        assert_untouched(&host);
        friend.reaches(friend.peer(&host.address), &host);
    });
}
