//! The older functions of `ucp_compat.h`. Each fills in the parameters of its successor.

use std::ptr;

use crate::abi::*;

use crate::active::{self, Handler};
use crate::atomic::Operation;
use crate::datatype::{BYTES, Data, contiguous};
use crate::endpoint::{self, Endpoint};
use crate::export::{Out, Record, Reply};
use crate::fault::{Result, Status, invalid};
use crate::flush::{flush_endpoint, flush_worker};
use crate::handle::Handle;
use crate::memory::Memory;
use crate::operation::Param;
use crate::request::{self, Request};
use crate::rkey::{self, Rkey};
use crate::worker::Worker;
use crate::{packed, rma, stream, tag};

/// Parameters made of an older function's arguments, which `ucp_compat.h` has the caller vouch for.
struct Options(ucp_request_param_t);

impl Options {
    #[inline(always)]
    fn new(datatype: u64, callback: AnyCallback) -> Self {
        // SAFETY: every field may be zero.
        let none: ucp_request_param_t = unsafe { std::mem::zeroed() };
        let fields = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_FLAGS;
        Self(ucp_request_param_t { op_attr_mask: fields, datatype, cb: callback, ..none })
    }

    #[inline(always)]
    fn bytes(callback: AnyCallback) -> Self {
        Self::new(BYTES, callback)
    }

    #[inline(always)]
    fn flags(self, flags: u32) -> Self {
        Self(ucp_request_param_t { flags, ..self.0 })
    }

    #[inline(always)]
    fn always_request(self) -> Self {
        Self(ucp_request_param_t { op_attr_mask: self.0.op_attr_mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..self.0 })
    }

    /// # Safety
    /// The memory before `request` must be ours until the operation completes.
    #[inline(always)]
    unsafe fn request(self, request: Opaque) -> Self {
        Self(ucp_request_param_t { op_attr_mask: self.0.op_attr_mask | UCP_OP_ATTR_FIELD_REQUEST, request, ..self.0 })
    }

    /// # Safety
    /// `reply_buffer` must hold one element until the operation completes.
    #[inline(always)]
    unsafe fn reply(self, reply_buffer: *mut u8) -> Self {
        let op_attr_mask = self.0.op_attr_mask | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        Self(ucp_request_param_t { op_attr_mask, reply_buffer, ..self.0 })
    }

    #[inline(always)]
    fn param(&self) -> Param<'_> {
        // SAFETY: the type's contract.
        unsafe { Param::new(&self.0) }
    }
}

/// Lets an operation run on without its request.
#[inline(always)]
fn detach(reply: Reply) -> Status {
    if let Some(request) = Request::of(reply) {
        request.release(true);
    }
    reply.as_status()
}

fn close(ep: Handle<Endpoint>, mode: u32) -> Result<Reply> {
    let flags = match mode {
        UCP_EP_CLOSE_MODE_FORCE => UCP_EP_CLOSE_FLAG_FORCE,
        UCP_EP_CLOSE_MODE_FLUSH => 0,
        _ => return Err(invalid("`mode` is not a way to close")),
    };
    endpoint::close(ep, Options::bytes(None).flags(flags).param())
}

/// Starts an atomic whose operand is the low bytes of `value`.
#[inline(always)]
fn atomic(
    ep: Handle<Endpoint>,
    opcode: u32,
    value: u64,
    address: u64,
    rkey: &Rkey,
    options: &Options,
) -> Result<Reply> {
    let (narrow, param) = (value as u32, options.param());
    let operand =
        if param.datatype() == contiguous(4) { (&raw const narrow).cast() } else { (&raw const value).cast() };
    // SAFETY: the operand outlives the call, and the reply buffer is the caller's.
    unsafe { Operation::new(opcode, operand, param) }?.start(ep, address, rkey, param)
}

fn post_atomic(
    ep: Handle<Endpoint>,
    opcode: u32,
    value: u64,
    size: usize,
    address: u64,
    rkey: &Rkey,
) -> Result<Status> {
    let reply = atomic(ep, opcode, value, address, rkey, &Options::new(contiguous(size), None))?;
    Ok(detach(reply).min(UCS_OK))
}

