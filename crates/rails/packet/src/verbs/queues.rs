//! Completion queues and receive buffers.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use arrayvec::ArrayVec;
use selvedge_base::error::{Error, Result};

use super::abi::*;
use super::domain::Domain;
use super::ordered::SendQueue;
use super::owned::Owned;
use super::pair::QueuePair;
use super::provider::Provider;
use super::rings::{Completion, CompletionRing, POLL_BATCH, QueueAccess, ReceiveRing};
use crate::memory::Registrar;
use crate::pool::Buffers;

pub(super) struct CompletionQueue<A: QueueAccess> {
    pub ring: A::Completions,
    queue: Owned<ibv_cq>,
}

impl<A: QueueAccess> CompletionQueue<A> {
    fn new(domain: &Domain, access: &A, channel: Option<&Owned<ibv_comp_channel>>, size: usize) -> Result<Self> {
        let (verbs, channel) = (domain.verbs(), channel.map_or(null_mut(), Owned::get));
        // SAFETY: the context and the channel are open, and outlive the queue, as that does its ring.
        unsafe {
            let queue = (verbs.ibv_create_cq)(domain.context.get(), size as c_int, null_mut(), channel, 0);
            let queue = Owned::new(queue, verbs.ibv_destroy_cq, "making a completion queue")?;
            Ok(Self { ring: access.completions(queue.get())?, queue })
        }
    }

    /// Asks for an event, and says whether it is safe to wait for it. What came before may raise none.
    fn arm(&mut self, solicited_only: bool) -> bool {
        self.ring.arm(solicited_only) && self.ring.is_empty()
    }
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
pub(super) struct Queues<A: QueueAccess = Provider> {
    pub sent: CompletionQueue<A>,
    received: CompletionQueue<A>,
    /// A device without interrupts has none.
    channel: Option<Owned<ibv_comp_channel>>,
    buffers: Vec<Buffers>,
    pub sizes: Sizes,
    pub access: A,
    pub domain: Arc<Domain>,
}

impl<A: QueueAccess> Queues<A> {
    pub fn new(domain: Arc<Domain>, sizes: Sizes) -> Result<Self> {
        let (verbs, access) = (*domain.verbs(), A::open(&domain)?);
        // SAFETY: the context is open, and outlives the channel.
        let channel = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(domain.context.get());
            Owned::new(channel, verbs.ibv_destroy_comp_channel, "making a completion channel")
        }?;
        let (channel, sent) = match CompletionQueue::new(&domain, &access, Some(&channel), sizes.sends) {
            Err(Error::System(_, libc::EOPNOTSUPP)) => {
                (None, CompletionQueue::new(&domain, &access, None, sizes.sends)?)
            }
            sent => (Some(channel), sent?),
        };
        let received = CompletionQueue::new(&domain, &access, channel.as_ref(), sizes.most_receives)?;
        let queues = Self { sent, received, channel, buffers: Vec::new(), sizes, access, domain };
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

    /// Makes a connection that receives from a `shared` queue, or else a queue pair for datagrams.
    pub fn open_pair(&self, depth: usize, shared: Option<&Owned<ibv_srq>>) -> Result<SendQueue<A::Sends>> {
        let mut attributes = self.attributes(if shared.is_some() { IBV_QPT_RC } else { IBV_QPT_UD }, depth);
        if let Some(shared) = shared {
            (attributes.srq, attributes.cap.max_recv_wr, attributes.cap.max_recv_sge) = (shared.get(), 0, 0);
        }
        // SAFETY: the queues are this domain's, and the send queue drops its ring first.
        unsafe {
            let pair = QueuePair::new(&self.domain, self.access.pd(&self.domain), attributes)?;
            Ok(SendQueue::new(self.access.sends(&pair, depth)?, pair, depth))
        }
    }

    /// Destroys a queue pair, whose number may then be given to another.
    pub fn destroy(&mut self, pair: QueuePair) {
        let number = pair.number();
        drop(pair);
        self.sent.ring.forget(number);
        self.received.ring.forget(number);
    }

    /// How many receive buffers it has.
    pub fn buffers(&self) -> usize {
        self.buffers.len() * self.sizes.receives
    }

    pub fn can_grow(&self) -> bool {
        self.buffers() + self.sizes.receives <= self.sizes.most_receives
    }

    /// Makes more buffers, and posts them. After a failure it cannot grow.
    pub fn stock(&mut self, intake: &mut impl ReceiveRing) -> Result<()> {
        let (Sizes { receives, skip, packet, most_receives, .. }, first) = (self.sizes, self.buffers());
        self.sizes.most_receives = first;
        self.buffers.push(Buffers::new(receives, skip + packet, Some(&(self.domain.clone() as Arc<dyn Registrar>)))?);
        for start in (first..self.buffers()).step_by(POLL_BATCH) {
            self.post(intake, start as u32..self.buffers().min(start + POLL_BATCH) as u32)?;
        }
        self.sizes.most_receives = most_receives;
        Ok(())
    }

    /// Posts buffers that the NIC does not have.
    #[inline]
    fn post(&self, intake: &mut impl ReceiveRing, buffers: impl Iterator<Item = u32>) -> Result<()> {
        let Sizes { receives, skip, packet, .. } = self.sizes;
        let span = |buffer: usize| self.buffers[buffer / receives].span(buffer % receives, (skip + packet) as u32);
        // SAFETY: the queue has room for all our buffers, and those are read only when they have completed.
        unsafe { intake.post(buffers.map(|buffer| (buffer, span(buffer as usize)))) }
    }

    /// Reports the packets that have come, and posts their buffers again. Says whether there were any.
    #[inline]
    pub fn receive(&mut self, intake: &mut impl ReceiveRing, mut report: impl FnMut(&Completion, &[u8])) -> bool {
        let (Sizes { receives, skip, .. }, mut used) = (self.sizes, ArrayVec::<_, POLL_BATCH>::new());
        let any = self.received.ring.poll(|completion, inside| {
            let number = intake.take(completion);
            if completion.status == IBV_WC_SUCCESS {
                let bytes = match inside {
                    Some(bytes) => bytes,
                    None => self.buffers[number as usize / receives].bytes(number as usize % receives),
                };
                report(completion, bytes.get(skip..completion.len as usize).unwrap_or_default());
            }
            // A queue pair that flushes its own buffers is beyond use, and would flush them for ever.
            if completion.status != IBV_WC_WR_FLUSH_ERR || intake.is_shared() {
                used.push(number);
            }
        });
        if !used.is_empty()
            && let Err(error) = self.post(intake, used.iter().copied())
        {
            selvedge_base::fault!("{error}");
        }
        any
    }

    /// As [`Device::arm`](crate::device::Device::arm).
    pub fn arm(&mut self, solicited_only: bool) -> bool {
        let (Some(channel), verbs) = (&self.channel, self.domain.verbs()) else {
            return self.sent.ring.is_empty() && self.received.ring.is_empty();
        };
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is open and does not block, and each event names one of our queues.
        unsafe {
            while (verbs.ibv_get_cq_event)(channel.get(), &mut queue, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
                if queue == self.sent.queue.get() { &mut self.sent } else { &mut self.received }.ring.note_event();
            }
        }
        self.sent.arm(false) && self.received.arm(solicited_only)
    }
}
