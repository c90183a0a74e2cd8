//! The identity that an endpoint has on the network. The contexts of a scalable endpoint share one.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::abi::*;
use crate::discovery::Info;
use crate::discovery::address::Format;
use selvedge_worker::{Address, Binding, PortId, PortOptions, QueueId};

use super::passive::{PassiveEndpoint, Request};
use crate::av::AddressVector;
use crate::call::*;
use crate::completion_table::{PortState, RouteId};
use crate::domain::{Domain, Owner};
use crate::eq::EventQueue;
use crate::object::*;

pub struct Port {
    pub domain: Arc<Domain>,
    pub info: Info,
    /// How many receive contexts peers may name.
    contexts: usize,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// What peers call us. A connected endpoint may have no name until it connects.
    pub name: Option<Address>,
    /// The sockets, until the port opens.
    binding: Option<Binding>,
    pub av: Option<Arc<AddressVector>>,
    pub eq: Option<Arc<EventQueue>>,
    /// What `fi_accept` answers.
    pub request: Option<Arc<Request>>,
    pub open: Option<Open>,
}

pub struct Open {
    pub owner: Owner,
    pub id: PortId,
    pub queues: Vec<QueueId>,
    /// Whether the only queue is that of a shared receive context.
    borrowed: bool,
    /// Operations may outlive a context, so its route stays until the port closes.
    pub routes: Vec<RouteId>,
}

impl Port {
    /// # Safety
    /// For `FI_EP_MSG`, `info.handle` is null or an open object. Otherwise it may be anything.
    pub unsafe fn new(domain: &Arc<Domain>, info: Info, contexts: usize) -> Result<Arc<Self>> {
        let port = Self { domain: domain.clone(), info, contexts, state: Mutex::default() };
        let source = port.info.source()?.map(|source| source.socket_addr());
        if !port.is_connected() {
            port.bind_to(source)?;
            return Ok(Arc::new(port));
        }
        let mut state = port.state();
        state.name = source.map(Address::plain);
        // SAFETY: the caller's promise.
        let handle = unsafe { AnyObject::new(port.info.handle) };
        if let Some(passive) = handle.downcast::<PassiveEndpoint>() {
            state.name = Some(Address::plain(passive.hand_over_name()?));
        } else if !handle.is_null() {
            state.request = Some(Request::adopt(handle)?);
        }
        drop(state);
        Ok(Arc::new(port))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn is_connected(&self) -> bool {
        self.info.ep.r#type == FI_EP_MSG
    }

    pub fn key(&self) -> Option<&Vec<u8>> {
        self.info.ep_key.as_ref().or(self.domain.info.domain_key.as_ref())
    }

    /// Takes a name and its sockets, in place of any that the port had.
    pub fn bind_to(&self, at: Option<SocketAddr>) -> Result {
        let mut state = self.state();
        if self.is_connected() {
            state.name = at.map(Address::plain);
            return Ok(());
        }
        if state.open.is_some() {
            return refuse(FI_EOPBADSTATE, "an endpoint's name is fixed once it is enabled");
        }
        (state.binding, state.name) = (None, None);
        let plain = self.domain.format != Format::Full;
        let listen = at.filter(|at| plain || at.port() != 0 || !at.ip().is_unspecified());
        // A port that the caller chose is one that it means to give out as a plain address.
        let admit_anyone = plain || listen.is_some_and(|at| at.port() != 0);
        let options = PortOptions { listen, admit_anyone, key: self.key().cloned() };
        let binding = Binding::open(&self.domain.settings, &options)?;
        state.name = Some(if plain { Address::plain(binding.socket_addr()) } else { binding.address() });
        state.binding = Some(binding);
        Ok(())
    }

    /// Starts serving peers on `owner`. `shared_queue` takes the place of our own, and must outlast the port.
    pub fn open(&self, state: &mut State, owner: &Owner, shared_queue: Option<QueueId>) -> Result {
        let binding = if self.is_connected() {
            state.eq = state.eq.take().or_else(|| self.domain.eq.get().cloned());
            if state.eq.is_none() {
                return refuse(FI_ENOEQ, "a connected endpoint needs an event queue");
            }
            let mut settings = self.domain.settings.clone();
            settings.key = self.key().cloned().or(settings.key);
            Binding::private(&settings)?
        } else if state.av.is_none() {
            return refuse(FI_ENOAV, "the endpoint needs an address vector");
        } else {
            state.binding.take().map_or_else(|| refuse(FI_EOPBADSTATE, "the endpoint has no name"), Ok)?
        };
        let borrowed = shared_queue.is_some();
        let mut session = owner.enter()?;
        let queues = match shared_queue {
            Some(queue) => vec![queue],
            None => (0..self.contexts).map(|_| session.open_queue()).collect(),
        };
        let id = session.open_port(binding, &queues).inspect_err(|_| {
            queues.iter().filter(|_| !borrowed).for_each(|&queue| session.close_queue(queue));
        })?;
        let addresses = state.av.as_ref().map(|av| av.addresses.clone());
        let contexts = vec![None; queues.len()];
        session.face().open_port(id, PortState { addresses, contexts, shared_queue, ..PortState::default() });
        drop(session);

        state.av.as_ref().inspect(|av| av.add_user(owner, id));
        self.domain.port_opened(owner);
        state.open = Some(Open { owner: owner.clone(), id, queues, borrowed, routes: Vec::new() });
        Ok(())
    }

    fn close(&self, state: &State, open: &Open) -> Result {
        let Open { owner, id, .. } = open;
        state.av.as_ref().inspect(|av| av.remove_user(owner, *id));
        self.domain.port_closed(owner);
        let connection = owner.enter()?.face().close_port(*id).connection;
        connection.inspect(|connection| connection.eq.forget(connection.endpoint.address()));
        // What was lost has been logged. `fi_close` has no way to fail and still close.
        _ = owner.close_port(*id);

        let mut session = owner.enter()?;
        open.queues.iter().filter(|_| !open.borrowed).for_each(|&queue| session.close_queue(queue));
        open.routes.iter().for_each(|&route| session.face().close_route(route));
        Ok(())
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let state = self.state();
        if let Some(request) = &state.request {
            // SAFETY: a request's handle ends with its endpoint, and `request` is a clone.
            unsafe { request.release() };
        }
        // It fails only in a child, which must leave its parent's port alone.
        let _ = state.open.as_ref().map(|open| self.close(&state, open));
    }
}
