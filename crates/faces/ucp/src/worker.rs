//! Workers: the caller's half of one engine.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::abi::*;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use selvedge_base::settings::Settings;
use selvedge_domain::Lasting;
use selvedge_worker::{ACTIVE_HEADER_MAX, ADDRESS_LEN, Address, Binding, PortId, PortOptions, QueueId, Shortcut};

use crate::active::Handlers;
use crate::context::{Context, fresh_name};
use crate::export::{Out, Record, entity_name, name_field};
use crate::fault::{Fault, Result, Status, invalid};
use crate::flush::Unheard;
use crate::listener::Listeners;
use crate::operation::Param;
use crate::packed::{self, Form};
use crate::peer::Peers;
use crate::place;
use crate::progress::{Engine, Outcomes, Taken};
use crate::request::{DESCRIPTION_MAX, Pool};
use crate::stream::Readable;
use crate::wakeup::Wakeup;

/// UCX reads its version from the low bits of an address's first byte, and has none this high.
pub const ADDRESS: Form<ADDRESS_LEN> = Form {
    mark: *b"\xEFSvA",
    status: UCS_ERR_INVALID_ADDR,
    foreign: "the address is not Selvedge's: the peer may be running UCX itself",
    damaged: "the address is cut off or damaged",
};

/// `ucp_worker_t`. One thread at a time uses its cells: the caller sees to that, or else [`hold`](Self::hold).
///
/// Fields drop in order: listeners stop, then the engine closes, and only then do the requests go.
pub struct Worker {
    pub listeners: Listeners,
    pub engine: Engine,
    /// Whether calls need no lock and no buffer can be on a device.
    is_plain: bool,
    /// The buffers that may take a shortcut all the same.
    lasting: Lasting,
    /// Held for the whole of a call, with its callbacks, if threads share the worker.
    pub lock: Option<ReentrantMutex<()>>,
    pub port: PortId,
    pub queue: QueueId,
    pub requests: Pool,
    pub taken: Taken,
    pub unheard: Unheard,
    /// How many fences the caller has made.
    pub fences: Cell<u64>,
    pub peers: Peers,
    pub handlers: Handlers,
    pub readable: Readable,
    pub wakeup: Arc<Wakeup>,
    pub address: Address,
    pub client_id: u64,
    pub thread_mode: u32,
    pub name: String,
    pub settings: Settings,
}

impl Worker {
    fn new(context: &Context, params: &Record<ucp_worker_params_t>) -> Result<Self> {
        let thread_mode = given!(params.thread_mode, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
        let thread_mode = thread_mode.unwrap_or(UCS_THREAD_MODE_SINGLE);
        let lock = match thread_mode {
            UCS_THREAD_MODE_SINGLE | UCS_THREAD_MODE_SERIALIZED => None,
            UCS_THREAD_MODE_MULTI => Some(ReentrantMutex::new(())),
            _ => return Err(invalid("`thread_mode` is not a thread mode")),
        };
        let handlers = Handlers::new(given!(params.am_alignment, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1))?;
        let requests = Pool::new(context.user_part)?;
        let name = given!(params.name, UCP_WORKER_PARAM_FIELD_NAME);
        // SAFETY: the field is a C string.
        let name = unsafe { entity_name(name, || fresh_name("worker")) };

        let settings = context.settings.clone();
        let binding = Binding::open(&settings, &PortOptions::default())?;
        let address = binding.address();
        // SAFETY: the caller serialises its calls, or `lock` does.
        let engine = unsafe { Engine::serial(&settings, Arc::clone(&context.regions), Outcomes::default()) }?;
        let mut session = engine.enter()?;
        let queue = session.open_queue();
        let port = session.open_port(binding, &[queue])?;
        drop(session);
        Ok(Self {
            listeners: Listeners::default(),
            wakeup: Arc::new(Wakeup::new(&engine, context.features, params)?),
            engine,
            is_plain: lock.is_none() && !place::has_devices(),
            lasting: lock.is_none().then(Lasting::beside_devices).flatten().unwrap_or(Lasting::NONE),
            lock,
            port,
            queue,
            requests,
            taken: Taken::default(),
            unheard: Unheard::default(),
            fences: Cell::new(1),
            peers: Peers::default(),
            handlers,
            readable: Readable::default(),
            address,
            client_id: given!(params.client_id, UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            thread_mode,
            name,
            settings,
        })
    }

    #[inline(always)]
    pub fn shortcut(&self) -> Option<Shortcut<'_, Outcomes>> {
        self.lock.is_none().then(|| self.engine.serial_shortcut())?
    }

    /// As [`has_fast_path`](Self::has_fast_path), where that is known without any call. A shortcut takes no other buffer,
    /// and no stated memory type, which may be wrong.
    #[inline(always)]
    pub fn has_shortcut(&self, start: *const u8) -> bool {
        self.is_plain || self.lasting.holds(start)
    }

    /// The [`shortcut`](Self::shortcut) for a receive into the buffer that starts here.
    #[inline(always)]
    pub fn shortcut_for(&self, start: *const u8) -> Option<Shortcut<'_, Outcomes>> {
        self.has_shortcut(start).then(|| self.engine.serial_shortcut())?
    }

