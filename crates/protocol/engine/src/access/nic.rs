//! Long writes and reads that a NIC moves.
//!
//! The initiator offers its own buffer. The target checks the key and has its NIC copy, so no peer ever holds a
//! hardware key to a region. Whatever the NIC cannot do goes as frames.

use selvedge_domain::{Domain, Rights};
use selvedge_wire::{LinkId, Name, Outbox, Pulled, Transfer};

use crate::frame::Frame;
use crate::ids::WireId;
use crate::peer::Peer;
use crate::{Engine, Face, RemoteRange};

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

impl Peer {
    pub fn has_transfers(&self) -> bool {
        self.link.serving.open_write.as_ref().is_some_and(|write| write.nic != NicCopy::Unused)
            || self.link.outgoing.has_nic_read()
    }
}

impl<F: Face> Engine<F> {
    /// Returns whether a transfer has ended, for better or worse.
    #[cold]
    pub(crate) fn advance_transfers(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        self.work.keep_polling();
        self.advance_write(out, link) | self.advance_read(out, link)
    }

    fn advance_write(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(write) =
            self.peers[link].link.serving.open_write.as_mut().filter(|write| write.nic != NicCopy::Unused)
        else {
            return false;
        };
        let (range, (operation, _)) = (write.ranges.rest(), write.origin.waiter());
        let regions = (!write.ranges.has_failed()).then(|| &**self.server.regions.regions());
        match write.nic.advance(out, link, Transfer::IntoRegion, regions, range) {
            Pulled::Some | Pulled::Waiting => return false,
            Pulled::All => {
                write.ranges.advance(range.len);
                self.end_write_if_full(link);
            }
            Pulled::Failed => self.reply(link, Frame::Pull { operation, receive: WireId::NONE, len: 0, window: 0 }),
        }
        true
    }

    fn advance_read(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(read) = self.peers[link].link.outgoing.nic_read() else { return false };
        let range = read.ranges.rest();
        match read.nic.advance(out, link, Transfer::FromRegion, Some(self.server.regions.regions()), range) {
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
        regions: Option<&Domain>,
        RemoteRange { key, address, len }: RemoteRange,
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
