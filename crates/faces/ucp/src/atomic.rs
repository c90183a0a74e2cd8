//! Atomics. In memory that is mapped they are the processor's own, as they are at a target that the engine reaches.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::abi::*;
use selvedge_domain::{Atomic, AtomicOp, Buffer, Datatype};
use selvedge_worker::AtomicRequest;

use crate::datatype::element_size;
use crate::endpoint::Endpoint;
use crate::export::Reply;
use crate::fault::{Fault, Result, invalid};
use crate::handle::Handle;
use crate::operation::{Param, queued};
use crate::place::Hint;
use crate::rkey::Rkey;

/// One checked operation on one element.
#[derive(Clone, Copy)]
pub struct Operation {
    op: AtomicOp,
    size: usize,
    /// For a compare-and-swap, the value to compare.
    operand: *const u8,
    /// Where the old value goes, or null. For a compare-and-swap it also holds the new one.
    reply: *mut u8,
}

impl Operation {
    /// # Safety
    /// `operand` must hold one element during the call, and `param`'s reply buffer until the operation completes.
    #[inline(always)]
    pub unsafe fn new(opcode: u32, operand: *const u8, param: Param) -> Result<Self> {
        let reply = given!(param.reply_buffer, UCP_OP_ATTR_FIELD_REPLY_BUFFER).unwrap_or_default();
        let op = match opcode {
            UCP_ATOMIC_OP_SWAP | UCP_ATOMIC_OP_CSWAP if reply.is_null() => return Err(Fault::Null("reply_buffer")),
            UCP_ATOMIC_OP_ADD => AtomicOp::Sum,
            UCP_ATOMIC_OP_SWAP => AtomicOp::Write,
            UCP_ATOMIC_OP_CSWAP => AtomicOp::SwapIfEqual,
            UCP_ATOMIC_OP_AND => AtomicOp::BitAnd,
            UCP_ATOMIC_OP_OR => AtomicOp::BitOr,
            UCP_ATOMIC_OP_XOR => AtomicOp::BitXor,
            _ => return Err(invalid("`opcode` is not an atomic operation")),
        };
        match element_size(param.datatype()) {
            _ if operand.is_null() => Err(Fault::Null("buffer")),
            Some(size @ (4 | 8)) => Ok(Self { op, size, operand, reply }),
            _ => Err(invalid("an atomic needs a contiguous datatype of 4 or 8 bytes")),
        }
    }

    #[inline(always)]
    pub fn start(self, ep: Handle<Endpoint>, address: u64, rkey: &Rkey, param: Param) -> Result<Reply> {
        if address & (self.size as u64 - 1) != 0 {
            return Err(invalid("the remote address of an atomic is not aligned"));
        }
        if param.may_finish()
            && ep.worker().has_fast_path(self.operand, param)
            && (self.reply.is_null() || ep.worker().has_shortcut(self.reply))
            && let Some(target) = rkey.direct(&ep, address, self.size)
        {
            // SAFETY: the element is mapped, and the buffers are the host's.
            unsafe { self.apply(target) };
            return Ok(Reply::DONE);
        }
        self.start_any(ep, address, rkey, param)
    }

    /// # Safety
    /// `target` must be an aligned element, and the operation's own buffers must be host memory.
    #[inline(always)]
    unsafe fn apply(self, target: *mut u8) {
        macro_rules! apply {
            ($atomic:ty, $word:ty) => {{
                let (cell, reply) = (<$atomic>::from_ptr(target.cast()), self.reply.cast::<$word>());
                let operand = self.operand.cast::<$word>().read_unaligned();
                let old = match self.op {
                    AtomicOp::Sum => cell.fetch_add(operand, SeqCst),
                    AtomicOp::BitAnd => cell.fetch_and(operand, SeqCst),
                    AtomicOp::BitOr => cell.fetch_or(operand, SeqCst),
                    AtomicOp::BitXor => cell.fetch_xor(operand, SeqCst),
                    AtomicOp::Write => cell.swap(operand, SeqCst),
                    _ => {
                        cell.compare_exchange(operand, reply.read_unaligned(), SeqCst, SeqCst).unwrap_or_else(|old| old)
                    }
                };
                if !reply.is_null() {
                    reply.write_unaligned(old);
                }
            }};
        }
        // SAFETY: the promises of the caller and of `new`.
        unsafe { if self.size == 8 { apply!(AtomicU64, u64) } else { apply!(AtomicU32, u32) } }
    }

    #[inline(never)]
    fn start_any(self, ep: Handle<Endpoint>, address: u64, rkey: &Rkey, param: Param) -> Result<Reply> {
        let worker = ep.worker();
        let _held = worker.hold();
        // SAFETY: the promise of `new`. The caller's hint is about the operand alone.
        let (mut operand, result) = unsafe {
            let result = (!self.reply.is_null()).then(|| Hint::Unknown.buffer(self.reply, self.size));
            (Hint::of(param)?.buffer(self.operand, self.size)?, result)
        };
        let mut result = result.transpose()?;
        let on_host = |buffer: &Buffer| buffer.contiguous().is_some();
        if on_host(&operand)
            && result.as_ref().is_none_or(on_host)
            && let Some(target) = rkey.direct(&ep, address, self.size)
        {
            // SAFETY: the element is mapped and aligned.
            unsafe { self.apply(target) };
            return worker.finished(param);
        }

        let given = element(&mut operand)?;
        let (operand, compare) = match result.as_mut().filter(|_| self.op == AtomicOp::SwapIfEqual) {
            Some(new) => (element(new)?, &given[..self.size]),
            None => (given, &[][..]),
        };
        let atomic = Atomic { op: self.op, datatype: if self.size == 8 { Datatype::U64 } else { Datatype::U32 } };
        let (remote, operand) = (rkey.remote(address, self.size)?, &operand[..self.size]);
        let atomic = AtomicRequest { atomic, count: 1, operand, compare, result };
        ep.peer.note_access(worker);
        worker.post(param, ep.channel, |session, request| session.atomic(ep.channel, remote, atomic, queued(), request))
    }
}

/// The bytes of one element, wherever it lies.
fn element(buffer: &mut Buffer) -> Result<[u8; 8]> {
    let (mut element, len) = ([0; 8], buffer.len());
    buffer.read_into(0, &mut element[..len])?;
    Ok(element)
}

exports! {
    fn ucp_atomic_op_nbx(
        ep: Handle<Endpoint>,
        opcode: u32,
        buffer: *const u8,
        count: usize,
        remote_addr: u64,
        rkey: &Rkey,
        param: Param,
    ) -> Reply {
        if count != 1 {
            return Err(invalid("an atomic works on one element"));
        }
        // SAFETY: the caller's buffers.
        unsafe { Operation::new(opcode, buffer, param) }?.start(ep, remote_addr, rkey, param)
    }
}
