//! The reads and writes that a worker's cards make in its peers' memory.
//!
//! They go on lanes beside the links' frames. A transfer that cannot be made fails, and the engine then sends frames.

mod job;
mod lane;
mod lanes;
mod mover;
mod offers;
mod ports;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use selvedge_base::error::Result;
use selvedge_base::settings::Settings;
use selvedge_domain::{Extent, Registration, Rights};
use selvedge_wire::{Copying, Keys, LinkId, PORTS_MAX, Transfer};

use crate::cards::{Cards, Order, Seat};
use crate::device::Outcome;
use crate::limits::Worth;
use crate::memory::Access;
use crate::pins::Wanted;
use crate::{find, place, take};
use job::STRIPES_FROM;
use lanes::Lanes;
pub(crate) use lanes::{Control, Home};
pub(crate) use mover::Carried;
use mover::Mover;
use ports::{Owner, Ports};

pub(crate) struct Copier {
    ports: Ports,
    movers: Vec<Option<Box<Mover>>>,
    /// The links that have something for their peers or the statistics.
    with_news: Vec<LinkId>,
    outcomes: Vec<(Owner, Outcome)>,
    seat: Seat,
    worth: Worth,
    patience: Duration,
}

impl Copier {
    pub fn new(cards: Arc<Cards>, seat: Seat, settings: &Settings) -> Self {
        let (worth, patience) = (Worth::new(settings.direct_threshold), settings.silence_timeout());
        let (movers, with_news, outcomes) = Default::default();
        Self { ports: Ports::new(cards, settings), movers, with_news, outcomes, seat, worth, patience }
    }

    pub fn cards(&self) -> &Arc<Cards> {
        &self.ports.cards
    }

    pub fn add(&mut self, link: LinkId, home: Home) {
        self.remove(link);
        place(&mut self.movers, link, Box::new(Mover::new(Lanes::new(link, home, self.seat))));
    }

    /// When this returns, no card touches the link's memory, and the peer's reach no region.
    pub fn remove(&mut self, link: LinkId) {
        if let Some(mut mover) = take(&mut self.movers, link) {
            mover.revoke(&mut self.ports, true);
        }
    }

    /// Does something with a link's transfers, if it can have any.
    fn with<R>(&mut self, link: LinkId, act: impl FnOnce(&mut Mover, &mut Ports) -> R) -> Option<R> {
        let mover = find(&mut self.movers, link)?;
        let result = act(mover, &mut self.ports);
        if !(mover.lanes.untold.is_empty() && mover.carried.is_empty()) && self.with_news.last() != Some(&link) {
            self.with_news.push(link);
        }
        Some(result)
    }

    /// Our cards for `memory`, if the peer's can make the copy.
    fn cards_for(&mut self, link: LinkId, memory: Extent, is_written: bool) -> Option<Order> {
        let lanes = &mut find(&mut self.movers, link)?.lanes;
        let mut cards = lanes.cards_for(&self.ports, memory.place);
        cards.truncate(if memory.len >= STRIPES_FROM { PORTS_MAX } else { 1 });
        (memory.len > 0 && 0 < if is_written { lanes.home.write } else { lanes.home.read }).then_some(cards)
    }

    /// # Safety
    /// `memory` must stay valid until it is concealed, or the link is revoked or removed.
    pub unsafe fn offer(
        &mut self,
        link: LinkId,
        memory: Extent,
        handle: Option<&Registration>,
        writable: bool,
    ) -> Option<u64> {
        let (cards, all) = (self.cards_for(link, memory, writable)?, &self.ports.cards.pins);
        let access = if writable { Access::PeerFills } else { Access::PeerReads };
        let wanted = |card| Wanted { card, memory, access, handle };
        // SAFETY: the caller's promise. Further cards would only slow a transfer for which each had to register.
        let pins = unsafe {
            let first = all.any(wanted(*cards.first()?), self.worth)?;
            [first].into_iter().chain(cards[1..].iter().map_while(|&card| all.kept(wanted(card), self.worth))).collect()
        };
        Some(find(&mut self.movers, link)?.offers.add(memory, pins))
    }

    pub fn keys(&mut self, link: LinkId, offer: u64) -> Keys {
        find(&mut self.movers, link).map(|mover| mover.offers.keys(offer)).unwrap_or_default()
    }

    pub fn conceal(&mut self, link: LinkId, offer: u64) {
        find(&mut self.movers, link).into_iter().for_each(|mover| mover.offers.remove(offer));
    }

