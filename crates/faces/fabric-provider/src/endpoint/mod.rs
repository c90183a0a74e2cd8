//! Endpoints and their contexts (`fi_endpoint(3)`).

mod connection;
mod options;
mod passive;
mod port;
mod setup;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crate::abi::*;
use crate::discovery::{Info, limits};

pub use options::{Family, Sizes};
pub use passive::{Offer, open_passive};

use crate::call::*;
use crate::completion_table::Route;
use crate::domain::Domain;
use crate::object::*;
use crate::transfer::{self, Channel};
use port::Port;
use setup::Setup;

/// The free bytes below which a multi-receive buffer is released, unless the caller says otherwise.
const MIN_MULTI_RECV: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Whole,
    /// It only makes contexts.
    Scalable,
    Transmit,
    Receive(usize),
    SharedReceive,
}

pub struct Endpoint {
    /// What transfers need. Enabling makes it.
    channel: OnceLock<Channel>,
    pub min_multi_recv: AtomicUsize,
    pub domain: Arc<Domain>,
    role: Role,
    caps: u64,
    /// A shared receive context has none. It is dropped before the queues and counters that it reports to.
    port: Option<Arc<Port>>,
    setup: Mutex<Setup>,
}

impl Endpoint {
    fn new(domain: &Arc<Domain>, role: Role, caps: u64, port: Option<Arc<Port>>) -> Self {
        let kind = port.as_ref().map_or(&domain.info, |port| &port.info).ep.r#type;
        Self {
            channel: OnceLock::new(),
            min_multi_recv: AtomicUsize::new(MIN_MULTI_RECV),
            domain: domain.clone(),
            role,
            caps,
            port,
            setup: Mutex::new(Setup::new(Sizes::of(kind))),
        }
    }

    #[inline(always)]
    pub fn enabled(&self) -> Option<&Channel> {
        self.channel.get()
    }

    pub fn channel(&self) -> Result<&Channel> {
        // Callers post to a shared receive context without enabling it.
        if self.role == Role::SharedReceive && self.enabled().is_none() {
            self.enable()?;
        }
        self.enabled().map_or_else(|| refuse(FI_EOPBADSTATE, "the endpoint is not enabled"), Ok)
    }

    /// Whether it has any of these capabilities.
    pub fn has(&self, caps: u64) -> bool {
        self.caps & caps != 0
    }

    /// The type of the endpoint, or of those that will share this context.
    pub fn kind(&self) -> u32 {
        self.port.as_ref().map_or(&self.domain.info, |port| &port.info).ep.r#type
    }

    fn port(&self) -> Result<&Arc<Port>> {
        self.port.as_ref().map_or_else(|| refuse(FI_EINVAL, "a shared receive context is not an endpoint"), Ok)
    }
}

impl Drop for Endpoint {
    /// Drops what is unfinished, silently.
    fn drop(&mut self) {
        let Some(channel) = self.enabled() else { return };
        self.domain.scheduler.forget(channel);
        let Ok(mut session) = channel.owner.enter() else { return };
        *session.face().route(channel.route) = Route::default();
        match self.role {
            Role::Receive(_) => session.cancel_all(channel.queue),
            Role::SharedReceive => {
                session.close_queue(channel.queue);
                session.face().close_route(channel.route);
            }
            Role::Whole | Role::Scalable | Role::Transmit => {}
        }
    }
}

/// What a `fid_ep` holds: an endpoint, with default flags that differ among its aliases.
pub struct Handle {
    pub endpoint: Arc<Endpoint>,
    tx_flags: AtomicU64,
    rx_flags: AtomicU64,
    named_in_events: AtomicBool,
}

impl Handle {
    #[inline(always)]
    pub fn tx_flags(&self) -> u64 {
        self.tx_flags.load(Relaxed)
    }

    #[inline(always)]
    pub fn rx_flags(&self) -> u64 {
        self.rx_flags.load(Relaxed)
    }

