//! Copies from the device memory that a local process has offered, all at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, ready};

use selvedge_base::error::{Error, Result};

use super::gpu::{Flight, Gpu};
use super::mappings::Mapping;
use super::offer::{Offer, Run};
use super::process::Process;
use crate::Extent;
use crate::driver::Direction;

/// Fields drop in order, so the copies end before their mappings can close.
#[derive(Default)]
pub(super) struct Pull {
    flights: VecDeque<Flight>,
    mappings: Vec<Arc<Mapping>>,
    stale: Vec<Arc<Mapping>>,
    failure: Option<Error>,
}

impl Pull {
    /// Fills `targets` from the start of an offer. If it fails, nothing is in flight.
    ///
    /// # Safety
    /// The targets lie on the device, and outlive the result.
    pub unsafe fn start(gpu: &'static Gpu, offer: &[u8], targets: &[Extent]) -> Result<Self> {
        let offer = Offer::parse(offer)?;
        if offer.kind != gpu.device.kind as u32 {
            return Err(Error::Invalid("the two ends have different kinds of memory"));
        }
        let mut sorted = targets.to_vec();
        sorted.sort_unstable_by_key(|target| target.start);
        if sorted.windows(2).any(|pair| pair[0].start + pair[0].len > pair[1].start) {
            return Err(Error::Invalid("the targets overlap, and copies keep no order"));
        }
        let (mut pull, mut copies, mut runs) = (Self::default(), Vec::new(), offer.runs.iter());
        let mut source = Extent { len: 0, ..targets[0] };
        for &(mut target) in targets {
            while target.len > 0 {
                if source.len == 0 {
                    let run = runs.next().ok_or(Error::Malformed("an offer is shorter than its transfer"))?;
                    source = pull.reach(gpu, &offer, *run)?;
                    continue;
                }
                let from = source.take(target.len);
                copies.push((target.take(from.len), from));
            }
        }
        for (to, from) in copies {
            // SAFETY: the caller's promise for the target. The source was checked, and its mapping or its owner keeps it.
            pull.flights.push_back(unsafe { gpu.copy(Direction::FromDevice, to.start, from.start, to.len) }?);
        }
        Ok(pull)
    }

    /// Where a run is in this process.
    fn reach(&mut self, gpu: &'static Gpu, offer: &Offer, run: Run) -> Result<Extent> {
        let at = |start| Extent { start, len: run.len, place: gpu.device.into() };
        if offer.owner == Process::this() {
            // No driver opens its own process's handles. Within one device, none is needed.
            return at(run.start).verify().map(|()| at(run.start));
        }
        let holder = offer.allocations.iter().find_map(|it| Some((it, it.identity.offset_of(run)?)));
        let (exported, offset) = holder.ok_or(Error::Malformed("an offer reaches past its allocations"))?;
        let mapping = self.mappings.push_mut(Mapping::get(offer.owner, exported, gpu, &mut self.stale)?);
        Ok(at(mapping.address + offset))
    }

    pub fn poll(&mut self) -> Poll<Result<()>> {
        while let Some(oldest) = self.flights.front_mut() {
            self.failure = self.failure.or(ready!(oldest.poll()).err());
            self.flights.pop_front();
        }
        if self.failure.is_some() {
            self.mappings.iter().for_each(|mapping| mapping.distrust());
        }
        Poll::Ready(self.failure.map_or(Ok(()), Err))
    }
}
