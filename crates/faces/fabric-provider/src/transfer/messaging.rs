//! The ways of a send and of a receive: a shortcut, a plain one for one range of host memory, and one for all.
//! A message without a tag is handled as a tagged one of another class.

use std::ffi::c_void;
use std::{ptr, slice};

use crate::abi::*;
use selvedge_worker::{Buffer, Class, Envelope, Pattern, SHORT_MAX};

use super::memory::one_part;
use super::receive::{UNUSUAL, decode_receive};
use super::transmit::{Action, class_flag};
use super::{Channel, Flags, Operation, Transfer, Transmit, transmit};
use crate::call::*;
use crate::completion_table::{Completion, Token, mark};
use crate::deferred;
use crate::descriptor::Descriptor;
use crate::endpoint::Handle;
use crate::object::this;

/// The flags with which a send cannot be complete as soon as it is written.
const DEMANDING: u64 = !(FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_REMOTE_CQ_DATA | FI_MORE | FI_SEND);

#[inline(always)]
fn envelope(class: Class, tag: u64, data: Option<u64>) -> Envelope {
    Envelope { class, data, ..Envelope::tagged(tag) }
}

pub unsafe fn decode_send(channel: &Channel, class: Class, message: &fi_msg_tagged, flags: u64) -> Result<Transmit> {
    // SAFETY: the message's vector is valid, and its buffers last until the operation ends.
    let buffer = unsafe { channel.memory.vector(message.msg_iov, message.iov_count, message.desc) }?;
    let action = Action::Send(envelope(class, message.tag, (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data)));
    Transmit::new(channel, action, buffer, message.addr, message.context.expose_provenance(), flags)
}

/// Sends anything.
#[inline(never)]
unsafe fn send_any(ep: *mut fid_ep, class: Class, message: &fi_msg_tagged, flags: Flags, with_data: bool) -> Result {
    // SAFETY: the endpoint's table led here.
    let handle = unsafe { this::<Handle>(ep) };
    let channel = handle.endpoint.channel()?;
    let flags = flags.to_transmit(handle, channel) | if with_data { FI_REMOTE_CQ_DATA } else { 0 };
    // SAFETY: the message's buffers and context suit the flags.
    unsafe { transmit(handle, channel, decode_send(channel, class, message, flags)?) }
}

/// Posts any receive.
#[inline(never)]
unsafe fn receive_any(ep: *mut fid_ep, class: Class, message: &fi_msg_tagged, flags: u64) -> Result {
    // SAFETY: the endpoint's table led here.
    let endpoint = &unsafe { this::<Handle>(ep) }.endpoint;
    // SAFETY: the message's buffers and context suit the flags.
    let (receive, channel) = (unsafe { decode_receive(endpoint, class, message, flags) }?, endpoint.channel()?);
    if flags & FI_TRIGGER != 0 {
        // SAFETY: with `FI_TRIGGER`, the context says what to wait for.
        return unsafe { deferred::queue_triggered(&endpoint.domain, channel, Operation::Receive(receive)) };
    }
    receive.start(channel)
}

/// A start, a length and a descriptor.
type Range = (*const c_void, usize, *mut c_void);

/// The one range of a message, unless there are more or none.
#[inline(always)]
unsafe fn only_part(ep: *mut fid_ep, message: &fi_msg_tagged) -> Option<Range> {
    if message.iov_count != 1 {
        return None;
    }
    // SAFETY: the vector is null or has the one range.
    let part = unsafe { message.msg_iov.as_ref() }?;
    // SAFETY: the endpoint's table led here, and the descriptors are those of the one range.
    let descriptor = unsafe { this::<Handle>(ep).endpoint.enabled()?.memory.descriptor(message.desc, 0) };
    Some((part.iov_base, part.iov_len, descriptor.to_pointer()))
}

/// A send of one range.
#[derive(Clone, Copy)]
pub struct OneSend {
    range: Range,
    addr: fi_addr_t,
    envelope: Envelope,
    context: *mut c_void,
    flags: Flags,
}

impl OneSend {
    #[inline(always)]
    pub fn new(class: Class, range: Range, addr: fi_addr_t, tag: u64, data: Option<u64>, context: *mut c_void) -> Self {
        Self { range, addr, envelope: envelope(class, tag, data), context, flags: Flags::Defaults }
    }

    #[inline(always)]
    pub fn inject(class: Class, bytes: (*const c_void, usize), addr: fi_addr_t, tag: u64, data: Option<u64>) -> Self {
        let null = ptr::null_mut();
        Self { flags: Flags::Inject, ..Self::new(class, (bytes.0, bytes.1, null), addr, tag, data, null) }
    }

