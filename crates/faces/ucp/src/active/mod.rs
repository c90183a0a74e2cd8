//! Active messages. Streams travel as these too.

mod message;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ptr;
use std::rc::Rc;

use crate::abi::*;
use selvedge_worker::{ACTIVE_HEADER_MAX, Active, Fetched, How, MessageId, Protocol, ShortActive};

use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::export::{Record, Reply, bytes};
use crate::fault::{Result, Status, invalid, outcome_of};
use crate::handle::{self, Handle};
use crate::operation::{Param, queued};
use crate::progress::Session;
use crate::request::Kind;
use crate::worker::Worker;
pub use message::ActiveMessage;

/// What travels with a message: the handler's id (16 bits), flags, and the far endpoint's number (the top 32).
#[derive(Clone, Copy)]
pub struct Word(u64);

impl Word {
    pub const STREAM: u64 = 1 << 16;
    const REPLY: u64 = 1 << 17;
    const CONNECTION: u64 = 1 << 18;

    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn to(number: u32, over_connection: bool) -> Self {
        Self(u64::from(number) << 32 | if over_connection { Self::CONNECTION } else { 0 })
    }

    #[inline(always)]
    pub fn with(self, bits: u64) -> Self {
        Self(self.0 | bits)
    }

    fn has(self, bit: u64) -> bool {
        self.0 & bit != 0
    }

    fn id(self) -> u16 {
        self.0 as u16
    }

