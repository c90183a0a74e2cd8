//! Completion queues, queue pairs and receive buffers.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use selvedge_base::error::{Error, Result};

use super::abi::*;
use super::domain::Domain;
use super::owned::{Owned, check};
use crate::cards::Card;
use crate::device::{Packet, Span};
use crate::pool::{Buffers, Pool};

const POLL_BATCH: usize = 32;

/// The completions that one poll takes.
pub(super) struct Completions {
    queue: Owned<ibv_cq>,
    taken: [ibv_wc; POLL_BATCH],
    count: usize,
}

impl Completions {
    fn new(domain: &Domain, channel: Option<&Owned<ibv_comp_channel>>, size: usize) -> Result<Self> {
        let (verbs, channel) = (domain.verbs(), channel.map_or(null_mut(), Owned::get));
        // SAFETY: the context and the channel are open, and outlive the queue.
        let queue = unsafe {
            let queue = (verbs.ibv_create_cq)(domain.context.get(), size as c_int, null_mut(), channel, 0);
            Owned::new(queue, verbs.ibv_destroy_cq, "making a completion queue")
        }?;
        Ok(Self { queue, taken: [ibv_wc::default(); POLL_BATCH], count: 0 })
    }

    /// Whether there are completions for [`take`](Self::take).
    #[inline]
    fn look(&mut self) -> bool {
        if self.count == 0 {
            let queue = self.queue.get();
            // SAFETY: the queue is open, every provider has this call, and the array has room.
            let count = unsafe {
                (*(*queue).context).poll_cq.unwrap_unchecked()(queue, POLL_BATCH as c_int, self.taken.as_mut_ptr())
            };
            self.count = count.max(0) as usize;
        }
        self.count > 0
    }

    #[inline]
    pub fn take(&mut self) -> &[ibv_wc] {
        self.look();
        &self.taken[..std::mem::take(&mut self.count)]
    }

    /// Asks for an event, and says whether it is safe to wait for it.
    fn arm(&mut self, solicited_only: bool) -> bool {
        let queue = self.queue.get();
        // SAFETY: the queue is open, and was made with a channel.
        let asked = unsafe { (*(*queue).context).req_notify_cq.map(|ask| ask(queue, solicited_only.into())) };
        // What came before the request raises no event.
        asked == Some(0) && !self.look()
    }
}

