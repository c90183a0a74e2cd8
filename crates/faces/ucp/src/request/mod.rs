//! Requests, and how they complete.
//!
//! The caller's handle points just past a [`Header`], at the bytes that the caller asked to have in each request.

mod pool;

use std::cell::Cell;
use std::ffi::c_char;
use std::mem::transmute;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI8};

use crate::abi::*;
use selvedge_worker::{ChannelId, ReceiveId, Received};

use crate::export::{Argument, Out, Record, Reply};
use crate::fault::{Fault, Result, Status, invalid, outcome_of};
use crate::place;
use crate::worker::Worker;
pub use pool::{Pool, UserPart};

/// It keeps the caller's part aligned as `malloc` would.
pub const HEADER_SIZE: usize = size_of::<Header>().next_multiple_of(16);
/// Room for what `ucp_request_query` says of a request.
pub const DESCRIPTION_MAX: usize = 64;

/// What a callback is told beside the status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Tag,
    Length,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    /// The caller will free it.
    Caller,
    /// It goes back to the pool when it completes.
    Operation,
    Pool,
    /// The caller will free it, and its worker has gone.
    Heir,
}

/// Work on the caller's thread between the engine's outcome and the completion. It may change the status.
pub type Epilogue = Box<dyn FnOnce(&Worker, Request, Status) -> Status>;

/// The engine's half writes `outcome`, `info` and `next` until the request is taken from its [`Line`]. Everything
/// else belongs to the caller's half.
#[repr(C)]
pub struct Header {
    /// What the caller sees. Any thread may read it.
    status: AtomicI8,
    /// Once it has failed: whether the caller has learnt that.
    heard: AtomicBool,
    kind: Cell<Kind>,
    holder: Cell<Holder>,
    pub outcome: Cell<Status>,
    next: Cell<Option<Request>>,
    callback: Cell<AnyCallback>,
    user_data: Cell<Opaque>,
    pub info: Cell<ucp_tag_recv_info_t>,
    /// Names an unfinished tagged receive. For any other request it is stale.
    pub receive: Cell<ReceiveId>,
    /// Null if no pool wants the memory back.
    worker: Cell<*const Worker>,
    epilogue: Cell<Option<Epilogue>>,
    /// The channel of a request that is no receive, unless it is the worker's own.
    pub channel: Cell<Option<ChannelId>>,
}

impl Header {
    #[inline(always)]
    fn new(worker: *const Worker) -> Self {
        Self {
            status: AtomicI8::new(UCS_INPROGRESS),
            heard: AtomicBool::new(false),
            channel: Cell::new(None),
            kind: Cell::new(Kind::Plain),
            holder: Cell::new(Holder::Caller),
            outcome: Cell::new(UCS_OK),
            next: Cell::new(None),
            callback: Cell::new(None),
            user_data: Cell::new(ptr::null_mut()),
            info: Cell::new(ucp_tag_recv_info_t { sender_tag: 0, length: 0 }),
            receive: Cell::new(ReceiveId::from_bits(u64::MAX)),
            worker: Cell::new(worker),
            epilogue: Cell::new(None),
        }
    }
}

/// A pointer to a header that stays valid until the request has completed and its holder has let go.
#[derive(Clone, Copy)]
pub struct Request(NonNull<Header>);

// SAFETY: the two halves of a worker use different fields, or hand the request over inside a session.
unsafe impl Send for Request {}

impl Deref for Request {
    type Target = Header;

    #[inline(always)]
    fn deref(&self) -> &Header {
        // SAFETY: the type's contract.
        unsafe { self.0.as_ref() }
    }
}

impl Argument for Request {
    type Raw = Opaque;

    #[inline(always)]
    unsafe fn check(handle: Opaque, name: &'static str) -> Result<Self> {
        // Null and the statuses are no addresses of a program's.
        if handle.addr() as isize <= 0 {
            return Err(if handle.is_null() { Fault::Null(name) } else { invalid("a status was passed as a request") });
        }
        // SAFETY: a handle follows its header.
        Ok(Self(unsafe { NonNull::new_unchecked(handle.byte_sub(HEADER_SIZE).cast()) }))
    }
}

impl Request {
    /// Makes a request in the caller's own memory.
    ///
    /// # Safety
    /// The [`HEADER_SIZE`] bytes before `handle` must be ours until the request completes.
    #[inline(always)]
    pub unsafe fn borrowed(handle: Opaque) -> Result<Self> {
        // SAFETY: the caller's promise.
        let request = unsafe { Self::check(handle, "param.request") }?;
        if !request.0.is_aligned() {
            return Err(invalid("`param.request` is not aligned to 8 bytes"));
        }
        // SAFETY: as above.
        unsafe { request.0.write(Header::new(ptr::null())) };
        Ok(request)
    }

    /// The request that an operation returned, if it returned one.
    pub fn of(reply: Reply) -> Option<Self> {
        // SAFETY: a reply holds no other pointer.
        unsafe { Self::check(reply.as_ptr(), "") }.ok()
    }

