//! What reports and checks learn of the sending half.

use crate::send::channel::Channel;
use crate::send::operation::{Fence, Operation, Request, Stage};
use crate::send::pump::OpenFrame;
use crate::send::stream::Stream;
use crate::send::{Outgoing, Sender};
use crate::{Engine, Face, Item};

impl<T> Sender<T> {
    /// How often an operation was refused as busy.
    pub fn refusals(&self) -> u64 {
        self.refusals
    }

    /// Counts the operations and groups.
    pub fn unfinished(&self) -> usize {
        self.operations.iter().count() + self.groups.iter().count()
    }
}

impl<F: Face> Engine<F> {
    pub(crate) fn operation_items(&self) -> impl Iterator<Item = Item> {
        self.sender.operations.iter().map(move |(_, it)| Item {
            kind: it.work().name(),
            peer: Some(it.link),
            tag: match it.request {
                Request::Message(message) => message.tag(),
                _ => None,
            },
            ignore: 0,
            len: it.buffer.len(),
            waits_for: self.obstacle(it),
            sequence: it.sequence,
        })
    }

    fn obstacle(&self, operation: &Operation<F::Token>) -> &'static str {
        let peer = &self.peers[operation.link];
        match operation.stage() {
            _ if operation.awaits_match() => "a matching receive at the peer",
            Stage::Sent | Stage::Shared | Stage::Returning => "the peer's answer",
            Stage::OneSided => "a NIC",
            Stage::Queued if peer.sends.has_one_sided() => "earlier operations",
            _ if operation.is_paused() => "the receiver's buffer",
            _ if !peer.is_up() || !peer.link.parking().may_send() => "a link to the peer",
            Stage::Queued if operation.fence != Fence::None && peer.sends.has_answers_due() => "earlier operations",
            Stage::Queued if !self.work.is_dirty(operation.link) => "credit from the peer",
            _ => "room in the link",
        }
    }

    pub(crate) fn check_operations(&self) {
        let mut listed = 0;
        for peer in self.peers.iter() {
            let count = peer.sends.check(&self.sender.operations, peer.id().index);
            assert!(count == 0 || peer.is_linked(), "an operation has no link");
            listed += count;
            self.check_outgoing(&peer.link.outgoing);
        }
        assert_eq!(listed, self.sender.operations.iter().count(), "an operation is in no list");
        assert_eq!(
            self.budget.copied(),
            self.peers.iter().map(|peer| peer.sends.copied()).sum(),
            "the budget for copies"
        );
        assert!(self.sender.posting.is_none() && self.sender.posted.is_none(), "an outcome was not returned");
    }

    fn check_outgoing(&self, outgoing: &Outgoing) {
        let stage_of = |id| self.sender.operations[id].stage();
        for stream in &outgoing.streams {
            if let Stream::Message(id) = *stream {
                assert!(matches!(stage_of(id), Stage::Streaming(_)), "a stream has outlived its stage");
            }
        }
        if let OpenFrame::Operation { id, .. } = outgoing.open_frame {
            assert!(matches!(stage_of(id), Stage::Started | Stage::Streaming(_)), "a frame has outlived its stage");
        }
        assert!(
            outgoing.shared_copy.is_none_or(|copy| stage_of(copy.id) == Stage::Shared),
            "a copy has outlived its stage"
        );
    }

    pub(crate) fn check_channels(&self) {
        let mut members = 0;
        for peer in self.peers.iter() {
            for number in peer.channels.numbers() {
                for &id in peer.channels.get(number).map_or(&[][..], Channel::operations) {
                    let operation = &self.sender.operations[id];
                    let member = operation.membership.is_some_and(|it| it.channel == number);
                    assert!(member && operation.link == peer.id().index, "an operation is in the wrong channel");
                    members += 1;
                }
            }
        }
        let unreported = self.sender.operations.iter().filter(|(_, it)| it.membership.is_some()).count();
        assert_eq!(members, unreported, "a channel lacks an operation");
    }
}