    /// The defaults that `flags` selects, and the rest of `flags`.
    fn defaults(&self, flags: u64) -> Result<(&AtomicU64, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&self.tx_flags, flags & !FI_TRANSMIT)),
            FI_RECV => Ok((&self.rx_flags, flags & !FI_RECV)),
            _ => refuse(FI_EINVAL, "the flags must have one of FI_TRANSMIT and FI_RECV"),
        }
    }

    fn set_defaults(&self, flags: u64) -> Result {
        self.defaults(flags).map(|(defaults, flags)| defaults.store(flags & DEFAULTS, Relaxed))
    }

    fn new(endpoint: Arc<Endpoint>, tx_flags: u64, rx_flags: u64) -> Self {
        let [tx_flags, rx_flags] = [tx_flags, rx_flags].map(|flags| AtomicU64::new(flags & DEFAULTS));
        Self { endpoint, tx_flags, rx_flags, named_in_events: AtomicBool::new(false) }
    }

    fn publish(self, context: *mut c_void) -> *mut fid_ep {
        let class = match self.endpoint.role {
            Role::Whole => FI_CLASS_EP,
            Role::Scalable => FI_CLASS_SEP,
            Role::Transmit => FI_CLASS_TX_CTX,
            Role::Receive(_) => FI_CLASS_RX_CTX,
            Role::SharedReceive => FI_CLASS_SRX_CTX,
        };
        let head = fid_ep {
            fid: fid_for::<Self>(class, context),
            ops: &OPS,
            cm: &connection::OPS,
            msg: &transfer::MSG_OPS,
            rma: &transfer::RMA_OPS,
            tagged: &transfer::TAGGED_OPS,
            atomic: &transfer::ATOMIC_OPS,
            collective: &transfer::COLLECTIVE_OPS,
        };
        publish(head, Arc::new(self))
    }
}

/// The flags that can be defaults.
const DEFAULTS: u64 = limits::TX_OP_FLAGS | limits::RX_OP_FLAGS | FI_TRIGGER | FI_FENCE | FI_COMMIT_COMPLETE;

impl Object for Handle {
    type Head = fid_ep;
    const CLASSES: &[usize] = &[FI_CLASS_EP, FI_CLASS_SEP, FI_CLASS_TX_CTX, FI_CLASS_RX_CTX, FI_CLASS_SRX_CTX];

    fn may_close(self: &Arc<Self>) -> Result {
        match (self.endpoint.role, &self.endpoint.port) {
            (Role::Scalable, Some(port)) => unshared(port),
            (Role::SharedReceive, _) => unshared(&self.endpoint),
            // Events name the `fid` that connected, so no alias may outlast it.
            _ if self.named_in_events.load(Relaxed) => unshared(&self.endpoint),
            _ => Ok(()),
        }
    }

    fn bind(self: &Arc<Self>, other: AnyObject, flags: u64) -> Result {
        self.endpoint.bind(other, flags)
    }

    unsafe fn control(self: &Arc<Self>, own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        match command {
            FI_ENABLE => self.endpoint.enable(),
            // SAFETY: the argument is null or a `uint64_t`.
            FI_SETOPSFLAG => self.set_defaults(*unsafe { required(argument.cast()) }?),
            FI_GETOPSFLAG => {
                // SAFETY: the argument is null or a `uint64_t`.
                let flags = unsafe { required_mut(argument.cast()) }?;
                *flags = self.defaults(*flags)?.0.load(Relaxed);
                Ok(())
            }
            FI_ALIAS => {
                // SAFETY: the argument is null or an `fi_alias`.
                let alias = unsafe { required(argument.cast::<fi_alias>()) }?;
                // SAFETY: its `fid` is null or writable.
                let out = unsafe { required_mut(alias.fid) }?;
                let handle = Self::new(self.endpoint.clone(), self.tx_flags(), self.rx_flags());
                handle.set_defaults(alias.flags)?;
                *out = handle.publish(own.context()?).cast();
                Ok(())
            }
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

/// A shared transmit context. A worker's queue of transmits is shared already, so this is only a name to bind.
struct SharedTransmit {
    domain: Arc<Domain>,
}

impl Object for SharedTransmit {
    type Head = fid_stx;
    const CLASSES: &[usize] = &[FI_CLASS_STX_CTX];
}

/// They take any `fid`, so they serve passive endpoints and shared transmit contexts too.
static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt: options::get,
    setopt: options::set,
    tx_ctx,
    rx_ctx,
    rx_size_left: size_left,
    tx_size_left: size_left,
};

declined! {
    fn size_left(*mut fid_ep) -> isize;
}

unsafe fn open_as(
    role: Role,
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> Result {
    // SAFETY: the domain's table led here, and `out` is null or valid.
    let (domain, out) = unsafe { (own::<Domain>(domain)?, required_mut(out)?) };
    // SAFETY: `info` is null or an `fi_info` of the caller's version.
    let info = unsafe { domain.fabric.read_info(info) }?;
    let Info { caps, tx, rx, ep, .. } = info;
    let contexts = if role == Role::Scalable { ep.rx_ctx_cnt.max(1) } else { 1 };
    if limits::caps(ep.r#type) == 0 || role == Role::Scalable && ep.r#type == FI_EP_MSG {
        return refuse(FI_EINVAL, "there is no such type of endpoint");
    }
    if contexts > limits::MAX_CONTEXTS || role == Role::Scalable && ep.tx_ctx_cnt > limits::MAX_CONTEXTS {
        return refuse(FI_EINVAL, "the endpoint has too many contexts");
    }
    // SAFETY: a connected endpoint's `handle` is null or open.
    let port = unsafe { Port::new(domain, info, contexts) }?;
    let endpoint = Endpoint::new(domain, role, caps, Some(port));
    *out = Handle::new(Arc::new(endpoint), tx.op_flags, rx.op_flags).publish(context);
    Ok(())
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    status(|| match flags {
        // SAFETY: the contract is the same.
        0 => unsafe { open_as(Role::Whole, domain, info, out, context) },
        _ => refuse(FI_EBADFLAGS, "an endpoint takes no flags"),
    })
}

pub unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract is the same.
    status(|| unsafe { open_as(Role::Scalable, domain, info, out, context) })
}

pub unsafe extern "C" fn open_shared_transmit(
    domain: *mut fid_domain,
    _attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the domain's table led here, and `out` is null or valid.
        let (domain, out) = unsafe { (own::<Domain>(domain)?.clone(), required_mut(out)?) };
        let head = fid_stx { fid: fid_for::<SharedTransmit>(FI_CLASS_STX_CTX, context), ops: &OPS };
        *out = publish(head, Arc::new(SharedTransmit { domain }));
        Ok(())
    })
}

