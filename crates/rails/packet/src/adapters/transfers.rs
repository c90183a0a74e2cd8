//! The calls by which the engine has NICs copy, and the passing of news between those and the links.

use selvedge_domain::{Extent, Registration, Rights};
use selvedge_wire::{Copying, Keys, LinkId, Transfer};

use super::{Adapters, Event, watch};
use crate::copies::{Carried, Control, Copier};

impl Adapters {
    fn with_copier<R>(&mut self, act: impl FnOnce(&mut Copier) -> R) -> Option<R> {
        let result = act(self.copier.as_mut()?);
        self.pass_news();
        Some(result)
    }

    #[inline]
    pub(super) fn pass_news(&mut self) {
        let Self { copier: Some(copier), adapters, peers, events, epoll, .. } = self else { return };
        copier.take_descriptors(|descriptor| {
            if let Err(error) = watch(epoll, descriptor) {
                selvedge_base::fault!("{error}");
            }
        });
        let tell = |link, control| {
            if let Some(index) = peers.get_mut(link).and_then(|peer| peer.adapter) {
                adapters[index].tell(link, control);
            }
        };
        copier.take_news(tell, |link, Carried { nic, written, read, losses }| {
            events.push_back((link, Event::Carried { nic, written, read, losses }));
        });
    }

    pub(super) fn handle_control(&mut self, link: LinkId, control: Control) {
        if let Some(Err(error)) = self.with_copier(|copier| copier.handle_control(link, control)) {
            self.events.push_back((link, Event::Down(error)));
        }
    }

    /// As [`Outbox::offer`](selvedge_wire::Outbox::offer).
    ///
    /// # Safety
    /// `memory` must stay valid until it is concealed, or the link is revoked or removed.
    pub unsafe fn offer(
        &mut self,
        link: LinkId,
        memory: Extent,
        handle: Option<&Registration>,
        writable: bool,
    ) -> Option<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.copier.as_mut()?.offer(link, memory, handle, writable) }
    }

    /// The keys to what is offered.
    pub fn keys(&mut self, link: LinkId, offer: u64) -> Keys {
        self.copier.as_mut().map(|copier| copier.keys(link, offer)).unwrap_or_default()
    }

    /// Ends an offer with which the peer has done.
    pub fn conceal(&mut self, link: LinkId, offer: u64) {
        if let Some(copier) = &mut self.copier {
            copier.conceal(link, offer);
        }
    }

    /// As [`Outbox::pin`](selvedge_wire::Outbox::pin).
    ///
    /// # Safety
    /// `memory` must stay valid until `handle` ends.
    pub unsafe fn pin(&mut self, link: LinkId, memory: Extent, handle: &Registration, rights: Rights) -> Option<Keys> {
        // SAFETY: the caller's promise.
        unsafe { self.copier.as_mut()?.publish(link, memory, handle, rights) }
    }

    /// As [`Outbox::prepare_transfers`](selvedge_wire::Outbox::prepare_transfers).
    pub fn prepare_transfers(&mut self, link: LinkId) {
        self.with_copier(|copier| copier.prepare(link));
    }

    /// As [`Outbox::start_transfer`](selvedge_wire::Outbox::start_transfer).
    ///
    /// # Safety
    /// The memory must stay valid until the transfer has an outcome, which it has once the link is revoked or removed.
    pub unsafe fn start_transfer(&mut self, link: LinkId, copying: Copying) -> Option<Transfer> {
        // SAFETY: the caller's promise.
        unsafe { self.copier.as_mut()?.start(link, copying) }
    }

    /// As [`Outbox::advance_transfers`](selvedge_wire::Outbox::advance_transfers).
    pub fn advance_transfers(&mut self, link: LinkId) -> bool {
        self.with_copier(|copier| copier.advance(link)).unwrap_or(false)
    }

    /// Ends a link's transfers, offers and loans so far. No NIC touches their memory when this returns.
    pub fn revoke(&mut self, link: LinkId) {
        self.with_copier(|copier| copier.revoke(link));
        if self.end(link).is_some_and(|end| end.stop_lending()) {
            self.take_off_device(link);
        }
    }

    /// Whether a NIC may be copying for a link.
    pub fn is_copying(&mut self, link: LinkId) -> bool {
        self.copier.as_mut().is_some_and(|copier| copier.is_busy(link))
    }

    /// Whether either end of a link has had its NICs copy. A target sees nothing of that, and only seems idle.
    pub fn has_lanes(&mut self, link: LinkId) -> bool {
        self.copier.as_mut().is_some_and(|copier| copier.has_lanes(link))
    }
}
