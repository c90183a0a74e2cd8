//! What the Rust API adds to the engine: ownership, timeouts, waking, and peers. `selvedge test` covers the data.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use selvedge::{
    Address, AtomicOp, Builder, Endpoint, Error, Event, Filter, Key, Level, Options, Part, Path, Peer, Rights,
};

const PATIENCE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(5);
/// Above every path's rendezvous threshold.
const LARGE: usize = 3 << 20;

fn builder(path: Path) -> Builder {
    Endpoint::builder().transports([path]).timeout(PATIENCE)
}

/// Runs `test` with two linked endpoints and their names for each other, on each path.
fn on_each_path(test: impl Fn(Endpoint, Peer, Endpoint, Peer)) {
    for path in [Path::Shm, Path::Tcp] {
        let [left, right] = [(); 2].map(|()| builder(path).listen("127.0.0.1:0").unwrap());
        let to_right = left.connect(right.address()).unwrap();
        left.send(to_right, ()).wait().unwrap();
        let to_left = right.recv(()).wait().unwrap().header.from;
        assert_eq!(left.path(to_right), Some(path));
        assert!(path != Path::Tcp || left.peer_addr(to_right) == Some(right.socket_addr()));
        test(left, to_right, right, to_left);
    }
}

/// The least that any runtime does. It polls only when woken, and fails if no wake comes.
struct Task {
    waker: Waker,
    woken: Receiver<()>,
    polls: usize,
}

struct Alarm(SyncSender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

impl Task {
    fn new() -> Self {
        let (wake, woken) = sync_channel(1);
        Self { waker: Arc::new(Alarm(wake)).into(), woken, polls: 0 }
    }

    fn poll<F: Future + Unpin>(&mut self, future: &mut F) -> Poll<F::Output> {
        self.polls += 1;
        Pin::new(future).poll(&mut Context::from_waker(&self.waker))
    }

    /// Goes on with a future that was pending.
    fn resume<F: Future + Unpin>(&mut self, mut future: F) -> F::Output {
        loop {
            self.woken.recv_timeout(PATIENCE / 2).expect("the task was never woken");
            if let Poll::Ready(output) = self.poll(&mut future) {
                return output;
            }
        }
    }

    fn run<F: Future + Unpin>(&mut self, mut future: F) -> F::Output {
        match self.poll(&mut future) {
            Poll::Ready(output) => output,
            Poll::Pending => self.resume(future),
        }
    }
}

#[test]
fn a_receive_that_times_out_returns_its_buffer_and_takes_nothing() {
    on_each_path(|left, to_right, right, _| {
        let blocked = right.recv(vec![7; 4]).timeout(MOMENT).wait().unwrap_err();
        let awaited = Task::new().run(right.recv(vec![7; 4]).timeout(MOMENT)).unwrap_err();
        for failure in [blocked, awaited] {
            assert_eq!((failure.error, failure.buffer), (Error::TimedOut, Some(vec![7; 4])));
        }
        drop(right.recv(vec![0; 4]));
        left.send(to_right, "late").wait().unwrap();
        assert_eq!(right.recv(vec![0; 9]).wait().unwrap().into_bytes(), b"late");
    });
}

#[test]
fn the_endpoints_timeout_applies_to_every_kind_of_wait() {
    let endpoint = Endpoint::builder().timeout(MOMENT).listen("127.0.0.1:0").unwrap();
    assert_eq!(endpoint.recv(()).wait().unwrap_err().error, Error::TimedOut);
    assert_eq!(endpoint.next_event().wait(), Err(Error::TimedOut));
    assert_eq!(Task::new().run(endpoint.next_notice()), Err(Error::TimedOut));
}

#[test]
fn an_abandoned_send_keeps_its_buffer_until_it_has_left() {
    on_each_path(|left, to_right, right, _| {
        let bytes: Arc<[u8]> = vec![5; LARGE].into();
        drop(left.send(to_right, bytes.clone()));
        let failure = left.send(to_right, bytes.clone()).timeout(MOMENT).wait().unwrap_err();
        assert_eq!((failure.error, failure.buffer.is_none()), (Error::TimedOut, true));
        std::mem::forget(left.send(to_right, bytes.clone()));
        assert_eq!(Arc::strong_count(&bytes), 4);

        for _ in 0..3 {
            assert!(right.recv(vec![0; LARGE]).wait().unwrap().bytes() == &bytes[..]);
        }
        drop(left);
        assert_eq!(Arc::strong_count(&bytes), 2, "only the forgotten buffer is never freed");
        selvedge_test_kit::keep(vec![bytes]);
    });
}

#[test]
fn a_dropped_receive_or_read_never_lands_in_a_buffer_that_was_given_back() {
    on_each_path(|left, to_right, right, to_left| {
        let region = right.expose(vec![9; LARGE], Rights::READ).unwrap();
        let send = right.send(to_left, vec![9; LARGE]);
        left.probe(Filter::plain()).wait().unwrap();
        drop(left.recv(vec![0; LARGE]));
        let read = left.read(to_right, region.key(), 0, vec![0; LARGE]).timeout(Duration::ZERO).wait();
        assert!(read.map_or_else(|failure| failure.buffer.is_none(), |bytes| bytes == [9; LARGE]));
        // The allocator would hand out the dropped buffers again, if they had been freed.
        let successors = [vec![1u8; LARGE], vec![1; LARGE]];
        send.wait().unwrap();
        left.flush(to_right).wait().unwrap();
        assert!(successors.iter().all(|bytes| bytes[..] == [1; LARGE]));
    });
}

#[test]
fn what_a_flush_or_a_close_has_confirmed_outlives_its_sender() {
    const COUNT: u64 = 20_000;
    for (path, flushes) in [(Path::Shm, true), (Path::Shm, false), (Path::Tcp, true), (Path::Tcp, false)] {
        let receiver = builder(path).set("payload_budget", "256K").unwrap().open().unwrap();
        let sender = builder(path).open().unwrap();
        let peer = sender.connect(receiver.address()).unwrap();
        (0..COUNT).for_each(|n| drop(sender.send(peer, n.to_ne_bytes().repeat(16))));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                if flushes {
                    sender.flush(peer).wait().unwrap();
                    return drop(sender);
                }
                drop(sender.send(peer, vec![0; LARGE]));
                sender.close().unwrap();
            });
            for n in 0..COUNT {
                assert_eq!(receiver.recv(vec![0; 128]).wait().unwrap().buffer, n.to_ne_bytes().repeat(16));
            }
            assert!(flushes || receiver.recv(vec![0; LARGE]).wait().unwrap().header.len == LARGE);
        });
    }
}

