//! Atomics (`fi_atomic(3)`).

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::abi::*;
use crate::discovery::limits;
use selvedge_worker::{ATOMIC_MAX, Atomic, AtomicOp, Buffer, Datatype, RemoteRange};

use super::rma::targets;
use super::transmit::Action;
use super::{Channel, Flags, Transmit, transmit};
use crate::call::*;
use crate::endpoint::{Family, Handle};
use crate::object::this;

/// The atomic that a call may do, if it has a buffer for results and one to compare as stated.
/// The engine numbers operations and datatypes as libfabric does.
fn atomic_for(datatype: u32, op: u32, fetches: bool, compares: bool) -> Result<Atomic> {
    let named = Datatype::ALL.get(datatype as usize).zip(AtomicOp::ALL.get(op as usize));
    let suits = |atomic: &Atomic| atomic.has_compare() == compares && (fetches || atomic.has_operand());
    let atomic = named.map(|(&datatype, &op)| Atomic { op, datatype });
    atomic.filter(|atomic| atomic.is_valid() && suits(atomic)).ok_or(Errno(FI_EOPNOTSUPP))
}

pub unsafe fn decode(
    channel: &Channel,
    message: &fi_msg_atomic,
    fetch: Option<fi_msg_fetch>,
    compare: Option<fi_msg_compare>,
    flags: u64,
) -> Result<Transmit> {
    if flags & (FI_TAGGED | FI_REMOTE_CQ_DATA) != 0 {
        return refuse(FI_EBADFLAGS, "an atomic takes neither a tag nor remote CQ data");
    }
    let atomic = atomic_for(message.datatype, message.op, fetch.is_some(), compare.is_some())?;
    // SAFETY: each vector is the caller's, and its buffers last until the atomic ends.
    let buffer =
        |parts, count, descriptors| unsafe { channel.memory.elements(parts, count, descriptors, atomic.size()) };
    let result = fetch.map(|it| buffer(it.msg_iov.cast_const(), it.iov_count, it.desc)).transpose()?;
    let compare = compare.map(|it| buffer(it.msg_iov, it.iov_count, it.desc)).transpose()?;
    let operand = atomic.has_operand().then(|| buffer(message.msg_iov, message.iov_count, message.desc)).transpose()?;
    let len = operand.as_ref().or(result.as_ref()).map_or(0, Buffer::len);
    if result.iter().chain(&compare).any(|other| other.len() != len) {
        return refuse(FI_EINVAL, "the vectors of an atomic differ in their counts");
    }
    // SAFETY: the array has `rma_iov_count` ranges.
    let ranges = unsafe { array(message.rma_iov, message.rma_iov_count, limits::RMA_IOV_LIMIT) }?.iter();
    let range =
        |it: &fi_rma_ioc| RemoteRange { key: it.key, address: it.addr, len: it.count.saturating_mul(atomic.size()) };
    let targets = targets(ranges.map(range), len)?;
    let context = message.context.expose_provenance();
    let action = Action::Atomic { atomic, targets, compare: compare.unwrap_or_default(), result };
    Transmit::new(channel, action, operand.unwrap_or_default(), message.addr, context, flags)
}

/// An array of `fi_ioc`, its descriptors, and its length.
type Vector = (*const fi_ioc, *mut *mut c_void, usize);

unsafe fn start(
    ep: *mut fid_ep,
    message: *const fi_msg_atomic,
    result: Option<Vector>,
    compare: Option<Vector>,
    flags: Flags,
) -> isize {
    let fetch = result.map(|(parts, desc, iov_count)| fi_msg_fetch { msg_iov: parts.cast_mut(), desc, iov_count });
    let compare = compare.map(|(msg_iov, desc, iov_count)| fi_msg_compare { msg_iov, desc, iov_count });
    posted(|| {
        // SAFETY: the endpoint's table led here.
        let handle = unsafe { this::<Handle>(ep) };
        let channel = handle.endpoint.channel()?;
        let flags = flags.to_transmit(handle, channel);
        // SAFETY: the message is null or valid, with buffers and a context that suit the flags.
        unsafe { transmit(handle, channel, decode(channel, required(message)?, fetch, compare, flags)?) }
    })
}

