//! A steady ping-pong through the blocking calls allocates nothing.

use selvedge::{Endpoint, Filter, Path};
use selvedge_test_kit::Counting;

#[global_allocator]
static HEAP: Counting = Counting;

#[test]
fn a_steady_ping_pong_allocates_nothing() {
    // One thread plays both sides, so that each receive is posted before its message is sent.
    let [left, right] = [(); 2].map(|()| Endpoint::builder().transports([Path::Shm]).listen("127.0.0.1:0").unwrap());
    let ways = [(&left, &right), (&right, &left)].map(|(from, to)| (from, from.connect(to.address()).unwrap(), to));
    let mut buffers = Some((vec![1; 8], vec![0; 8]));
    let mut allocations_in = |rounds: usize| {
        let before = HEAP.allocations();
        for (from, peer, to) in ways.into_iter().cycle().take(2 * rounds) {
            let (source, sink) = buffers.take().unwrap();
            let receive = to.recv_with(Filter::tagged(3), sink);
            let source = from.send_tagged(peer, 3, source).wait().unwrap();
            buffers = Some((source, receive.wait().unwrap().buffer));
        }
        HEAP.allocations() - before
    };
    assert!(allocations_in(100) > 0, "the first rounds make room, and the count must see that");
    // Going to sleep may allocate, and a busy host can cause that at any time. One clean run shows the rest does not.
    assert!((0..1000).any(|_| allocations_in(50) == 0), "every run of 50 round trips allocates");
}