    #[inline(always)]
    pub fn handle(self) -> Reply {
        // SAFETY: a handle follows its header.
        unsafe { Reply::request(self.0.as_ptr().wrapping_byte_add(HEADER_SIZE).cast()) }
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        let status = self.status.load(Acquire);
        if status < 0 {
            std::hint::cold_path();
            self.heard.store(true, Relaxed);
        }
        status
    }

    /// Passes a failure on to the next flush, since the caller has let go of the request without learning of it.
    #[cold]
    #[inline(never)]
    fn pass_on_failure(self, worker: &Worker, status: Status) {
        if !self.heard.load(Relaxed) && self.kind.get() == Kind::Plain {
            worker.unheard.note(self.channel.get(), status);
        }
    }

    /// # Safety
    /// `callback` must be of the type that `kind` stands for, or of its older form without `user_data`.
    #[inline(always)]
    pub unsafe fn notify(self, kind: Kind, callback: AnyCallback, user_data: Opaque) {
        self.kind.set(kind);
        self.callback.set(callback);
        self.user_data.set(user_data);
    }

    pub fn set_epilogue(self, epilogue: impl FnOnce(&Worker, Request, Status) -> Status + 'static) {
        self.epilogue.set(Some(Box::new(epilogue)));
    }

    /// Notes how a receive ended.
    #[inline(always)]
    pub fn record(self, message: &Received) {
        self.info.set(info_of(message));
        self.outcome.set(outcome_of(message.result));
    }

    /// Runs the epilogue, and returns the final status.
    #[inline(always)]
    pub fn conclude(self, worker: &Worker) -> Status {
        #[cold]
        #[inline(never)]
        fn run(epilogue: Epilogue, worker: &Worker, request: Request) -> Status {
            epilogue(worker, request, request.outcome.get())
        }
        match self.epilogue.take() {
            None => self.outcome.get(),
            Some(epilogue) => run(epilogue, worker, self),
        }
    }

    /// Shows the outcome to the caller, who may free or reuse the request from then on.
    #[inline(always)]
    pub fn complete(self, worker: &Worker) {
        self.show(worker, self.conclude(worker), self.kind.get());
    }

    /// As [`complete`](Self::complete), for a tagged receive that has succeeded and has its `info`.
    #[inline(always)]
    pub fn complete_received(self, worker: &Worker) {
        #[cold]
        #[inline(never)]
        fn with_epilogue(request: Request, worker: &Worker) {
            request.outcome.set(UCS_OK);
            request.complete(worker);
        }
        // SAFETY: nothing else refers to the cell's contents.
        if unsafe { (*self.epilogue.as_ptr()).is_some() } {
            return with_epilogue(self, worker);
        }
        self.show(worker, UCS_OK, Kind::Tag);
    }

    #[inline(always)]
    fn show(self, worker: &Worker, status: Status, kind: Kind) {
        let (holder, user_data) = (self.holder.get(), self.user_data.get());
        let (callback, info, handle) = (self.callback.get(), self.info.as_ptr(), self.handle().as_ptr());
        if status < 0 {
            std::hint::cold_path();
            self.heard.store(callback.is_some(), Relaxed);
            if holder == Holder::Operation {
                self.pass_on_failure(worker, status);
            }
        }
        self.status.store(status, Release);
        if let Some(callback) = callback {
            type Any = unsafe extern "C" fn();
            // SAFETY: the promise of `notify`. C's calling conventions let an older form ignore the last argument.
            unsafe {
                match kind {
                    Kind::Tag => {
                        transmute::<Any, ucp_tag_recv_nbx_callback_t>(callback)(handle, status, info, user_data)
                    }
                    Kind::Plain => transmute::<Any, ucp_send_nbx_callback_t>(callback)(handle, status, user_data),
                    Kind::Length => {
                        let length = (*info).length;
                        transmute::<Any, ucp_stream_recv_nbx_callback_t>(callback)(handle, status, length, user_data)
                    }
                }
            }
        }
        if holder == Holder::Operation {
            worker.requests.put(self);
        }
    }

    /// Ends a request that the caller is not given. Open MPI still reads the status from its own memory.
    #[inline(always)]
    pub fn withdraw(self, worker: &Worker, status: Status) {
        self.status.store(status, Release);
        if !self.worker.get().is_null() {
            worker.requests.put(self);
        }
    }

    /// Ends a request whose operation did not start.
    #[cold]
    pub fn abandon(self, worker: &Worker, fault: Fault) -> Fault {
        drop(self.epilogue.take());
        self.withdraw(worker, fault.status());
        fault
    }

    /// As [`release`](Self::release), if it has succeeded and that needs no lock.
    #[inline(always)]
    fn release_at_once(self) -> Option<()> {
        // SAFETY: a worker clears the pointer in its requests when it is destroyed.
        let worker = unsafe { self.worker.get().as_ref() }.filter(|worker| worker.lock.is_none())?;
        (self.holder.get() == Holder::Caller && self.status.load(Relaxed) == UCS_OK).then(|| worker.requests.put(self))
    }

