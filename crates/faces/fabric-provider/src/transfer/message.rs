//! The calls for plain messages (`fi_msg(3)`).

use std::ffi::c_void;

use crate::abi::*;
use selvedge_worker::{Class, Pattern};

use super::messaging::{AnyReceive, AnySend, OneReceive, OneSend};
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

transfers! {
    fn recv(ep, start: *mut c_void, len: usize, desc: *mut c_void, addr: fi_addr_t, context: *mut c_void) {
        let pattern = Pattern { class: Class::Plain, ..Pattern::tagged(0, 0) };
        // SAFETY: the endpoint's table led here.
        let flags = unsafe { this::<Handle>(ep) }.rx_flags();
        OneReceive { range: (start, len, desc), addr, pattern, context, flags }
    }

    fn recvmsg(ep, message: *const fi_msg, flags: u64) {
        // SAFETY: the message is null or valid.
        AnyReceive(Class::Plain, unsafe { message.as_ref() }.map(as_tagged), flags)
    }

    fn send(ep, start: *const c_void, len: usize, desc: *mut c_void, addr: fi_addr_t, context: *mut c_void) {
        OneSend::new(Class::Plain, (start, len, desc), addr, 0, None, context)
    }

    fn senddata(
        ep, start: *const c_void, len: usize, desc: *mut c_void, data: u64, addr: fi_addr_t, context: *mut c_void
    ) {
        OneSend::new(Class::Plain, (start, len, desc), addr, 0, Some(data), context)
    }

    fn inject(ep, start: *const c_void, len: usize, addr: fi_addr_t) {
        OneSend::inject(Class::Plain, (start, len), addr, 0, None)
    }

    fn injectdata(ep, start: *const c_void, len: usize, data: u64, addr: fi_addr_t) {
        OneSend::inject(Class::Plain, (start, len), addr, 0, Some(data))
    }

    fn sendmsg(ep, message: *const fi_msg, flags: u64) {
        // SAFETY: the message is null or valid.
        AnySend(Class::Plain, unsafe { message.as_ref() }.map(as_tagged), flags)
    }
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    msg_iov: *const iovec,
    desc: *mut *mut c_void,
    iov_count: usize,
    addr: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the endpoint's table led here, and the message holds the caller's arguments.
    unsafe { recvmsg(ep, &fi_msg { msg_iov, desc, iov_count, addr, context, data: 0 }, this::<Handle>(ep).rx_flags()) }
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    msg_iov: *const iovec,
    desc: *mut *mut c_void,
    iov_count: usize,
    addr: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the endpoint's table led here, and the message holds the caller's arguments.
    unsafe { sendmsg(ep, &fi_msg { msg_iov, desc, iov_count, addr, context, data: 0 }, this::<Handle>(ep).tx_flags()) }
}
