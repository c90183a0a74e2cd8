//! What a message costs in work requests, doorbells, copies and allocations.

use selvedge_base::settings::Path::{Mlx5, Rc};
use selvedge_base::settings::Settings;
use selvedge_domain::{Registration, Rights};
use selvedge_test_kit::{Counting, keep};
use selvedge_wire::Head;

use crate::card::SoftCard;
use crate::pair::{ACCESS, LINK, Pair, bytes, extent, whole};
use crate::transfers::Published;

#[global_allocator]
static HEAP: Counting = Counting;

#[test]
fn a_small_send_is_one_inline_request_and_allocates_nothing() {
    let Some(card) = SoftCard::start() else { return };
    for path in [Rc, Mlx5] {
        let (controls, mut pair) = (card.controls, Pair::on(path, &card.settings("soft_ib")));
        let counters = [&controls.requests, &controls.doorbells, &controls.inlined, &controls.signalled];
        let mut send_80 = || {
            counters.iter().for_each(|counter| counter.set(0));
            let mut allocations = 0;
            for _ in 0..80 {
                let before = HEAP.allocations();
                assert!(pair.put(&[1; 8]));
                pair.a.adapters.poll(&mut pair.a.frames);
                allocations += HEAP.allocations() - before;
                pair.expect(&[vec![1; 8]]);
                pair.turn();
                pair.send(&[]);
                pair.expect(&[vec![]]);
                pair.turn();
            }
            card.run();
            allocations
        };
        send_80();
        assert_eq!(send_80(), 0);
        assert_eq!(counters.map(|counter| counter.get()), [160, 160, 80 + 80, 20], "with an answer to each");
    }
}

#[test]
fn eight_bytes_with_a_tag_and_data_are_sent_as_at_most_32() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &card.settings("soft_ib"));
    card.controls.bytes_sent.take();
    assert!(pair.a.adapters.put(LINK, &Head { id: u32::MAX, words: [u64::MAX; 2], ..whole(8) }, &[1; 8]));
    pair.a.adapters.dispatch(LINK);
    pair.expect(&[vec![1; 8]]);
    card.run();
    assert_eq!(card.controls.bytes_sent.get(), 32);
}

#[test]
fn a_sender_never_finds_the_receiver_without_a_buffer() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &Settings { rdma_queue_depth: 16, ..card.settings("soft_ib") });
    let (payload, regions) = (bytes(8000, 0), card.controls.regions.get());
    card.controls.stalls.take();
    for _ in 0..8 {
        pair.b.stopped = true;
        let mut moves = |_: &_| {
            card.run();
            pair.put(&payload) | pair.step()
        };
        let sent = (0..).take_while(&mut moves).count();
        pair.b.stopped = false;
        while pair.step() {
            card.run();
        }
        assert!(sent > 200);
    }
    assert_eq!(card.controls.stalls.get(), 0);
    assert!(card.controls.regions.get() > regions + 4, "the receive queue has not grown");
}

#[test]
fn a_burst_shares_requests_and_doorbells() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &card.settings("soft_ib"));
    let counters = [&card.controls.requests, &card.controls.doorbells];
    counters.iter().for_each(|counter| counter.set(0));
    let payloads = vec![bytes(60, 0); 16 + 512];
    for payload in &payloads {
        assert!(pair.put(payload));
        card.run();
    }
    pair.expect(&payloads);
    card.run();
    assert_eq!(counters.map(|counter| counter.get()), [16 + 4 + 1, 16 + 1 + 1], "with one for the window");
}

#[test]
fn a_batch_of_pages_has_one_doorbell_and_a_warm_one_registers_nothing() {
    let Some(card) = SoftCard::start() else { return };
    let (controls, mut pair) = (card.controls, Pair::on(Rc, &card.settings("soft_ib")));
    let (region, local) = (Published::new(&mut pair, 200 << 13, Rights::READ), extent(keep(vec![0; 200 << 13])));
    let (handle, mut rest) = (Registration::new(vec![local]), local);
    let pages: Vec<_> = (0..200).map(|page| region.span(rest.take(1 << 13).take(1 << 12), page << 13)).collect();
    let mut read = || {
        let transfer = pair.start(ACCESS, false, Some(&handle), &pages);
        assert!(pair.finish(&transfer));
        card.run();
        [&controls.registrations, &controls.requests, &controls.doorbells].map(|counter| counter.take())
    };
    read();
    assert_eq!(read(), [0, 200, 1]);
}

#[test]
fn a_large_frame_is_not_copied() {
    let Some(card) = SoftCard::start() else { return };
    let (payload, mut pair) = (bytes(1 << 20, 0), Pair::on(Rc, &card.settings("soft_ib")));
    card.controls.bytes_in_place.take();
    pair.send(&payload);
    card.run();
    assert_eq!(card.controls.bytes_in_place.get(), payload.len());
}
