//! The calls for plain messages (`fi_msg(3)`).

use std::ffi::c_void;
use std::ptr;

use crate::abi::*;
use selvedge_worker::Class;

use super::Flags;
use super::messaging::{receive_message, receive_one, send_message, send_one};
use crate::call::{posted, required};
use crate::endpoint::Handle;
use crate::object::this;

pub static MSG_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

#[inline(always)]
pub fn as_tagged(&fi_msg { msg_iov, desc, iov_count, addr, context, data }: &fi_msg) -> fi_msg_tagged {
    fi_msg_tagged { msg_iov, desc, iov_count, addr, tag: 0, ignore: 0, context, data }
}

unsafe extern "C" fn recv(
    ep: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    desc: *mut c_void,
    addr: fi_addr_t,
    context: *mut c_void,
) -> isize {
    posted(move || {
        receive_one(ep, Class::Plain, (start, len, desc), addr, (0, 0), context, this::<Handle>(ep).rx_flags())
    })
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    msg_iov: *const iovec,
    desc: *mut *mut c_void,
    iov_count: usize,
    addr: fi_addr_t,
    context: *mut c_void,
) -> isize {
    recvmsg(ep, &fi_msg { msg_iov, desc, iov_count, addr, context, data: 0 }, this::<Handle>(ep).rx_flags())
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    posted(move || receive_message(ep, Class::Plain, &as_tagged(required(message)?), flags))
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    desc: *mut c_void,
    addr: fi_addr_t,
    context: *mut c_void,
) -> isize {
    posted(move || send_one(ep, Class::Plain, (start, len, desc), addr, 0, None, context, Flags::Defaults))
}

unsafe extern "C" fn senddata(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    desc: *mut c_void,
    data: u64,
    addr: fi_addr_t,
    context: *mut c_void,
) -> isize {
    posted(move || send_one(ep, Class::Plain, (start, len, desc), addr, 0, Some(data), context, Flags::Defaults))
}

unsafe extern "C" fn inject(ep: *mut fid_ep, start: *const c_void, len: usize, addr: fi_addr_t) -> isize {
    posted(move || {
        send_one(ep, Class::Plain, (start, len, ptr::null_mut()), addr, 0, None, ptr::null_mut(), Flags::Inject)
    })
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    data: u64,
    addr: fi_addr_t,
) -> isize {
    posted(move || {
        send_one(ep, Class::Plain, (start, len, ptr::null_mut()), addr, 0, Some(data), ptr::null_mut(), Flags::Inject)
    })
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    msg_iov: *const iovec,
    desc: *mut *mut c_void,
    iov_count: usize,
    addr: fi_addr_t,
    context: *mut c_void,
) -> isize {
    sendmsg(ep, &fi_msg { msg_iov, desc, iov_count, addr, context, data: 0 }, this::<Handle>(ep).tx_flags())
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    posted(move || send_message(ep, Class::Plain, &as_tagged(required(message)?), flags))
}
