//! Connections by socket address.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use crate::abi::*;
use libc::sockaddr_storage;
use parking_lot::Mutex;
use selvedge_worker::ConnectRequest;
use socket2::{SockAddr, SockAddrStorage};

use crate::endpoint::{Endpoint, Role};
use crate::export::{Out, Record, bytes};
use crate::fault::{Result, Status, invalid};
use crate::handle::{self, Handle};
use crate::worker::Worker;

/// Starts the data of a connection request. The client's id follows.
const GREETING: &[u8] = b"ucp";

/// `ucp_conn_request_t`. Any worker may accept it, and dropping it rejects it.
pub struct Incoming {
    request: ConnectRequest,
    client_id: u64,
}

impl Incoming {
    fn new(request: ConnectRequest) -> Option<Self> {
        let Some(id) = request.data().strip_prefix(GREETING).and_then(|id| id.try_into().ok()) else {
            selvedge_base::fault!("rejected a connection from {}: it does not come through libucp", request.ends().1);
            return None;
        };
        Some(Self { request, client_id: u64::from_le_bytes(id) })
    }

    pub fn accept(self, worker: &Worker) -> Result<Rc<Endpoint>> {
        Endpoint::open(worker, Role::Connection, |session| session.accept(worker.port, self.request, &[]))
    }
}

pub fn connect(worker: &Worker, from: Option<SocketAddr>, to: SocketAddr, with_id: bool) -> Result<Rc<Endpoint>> {
    let data = [GREETING, &if with_id { worker.client_id } else { 0 }.to_le_bytes()].concat();
    Endpoint::open(worker, Role::Connection, |session| session.connect(worker.port, from, to, &data))
}

/// `ucp_listener_t`. Its worker keeps it alive until it is destroyed.
pub struct Listener {
    worker: *const Worker,
    /// Gone once the listener is destroyed, which its own handler may do.
    socket: RefCell<Option<selvedge_worker::Listener>>,
    address: SocketAddr,
    /// The service thread adds to it.
    waiting: Arc<Mutex<VecDeque<Incoming>>>,
    handler: ucp_listener_conn_callback_t,
    argument: Opaque,
    /// Whether the handler is of the older kind, which gets an endpoint instead of a request.
    accepts: bool,
}

pub type Listeners = RefCell<Vec<Rc<Listener>>>;

impl Listener {
    fn open(worker: &Worker, params: &Record<ucp_listener_params_t>) -> Result<Self> {
        let at =
            given!(params.sockaddr, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR).ok_or(invalid("`sockaddr` is required"))?;
        // SAFETY: the field is a socket address.
        let at = unsafe { socket_address(at) }?;
        let accept = given!(params.accept_handler, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        let either = accept.xor(given!(params.conn_handler, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER));
        let Some(ucp_listener_conn_handler_t { cb: Some(handler), arg: argument }) = either else {
            return Err(invalid("exactly one of `conn_handler` and `accept_handler` is required"));
        };

        let waiting = Arc::new(Mutex::new(VecDeque::new()));
        let (line, wakeup) = (Arc::clone(&waiting), Arc::clone(&worker.wakeup));
        let on_request = move |request| {
            let incoming = Incoming::new(request);
            let mut line = line.lock();
            // While the program stays away, callers may come and go. Sweeping only before it grows keeps that linear.
            if line.len() == line.capacity() {
                line.retain(|waiting: &Incoming| !waiting.request.is_abandoned());
                let kept = line.len();
                line.reserve(kept);
            }
            line.extend(incoming);
            drop(line);
            wakeup.knock();
        };
        let socket = selvedge_worker::Listener::open(&worker.settings, at, None, on_request)?;
        let (address, socket) = (socket.socket_addr(), RefCell::new(Some(socket)));
        Ok(Self { worker, socket, address, waiting, handler, argument, accepts: accept.is_some() })
    }

    fn next(&self) -> Option<Incoming> {
        self.socket.borrow().as_ref()?;
        std::iter::from_fn(|| self.waiting.lock().pop_front()).find(|incoming| !incoming.request.is_abandoned())
    }
}

impl Worker {
    /// Runs each listener's handler for the connections that wait.
    #[cold]
    pub fn offer_connections(&self) {
        let listeners = self.listeners.borrow().clone();
        for listener in listeners {
            while let Some(incoming) = listener.next() {
                let offered = match listener.accepts {
                    true => incoming.accept(self).map(|ep| handle::to_caller(&ep)),
                    false => Ok(Box::into_raw(Box::new(incoming)).cast()),
                };
                match offered {
                    // SAFETY: the handler gets the kind of handle that it was given for.
                    Ok(handle) => unsafe { (listener.handler)(handle, listener.argument) },
                    Err(fault) => _ = fault.report("accepting a connection"),
                }
            }
        }
    }
}

/// # Safety
/// `address` must be null, or readable for its length.
pub unsafe fn socket_address(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    let len = (address.addrlen as usize).min(size_of::<sockaddr_storage>());
    // SAFETY: the caller's promise.
    let given = unsafe { bytes(address.addr.cast(), len, "sockaddr.addr") }?;
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the bytes fit the storage, and are as many as are said.
    let parsed = unsafe {
        (&raw mut storage).cast::<u8>().copy_from_nonoverlapping(given.as_ptr(), len);
        SockAddr::new(storage, len as libc::socklen_t).as_socket()
    };
    let whole = parsed.filter(|&parsed| SockAddr::from(parsed).len() as usize <= len);
    whole.ok_or(invalid("`sockaddr` is not a whole IPv4 or IPv6 address"))
}

pub fn stored(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: the storage is a `sockaddr_storage`.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}

exports! {
    fn ucp_listener_create(
        worker: &Worker,
        params: Record<ucp_listener_params_t>,
        listener_p: Out<Opaque>,
    ) -> Status {
        let _held = worker.hold();
        let listener = Rc::new(Listener::open(worker, &params)?);
        listener_p.set(handle::to_caller(&listener));
        worker.listeners.borrow_mut().push(listener);
        Ok(UCS_OK)
    }

    fn ucp_listener_destroy(listener: Handle<Listener>) {
        // SAFETY: a listener is destroyed before its worker.
        let worker = unsafe { &*listener.worker };
        let _held = worker.hold();
        drop(listener.socket.take());
        worker.listeners.borrow_mut().retain(|listener| listener.socket.borrow().is_some());
        Ok(())
    }

    fn ucp_listener_query(listener: &Listener, attr: Record<ucp_listener_attr_t>) -> Status {
        answer!(attr.sockaddr, UCP_LISTENER_ATTR_FIELD_SOCKADDR, stored(listener.address));
        Ok(UCS_OK)
    }

    fn ucp_listener_reject(_listener: Opaque, conn_request: Box<Incoming>) -> Status {
        conn_request.request.reject(&[]);
        Ok(UCS_OK)
    }

    fn ucp_conn_request_query(conn_request: &Incoming, attr: Record<ucp_conn_request_attr_t>) -> Status {
        answer!(attr.client_address, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR, stored(conn_request.request.ends().1));
        answer!(attr.client_id, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID, conn_request.client_id);
        Ok(UCS_OK)
    }
}
