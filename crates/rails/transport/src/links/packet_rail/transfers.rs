//! The engine's calls for copies by NICs. What is offered is named with its rail, and means nothing on a later one.

use selvedge_packet::Adapters;
use selvedge_wire::{Copying, LinkId, Purpose, Transfer};

use crate::Links;
use crate::packet_rail::Carried;
use crate::rail::Rail;

impl Links {
    /// Does something to a link's adapter, if the link has a packet rail.
    #[inline]
    pub(crate) fn on_nic<R>(&mut self, id: LinkId, act: impl FnOnce(&mut Adapters) -> R) -> Option<R> {
        let Rail::Packet(_) = self.rails.get(id as usize)? else { return None };
        let adapters = &mut self.packets.as_mut()?.adapters;
        let result = act(adapters);
        if (adapters.is_gathering() || adapters.needs_sockets()) && !self.sockets.round.corked {
            self.mailbox.hurry();
        }
        Some(result)
    }

    /// # Safety
    /// The memory must stay valid until the transfer has an outcome.
    pub(crate) unsafe fn start_on_nic(&mut self, id: LinkId, copying: Copying) -> Option<Transfer> {
        if let Purpose::Message(name) | Purpose::Serving(name) = copying.purpose {
            self.bits(id, name)?;
        }
        // SAFETY: the caller's promise.
        self.on_nic(id, |adapters| unsafe { adapters.start_transfer(id, copying) })?
    }

    pub(super) fn count_carried(&mut self, id: LinkId, nic: u16, [written, read, losses]: [u64; 3]) {
        let (Rail::Packet(rail), Some(packets)) = (&mut self.rails[id as usize], &self.packets) else { return };
        let name = packets.adapters.nic_name(nic).unwrap_or_default();
        rail.traffic.bytes_sent += written;
        rail.traffic.bytes_received += read;
        rail.traffic.bytes_direct += read;
        match rail.carried.iter_mut().find(|it| it.nic == name) {
            Some(it) => (it.written, it.read, it.losses) = (it.written + written, it.read + read, it.losses + losses),
            None => rail.carried.push(Carried { nic: name.to_owned(), written, read, losses }),
        }
    }
}