    /// # Safety
    /// `memory` must stay valid until `handle` ends.
    pub unsafe fn publish(
        &mut self,
        link: LinkId,
        memory: Extent,
        handle: &Registration,
        rights: Rights,
    ) -> Option<Keys> {
        let (cards, access) = (self.cards_for(link, memory, false)?, Access::granting(rights)?);
        // SAFETY: the caller's promise.
        let pin =
            |&card| unsafe { self.ports.cards.pins.publish(Wanted { card, memory, access, handle: Some(handle) }) };
        Some(cards.iter().map_while(pin).map(|pin| pin.key(memory)).collect::<Keys>())
            .filter(|keys| !keys.all().is_empty())
    }

    pub fn prepare(&mut self, link: LinkId) {
        self.with(link, |mover, ports| mover.lanes.open_if_due(ports, 0));
    }

    /// # Safety
    /// The memory must stay valid until the transfer has an outcome.
    pub unsafe fn start(&mut self, link: LinkId, copying: Copying) -> Option<Transfer> {
        let mover = find(&mut self.movers, link)?;
        let Home { read, write, .. } = mover.lanes.home;
        // SAFETY: the caller's promise.
        (0 < if copying.writes { write } else { read }).then(|| unsafe { mover.start(copying) })
    }

    pub fn advance(&mut self, link: LinkId) -> bool {
        let worth = self.worth;
        self.with(link, |mover, ports| mover.advance(ports, worth)).unwrap_or(false)
    }

    pub fn revoke(&mut self, link: LinkId) {
        self.with(link, |mover, ports| mover.revoke(ports, false));
    }

    pub fn handle_control(&mut self, link: LinkId, control: Control) -> Result<()> {
        self.with(link, |mover, ports| mover.lanes.handle_control(ports, control)).unwrap_or(Ok(()))
    }

    /// Whether a card may be copying for a link.
    pub fn is_busy(&mut self, link: LinkId) -> bool {
        find(&mut self.movers, link).is_some_and(|mover| mover.is_busy() || !mover.offers.is_empty())
    }

    pub fn has_lanes(&mut self, link: LinkId) -> bool {
        find(&mut self.movers, link).is_some_and(|mover| mover.lanes.are_used())
    }

    /// Takes what the cards have done, and says whether there was anything.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let any = self.ports.poll(&mut self.outcomes);
        if !self.outcomes.is_empty() {
            let mut outcomes = std::mem::take(&mut self.outcomes);
            for &((link, lane), outcome) in &outcomes {
                lane.and_then(|lane| self.with(link, |mover, ports| mover.handle_outcome(ports, lane, outcome)));
            }
            // The peer may be stopped by the time that the lane is next needed.
            for ((link, lane), _) in outcomes.drain(..).filter(|(_, outcome)| matches!(outcome, Outcome::Denied(_))) {
                lane.and_then(|lane| self.with(link, |mover, ports| mover.lanes.open_if_due(ports, lane)));
            }
            self.outcomes = outcomes;
        }
        any
    }

    /// Passes on what peers are to be told, and what cards have carried.
    #[inline]
    pub fn take_news(&mut self, mut tell: impl FnMut(LinkId, Control), mut count: impl FnMut(LinkId, Carried)) {
        while let Some(link) = self.with_news.pop() {
            let Some(mover) = find(&mut self.movers, link) else { continue };
            mover.lanes.untold.drain(..).for_each(|control| tell(link, control));
            mover.carried.drain(..).for_each(|carried| count(link, carried));
        }
    }

    /// Passes on the descriptors of devices that have been opened since the last call.
    pub fn take_descriptors(&mut self, mut watch: impl FnMut(BorrowedFd)) {
        while let Some(card) = self.ports.fresh.pop() {
            self.ports.get(card).device.descriptor().into_iter().for_each(&mut watch);
        }
    }

    /// Does what is due now and then.
    pub fn look(&mut self) {
        self.ports.iter_mut().for_each(|port| port.device.tidy());
        let patience = self.patience;
        for link in 0..self.movers.len() as LinkId {
            self.with(link, |mover, ports| mover.look(ports, patience));
        }
    }

    /// Prepares for sleep. False means that there is something to poll for.
    pub fn arm(&mut self) -> bool {
        self.with_news.is_empty() && self.ports.iter_mut().all(|port| port.device.arm())
    }

    /// Whether a device has work whose end would wake nobody.
    pub fn needs_naps(&mut self) -> bool {
        self.ports.iter_mut().any(|port| !port.device.is_idle() && port.device.descriptor().is_none())
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        (0..self.movers.len() as LinkId).for_each(|link| self.remove(link));
    }
}
