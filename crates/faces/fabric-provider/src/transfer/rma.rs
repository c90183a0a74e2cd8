//! Remote reads and writes (`fi_rma(3)`).

use std::ffi::c_void;
use std::{ptr, slice};

use crate::abi::*;
use crate::discovery::limits;
use selvedge_worker::{Remote, RemoteRange};

use super::memory::one_part;
use super::transmit::{Action, Targets};
use super::{Channel, Flags, Transfer, Transmit, transmit};
use crate::call::*;
use crate::endpoint::Handle;
use crate::object::this;

/// The first `len` bytes of some ranges at a target. Ranges that touch become one.
pub fn targets(ranges: impl Iterator<Item = RemoteRange>, len: usize) -> Result<Targets> {
    let (mut targets, mut left) = (Targets::new(), len);
    for range in ranges {
        let range = RemoteRange { len: range.len.min(left), ..range };
        left -= range.len;
        match targets.last_mut() {
            Some(last) if last.len == 0 && range.len > 0 => *last = range,
            Some(_) if range.len == 0 => {}
            Some(last) if last.key == range.key && last.address.checked_add(last.len as u64) == Some(range.address) => {
                last.len += range.len;
            }
            _ => targets.push(range),
        }
    }
    if left > 0 || targets.is_empty() {
        return refuse(FI_EINVAL, "the remote vector is empty, or shorter than the local one");
    }
    Ok(targets)
}

/// `kind` is `FI_READ` or `FI_WRITE`.
pub unsafe fn decode(channel: &Channel, kind: u64, message: &fi_msg_rma, flags: u64) -> Result<Transmit> {
    // SAFETY: the message's vector is valid, and its buffers last until the operation ends.
    let buffer = unsafe { channel.memory.vector(message.msg_iov, message.iov_count, message.desc) }?;
    // SAFETY: the array has `rma_iov_count` ranges.
    let ranges = unsafe { array(message.rma_iov, message.rma_iov_count, limits::RMA_IOV_LIMIT) }?.iter();
    let targets = targets(ranges.map(|it| RemoteRange { key: it.key, address: it.addr, len: it.len }), buffer.len())?;
    let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data);
    let action = if kind == FI_READ { Action::Read(targets) } else { Action::Write(targets, data) };
    Transmit::new(channel, action, buffer, message.addr, message.context.expose_provenance(), flags)
}

unsafe fn start(ep: *mut fid_ep, kind: u64, message: *const fi_msg_rma, flags: Flags, with_data: bool) -> isize {
    posted(|| {
        // SAFETY: the endpoint's table led here.
        let handle = unsafe { this::<Handle>(ep) };
        let channel = handle.endpoint.channel()?;
        let flags = flags.to_transmit(handle, channel) | if with_data { FI_REMOTE_CQ_DATA } else { 0 };
        // SAFETY: the message is null or valid, with buffers and a context that suit the flags.
        unsafe { transmit(handle, channel, decode(channel, kind, required(message)?, flags)?) }
    })
}

/// Starts a transfer with one range at the target, as long as the local vector.
#[inline]
unsafe fn start_vector(
    ep: *mut fid_ep,
    kind: u64,
    (msg_iov, desc, iov_count): (*const iovec, *mut *mut c_void, usize),
    (addr, address, key): (fi_addr_t, u64, u64),
    data: Option<u64>,
    context: *mut c_void,
    flags: Flags,
) -> isize {
    let rma_iov = &fi_rma_iov { addr: address, len: usize::MAX, key };
    let message =
        fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count: 1, context, data: data.unwrap_or(0) };
    // SAFETY: the message holds the caller's vector, and a remote range that outlasts the call.
    unsafe { start(ep, kind, &message, flags, data.is_some()) }
}

#[inline]
unsafe fn start_one(
    ep: *mut fid_ep,
    kind: u64,
    (first, len, mut desc): (*const c_void, usize, *mut c_void),
    target: (fi_addr_t, u64, u64),
    data: Option<u64>,
    context: *mut c_void,
    flags: Flags,
) -> isize {
    // SAFETY: the vector has the caller's one range and descriptor.
    unsafe { start_vector(ep, kind, (&one_part(first, len), &mut desc, 1), target, data, context, flags) }
}

pub static RMA_OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read,
    readv,
    readmsg,
    write,
    writev,
    writemsg,
    inject,
    writedata,
    injectdata,
};

