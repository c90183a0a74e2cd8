//! No link is starved by the others of its worker.

mod support;

use std::time::Instant;

use selvedge_worker::*;
use support::{Node, deadline, settings};

/// Sends one message to `hub`, and polls it without ever sleeping, which would set its links up afresh.
fn deliver(hub: &Node, (from, peer): &(Node, PeerId), meanwhile: impl Fn()) {
    let ((token, _), deadline) = (hub.receive(1, 0), deadline());
    from.send(*peer, 1, &[]);
    while hub.enter().face().received.remove(&token).is_none() {
        assert!(Some(Instant::now()) < deadline, "the message is never looked for");
        from.enter().progress();
        meanwhile();
        hub.enter().progress();
    }
}

#[test]
fn a_socket_that_was_busy_is_still_read_while_a_ring_is_busy() {
    let hub = Node::new(&settings(&[("TRANSPORTS", "shm,tcp")]));
    let [local, busy, _idle] = ["shm", "tcp", "tcp"].map(|path| {
        let node = Node::new(&settings(&[("TRANSPORTS", path)]));
        let peer = node.peer(&hub.address);
        node.reaches(peer, &hub);
        (node, peer)
    });
    let chatter = || {
        let token = hub.receive(2, 0).0;
        local.0.send(local.1, 2, &[]);
        while hub.enter().face().received.remove(&token).is_none() {
            local.0.enter().progress();
            hub.enter().progress();
        }
    };
    for _ in 0..10 {
        (0..100).for_each(|_| deliver(&hub, &busy, || ()));
        (0..2000).for_each(|_| chatter());
        deliver(&hub, &busy, chatter);
    }
}
