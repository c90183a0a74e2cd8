//! A queue pair, and the ranges that its requests name.

use std::ffi::c_int;

use selvedge_base::error::Result;

use super::abi::*;
use super::domain::Domain;
use super::owned::{Owned, check};
use crate::device::Packet;
use crate::memory::Span;
use crate::pool::Pool;

/// A queue pair.
pub(super) struct QueuePair {
    pair: Owned<ibv_qp>,
    modify: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int,
    /// The longest send that the request itself can hold.
    pub inline: u32,
}

impl QueuePair {
    /// Makes one with as much inline room as the device gives. Verbs has no way to ask, other than trying.
    ///
    /// # Safety
    /// `pd` and the queues that `attributes` name must belong to `domain`, and outlive the pair.
    pub unsafe fn new(domain: &Domain, pd: *mut ibv_pd, attributes: ibv_qp_init_attr_ex) -> Result<Self> {
        let attempt = |inline| {
            let mut attributes = attributes;
            attributes.cap.max_inline_data = inline;
            // SAFETY: the caller's promise.
            unsafe { Self::adopt(domain, (domain.verbs().ibv_create_qp)(pd, &mut attributes), inline) }
        };
        attempt(220).or_else(|_| attempt(96)).or_else(|_| attempt(0))
    }

    /// # Safety
    /// `pair` must be what a call to make a queue pair has just returned.
    pub unsafe fn adopt(domain: &Domain, pair: *mut ibv_qp, inline: u32) -> Result<Self> {
        // SAFETY: the caller's promise.
        let pair = unsafe { Owned::new(pair, domain.verbs().ibv_destroy_qp, "making a queue pair") }?;
        Ok(Self { pair, modify: domain.verbs().ibv_modify_qp, inline })
    }

    #[inline]
    pub fn get(&self) -> *mut ibv_qp {
        self.pair.get()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is open.
        unsafe { (*self.get()).qp_num }
    }

    /// Moves to `qp_state`, setting the attributes in `mask`.
    pub fn enter(&self, qp_state: u32, mask: u32, attributes: ibv_qp_attr) -> Result<()> {
        let mut attributes = ibv_qp_attr { qp_state, ..attributes };
        // SAFETY: the queue pair is open.
        let code = unsafe { (self.modify)(self.get(), &mut attributes, (mask | IBV_QP_STATE) as c_int) };
        check(code, "connecting a queue pair")
    }

    /// Takes a datagram queue pair from reset to ready, and returns its key.
    pub fn start_datagrams(&self, domain: &Domain, rnr_retry: Option<u8>) -> Result<u32> {
        // Keys with the top bit set are for privileged users.
        let qkey = selvedge_base::system::random::<u32>()? >> 1;
        let (port, mask, rnr_retry) =
            (domain.port(), rnr_retry.map_or(0, |_| IBV_QP_RNR_RETRY), rnr_retry.unwrap_or(0));
        let (port_num, pkey_index) = (port.number, port.pkey_index);
        let attributes = ibv_qp_attr { qkey, port_num, pkey_index, rnr_retry, ..Default::default() };
        self.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, attributes)?;
        self.enter(IBV_QPS_RTR, 0, attributes)?;
        self.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | mask, attributes)?;
        Ok(qkey)
    }
}

/// The ranges of a packet, and how many there are. None is empty.
#[inline]
pub(super) fn ranges(packet: &Packet, pool: &Pool) -> ([Span; 2], usize) {
    let own = pool.span(packet.slot, packet.len);
    match packet.lent {
        Some(lent) if packet.len > 0 => ([own, lent], 2),
        lent => ([lent.unwrap_or(own); 2], usize::from(lent.is_some() || packet.len > 0)),
    }
}
