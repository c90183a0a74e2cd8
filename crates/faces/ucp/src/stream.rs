//! Byte streams. A send travels as active messages, which the receiving endpoint keeps until they are read.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use crate::abi::*;
use selvedge_domain::Buffer;
use selvedge_worker::{Completion, Fetched, How, Protocol};

use crate::active::ActiveMessage;
use crate::active::{self, Word};
use crate::datatype::{Data, element_size};
use crate::endpoint::Endpoint;
use crate::export::{Out, Reply};
use crate::fault::{Fault, Result, Status, outcome_of};
use crate::generic;
use crate::handle::{self, Handle};
use crate::operation::{Param, queued};
use crate::request::{Kind, Request};
use crate::worker::Worker;

/// The longest message of a stream, and so the most by which an endpoint that nobody reads exceeds the budget.
const CHUNK: usize = 3 * generic::PIECE;

/// The receiving side of one endpoint's stream.
#[derive(Default)]
pub struct Stream {
    /// ActiveMessages whose bytes are here. The first has been read up to `offset`.
    ready: VecDeque<ActiveMessage>,
    offset: usize,
    available: usize,
    /// An active message whose bytes are still with the sender, and those behind it.
    later: VecDeque<ActiveMessage>,
    fetching: bool,
    readers: VecDeque<Reader>,
    /// Why nothing more will arrive.
    end: Option<Status>,
    /// Whether the endpoint is in its worker's [`Readable`].
    listed: bool,
}

struct Reader {
    request: Request,
    buffer: Buffer,
    filled: usize,
    /// The size of an element, or nothing if the whole buffer must be filled.
    element: Option<usize>,
    generic: bool,
}

impl Stream {
    pub fn new(end: Option<Status>) -> Self {
        Self { end, ..Self::default() }
    }

    pub fn has_bytes(&self) -> bool {
        self.available > 0
    }

    /// Moves the messages that have their bytes up to `ready`.
    fn advance(&mut self) {
        while !self.fetching
            && let Some(active_message) = self.later.pop_front_if(|active_message| active_message.announced().is_none())
        {
            self.available += active_message.payload().len();
            self.ready.push_back(active_message);
        }
    }

    /// Why no more bytes will become ready, if none will.
    fn dried_up(&self) -> Option<Status> {
        self.end.filter(|_| !self.fetching && self.later.is_empty())
    }

    /// Gives `reader` what there is. If that ends its receive, notes the outcome and returns true.
    fn serve(&mut self, worker: &Worker, reader: &mut Reader) -> bool {
        // What one send packed is unpacked on its own.
        let first = self.ready.front().filter(|_| reader.generic && reader.element.is_some());
        let offered = first.map_or(self.available, |active_message| active_message.payload().len() - self.offset);
        let mut wanted = offered.min(reader.buffer.len() - reader.filled);
        wanted -= reader.element.map_or(0, |element| wanted % element);
        let goal = reader.filled + wanted;
        while reader.filled < goal {
            let rest = &self.ready[0].payload()[self.offset..];
            let (step, left) = (rest.len().min(goal - reader.filled), rest.len());
            reader.buffer.write(reader.filled, &rest[..step]);
            (reader.filled, self.offset, self.available) =
                (reader.filled + step, self.offset + step, self.available - step);
            if let Some(active_message) = self.ready.pop_front_if(|_| step == left) {
                self.offset = 0;
                active_message.recycle(worker);
            }
        }
        let satisfied = reader.filled == reader.buffer.len() || reader.element.is_some() && reader.filled > 0;
        let outcome = if satisfied { Some(outcome_of(reader.buffer.settle_now())) } else { self.dried_up() };
        outcome.map(|outcome| reader.note(outcome)).is_some()
    }

    /// The request of the first reader, if its receive has ended.
    fn next_served(&mut self, worker: &Worker) -> Option<Request> {
        let mut reader = self.readers.pop_front()?;
        if self.serve(worker, &mut reader) {
            return Some(reader.request);
        }
        self.readers.push_front(reader);
        None
    }