unsafe extern "C" fn read(
    ep: *mut fid_ep,
    first: *mut c_void,
    len: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the range lasts until the operation ends.
    unsafe { start_one(ep, FI_READ, (first, len, desc), (peer, address, key), None, context, Flags::Defaults) }
}

unsafe extern "C" fn readv(
    ep: *mut fid_ep,
    parts: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the vector has `count` ranges, which last until the operation ends.
    unsafe { start_vector(ep, FI_READ, (parts, desc, count), (peer, address, key), None, context, Flags::Defaults) }
}

unsafe extern "C" fn readmsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the contract is the same.
    unsafe { start(ep, FI_READ, message, Flags::Given(flags), false) }
}

unsafe extern "C" fn write(
    ep: *mut fid_ep,
    first: *const c_void,
    len: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the range lasts until the operation ends.
    unsafe { start_one(ep, FI_WRITE, (first, len, desc), (peer, address, key), None, context, Flags::Defaults) }
}

unsafe extern "C" fn writev(
    ep: *mut fid_ep,
    parts: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the vector has `count` ranges, which last until the operation ends.
    unsafe { start_vector(ep, FI_WRITE, (parts, desc, count), (peer, address, key), None, context, Flags::Defaults) }
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the contract is the same.
    unsafe { start(ep, FI_WRITE, message, Flags::Given(flags), false) }
}

/// A write that nobody hears of.
#[derive(Clone, Copy)]
struct Inject((*const c_void, usize), (fi_addr_t, u64, u64));

impl Transfer for Inject {
    #[inline(always)]
    unsafe fn by_shortcut(self, ep: *mut fid_ep) -> Option<isize> {
        // SAFETY: the endpoint's table led here.
        let (Self((first, len), (peer, address, key)), handle) = (self, unsafe { this::<Handle>(ep) });
        let is_plain =
            |it: &&Channel| len < it.quick_write_below && handle.tx_flags() & FI_FENCE == 0 && !first.is_null();
        let channel = handle.endpoint.enabled().filter(is_plain)?;
        let mut shortcut = channel.owner.shortcut()?;
        let peer = channel.known_peer(shortcut.face(), peer)?;
        // SAFETY: the range lasts for the call, and was checked for null.
        let bytes = unsafe { slice::from_raw_parts(first.cast(), len) };
        let owed = shortcut.write(peer, Remote { key, address, context: 0 }, bytes)?;
        drop(shortcut);
        Some(channel.settle(peer, owed))
    }

    unsafe fn post(self, ep: *mut fid_ep) -> Result {
        let (Self((first, len), target), null) = (self, ptr::null_mut());
        // SAFETY: the range lasts for the call, which copies it.
        match unsafe { start_one(ep, FI_WRITE, (first, len, null), target, None, null, Flags::Inject) } {
            0 => Ok(()),
            error => Err(Errno(-error as _)),
        }
    }
}

transfers! {
    fn inject(ep, first: *const c_void, len: usize, peer: fi_addr_t, address: u64, key: u64) {
        Inject((first, len), (peer, address, key))
    }
}

unsafe extern "C" fn writedata(
    ep: *mut fid_ep,
    first: *const c_void,
    len: usize,
    desc: *mut c_void,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the range lasts until the operation ends.
    unsafe { start_one(ep, FI_WRITE, (first, len, desc), (peer, address, key), Some(data), context, Flags::Defaults) }
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    first: *const c_void,
    len: usize,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    let null = ptr::null_mut();
    // SAFETY: the range lasts for the call, which copies it.
    unsafe { start_one(ep, FI_WRITE, (first, len, null), (peer, address, key), Some(data), null, Flags::Inject) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(ranges: &[(u64, u64, usize)], len: usize) -> Result<Vec<(u64, u64, usize)>> {
        let found = targets(ranges.iter().map(|&(key, address, len)| RemoteRange { key, address, len }), len)?;
        Ok(found.iter().map(|range| (range.key, range.address, range.len)).collect())
    }

    #[test]
    fn ranges_are_joined_and_cut_to_the_local_length() {
        let ranges = [(9, 0, 0), (1, 0, 4), (1, 4, 4), (3, 0, 0), (2, 8, 4), (2, 64, 4)];
        assert_eq!(cut(&ranges, 10), Ok(vec![(1, 0, 8), (2, 8, 2)]));
        assert_eq!(cut(&ranges, 0), Ok(vec![(9, 0, 0)]));
        assert_eq!(cut(&ranges, 17), Err(Errno(FI_EINVAL)));
        assert_eq!(cut(&[], 0), Err(Errno(FI_EINVAL)));
    }
}