#[test]
fn the_failure_of_a_dropped_operation_goes_to_one_flush_or_to_the_close() {
    on_each_path(|left, to_right, right, _| {
        let key = right.expose(vec![0; 8], Rights::WRITE).unwrap().key();
        let round_trip = || left.send_with(to_right, Options::new().level(Level::Delivery), ()).wait().unwrap();
        let flush = || left.flush(to_right).wait().map_err(Error::from);
        let refused = || left.write(to_right, key, 0, "x");

        drop(refused());
        assert_eq!([flush(), flush()], [Err(Error::WrongKey), Ok(())], "the flush was waiting");
        drop(refused());
        round_trip();
        assert_eq!([flush(), flush()], [Err(Error::WrongKey), Ok(())], "it failed after the drop");
        drop((refused(), round_trip()));
        assert_eq!([flush(), flush()], [Err(Error::WrongKey), Ok(())], "it failed before the drop");
        refused().wait().unwrap_err();
        assert_eq!(flush(), Ok(()), "its caller has heard");

        left.write_with(to_right, key, 0, Options::new().level(Level::Inject), "x").wait().unwrap();
        assert_eq!(left.close(), Err(Error::WrongKey));
    });
}

#[test]
fn a_close_that_cannot_deliver_fails() {
    on_each_path(|left, to_right, right, _| {
        drop(left.send(to_right, vec![0; LARGE]));
        assert!(matches!(left.clone().close(), Err(Error::Invalid(_))));
        right.close().unwrap();
        assert_eq!(left.close(), Err(Error::PeerClosed));
    });
    let receiver = builder(Path::Tcp).open().unwrap();
    let sender = builder(Path::Tcp).set("close_timeout", "50ms").unwrap().open().unwrap();
    drop(sender.send(sender.connect(receiver.address()).unwrap(), vec![0; LARGE]));
    assert_eq!(sender.close(), Err(Error::TimedOut));
}