    /// Its channel, its bytes and its completion if it has one, unless there is more to do than to write it to its
    /// link.
    ///
    /// # Safety
    /// As [`Transfer::post`], and `'a` ends with the call.
    #[inline(always)]
    unsafe fn as_plain<'a>(self, ep: *mut fid_ep) -> Option<(&'a Channel, &'a [u8], Option<Completion>)> {
        // SAFETY: the endpoint's table led here.
        let (handle, (start, len, desc)) = (unsafe { this::<Handle>(ep) }, self.range);
        // What leaves at once need not carry its region.
        let channel = handle.endpoint.enabled().filter(|_| !Descriptor::of(desc).claims_device())?;
        let (flags, demands) = match self.flags {
            // Nobody hears when an inject ends, so its level means nothing.
            Flags::Inject => (FI_INJECT, handle.tx_flags() & FI_FENCE),
            flags => (flags.to_transmit(handle, channel), flags.to_transmit(handle, channel) & DEMANDING),
        };
        let bytes = match start.is_null() {
            _ if demands != 0 || len >= channel.quick_send_below[usize::from(flags & FI_INJECT != 0)] => return None,
            true => (len == 0).then_some(&[][..])?,
            // SAFETY: the range lasts for the call, and is not null.
            false => unsafe { slice::from_raw_parts(start.cast(), len) },
        };
        let completion = Completion::bare(self.context.expose_provenance(), FI_SEND | class_flag(self.envelope.class));
        Some((channel, bytes, (flags & FI_COMPLETION != 0).then_some(completion)))
    }

    #[inline(always)]
    unsafe fn write_now(self, ep: *mut fid_ep) -> Option<()> {
        // SAFETY: the caller's promise, and no reference outlasts the call.
        let (channel, bytes, completion) = unsafe { self.as_plain(ep) }?;
        let mut session = channel.owner.enter().ok()?;
        let peer = channel.known_peer(session.face(), self.addr)?;
        session.try_send(peer, self.envelope, bytes).then(|| {
            if let Some(completion) = completion {
                session.face().complete(channel.tx_cq, completion);
            }
        })
    }
}

impl Transfer for OneSend {
    #[inline(always)]
    unsafe fn by_shortcut(self, ep: *mut fid_ep) -> Option<isize> {
        // SAFETY: the caller's promise, and no reference outlasts the call.
        let (channel, bytes, completion) = (self.range.1 <= SHORT_MAX).then(|| unsafe { self.as_plain(ep) })??;
        let mut shortcut = channel.owner.shortcut()?;
        let peer = channel.known_peer(shortcut.face(), self.addr)?;
        if completion.is_some() && !shortcut.face().has_room(channel.tx_cq) {
            return None;
        }
        let owed = shortcut.send(peer, self.envelope, bytes)?;
        if let Some(completion) = completion {
            shortcut.face().complete_in_room(channel.tx_cq, completion);
        }
        drop(shortcut);
        Some(channel.settle(peer, owed))
    }

    #[inline(always)]
    unsafe fn post(self, ep: *mut fid_ep) -> Result {
        // SAFETY: the caller's promise.
        if unsafe { self.write_now(ep) }.is_some() {
            return Ok(());
        }
        std::hint::cold_path();
        let Self { range: (start, len, mut desc), addr, envelope: Envelope { class, tag, data, .. }, context, flags } =
            self;
        let (part, with_data, data) = (one_part(start, len), data.is_some(), data.unwrap_or(0));
        let message =
            fi_msg_tagged { msg_iov: &part, desc: &mut desc, iov_count: 1, addr, tag, ignore: 0, context, data };
        // SAFETY: the message holds the caller's one range and descriptor.
        unsafe { send_any(ep, class, &message, flags, with_data) }
    }
}

/// A send as `fi_tsendmsg` has it.
#[derive(Clone, Copy)]
pub struct AnySend(pub Class, pub Option<fi_msg_tagged>, pub u64);

impl AnySend {
    #[inline(always)]
    unsafe fn as_one(self, ep: *mut fid_ep) -> Option<OneSend> {
        let (Self(class, _, flags), message) = (self, self.1?);
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data);
        // SAFETY: the message is the caller's.
        let range = unsafe { only_part(ep, &message) }?;
        let send = OneSend::new(class, range, message.addr, message.tag, data, message.context);
        Some(OneSend { flags: Flags::Given(flags), ..send })
    }
}

impl Transfer for AnySend {
    #[inline(always)]
    unsafe fn by_shortcut(self, ep: *mut fid_ep) -> Option<isize> {
        // SAFETY: the one range is the message's, so the promise holds for it.
        unsafe { self.as_one(ep)?.by_shortcut(ep) }
    }

