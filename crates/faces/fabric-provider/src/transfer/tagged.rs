//! The calls for tagged messages (`fi_tagged(3)`).

use std::ffi::c_void;
use std::ptr;

use crate::abi::*;
use selvedge_worker::Class;

use super::Flags;
use super::messaging::{receive_message, receive_one, send_message, send_one};
use crate::call::{posted, required};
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
unsafe fn default_receive_flags(ep: *mut fid_ep) -> u64 {
    let handle = this::<Handle>(ep);
    match handle.rx_flags() {
        flags if flags & FI_MULTI_RECV != 0 && !handle.endpoint.has(FI_TAGGED_MULTI_RECV) => flags & !FI_MULTI_RECV,
        flags => flags,
    }
}

unsafe extern "C" fn trecv(
    ep: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    desc: *mut c_void,
    addr: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> isize {
    posted(move || {
        receive_one(ep, Class::Tagged, (start, len, desc), addr, (tag, ignore), context, default_receive_flags(ep))
    })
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
    trecvmsg(ep, &message, default_receive_flags(ep))
}

unsafe extern "C" fn trecvmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    posted(move || receive_message(ep, Class::Tagged, required(message)?, flags))
}

unsafe extern "C" fn tsend(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    desc: *mut c_void,
    addr: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    posted(move || send_one(ep, Class::Tagged, (start, len, desc), addr, tag, None, context, Flags::Defaults))
}

unsafe extern "C" fn tsenddata(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    desc: *mut c_void,
    data: u64,
    addr: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    posted(move || send_one(ep, Class::Tagged, (start, len, desc), addr, tag, Some(data), context, Flags::Defaults))
}

unsafe extern "C" fn tinject(ep: *mut fid_ep, start: *const c_void, len: usize, addr: fi_addr_t, tag: u64) -> isize {
    posted(move || {
        send_one(ep, Class::Tagged, (start, len, ptr::null_mut()), addr, tag, None, ptr::null_mut(), Flags::Inject)
    })
}

unsafe extern "C" fn tinjectdata(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    data: u64,
    addr: fi_addr_t,
    tag: u64,
) -> isize {
    posted(move || {
        send_one(
            ep,
            Class::Tagged,
            (start, len, ptr::null_mut()),
            addr,
            tag,
            Some(data),
            ptr::null_mut(),
            Flags::Inject,
        )
    })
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
    tsendmsg(ep, &message, this::<Handle>(ep).tx_flags())
}

unsafe extern "C" fn tsendmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    posted(move || send_message(ep, Class::Tagged, required(message)?, flags))
}