/// Runs an atomic to its end. `new` is what a compare-and-swap stores.
fn fetch<T: Into<u64>>(
    (ep, address, rkey): (Handle<Endpoint>, u64, &Rkey),
    opcode: u32,
    value: T,
    mut new: T,
    result: Out<T>,
) -> Result<Status> {
    // SAFETY: the operation is waited for.
    let options = unsafe { Options::new(contiguous(size_of::<T>()), None).reply((&raw mut new).cast()) };
    let status = ep.worker().wait_for(atomic(ep, opcode, value.into(), address, rkey, &options)?);
    if status == UCS_OK {
        result.set(new);
    }
    Ok(status)
}

// Requests, workers, endpoints and keys.
exports! {
    fn ucp_request_is_completed(request: Request) -> u32 {
        Ok((request.status() != UCS_INPROGRESS).into())
    }

    fn ucp_request_test(request: Request, info: Option<Out<ucp_tag_recv_info_t>>) -> Status {
        Ok(request::test(request, info))
    }

    fn ucp_request_release(request: Request) {
        request.release(false);
        Ok(())
    }

    fn ucp_request_alloc(_worker: Opaque) -> Reply {
        // The header says that it always returns null.
        Ok(Reply::DONE)
    }

    fn ucp_worker_get_address(worker: &Worker, address_p: Out<Opaque>, address_length_p: Out<usize>) -> Status {
        let (address, len) = worker.packed_address()?;
        address_p.set(address);
        address_length_p.set(len);
        Ok(UCS_OK)
    }

    fn ucp_worker_flush_nb(worker: &Worker, _flags: u32, cb: AnyCallback) -> Reply {
        flush_worker(worker, Options::bytes(cb).param())
    }

    fn ucp_worker_flush(worker: &Worker) -> Status {
        Ok(worker.wait_for(flush_worker(worker, Options::bytes(None).param())?))
    }

    fn ucp_ep_flush_nb(ep: Handle<Endpoint>, _flags: u32, cb: AnyCallback) -> Reply {
        flush_endpoint(ep, Options::bytes(cb).param())
    }

    fn ucp_ep_flush(ep: Handle<Endpoint>) -> Status {
        Ok(ep.worker().wait_for(flush_endpoint(ep, Options::bytes(None).param())?))
    }

    fn ucp_ep_modify_nb(ep: Handle<Endpoint>, params: Record<ucp_ep_params_t>) -> Reply {
        if params.has(UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST) {
            return Err(invalid("an endpoint's peer cannot change"));
        }
        let _held = ep.worker().hold();
        ep.configure(&params).map(|()| Reply::DONE)
    }

    fn ucp_ep_close_nb(ep: Handle<Endpoint>, mode: u32) -> Reply {
        close(ep, mode)
    }

    fn ucp_disconnect_nb(ep: Handle<Endpoint>) -> Reply {
        close(ep, UCP_EP_CLOSE_MODE_FLUSH)
    }

    fn ucp_ep_destroy(ep: Handle<Endpoint>) {
        ep.worker().wait_for(close(ep, UCP_EP_CLOSE_MODE_FLUSH)?);
        Ok(())
    }

    fn ucp_rkey_pack(_context: Opaque, memh: &Memory, rkey_buffer_p: Out<Opaque>, size_p: Out<usize>) -> Status {
        rkey::pack(memh, rkey_buffer_p, size_p)
    }

    fn ucp_rkey_buffer_release(rkey_buffer: Opaque) {
        // SAFETY: the caller gives back what it was given.
        unsafe { packed::release(rkey_buffer) };
        Ok(())
    }
}

