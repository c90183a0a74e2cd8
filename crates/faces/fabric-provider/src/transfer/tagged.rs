//! The calls for tagged messages (`fi_tagged(3)`).

use std::ffi::c_void;

use crate::abi::*;
use selvedge_worker::{Class, Pattern};

use super::messaging::{AnyReceive, AnySend, OneReceive, OneSend};
use crate::endpoint::Handle;
use crate::object::this;

pub static TAGGED_OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: trecv,
    recvv: trecvv,
    recvmsg: trecvmsg,
    send: tsend,
    sendv: tsendv,
    sendmsg: tsendmsg,
    inject: tinject,
    senddata: tsenddata,
    injectdata: tinjectdata,
};

/// The default flags of a tagged receive. `FI_MULTI_RECV` among them is meant for plain receives, unless the endpoint
/// asked otherwise.
#[inline(always)]
fn default_receive_flags(handle: &Handle) -> u64 {
    match handle.rx_flags() {
        flags if flags & FI_MULTI_RECV != 0 && !handle.endpoint.has(FI_TAGGED_MULTI_RECV) => flags & !FI_MULTI_RECV,
        flags => flags,
    }
}

transfers! {
    fn trecv(
        ep, start: *mut c_void, len: usize, desc: *mut c_void, addr: fi_addr_t, tag: u64, ignore: u64,
        context: *mut c_void
    ) {
        // SAFETY: the endpoint's table led here.
        let (pattern, flags) = (Pattern::tagged(tag, ignore), default_receive_flags(unsafe { this::<Handle>(ep) }));
        OneReceive { range: (start, len, desc), addr, pattern, context, flags }
    }

    fn trecvmsg(ep, message: *const fi_msg_tagged, flags: u64) {
        // SAFETY: the message is null or valid.
        AnyReceive(Class::Tagged, unsafe { message.as_ref() }.copied(), flags)
    }

    fn tsend(ep, start: *const c_void, len: usize, desc: *mut c_void, addr: fi_addr_t, tag: u64, context: *mut c_void) {
        OneSend::new(Class::Tagged, (start, len, desc), addr, tag, None, context)
    }

    fn tsenddata(
        ep, start: *const c_void, len: usize, desc: *mut c_void, data: u64, addr: fi_addr_t, tag: u64,
        context: *mut c_void
    ) {
        OneSend::new(Class::Tagged, (start, len, desc), addr, tag, Some(data), context)
    }

    fn tinject(ep, start: *const c_void, len: usize, addr: fi_addr_t, tag: u64) {
        OneSend::inject(Class::Tagged, (start, len), addr, tag, None)
    }

    fn tinjectdata(ep, start: *const c_void, len: usize, data: u64, addr: fi_addr_t, tag: u64) {
        OneSend::inject(Class::Tagged, (start, len), addr, tag, Some(data))
    }

    fn tsendmsg(ep, message: *const fi_msg_tagged, flags: u64) {
        // SAFETY: the message is null or valid.
        AnySend(Class::Tagged, unsafe { message.as_ref() }.copied(), flags)
    }
}

unsafe extern "C" fn trecvv(
    ep: *mut fid_ep,
    msg_iov: *const iovec,
    desc: *mut *mut c_void,
    iov_count: usize,
    addr: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> isize {
    let message = fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data: 0 };
    // SAFETY: the endpoint's table led here, and the message holds the caller's arguments.
    unsafe { trecvmsg(ep, &message, default_receive_flags(this::<Handle>(ep))) }
}

unsafe extern "C" fn tsendv(
    ep: *mut fid_ep,
    msg_iov: *const iovec,
    desc: *mut *mut c_void,
    iov_count: usize,
    addr: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    let message = fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore: 0, context, data: 0 };
    // SAFETY: the endpoint's table led here, and the message holds the caller's arguments.
    unsafe { tsendmsg(ep, &message, this::<Handle>(ep).tx_flags()) }
}