pub unsafe extern "C" fn open_shared_receive(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the domain's table led here, and `attr` and `out` are null or valid.
        let (domain, out, attr) = unsafe { (own::<Domain>(domain)?, required_mut(out)?, attr.as_ref()) };
        let attr = attr.unwrap_or(&domain.info.rx);
        let caps = if attr.caps == 0 { domain.info.caps } else { attr.caps };
        let endpoint = Endpoint::new(domain, Role::SharedReceive, caps, None);
        *out = Handle::new(Arc::new(endpoint), 0, attr.op_flags).publish(context);
        Ok(())
    })
}

/// Makes a context of a scalable endpoint. `flags` are its defaults, if the caller gave attributes.
unsafe fn open_context(
    parent: *mut fid_ep,
    (role, index): (Role, c_int),
    flags: Option<u64>,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> Result {
    // SAFETY: the parent is open, and `out` is null or writable.
    let (parent, out) = unsafe { (expect::<Handle>(parent)?, required_mut(out)?) };
    let Endpoint { domain, caps, role: Role::Scalable, port: Some(port), .. } = &*parent.endpoint else {
        return refuse(FI_ENOSYS, "only a scalable endpoint has contexts");
    };
    let count = if role == Role::Transmit { port.info.ep.tx_ctx_cnt } else { port.info.ep.rx_ctx_cnt };
    if index as usize >= count.max(1) {
        return refuse(FI_EINVAL, "the endpoint has no context with this index");
    }
    let endpoint = Endpoint::new(domain, role, *caps, Some(port.clone()));
    endpoint.min_multi_recv.store(parent.endpoint.min_multi_recv.load(Relaxed), Relaxed);
    let (tx_flags, rx_flags) = (flags.unwrap_or(parent.tx_flags()), flags.unwrap_or(parent.rx_flags()));
    *out = Handle::new(Arc::new(endpoint), tx_flags, rx_flags).publish(context);
    Ok(())
}

unsafe extern "C" fn tx_ctx(
    parent: *mut fid_ep,
    index: c_int,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: every version of the attributes has this field. No reference covers them, since they have grown.
    let flags = (!attr.is_null()).then(|| unsafe { (*attr).op_flags });
    // SAFETY: the contract is the same.
    status(|| unsafe { open_context(parent, (Role::Transmit, index), flags, out, context) })
}

unsafe extern "C" fn rx_ctx(
    parent: *mut fid_ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `attr` is null or valid.
    let flags = unsafe { attr.as_ref() }.map(|attr| attr.op_flags);
    // SAFETY: the contract is the same.
    status(|| unsafe { open_context(parent, (Role::Receive(index as usize), index), flags, out, context) })
}

/// Cancels a receive that no message has matched, or an operation of which nothing has left. Others run their course.
unsafe extern "C" fn cancel(object: fid_t, context: *mut c_void) -> isize {
    posted(|| {
        // SAFETY: the object is open.
        let endpoint = &unsafe { expect::<Handle>(object.cast()) }?.endpoint;
        let (channel, context) = (endpoint.channel()?, context.addr());
        if context != 0 && !endpoint.domain.scheduler.cancel_operation(channel, context) {
            let mut session = channel.owner.enter()?;
            if !session.cancel_named(channel.queue, context as u64) && channel.transmits {
                session.cancel_queued(channel.port, context as u64);
            }
        }
        Ok(())
    })
}