/// Where receive buffers are posted.
#[derive(Clone, Copy)]
pub(super) enum Intake<'a> {
    Shared(&'a Owned<ibv_srq>),
    Own(&'a QueuePair),
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// Room for the completions of sends.
    pub sends: usize,
    /// How many receive buffers are added at a time, and how many there may be.
    pub receives: usize,
    pub most_receives: usize,
    /// The bytes of a buffer that come before the packet.
    pub skip: usize,
    pub packet: usize,
}

/// What every kind of device has: two completion queues on one channel, and buffers to receive into.
/// Queue pairs and shared receive queues must be dropped before it.
pub(super) struct Queues {
    pub sent: Completions,
    received: Completions,
    /// A device without interrupts has none.
    channel: Option<Owned<ibv_comp_channel>>,
    buffers: Vec<Buffers>,
    pub sizes: Sizes,
    pub domain: Arc<Domain>,
}

impl Queues {
    pub fn new(domain: Arc<Domain>, sizes: Sizes) -> Result<Self> {
        let verbs = *domain.verbs();
        // SAFETY: the context is open, and outlives the channel.
        let channel = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(domain.context.get());
            Owned::new(channel, verbs.ibv_destroy_comp_channel, "making a completion channel")
        }?;
        let (sent, channel) = match Completions::new(&domain, Some(&channel), sizes.sends) {
            Err(Error::System(_, libc::EOPNOTSUPP)) => (Completions::new(&domain, None, sizes.sends)?, None),
            sent => (sent?, Some(channel)),
        };
        let received = Completions::new(&domain, channel.as_ref(), sizes.most_receives)?;
        let queues = Self { sent, received, channel, buffers: Vec::new(), sizes, domain };
        let unblocked = queues.descriptor().map(|channel| rustix::io::ioctl_fionbio(channel, true)).transpose();
        unblocked.map_err(Error::system("setting up a channel"))?;
        Ok(queues)
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel is open while it is borrowed.
        self.channel.as_ref().map(|channel| unsafe { BorrowedFd::borrow_raw((*channel.get()).fd) })
    }

    /// The attributes of a queue pair that completes here. Each send is a slot and perhaps the user's memory.
    pub fn attributes(&self, qp_type: u32, sends: usize) -> ibv_qp_init_attr_ex {
        let cap = ibv_qp_cap {
            max_send_wr: sends as u32,
            max_recv_wr: self.sizes.receives as u32,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (send_cq, recv_cq) = (self.sent.queue.get(), self.received.queue.get());
        ibv_qp_init_attr_ex { send_cq, recv_cq, cap, qp_type, ..Default::default() }
    }

    /// How many receive buffers it has.
    pub fn buffers(&self) -> usize {
        self.buffers.len() * self.sizes.receives
    }

    pub fn can_grow(&self) -> bool {
        self.buffers() + self.sizes.receives <= self.sizes.most_receives
    }

    /// Makes more buffers, and posts them. After a failure it cannot grow.
    pub fn stock(&mut self, intake: Intake) -> Result<()> {
        let (Sizes { receives, skip, packet, most_receives, .. }, first) = (self.sizes, self.buffers());
        self.sizes.most_receives = first;
        self.buffers.push(Buffers::new(receives, skip + packet, Some(&(self.domain.clone() as Arc<dyn Card>)))?);
        for start in (first..self.buffers()).step_by(POLL_BATCH) {
            self.post(intake, (start..self.buffers().min(start + POLL_BATCH)).map(|buffer| buffer as u64))?;
        }
        self.sizes.most_receives = most_receives;
        Ok(())
    }

    /// Posts at most [`POLL_BATCH`] buffers with one doorbell.
    #[inline]
    fn post(&self, intake: Intake, buffers: impl ExactSizeIterator<Item = u64>) -> Result<()> {
        let mut chain = [const { std::mem::MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit() }; POLL_BATCH];
        let mut first = null_mut();
        for (place, wr_id) in chain.iter_mut().zip(buffers) {
            let (Sizes { receives, skip, packet, .. }, buffer) = (self.sizes, wr_id as usize);
            let piece = self.buffers[buffer / receives].span(buffer % receives, (skip + packet) as u32).into();
            let (request, piece) =
                place.write((ibv_recv_wr { wr_id, next: first, sg_list: null_mut(), num_sge: 1 }, piece));
            request.sg_list = piece;
            first = request;
        }
        let (context, mut refused) = (self.domain.context.get(), null_mut());
        // SAFETY: the chain is complete, its buffers are registered, and a provider has the calls for its queues.
        let code = unsafe {
            match intake {
                Intake::Shared(queue) => (*context).post_srq_recv.unwrap_unchecked()(queue.get(), first, &mut refused),
                Intake::Own(pair) => (*context).post_recv.unwrap_unchecked()(pair.get(), first, &mut refused),
            }
        };
        check(code, "posting receive buffers")
    }

    /// Reports the packets that have come, and posts their buffers again. Says whether there were any.
    #[inline]
    pub fn receive(&mut self, intake: Intake, mut report: impl FnMut(&ibv_wc, &[u8])) -> bool {
        let count = self.received.take().len();
        let taken = &self.received.taken[..count];
        for completion in taken.iter().filter(|completion| completion.status == IBV_WC_SUCCESS) {
            let (Sizes { receives, skip, .. }, buffer) = (self.sizes, completion.wr_id as usize);
            let buffer = self.buffers[buffer / receives].bytes(buffer % receives);
            report(completion, buffer.get(skip..completion.byte_len as usize).unwrap_or_default());
        }
        // A queue pair that flushes its own buffers is beyond use, and would flush them for ever.
        let is_lost = |wc: &&ibv_wc| wc.status == IBV_WC_WR_FLUSH_ERR && matches!(intake, Intake::Own(_));
        if count > 0
            && !taken.iter().any(|completion| is_lost(&completion))
            && let Err(error) = self.post(intake, taken.iter().map(|completion| completion.wr_id))
        {
            selvedge_base::fault!("{error}");
        }
        count > 0
    }

    /// As [`Device::arm`](crate::device::Device::arm).
    pub fn arm(&mut self, solicited_only: bool) -> bool {
        let (Some(channel), verbs) = (&self.channel, self.domain.verbs()) else {
            return !self.sent.look() && !self.received.look();
        };
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is open and does not block, and each event names one of our queues.
        unsafe {
            while (verbs.ibv_get_cq_event)(channel.get(), &mut queue, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
        self.sent.arm(false) && self.received.arm(solicited_only)
    }
}

/// A queue pair.
pub(super) struct QueuePair {
    pair: Owned<ibv_qp>,
    modify: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int,
    /// The longest send that the request itself can hold.
    pub inline: u32,
}

impl QueuePair {
    /// Makes one with as much inline room as the device gives. Verbs has no way to ask, other than trying.
    pub fn new(domain: &Domain, attributes: ibv_qp_init_attr_ex) -> Result<Self> {
        let attempt = |inline| {
            let mut attributes = attributes;
            attributes.cap.max_inline_data = inline;
            // SAFETY: the attributes name open queues of the domain.
            unsafe { Self::adopt(domain, (domain.verbs().ibv_create_qp)(domain.pd(), &mut attributes), inline) }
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

impl From<Span> for ibv_sge {
    #[inline]
    fn from(span: Span) -> Self {
        Self { addr: span.address, length: span.len, lkey: span.key }
    }
}

/// The ranges of a packet, and how many there are. Some devices would take an empty one for 2 GiB.
#[inline]
pub(super) fn ranges(packet: &Packet, pool: &Pool) -> ([ibv_sge; 2], usize) {
    let own = pool.span(packet.slot, packet.len);
    match packet.lent {
        Some(lent) if packet.len > 0 => ([own.into(), lent.into()], 2),
        lent => ([lent.unwrap_or(own).into(); 2], usize::from(lent.is_some() || packet.len > 0)),
    }
}

/// Whether a request failed for one of its keys.
pub(super) fn is_denial(completion: &ibv_wc) -> bool {
    matches!(completion.status, IBV_WC_REM_ACCESS_ERR | IBV_WC_LOC_PROT_ERR)
}

/// What a failed completion means.
pub(super) fn failure(completion: &ibv_wc) -> Error {
    tracing::debug!("work failed with status {} and vendor code {:#x}", completion.status, completion.vendor_err);
    Error::Device(match completion.status {
        IBV_WC_RETRY_EXC_ERR => "the peer's device does not answer",
        IBV_WC_REM_ACCESS_ERR => "the peer's device refused a key",
        IBV_WC_LOC_PROT_ERR => "the device refused local memory",
        IBV_WC_WR_FLUSH_ERR => "the queue pair is in the error state",
        _ => "a work request failed",
    })
}
