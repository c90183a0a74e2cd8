//! Puts and gets. In memory that is mapped they are plain stores and loads.

use std::collections::BTreeSet;
use std::ptr::NonNull;

use crate::abi::*;
use selvedge_worker::{Batch, Buffer, Gather, How, Registration};

use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::export::{Record, Reply};
use crate::fault::{Fault, Result, invalid, unsupported};
use crate::handle::Handle;
use crate::memory::Memory;
use crate::operation::{Param, queued};
use crate::place::Hint;

use crate::rkey::Rkey;

/// From this size up, a put in a run of many is better gathered than copied at once.
const GATHERED_FROM: usize = 2048;

#[inline]
fn gathered(param: Param) -> How {
    How { gather: if param.has(UCP_OP_ATTR_FLAG_MULTI_SEND) { Gather::More } else { Gather::IfWaiting }, ..queued() }
}

#[inline(always)]
fn put_by_shortcut(ep: Handle<Endpoint>, data: Data, address: u64, rkey: &Rkey, param: Param) -> Option<Reply> {
    let (worker, bytes) = (ep.worker(), data.short_bytes(ep.worker(), param).filter(|bytes| !bytes.is_empty())?);
    if rkey.is_mapped() {
        let target = rkey.mapped_at(address, bytes.len()).filter(|_| ep.peer.allows_direct_access(worker))?;
        // SAFETY: the range is mapped.
        let is_stored = unsafe { selvedge_domain::put_word(bytes.as_ptr(), target, bytes.len()) };
        return is_stored.then_some(Reply::DONE);
    }
    let owed = worker.engine.serial_shortcut()?.write(ep.channel, rkey.remote(address, bytes.len()).ok()?, bytes)?;
    ep.peer.note_access(worker);
    Some(ep.settle(owed))
}

#[inline(always)]
pub fn put(ep: Handle<Endpoint>, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    if param.may_finish()
        && let Some(bytes) = data.host_bytes(ep.worker(), param)
        && let Some(rkey) = rkey
        && put_now(&ep, bytes, address, rkey, param)
    {
        return Ok(Reply::DONE);
    }
    put_any(ep, data, address, rkey, param)
}

/// Writes `bytes` if that needs no request.
#[inline(always)]
fn put_now(ep: &Endpoint, bytes: &[u8], address: u64, rkey: &Rkey, param: Param) -> bool {
    if let Some(target) = rkey.direct(ep, address, bytes.len()) {
        // SAFETY: the range is mapped.
        unsafe { selvedge_domain::put(bytes.as_ptr(), target, bytes.len()) };
        return true;
    }
    let worker = ep.worker();
    let waits = param.has(UCP_OP_ATTR_FLAG_MULTI_SEND) && !param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    if !(waits && bytes.len() >= GATHERED_FROM)
        && let Ok(remote) = rkey.remote(address, bytes.len())
        && let Ok(mut session) = worker.engine.enter()
        && session.try_write(ep.channel, remote, bytes)
    {
        ep.peer.note_access(worker);
        return true;
    }
    false
}

