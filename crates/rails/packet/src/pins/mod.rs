//! Pins memory for NICs, and keeps a pin for as long as something vouches for its pages.

mod cache;
mod mappings;
mod monitor;
mod pin;

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Settings;
use selvedge_base::system::lock;
use selvedge_domain::{Extent, Place, Registration};

use crate::limits::Worth;
use crate::memory::{Access, NicId, Registrar};
use cache::{Cache, Keeper, Shelf};
use mappings::Mappings;
use monitor::Monitor;
pub(crate) use pin::Pin;

/// Queues and registrations are locked in memory, and the kernel's word for too much of that does not say so.
pub(crate) const MEMLOCK: Error =
    Error::Device("RLIMIT_MEMLOCK is too low for RDMA: raise it, as with `ulimit -l unlimited`");
/// Beyond this many pins, idle ones make room. A NIC has a table of limited size for all processes.
const PINS_MAX: usize = 8192;
/// The most keepers whose memory is remembered not to fit.
const REFUSED_MAX: usize = 1024;

pub(crate) struct Pins {
    /// Dropped first, so that freeing the rest waits for no thread.
    monitor: Option<Monitor>,
    state: Mutex<State>,
    nics: Vec<Arc<dyn Registrar>>,
    total: Arc<AtomicUsize>,
    /// The bytes beyond which idle pins make room.
    budget: usize,
    /// The most that is pinned whole. A longer range is mostly holes, and pinning would fill them.
    longest: usize,
    /// A registration has failed, and the log has said so.
    has_warned: AtomicBool,
}

#[derive(Default)]
struct State {
    cache: Cache,
    mappings: Mappings,
    /// Those whose memory could not be pinned whole.
    refused: BTreeSet<Shelf>,
    /// How many pins there were after the last eviction, if that could not get below the most.
    lasting: usize,
}

/// Memory that an operation uses, and what a NIC is to do with it.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub nic: NicId,
    pub memory: Extent,
    pub access: Access,
    pub handle: Option<&'a Registration>,
}

