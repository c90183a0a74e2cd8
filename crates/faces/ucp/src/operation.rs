//! What all operations share: their parameters, and how each starts and may end at once.

use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use crate::abi::*;
use selvedge_domain::Buffer;
use selvedge_worker::{ChannelId, How, Posted, Receiving};

use crate::datatype::{BYTES, Data};
use crate::export::Reply;
use crate::fault::{Fault, Result, unsupported};
use crate::progress::Session;
use crate::request::{Kind, Request};
use crate::worker::Worker;

/// The caller's `ucp_request_param_t`, which exists only as far as its mask says.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Param<'a>(NonNull<ucp_request_param_t>, PhantomData<&'a ucp_request_param_t>);

required!({ Param<'_> });

impl<'a> Param<'a> {
    /// # Safety
    /// The fields that the mask names must be as `ucp.h` asks for the operation that gets them.
    #[inline(always)]
    pub unsafe fn new(param: &'a ucp_request_param_t) -> Self {
        Self(param.into(), PhantomData)
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *const ucp_request_param_t {
        self.0.as_ptr()
    }

    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        // SAFETY: the mask is always there.
        unsafe { (*self.as_ptr()).op_attr_mask & bits != 0 }
    }

    #[inline(always)]
    pub fn flag(self, bits: u32) -> bool {
        given!(self.flags, UCP_OP_ATTR_FIELD_FLAGS).is_some_and(|flags| flags & bits != 0)
    }

    #[inline(always)]
    pub fn datatype(self) -> u64 {
        given!(self.datatype, UCP_OP_ATTR_FIELD_DATATYPE).unwrap_or(BYTES)
    }

    /// Whether the caller takes "done" for an answer.
    #[inline(always)]
    pub fn may_finish(self) -> bool {
        !self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
    }

    /// Gives a request the caller's callback.
    #[inline(always)]
    pub fn notify(self, request: Request, kind: Kind) -> Request {
        let callback = given!(self.cb, UCP_OP_ATTR_FIELD_CALLBACK).flatten();
        let user_data = given!(self.user_data, UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or(ptr::null_mut());
        // SAFETY: the caller passes the callback that goes with the operation.
        unsafe { request.notify(kind, callback, user_data) };
        request
    }

    /// Stores the details of a receive that ended at once, if the caller wants them.
    #[inline(always)]
    pub fn tell(self, kind: Kind, info: ucp_tag_recv_info_t) {
        if let Some(place) = given!(self.recv_info, UCP_OP_ATTR_FIELD_RECV_INFO).and_then(NonNull::new) {
            // SAFETY: the field points to the type that goes with the operation.
            unsafe { if kind == Kind::Tag { place.cast().write(info) } else { place.cast().write(info.length) } }
        }
    }
}

/// UCP never says "busy": an operation that finds no room waits in line.
pub fn queued() -> How {
    How { queue: true, ..How::default() }
}

impl Worker {
    /// The request for an operation that may not finish in its call.
    #[inline(always)]
    pub fn begin(&self, param: Param, kind: Kind) -> Result<Request> {
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(Fault::Call(UCS_ERR_NO_RESOURCE, "the operation cannot complete at once"));
        }
        let request = match given!(param.request, UCP_OP_ATTR_FIELD_REQUEST) {
            // SAFETY: the caller lends us the memory before its handle.
            Some(handle) => unsafe { Request::borrowed(handle) }?,
            None => self.requests.take(self)?,
        };
        Ok(param.notify(request, kind))
    }

    /// The request for an operation that may wait, if that needs no call. It has still to be [notified](Param::notify).
    #[inline(always)]
    pub fn request_at_once(&self, param: Param) -> Option<Request> {
        match given!(param.request, UCP_OP_ATTR_FIELD_REQUEST) {
            // SAFETY: the caller lends us the memory before its handle.
            Some(handle) => unsafe { Request::borrowed(handle) }.ok(),
            None => self.requests.take_spare(),
        }
    }

    /// As [`begin`](Self::begin), for an operation whose failure a flush of `channel` or of the worker may report.
    pub fn begin_on(&self, param: Param, channel: Option<ChannelId>) -> Result<Request> {
        let request = self.begin(param, Kind::Plain)?;
        request.channel.set(channel);
        Ok(request)
    }

    /// The reply for a request whose outcome is known in the call that began it.
    #[inline(always)]
    pub fn end_now(&self, param: Param, request: Request) -> Reply {
        if !param.may_finish() {
            request.complete(self);
            return request.handle();
        }
        let status = request.conclude(self);
        request.withdraw(self, status);
        Reply::status(status)
    }

    /// The reply for an operation that succeeded without a request.
    pub fn finished(&self, param: Param) -> Result<Reply> {
        if param.may_finish() {
            return Ok(Reply::DONE);
        }
        let request = self.begin_on(param, None)?;
        request.outcome.set(UCS_OK);
        Ok(self.end_now(param, request))
    }

    /// Begins a request, and lets `start` hand it to the engine.
    pub fn post(
        &self,
        param: Param,
        channel: ChannelId,
        start: impl FnOnce(&mut Session, Request) -> selvedge_base::error::Result<Posted>,
    ) -> Result<Reply> {
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            // The caller will try again, which must succeed in the end.
            let mut session = self.engine.enter()?;
            session.dial(channel.peer);
            session.peer_error(channel.peer).map_or(Ok(()), Err)?;
        }
        let request = self.begin_on(param, Some(channel))?;
        match self.engine.enter().and_then(|mut session| start(&mut session, request)) {
            Ok(Posted::Pending) => Ok(request.handle()),
            Ok(Posted::Done) => {
                request.outcome.set(UCS_OK);
                Ok(self.end_now(param, request))
            }
            Err(error) => Err(request.abandon(self, error.into())),
        }
    }

    /// The request and the buffer for a receive of any datatype.
    pub fn begin_receive(&self, data: Data, param: Param, kind: Kind) -> Result<(Request, Buffer)> {
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(unsupported("receives do not support UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL"));
        }
        let target = data.target(param)?;
        let request = self.begin(param, kind)?;
        Ok((request, target.for_request(request)))
    }

    /// Lets `start` hand a receive that has begun to the engine.
    #[inline(always)]
    pub fn post_receive(
        &self,
        param: Param,
        kind: Kind,
        request: Request,
        start: impl FnOnce(&mut Session) -> selvedge_base::error::Result<Receiving>,
    ) -> Result<Reply> {
        let mut session = self.engine.enter().map_err(|error| request.abandon(self, error.into()))?;
        match start(&mut session) {
            Ok(Receiving::Pending(receive)) => {
                request.receive.set(receive);
                Ok(request.handle())
            }
            Ok(Receiving::Done(message)) => {
                request.record(&message);
                drop(session);
                Ok(self.received_now(param, kind, request))
            }
            Err(error) => {
                drop(session);
                Err(request.abandon(self, error.into()))
            }
        }
    }

    /// As [`end_now`](Self::end_now), for a receive.
    #[inline(always)]
    pub fn received_now(&self, param: Param, kind: Kind, request: Request) -> Reply {
        param.tell(kind, request.info.get());
        self.end_now(param, request)
    }
}