/// Starts an atomic on one range at the target, as long as the local vectors.
unsafe fn start_vector(
    ep: *mut fid_ep,
    (msg_iov, desc, iov_count): Vector,
    result: Option<Vector>,
    compare: Option<Vector>,
    (addr, address, key): (fi_addr_t, u64, u64),
    (datatype, op): (u32, u32),
    context: *mut c_void,
    flags: Flags,
) -> isize {
    let rma_iov = &fi_rma_ioc { addr: address, count: usize::MAX, key };
    let message =
        fi_msg_atomic { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count: 1, datatype, op, context, data: 0 };
    // SAFETY: the message holds the caller's vectors, and a remote range that outlasts the call.
    unsafe { start(ep, &message, result, compare, flags) }
}

/// One array of elements, which can stand as a vector.
struct Single(fi_ioc, *mut c_void);

impl Single {
    fn new(first: *const c_void, count: usize, desc: *mut c_void) -> Self {
        Self(fi_ioc { addr: first.cast_mut(), count }, desc)
    }

    fn vector(&mut self) -> Vector {
        (&self.0, &mut self.1, 1)
    }
}

pub static ATOMIC_OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write,
    writev,
    writemsg,
    inject,
    readwrite,
    readwritev,
    readwritemsg,
    compwrite,
    compwritev,
    compwritemsg,
    writevalid: valid::<false, false>,
    readwritevalid: valid::<true, false>,
    compwritevalid: valid::<true, true>,
};

unsafe extern "C" fn write(
    ep: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    let mut operand = Single::new(operand, count, desc);
    // SAFETY: each vector is one of the caller's arrays, with `count` elements.
    unsafe {
        start_vector(ep, operand.vector(), None, None, (peer, address, key), (datatype, op), context, Flags::Defaults)
    }
}

unsafe extern "C" fn writev(
    ep: *mut fid_ep,
    parts: *const fi_ioc,
    desc: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    // SAFETY: the vectors are the caller's, each with its count.
    unsafe {
        start_vector(
            ep,
            (parts, desc, count),
            None,
            None,
            (peer, address, key),
            (datatype, op),
            context,
            Flags::Defaults,
        )
    }
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, message: *const fi_msg_atomic, flags: u64) -> isize {
    // SAFETY: the contract is the same.
    unsafe { start(ep, message, None, None, Flags::Given(flags)) }
}

unsafe extern "C" fn inject(
    ep: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
) -> isize {
    let mut operand = Single::new(operand, count, ptr::null_mut());
    // SAFETY: each vector is one of the caller's arrays, with `count` elements.
    unsafe {
        start_vector(
            ep,
            operand.vector(),
            None,
            None,
            (peer, address, key),
            (datatype, op),
            ptr::null_mut(),
            Flags::Inject,
        )
    }
}

unsafe extern "C" fn readwrite(
    ep: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    desc: *mut c_void,
    result: *mut c_void,
    result_desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    let (mut operand, mut result) = (Single::new(operand, count, desc), Single::new(result, count, result_desc));
    let (operand, result) = (operand.vector(), Some(result.vector()));
    // SAFETY: each vector is one of the caller's arrays, with `count` elements.
    unsafe { start_vector(ep, operand, result, None, (peer, address, key), (datatype, op), context, Flags::Defaults) }
}

unsafe extern "C" fn readwritev(
    ep: *mut fid_ep,
    parts: *const fi_ioc,
    desc: *mut *mut c_void,
    count: usize,
    results: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    let (operand, result) = ((parts, desc, count), Some((results.cast_const(), result_desc, result_count)));
    // SAFETY: the vectors are the caller's, each with its count.
    unsafe { start_vector(ep, operand, result, None, (peer, address, key), (datatype, op), context, Flags::Defaults) }
}

unsafe extern "C" fn readwritemsg(
    ep: *mut fid_ep,
    message: *const fi_msg_atomic,
    results: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the contract is the same.
    unsafe { start(ep, message, Some((results, result_desc, result_count)), None, Flags::Given(flags)) }
}

unsafe extern "C" fn compwrite(
    ep: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    desc: *mut c_void,
    compare: *const c_void,
    compare_desc: *mut c_void,
    result: *mut c_void,
    result_desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    let (mut operand, mut result) = (Single::new(operand, count, desc), Single::new(result, count, result_desc));
    let mut compare = Single::new(compare, count, compare_desc);
    let (operand, result, compare) = (operand.vector(), Some(result.vector()), Some(compare.vector()));
    // SAFETY: each vector is one of the caller's arrays, with `count` elements.
    unsafe {
        start_vector(ep, operand, result, compare, (peer, address, key), (datatype, op), context, Flags::Defaults)
    }
}

