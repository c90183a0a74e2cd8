//! Whatever a caller sends, the parser takes one message or refuses, and nobody gets in without the secret.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rustix::net::{Shutdown, shutdown};
use selvedge_base::settings::{Paths, Settings};
use selvedge_test_kit::Harness;
use selvedge_wire::{Address, Incarnation};

use super::accept::{Acceptor, Nobody};
use super::message::{ADDRESSES_MAX, CONNECT_DATA_MAX, Header, Message, Refusal, Step, Stop};
use super::{Handshake, LocalPort, candidates};
use crate::striping::pairs;
use crate::{Interface, Socket};

pub const HANDSHAKE: Harness = Harness { run, samples };
/// Two of the longest messages fit, and a socket takes it at once.
const STREAM_MAX: usize = 8192;

fn at_once<T>(future: impl Future<Output = T>) -> T {
    let Poll::Ready(value) = pin!(future).poll(&mut Context::from_waker(Waker::noop())) else { panic!("it waits") };
    value
}

fn everything_on(socket: &Socket) -> Vec<u8> {
    let mut bytes = vec![0; STREAM_MAX];
    let len = socket.receive(&mut bytes).unwrap_or(0);
    bytes[..len].into()
}

/// Parses a stream that ends after `bytes`, and returns what was left unread too.
pub(super) fn parse(bytes: &[u8]) -> (Result<Message, Stop>, Vec<u8>) {
    let [near, far] = Socket::pair();
    assert_eq!(near.send(bytes), Ok(bytes.len()));
    drop(near);
    (at_once(Message::receive(&far, Step::Commit)), everything_on(&far))
}

fn port(number: u8, ips: &[&str]) -> Arc<LocalPort> {
    let interfaces: Vec<_> = ips.iter().zip(2..).map(|(ip, index)| Interface::example(ip, 24, index)).collect();
    let (incarnation, ips) =
        (Incarnation(u128::from_le_bytes([number; 16])), Vec::from_iter(interfaces.iter().map(|it| it.ip)));
    Arc::new(LocalPort {
        settings: Settings::default(),
        paths: Paths::ALL,
        incarnation,
        identity: incarnation.identity(),
        address: Address::full(incarnation, 7, &ips),
        ips,
        key: b"key".into(),
        admits_anyone: false,
        flags: Header::EVERYWHERE | Header::INVITED,
        interfaces,
        permits: Arc::default(),
        claimed: Default::default(),
        id: Default::default(),
        is_closing: false.into(),
        _resume_listener: None,
    })
}

fn samples() -> Vec<Vec<u8>> {
    let peers = [port(2, &["10.0.0.2", "10.0.1.2", "10.5.0.2"]), port(3, &["fe80::2", "fd00::2", "10.0.1.1"])];
    let says = |peer: &Arc<LocalPort>, step| peer.introduction(step, b"data").encode();
    let streams = |peer| [says(peer, Step::Commit), [says(peer, Step::Hello), says(peer, Step::Commit)].concat()];
    peers.iter().flat_map(streams).chain([says(&peers[0], Step::Refusal)]).collect()
}

fn run(bytes: &[u8]) {
    let (bytes, port) = (&bytes[..bytes.len().min(STREAM_MAX)], port(1, &["10.0.0.1", "10.0.1.1", "fe80::1"]));
    call_without_secret(&port, bytes);
    match parse(bytes) {
        (Ok(message), rest) => {
            assert!(message.data.len() <= CONNECT_DATA_MAX && message.adverts.len() <= ADDRESSES_MAX);
            // A proof is checked against the encoding, so a byte that this lost could be changed on the way.
            assert_eq!([message.encode(), rest].concat(), bytes);
            believe(&port, message);
        }
        (Err(Stop::Refusing(refusal)), _) => assert!(matches!(refusal, Refusal::Stranger | Refusal::Version)),
        (Err(Stop::Refused(_, data)), _) => assert!(data.len() <= CONNECT_DATA_MAX),
        (Err(stop), rest) => assert!(matches!(stop, Stop::Socket(_)) && rest.is_empty()),
    }
}

/// The caller says everything before it has seen the challenge.
fn call_without_secret(port: &Arc<LocalPort>, bytes: &[u8]) {
    let [near, far] = Socket::pair();
    assert_eq!(near.send(bytes), Ok(bytes.len()));
    shutdown(&near, Shutdown::Write).unwrap();
    let Ok(hello) = at_once(Message::receive(&far, Step::Hello)) else { return };
    let acceptor = Acceptor { port: port.clone(), local: false, admit: Arc::new(Nobody) };
    assert!(at_once(acceptor.challenge(&far, hello.header)).is_err(), "a stranger was admitted");
    let secret = port.incarnation.0.to_le_bytes();
    assert!(everything_on(&near).windows(secret.len()).all(|told| told != secret), "a stranger was told the secret");
}

/// Uses a message as if its proof held, up to the choice of where to call its sender.
fn believe(port: &LocalPort, message: Message) {
    let ends = (SocketAddr::new(port.ips[0], 7), SocketAddr::from(([10, 0, 0, 2], 40_000)));
    let [socket, _] = Socket::pair();
    let Ok(Handshake { info, adverts, .. }) = Handshake::conclude(port, socket, message, None, ends) else { return };
    assert!(info.address.incarnation().is_none());
    let is_named = |ip: IpAddr| ip == ends.1.ip() || adverts.iter().any(|advert| advert.ip == ip);
    assert!(info.candidates.iter().all(|it| is_named(it.ip()) && it.port() == info.address.port()));
    assert!(info.aliases.iter().all(|it| !port.is_local(it.ip())), "a remote peer took one of our addresses");
    for candidate in candidates::arrange(&info.candidates, true, &port.interfaces, &port.settings) {
        assert!(is_named(candidate.address.ip()) || candidate.address.ip().is_loopback());
    }
    let pairs = pairs::choose(&port.interfaces, &adverts, (ends.0.ip(), ends.1.ip()), |_| None);
    assert!(pairs.iter().all(|pair| port.ips.contains(&pair.ends.0) && is_named(pair.ends.1)));
}

#[test]
fn seeded_inputs() {
    HANDSHAKE.check(2000);
}
