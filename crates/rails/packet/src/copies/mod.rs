//! The reads and writes that a worker's NICs make in its peers' memory.
//!
//! They go on lanes beside the links' frames. A transfer that cannot be made fails, and the engine then sends frames.

mod job;
mod lane;
mod lanes;
mod mover;
mod offers;
mod queues;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use selvedge_base::error::Result;
use selvedge_base::settings::Settings;
use selvedge_domain::{Extent, Registration, Rights};
use selvedge_wire::{Copying, Keys, LinkId, PORTS_MAX, Transfer};

use crate::device::WorkCompletion;
use crate::limits::Worth;
use crate::memory::Access;
use crate::nics::{Locality, Nics, Order};
use crate::pins::Wanted;
use crate::table::Table;
use job::STRIPES_FROM;
use lanes::Lanes;
pub(crate) use lanes::{Control, Home};
pub(crate) use mover::Carried;
use mover::Mover;
use queues::{CopyQueues, Owner};

/// Far longer than a NIC takes to answer, and short enough for a call that cancels.
const SILENCE_WHEN_REVOKING: Duration = Duration::from_millis(500);

pub(crate) struct Copier {
    queues: CopyQueues,
    movers: Table<Box<Mover>>,
    /// The links that have something for their peers or the statistics.
    with_news: Vec<LinkId>,
    completions: Vec<(Owner, WorkCompletion)>,
    /// Transfers may have ended that no poll has told of.
    has_polled_aside: bool,
    locality: Locality,
    worth: Worth,
    patience: Duration,
}

impl Copier {
    pub fn new(nics: Arc<Nics>, locality: Locality, settings: &Settings) -> Self {
        let (worth, patience) = (Worth::new(settings.direct_threshold), settings.silence_timeout());
        let (queues, (movers, with_news, completions)) = (CopyQueues::new(nics, settings), Default::default());
        Self { queues, movers, with_news, completions, has_polled_aside: false, locality, worth, patience }
    }

    pub fn nics(&self) -> &Arc<Nics> {
        &self.queues.nics
    }

    pub fn add(&mut self, link: LinkId, home: Home) {
        self.remove(link);
        self.movers.insert(link, Box::new(Mover::new(Lanes::new(link, home, self.locality))));
    }

    /// When this returns, no NIC touches the link's memory, and the peer's reach no region.
    pub fn remove(&mut self, link: LinkId) {
        if self.movers.get(link).is_some_and(|mover| mover.is_busy()) {
            // A write whose answer has come is not to be made again.
            self.has_polled_aside = self.poll();
        }
        if let Some(mut mover) = self.movers.remove(link) {
            mover.revoke(&mut self.queues, true);
        }
    }

    /// Does something with a link's transfers, if it can have any.
    fn with<R>(&mut self, link: LinkId, act: impl FnOnce(&mut Mover, &mut CopyQueues) -> R) -> Option<R> {
        let mover = self.movers.get_mut(link)?;
        let result = act(mover, &mut self.queues);
        if !(mover.lanes.untold.is_empty() && mover.carried.is_empty()) && self.with_news.last() != Some(&link) {
            self.with_news.push(link);
        }
        Some(result)
    }

    /// Our NICs for `memory`, if the peer's can make the copy.
    fn nics_for(&mut self, link: LinkId, memory: Extent, is_written: bool) -> Option<Order> {
        let lanes = &mut self.movers.get_mut(link)?.lanes;
        let mut nics = lanes.nics_for(&self.queues, memory.place);
        nics.truncate(if memory.len >= STRIPES_FROM { PORTS_MAX } else { 1 });
        (memory.len > 0 && 0 < if is_written { lanes.home.write } else { lanes.home.read }).then_some(nics)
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
        let (nics, all) = (self.nics_for(link, memory, writable)?, &self.queues.nics.pins);
        let access = if writable { Access::PeerFills } else { Access::PeerReads };
        let wanted = |nic| Wanted { nic, memory, access, handle };
        // SAFETY: the caller's promise. Further NICs would only slow a transfer for which each had to register.
        let pins = unsafe {
            let first = all.any(wanted(*nics.first()?), self.worth)?;
            [first].into_iter().chain(nics[1..].iter().map_while(|&nic| all.kept(wanted(nic), self.worth))).collect()
        };
        Some(self.movers.get_mut(link)?.offers.add(memory, pins))
    }

    pub fn keys(&mut self, link: LinkId, offer: u64) -> Keys {
        self.movers.get_mut(link).map(|mover| mover.offers.keys(offer)).unwrap_or_default()
    }

    pub fn conceal(&mut self, link: LinkId, offer: u64) {
        if let Some(mover) = self.movers.get_mut(link) {
            mover.offers.remove(offer);
        }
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
        let (nics, access) = (self.nics_for(link, memory, false)?, Access::granting(rights)?);
        // SAFETY: the caller's promise.
        let pin = |&nic| unsafe { self.queues.nics.pins.publish(Wanted { nic, memory, access, handle: Some(handle) }) };
        Some(nics.iter().map_while(pin).map(|pin| pin.key(memory)).collect::<Keys>())
            .filter(|keys| !keys.all().is_empty())
    }

