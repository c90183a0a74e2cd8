//! Reaches queues by the calls of their provider, which works on any NIC.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use selvedge_base::error::Result;

use super::abi::*;
use super::domain::Domain;
use super::owned::check;
use super::pair::QueuePair;
use super::rings::{Completion, CompletionRing, Opcode, POLL_BATCH, QueueAccess, ReceiveRing, Request, SendRing};
use crate::device::BATCH;
use crate::memory::Span;

pub(super) struct Provider;

impl QueueAccess for Provider {
    type Sends = Sends;
    type Receives = Receives;
    type Completions = Completions;

    fn open(_: &Domain) -> Result<Self> {
        Ok(Self)
    }

    fn pd(&self, domain: &Domain) -> *mut ibv_pd {
        domain.pd()
    }

    unsafe fn sends(&self, pair: &QueuePair, _: usize) -> Result<Sends> {
        Ok(Sends(pair.get()))
    }

    unsafe fn receives(&self, queue: *mut ibv_srq) -> Result<Receives> {
        Ok(Receives::Shared(queue))
    }

    unsafe fn completions(&self, queue: *mut ibv_cq) -> Result<Completions> {
        Ok(Completions { queue, taken: [ibv_wc::default(); POLL_BATCH], count: 0 })
    }
}

impl From<Span> for ibv_sge {
    #[inline]
    fn from(span: Span) -> Self {
        Self { addr: span.address, length: span.len, lkey: span.key }
    }
}

pub(super) struct Sends(*mut ibv_qp);

// SAFETY: the library's objects may be used from any thread.
unsafe impl Send for Sends {}

type ChainLink = MaybeUninit<(ibv_send_wr, [ibv_sge; 2])>;

impl SendRing for Sends {
    #[inline]
    unsafe fn post(&mut self, requests: impl ExactSizeIterator<Item = Request>) -> Result<()> {
        let (mut short, mut long) = ([const { ChainLink::uninit() }; BATCH], Vec::new());
        let chain = if requests.len() <= BATCH {
            &mut short[..]
        } else {
            long.reserve_exact(requests.len());
            long.spare_capacity_mut()
        };
        let (mut first, mut refused) = (null_mut(), null_mut());
        let mut link = &raw mut first;
        for (place, request) in chain.iter_mut().zip(requests) {
            let (request, ranges) = place.write((work_request(&request), request.ranges.map(ibv_sge::from)));
            request.sg_list = ranges.as_mut_ptr();
            let request = &raw mut *request;
            // SAFETY: both point into this frame.
            unsafe {
                *link = request;
                link = &raw mut (*request).next;
            }
        }
        // SAFETY: the caller's promise. Every provider has this call.
        check(
            unsafe { (*(*self.0).context).post_send.unwrap_unchecked()(self.0, first, &mut refused) },
            "posting a send",
        )
    }

    #[inline]
    fn serial_of(&self, completion: &Completion) -> u32 {
        completion.id
    }
}

#[inline]
fn work_request(request: &Request) -> ibv_send_wr {
    let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
    ibv_send_wr {
        wr_id: request.serial.into(),
        num_sge: request.count as c_int,
        opcode: match request.opcode {
            Opcode::Send => IBV_WR_SEND,
            Opcode::SendWord => IBV_WR_SEND_WITH_IMM,
            Opcode::Write => IBV_WR_RDMA_WRITE,
            Opcode::Read => IBV_WR_RDMA_READ,
        },
        send_flags: flag(request.is_signalled, IBV_SEND_SIGNALED)
            | flag(request.is_solicited, IBV_SEND_SOLICITED)
            | flag(request.is_inline, IBV_SEND_INLINE),
        imm_data: request.word,
        address_or_ah: request.address,
        rkey_or_qpn: request.key,
        remote_qkey: request.queue_key,
        ..Default::default()
    }
}

pub(super) enum Receives {
    Shared(*mut ibv_srq),
    /// That of a queue pair, which must outlive this.
    Own(*mut ibv_qp),
}

// SAFETY: as for `Sends`.
unsafe impl Send for Receives {}

impl ReceiveRing for Receives {
    #[inline]
    unsafe fn post(&mut self, buffers: impl Iterator<Item = (u32, Span)>) -> Result<()> {
        let mut chain = [const { MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit() }; POLL_BATCH];
        let (mut first, mut refused) = (null_mut(), null_mut());
        let mut link = &raw mut first;
        for (place, (number, span)) in chain.iter_mut().zip(buffers) {
            let request = ibv_recv_wr { wr_id: number.into(), num_sge: 1, ..Default::default() };
            let (request, range) = place.write((request, span.into()));
            request.sg_list = range;
            let request = &raw mut *request;
            // SAFETY: both point into this frame.
            unsafe {
                *link = request;
                link = &raw mut (*request).next;
            }
        }
        // SAFETY: the caller's promise. A provider has the calls for its queues.
        let code = unsafe {
            match *self {
                Self::Shared(queue) => (*(*queue).context).post_srq_recv.unwrap_unchecked()(queue, first, &mut refused),
                Self::Own(pair) => (*(*pair).context).post_recv.unwrap_unchecked()(pair, first, &mut refused),
            }
        };
        check(code, "posting receive buffers")
    }

    #[inline]
    fn take(&mut self, completion: &Completion) -> u32 {
        completion.id
    }

    #[inline]
    fn is_shared(&self) -> bool {
        matches!(self, Self::Shared(_))
    }
}

pub(super) struct Completions {
    queue: *mut ibv_cq,
    /// The first `count` have been polled, and not yet passed on.
    taken: [ibv_wc; POLL_BATCH],
    count: usize,
}

// SAFETY: as for `Sends`.
unsafe impl Send for Completions {}

impl CompletionRing for Completions {
    #[inline]
    fn poll(&mut self, mut each: impl FnMut(&Completion, Option<&[u8]>)) -> bool {
        if self.is_empty() {
            return false;
        }
        for &ibv_wc { wr_id, qp_num, status, vendor_err, byte_len, imm_data, .. } in &self.taken[..self.count] {
            let (id, pair) = (wr_id as u32, qp_num);
            each(&Completion { id, pair, status, vendor_status: vendor_err, len: byte_len, word: imm_data }, None);
        }
        self.count = 0;
        true
    }

    #[inline]
    fn is_empty(&mut self) -> bool {
        if self.count == 0 {
            // SAFETY: the queue is open, every provider has this call, and the array has room.
            unsafe {
                let poll = (*(*self.queue).context).poll_cq.unwrap_unchecked();
                self.count = poll(self.queue, POLL_BATCH as c_int, self.taken.as_mut_ptr()).max(0) as usize;
            }
        }
        self.count == 0
    }

    fn arm(&mut self, solicited_only: bool) -> bool {
        // SAFETY: the queue is open.
        unsafe { (*(*self.queue).context).req_notify_cq.map(|ask| ask(self.queue, solicited_only.into())) == Some(0) }
    }

    /// The provider has cleaned the ring itself.
    fn forget(&mut self, pair: u32) {
        self.taken.iter_mut().filter(|it| it.qp_num == pair).for_each(|it| it.qp_num = 0);
    }
}
