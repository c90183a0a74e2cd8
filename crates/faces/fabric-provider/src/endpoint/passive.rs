//! Passive endpoints and the connection requests that they report (`fi_cm(3)`).

use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::discovery::Info;
use crate::discovery::address::Format;
use selvedge_base::settings::Settings;
use selvedge_worker::{Address, ConnectRequest, Listener};

use crate::call::*;
use crate::eq::{Event, EventQueue};
use crate::fabric::Fabric;
use crate::object::*;

/// The `handle` of a request's `fi_info`. It lasts until `fi_reject`, `fi_close`, or the close of its endpoint.
pub struct Request {
    pending: Mutex<Option<ConnectRequest>>,
    /// The address of the `fid`, while C has it.
    handle: AtomicUsize,
}

impl Request {
    /// Ties the request behind a handle to a new endpoint.
    pub fn adopt(handle: AnyObject) -> Result<Arc<Self>> {
        let request = handle.expect::<Self>()?;
        unshared(request).or_else(|_| refuse(FI_EINVAL, "the connection request has an endpoint already"))?;
        Ok(request.clone())
    }

    pub fn take(&self) -> Result<ConnectRequest> {
        lock(&self.pending).take().map_or_else(|| refuse(FI_EOPBADSTATE, "the request has been answered already"), Ok)
    }

    /// Frees the handle, if C still has it.
    ///
    /// # Safety
    /// Nobody uses the handle again, nor a reference that came from it. So `self` comes from a clone of the `Arc`.
    pub unsafe fn release(&self) {
        let handle = self.handle.swap(0, SeqCst);
        if handle != 0 {
            // SAFETY: the swap hands the published shell to one caller, who promises to be its last user.
            unsafe { withdraw::<Self>(ptr::with_exposed_provenance_mut(handle)) }
        }
    }
}

impl Object for Request {
    type Head = fid;
    const CLASSES: &[usize] = &[FI_CLASS_CONNREQ];

    fn may_close(self: &Arc<Self>) -> Result {
        self.handle.store(0, SeqCst);
        Ok(())
    }
}

/// A request that waits in an event queue. If it is dropped unread, it is rejected.
pub struct Offer {
    data: Vec<u8>,
    request: Option<ConnectRequest>,
    info: Info,
    /// The address of the `fi_info`, once a read or a peek has made it.
    published: Option<usize>,
}

impl Offer {
    fn new(request: ConnectRequest, mut info: Info, format: Format) -> Self {
        let (local, remote) = request.ends();
        info.src_addr = Some(format.encode(&Address::plain(local)));
        info.dest_addr = Some(format.encode(&Address::plain(remote)));
        Self { data: request.data().to_vec(), request: Some(request), info, published: None }
    }

    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Whether its client has left before the program has seen it.
    pub fn is_abandoned(&self) -> bool {
        self.request.as_ref().is_some_and(ConnectRequest::is_abandoned)
    }

    /// The address of the `fi_info` that the caller gets, and frees.
    pub fn publish(&mut self) -> Result<usize> {
        if let Some(info) = self.published {
            return Ok(info);
        }
        let info = self.info.to_c()?;
        let request = Arc::new(Request { pending: Mutex::new(self.request.take()), handle: AtomicUsize::new(0) });
        let handle = publish(fid_for::<Request>(FI_CLASS_CONNREQ, ptr::null_mut()), request.clone());
        request.handle.store(handle.expose_provenance(), SeqCst);
        // SAFETY: the `fi_info` is new, and nobody else has it yet.
        unsafe { (*info).handle = handle };
        Ok(*self.published.insert(info.expose_provenance()))
    }
}

/// Where requests go: a queue, and the address of the `fid` to name. Until there is one, they are rejected.
type Destination = Mutex<Option<(Arc<EventQueue>, usize)>>;

struct State {
    wanted: SocketAddr,
    listener: Option<Listener>,
    eq: Option<Arc<EventQueue>>,
}

