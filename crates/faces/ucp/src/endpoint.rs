//! Endpoints: their state, and how they fail and close.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::CString;
use std::ptr::NonNull;
use std::rc::Rc;

use crate::abi::*;
use selvedge_base::error::Error;
use selvedge_base::settings::Path;
use selvedge_worker::{ChannelId, Owed, PeerId, PeerInfo, Posted};

use crate::active::Word;
use crate::export::{Record, Reply, entity_name, guard};
use crate::fault::{Fault, Result, status_of};
use crate::flush::first_failure;
use crate::handle::{self, Handle};
use crate::operation::Param;
use crate::peer::Peer;
use crate::progress::Session;

use crate::stream::Stream;
use crate::worker::Worker;

/// `ucp_ep_t`. Its peer keeps it alive until it is closed.
pub struct Endpoint {
    worker: NonNull<Worker>,
    pub channel: ChannelId,
    /// What tells the far worker which of its endpoints a message is for.
    pub word: Word,
    pub peer: Rc<Peer>,
    number: u32,
    pub user_data: Cell<Option<Opaque>>,
    /// It is taken when it runs, or when the endpoint starts to close.
    on_error: Cell<Option<ucp_err_handler_t>>,
    /// Most endpoints have neither, and those of departed peers are kept in their thousands.
    name: OnceCell<Box<RefCell<String>>>,
    stream: OnceCell<Box<RefCell<Stream>>>,
}

impl Endpoint {
    /// The endpoint with this number. One is made if a message needs it before the caller has created it.
    pub fn numbered(worker: &Worker, session: &mut Session, peer: &Rc<Peer>, number: u32) -> Result<Rc<Self>> {
        if let Some(ep) = peer.endpoints.borrow().get(&number) {
            return Ok(Rc::clone(ep));
        }
        let ep = Rc::new(Self {
            worker: worker.into(),
            channel: session.open_channel(peer.id)?,
            word: Word::to(Peer::far_number(number), peer.is_connection),
            peer: Rc::clone(peer),
            number,
            user_data: Cell::new(None),
            on_error: Cell::new(None),
            name: OnceCell::new(),
            stream: OnceCell::new(),
        });
        worker.unheard.open(ep.channel);
        peer.endpoints.borrow_mut().insert(number, Rc::clone(&ep));
        Ok(ep)
    }

    /// The reply for what a shortcut has sent.
    #[inline(always)]
    pub fn settle(&self, owed: Owed) -> Reply {
        /// It cannot unwind, so that its caller may jump to it.
        #[cold]
        #[inline(never)]
        extern "C" fn ring(ep: &Endpoint) -> Reply {
            guard("a send", || {
                ep.worker().engine.ring(ep.channel.peer);
                Ok(Reply::DONE)
            })
        }
        if owed == Owed::Bell { ring(self) } else { Reply::DONE }
    }

    pub fn stream(&self) -> &RefCell<Stream> {
        self.stream.get_or_init(|| Box::new(Stream::new(self.peer.failure.get().map(status_of)).into()))
    }

    pub fn has_unread_stream(&self) -> bool {
        self.stream.get().is_some_and(|stream| stream.borrow().has_bytes())
    }