impl Pins {
    pub fn new(nics: Vec<Arc<dyn Registrar>>, settings: &Settings) -> Self {
        let unwatched = |error: &Error| tracing::info!("only registered memory stays pinned: {error}");
        let monitor = settings.rdma_cache.then(|| Monitor::start().inspect_err(unwatched).ok()).flatten();
        let memory = rustix::system::sysinfo();
        let memory = (memory.totalram as usize).saturating_mul(memory.mem_unit as usize);
        let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        // The limit counts a page once for each NIC, and queues need the rest of it.
        let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt).map(|limit| limit as usize / 4 * 3);
        let budget = limit.unwrap_or(usize::MAX).min(memory.saturating_mul(nics.len()));
        let (longest, (state, total, has_warned)) = (budget.min(memory), Default::default());
        Self { monitor, state, nics, total, budget, longest, has_warned }
    }

    /// A pin that is kept, or else one for this operation alone, if either is worth it.
    ///
    /// # Safety
    /// As [`Registrar::register`].
    pub unsafe fn any(&self, wanted: Wanted, worth: Worth) -> Option<Arc<Pin>> {
        let is_worth_once = wanted.memory.len >= worth.once || !wanted.memory.place.is_host();
        // SAFETY: the caller's promise.
        unsafe { self.kept(wanted, worth).or_else(|| is_worth_once.then(|| self.once(wanted))?) }
    }

    /// A pin that ends with its last user.
    ///
    /// # Safety
    /// As [`Registrar::register`].
    pub unsafe fn once(&self, Wanted { nic, memory, access, .. }: Wanted) -> Option<Arc<Pin>> {
        // SAFETY: the caller's promise.
        let pin = unsafe { self.register(nic, memory, access) };
        if let Err(error) = &pin
            && !self.has_warned.swap(true, Relaxed)
        {
            selvedge_base::fault!("large transfers are being copied: {error}");
        }
        pin.ok()
    }

    /// A pin that is kept for later operations.
    ///
    /// # Safety
    /// As [`Registrar::register`].
    pub unsafe fn kept(&self, wanted: Wanted, worth: Worth) -> Option<Arc<Pin>> {
        let Wanted { nic, memory, access, handle } = wanted;
        let shelf = |keeper| Shelf { keeper, nic, access };
        // SAFETY: the caller's promise. A pin that is larger than the memory is used only within that.
        unsafe {
            if let Some((handle, whole)) = handle.and_then(|handle| handle.covering(memory))
                && let Some(pin) = self.whole(shelf(Keeper::Handle(handle.id())), whole, Some(handle), false)
            {
                return Some(pin);
            }
            let Place::Device(device) = memory.place else {
                return self.watched(shelf(Keeper::Monitor), memory, memory.len >= worth.keeping);
            };
            let (whole, id) = memory.allocation().ok()?;
            let shelf = shelf(Keeper::Allocation(device, id));
            self.whole(shelf, whole, None, false).or_else(|| {
                let known = lock(&self.state).cache.find(shelf, memory);
                known.or_else(|| self.keep(shelf, memory, None, false).ok())
            })
        }
    }

    /// The pin through which peers reach a region until its handle ends.
    ///
    /// # Safety
    /// The memory must stay valid until then.
    pub unsafe fn publish(&self, Wanted { nic, memory, access, handle }: Wanted) -> Option<Arc<Pin>> {
        // SAFETY: the caller's promise.
        unsafe { self.whole(Shelf { keeper: Keeper::Handle(handle?.id()), nic, access }, memory, handle, true) }
    }

    /// Pins all that a keeper vouches for, unless that has failed before.
    unsafe fn whole(
        &self,
        shelf: Shelf,
        memory: Extent,
        handle: Option<&Registration>,
        is_published: bool,
    ) -> Option<Arc<Pin>> {
        {
            let mut state = lock(&self.state);
            let known = state.cache.find(shelf, memory);
            if known.is_some() || state.refused.contains(&shelf) {
                return known;
            }
        }
        // SAFETY: the caller's promise.
        let pin = unsafe { self.keep(shelf, memory, handle, is_published) };
        if let Err(error) = pin {
            tracing::debug!("{} bytes are not pinned whole: {error}", memory.len);
            let refused = &mut lock(&self.state).refused;
            if refused.len() == REFUSED_MAX {
                refused.pop_first();
            }
            refused.insert(shelf);
        }
        pin.ok()
    }

    unsafe fn watched(&self, shelf: Shelf, memory: Extent, is_worth_it: bool) -> Option<Arc<Pin>> {
        let monitor = self.monitor.as_ref().filter(|monitor| monitor.has_heard_all())?;
        {
            let mut state = self.updated();
            let known = state.cache.find(shelf, memory);
            if known.is_some() || !is_worth_it || !state.mappings.watch(monitor, memory) {
                return known;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.keep(shelf, memory, None, false) }.ok()
    }

    /// The state, without what the monitor has seen go.
    fn updated(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        if let Some(monitor) = &self.monitor {
            monitor.take_changes(|change| {
                state.cache.forget(&change.range);
                if change.is_unmapped {
                    state.mappings.forget(change.range);
                }
            });
        }
        state
    }

    unsafe fn keep(
        &self,
        shelf: Shelf,
        memory: Extent,
        handle: Option<&Registration>,
        is_published: bool,
    ) -> Result<Arc<Pin>> {
        if memory.place.is_host() && memory.len > self.longest {
            return Err(MEMLOCK);
        }
        // SAFETY: the caller's promise.
        let pin = unsafe { self.register(shelf.nic, memory, shelf.access) }?;
        if handle.is_some_and(|handle| !handle.keep(Arc::<Pin>::downgrade(&pin))) {
            return Err(Error::Cancelled);
        }
        let mut state = lock(&self.state);
        if state.cache.len() >= PINS_MAX + state.lasting {
            state.cache.evict(0, PINS_MAX / 8);
            state.lasting = state.cache.len().saturating_sub(PINS_MAX / 8 * 7);
        }
        Ok(state.cache.insert(shelf, pin, is_published))
    }

    /// Makes room if that is needed. No lock is held meanwhile, since a registration can take seconds.
    unsafe fn register(&self, nic: NicId, memory: Extent, access: Access) -> Result<Arc<Pin>> {
        memory.check_pinnable()?;
        let excess = self.total.load(Relaxed).saturating_add(memory.len).saturating_sub(self.budget);
        if excess > 0 && memory.place.is_host() {
            self.updated().cache.evict(excess, 0);
        }
        loop {
            // SAFETY: the caller's promise.
            match unsafe { self.nics[usize::from(nic)].clone().register(memory, access) } {
                Ok(pinned) => return Ok(Arc::new(Pin::new(nic, memory, pinned, &self.total))),
                Err(MEMLOCK | Error::System(_, libc::ENOMEM)) if self.updated().cache.evict(memory.len, 1) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// What is readable when memory that may be pinned has been freed.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.monitor.as_ref().map(Monitor::descriptor)
    }

    /// Lets go of memory that its owner has freed.
    pub fn sweep(&self) {
        if let Some(monitor) = &self.monitor {
            monitor.clear_signal();
        }
        self.updated().cache.sweep();
    }
}