pub struct PassiveEndpoint {
    _fabric: Arc<Fabric>,
    info: Info,
    pub format: Format,
    state: Mutex<State>,
    destination: Arc<Destination>,
}

impl PassiveEndpoint {
    /// Opens the socket if it is not open. That waits until a name is needed, since an early client would be rejected.
    pub fn name(&self) -> Result<SocketAddr> {
        let mut state = lock(&self.state);
        if let Some(listener) = &state.listener {
            return Ok(listener.socket_addr());
        }
        let (destination, info, format) = (self.destination.clone(), self.info.clone(), self.format);
        let on_request = move |request| {
            if let Some((eq, endpoint)) = &*lock(&destination) {
                eq.push(*endpoint, Event::Request(Box::new(Offer::new(request, info.clone(), format))));
            }
        };
        let key = self.info.ep_key.as_deref().or(self.info.domain_key.as_deref());
        let listener = Listener::open(Settings::process(), state.wanted, key, on_request)?;
        Ok(state.listener.insert(listener).socket_addr())
    }

    /// Its name, for an endpoint that connects from it. Unless it listens, it lets go of the port.
    pub fn hand_over_name(&self) -> Result<SocketAddr> {
        let name = self.name()?;
        if lock(&self.destination).is_none() {
            let mut state = lock(&self.state);
            (state.wanted, state.listener) = (name, None);
        }
        Ok(name)
    }

    pub fn set_name(&self, name: SocketAddr) -> Result {
        if lock(&self.destination).is_some() {
            return refuse(FI_EOPBADSTATE, "a passive endpoint's name is fixed once it listens");
        }
        let mut state = lock(&self.state);
        (state.wanted, state.listener) = (name, None);
        drop(state);
        self.name().map(drop)
    }

    pub fn listen(&self, own: usize) -> Result {
        let Some(eq) = lock(&self.state).eq.clone() else {
            return refuse(FI_ENOEQ, "a passive endpoint needs an event queue");
        };
        *lock(&self.destination) = Some((eq, own));
        self.name().map(drop).inspect_err(|_| *lock(&self.destination) = None)
    }
}

impl Drop for PassiveEndpoint {
    fn drop(&mut self) {
        let destination = lock(&self.destination).take();
        destination.inspect(|(eq, own)| eq.forget(*own));
    }
}

impl Object for PassiveEndpoint {
    type Head = fid_pep;
    const CLASSES: &[usize] = &[FI_CLASS_PEP];

    fn bind(self: &Arc<Self>, other: AnyObject, _flags: u64) -> Result {
        let eq = other.expect::<EventQueue>()?;
        super::setup::fill(&mut lock(&self.state).eq, eq.clone())
    }

    unsafe fn control(self: &Arc<Self>, _own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        match command {
            // Requests wait in the event queue, and beyond our share of descriptors in the longest backlog there is.
            FI_BACKLOG => non_null(argument).map(drop),
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

pub unsafe extern "C" fn open_passive(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the fabric's table led here, and `out` is null or valid.
        let (fabric, out) = unsafe { (own::<Fabric>(fabric)?, required_mut(out)?) };
        // SAFETY: `info` is null or an `fi_info` of the caller's version.
        let mut info = unsafe { fabric.read_info(info) }?;
        if info.ep.r#type != FI_EP_MSG {
            return refuse(FI_EINVAL, "a passive endpoint is of type FI_EP_MSG");
        }
        let anywhere = match info.addr_format {
            FI_SOCKADDR_IN6 => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
            _ => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
        };
        info.fabric.api_version = fabric.api_version;
        let wanted = info.source()?.map_or(anywhere, |source| source.socket_addr());
        let passive = PassiveEndpoint {
            _fabric: fabric.clone(),
            format: info.format()?,
            info,
            state: Mutex::new(State { wanted, listener: None, eq: None }),
            destination: Arc::default(),
        };
        let fid = fid_for::<PassiveEndpoint>(FI_CLASS_PEP, context);
        *out = publish(fid_pep { fid, ops: &super::OPS, cm: &super::connection::OPS }, Arc::new(passive));
        Ok(())
    })
}
