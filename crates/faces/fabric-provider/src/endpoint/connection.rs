//! Names and connections (`fi_cm(3)`).

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::abi::*;
use crate::discovery::address::Format;
use crate::discovery::limits::CM_DATA_SIZE;
use selvedge_worker::{Address, Error, PeerId, PortId, Session};

use super::passive::{PassiveEndpoint, Request};
use super::port::Port;
use super::{Endpoint, Handle};
use crate::call::*;
use crate::completion_table::{CompletionTable, Connection, Phase};
use crate::eq::Subject;
use crate::object::*;
use crate::transfer::Channel;

/// They check the class of their object, so they serve passive endpoints too.
pub static OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer,
    connect,
    listen,
    accept,
    reject,
    shutdown,
    join,
};

declined! {
    fn join(*mut fid_ep, *const c_void, u64, *mut *mut c_void, *mut c_void) -> c_int;
}

impl Endpoint {
    fn connected_port(&self) -> Result<&Port> {
        let port = self.port()?;
        if port.is_connected() { Ok(port) } else { refuse(FI_ENOSYS, "only FI_EP_MSG endpoints have connections") }
    }

    /// What `look` finds in the connection, if there is one.
    fn about_connection<R>(&self, look: impl FnOnce(&Connection) -> Option<R>) -> Result<Option<R>> {
        let Some(channel) = self.enabled() else { return Ok(None) };
        Ok(channel.owner.enter()?.face().port(channel.port).connection.as_ref().and_then(look))
    }
}

/// Gives an endpoint its one connection, which `start` makes and describes by its far end.
///
/// # Safety
/// `object` is null or an open object.
unsafe fn begin(
    object: *mut fid_ep,
    start: impl FnOnce(&mut Session<CompletionTable>, PortId) -> Result<(PeerId, SocketAddr)>,
) -> Result {
    // SAFETY: the caller's promise.
    let handle = unsafe { expect::<Handle>(object) }?;
    let port = handle.endpoint.connected_port()?;
    handle.endpoint.enable()?;
    let (channel, state) = (handle.endpoint.channel()?, port.state());
    let eq = state.eq.clone().ok_or(Errno(FI_ENOEQ))?;
    let local = state.name.map(|name| name.socket_addr()).filter(|name| name.port() != 0);

    let mut session = channel.owner.enter()?;
    if session.face().port(channel.port).connection.is_some() {
        return refuse(FI_EISCONN, "an endpoint connects only once");
    }
    // SAFETY: if `start` fails, its events are dropped below. Otherwise this `fid` is the last of the endpoint's to
    // close, and that drops them before it is freed.
    let endpoint = unsafe { Subject::new(object.cast()) };
    // The engine may tell of the connection before `start` returns.
    let remote = SocketAddr::from(([0; 4], 0));
    session.face().port(channel.port).connection =
        Some(Connection { eq, endpoint, remote, local, phase: Phase::Connecting });
    let started = start(&mut session, channel.port);
    let port = session.face().port(channel.port);
    let (peer, remote) = started.inspect_err(|_| {
        port.connection.take().inspect(|connection| connection.eq.forget(endpoint.address()));
    })?;
    port.peers = vec![Some(peer)];
    if let Some(connection) = &mut port.connection {
        connection.remote = remote;
    }
    handle.named_in_events.store(true, Relaxed);
    // The caller now waits on its event queue, which makes no progress.
    session.hand_over(Waker::noop());
    Ok(())
}

/// Waits until an acceptance has left. A shutdown before that would reach the client as a rejection.
fn await_link(channel: &Channel) {
    const PATIENCE: Duration = Duration::from_secs(2);
    let is_settled = |session: &mut Session<CompletionTable>| {
        let peer = session.face().peer(channel.port, 0)?;
        (session.peer_info(peer).is_some() || session.peer_error(peer).is_some()).then_some(())
    };
    // If it is late, it still leaves by itself.
    _ = channel.owner.block_on(Some(Instant::now() + PATIENCE), is_settled);
}

/// # Safety
/// As [`array`].
unsafe fn connection_data<'a>(data: *const c_void, len: usize) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    unsafe { array(data.cast(), len, CM_DATA_SIZE) }
}

unsafe extern "C" fn connect(object: *mut fid_ep, to: *const c_void, data: *const c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: the object is open, and the data has `len` bytes.
        let (port, data) =
            unsafe { (expect::<Handle>(object)?.endpoint.connected_port()?, connection_data(data, len)?) };
        let to = match port.info.destination() {
            Ok(Some(destination)) if to.is_null() => destination,
            // SAFETY: the address is null or in the domain's format.
            _ => unsafe { port.domain.format.read(to) }?,
        };
        let to = to.socket_addr();
        // An entry that was asked for without a destination has a source all the same, perhaps of the other family.
        let fits = |from: &SocketAddr| from.port() != 0 || from.is_ipv4() == to.is_ipv4();
        let from = port.state().name.map(|name| name.socket_addr()).filter(fits);
        // SAFETY: the object is open.
        unsafe { begin(object, |session, port| Ok((session.connect(port, from, to, data)?, to))) }
    })
}

