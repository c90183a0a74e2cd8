//! Creates an endpoint from the caller's parameters, and says what it is connected to.

use std::ptr::{self, NonNull};
use std::rc::Rc;

use crate::abi::*;
use selvedge_worker::PeerInfo;

use crate::endpoint::{Endpoint, Role};
use crate::export::{Out, Record, name_field};
use crate::fault::{Fault, Result, Status, invalid, unsupported};
use crate::handle;
use crate::listener::{self, Incoming};
use crate::worker::{Worker, unpack_address};

fn create(worker: &Worker, params: &Record<ucp_ep_params_t>) -> Result<Rc<Endpoint>> {
    // The call consumes a connection request even if it fails.
    let incoming = given!(params.conn_request, UCP_EP_PARAM_FIELD_CONN_REQUEST).map(|request| {
        // SAFETY: the caller gives back what its connection handler was given.
        NonNull::new(request).map(|request| unsafe { Box::<Incoming>::from_raw(request.as_ptr().cast()) })
    });
    match given!(params.err_mode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE) {
        None | Some(UCP_ERR_HANDLING_MODE_NONE | UCP_ERR_HANDLING_MODE_PEER) => {}
        Some(UCP_ERR_HANDLING_MODE_FAILOVER) => return Err(unsupported("failover is not supported")),
        Some(_) => return Err(invalid("`err_mode` is not an error handling mode")),
    }
    let flags = given!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
    if let Some(incoming) = incoming {
        return incoming.ok_or(Fault::Null("conn_request"))?.accept(worker);
    }
    if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
        let to = given!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR).ok_or(invalid("`sockaddr` is required"))?;
        // SAFETY: the field is a socket address.
        let to = unsafe { listener::socket_address(to) }?;
        let from = given!(params.local_sockaddr, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
        // SAFETY: so is this one.
        let from = from.map(|from| unsafe { listener::socket_address(from) }).transpose()?;
        return listener::connect(worker, from, to, flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0);
    }
    let address = given!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    let missing = invalid("`address`, `conn_request`, or `sockaddr` with the client-server flag is required");
    // SAFETY: the field is a worker's address.
    let address = unsafe { unpack_address(address.ok_or(missing)?) }?;
    let twin = flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 && address == worker.address;
    Endpoint::open(worker, if twin { Role::Twin } else { Role::Worker }, |session| {
        session.resolve(worker.port, &address)
    })
}

/// Fills the caller's list of transports, which has one entry once the peer is up.
fn list_transports(ep: &Endpoint, info: Option<&PeerInfo>, mut list: ucp_transports_t) -> ucp_transports_t {
    let info = info.filter(|_| list.num_entries > 0 && !list.entries.is_null());
    list.num_entries = info.is_some().into();
    if let Some((transport, device)) = info.map(|info| ep.route(info)) {
        let entry = ucp_transport_entry_t { transport_name: transport.as_ptr(), device_name: device.as_ptr() };
        let len = list.entry_size.min(size_of_val(&entry));
        // SAFETY: the caller's list has room for one entry of its own size.
        unsafe { list.entries.cast::<u8>().copy_from_nonoverlapping((&raw const entry).cast(), len) };
    }
    list
}

exports! {
    fn ucp_ep_create(worker: &Worker, params: Record<ucp_ep_params_t>, ep_p: Out<Opaque>) -> Status {
        let _held = worker.hold();
        let ep = create(worker, &params)?;
        ep.configure(&params)?;
        ep_p.set(handle::to_caller(&ep));
        Ok(UCS_OK)
    }

    fn ucp_ep_query(ep: &Endpoint, attr: Record<ucp_ep_attr_t>) -> Status {
        let _held = ep.worker().hold();
        let info = ep.peer_info()?;
        answer!(attr.name, UCP_EP_ATTR_FIELD_NAME, name_field(&ep.name()));
        answer!(attr.user_data, UCP_EP_ATTR_FIELD_USER_DATA, ep.user_data.get().unwrap_or(ptr::null_mut()));
        if let Some(list) = given!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            answer!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS, list_transports(ep, info.as_ref(), list));
        }
        let ends = ep.worker().engine.enter()?.connection_ends(ep.channel.peer).filter(|_| ep.peer.is_connection);
        let ends = ends.ok_or(Fault::Call(UCS_ERR_NOT_CONNECTED, "the endpoint is not connected by socket address"));
        answer!(attr.local_sockaddr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, listener::stored(ends?.0));
        answer!(attr.remote_sockaddr, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR, listener::stored(ends?.1));
        Ok(UCS_OK)
    }
}