#[test]
fn a_flood_is_never_refused() {
    on_each_path(|left, to_right, right, _| {
        let sends: Vec<_> = (0..5000u64).map(|n| left.send_tagged(to_right, n, vec![n as u8; 100])).collect();
        std::thread::scope(|scope| {
            scope.spawn(|| sends.into_iter().for_each(|send| drop(send.wait().unwrap())));
            for n in 0..5000 {
                let message = right.recv_with(Filter::tagged(0).ignore(!0), vec![0; 100]).wait().unwrap();
                assert_eq!((message.header.tag, message.bytes()), (n, &[n as u8; 100][..]));
            }
        });
    });
}

#[test]
fn a_peers_departure_is_an_error_and_an_event() {
    on_each_path(|left, to_right, right, to_left| {
        right.send_tagged(to_left, 1, "last words").wait().unwrap();
        let mut waiting = left.recv_with(Filter::tagged(2).from(to_right), vec![0; 3]);
        let mut task = Task::new();
        assert!(task.poll(&mut waiting).is_pending());
        let unmatched = left.send_with(to_right, Options::new().level(Level::Match), "unread");
        drop(right);

        let failure = task.resume(waiting).unwrap_err();
        assert_eq!((failure.error, failure.buffer), (Error::PeerClosed, Some(vec![0; 3])));
        assert!(unmatched.wait().unwrap_err().error.is_peer_failure());
        assert_eq!(left.next_event().wait(), Ok(Event::PeerUp(to_right)));
        assert_eq!(left.next_event().wait(), Ok(Event::PeerDown(to_right, Error::PeerClosed)));

        let from_it = Filter::tagged(1).from(to_right);
        assert_eq!(left.recv_with(from_it, vec![0; 64]).wait().unwrap().bytes(), b"last words");
        assert_eq!(left.recv_with(from_it, ()).wait().unwrap_err().error, Error::PeerClosed);
        assert_eq!(left.probe(from_it).wait(), Err(Error::PeerClosed));
        assert_eq!(left.send(to_right, ()).wait().unwrap_err().error, Error::PeerClosed);
    });
}

#[test]
fn a_reply_to_a_client_that_has_left_is_a_peer_failure() {
    on_each_path(|left, _, right, to_left| {
        drop(left);
        while !matches!(right.next_event().wait().unwrap(), Event::PeerDown(..)) {}
        assert!(right.send(to_left, "reply").wait().unwrap_err().error.is_peer_failure());
        assert!(right.recv_with(Filter::plain().from(to_left), ()).wait().unwrap_err().error.is_peer_failure());
    });
}

#[test]
fn every_sleeping_task_is_woken_and_an_idle_one_is_not() {
    on_each_path(|left, to_right, right, _| {
        let mut sleepers: Vec<_> = (0..20).map(|tag| (Task::new(), right.recv_tagged(tag, vec![0; 1]))).collect();
        sleepers.iter_mut().for_each(|(task, receive)| assert!(task.poll(receive).is_pending()));
        let (mut listener, mut active) = (Task::new(), right.next_active());
        assert!(listener.poll(&mut active).is_pending());

        left.send_active(to_right, 9, b"head", ()).wait().unwrap();
        assert_eq!(listener.resume(active).unwrap().header(), b"head");
        for (tag, (mut task, receive)) in sleepers.into_iter().enumerate() {
            left.send_tagged(to_right, tag as u64, vec![tag as u8]).wait().unwrap();
            assert_eq!(task.resume(receive).unwrap().buffer, [tag as u8]);
        }

        let mut idle = Task::new();
        assert_eq!(idle.run(right.next_notice().timeout(40 * MOMENT)), Err(Error::TimedOut));
        assert!(idle.polls < 20, "an idle task was polled {} times", idle.polls);
    });
}