    #[inline(always)]
    pub fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: an endpoint is used only in calls on a worker that lives.
        unsafe { self.worker.as_ref() }
    }

    /// Whether the caller has created it. If not, it serves replies and keeps stream data until then.
    pub fn is_created(&self) -> bool {
        self.peer.has_created(self.number)
    }

    pub fn name(&self) -> String {
        self.name.get().map_or_else(|| format!("{self:p}"), |name| name.borrow().clone())
    }

    /// Makes the caller's next endpoint to the peer that `reach` retains.
    pub fn open(
        worker: &Worker,
        role: Role,
        reach: impl FnOnce(&mut Session) -> selvedge_base::error::Result<PeerId>,
    ) -> Result<Rc<Self>> {
        let mut session = worker.engine.enter()?;
        let id = reach(&mut session)?;
        if session.peer_error(id).is_some() {
            // A peer that was only lost is tried afresh.
            session.dial(id);
        }
        let peer = worker.peers.adopt(&mut session, id, role == Role::Connection);
        let ep = Self::numbered(worker, &mut session, &peer, peer.next_number(role == Role::Twin))?;
        // The peer may have failed before there was an endpoint to tell.
        if let Some(error) = session.peer_error(id) {
            session.face().fail(id, error);
        }
        drop(session);
        if ep.has_unread_stream() {
            worker.readable.note(&ep);
        }
        Ok(ep)
    }

    /// Takes the fields that may change after creation.
    pub fn configure(&self, params: &Record<ucp_ep_params_t>) -> Result<()> {
        if let Some(user_data) = given!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA) {
            self.user_data.set(Some(user_data));
        }
        if let name @ Some(_) = given!(params.name, UCP_EP_PARAM_FIELD_NAME) {
            // SAFETY: the field is a C string.
            let name = unsafe { entity_name(name, || self.name()) };
            self.name.get_or_init(Box::default).replace(name);
        }
        let handler = given!(params.err_handler, UCP_EP_PARAM_FIELD_ERR_HANDLER);
        let mode = given!(params.err_mode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
        if mode == Some(UCP_ERR_HANDLING_MODE_PEER) || handler.is_some_and(|handler| handler.cb.is_some()) {
            self.worker().engine.enter()?.watch(self.channel.peer);
        }
        if let Some(handler) = handler {
            self.on_error.set(Some(handler));
            // Only a linked peer is seen to die.
            self.worker().engine.enter()?.dial(self.channel.peer);
        }
        Ok(())
    }

    /// Fails the stream's receives, and runs the error handler.
    pub fn fail(self: &Rc<Self>, error: Error) {
        let status = status_of(error);
        if self.stream.get().is_some() {
            self.end_stream(status);
        }
        if let Some(ucp_err_handler_t { cb: Some(handler), arg }) = self.on_error.take() {
            // SAFETY: the handler gets what it was given for.
            unsafe { handler(self.user_data.get().unwrap_or(arg), handle::to_caller(self), status) };
        }
    }

    /// Takes the endpoint from its peer, and says whether that still had it.
    pub fn detach(&self) -> bool {
        self.worker().unheard.close(self.channel);
        self.peer.endpoints.borrow_mut().remove(&self.number).is_some()
    }

    /// Frees the endpoint, and cancels what is unfinished on it.
    fn remove(self: Rc<Self>) -> Result<()> {
        let (worker, peer) = (self.worker(), &self.peer);
        self.detach();
        if self.stream.get().is_some() {
            self.close_stream();
        }
        worker.ending_requests(|session| {
            session.cancel_channel(self.channel);
            if peer.is_connection {
                session.disconnect(peer.id);
            }
            worker.peers.prune(session, peer);
        })
    }

    /// What the engine knows of the peer, once it is up.
    pub fn peer_info(&self) -> Result<Option<PeerInfo>> {
        Ok(self.worker().engine.enter()?.peer_info(self.channel.peer).cloned())
    }

    /// The names of the transport and the device that reach the peer.
    pub fn route(&self, info: &PeerInfo) -> &(CString, CString) {
        self.peer.route.get_or_init(|| {
            let interfaces = selvedge_worker::interfaces(&self.worker().settings);
            let interface = interfaces.iter().find(|interface| interface.ip == info.ends.0.ip().to_canonical());
            let device = match info.path {
                Path::Loopback | Path::Shm => "memory",
                _ => interface.map_or("unknown", |interface| &interface.name),
            };
            let text = |name| CString::new(name).unwrap_or_default();
            Box::new((text(info.path.name()), text(device)))
        })
    }
}

/// What an endpoint is joined to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The endpoint of the same number in another worker, or itself.
    Worker,
    /// The endpoint that its own worker creates before or after it.
    Twin,
    Connection,
}

pub fn close(ep: Handle<Endpoint>, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    let (ep, channel) = (ep.retained(), ep.channel);
    if param.flag(UCP_EP_CLOSE_FLAG_FORCE) {
        ep.on_error.set(None);
        ep.remove()?;
        return worker.finished(param);
    }
    let closing = Rc::clone(&ep);
    let start = |session: &mut Session, request| {
        ep.on_error.set(None);
        // The peer of an endpoint for replies may be forgotten.
        if worker.peers.find(channel.peer).is_none() {
            Ok(Posted::Done)
        } else {
            session.close_channel(channel, request)
        }
    };
    worker.post_flush(param, Some(channel), start, move |worker, status| {
        let status = first_failure(status, worker.unheard.close(channel));
        closing.remove().map_or_else(Fault::status, |()| status)
    })
}

exports! {
    fn ucp_ep_close_nbx(ep: Handle<Endpoint>, param: Param) -> Reply {
        close(ep, param)
    }
}
