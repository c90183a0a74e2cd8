//! The ways of a send and of a receive: a fast one for the common case, and one for all. A plain message is handled as
//! a tagged one of another class.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use crate::abi::*;
use crate::discovery::limits::IOV_LIMIT;
use selvedge_worker::{Class, Envelope, Pattern};

use super::memory::one_part;
use super::receive::UNUSUAL;
use super::transmit::{Action, class_flag};
use super::{Channel, Flags, Operation, Receive, Transmit, transmit};
use crate::call::*;
use crate::completion_table::Completion;
use crate::deferred;
use crate::descriptor::Descriptor;
use crate::endpoint::{Endpoint, Handle};
use crate::object::this;

/// The flags with which a send cannot be complete as soon as it is written.
const DEMANDING: u64 = !(FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_REMOTE_CQ_DATA | FI_MORE | FI_SEND);

#[inline(always)]
fn envelope(class: Class, tag: u64, data: Option<u64>) -> Envelope {
    Envelope { class, data, ..Envelope::tagged(tag) }
}

pub unsafe fn decode_send(channel: &Channel, class: Class, message: &fi_msg_tagged, flags: u64) -> Outcome<Transmit> {
    let buffer = channel.memory.vector(message.msg_iov, message.iov_count, message.desc)?;
    let action = Action::Send(envelope(class, message.tag, (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data)));
    Transmit::new(channel, action, buffer, message.addr, message.context.expose_provenance(), flags)
}

pub unsafe fn decode_receive(
    endpoint: &Endpoint,
    class: Class,
    message: &fi_msg_tagged,
    flags: u64,
) -> Outcome<Receive> {
    let (channel, has) = (endpoint.channel()?, |flag| flags & flag != 0);
    if !channel.receives {
        return refuse(FI_EOPNOTSUPP, "receives go to the endpoint's receive context");
    }
    if has(FI_AUTH_KEY) || has(FI_DISCARD) && !has(FI_PEEK | FI_CLAIM) {
        return refuse(FI_EBADFLAGS, "the receive has a flag that is not supported, or FI_DISCARD alone");
    }
    if has(FI_CLAIM) && message.context.is_null() {
        return refuse(FI_EINVAL, "a claim needs an fi_context");
    }
    let flags = if has(FI_PEEK | FI_CLAIM) { flags & !FI_MULTI_RECV } else { flags };
    let parts = if has(FI_PEEK | FI_DISCARD) { &[] } else { array(message.msg_iov, message.iov_count, IOV_LIMIT)? };
    let start = parts.first().map_or(ptr::null_mut(), |first| first.iov_base);
    // On connections, fabtests posts a null buffer with a length for messages that it knows are empty. It has no room.
    let count = if start.is_null() && parts.len() == 1 && endpoint.kind() == FI_EP_MSG { 0 } else { parts.len() };
    let buffer = channel.memory.vector(parts.as_ptr(), count, message.desc)?;
    if flags & FI_MULTI_RECV != 0 && count > 1 {
        return refuse(FI_EINVAL, "a multi-receive buffer is one range");
    }
    Ok(Receive {
        pattern: Pattern { class, ..Pattern::tagged(message.tag, message.ignore) },
        address: message.addr,
        buffer,
        start: start.expose_provenance(),
        context: message.context.expose_provenance(),
        flags,
        heard: true,
        min_free: endpoint.min_multi_recv.load(Relaxed),
    })
}

/// Sends anything.
#[inline(never)]
unsafe fn send_any(ep: *mut fid_ep, class: Class, message: &fi_msg_tagged, flags: Flags, with_data: bool) -> Outcome {
    let handle = this::<Handle>(ep);
    let channel = handle.endpoint.channel()?;
    let flags = flags.to_transmit(handle, channel) | if with_data { FI_REMOTE_CQ_DATA } else { 0 };
    transmit(handle, channel, decode_send(channel, class, message, flags)?)
}

/// Writes a message from host memory to its link, if that is all there is to do.
#[inline(always)]
unsafe fn send_quickly(
    handle: &Handle,
    envelope: Envelope,
    (start, len): (*const c_void, usize),
    address: fi_addr_t,
    context: *mut c_void,
    flags: Flags,
) -> Option<()> {
    let channel = handle.endpoint.enabled()?;
    let (flags, demands) = match flags {
        // Nobody hears when an inject ends, so its level means nothing.
        Flags::Inject => (FI_INJECT, handle.tx_flags() & FI_FENCE),
        _ => (flags.to_transmit(handle, channel), flags.to_transmit(handle, channel) & DEMANDING),
    };
    let bytes = match start.is_null() {
        _ if demands != 0 || len >= channel.quick_send_below[usize::from(flags & FI_INJECT != 0)] => return None,
        true => (len == 0).then_some(&[][..])?,
        false => slice::from_raw_parts(start.cast(), len),
    };
    let mut session = channel.owner.enter().ok()?;
    // An address that names a receive context is beyond every index.
    let peer = session.face().peer(channel.port, (address & channel.index_mask) as usize)?;
    if !session.try_send(peer, envelope, bytes) {
        return None;
    }
    if flags & FI_COMPLETION != 0 {
        let completion = Completion::bare(context.expose_provenance(), FI_SEND | class_flag(envelope.class));
        session.face().complete(channel.tx_lane, completion);
    }
    Some(())
}

