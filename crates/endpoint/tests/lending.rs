//! On shm, the answers in a conversation are copied once, and still behave as eager messages.

mod support;

use selvedge_endpoint::*;
use support::{Node, deadline, pattern, settings};

/// Talks until an answer has been copied directly. Whether one is depends on who is polling at that moment.
fn converse(receive_first: bool) {
    if let Err(error) = direct_copy_allowed() {
        return eprintln!("skipped: {error}");
    }
    let nodes = [(); 2].map(|()| Node::new(&settings(&[("TRANSPORTS", "shm")])));
    let peers = [nodes[0].peer(&nodes[1].address), nodes[1].peer(&nodes[0].address)];
    let copied = || nodes[1].enter().stats().paths[Path::Shm as usize].bytes_direct;
    let deadline = deadline();
    for turn in (0..).take_while(|_| copied() == 0) {
        let (from, to, bytes) = (&nodes[turn % 2], &nodes[1 - turn % 2], pattern(turn as u64, 16_001));
        let early = receive_first.then(|| to.receive(1, bytes.len()));
        let sent = from.send(peers[turn % 2], 1, &bytes);
        let outcome = std::iter::repeat_with(|| {
            assert!(deadline > Some(std::time::Instant::now()), "no answer was lent, or one never completed");
            to.enter().progress();
            let mut session = from.enter();
            session.progress();
            session.face().sent.remove(&sent)
        });
        assert_eq!(outcome.flatten().next(), Some(Ok(())));
        to.expect(early.unwrap_or_else(|| to.receive(1, bytes.len())), &bytes);
    }
    assert_eq!(copied(), 16_001);
}

#[test]
fn an_expected_answer_is_copied_once() {
    converse(true);
}

#[test]
fn a_lent_answer_completes_before_it_is_matched() {
    converse(false);
}
