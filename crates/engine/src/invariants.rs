//! What must hold between any two calls into the engine. The simulator checks it after every step.

use std::collections::HashMap;

use selvedge_wire::{LinkId, PortId};

use crate::ids::MatcherId;
use crate::peer::State;
use crate::peer::park::Parking;
use crate::receive::matched::{MatchedReceive, Method};
use crate::send::channel::Channel;
use crate::send::operation::Stage;
use crate::send::pump::OpenFrame;
use crate::send::stream::Stream;
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Panics if the engine's lists, counts and budgets disagree with what it holds. It takes linear time.
    pub fn check_invariants(&self) {
        self.check_peers();
        self.check_operations();
        self.check_channels();
        self.check_matching();
        self.check_messages();
        self.check_credit();
    }

    fn check_peers(&self) {
        let mut linked = HashMap::<PortId, usize>::new();
        for peer in self.peers.iter() {
            let link = peer.id.index;
            *linked.entry(peer.port).or_default() += usize::from(peer.is_linked());
            assert!(self.ports.get(peer.port).is_none_or(|port| port.peers.contains(&link)), "a port lacks a peer");
            assert!(peer.references > 0 || peer.is_linked() || peer.state == State::Idle, "a peer is not forgotten");
            assert!(peer.is_linked() || !peer.closing, "a link that has ended is closing");
            assert!(peer.is_up() || peer.parking == Parking::No, "a link that is not up is parked");
            let open = peer.is_up() && !peer.closing;
            assert!(open || peer.matchers == MatcherId::NONE, "messages take the fast path on a link that is not open");
            let nothing_first =
                peer.queue.is_empty() && matches!(peer.open_frame, OpenFrame::Nothing) && !peer.fence_next;
            let clear = open && nothing_first && peer.listed && peer.parking == Parking::No;
            assert!(clear || peer.fast_below == 0, "the fast path is open while something must go first");
            if let State::Merged(other) = peer.state {
                assert!(!matches!(self.peers[other].state, State::Free | State::Merged(_)), "an alias leads nowhere");
            }
        }
        for (id, port) in self.ports.iter() {
            assert_eq!(port.linked, linked.get(&id).copied().unwrap_or(0), "a port's count of links");
        }
    }

    fn check_operations(&self) {
        let mut listed = 0;
        for peer in self.peers.iter() {
            let (mut copied, mut long_reads, mut answers_due) = (0, 0, 0);
            for (number, list) in [peer.queue, peer.waiting, peer.returning].into_iter().enumerate() {
                assert_eq!(self.operations.walk(list).count(), list.len as usize, "a list's length");
                for (id, operation) in self.operations.walk(list) {
                    let right = match operation.stage {
                        Stage::Queued => number == 0,
                        Stage::Started | Stage::Offered => id == peer.queue.first,
                        Stage::Returning => number == 2,
                        _ => number == 1,
                    };
                    assert!(right && operation.link == peer.id.index, "an operation is in the wrong list");
                    listed += 1;
                    copied += operation.copied;
                    long_reads += u32::from(operation.is_long_read());
                    answers_due += u32::from(operation.answer_is_due());
                }
            }
            assert_eq!((peer.copied, peer.long_reads, peer.answers_due), (copied, long_reads, answers_due));
            assert!(
                peer.is_linked() || peer.queue.len + peer.waiting.len + peer.returning.len == 0,
                "work has no link"
            );
            let streaming = |id| matches!(self.operations[id].stage, Stage::Streaming(_));
            assert!(
                peer.streams.iter().all(|it| !matches!(*it, Stream::Message(id) if !streaming(id))),
                "a stale stream"
            );
            assert!(
                peer.shared_copy.is_none_or(|copy| self.operations[copy.id].stage == Stage::Shared),
                "a stale copy"
            );
        }
        assert_eq!(listed, self.operations.iter().count(), "an operation is in no list");
        assert_eq!(self.budget.copied, self.peers.iter().map(|peer| peer.copied).sum(), "the budget for copies");
    }

    fn check_channels(&self) {
        let mut members = 0;
        for peer in self.peers.iter() {
            for number in peer.channels.numbers() {
                for &id in peer.channels.get(number).map_or(&[][..], Channel::operations) {
                    let operation = &self.operations[id];
                    let member = operation.membership.is_some_and(|it| it.channel == number);
                    assert!(member && operation.link == peer.id.index, "an operation is in the wrong channel");
                    members += 1;
                }
            }
        }
        let unreported = self.operations.iter().filter(|(_, it)| it.membership.is_some()).count();
        assert_eq!(members, unreported, "a channel lacks an operation");
    }

    fn check_matching(&self) {
        let (mut posted, mut unclaimed) = (0, 0);
        for (id, matcher) in self.matchers.iter() {
            assert!(self.receives.walk(matcher.posted.order).all(|(_, it)| it.matcher == id), "a stray receive");
            assert!(self.unexpected.walk(matcher.unexpected.order).all(|(_, it)| it.matcher == id), "a stray message");
            assert!(
                self.receives.walk(matcher.posted.order).is_sorted_by_key(|(_, it)| it.sequence),
                "receives' order"
            );
            posted += matcher.posted.order.len as usize;
            unclaimed += matcher.unexpected.order.len as usize;
        }
        assert_eq!(posted, self.receives.iter().count(), "a receive is in no queue");
        assert_eq!(unclaimed, self.unexpected.iter().filter(|(_, it)| it.matcher != MatcherId::NONE).count());
    }

    fn check_messages(&self) {
        let mut references = HashMap::<LinkId, u32>::new();
        let mut listed = self.settling.len;
        for (_, matched) in self.matched.iter() {
            *references.entry(matched.summary.link).or_default() += 1;
        }
        for peer in self.peers.iter() {
            let framed = |it: &MatchedReceive<_>| matches!(it.method, Method::Frame | Method::Stream);
            assert!(self.matched.walk(peer.framed).all(|(_, it)| framed(it)), "a stray matched receive");
            assert!(self.matched.walk(peer.direct).all(|(_, it)| matches!(it.method, Method::Direct { .. })));
            listed += peer.framed.len + peer.direct.len;
            let least = references.get(&peer.id.index).unwrap_or(&0) + peer.held + peer.taken;
            assert!(peer.references >= least, "a peer has too few references");
        }
        assert_eq!(listed as usize, self.matched.iter().count(), "a matched receive is in no list");
        assert!(self.budget.held >= self.peers.iter().map(|peer| peer.held as usize).sum(), "the budget for headers");
    }

    fn check_credit(&self) {
        let promised = self.peers.iter().map(|peer| peer.receive_credit.promised()).sum();
        assert_eq!(self.budget.promised, promised, "the budget for payloads");
        for peer in self.peers.iter() {
            assert!(peer.send_credit.frames >= 0 && peer.send_credit.bytes >= 0, "more was sent than the credit");
            assert!(peer.confirmed <= peer.send_credit.requests(), "more is confirmed than was sent");
        }
    }
}