    /// Lets go of the request, now or when it completes. With `silence`, its callback will not run.
    #[inline(always)]
    pub fn release(self, silence: bool) {
        // SAFETY: a worker clears the pointer in its requests when it is destroyed.
        let Some(worker) = (unsafe { self.worker.get().as_ref() }) else {
            if self.holder.get() == Holder::Heir {
                // SAFETY: the pool left it to the caller, who now gives it up.
                unsafe { libc::free(self.0.as_ptr().cast()) };
            }
            return;
        };
        worker.holding(move || match (self.holder.get(), self.status.load(Relaxed)) {
            (Holder::Caller, UCS_INPROGRESS) => {
                self.holder.set(Holder::Operation);
                self.callback.set(self.callback.get().filter(|_| !silence));
            }
            (Holder::Caller, UCS_OK) => worker.requests.put(self),
            (Holder::Caller, failure) => {
                self.pass_on_failure(worker, failure);
                worker.requests.put(self);
            }
            (Holder::Operation | Holder::Pool | Holder::Heir, _) => {}
        });
    }
}

/// As in UCX, a truncated message gives its whole length.
#[inline(always)]
pub fn info_of(message: &Received) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t { sender_tag: message.tag, length: message.full_len }
}

/// Requests that have ended, in order.
#[derive(Clone, Copy, Default)]
pub struct Line {
    first: Option<Request>,
    /// Meaningful only while there is a first.
    last: Option<Request>,
}

impl Line {
    #[inline(always)]
    pub fn push(&mut self, request: Request) {
        request.next.set(None);
        match (self.first, self.last.replace(request)) {
            (Some(_), Some(last)) => last.next.set(Some(request)),
            _ => self.first = Some(request),
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[inline(always)]
    pub fn take(&mut self) -> Self {
        Self { first: self.first.take(), last: self.last }
    }

    /// Puts `later` behind its own requests.
    pub fn append(&mut self, later: Self) {
        match (self.first, self.last, later.first) {
            (_, _, None) => {}
            (Some(_), Some(last), first) => {
                last.next.set(first);
                self.last = later.last;
            }
            _ => *self = later,
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Request> {
        let request = self.first?;
        self.first = request.next.get();
        Some(request)
    }
}

/// The status of a tagged receive, with its details if it has completed.
#[inline(always)]
pub fn test(request: Request, info: Option<Out<ucp_tag_recv_info_t>>) -> Status {
    let status = request.status();
    if status != UCS_INPROGRESS
        && request.kind.get() == Kind::Tag
        && let Some(info) = info
    {
        info.set(request.info.get());
    }
    status
}

exports_with_shortcuts! {
    fn ucp_request_free(request: Request) -> () {
        request.release_at_once()
    } else {
        request.release(true);
        Ok(())
    }
}

exports! {
    fn ucp_request_check_status(request: Request) -> Status {
        Ok(request.status())
    }

    fn ucp_tag_recv_request_test(request: Request, info: Option<Out<ucp_tag_recv_info_t>>) -> Status {
        Ok(test(request, info))
    }

    fn ucp_stream_recv_request_test(request: Request, length_p: Out<usize>) -> Status {
        let status = request.status();
        if status != UCS_INPROGRESS {
            length_p.set(request.info.get().length);
        }
        Ok(status)
    }


    fn ucp_request_cancel(worker: &Worker, request: Request) {
        // The worker may be gone if the request has completed. Nothing is written: this does not tell the caller of a
        // failure, and MPICH passes a stray pointer when it cancels a send to its own rank.
        if request.status.load(Acquire) != UCS_INPROGRESS {
            return Ok(());
        }
        let _held = worker.hold();
        worker.ending_requests(|session| _ = session.cancel(request.receive.get()))
    }

    fn ucp_request_query(request: Request, attr: Record<ucp_request_attr_t>) -> Status {
        answer!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, request.status());
        let memory_type = if place::has_devices() { UCS_MEMORY_TYPE_UNKNOWN } else { UCS_MEMORY_TYPE_HOST };
        answer!(attr.mem_type, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, memory_type);
        if let Some(text) = given!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = given!(attr.debug_string_size, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let room = size.and_then(|size| size.checked_sub(1)).filter(|_| !text.is_null());
            let what = if request.kind.get() == Kind::Plain { "send" } else { "recv" };
            let memory = if memory_type == UCS_MEMORY_TYPE_HOST { "host" } else { "host or device" };
            let description = format!("selvedge {what}, {memory} memory");
            let len = room.ok_or(invalid("`debug_string` needs a buffer and its size"))?.min(description.len());
            // SAFETY: the buffer holds `len` bytes and one more.
            unsafe {
                text.copy_from_nonoverlapping(description.as_ptr().cast::<c_char>(), len);
                text.add(len).write(0);
            }
        }
        Ok(UCS_OK)
    }
}