// Messages.
exports! {
    fn ucp_tag_send_nb(ep: Handle<Endpoint>, buffer: Opaque, count: usize, datatype: u64, tag: u64, cb: AnyCallback) -> Reply {
        // SAFETY: the caller's buffer.
        tag::send(ep, unsafe { Data::new(buffer, count) }, tag, Options::new(datatype, cb).param())
    }

    fn ucp_tag_send_nbr(ep: Handle<Endpoint>, buffer: Opaque, count: usize, datatype: u64, tag: u64, req: Opaque) -> Status {
        // SAFETY: the caller lends the request.
        let options = unsafe { Options::new(datatype, None).request(req) };
        // SAFETY: the caller's buffer.
        tag::send(ep, unsafe { Data::new(buffer, count) }, tag, options.param()).map(Reply::as_status)
    }

    fn ucp_tag_send_sync_nb(
        ep: Handle<Endpoint>,
        buffer: Opaque,
        count: usize,
        datatype: u64,
        tag: u64,
        cb: AnyCallback,
    ) -> Reply {
        // SAFETY: the caller's buffer.
        tag::send_sync(ep, unsafe { Data::new(buffer, count) }, tag, Options::new(datatype, cb).param())
    }

    fn ucp_tag_recv_nb(
        worker: &Worker,
        buffer: Opaque,
        count: usize,
        datatype: u64,
        tag: u64,
        tag_mask: u64,
        cb: AnyCallback,
    ) -> Reply {
        let options = Options::new(datatype, cb).always_request();
        // SAFETY: the caller's buffer.
        tag::receive(worker, unsafe { Data::new(buffer, count) }, tag, tag_mask, options.param())
    }

    fn ucp_tag_recv_nbr(
        worker: &Worker,
        buffer: Opaque,
        count: usize,
        datatype: u64,
        tag: u64,
        tag_mask: u64,
        req: Opaque,
    ) -> Status {
        // SAFETY: the caller lends the request.
        let options = unsafe { Options::new(datatype, None).always_request().request(req) };
        // SAFETY: the caller's buffer.
        tag::receive(worker, unsafe { Data::new(buffer, count) }, tag, tag_mask, options.param()).map(|_| UCS_OK)
    }

    fn ucp_tag_msg_recv_nb(
        worker: &Worker,
        buffer: Opaque,
        count: usize,
        datatype: u64,
        message: u64,
        cb: AnyCallback,
    ) -> Reply {
        let options = Options::new(datatype, cb).always_request();
        // SAFETY: the caller's buffer.
        tag::receive_probed(worker, unsafe { Data::new(buffer, count) }, message, options.param())
    }

    fn ucp_worker_set_am_handler(
        worker: &Worker,
        id: u16,
        cb: Option<ucp_am_callback_t>,
        arg: Opaque,
        _flags: u32,
    ) -> Status {
        let _held = worker.hold();
        worker.handlers.set(id, cb.map(|callback| Handler::Legacy(callback, arg)));
        Ok(UCS_OK)
    }

    fn ucp_am_send_nb(
        ep: Handle<Endpoint>,
        id: u16,
        buffer: Opaque,
        count: usize,
        datatype: u64,
        cb: AnyCallback,
        flags: u32,
    ) -> Reply {
        let options = Options::new(datatype, cb).flags(flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER);
        // SAFETY: the caller's buffer.
        active::send(ep, id, &[], unsafe { Data::new(buffer, count) }, options.param())
    }

    fn ucp_stream_send_nb(
        ep: Handle<Endpoint>,
        buffer: Opaque,
        count: usize,
        datatype: u64,
        cb: AnyCallback,
        _flags: u32,
    ) -> Reply {
        // SAFETY: the caller's buffer.
        stream::send(ep, unsafe { Data::new(buffer, count) }, Options::new(datatype, cb).param())
    }

    fn ucp_stream_recv_nb(
        ep: Handle<Endpoint>,
        buffer: Opaque,
        count: usize,
        datatype: u64,
        cb: AnyCallback,
        length: Option<Out<usize>>,
        flags: u32,
    ) -> Reply {
        let options = Options::new(datatype, cb).flags(flags);
        // SAFETY: the caller's buffer.
        stream::receive(ep, unsafe { Data::new(buffer, count) }, length, options.param())
    }
}

// Puts and gets.
exports! {
    fn ucp_put_nb(ep: Handle<Endpoint>, buffer: Opaque, length: usize, at: u64, rkey: Option<&Rkey>, cb: AnyCallback) -> Reply {
        // SAFETY: the caller's buffer.
        rma::put(ep, unsafe { Data::new(buffer, length) }, at, rkey, Options::bytes(cb).param())
    }

    fn ucp_put_nbi(ep: Handle<Endpoint>, buffer: Opaque, length: usize, at: u64, rkey: Option<&Rkey>) -> Status {
        // SAFETY: the caller's buffer.
        rma::put(ep, unsafe { Data::new(buffer, length) }, at, rkey, Options::bytes(None).param()).map(detach)
    }

    fn ucp_put(ep: Handle<Endpoint>, buffer: Opaque, length: usize, at: u64, rkey: Option<&Rkey>) -> Status {
        // SAFETY: the caller's buffer.
        let data = unsafe { Data::new(buffer, length) };
        Ok(ep.worker().wait_for(rma::put(ep, data, at, rkey, Options::bytes(None).param())?))
    }

    fn ucp_get_nb(ep: Handle<Endpoint>, buffer: Opaque, length: usize, at: u64, rkey: Option<&Rkey>, cb: AnyCallback) -> Reply {
        // SAFETY: the caller's buffer.
        rma::get(ep, unsafe { Data::new(buffer, length) }, at, rkey, Options::bytes(cb).param())
    }

    fn ucp_get_nbi(ep: Handle<Endpoint>, buffer: Opaque, length: usize, at: u64, rkey: Option<&Rkey>) -> Status {
        // SAFETY: the caller's buffer.
        rma::get(ep, unsafe { Data::new(buffer, length) }, at, rkey, Options::bytes(None).param()).map(detach)
    }

    fn ucp_get(ep: Handle<Endpoint>, buffer: Opaque, length: usize, at: u64, rkey: Option<&Rkey>) -> Status {
        // SAFETY: the caller's buffer.
        let data = unsafe { Data::new(buffer, length) };
        Ok(ep.worker().wait_for(rma::get(ep, data, at, rkey, Options::bytes(None).param())?))
    }
}

