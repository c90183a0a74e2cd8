//! The caller's own memory, giving up, and the calls for async programs.

use std::io::ErrorKind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use memmap2::MmapMut;
use selvedge::*;

const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(20);

/// A server, a client, and the server as the client's peer.
fn on_each_path(test: impl Fn(&Endpoint, &Endpoint, Peer)) {
    for path in ["shm", "tcp"] {
        println!("on {path}");
        let open = || Endpoint::builder().set("TRANSPORTS", path).unwrap().timeout(PATIENCE).open().unwrap();
        let (server, client) = (open(), open());
        test(&server, &client, client.connect(server.address()).unwrap());
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

#[test]
fn every_kind_of_memory_is_used_where_it_lies() {
    on_each_path(|server, client, peer| {
        let bytes = pattern(MIB);
        fn pass<S: Sink>(ends: (&Endpoint, &Endpoint, Peer), source: impl Source, sink: S) -> S {
            let receive = ends.0.recv(sink);
            let send = ends.1.send(ends.2, source);
            (receive.wait().unwrap().buffer, send.wait().unwrap()).0
        }
        let ends = (server, client, peer);
        let room = BytesMut::zeroed(MIB);
        let (start, room) = (room.as_ptr(), pass(ends, Bytes::from(bytes.clone()), room));
        assert!(room == bytes && room.as_ptr() == start);
        let boxed = pass(ends, room, vec![0; MIB].into_boxed_slice());
        let mapping = pass(ends, boxed, MmapMut::map_anon(MIB).unwrap());
        let words = pass(ends, mapping.make_read_only().unwrap(), Elements(vec![0u32; MIB / 4]));
        assert_eq!(words.0[1].to_ne_bytes(), bytes[4..8]);

        let mut tensor = vec![0u8; MIB];
        let (start, alive) = (tensor.as_mut_ptr(), Arc::new(()));
        // SAFETY: the owner has the vector.
        let memory = unsafe { Memory::from_raw_parts(start, MIB, (tensor, alive.clone())) }.unwrap();
        let memory = pass(ends, words, memory);
        assert!(memory.to_vec().unwrap() == bytes && Arc::strong_count(&alive) == 2);
        drop(memory);
        assert_eq!(Arc::strong_count(&alive), 1);
        // SAFETY: it is refused.
        assert!(unsafe { Memory::from_raw_parts(std::ptr::null_mut(), 1, ()) }.is_err());
    });
}

#[test]
fn pages_are_scattered_at_both_ends_of_a_batch() {
    on_each_path(|server, client, peer| {
        let far = server.expose(pattern(3000), Rights::READ | Rights::WRITE).unwrap();
        let near = client.allocate(3000, Rights::NONE).unwrap();
        let ranges = [far.key().range(2000, 500), far.key().range(0, 1000)];
        client.read_batch(peer, ranges, near.parts([1000..2000, 0..500]).unwrap()).wait().unwrap();
        let all = pattern(3000);
        assert!(near.read(0, 2000).unwrap() == [&all[500..1000], &[0; 500], &all[2000..2500], &all[..500]].concat());
        client.write(peer, far.key(), 2900, near.part(0..100).unwrap()).wait().unwrap();
        assert_eq!(far.into_inner()[2900..], all[500..600]);
        assert!(near.parts([0..1, 2999..3001]).is_err());
    });
}

#[test]
fn a_dropped_send_keeps_the_memory_of_its_dropped_region() {
    on_each_path(|server, client, peer| {
        let region = client.allocate(4 * MIB, Rights::READ | Rights::WRITE).unwrap();
        region.write(0, &pattern(4 * MIB)).unwrap();
        drop(client.send(peer, region.part(0..4 * MIB).unwrap()));
        drop(region);
        assert!(server.recv(vec![0; 4 * MIB]).wait().unwrap().buffer == pattern(4 * MIB));
        client.flush(peer).wait().unwrap();
    });
}

#[test]
fn shards_are_in_flight_together_and_the_last_gives_the_whole() {
    on_each_path(|server, client, peer| {
        let region = server.expose(pattern(MIB), Rights::READ).unwrap();
        let read = |shard: Shard<_>| client.read(peer, region.key(), shard.range().start, shard);
        let reads: Vec<_> = Shard::new(vec![0; MIB]).chunks(100_000).map(read).collect();
        let mut shards: Vec<_> = reads.into_iter().map(|read| read.wait().unwrap()).collect();
        assert_eq!(shards[10].bytes().unwrap(), &pattern(MIB)[1_000_000..]);
        let early = shards.remove(0).into_whole().unwrap_err();
        assert!(Shard::join(shards.into_iter().chain([early])) == Some(pattern(MIB)));
    });
}

#[test]
fn a_timeout_or_an_abort_gives_the_buffer_back_and_the_link_goes_on() {
    on_each_path(|server, client, peer| {
        let failure =
            client.send_tagged(peer, 1, pattern(8 * MIB)).into_owned().abort_after(MOMENT).wait().unwrap_err();
        assert!(failure.error == Error::TimedOut && failure.buffer == Some(pattern(8 * MIB)));
        let failure = client.send_tagged(peer, 1, pattern(8 * MIB)).abort().unwrap_err();
        assert!(failure.error == Error::Cancelled && failure.buffer.is_some());

        let region = server.expose(vec![7; 64 * MIB], Rights::READ).unwrap();
        let ranges = (0..1024).map(|page| region.key().range(page << 16, 1 << 16));
        let kept = client.read_batch(peer, ranges, vec![0; 64 * MIB]).abort().unwrap_or_else(|it| it.buffer.unwrap());
        let then = kept.clone();
        assert_eq!(client.read(peer, region.key(), 0, vec![0; MIB]).wait().unwrap()[0], 7);
        client.flush(peer).wait().unwrap();
        assert!(kept == then, "bytes landed after the abort");

        let send = client.send_tagged(peer, 2, pattern(64 * MIB));
        server.probe(Filter::tagged(2)).wait().unwrap();
        let outcome = server.recv_tagged(2, vec![0; 64 * MIB]).abort();
        assert!(outcome.map_or_else(|it| it.buffer, |it| Some(it.buffer)).is_some());
        assert!(send.wait().map_or_else(|it| it.error != Error::TimedOut, |_| true));
        client.send(peer, "after").wait().unwrap();
        assert_eq!(server.recv(vec![0; 8]).wait().unwrap().bytes(), b"after");
    });
}

#[test]
fn slices_are_borrowed_only_for_their_call() {
    on_each_path(|server, client, peer| {
        let (calls, bytes, mut room) = (client.blocking(), pattern(MIB), vec![0; MIB]);
        let region = server.expose(vec![0; MIB], Rights::READ | Rights::WRITE).unwrap();
        calls.write(peer, region.key(), 0, &bytes).unwrap();
        calls.read_batch(peer, [region.key().range(1, 9), region.key().range(0, 1)], &mut room[..10]).unwrap();
        assert_eq!(room[..11], [2, 3, 4, 5, 6, 7, 8, 9, 10, 1, 0]);
        let waits = Options::new().protocol(Protocol::Rendezvous);
        assert_eq!(calls.timeout(MOMENT).send_with(peer, waits, &bytes), Err(Error::TimedOut));
        assert_eq!(calls.timeout(MOMENT).recv(&mut room), Err(Error::TimedOut));
    });
}

#[test]
fn a_peer_that_is_cut_off_holds_nothing_up() {
    on_each_path(|server, client, peer| {
        client.write(peer, server.expose(vec![0], Rights::WRITE).unwrap().key(), 0, ()).wait().ok();
        let (send, receive) = (client.send(peer, pattern(8 * MIB)), client.recv_with(Filter::plain().from(peer), ()));
        client.disconnect(peer);
        let failure = send.timeout(Duration::ZERO).wait().unwrap_err();
        assert!(failure.error == Error::Cancelled && failure.buffer.is_some());
        assert_eq!(receive.timeout(Duration::ZERO).wait().unwrap_err().error, Error::Cancelled);
        while !matches!(server.next_event().wait().unwrap(), Event::PeerDown(_, Error::PeerClosed)) {}
    });
}

#[test]
fn calls_get_their_own_replies_whatever_else_is_received() {
    on_each_path(|server, client, peer| {
        let mut wildcard = client.recv_with(Filter::tagged(0).ignore(!0), vec![0; 8]);
        let late = client.call(peer, 5, "late", vec![0; 8]);
        server.probe(Filter::tagged(5)).wait().unwrap(); // or the timeout could withdraw the request
        let given_up = late.timeout(MOMENT).wait().unwrap_err();
        assert_eq!((given_up.error, given_up.buffer), (Error::TimedOut, Some(("late", vec![0; 8]))));
        let calls = ["one", "two"].map(|word| client.call(peer, 5, word, vec![0; 8]));
        let requests = [(); 3].map(|()| server.recv_tagged(5, vec![0; 8]).wait().unwrap());
        server.reply(&requests[0].header, pattern(8 * MIB)).wait().unwrap();
        for request in requests[1..].iter().rev() {
            server.reply(&request.header, request.bytes().to_ascii_uppercase()).wait().unwrap();
        }
        assert_eq!(calls.map(|call| call.wait().unwrap().1.into_bytes()), [b"ONE", b"TWO"]);
        assert!(!wildcard.is_done(MOMENT));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn operations_and_streams_go_to_other_tasks() {
    let (server, client) = (Endpoint::open().unwrap(), Endpoint::open().unwrap());
    let (peer, mut events) = (client.connect(server.address()).unwrap(), server.events());
    let sends = [3, 2 * MIB, MIB].map(|len| tokio::spawn(client.send(peer, pattern(len)).into_owned()));
    let Some(Ok(Event::PeerUp(from))) = events.next().await else { panic!("the first event is another") };
    assert_eq!(server.connect(client.address()), Ok(from)); // so that it remembers why the client has gone
    let mut messages = server.messages(Filter::plain().from(from), MIB);
    let lengths = tokio::spawn(async move {
        let mut lengths = Vec::new();
        while let Some(message) = messages.next().await {
            lengths.push(message.map(|it| it.buffer.len()));
        }
        lengths
    });
    let call = tokio::spawn(server.call(from, 1, "unanswered", ()));
    for send in sends {
        send.await.unwrap().unwrap();
    }
    drop(client);
    assert_eq!(lengths.await.unwrap(), [Ok(3), Err(Error::Truncated), Ok(MIB), Err(Error::PeerClosed)]);
    assert_eq!(std::io::Error::from(call.await.unwrap().unwrap_err()).kind(), ErrorKind::ConnectionAborted);
}

/// A runtime that has shut down may panic in its wakers, which run inside other threads' calls.
#[test]
fn a_waker_that_panics_harms_no_operation() {
    struct Gone(AtomicBool);
    impl Wake for Gone {
        fn wake(self: Arc<Self>) {
            assert!(!self.0.load(SeqCst), "the runtime has gone");
        }
    }
    on_each_path(|server, client, peer| {
        let runtime = Arc::new(Gone(false.into()));
        let (waker, mut sleeper) = (Waker::from(runtime.clone()), server.recv(vec![0; 8]));
        // The second poll comes late enough to put the task to sleep.
        for _ in 0..2 {
            assert!(Pin::new(&mut sleeper).poll(&mut Context::from_waker(&waker)).is_pending());
            std::thread::sleep(MOMENT);
        }
        runtime.0.store(true, SeqCst);
        let second = server.recv(vec![0; MIB]);
        let sends = [client.send(peer, pattern(8)), client.send(peer, pattern(MIB))];
        assert!(second.wait().unwrap().buffer == pattern(MIB));
        assert_eq!(sleeper.wait().unwrap().buffer, pattern(8));
        assert!(sends.into_iter().all(|send| send.wait().is_ok()));
    });
}