    /// The next active message to fetch, unless one is on its way. Bytes that nobody waits for come only within the budget.
    fn next_announced(&mut self, worker: &Worker) -> Option<ActiveMessage> {
        let needed = self.available == 0 || !self.readers.is_empty();
        let fits = |len| worker.engine.enter().is_ok_and(|session| session.has_room_for(len));
        let active_message =
            self.later.pop_front_if(|active_message| !self.fetching && (needed || fits(active_message.active.len)))?;
        self.fetching = true;
        Some(active_message)
    }
}

impl Reader {
    fn note(&self, outcome: Status) {
        self.request.outcome.set(outcome);
        self.request.info.set(ucp_tag_recv_info_t { sender_tag: 0, length: self.filled });
    }
}

/// The endpoints that got data which no receive was waiting for.
#[derive(Default)]
pub struct Readable(RefCell<VecDeque<Rc<Endpoint>>>);

impl Readable {
    pub fn note(&self, ep: &Rc<Endpoint>) {
        let mut stream = ep.stream().borrow_mut();
        if ep.is_created() && has_unread(&stream) && !std::mem::replace(&mut stream.listed, true) {
            self.0.borrow_mut().push_back(Rc::clone(ep));
        }
    }

    fn next(&self) -> Option<Rc<Endpoint>> {
        std::iter::from_fn(|| self.0.borrow_mut().pop_front()).find(|ep| {
            let mut stream = ep.stream().borrow_mut();
            stream.listed = false;
            has_unread(&stream)
        })
    }
}

fn has_unread(stream: &Stream) -> bool {
    stream.readers.is_empty() && stream.available > 0
}

impl Endpoint {
    pub fn stream_arrived(self: &Rc<Self>, active_message: ActiveMessage) {
        let mut stream = self.stream().borrow_mut();
        let awaited = active_message.active.fetched != Fetched::No && std::mem::take(&mut stream.fetching);
        match (awaited, active_message.active.fetched) {
            (true, Fetched::Yes) => stream.later.push_front(active_message),
            (true, _) => {
                // What follows a gap must never be read.
                let status = *stream.end.get_or_insert(UCS_ERR_CONNECTION_RESET);
                stream
                    .later
                    .drain(..)
                    .chain([active_message])
                    .for_each(|active_message| active_message.release(self.worker(), status));
            }
            _ if active_message.active.len == 0 || stream.end.is_some() => {
                return active_message.release(self.worker(), stream.end.unwrap_or(UCS_OK));
            }
            _ => stream.later.push_back(active_message),
        }
        drop(stream);
        self.feed_readers();
    }

    /// Fails the receives that the bytes which have arrived cannot satisfy, now and later.
    pub fn end_stream(self: &Rc<Self>, status: Status) {
        self.stream().borrow_mut().end.get_or_insert(status);
        self.feed_readers();
    }

    /// Drops unread bytes, and cancels the receives.
    pub fn close_stream(&self) {
        let worker = self.worker();
        let stream = self.stream().replace(Stream { end: Some(UCS_ERR_CANCELED), ..Stream::default() });
        if stream.listed {
            worker.readable.0.borrow_mut().retain(|listed| !ptr::eq(&**listed, self));
        }
        stream
            .ready
            .into_iter()
            .chain(stream.later)
            .for_each(|active_message| active_message.release(worker, UCS_ERR_CONNECTION_RESET));
        for reader in stream.readers {
            reader.note(UCS_ERR_CANCELED);
            drop(reader.buffer);
            reader.request.complete(worker);
        }
    }

    fn feed_readers(self: &Rc<Self>) {
        let worker = self.worker();
        self.stream().borrow_mut().advance();
        let next = || self.stream().borrow_mut().next_served(worker);
        std::iter::from_fn(next).for_each(|request| request.complete(worker));
        worker.readable.note(self);
        self.fetch_announced();
    }

    fn fetch_announced(&self) {
        let next = self.stream().borrow_mut().next_announced(self.worker());
        if let Some(active_message) = next {
            active_message.fetch(self.worker());
        }
    }
}

#[inline(always)]
pub fn send(ep: Handle<Endpoint>, data: Data, param: Param) -> Result<Reply> {
    let word = ep.word.with(Word::STREAM);
    if param.may_finish() && active::send_now(&ep, word, &[], data.host_bytes(ep.worker(), param)) {
        return Ok(Reply::DONE);
    }
    send_any(ep, word, data, param)
}