#[inline(never)]
fn put_any(ep: Handle<Endpoint>, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    if param.datatype() == UCP_DATATYPE_SGL {
        return put_list(ep, data, param);
    }
    let source = data.source(param)?;
    if source.buffer.is_empty() {
        return worker.finished(param);
    }
    let rkey = rkey.ok_or(Fault::Null("rkey"))?;
    let remote = rkey.remote(address, source.buffer.len())?;
    if source.buffer.contiguous().is_some_and(|bytes| put_now(&ep, bytes, address, rkey, param)) {
        return worker.finished(param);
    }
    ep.peer.note_access(worker);
    worker.post(param, ep.channel, |session, request| {
        session.write(ep.channel, remote, source.for_request(request), None, gathered(param), request)
    })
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
fn put_list(ep: Handle<Endpoint>, data: Data, param: Param) -> Result<Reply> {
    if data.is_empty() {
        return ep.worker().finished(param);
    }
    let (local, count) = data.list()?;
    if local.has(UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES) {
        return Err(unsupported("lists with counts and strides are not supported"));
    }
    let described = given!(param.remote_datatype, UCP_OP_ATTR_FIELD_REMOTE_DATATYPE) == Some(UCP_DATATYPE_SGL)
        && given!(param.remote_count, UCP_OP_ATTR_FIELD_REMOTE_COUNT).is_none_or(|remote_count| remote_count == count);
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
    let memhs = given!(local.memhs, UCP_DT_LOCAL_SGL_FIELD_MEMHS).filter(|memhs| !memhs.is_null());
    let (mut writes, mut handles) = (Vec::new(), BTreeSet::new());
    for at in (0..count).filter(|&at| lengths[at] > 0) {
        // SAFETY: the caller's key, and the handle of its buffer.
        let (rkey, memh) = unsafe { (rkeys[at].cast::<Rkey>().as_ref(), memhs.map(|memhs| *memhs.add(at))) };
        let rkey = rkey.ok_or(Fault::Null("rkeys"))?;
        writes.push((rkey.remote(addresses[at], lengths[at])?, hint.extent(starts[at], lengths[at])?, rkey));
        handles.extend(memh.and_then(NonNull::new));
    }
    // Those in mapped memory go now, as far as they keep their order.
    let rest = writes.into_iter().skip_while(|&(remote, source, rkey)| {
        let target = rkey.direct(&ep, remote.address, source.len).filter(|_| source.place.is_host());
        // SAFETY: the caller's buffer, and the range is mapped.
        target.inspect(|&target| unsafe { selvedge_domain::put(source.pointer(), target, source.len) }).is_some()
    });
    let (ranges, sources): (Vec<_>, Vec<_>) =
        rest.map(|(remote, source, _)| (remote.range(source.len), source)).unzip();
    if ranges.is_empty() {
        return worker.finished(param);
    }
    // SAFETY: the caller's buffers and their handles.
    let (mut buffer, handles) = unsafe {
        let registration = |memh: NonNull<_>| memh.cast::<Memory>().as_ref().registration.clone();
        (Buffer::extents(&sources)?, handles.into_iter().map(registration).collect())
    };
    buffer.carry(&Registration::joint(handles));
    ep.peer.note_access(worker);
    worker.post(param, ep.channel, |session, request| {
        session.write_batch(ep.channel, Batch { ranges: &ranges, context: 0 }, buffer, None, queued(), request)
    })
}

#[inline(always)]
pub fn get(ep: Handle<Endpoint>, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    if param.may_finish()
        && let Some((start, len)) = data.host_range(ep.worker(), param)
        && let Some(source) = rkey.and_then(|rkey| rkey.direct(&ep, address, len))
    {
        // SAFETY: the caller's buffer, and the range is mapped.
        unsafe { selvedge_domain::get(source, start, len) };
        return Ok(Reply::DONE);
    }
    get_any(ep, data, address, rkey, param)
}

#[inline(never)]
fn get_any(ep: Handle<Endpoint>, data: Data, address: u64, rkey: Option<&Rkey>, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    let mut buffer = data.buffer(param)?;
    let len = buffer.len();
    if len == 0 {
        return worker.finished(param);
    }
    let rkey = rkey.ok_or(Fault::Null("rkey"))?;
    if let Some((source, target)) = rkey.direct(&ep, address, len).zip(buffer.contiguous_mut()) {
        // SAFETY: the range is mapped.
        unsafe { selvedge_domain::get(source, target.as_mut_ptr(), len) };
        return worker.finished(param);
    }
    let remote = rkey.remote(address, len)?;
    ep.peer.note_access(worker);
    worker
        .post(param, ep.channel, |session, request| session.read(ep.channel, remote, buffer, gathered(param), request))
}

exports_with_shortcuts! {
    fn ucp_put_nbx(ep: Handle<Endpoint>, buffer: Opaque, count: usize, address: u64, rkey: Option<&Rkey>, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        put_by_shortcut(ep, unsafe { Data::new(buffer, count) }, address, rkey?, param)
    } else {
        // SAFETY: the caller's buffer.
        put(ep, unsafe { Data::new(buffer, count) }, address, rkey, param)
    }
}

exports! {

    fn ucp_get_nbx(ep: Handle<Endpoint>, buffer: Opaque, count: usize, address: u64, rkey: Option<&Rkey>, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        get(ep, unsafe { Data::new(buffer, count) }, address, rkey, param)
    }
}
