//! Tagged messages.

use crate::abi::*;
use selvedge_domain::Buffer;
use selvedge_worker::{Envelope, Face, How, Level, MessageId, Pattern, Posted, Receiving};

use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::export::{Out, Reply};
use crate::fault::Result;
use crate::handle::Handle;
use crate::operation::{Param, queued};
use crate::progress::Session;
use crate::request::{self, Kind, Request};
use crate::worker::Worker;

const UNUSUAL_RECEIVE: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMH;

#[inline(always)]
fn send_by_shortcut(ep: Handle<Endpoint>, data: Data, tag: u64, param: Param) -> Option<Reply> {
    let bytes = data.short_bytes(ep.worker(), param)?;
    let owed = ep.worker().engine.serial_shortcut()?.send(ep.channel.peer, Envelope::tagged(tag), bytes)?;
    Some(ep.settle(owed))
}

#[inline(always)]
pub fn send(ep: Handle<Endpoint>, data: Data, tag: u64, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    if param.may_finish()
        && let Some(bytes) = data.host_bytes(worker, param)
        && let Ok(mut session) = worker.engine.enter()
        && session.try_send(ep.channel.peer, Envelope::tagged(tag), bytes)
    {
        return Ok(Reply::DONE);
    }
    send_any(ep, data, tag, param)
}

#[inline(never)]
fn send_any(ep: Handle<Endpoint>, data: Data, tag: u64, param: Param) -> Result<Reply> {
    let (worker, envelope) = (ep.worker(), Envelope::tagged(tag));
    let _held = worker.hold();
    let source = data.source(param)?;
    if let Some(bytes) = source.buffer.contiguous()
        && worker.engine.enter()?.try_send(ep.channel.peer, envelope, bytes)
    {
        return worker.finished(param);
    }
    worker.post(param, ep.channel, |session, request| {
        session.send(ep.channel, envelope, source.for_request(request), queued(), request)
    })
}

pub fn send_sync(ep: Handle<Endpoint>, data: Data, tag: u64, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    let (source, how) = (data.source(param)?, How { level: Level::Match, ..queued() });
    worker.post(param, ep.channel, |session, request| {
        let buffer = source.for_request(request);
        // Callers count on getting a request.
        if let Posted::Done = session.send(ep.channel, Envelope::tagged(tag), buffer, how, request)? {
            session.face().sent(request, Ok(()));
        }

        Ok(Posted::Pending)
    })
}

#[inline(always)]
fn receive_by_shortcut(worker: &Worker, data: Data, tag: u64, mask: u64, param: Param) -> Option<Reply> {
    let (start, len) = data.plain_range(param, UNUSUAL_RECEIVE)?;
    let (receive, request) = worker.shortcut_for(start)?.post(
        worker.queue,
        Pattern::tagged(tag, !mask),
        // SAFETY: the caller's buffer.
        unsafe { Buffer::host(start, len) },
        #[inline(always)]
        || worker.request_at_once(param),
    )?;
    request.receive.set(receive);
    Some(param.notify(request, Kind::Tag).handle())
}

/// Receives a message that has come whole.
#[inline(always)]
fn receive_early(worker: &Worker, data: Data, tag: u64, mask: u64, param: Param) -> Option<Reply> {
    let (start, len) = data.plain_range(param, UNUSUAL_RECEIVE).filter(|_| !ends_in_progress(worker, mask, param))?;
    let request = worker.shortcut_for(start)?.take_early(
        worker.queue,
        Pattern::tagged(tag, !mask),
        // SAFETY: the caller's buffer.
        unsafe { std::slice::from_raw_parts_mut(start, len) },
        #[inline(always)]
        |_, message| worker.request_at_once(param).inspect(|request| request.info.set(request::info_of(message))),
    )?;
    param.notify(request, Kind::Tag);
    param.tell(Kind::Tag, request.info.get());
    if param.may_finish() {
        request.withdraw(worker, UCS_OK);
        return Some(Reply::DONE);
    }
    request.complete_received(worker);
    Some(request.handle())
}