unsafe extern "C" fn accept(object: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: the object is open.
        let endpoint = &unsafe { expect::<Handle>(object) }?.endpoint;
        // SAFETY: the data has `len` bytes.
        let (port, data) = (endpoint.connected_port()?, unsafe { connection_data(data, len) }?);
        let Some(request) = port.state().request.clone() else {
            return refuse(FI_EOPBADSTATE, "the endpoint was not made from a connection request");
        };
        let start = |session: &mut Session<CompletionTable>, port| {
            let request = request.take()?;
            let (local, remote) = request.ends();
            // Before the client can hear, so that the event comes ahead of that client's next request.
            if let Some(connection) = &mut session.face().port(port).connection {
                connection.came_up(Some(local), &[]);
            }
            Ok((session.accept(port, request, data)?, remote))
        };
        // SAFETY: the object is open.
        unsafe { begin(object, start) }?;
        await_link(endpoint.channel()?);
        Ok(())
    })
}

unsafe extern "C" fn reject(_passive: *mut fid_pep, handle: fid_t, data: *const c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: the handle is null or open, and the data has `len` bytes.
        let (request, data) = unsafe { (expect::<Request>(handle)?.clone(), connection_data(data, len)?) };
        request.take()?.reject(data);
        // SAFETY: the caller gives the handle up, and `request` is a clone.
        unsafe { request.release() };
        Ok(())
    })
}

unsafe extern "C" fn listen(passive: *mut fid_pep) -> c_int {
    // SAFETY: the object is open.
    status(|| unsafe { expect::<PassiveEndpoint>(passive) }?.listen(passive.expose_provenance()))
}

unsafe extern "C" fn shutdown(object: *mut fid_ep, _flags: u64) -> c_int {
    status(|| {
        // SAFETY: the object is open.
        let endpoint = &unsafe { expect::<Handle>(object) }?.endpoint;
        let channel = endpoint.connected_port().and_then(|_| endpoint.channel())?;
        let mut session = channel.owner.enter()?;
        let port = session.face().port(channel.port);
        let (Some(peer), Some(connection)) = (port.peer(0), &mut port.connection) else {
            return refuse(FI_ENOTCONN, "the endpoint has no connection");
        };
        connection.ended(Error::Cancelled, &[]);
        session.disconnect(peer);
        if channel.receives {
            session.cancel_all(channel.queue);
        }
        session.hand_over(Waker::noop());
        Ok(())
    })
}

unsafe extern "C" fn setname(object: fid_t, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the object is open.
    let object = unsafe { AnyObject::new(object) };
    let decode = |format: Format| -> Result<SocketAddr> {
        // SAFETY: the name has `len` bytes.
        Ok(format.decode(unsafe { array(name.cast::<u8>(), len, isize::MAX as usize) }?)?.socket_addr())
    };
    status(|| match object.downcast::<PassiveEndpoint>() {
        Some(passive) => passive.set_name(decode(passive.format)?),
        None => {
            let port = object.expect::<Handle>()?.endpoint.port()?;
            port.bind_to(Some(decode(port.domain.format)?))
        }
    })
}

unsafe extern "C" fn getname(object: fid_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the object is open, and `out` has room for `*len` bytes.
    let (object, out) = unsafe { (AnyObject::new(object), OutBuffer::new(out, len)) };
    status(|| {
        if let Some(passive) = object.downcast::<PassiveEndpoint>() {
            return out.fill(&passive.format.encode(&Address::plain(passive.name()?)));
        }
        let endpoint = &object.expect::<Handle>()?.endpoint;
        let name = endpoint.port()?.state().name;
        match endpoint.about_connection(|connection| connection.local)?.map(Address::plain).or(name) {
            Some(name) => out.fill(&endpoint.domain.format.encode(&name)),
            None => refuse(FI_EADDRNOTAVAIL, "the endpoint has no name yet"),
        }
    })
}

unsafe extern "C" fn getpeer(object: *mut fid_ep, out: *mut c_void, len: *mut usize) -> c_int {
    status(|| {
        // SAFETY: the object is open, and `out` has room for `*len` bytes.
        let (endpoint, out) = unsafe { (&expect::<Handle>(object)?.endpoint, OutBuffer::new(out, len)) };
        endpoint.connected_port()?;
        match endpoint.about_connection(|connection| Some(connection.remote))? {
            Some(remote) => out.fill(&endpoint.domain.format.encode(&Address::plain(remote))),
            None => refuse(FI_ENOTCONN, "the endpoint has no connection"),
        }
    })
}
