//! Collectives (`fi_collective(3)`), which `fi_getinfo` declines. A caller that tries one anyway gets `-FI_ENOSYS`.

use std::ffi::c_void;

use crate::abi::*;

use crate::call::declined;

type Ep = *mut fid_ep;
type In = *const c_void;
type Out = *mut c_void;

declined! {
    fn barrier(Ep, fi_addr_t, Out) -> isize;
    fn barrier2(Ep, fi_addr_t, u64, Out) -> isize;
    fn broadcast(Ep, Out, usize, Out, fi_addr_t, fi_addr_t, u32, u64, Out) -> isize;
    fn exchange(Ep, In, usize, Out, Out, Out, fi_addr_t, u32, u64, Out) -> isize;
    fn combine(Ep, In, usize, Out, Out, Out, fi_addr_t, u32, u32, u64, Out) -> isize;
    fn reduce(Ep, In, usize, Out, Out, Out, fi_addr_t, fi_addr_t, u32, u32, u64, Out) -> isize;
    fn rooted(Ep, In, usize, Out, Out, Out, fi_addr_t, fi_addr_t, u32, u64, Out) -> isize;
    fn msg(Ep, In, *mut fi_ioc, *mut Out, usize, u64) -> isize;
}

pub static COLLECTIVE_OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier,
    broadcast,
    alltoall: exchange,
    allreduce: combine,
    allgather: exchange,
    reduce_scatter: combine,
    reduce,
    scatter: rooted,
    gather: rooted,
    msg,
    barrier2,
};