#[inline(never)]
pub fn receive(worker: &Worker, data: Data, tag: u64, mask: u64, param: Param) -> Result<Reply> {
    if !param.has(UNUSUAL_RECEIVE)
        && let Some((start, len)) = data.host_range(worker, param)
    {
        let request = worker.begin(param, Kind::Tag)?;
        return worker.post_receive(
            param,
            Kind::Tag,
            request,
            #[inline(always)]
            |session| {
                // SAFETY: the caller's buffer.
                post(worker, session, tag, mask, unsafe { Buffer::host(start, len) }, param, request)
            },
        );
    }
    receive_any(worker, data, tag, mask, param)
}

#[inline(never)]
fn receive_any(worker: &Worker, data: Data, tag: u64, mask: u64, param: Param) -> Result<Reply> {
    let _held = worker.hold();
    let (request, buffer) = worker.begin_receive(data, param, Kind::Tag)?;
    worker.post_receive(param, Kind::Tag, request, |session| post(worker, session, tag, mask, buffer, param, request))
}

#[inline(always)]
fn post(
    worker: &Worker,
    session: &mut Session,
    tag: u64,
    mask: u64,
    buffer: Buffer,
    param: Param,
    request: Request,
) -> selvedge_base::error::Result<Receiving> {
    match session.receive(worker.queue, Pattern::tagged(tag, !mask), buffer, request) {
        Ok(Receiving::Done(message)) if ends_in_progress(worker, mask, param) => {
            session.face().received(request, &message);
            Ok(Receiving::Pending(request.receive.get()))
        }
        other => other,
    }
}

/// Whether a receive that has matched at once keeps its callback for the next progress, as `ucp.h` allows. MPICH ties
/// a receive from any source to its own only after the call, and hangs if the callback has already run. A caller that
/// may be asleep in another thread would not make that progress.
#[inline(always)]
fn ends_in_progress(worker: &Worker, mask: u64, param: Param) -> bool {
    mask != u64::MAX && !param.may_finish() && param.has(UCP_OP_ATTR_FIELD_USER_DATA) && !worker.wakeup.is_wanted()
}

pub fn receive_probed(worker: &Worker, data: Data, message: u64, param: Param) -> Result<Reply> {
    let message = MessageId::from_bits(!message);
    let _held = worker.hold();
    let (request, buffer) = worker.begin_receive(data, param, Kind::Tag)?;
    worker.post_receive(param, Kind::Tag, request, |session| session.receive_claimed(message, buffer, request))
}

exports_with_shortcuts! {
    fn ucp_tag_send_nbx(ep: Handle<Endpoint>, buffer: Opaque, count: usize, tag: u64, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        send_by_shortcut(ep, unsafe { Data::new(buffer, count) }, tag, param)
    } else {
        // SAFETY: the caller's buffer.
        send(ep, unsafe { Data::new(buffer, count) }, tag, param)
    }

    fn ucp_tag_recv_nbx(worker: &Worker, buffer: Opaque, count: usize, tag: u64, tag_mask: u64, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        receive_by_shortcut(worker, unsafe { Data::new(buffer, count) }, tag, tag_mask, param)
    } else {
        // SAFETY: the caller's buffer.
        let data = unsafe { Data::new(buffer, count) };
        receive_early(worker, data, tag, tag_mask, param).map_or_else(|| receive(worker, data, tag, tag_mask, param), Ok)
    }
}

exports! {

    fn ucp_tag_send_sync_nbx(ep: Handle<Endpoint>, buffer: Opaque, count: usize, tag: u64, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        send_sync(ep, unsafe { Data::new(buffer, count) }, tag, param)
    }

    fn ucp_tag_msg_recv_nbx(worker: &Worker, buffer: Opaque, count: usize, message: u64, param: Param) -> Reply {
        // SAFETY: the caller's buffer.
        receive_probed(worker, unsafe { Data::new(buffer, count) }, message, param)
    }

    fn ucp_tag_probe_nb(worker: &Worker, tag: u64, tag_mask: u64, remove: i32, info: Out<ucp_tag_recv_info_t>) -> u64 {
        let _held = worker.hold();
        let mut session = worker.engine.enter()?;
        let Some((id, message)) = session.peek(worker.queue, Pattern::tagged(tag, !tag_mask)) else { return Ok(0) };
        if remove != 0 {
            session.claim(id);
        }
        info.set(ucp_tag_recv_info_t { sender_tag: message.tag, length: message.full_len });
        // A name may be all zeros, which here means "none", but never all ones.
        Ok(!id.to_bits())
    }
}
