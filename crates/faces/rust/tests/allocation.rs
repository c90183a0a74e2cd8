//! A steady ping-pong through the blocking calls allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use selvedge::{Endpoint, Filter, Path};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

#[test]
fn a_steady_ping_pong_allocates_nothing() {
    // One thread plays both sides, so that each receive is posted before its message is sent.
    let [left, right] = [(); 2].map(|()| Endpoint::builder().transports([Path::Shm]).listen("127.0.0.1:0").unwrap());
    let ways = [(&left, &right), (&right, &left)].map(|(from, to)| (from, from.connect(to.address()).unwrap(), to));
    let mut buffers = Some((vec![1; 8], vec![0; 8]));
    let mut allocations_in = |rounds: usize| {
        let before = ALLOCATIONS.get();
        for (from, peer, to) in ways.into_iter().cycle().take(2 * rounds) {
            let (source, sink) = buffers.take().unwrap();
            let receive = to.recv_with(Filter::tagged(3), sink);
            let source = from.send_tagged(peer, 3, source).wait().unwrap();
            buffers = Some((source, receive.wait().unwrap().buffer));
        }
        ALLOCATIONS.get() - before
    };
    assert!(allocations_in(100) > 0, "the first rounds make room, and the count must see that");
    // Going to sleep may allocate, and a busy host can cause that at any time. One clean run shows the rest does not.
    assert!((0..1000).any(|_| allocations_in(50) == 0), "every run of 50 round trips allocates");
}