    #[inline(always)]
    unsafe fn post(self, ep: *mut fid_ep) -> Result {
        // SAFETY: the caller's promise holds for the message, and so for its one range.
        unsafe {
            match self.as_one(ep) {
                Some(send) => send.post(ep),
                None => send_any(ep, self.0, &present(self.1)?, Flags::Given(self.2), false),
            }
        }
    }
}

/// A receive for one range.
#[derive(Clone, Copy)]
pub struct OneReceive {
    pub range: Range,
    pub addr: fi_addr_t,
    /// Its sender is still `addr`.
    pub pattern: Pattern,
    pub context: *mut c_void,
    pub flags: u64,
}

impl OneReceive {
    /// Its channel, its token and its buffer, if it is a plain receive into host memory.
    ///
    /// # Safety
    /// As [`Transfer::post`], and `'a` ends with the call.
    #[inline(always)]
    unsafe fn as_plain<'a>(self, ep: *mut fid_ep) -> Option<(&'a Channel, Token, Buffer)> {
        // SAFETY: the endpoint's table led here.
        let (channel, (start, len, desc)) = (unsafe { this::<Handle>(ep) }.endpoint.enabled()?, self.range);
        let is_plain = channel.quick_receive
            && self.flags & UNUSUAL | desc.addr() as u64 == 0
            && (!start.is_null() || len == 0)
            && len <= isize::MAX as usize;
        let flags = FI_RECV | class_flag(self.pattern.class) | mark::report(self.flags) | channel.rx_flags;
        let token = Token::new(self.context.expose_provenance(), 0, channel.route, flags);
        // SAFETY: the range lasts until the receive ends, and is null only if it is empty.
        is_plain.then(|| (channel, token, unsafe { Buffer::host(start.cast(), len) }))
    }
}

impl Transfer for OneReceive {
    #[inline(always)]
    unsafe fn by_shortcut(self, ep: *mut fid_ep) -> Option<isize> {
        // SAFETY: the caller's promise, and no reference outlasts the call.
        let (channel, token, buffer) = unsafe { self.as_plain(ep) }?;
        let mut shortcut = channel.owner.shortcut()?;
        let from = channel.known_sender(shortcut.face(), self.pattern, self.addr)?;
        shortcut.post(channel.queue, Pattern { from, ..self.pattern }, buffer, || Some(token)).map(|_| 0)
    }

    #[inline(always)]
    unsafe fn post(self, ep: *mut fid_ep) -> Result {
        // SAFETY: the caller's promise, and no reference outlasts the call.
        if let Some((channel, token, mut buffer)) = unsafe { self.as_plain(ep) } {
            if channel.receive_early(self.pattern, self.addr, &mut buffer, token).is_some() {
                return Ok(());
            }
            return channel.receive_plainly(self.pattern, self.addr, buffer, token);
        }
        std::hint::cold_path();
        let Self { range: (start, len, mut desc), addr, pattern: Pattern { class, tag, ignore, .. }, context, flags } =
            self;
        let part = one_part(start, len);
        let message =
            fi_msg_tagged { msg_iov: &part, desc: &mut desc, iov_count: 1, addr, tag, ignore, context, data: 0 };
        // SAFETY: the message holds the caller's one range and descriptor.
        unsafe { receive_any(ep, class, &message, flags) }
    }
}

/// A receive as `fi_trecvmsg` has it.
#[derive(Clone, Copy)]
pub struct AnyReceive(pub Class, pub Option<fi_msg_tagged>, pub u64);

impl AnyReceive {
    #[inline(always)]
    unsafe fn as_one(self, ep: *mut fid_ep) -> Option<OneReceive> {
        // A peek or a discard may come with any pointers.
        let (Self(class, _, flags), message) = (self, self.1.filter(|_| self.2 & UNUSUAL == 0)?);
        let pattern = Pattern { class, ..Pattern::tagged(message.tag, message.ignore) };
        // SAFETY: the message is the caller's, and neither a peek nor a discard.
        let range = unsafe { only_part(ep, &message) }?;
        Some(OneReceive { range, addr: message.addr, pattern, context: message.context, flags })
    }
}

impl Transfer for AnyReceive {
    #[inline(always)]
    unsafe fn by_shortcut(self, ep: *mut fid_ep) -> Option<isize> {
        // SAFETY: the one range is the message's, so the promise holds for it.
        unsafe { self.as_one(ep)?.by_shortcut(ep) }
    }

    #[inline(always)]
    unsafe fn post(self, ep: *mut fid_ep) -> Result {
        // SAFETY: the caller's promise holds for the message, and so for its one range.
        unsafe {
            match self.as_one(ep) {
                Some(receive) => receive.post(ep),
                None => receive_any(ep, self.0, &present(self.1)?, self.2),
            }
        }
    }
}
