//! What reports and checks learn of the receiving half.

use std::collections::HashMap;

use selvedge_wire::LinkId;

use crate::ids::MatcherId;
use crate::receive::Receiver;
use crate::receive::matched::{Method, Next, Sink};
use crate::receive::matching::{ANYBODY, Body};
use crate::{Engine, Face, Item};

impl<T> Receiver<T> {
    /// Counts the receives, matched or not.
    pub fn unfinished(&self) -> usize {
        self.receives.iter().count() + self.matched.iter().count()
    }
}

impl<F: Face> Engine<F> {
    pub(crate) fn receive_items(&self) -> impl Iterator<Item = Item> {
        let receives = self.receiver.receives.iter().map(move |(_, it)| Item {
            kind: "receive",
            peer: Some(it.filter.from).filter(|&from| from != ANYBODY),
            tag: it.matcher.is_tagged().then_some(it.filter.tag),
            ignore: it.filter.ignore,
            len: self.receiver.pools.get(it.pool).map_or(it.buffer.len(), |pool| pool.buffer.len() - pool.used),
            waits_for: "a matching message",
            sequence: it.sequence,
        });
        let matched = self.receiver.matched.iter().map(move |(_, it)| Item {
            kind: "receive",
            peer: Some(it.summary.link),
            tag: it.summary.tagged.then_some(it.summary.tag),
            ignore: 0,
            len: it.len,
            waits_for: if matches!(it.method, Method::Device(_) | Method::Settling) {
                "a device"
            } else {
                "the sender's bytes"
            },
            sequence: it.sequence,
        });
        let messages = self.receiver.unexpected.iter().map(move |(_, it)| Item {
            kind: "message",
            peer: Some(it.summary.link),
            tag: it.summary.tagged.then_some(it.summary.tag),
            ignore: 0,
            len: it.summary.len,
            waits_for: match it.body {
                _ if it.matcher == MatcherId::NONE => "the receive that claimed it",
                Body::Announced(_) => "a matching receive, while its sender waits",
                _ => "a matching receive",
            },
            sequence: it.sequence,
        });
        receives.chain(matched).chain(messages)
    }

    /// The tags of the messages that no receive has taken.
    pub fn unexpected_tags(&self) -> impl Iterator<Item = u64> {
        self.receiver.unexpected.iter().map(|(_, unexpected)| unexpected.summary.tag)
    }

    pub(crate) fn check_matching(&self) {
        let (mut posted, mut unclaimed) = (0, 0);
        for (id, matcher) in self.receiver.matchers.iter() {
            assert!(
                self.receiver.receives.walk(matcher.posted.order).all(|(_, it)| it.matcher == id),
                "a stray receive"
            );
            assert!(
                self.receiver.unexpected.walk(matcher.unexpected.order).all(|(_, it)| it.matcher == id),
                "a stray message"
            );
            assert!(
                self.receiver.receives.walk(matcher.posted.order).is_sorted_by_key(|(_, it)| it.sequence),
                "receives' order"
            );
            posted += matcher.posted.order.len as usize;
            unclaimed += matcher.unexpected.order.len as usize;
        }
        assert_eq!(posted, self.receiver.receives.iter().count(), "a receive is in no queue");
        assert_eq!(unclaimed, self.receiver.unexpected.iter().filter(|(_, it)| it.matcher != MatcherId::NONE).count());
    }

    pub(crate) fn check_matched_receives(&self) {
        let count = |list, fits: fn(Method) -> bool| {
            self.receiver
                .matched
                .walk(list)
                .inspect(|(_, it)| assert!(fits(it.method), "a matched receive is in the wrong list"))
                .count()
        };
        let mut listed = count(self.receiver.settling, |method| matches!(method, Method::Device(_) | Method::Settling));
        for peer in self.peers.iter() {
            listed += count(peer.link.incoming.framed, |method| matches!(method, Method::Frame | Method::Stream));
            listed += count(peer.link.incoming.direct, |method| matches!(method, Method::Direct { .. }));
            listed += count(peer.link.incoming.offered, |method| method == Method::Offered);
            listed += count(peer.link.incoming.by_nic, |method| method == Method::Nic);
        }
        assert_eq!(listed, self.receiver.matched.iter().count(), "a matched receive is in no list");
    }

    pub(crate) fn check_held_messages(&self) {
        let mut held = HashMap::<LinkId, u32>::new();
        let mut charged = 0;
        for (id, message) in self.receiver.unexpected.iter() {
            *held.entry(message.summary.link).or_default() += 1;
            charged += 1;
            if let Body::Fetching(matched) = message.body {
                let sink = &self.receiver.matched[matched].target.token;
                let fetches_it = matches!(sink, Sink::Fetch(it) if matches!(it.next, Next::Keep(it) if it == id));
                assert!(fetches_it, "a message waits for another's payload");
            }
        }
        for active in self.peers.iter().flat_map(|peer| &peer.messages.backlog).chain(&self.receiver.actives.ready) {
            *held.entry(active.source.peer.index).or_default() += 1;
            charged += 1 + active.surcharge();
        }
        for peer in self.peers.iter() {
            assert_eq!(peer.messages.held, held.remove(&peer.id().index).unwrap_or(0), "a peer's count of messages");
        }
        assert!(held.is_empty(), "a message has outlived its peer");
        assert_eq!(self.budget.held(), charged, "the budget for headers");
    }
}
