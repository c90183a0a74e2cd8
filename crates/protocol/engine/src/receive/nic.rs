//! Has our NICs read matched messages from their senders' memory, many at a time.

use selvedge_wire::{Copying, LinkId, Outbox, Purpose, Span};

use crate::access::nic::NicCopy;
use crate::receive::matched::{MatchedReceive, Method};
use crate::{Engine, Face};

impl<F: Face> Engine<F> {
    /// Starts the reads that are new, and ends the oldest that are over. Returns whether there were any.
    #[cold]
    pub(crate) fn read_by_nic(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let mut any = false;
        for id in self.receiver.matched.ids(self.peers[link].link.incoming.offered) {
            let MatchedReceive { target, nic, len, .. } = &mut self.receiver.matched[id];
            let NicCopy::Offered(name, keys) = std::mem::take(nic) else { unreachable!("it is listed as offered") };
            let (mut offset, extents) = (0, target.buffer.as_extents(*len));
            let span = |local: selvedge_domain::Extent| {
                offset += local.len as u64;
                Span { local, keys: &keys, offset: offset - local.len as u64 }
            };
            let started = extents.map(|extents| extents.into_iter().map(span).collect::<Vec<_>>()).and_then(|spans| {
                let (purpose, handle) = (Purpose::Message(name), target.buffer.registration());
                // SAFETY: the receive keeps its buffer until the transfer has an outcome, or it revokes the link.
                unsafe { out.start_transfer(link, Copying { purpose, writes: false, handle, spans: &spans }) }
            });
            let method = if started.is_some() { Method::Nic } else { Method::Stream };
            *nic = started.map_or(NicCopy::Unused, NicCopy::Copying);
            self.change_method(id, method);
            any = true;
        }
        loop {
            let id = self.peers[link].link.incoming.by_nic.first;
            let Some(MatchedReceive { nic: NicCopy::Copying(transfer), .. }) = self.receiver.matched.get(id) else {
                return any;
            };
            match transfer.outcome() {
                None => return any,
                Some(true) => self.end_matched(id, Ok(())),
                Some(false) => self.change_method(id, Method::Stream),
            }
            any = true;
        }
    }
}