// Atomics.
exports! {
    fn ucp_atomic_post(ep: Handle<Endpoint>, opcode: u32, value: u64, op_size: usize, at: u64, rkey: &Rkey) -> Status {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => UCP_ATOMIC_OP_LAST,
        };
        post_atomic(ep, opcode, value, op_size, at, rkey)
    }

    fn ucp_atomic_fetch_nb(
        ep: Handle<Endpoint>,
        opcode: u32,
        value: u64,
        result: ptr::NonNull<u8>,
        op_size: usize,
        at: u64,
        rkey: &Rkey,
        cb: AnyCallback,
    ) -> Reply {
        let opcode = match opcode {
            UCP_ATOMIC_FETCH_OP_FADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_FETCH_OP_SWAP => UCP_ATOMIC_OP_SWAP,
            UCP_ATOMIC_FETCH_OP_CSWAP => UCP_ATOMIC_OP_CSWAP,
            UCP_ATOMIC_FETCH_OP_FAND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_FETCH_OP_FOR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_FETCH_OP_FXOR => UCP_ATOMIC_OP_XOR,
            _ => UCP_ATOMIC_OP_LAST,
        };
        // SAFETY: the caller's buffer.
        atomic(ep, opcode, value, at, rkey, &unsafe { Options::new(contiguous(op_size), cb).reply(result.as_ptr()) })
    }

    fn ucp_atomic_add32(ep: Handle<Endpoint>, add: u32, at: u64, rkey: &Rkey) -> Status {
        post_atomic(ep, UCP_ATOMIC_OP_ADD, add.into(), 4, at, rkey)
    }

    fn ucp_atomic_add64(ep: Handle<Endpoint>, add: u64, at: u64, rkey: &Rkey) -> Status {
        post_atomic(ep, UCP_ATOMIC_OP_ADD, add, 8, at, rkey)
    }

    fn ucp_atomic_fadd32(ep: Handle<Endpoint>, add: u32, at: u64, rkey: &Rkey, result: Out<u32>) -> Status {
        fetch((ep, at, rkey), UCP_ATOMIC_OP_ADD, add, 0, result)
    }

    fn ucp_atomic_fadd64(ep: Handle<Endpoint>, add: u64, at: u64, rkey: &Rkey, result: Out<u64>) -> Status {
        fetch((ep, at, rkey), UCP_ATOMIC_OP_ADD, add, 0, result)
    }

    fn ucp_atomic_swap32(ep: Handle<Endpoint>, swap: u32, at: u64, rkey: &Rkey, result: Out<u32>) -> Status {
        fetch((ep, at, rkey), UCP_ATOMIC_OP_SWAP, swap, 0, result)
    }

    fn ucp_atomic_swap64(ep: Handle<Endpoint>, swap: u64, at: u64, rkey: &Rkey, result: Out<u64>) -> Status {
        fetch((ep, at, rkey), UCP_ATOMIC_OP_SWAP, swap, 0, result)
    }

    fn ucp_atomic_cswap32(ep: Handle<Endpoint>, compare: u32, swap: u32, at: u64, rkey: &Rkey, result: Out<u32>) -> Status {
        fetch((ep, at, rkey), UCP_ATOMIC_OP_CSWAP, compare, swap, result)
    }

    fn ucp_atomic_cswap64(ep: Handle<Endpoint>, compare: u64, swap: u64, at: u64, rkey: &Rkey, result: Out<u64>) -> Status {
        fetch((ep, at, rkey), UCP_ATOMIC_OP_CSWAP, compare, swap, result)
    }
}