#[inline(never)]
fn send_any(ep: Handle<Endpoint>, word: Word, data: Data, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    let source = data.source(param)?;
    if active::send_now(&ep, word, &[], source.buffer.contiguous()) {
        return worker.finished(param);
    }
    let how = How { protocol: Protocol::Paced, ..queued() };
    worker.post(param, ep.channel, |session, request| {
        let whole = source.for_request(request);
        if whole.len() <= CHUNK {
            return session.send_active(ep.channel, word.bits(), &[], whole, how, request);
        }
        session.group(request, |session, group| {
            (0..whole.len()).step_by(CHUNK).try_for_each(|offset| {
                // SAFETY: a buffer this long owns nothing. Its memory is the caller's until the request completes.
                let part = unsafe { whole.part(offset, CHUNK.min(whole.len() - offset)) };
                session.send_active(ep.channel, word.bits(), &[], part, how, Completion::Part(group)).map(drop)
            })
        })
    })
}

pub fn receive(ep: Handle<Endpoint>, data: Data, length: Option<Out<usize>>, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    let (request, buffer) = worker.begin_receive(data, param, Kind::Length)?;
    let element = element_size(param.datatype()).unwrap_or(1).max(1);
    let element = (!param.flag(UCP_STREAM_RECV_FLAG_WAITALL)).then_some(element);
    let generic = param.datatype() & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC;
    let mut reader = Reader { request, buffer, filled: 0, element, generic };

    let mut stream = ep.stream().borrow_mut();
    if stream.readers.is_empty() && stream.serve(worker, &mut reader) {
        length.inspect(|length| length.set(reader.filled));
        drop((stream, reader));
        ep.fetch_announced();
        return Ok(worker.end_now(param, request));
    }
    stream.readers.push_back(reader);
    drop(stream);
    // Only a linked peer is seen to die.
    worker.engine.enter()?.dial(ep.channel.peer);
    ep.fetch_announced();
    Ok(request.handle())
}

/// Lends the caller the unread bytes of the first active message.
fn receive_in_place(ep: &Endpoint, length: Out<usize>) -> Result<ucs_status_ptr_t> {
    let worker = ep.worker();
    let _held = worker.hold();
    let mut stream = ep.stream().borrow_mut();
    let Some(active_message) = stream.ready.pop_front() else {
        return stream
            .dried_up()
            .map_or(Ok(std::ptr::null_mut()), |status| Err(Fault::Call(status, "the stream has ended")));
    };
    let unread = &active_message.payload()[std::mem::take(&mut stream.offset)..];
    let (data, len) = (unread.as_ptr(), unread.len());
    stream.available -= len;
    drop(stream);
    ep.fetch_announced();
    worker.handlers.keep(data, active_message);
    length.set(len);
    Ok(data.cast_mut().cast())
}

exports! {
    fn ucp_stream_send_nbx(ep: Handle<Endpoint>, buffer: Opaque, count: usize, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        send(ep, unsafe { Data::new(buffer, count) }, param)
    }

    fn ucp_stream_recv_nbx(ep: Handle<Endpoint>, buffer: Opaque, count: usize, length: Option<Out<usize>>, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        receive(ep, unsafe { Data::new(buffer, count) }, length, param)
    }

    fn ucp_stream_recv_data_nb(ep: &Endpoint, length: Out<usize>) -> ucs_status_ptr_t {
        receive_in_place(ep, length)
    }

    fn ucp_stream_data_release(ep: Handle<Endpoint>, data: *const u8) {
        ep.worker().release_data(data)
    }

    fn ucp_stream_worker_poll(worker: &Worker, poll_eps: NonNull<ucp_stream_poll_ep_t>, max_eps: usize, _flags: u32) -> isize {
        let _held = worker.hold();
        let mut count = 0;
        for ep in std::iter::from_fn(|| worker.readable.next()).take(max_eps) {
            let user_data = ep.user_data.get().unwrap_or(ptr::null_mut());
            let entry = ucp_stream_poll_ep_t { ep: handle::to_caller(&ep), user_data, flags: 0, reserved: [0; 16] };
            // SAFETY: the array has `max_eps` entries.
            unsafe { poll_eps.offset(count).write(entry) };
            count += 1;
        }
        Ok(count)
    }
}
