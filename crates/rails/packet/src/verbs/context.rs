//! An open device, and the events that it sends apart from completions. Any worker may be the one to read them.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths};
use selvedge_base::system::lock;

use super::abi::*;
use super::library::{Libraries, Mlx5dv};
use super::owned::{Owned, check};

pub(super) struct Context {
    raw: Owned<ibv_context>,
    pub libraries: Libraries,
    pub name: String,
    pub attributes: ibv_device_attr,
    pub efa: Option<efadv_device_attr>,
    /// Its library, if it is a ConnectX NIC.
    pub mlx5: Option<Mlx5dv>,
    /// The queue pairs that have stopped, and will take no more buffers from their shared queues.
    drained: Mutex<BTreeSet<u32>>,
    /// How often a port's state or addresses have changed.
    changes: AtomicU32,
    has_failed: AtomicBool,
}

impl Context {
    /// # Safety
    /// `device` must come from a list that has not been freed.
    pub unsafe fn open(libraries: Libraries, device: *mut ibv_device, name: &str) -> Result<Self> {
        let (verbs, mut attributes, mut efa) = (libraries.verbs, Default::default(), Default::default());
        // SAFETY: the caller's promise. The EFA call refuses devices of other makes.
        let (raw, is_efa) = unsafe {
            let raw = Owned::new((verbs.ibv_open_device)(device), verbs.ibv_close_device, "opening the device")?;
            check((verbs.ibv_query_device)(raw.get(), &mut attributes), "querying the device")?;
            let size = size_of::<efadv_device_attr>() as u32;
            let is_efa = libraries.efa.is_some_and(|it| (it.efadv_query_device)(raw.get(), &mut efa, size) == 0);
            if !is_efa && (*device).transport_type != IBV_TRANSPORT_IB {
                return Err(Error::Device("it is neither InfiniBand nor RoCE, and libefa does not know it"));
            }
            (raw, is_efa)
        };
        let (name, efa, (drained, changes, has_failed)) = (name.to_owned(), is_efa.then_some(efa), Default::default());
        // SAFETY: the caller's promise.
        let mlx5 = libraries.mlx5.filter(|library| unsafe { (library.mlx5dv_is_supported)(device) });
        let context = Self { raw, libraries, name, attributes, efa, mlx5, drained, changes, has_failed };
        let unblocked = context.events().map(|events| rustix::io::ioctl_fionbio(events, true)).transpose();
        unblocked.map_err(Error::system("setting up a device's events"))?;
        Ok(context)
    }

    #[inline]
    pub fn get(&self) -> *mut ibv_context {
        self.raw.get()
    }

    /// The calls that the header reaches through `verbs_get_ctx_op`, if the library has them.
    pub fn extended(&self) -> Option<ExtendedCalls> {
        let calls = self.get().cast::<ExtendedCalls>().wrapping_sub(1);
        // SAFETY: the context is open. An extended one has its size just before it, and says how much more there is.
        unsafe {
            let is_extended = (*self.get()).abi_compat == usize::MAX;
            let has_all = || (&raw const (*calls).size).read() >= size_of::<ExtendedCalls>() + size_of::<ibv_context>();
            (is_extended && has_all()).then(|| calls.read())
        }
    }

    /// The paths that its ports serve.
    pub fn paths(&self) -> Paths {
        match self.efa {
            Some(_) => Paths::from_iter([Path::Efa]),
            None if self.attributes.max_srq == 0 => Paths::from_iter([Path::Ud]),
            None => [Path::Rc, Path::Ud].into_iter().chain(self.mlx5.map(|_| Path::Mlx5)).collect(),
        }
    }

    /// Whether a peer's NIC can write memory here. An EFA that cannot refuses to register memory for that.
    pub fn takes_writes(&self) -> bool {
        self.efa.is_none_or(|efa| efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE != 0)
    }

    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the context is open while it is borrowed.
        unsafe { Some((*self.get()).async_fd).filter(|&fd| fd >= 0).map(|fd| BorrowedFd::borrow_raw(fd)) }
    }

    pub fn read_events(&self) {
        let (verbs, mut event) = (&self.libraries.verbs, ibv_async_event::default());
        // SAFETY: the context is open. What an event names is not destroyed until the event is acknowledged.
        unsafe {
            while self.events().is_some() && (verbs.ibv_get_async_event)(self.get(), &mut event) == 0 {
                match event.event_type {
                    IBV_EVENT_QP_LAST_WQE_REACHED => _ = lock(&self.drained).insert((*event.element).qp_num),
                    kind => self.handle(kind),
                }
                (verbs.ibv_ack_async_event)(&mut event);
            }
        }
    }

    /// A queue pair's own errors also come as completions, at one end or the other.
    fn handle(&self, kind: u32) {
        match kind {
            IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                selvedge_base::fault!("{} has had a fatal error (event {kind}), and is used no more", self.name);
                self.has_failed.store(true, Relaxed);
            }
            IBV_EVENT_PORT_ACTIVE
            | IBV_EVENT_PORT_ERR
            | IBV_EVENT_LID_CHANGE
            | IBV_EVENT_PKEY_CHANGE
            | IBV_EVENT_GID_CHANGE => {
                self.changes.fetch_add(1, Relaxed);
            }
            _ => tracing::debug!("{} has had event {kind}", self.name),
        }
    }

    pub fn changes(&self) -> u32 {
        self.changes.load(Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    pub fn is_drained(&self, pair: u32) -> bool {
        lock(&self.drained).contains(&pair)
    }

    /// Another queue pair may have had this number before.
    pub fn note_new_pair(&self, pair: u32) {
        lock(&self.drained).remove(&pair);
    }
}
