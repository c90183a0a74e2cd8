//! The domain (`fi_domain(3)`): regions, deferred work, and the making of workers.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crate::abi::*;
use crate::discovery::Info;
use crate::discovery::address::Format;
use selvedge_base::settings::Settings;
use selvedge_worker::Worker;

use crate::call::*;
use crate::completion_table::CompletionTable;
use crate::deferred::{self, Scheduler};
use crate::descriptor::Descriptors;
use crate::eq::EventQueue;
use crate::fabric::Fabric;
use crate::object::*;
use crate::transfer::{Locator, query_atomic};
use crate::{av, counter, cq, endpoint, region, sets};

/// A worker that can be told from others.
#[derive(Clone)]
pub struct Owner {
    worker: Worker<CompletionTable>,
    pub id: u64,
}

impl Deref for Owner {
    type Target = Worker<CompletionTable>;

    #[inline(always)]
    fn deref(&self) -> &Worker<CompletionTable> {
        &self.worker
    }
}

pub struct Domain {
    pub fabric: Arc<Fabric>,
    pub info: Info,
    pub format: Format,
    pub locator: Locator,
    pub settings: Settings,
    pub regions: Arc<selvedge_domain::Domain>,
    pub descriptors: Arc<Descriptors>,
    pub scheduler: Scheduler,
    /// Takes the events of endpoints that have no queue of their own.
    pub eq: OnceLock<Arc<EventQueue>>,
    /// Held while an endpoint is enabled, so that two cannot pick different workers for one queue.
    pub enabling: Mutex<()>,
    /// The workers that have open ports, by their ids, each with the number of those.
    active: Mutex<BTreeMap<u64, (Owner, usize)>>,
}

impl Domain {
    pub fn new_owner(&self) -> Result<Owner> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (regions, completion_table) = (self.regions.clone(), CompletionTable::default());
        let worker = if self.is_serial() {
            // SAFETY: the caller serialises all its calls, and no thread of ours starts triggers.
            unsafe { Worker::serial(&self.settings, regions, completion_table) }
        } else {
            Worker::new(&self.settings, regions, completion_table)
        };
        Ok(Owner { worker: worker?, id: MADE.fetch_add(1, Relaxed) })
    }

    /// Whether only the caller, one call at a time, may enter the workers. `FI_THREAD_DOMAIN` alone is not enough:
    /// control calls enter workers too, and may come from other threads unless their progress is unified.
    pub fn is_serial(&self) -> bool {
        let fi_domain_attr { threading, control_progress, data_progress, .. } = self.info.domain;
        let unified = [control_progress, data_progress].contains(&FI_PROGRESS_CONTROL_UNIFIED);
        threading == FI_THREAD_DOMAIN && unified && self.info.caps & FI_TRIGGER == 0
    }

    pub fn port_opened(&self, owner: &Owner) {
        lock(&self.active).entry(owner.id).or_insert_with(|| (owner.clone(), 0)).1 += 1;
    }

    pub fn port_closed(&self, owner: &Owner) {
        let mut active = lock(&self.active);
        match active.get_mut(&owner.id) {
            Some((_, ports @ 2..)) => *ports -= 1,
            _ => drop(active.remove(&owner.id)),
        }
    }

    /// The workers through which peers may reach the regions.
    pub fn active_owners(&self) -> Vec<Owner> {
        lock(&self.active).values().map(|(owner, _)| owner.clone()).collect()
    }

    pub fn check_same(self: &Arc<Self>, other: &Arc<Self>) -> Result {
        if Arc::ptr_eq(self, other) { Ok(()) } else { refuse(FI_EDOMAIN, "the objects belong to different domains") }
    }
}

impl Object for Domain {
    type Head = fid_domain;
    const CLASSES: &[usize] = &[FI_CLASS_DOMAIN];

    fn bind(self: &Arc<Self>, other: AnyObject, flags: u64) -> Result {
        let eq = other.expect::<EventQueue>()?;
        if flags != 0 {
            return refuse(FI_EOPNOTSUPP, "memory is registered at once, not through an event queue");
        }
        self.eq.set(eq.clone()).or_else(|_| refuse(FI_EINVAL, "the domain has an event queue already"))
    }

    unsafe fn control(self: &Arc<Self>, _own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        match command {
            // SAFETY: the argument is null or an `fi_deferred_work`.
            FI_QUEUE_WORK => unsafe { deferred::queue_work(self, argument.cast()) },
            FI_CANCEL_WORK => deferred::cancel_work(self, argument.cast()),
            // SAFETY: the argument is null or an `fi_deferred_work`.
            FI_FLUSH_WORK => unsafe { deferred::flush_work(self, argument.cast()) },
            // SAFETY: the argument is null or an `fi_mr_map_raw`.
            FI_MAP_RAW_MR => unsafe { region::map_raw_key(required(argument.cast())?) },
            FI_UNMAP_KEY => Ok(()),
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: av::open,
    cq_open: cq::open,
    endpoint: endpoint::open,
    scalable_ep: endpoint::open_scalable,
    cntr_open: counter::open,
    poll_open: sets::open_poll_set,
    stx_ctx: endpoint::open_shared_transmit,
    srx_ctx: endpoint::open_shared_receive,
    query_atomic,
    query_collective,
    endpoint2: endpoint::open_with_flags,
};

declined! {
    fn query_collective(*mut fid_domain, u32, *mut c_void, u64) -> c_int;
}

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { open_with_flags(fabric, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the fabric's table led here, and `out` is null or valid.
        let (fabric, out) = unsafe { (own::<Fabric>(fabric)?, required_mut(out)?) };
        if flags != 0 {
            return refuse(FI_EBADFLAGS, "a domain takes no flags");
        }
        // SAFETY: `info` is null or an `fi_info` of the caller's version.
        let info = unsafe { fabric.read_info(info) }?;
        let mut settings = Settings::process().clone();
        settings.auto_progress |= info.domain.data_progress == FI_PROGRESS_AUTO;
        let domain = Domain {
            fabric: fabric.clone(),
            format: info.format()?,
            locator: Locator::new(&info),
            info,
            settings,
            regions: Arc::default(),
            descriptors: Arc::default(),
            scheduler: Scheduler::default(),
            eq: OnceLock::new(),
            enabling: Mutex::default(),
            active: Mutex::default(),
        };
        let head = fid_domain { fid: fid_for::<Domain>(FI_CLASS_DOMAIN, context), ops: &OPS, mr: &region::OPS };
        *out = publish(head, Arc::new(domain));
        Ok(())
    })
}
