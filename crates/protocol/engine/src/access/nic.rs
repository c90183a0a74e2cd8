//! Long writes and reads that the target's NICs move, because the initiator has no keys to the region.
//!
//! The initiator offers its own buffer, and the target checks the key. Whatever the NICs cannot do goes as frames.

use selvedge_domain::{Domain, Rights};
use selvedge_wire::{Copying, Keys, LinkId, Name, Outbox, Purpose, Span, Transfer};

use crate::{Engine, Face, RemoteRange};

/// How far we have come with a buffer that a peer offered.
#[derive(Default)]
pub enum NicCopy {
    /// The bytes go as frames.
    #[default]
    Unused,
    Offered(Name, Box<Keys>),
    Copying(Transfer),
}

impl<F: Face> Engine<F> {
    /// Returns whether a transfer has ended, for better or worse.
    #[cold]
    pub(crate) fn serve_by_nic(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        self.advance_write(out, link) | self.advance_read(out, link)
    }

    fn advance_write(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(write) = self.peers[link].link.serving.open_write.as_mut().filter(|write| write.nic.is_used()) else {
            return false;
        };
        let (range, (operation, _)) = (write.ranges.rest(), write.origin.waiter());
        let regions = (!write.ranges.has_failed()).then(|| &**self.server.regions.regions());
        match write.nic.serve(out, link, Rights::WRITE, regions, range) {
            None => return false,
            Some(true) => {
                write.ranges.advance(range.len);
                self.end_write_if_full(link);
            }
            Some(false) => self.ask_for_data(link, operation),
        }
        true
    }

    fn advance_read(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(read) = self.peers[link].link.outgoing.nic_read() else { return false };
        let range = read.ranges.rest();
        let outcome = read.nic.serve(out, link, Rights::READ, Some(self.server.regions.regions()), range);
        if outcome == Some(true) {
            read.note_placed();
        }
        outcome.is_some()
    }
}

impl NicCopy {
    /// What a frame with these `keys` in its body offers.
    pub fn new(offer: Option<Name>, keys: &[u8]) -> Self {
        offer.map_or(Self::Unused, |name| Self::Offered(name, Box::new(Keys::from_bytes(keys))))
    }

    #[inline]
    pub fn is_used(&self) -> bool {
        !matches!(self, Self::Unused)
    }

    /// Starts the copy, or gives its outcome. Without `regions` it does not start.
    fn serve(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        need: Rights,
        regions: Option<&Domain>,
        RemoteRange { key, address, len }: RemoteRange,
    ) -> Option<bool> {
        if let Self::Offered(name, keys) = self {
            let (purpose, writes) = (Purpose::Serving(*name), need == Rights::READ);
            let started = regions.and_then(|regions| {
                let (local, handle) = regions.lend_to_nic(key, address, len, need)?;
                let spans = &[Span { local, keys, offset: 0 }];
                // SAFETY: a region's memory is valid until its handle ends.
                unsafe { out.start_transfer(link, Copying { purpose, writes, handle: Some(&handle), spans }) }
            });
            *self = started.map_or(Self::Unused, Self::Copying);
        }
        let outcome = if let Self::Copying(transfer) = self { transfer.outcome() } else { Some(false) };
        outcome.inspect(|_| *self = Self::Unused)
    }
}
