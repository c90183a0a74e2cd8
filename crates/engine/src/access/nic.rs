//! Long writes and reads that a NIC moves.
//!
//! The initiator offers its own buffer. The target checks the key and has its NIC copy, so no peer ever holds a
//! hardware key to a region. Whatever the NIC cannot do goes as frames.

use selvedge_memory::{Regions, Rights};
use selvedge_wire::{LinkId, Name, Outbox, Pulled, Transfer};

use crate::frame::Frame;
use crate::ids::{OperationId, WireId};
use crate::peer::Peer;
use crate::send::operation::{Operation, Request, Stage};
use crate::send::pump::Step;
use crate::send::stream::Stream;
use crate::{Engine, Face, Protocol, Remote, Work};

/// How far the target has come with the buffer that a peer offered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NicCopy {
    /// The bytes go as frames.
    Unused,
    Offered(Name),
    Copying,
}

impl From<Option<Name>> for NicCopy {
    fn from(name: Option<Name>) -> Self {
        name.map_or(Self::Unused, Self::Offered)
    }
}

impl<T> Operation<T> {
    /// Offers a long buffer to the peer's NIC, and says whether the peer can reach it.
    #[inline]
    pub fn offer(&mut self, out: &mut impl Outbox, peer: &Peer) -> bool {
        let long = self.wanted >= peer.limits.direct.max(1) && !peer.limits.local;
        let may_wait = match self.work() {
            Work::Send => true,
            Work::Read => self.is_long_read(),
            Work::Write => self.protocol != Protocol::Eager,
            Work::Atomic | Work::Flush => false,
        };
        if long && may_wait && self.exposed.is_none() && !peer.closing {
            let memory = self.buffer.as_extent(self.wanted);
            self.exposed = memory.and_then(|memory| out.offer(self.link, memory, !self.sends_buffer()));
        }
        self.exposed.is_some()
    }
}

impl Peer {
    pub fn has_transfers(&self) -> bool {
        self.open_write.as_ref().is_some_and(|write| write.nic != NicCopy::Unused)
            || matches!(self.streams.front(), Some(Stream::Read(read)) if read.nic != NicCopy::Unused)
    }
}

impl<F: Face> Engine<F> {
    /// Sends a write or read whose buffer is offered.
    #[cold]
    pub(crate) fn send_offer(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Step {
        let operation = &mut self.operations[id];
        if let Request::Write { remote } = operation.request {
            operation.request = Request::OpenWrite { remote, notice: None };
        }
        // Only an acknowledgement tells that the NIC has done with the buffer.
        operation.ack.on_arrival = true;
        if !operation.first_frame(id).put(out, link, &[]) {
            return Step::Blocked;
        }
        self.peers[link].send_credit.spend(0);
        if operation.work() == Work::Read {
            operation.stage = Stage::Started;
            self.all_sent(id);
        } else {
            operation.stage = Stage::Offered;
        }
        Step::Moved
    }

    /// Returns whether a transfer has ended, for better or worse.
    #[cold]
    pub(crate) fn advance_transfers(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        self.must_poll = true;
        self.advance_write(out, link) | self.advance_read(out, link)
    }

    fn advance_write(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(write) = self.peers[link].open_write.as_mut().filter(|write| write.nic != NicCopy::Unused) else {
            return false;
        };
        let (range, operation) = ((write.remote(), write.left()), write.operation());
        let regions = write.is_admitted().then(|| &**self.regions.regions());
        match write.nic.advance(out, link, Transfer::IntoRegion, regions, range) {
            Pulled::Some | Pulled::Waiting => return false,
            Pulled::All => self.write_filled(link, range.1),
            Pulled::Failed => self.reply(link, Frame::Pull { operation, receive: WireId::NONE, len: 0, window: 0 }),
        }
        true
    }

    fn advance_read(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(Stream::Read(read)) = self.peers[link].streams.front_mut() else { return false };
        if read.nic == NicCopy::Unused {
            return false;
        }
        let range = read.range();
        match read.nic.advance(out, link, Transfer::FromRegion, Some(self.regions.regions()), range) {
            Pulled::Some | Pulled::Waiting => return false,
            Pulled::All => read.note_placed(),
            Pulled::Failed => {}
        }
        true
    }
}

impl NicCopy {
    /// Starts or continues the copy. Without `regions` it does not start.
    fn advance(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        transfer: Transfer,
        regions: Option<&Regions>,
        (Remote { key, address, .. }, len): (Remote, usize),
    ) -> Pulled {
        let need = if transfer == Transfer::IntoRegion { Rights::WRITE } else { Rights::READ };
        let started = match *self {
            Self::Offered(name) => regions.is_some_and(|regions| {
                regions.lend_to_card(key, address, len, need, |memory| out.start_transfer(link, transfer, memory, name))
            }),
            _ => true,
        };
        let pulled = if started { out.poll_transfer(link, transfer) } else { Pulled::Failed };
        *self = if matches!(pulled, Pulled::Some | Pulled::Waiting) { Self::Copying } else { Self::Unused };
        pulled
    }
}