    fn number(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

#[derive(Clone, Copy)]
pub enum Handler {
    Current(ucp_am_recv_callback_t, Opaque),
    /// It knows neither headers nor rendezvous.
    Legacy(ucp_am_callback_t, Opaque),
}

/// What a handler's `data` stands for.
#[derive(Clone, Copy)]
struct Descriptor {
    data: *const u8,
    len: usize,
    announced: Option<MessageId>,
}

impl Descriptor {
    fn of(active_message: &ActiveMessage) -> Self {
        Self {
            data: active_message.payload().as_ptr(),
            len: active_message.active.len,
            announced: active_message.announced(),
        }
    }
}

/// A copy of a short message. A handler may poll, or keep the payload, and neither must hold up the ring that brought it.
#[repr(C, align(64))]
struct Short {
    payload: [u8; ShortActive::LIMIT],
    header: [u8; ShortActive::LIMIT],
    len: usize,
    header_len: usize,
}

impl Short {
    #[cold]
    fn new() -> Box<Self> {
        Box::new(Self { payload: [0; _], header: [0; _], len: 0, header_len: 0 })
    }

    #[inline(always)]
    fn descriptor(&self) -> Descriptor {
        Descriptor { data: self.payload.as_ptr(), len: self.len, announced: None }
    }
}

/// A short message with its handler.
pub struct Accepted(Handler, Box<Short>);

/// What the caller has kept.
enum Held {
    Message(ActiveMessage),
    Short(Box<Short>),
}

impl Held {
    fn recycle(self, worker: &Worker) {
        if let Self::Message(active_message) = self {
            active_message.recycle(worker);
        }
    }
}

/// A worker's handlers, and the messages on their way through them.
pub struct Handlers {
    /// By id.
    table: RefCell<Vec<Option<Handler>>>,
    alignment: usize,
    arrived: RefCell<VecDeque<Active>>,
    /// The message whose handler is running, until the handler receives or releases it.
    running: Cell<Option<Descriptor>>,
    /// Messages and stream data that the caller keeps, by the address that it has.
    kept: RefCell<HashMap<*const u8, Held>>,
    /// Room for the next short message, unless a handler has it.
    spare: Cell<Option<Box<Short>>>,
}

impl Handlers {
    pub fn new(alignment: usize) -> Result<Self> {
        if !alignment.max(1).is_power_of_two() {
            return Err(invalid("`am_alignment` is not a power of two"));
        }
        let (table, arrived, running, kept) = Default::default();
        let spare = Cell::new((alignment <= align_of::<Short>()).then(Short::new));
        Ok(Self { table, alignment: alignment.max(1), arrived, running, kept, spare })
    }

    pub fn set(&self, id: u16, handler: Option<Handler>) {
        let (mut table, id) = (self.table.borrow_mut(), usize::from(id));
        if table.len() <= id {
            table.resize(id + 1, None);
        }
        table[id] = handler;
    }

    /// Takes every message that has arrived from the engine, and says whether any is waiting now.
    pub fn collect(&self, session: &mut Session) -> bool {
        let mut arrived = self.arrived.borrow_mut();
        arrived.extend(std::iter::from_fn(|| session.next_active()));
        !arrived.is_empty()
    }

    pub fn has_collected(&self) -> bool {
        !self.arrived.borrow().is_empty()
    }

    #[inline(always)]
    fn of(&self, word: Word) -> Option<Handler> {
        *self.table.borrow().get(usize::from(word.id()))?
    }

    /// Copies a message for its handler, unless it needs more than that.
    #[inline(always)]
    pub fn accept(&self, ShortActive { word, header, payload }: ShortActive) -> Option<Accepted> {
        let handler = self.of(Some(Word(word)).filter(|word| !word.has(Word::STREAM | Word::REPLY))?)?;
        let mut short = self.spare.take()?;
        selvedge_domain::copy(&mut short.header, header);
        selvedge_domain::copy(&mut short.payload, payload);
        (short.header_len, short.len) = (header.len(), payload.len());
        Some(Accepted(handler, short))
    }

    #[inline(never)]
    pub fn run_accepted(&self, Accepted(handler, mut short): Accepted) {
        let descriptor = short.descriptor();
        if self.run(handler, &short.header[..short.header_len], descriptor, ptr::null_mut()) == Some(UCS_INPROGRESS) {
            std::hint::cold_path();
            self.kept.borrow_mut().insert(descriptor.data, Held::Short(std::mem::replace(&mut short, Short::new())));
        }
        self.spare.set(Some(short));
    }

    /// Runs `handler`, and returns its verdict unless it has received or released the data itself.
    #[inline(always)]
    fn run(&self, handler: Handler, header: &[u8], descriptor: Descriptor, reply_ep: Opaque) -> Option<Status> {
        let (data, len) = (descriptor.data.cast_mut().cast(), descriptor.len);
        let form = if descriptor.announced.is_some() { UCP_AM_RECV_ATTR_FLAG_RNDV } else { UCP_AM_RECV_ATTR_FLAG_DATA };
        let recv_attr = form | if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
        let param = ucp_am_recv_param_t { recv_attr, reply_ep };
        let outer = self.running.replace(Some(descriptor));
        // SAFETY: the handler gets what it was given for, and the message outlives the call.
        let verdict = unsafe {
            match handler {
                Handler::Current(handler, argument) => {
                    handler(argument, header.as_ptr(), header.len(), data, len, &param)
                }
                Handler::Legacy(handler, argument) => handler(argument, data, len, reply_ep, UCP_CB_PARAM_FLAG_DATA),
            }
        };
        self.running.replace(outer).map(|_| verdict)
    }

    pub fn keep(&self, data: *const u8, active_message: ActiveMessage) {
        self.kept.borrow_mut().insert(data, Held::Message(active_message));
    }

    /// Takes back the caller's `data`. There is no message if its handler is still running.
    fn take(&self, data: *const u8) -> Result<(Descriptor, Option<Held>)> {
        if let Some(running) = self.running.get().filter(|running| running.data == data) {
            self.running.set(None);
            return Ok((running, None));
        }
        let kept = self.kept.borrow_mut().remove(&data);
        let kept = kept.ok_or(invalid("the data is not from this worker, or was released already"))?;
        let descriptor = match &kept {
            Held::Message(active_message) => Descriptor::of(active_message),
            Held::Short(short) => short.descriptor(),
        };
        Ok((descriptor, Some(kept)))
    }
}

impl Worker {
    /// Handles the messages that have been collected, and says how many there were.
    pub fn handle_collected(&self) -> u32 {
        let next = || self.handlers.arrived.borrow_mut().pop_front();
        std::iter::from_fn(next).map(|active| self.deliver(active.into())).count() as u32
    }

    /// Handles one message, and gives it back if it only needs recycling.
    #[inline(always)]
    pub fn handle_active(&self, active: Active) -> Option<Active> {
        let (word, data) = (Word(active.word), active.payload().as_ptr());
        let usual = !word.has(Word::STREAM | Word::REPLY)
            && active.pending.is_none()
            && active.fetched != Fetched::Failed
            && data.addr() & (self.handlers.alignment - 1) == 0;
        let Some(handler) = self.handlers.of(word).filter(|_| usual) else {
            self.deliver(active.into());
            return None;
        };
        let descriptor = Descriptor { data, len: active.len, announced: None };
        if self.handlers.run(handler, active.header(), descriptor, ptr::null_mut()) != Some(UCS_INPROGRESS) {
            return Some(active);
        }
        self.handlers.keep(data, active.into());
        None
    }

    #[inline(never)]
    fn deliver(&self, mut active_message: ActiveMessage) {
        let word = Word(active_message.active.word);
        let needs_endpoint = word.has(Word::STREAM | Word::REPLY);
        let ep = if needs_endpoint { self.endpoint_for(&active_message.active, word) } else { None };
        match &ep {
            None if needs_endpoint => return active_message.release(self, UCS_ERR_CONNECTION_RESET),
            Some(ep) if word.has(Word::STREAM) => return ep.stream_arrived(active_message),
            _ => {}
        }
        if active_message.active.fetched == Fetched::Failed {
            // Its send has failed, or its sender has gone.
            return active_message.recycle(self);
        }
        let Some(handler) = self.handlers.of(word) else {
            selvedge_base::fault!("dropped an active message with id {}, which has no handler", word.id());
            return active_message.release(self, UCS_OK);
        };
        if active_message.announced().is_some() && matches!(handler, Handler::Legacy(..)) {
            return active_message.fetch(self);
        }
        if active_message.align(self.handlers.alignment).is_none() {
            selvedge_base::fault!("lost an active message: there is no memory to align it in");
            return active_message.release(self, UCS_ERR_NO_MEMORY);
        }
        let (descriptor, reply_ep) =
            (Descriptor::of(&active_message), ep.as_ref().map_or(ptr::null_mut(), handle::to_caller));
        match self.handlers.run(handler, active_message.active.header(), descriptor, reply_ep) {
            None => active_message.recycle(self),
            Some(UCS_INPROGRESS) => self.handlers.keep(descriptor.data, active_message),
            Some(verdict) => active_message.release(self, verdict),
        }
    }

    /// The endpoint that is joined to the message's sender, unless the caller has closed it.
    fn endpoint_for(&self, active: &Active, word: Word) -> Option<Rc<Endpoint>> {
        let (id, number) = (active.source.peer, word.number());
        let mut session = self.engine.enter().ok()?;
        let peer = match self.peers.find(id) {
            Some(peer) if !peer.is_outlived(&session) => peer,
            None if word.has(Word::CONNECTION) => return None,
            _ => {
                session.retain(id);
                self.peers.adopt(&mut session, id, false)
            }
        };
        if let Some(ep) = peer.endpoints.borrow().get(&number) {
            return Some(Rc::clone(ep));
        }
        // A worker can still be answered after the caller has closed its own endpoint to it.
        let closed = peer.is_connection || word.has(Word::STREAM) && peer.has_created(number);
        if closed {
            return None;
        }
        // The peer's failure may have been dealt with, and the new endpoint must hear of it too.
        if let Some(error) = session.peer_error(id) {
            session.face().fail(id, error);
        }
        Endpoint::numbered(self, &mut session, &peer, number).ok()
    }

    /// Takes back data that a handler kept, or that was read from a stream.
    pub fn release_data(&self, data: *const u8) -> Result<()> {
        let _held = self.hold();
        let (descriptor, kept) = self.handlers.take(data)?;
        if let Some(message) = descriptor.announced {
            self.engine.enter()?.discard(message, 0);
        }
        if let Some(kept) = kept {
            kept.recycle(self);
        }
        Ok(())
    }

    fn receive_described(&self, descriptor: Descriptor, data: Data, param: Param) -> Result<Reply> {
        let (request, mut buffer) = self.begin_receive(data, param, Kind::Length).inspect_err(|fault| {
            if let Some((message, mut session)) = descriptor.announced.zip(self.engine.enter().ok()) {
                session.discard(message, fault.status().into());
            }
        })?;
        if let Some(message) = descriptor.announced {
            let start = |session: &mut Session| session.receive_claimed(message, buffer, request);
            return self.post_receive(param, Kind::Length, request, start);
        }
        // SAFETY: the descriptor's active message lives until this returns.
        buffer.write(0, unsafe { std::slice::from_raw_parts(descriptor.data, descriptor.len) });
        let fits = descriptor.len <= buffer.len();
        request.outcome.set(if fits { outcome_of(buffer.settle_now()) } else { UCS_ERR_MESSAGE_TRUNCATED });
        request.info.set(ucp_tag_recv_info_t { sender_tag: 0, length: descriptor.len });
        drop(buffer);
        Ok(self.received_now(param, Kind::Length, request))
    }
}

#[inline(always)]
fn send_by_shortcut(ep: Handle<Endpoint>, id: u16, header: &[u8], data: Data, param: Param) -> Option<Reply> {
    let bytes = data.short_bytes(ep.worker(), param).filter(|_| !param.flag(UCP_AM_SEND_FLAG_RNDV))?;
    let word = ep.word.with(u64::from(id) | if param.flag(UCP_AM_SEND_FLAG_REPLY) { Word::REPLY } else { 0 });
    let owed = ep.worker().engine.serial_shortcut()?.send_active(ep.channel.peer, word.0, header, bytes)?;
    Some(ep.settle(owed))
}

#[inline(always)]
pub fn send(ep: Handle<Endpoint>, id: u16, header: &[u8], data: Data, param: Param) -> Result<Reply> {
    let mut word = ep.word.with(id.into());
    if param.flag(UCP_AM_SEND_FLAG_REPLY) {
        word = word.with(Word::REPLY);
    }
    match (param.flag(UCP_AM_SEND_FLAG_EAGER), param.flag(UCP_AM_SEND_FLAG_RNDV)) {
        (false, false) => transmit(ep, word, header, data, param, Protocol::Auto),
        (true, false) => transmit(ep, word, header, data, param, Protocol::Eager),
        (false, true) => transmit_any(ep, word, header, data, param, Protocol::Rendezvous),
        (true, true) => Err(invalid("the flags ask for both the eager and the rendezvous protocol")),
    }
}

/// Sends a short message if that needs no request, and says whether it did.
#[inline(always)]
pub fn send_now(ep: &Endpoint, word: Word, header: &[u8], bytes: Option<&[u8]>) -> bool {
    let send = |bytes| {
        ep.worker()
            .engine
            .enter()
            .is_ok_and(|mut session| session.try_send_active(ep.channel.peer, word.0, header, bytes))
    };
    bytes.is_some_and(send)
}

#[inline(always)]
fn transmit(
    ep: Handle<Endpoint>,
    word: Word,
    header: &[u8],
    data: Data,
    param: Param,
    protocol: Protocol,
) -> Result<Reply> {
    if param.may_finish() && send_now(&ep, word, header, data.host_bytes(ep.worker(), param)) {
        return Ok(Reply::DONE);
    }
    transmit_any(ep, word, header, data, param, protocol)
}

#[inline(never)]
fn transmit_any(
    ep: Handle<Endpoint>,
    word: Word,
    header: &[u8],
    data: Data,
    param: Param,
    protocol: Protocol,
) -> Result<Reply> {
    if header.len() > ACTIVE_HEADER_MAX {
        return Err(invalid("the header is longer than `max_am_header`"));
    }
    let worker = ep.worker();
    let _held = worker.hold();
    let source = data.source(param)?;
    if protocol != Protocol::Rendezvous && send_now(&ep, word, header, source.buffer.contiguous()) {
        return worker.finished(param);
    }
    let how = How { protocol, ..queued() };
    worker.post(param, ep.channel, |session, request| {
        session.send_active(ep.channel, word.0, header, source.for_request(request), how, request)
    })
}

#[inline(always)]
fn handler_id(id: u32) -> Result<u16> {
    id.try_into().map_err(|_| invalid("the id of an active message is above 65535"))
}

exports_with_shortcuts! {
    fn ucp_am_send_nbx(
        ep: Handle<Endpoint>,
        id: u32,
        header: Opaque,
        header_length: usize,
        buffer: Opaque,
        count: usize,
        param: Param,
    ) -> Reply {
        // SAFETY: the caller's buffers.
        let (header, data) = unsafe { (bytes(header, header_length, "").ok()?, Data::new(buffer, count)) };
        send_by_shortcut(ep, id.try_into().ok()?, header, data, param)
    } else {
        // SAFETY: the caller's buffers.
        let (header, data) = unsafe { (bytes(header, header_length, "header")?, Data::new(buffer, count)) };
        send(ep, handler_id(id)?, header, data, param)
    }
}

exports! {
    fn ucp_worker_set_am_recv_handler(worker: &Worker, param: Record<ucp_am_handler_param_t>) -> Status {
        let id = given!(param.id, UCP_AM_HANDLER_PARAM_FIELD_ID).ok_or(invalid("`id` is required"))?;
        let callback = given!(param.cb, UCP_AM_HANDLER_PARAM_FIELD_CB).ok_or(invalid("`cb` is required"))?;
        let flags = given!(param.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
if flags & !(UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA) != 0 {
            return Err(invalid("`flags` has a bit that is no flag of a handler"));
        }
        let argument = given!(param.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or(ptr::null_mut());
        let _held = worker.hold();
        worker.handlers.set(handler_id(id)?, callback.map(|callback| Handler::Current(callback, argument)));
        Ok(UCS_OK)
    }

    fn ucp_am_recv_data_nbx(worker: &Worker, data_desc: *const u8, buffer: Opaque, count: usize, param: Param) -> Reply {
        let _held = worker.hold();
        let (descriptor, kept) = worker.handlers.take(data_desc)?;
        // SAFETY: the caller's buffer.
        let reply = worker.receive_described(descriptor, unsafe { Data::new(buffer, count) }, param);
        if let Some(kept) = kept {
            kept.recycle(worker);
        }
        reply
    }

    fn ucp_am_data_release(worker: &Worker, data: *const u8) {
        worker.release_data(data)
    }
}