    /// Whether a call needs no lock and its buffer is the host's. Only then does it try its short paths.
    #[inline(always)]
    pub fn has_fast_path(&self, start: *const u8, param: Param) -> bool {
        self.is_plain
            || self.lasting.holds(start) && !param.has(UCP_OP_ATTR_FIELD_MEMORY_TYPE)
            || self.lock.is_none() && place::is_on_host(start, param)
    }

    /// Keeps other threads out until the guard drops.
    pub fn hold(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        // A thread that the child of a `fork` does not have may hold it.
        self.lock.as_ref().filter(|_| !self.engine.is_inherited()).map(ReentrantMutex::lock)
    }

    /// As [`hold`](Self::hold), for a short body that should pay one branch where there is no lock.
    #[inline(always)]
    pub fn holding<R>(&self, body: impl FnOnce() -> R) -> R {
        #[cold]
        #[inline(never)]
        fn locked<R>(worker: &Worker, body: impl FnOnce() -> R) -> R {
            let _held = worker.hold();
            body()
        }
        if self.lock.is_none() { body() } else { locked(self, body) }
    }

    /// The address in memory that the caller releases, and its length.
    pub fn packed_address(&self) -> Result<(Opaque, usize)> {
        Ok((ADDRESS.pack(&self.address.to_bytes())?, ADDRESS.size()))
    }
}

/// # Safety
/// `packed` must be a worker's address, ours or UCX's.
pub unsafe fn unpack_address(packed: *const u8) -> Result<Address> {
    let packed = NonNull::new(packed.cast_mut()).ok_or(Fault::Null("address"))?;
    // SAFETY: the caller's promise.
    let bytes = unsafe { ADDRESS.unpack(packed) }?;
    Ok(Address::from_bytes(&bytes)?)
}

exports! {
    fn ucp_worker_create(context: &Context, params: Record<ucp_worker_params_t>, worker_p: Out<Box<Worker>>) -> Status {
        worker_p.set(Box::new(Worker::new(context, &params)?));
        Ok(UCS_OK)
    }

    fn ucp_worker_destroy(worker: Box<Worker>) {
        drop(worker);
        Ok(())
    }

    fn ucp_worker_query(worker: &Worker, attr: Record<ucp_worker_attr_t>) -> Status {
        answer!(attr.thread_mode, UCP_WORKER_ATTR_FIELD_THREAD_MODE, worker.thread_mode);
        answer!(attr.max_am_header, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, ACTIVE_HEADER_MAX);
        answer!(attr.name, UCP_WORKER_ATTR_FIELD_NAME, name_field(&worker.name));
        answer!(attr.max_debug_string, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, DESCRIPTION_MAX);
        answer!(attr.address, UCP_WORKER_ATTR_FIELD_ADDRESS, worker.packed_address()?.0);
        answer!(attr.address_length, UCP_WORKER_ATTR_FIELD_ADDRESS, ADDRESS.size());
        Ok(UCS_OK)
    }

    fn ucp_worker_release_address(_worker: Opaque, address: Opaque) {
        // SAFETY: the caller gives back what it was given.
        unsafe { packed::release(address) };
        Ok(())
    }

    fn ucp_worker_address_query(address: *const u8, attr: Record<ucp_worker_address_attr_t>) -> Status {
        // SAFETY: the argument is an address.
        let identity = unsafe { unpack_address(address) }?.identity().ok_or(invalid("the address names no worker"))?;
        answer!(attr.worker_uid, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, identity.0);
        Ok(UCS_OK)
    }
}