/// Sends one range.
#[inline(always)]
pub unsafe fn send_one(
    ep: *mut fid_ep,
    class: Class,
    (start, len, desc): (*const c_void, usize, *mut c_void),
    addr: fi_addr_t,
    tag: u64,
    data: Option<u64>,
    context: *mut c_void,
    flags: Flags,
) -> Outcome {
    let (handle, envelope) = (this::<Handle>(ep), envelope(class, tag, data));
    // What leaves at once need not carry its region.
    if !Descriptor::of(desc).claims_device()
        && send_quickly(handle, envelope, (start, len), addr, context, flags).is_some()
    {
        return Ok(());
    }
    std::hint::cold_path();
    let (part, mut desc, with_data, data) = (one_part(start, len), desc, data.is_some(), data.unwrap_or(0));
    let message = fi_msg_tagged { msg_iov: &part, desc: &mut desc, iov_count: 1, addr, tag, ignore: 0, context, data };
    send_any(ep, class, &message, flags, with_data)
}

/// The one range of a message and its descriptor, unless there are more or none.
#[inline(always)]
unsafe fn only_part(handle: &Handle, message: &fi_msg_tagged) -> Option<(*const c_void, usize, *mut c_void)> {
    let part = message.msg_iov.as_ref().filter(|_| message.iov_count == 1)?;
    let descriptor = handle.endpoint.enabled()?.memory.descriptor(message.desc, 0);
    Some((part.iov_base, part.iov_len, descriptor.to_pointer()))
}

#[inline(always)]
pub unsafe fn send_message(ep: *mut fid_ep, class: Class, message: &fi_msg_tagged, flags: u64) -> Outcome {
    let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data);
    match only_part(this::<Handle>(ep), message) {
        Some(part) => send_one(ep, class, part, message.addr, message.tag, data, message.context, Flags::Given(flags)),
        None => send_any(ep, class, message, Flags::Given(flags), false),
    }
}

/// Posts any receive.
#[inline(never)]
unsafe fn receive_any(ep: *mut fid_ep, class: Class, message: &fi_msg_tagged, flags: u64) -> Outcome {
    let endpoint = &this::<Handle>(ep).endpoint;
    let (receive, channel) = (decode_receive(endpoint, class, message, flags)?, endpoint.channel()?);
    if flags & FI_TRIGGER != 0 {
        return deferred::queue_triggered(&endpoint.domain, channel, Operation::Receive(receive));
    }
    receive.start(channel)
}

/// Posts a receive for one range.
#[inline(always)]
pub unsafe fn receive_one(
    ep: *mut fid_ep,
    class: Class,
    (start, len, desc): (*const c_void, usize, *mut c_void),
    addr: fi_addr_t,
    (tag, ignore): (u64, u64),
    context: *mut c_void,
    flags: u64,
) -> Outcome {
    if let Some(channel) = this::<Handle>(ep).endpoint.enabled()
        && channel.quick_receive
        && flags & UNUSUAL | desc.addr() as u64 == 0
        && (!start.is_null() || len == 0)
        && len <= isize::MAX as usize
    {
        let (pattern, range) = (Pattern { class, ..Pattern::tagged(tag, ignore) }, (start.cast_mut().cast(), len));
        return channel.receive_quickly(pattern, addr, range, context.expose_provenance(), flags);
    }
    std::hint::cold_path();
    let (part, mut desc) = (one_part(start, len), desc);
    let message = fi_msg_tagged { msg_iov: &part, desc: &mut desc, iov_count: 1, addr, tag, ignore, context, data: 0 };
    receive_any(ep, class, &message, flags)
}

#[inline(always)]
pub unsafe fn receive_message(ep: *mut fid_ep, class: Class, message: &fi_msg_tagged, flags: u64) -> Outcome {
    // A peek or a discard may come with any pointers.
    match (flags & UNUSUAL == 0).then(|| only_part(this::<Handle>(ep), message)).flatten() {
        Some(part) => receive_one(ep, class, part, message.addr, (message.tag, message.ignore), message.context, flags),
        None => receive_any(ep, class, message, flags),
    }
}