    pub fn prepare(&mut self, link: LinkId) {
        self.with(link, |mover, queues| mover.lanes.open_if_due(queues, 0));
    }

    /// # Safety
    /// The memory must stay valid until the transfer has an outcome.
    pub unsafe fn start(&mut self, link: LinkId, copying: Copying) -> Option<Transfer> {
        let mover = self.movers.get_mut(link)?;
        let Home { read, write, .. } = mover.lanes.home;
        // SAFETY: the caller's promise.
        (0 < if copying.writes { write } else { read }).then(|| unsafe { mover.start(copying) })
    }

    pub fn advance(&mut self, link: LinkId) -> bool {
        let worth = self.worth;
        self.with(link, |mover, queues| mover.advance(queues, worth)).unwrap_or(false)
    }

    /// Ends a link's transfers. What fails is made again, so writes that have begun are finished if the peer answers.
    pub fn revoke(&mut self, link: LinkId) {
        if self.with(link, |mover, _| mover.fail_all_but_writes()) == Some(true) {
            // All lanes' silence starts to count, so that a dead network is waited for once.
            self.look();
            loop {
                self.has_polled_aside = self.poll();
                self.advance(link);
                if self.with(link, |mover, _| mover.may_finish_writes(SILENCE_WHEN_REVOKING)) != Some(true) {
                    break;
                }
                std::thread::yield_now();
            }
        }
        self.with(link, |mover, queues| mover.revoke(queues, false));
    }

    pub fn handle_control(&mut self, link: LinkId, control: Control) -> Result<()> {
        self.with(link, |mover, queues| mover.lanes.handle_control(queues, control)).unwrap_or(Ok(()))
    }

    /// Whether a NIC may be copying for a link.
    pub fn is_busy(&mut self, link: LinkId) -> bool {
        self.movers.get_mut(link).is_some_and(|mover| mover.is_busy() || !mover.offers.is_empty())
    }

    pub fn has_lanes(&mut self, link: LinkId) -> bool {
        self.movers.get_mut(link).is_some_and(|mover| mover.lanes.are_used())
    }

    /// Takes what the NICs have done, and says whether there was anything.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let any = self.queues.poll(&mut self.completions) | std::mem::take(&mut self.has_polled_aside);
        if !self.completions.is_empty() {
            let mut completions = std::mem::take(&mut self.completions);
            for &((link, lane), completion) in &completions {
                lane.and_then(|lane| {
                    self.with(link, |mover, queues| mover.handle_completion(queues, lane, completion))
                });
            }
            // The peer may be stopped by the time that the lane is next needed.
            for ((link, lane), _) in
                completions.drain(..).filter(|(_, completion)| matches!(completion, WorkCompletion::Denied(_)))
            {
                lane.and_then(|lane| self.with(link, |mover, queues| mover.lanes.open_if_due(queues, lane)));
            }
            self.completions = completions;
        }
        any
    }

    /// Passes on what peers are to be told, and what NICs have carried.
    #[inline]
    pub fn take_news(&mut self, mut tell: impl FnMut(LinkId, Control), mut count: impl FnMut(LinkId, Carried)) {
        while let Some(link) = self.with_news.pop() {
            let Some(mover) = self.movers.get_mut(link) else { continue };
            mover.lanes.untold.drain(..).for_each(|control| tell(link, control));
            mover.carried.drain(..).for_each(|carried| count(link, carried));
        }
    }

    /// Passes on the descriptors of devices that have been opened since the last call.
    pub fn take_descriptors(&mut self, mut watch: impl FnMut(BorrowedFd)) {
        while let Some(nic) = self.queues.fresh.pop() {
            if let Some(descriptor) = self.queues.get(nic).device.descriptor() {
                watch(descriptor);
            }
        }
    }

    /// Does what is due now and then.
    pub fn look(&mut self) {
        self.queues.iter_mut().for_each(|nic_queues| nic_queues.device.tidy());
        let patience = self.patience;
        for link in 0..self.movers.bound() {
            self.with(link, |mover, queues| mover.look(queues, patience));
        }
    }

    /// Prepares for sleep. False means that there is something to poll for.
    pub fn arm(&mut self) -> bool {
        !self.has_polled_aside && self.with_news.is_empty() && self.queues.iter_mut().all(|it| it.device.arm())
    }

    /// Whether a device has work whose end would wake nobody.
    pub fn needs_naps(&mut self) -> bool {
        self.queues.iter_mut().any(|it| !it.device.is_idle() && it.device.descriptor().is_none())
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        (0..self.movers.bound()).for_each(|link| self.remove(link));
    }
}
