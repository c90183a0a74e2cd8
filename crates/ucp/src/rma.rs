//! Puts and gets. In memory that is mapped they are plain stores and loads.

use selvedge_endpoint::{Posted, Remote};
use selvedge_memory::Buffer;
use selvedge_ucp_abi::*;

use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::export::{Record, Reply};
use crate::fault::{Fault, Result, invalid, unsupported};
use crate::operation::{Group, Param};
use crate::place::Hint;
use crate::progress::Session;
use crate::request::{Kind, Request};
use crate::rkey::Rkey;

#[inline(always)]
pub fn put(ep: &Endpoint, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    if ep.worker().swift
        && param.may_finish()
        && let Some(bytes) = data.bytes(param)
        && let Some(rkey) = rkey
        && put_now(ep, bytes, address, rkey)
    {
        return Ok(Reply::DONE);
    }
    put_any(ep, data, address, rkey, param)
}

/// Writes `bytes` if that needs no request.
#[inline(always)]
fn put_now(ep: &Endpoint, bytes: &[u8], address: u64, rkey: &Rkey) -> bool {
    if let Some(target) = rkey.direct(ep, address, bytes.len()) {
        // SAFETY: the range is mapped.
        unsafe { selvedge_memory::put(bytes.as_ptr(), target, bytes.len()) };
        return true;
    }
    let worker = ep.worker();
    if !ep.peer.unconfirmed.has_barrier()
        && let Ok(remote) = rkey.remote(address, bytes.len())
        && let Ok(mut session) = worker.engine.enter()
        && session.try_write(ep.peer_id, remote, bytes)
    {
        ep.peer.note_access(worker);
        return true;
    }
    false
}

#[inline(never)]
fn put_any(ep: &Endpoint, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    if param.datatype() == UCP_DATATYPE_SGL {
        return put_list(ep, data, param);
    }
    let buffer = data.source(param)?;
    if buffer.is_empty() {
        return worker.finished(param);
    }
    let rkey = rkey.ok_or(Fault::Null("rkey"))?;
    match Write::start(ep, buffer, address, rkey)? {
        None => worker.finished(param),
        Some(write) => worker.post(param, |session, request| write.post(ep, session, request)),
    }
}

/// A write that the engine must carry.
struct Write {
    buffer: Buffer,
    remote: Remote,
}

impl Write {
    /// Writes `buffer` now, or else returns what is to be posted.
    fn start(ep: &Endpoint, buffer: Buffer, address: u64, rkey: &Rkey) -> Result<Option<Self>> {
        let remote = rkey.remote(address, buffer.len())?;
        let written = buffer.contiguous().is_some_and(|bytes| put_now(ep, bytes, address, rkey));
        Ok((!written).then_some(Self { buffer, remote }))
    }

    fn post(self, ep: &Endpoint, session: &mut Session, request: Request) -> selvedge_error::Result<Posted> {
        session.write(ep.peer_id, self.remote, self.buffer, None, ep.peer.order_access(ep.worker(), 0), request)
    }
}

/// # Safety
/// A `start` that is not null must hold `count` entries.
unsafe fn array<'a, T>(start: Option<*const T>, count: usize) -> Result<&'a [T]> {
    let start = start.filter(|start| !start.is_null()).ok_or(invalid("an array of the list is missing"))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// Writes each element of a local list to its place in a remote one.
#[cold]
fn put_list(ep: &Endpoint, data: Data, param: Param) -> Result<Reply> {
    let (local, count) = data.list()?;
    if local.has(UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES) {
        return Err(unsupported("lists with counts and strides are not supported"));
    }
    let described = given!(param.remote_datatype, UCP_OP_ATTR_FIELD_REMOTE_DATATYPE) == Some(UCP_DATATYPE_SGL)
        && given!(param.remote_count, UCP_OP_ATTR_FIELD_REMOTE_COUNT) == Some(count);
    let remote = given!(param.remote, UCP_OP_ATTR_FIELD_REMOTE).filter(|_| described);
    // SAFETY: the field is a remote list.
    let remote = remote.and_then(|remote| unsafe { Record::new(remote) });
    let remote = remote.ok_or(invalid("a list needs a remote list with as many elements"))?;
    let starts = given!(local.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS);
    let lengths = given!(local.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS);
    let addresses = given!(remote.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS);
    let rkeys = given!(remote.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS);
    let remote_lengths = given!(remote.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS);
    // SAFETY: each array of a list has an entry for each element.
    let (starts, lengths, addresses, rkeys, remote_lengths) = unsafe {
        let (starts, lengths) = (array(starts, count)?, array(lengths, count)?);
        (starts, lengths, array(addresses, count)?, array(rkeys, count)?, array(remote_lengths, count)?)
    };
    if lengths != remote_lengths {
        return Err(invalid("the lengths of the local and the remote list differ"));
    }

    let (worker, hint) = (ep.worker(), Hint::of(param)?);
    let start = |at: usize| {
        // SAFETY: the caller's buffer, and its key.
        let (buffer, rkey) = unsafe { (hint.buffer(starts[at], lengths[at])?, rkeys[at].cast::<Rkey>().as_ref()) };
        Write::start(ep, buffer, addresses[at], rkey.ok_or(Fault::Null("rkeys"))?)
    };
    let request = worker.begin(param, Kind::Plain)?;
    Ok(Group::run(worker, param, request, |group| {
        for at in (0..count).filter(|&at| lengths[at] > 0) {
            match start(at) {
                Ok(None) => {}
                Ok(Some(write)) => worker.post_internal(|session, part| write.post(ep, session, part), group.part()),
                Err(fault) => return group.part()(worker, fault.report("ucp_put_nbx")),
            }
        }
    }))
}

#[inline(always)]
pub fn get(ep: &Endpoint, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    if ep.worker().swift
        && param.may_finish()
        && let Some((start, len)) = data.range(param)
        && let Some(source) = rkey.and_then(|rkey| rkey.direct(ep, address, len))
    {
        // SAFETY: the caller's buffer, and the range is mapped.
        unsafe { selvedge_memory::get(source, start, len) };
        return Ok(Reply::DONE);
    }
    get_any(ep, data, address, rkey, param)
}

#[inline(never)]
fn get_any(ep: &Endpoint, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    let mut buffer = data.buffer(param)?;
    let len = buffer.len();
    if len == 0 {
        return worker.finished(param);
    }
    let rkey = rkey.ok_or(Fault::Null("rkey"))?;
    if let Some((source, target)) = rkey.direct(ep, address, len).zip(buffer.contiguous_mut()) {
        // SAFETY: the range is mapped.
        unsafe { selvedge_memory::get(source, target.as_mut_ptr(), len) };
        return worker.finished(param);
    }
    let remote = rkey.remote(address, len)?;
    worker.post(param, |session, request| {
        session.read(ep.peer_id, remote, buffer, ep.peer.order_access(worker, len), request)
    })
}

exports! {
    fn ucp_put_nbx(ep: &Endpoint, buffer: Opaque, count: usize, address: u64, rkey: Option<&Rkey>, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        put(ep, unsafe { Data::new(buffer, count) }, address, rkey, param)
    }

    fn ucp_get_nbx(ep: &Endpoint, buffer: Opaque, count: usize, address: u64, rkey: Option<&Rkey>, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        get(ep, unsafe { Data::new(buffer, count) }, address, rkey, param)
    }
}