#[test]
fn threads_share_an_endpoint() {
    on_each_path(|left, to_right, right, _| {
        let counter = right.expose(vec![0; 8], Rights::READ | Rights::WRITE).unwrap();
        let add = || left.fetch_atomic(to_right, counter.key(), 0, AtomicOp::Sum, 1u64);
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (0..100).for_each(|_| _ = add().wait().unwrap()));
                scope.spawn(|| (0..100).for_each(|_| _ = Task::new().run(add()).unwrap()));
            }
        });
        assert_eq!(counter.into_inner(), 400u64.to_ne_bytes());
    });
}

#[test]
fn a_region_is_closed_before_its_buffer_comes_back() {
    on_each_path(|left, to_right, right, _| {
        let region = right.expose(Part::new(vec![0; 8], 2..6).unwrap(), Rights::WRITE).unwrap();
        let key = region.key();
        left.write(to_right, key, 1, ("a", &b"bc"[..])).wait().unwrap();
        assert_eq!(region.read(1, 4), Err(Error::OutOfBounds));
        assert_eq!(region.into_inner().into_inner(), b"\0\0\0abc\0\0");
        assert_eq!(left.write(to_right, key, 0, "x").wait().unwrap_err().error, Error::WrongKey);
    });
}

#[test]
fn only_holders_of_the_key_connect_by_host_and_port() {
    let server = builder(Path::Tcp).key("warp").listen("localhost:0").unwrap();
    let at = format!("localhost:{}", server.socket_addr().port());
    let greet = |key: &'static str| {
        let client = builder(Path::Tcp).key(key).open().unwrap();
        let sent = client.send_with(client.connect(&at).unwrap(), Options::new().level(Level::Delivery), key).wait();
        sent.map_err(Error::from)
    };
    assert!(greet("weft").unwrap_err().is_peer_failure());
    greet("warp").unwrap();
    assert_eq!(server.recv(vec![0; 4]).wait().unwrap().buffer, b"warp");
}

#[test]
fn addresses_and_keys_come_back_from_every_form() {
    let endpoint = Endpoint::listen("127.0.0.1:0").unwrap();
    let (address, key) = (endpoint.address(), endpoint.expose(vec![0; 9], Rights::READ).unwrap().key());
    assert_eq!((address.to_string().parse(), key.to_string().parse()), (Ok(address), Ok(key)));
    assert_eq!((Address::from_bytes(&address.to_bytes()), Key::from_bytes(&key.to_bytes())), (Ok(address), Ok(key)));
    #[cfg(feature = "serde")]
    assert_eq!(serde_json::from_str(&serde_json::to_string(&(address, key)).unwrap()).ok(), Some((address, key)));
    assert!(!format!("{key:?}").contains(&key.to_string()[..16]), "Debug shows the secret");
}

#[test]
fn bad_input_is_refused() {
    let [one, other] = [(); 2].map(|()| Endpoint::listen("127.0.0.1:0").unwrap());
    let peer = one.connect(one.address()).unwrap();
    let key = one.expose(vec![0; 8], Rights::WRITE).unwrap().key();
    let errors = [
        other.send(peer, ()).wait().unwrap_err().error,
        one.connect("no port").unwrap_err(),
        one.connect("selvedge://12").unwrap_err(),
        "12/3".parse::<Key>().unwrap_err(),
        Part::new(vec![0; 2], 1..3).unwrap_err(),
        one.atomic(peer, key, 0, AtomicOp::BitOr, 1f32).wait().unwrap_err().error,
        one.atomic(peer, key, 0, AtomicOp::SwapIfEqual, 1u8).wait().unwrap_err().error,
    ];
    assert!(errors.iter().all(|error| matches!(error, Error::Invalid(_))), "{errors:?}");
    assert!(Endpoint::builder().set("transport", "tcp").unwrap_err().to_string().contains("SELVEDGE_TRANSPORTS"));
}

#[test]
fn the_longest_network_timeout_means_for_ever() {
    let [left, right] =
        [(); 2].map(|()| builder(Path::Tcp).network_timeout(Duration::MAX).listen("127.0.0.1:0").unwrap());
    left.send(left.connect(right.address()).unwrap(), "hello").wait().unwrap();
    assert_eq!(right.recv(vec![0; 5]).wait().unwrap().bytes(), b"hello");
}