unsafe extern "C" fn compwritev(
    ep: *mut fid_ep,
    parts: *const fi_ioc,
    desc: *mut *mut c_void,
    count: usize,
    compares: *const fi_ioc,
    compare_desc: *mut *mut c_void,
    compare_count: usize,
    results: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    let (operand, result) = ((parts, desc, count), Some((results.cast_const(), result_desc, result_count)));
    let compare = Some((compares, compare_desc, compare_count));
    // SAFETY: the vectors are the caller's, each with its count.
    unsafe {
        start_vector(ep, operand, result, compare, (peer, address, key), (datatype, op), context, Flags::Defaults)
    }
}

unsafe extern "C" fn compwritemsg(
    ep: *mut fid_ep,
    message: *const fi_msg_atomic,
    compares: *const fi_ioc,
    compare_desc: *mut *mut c_void,
    compare_count: usize,
    results: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> isize {
    let compare = Some((compares, compare_desc, compare_count));
    // SAFETY: the contract is the same.
    unsafe { start(ep, message, Some((results, result_desc, result_count)), compare, Flags::Given(flags)) }
}

unsafe extern "C" fn valid<const FETCHES: bool, const COMPARES: bool>(
    ep: *mut fid_ep,
    datatype: u32,
    op: u32,
    count: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: the endpoint's table led here.
        let handle = unsafe { this::<Handle>(ep) };
        let limit = handle.endpoint.enabled().map_or(ATOMIC_MAX, |it| it.sizes.limit(Family::Atomic, false));
        // SAFETY: `count` is null or writable.
        *unsafe { required_mut(count) }? = limit / atomic_for(datatype, op, FETCHES, COMPARES)?.size();
        Ok(())
    })
}

pub unsafe extern "C" fn query_atomic(
    _domain: *mut fid_domain,
    datatype: u32,
    op: u32,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    status(|| {
        let atomic = match flags {
            0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC => {
                atomic_for(datatype, op, flags != 0, flags == FI_COMPARE_ATOMIC)?
            }
            _ if flags & FI_TAGGED != 0 => return Err(Errno(FI_EOPNOTSUPP)),
            _ => return refuse(FI_EBADFLAGS, "the flags name no one kind of atomic"),
        };
        // SAFETY: `attr` is null or writable.
        if let Some(attr) = unsafe { attr.as_mut() } {
            *attr = fi_atomic_attr { count: ATOMIC_MAX / atomic.size(), size: atomic.size() };
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[rustfmt::skip]
    fn the_engine_numbers_atomics_as_libfabric_does() {
        use {AtomicOp::*, Datatype::*};
        let ops = [
            (FI_MIN, Min), (FI_MAX, Max), (FI_SUM, Sum), (FI_PROD, Product), (FI_LOR, LogicalOr), (FI_LAND, LogicalAnd),
            (FI_BOR, BitOr), (FI_BAND, BitAnd), (FI_LXOR, LogicalXor), (FI_BXOR, BitXor), (FI_ATOMIC_READ, Read),
            (FI_ATOMIC_WRITE, Write), (FI_CSWAP, SwapIfEqual), (FI_CSWAP_NE, SwapIfNotEqual),
            (FI_CSWAP_LE, SwapIfLessOrEqual), (FI_CSWAP_LT, SwapIfLess), (FI_CSWAP_GE, SwapIfGreaterOrEqual),
            (FI_CSWAP_GT, SwapIfGreater), (FI_MSWAP, MaskedSwap), (FI_DIFF, Difference),
        ];
        let datatypes = [
            (FI_INT8, I8), (FI_UINT8, U8), (FI_INT16, I16), (FI_UINT16, U16), (FI_INT32, I32), (FI_UINT32, U32),
            (FI_INT64, I64), (FI_UINT64, U64), (FI_FLOAT, F32), (FI_DOUBLE, F64), (FI_FLOAT_COMPLEX, ComplexF32),
            (FI_DOUBLE_COMPLEX, ComplexF64), (FI_LONG_DOUBLE, LongDouble), (FI_LONG_DOUBLE_COMPLEX, ComplexLongDouble),
            (FI_INT128, I128), (FI_UINT128, U128), (FI_FLOAT16, F16), (FI_BFLOAT16, Bf16), (FI_FLOAT8_E4M3, F8E4M3),
            (FI_FLOAT8_E5M2, F8E5M2),
        ];
        assert_eq!(ops.map(|(number, _)| AtomicOp::ALL[number as usize]), ops.map(|(_, op)| op));
        assert_eq!(datatypes.map(|(number, _)| Datatype::ALL[number as usize]), datatypes.map(|(_, it)| it));
    }
}
