//! What a message costs in work requests, doorbells, copies and allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use selvedge_base::settings::Path::Rc;

use crate::fake::Fake;
use crate::pair::{LINK, Pair, bytes, whole};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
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

#[test]
fn a_small_send_is_one_inline_request_and_allocates_nothing() {
    let Some(fake) = Fake::lock() else { return };
    let (controls, mut pair) = (fake.controls, Pair::on(Rc, &fake.settings("fake_ib")));
    let counters = [&controls.requests, &controls.doorbells, &controls.inlined, &controls.signalled];
    let mut send_80 = || {
        counters.iter().for_each(|counter| counter.set(0));
        let mut allocations = 0;
        for _ in 0..80 {
            let before = ALLOCATIONS.get();
            assert!(pair.a.adapters.put(LINK, &whole(8), &[1; 8], &[]));
            pair.a.adapters.poll(&mut pair.a.frames);
            allocations += ALLOCATIONS.get() - before;
            pair.expect(&[vec![1; 8]]);
        }
        allocations
    };
    send_80();
    assert_eq!(send_80(), 0);
    assert_eq!(counters.map(|counter| counter.get()), [80, 80, 80, 10]);
}

#[test]
fn a_burst_shares_requests_and_doorbells() {
    let Some(fake) = Fake::lock() else { return };
    let mut pair = Pair::on(Rc, &fake.settings("fake_ib"));
    let counters = [&fake.controls.requests, &fake.controls.doorbells];
    counters.iter().for_each(|counter| counter.set(0));
    let payloads = vec![bytes(32, 0); 16 + 512];
    payloads.iter().for_each(|payload| pair.send(payload));
    pair.expect(&payloads);
    assert_eq!(counters.map(|counter| counter.get()), [16 + 4, 16 + 1]);
}

#[test]
fn a_large_message_is_not_copied() {
    let Some(fake) = Fake::lock() else { return };
    let (controls, mut pair) = (fake.controls, Pair::on(Rc, &fake.settings("fake_ib")));
    let (payload, regions): (&[u8], _) = (bytes(1 << 20, 0).leak(), controls.regions.get());
    [&controls.requests, &controls.bytes_copied, &controls.bytes_in_place].iter().for_each(|counter| counter.set(0));
    let handle = pair.offer(payload).unwrap();
    assert!(pair.pull(handle, payload.len()).unwrap() == payload);
    pair.a.adapters.conceal(LINK, handle);
    assert_eq!((controls.requests.get(), controls.bytes_copied.get()), (1, payload.len()));
    assert_eq!(controls.regions.get(), regions, "a registration outlived its transfer");
    pair.send(payload);
    assert_eq!(controls.bytes_in_place.get(), payload.len());
}
