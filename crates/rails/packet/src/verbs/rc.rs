//! Reliable connections: a queue pair for each link, and one receive queue for all.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::datagram::Recovery;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::random;
use selvedge_wire::{LinkId, Transfer};

use super::abi::*;
use super::domain::{Domain, Owned};
use super::ordered::{SendQueue, Work};
use super::queues::{Intake, QueuePair, Queues, failure};
use crate::device::{Abilities, Contact, Device, Outcome, PACKET_MAX, Packet, Report, Span};
use crate::pool::Pool;
use crate::{find, place, take};

const LONGEST_SEND_QUEUE: usize = 128;
/// The most requests of all links together. A queue pair in error completes every one.
const COMPLETIONS: usize = 8192;
/// A link with this many requests may take no more than half the completions, so stalled peers stall no others.
const SHARE: usize = 8;
const READS: i32 = 4;
/// 4.096 µs × 2^14, about 67 ms, for each of 7 tries. A count of 7 would mean for ever to some devices.
const ACK_TIMEOUT: u8 = 14;
const RETRIES: u8 = 6;
/// A peer with no buffers is slow and not dead, so this is tried for ever, every 0.64 ms.
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;
const WAKE_EVERY: usize = 16;

struct Connection {
    queue: SendQueue,
    first_psn: u32,
    /// How often the peer has to be woken, and how many packets have not done so.
    wake_every: u16,
    unsolicited: u16,
}

pub(super) struct Rc {
    connections: Vec<Option<Connection>>,
    open: usize,
    /// Closed queue pairs. Destroying one discards its completions, so those are polled first.
    retired: Vec<(QueuePair, usize)>,
    shared: Owned<ibv_srq>,
    queues: Queues,
    depth: usize,
    completions: usize,
    posted: usize,
}

impl Rc {
    pub fn new(domain: Arc<Domain>, depth: usize) -> Result<Self> {
        let (verbs, device) = (*domain.verbs(), domain.port.device);
        let receives = depth.min(device.max_srq_wr.min(device.max_cqe) as usize);
        let completions = COMPLETIONS.min(device.max_cqe as usize);
        let queues = Queues::new(domain, completions, receives, 0, PACKET_MAX)?;
        let mut attributes = ibv_srq_init_attr { max_wr: receives as u32, max_sge: 1, ..Default::default() };
        // SAFETY: the domain is open, and outlives the queue.
        let shared = unsafe {
            let queue = (verbs.ibv_create_srq)(queues.domain.pd(), &mut attributes);
            Owned::new(queue, verbs.ibv_destroy_srq, "making a shared receive queue")
        }?;
        queues.stock(Intake::Shared(&shared))?;
        let depth = depth.min(LONGEST_SEND_QUEUE).min(device.max_qp_wr as usize);
        Ok(Self {
            connections: Vec::new(),
            open: 0,
            retired: Vec::new(),
            shared,
            queues,
            depth,
            completions,
            posted: 0,
        })
    }

    fn wake_every(&self) -> usize {
        WAKE_EVERY.min(self.queues.depth)
    }

    fn reads(&self) -> u8 {
        let device = &self.queues.domain.port.device;
        READS.min(device.max_qp_rd_atom).min(device.max_qp_init_rd_atom) as u8
    }

    fn connection(&self, link: LinkId) -> Option<&Connection> {
        self.connections.get(link as usize)?.as_ref()
    }
}

impl Device for Rc {
    fn abilities(&self) -> Abilities {
        let domain = &self.queues.domain;
        let write = domain.port.attributes.max_msg_sz as usize;
        let (read, domain) = (if self.reads() > 0 { write } else { 0 }, Some(domain.clone()));
        Abilities { recovery: Recovery::Device, packet: PACKET_MAX, burst: 16, read, write, domain }
    }

    fn open(&mut self, link: LinkId, _: SocketAddr) -> Result<Contact> {
        let domain = &self.queues.domain;
        let mut attributes = self.queues.attributes(IBV_QPT_RC, self.depth);
        (attributes.srq, attributes.cap.max_recv_wr, attributes.cap.max_recv_sge) = (self.shared.get(), 0, 0);
        let pair = QueuePair::new(domain, attributes)?;
        let (port_num, qp_access_flags) = (domain.port.number, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
        let attributes = ibv_qp_attr { port_num, qp_access_flags, ..Default::default() };
        pair.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, attributes)?;
        let contact = Contact {
            queue: pair.number(),
            secret: random::<u32>()? & 0xff_ffff,
            packet: PACKET_MAX as u32,
            wake_every: self.wake_every() as u16,
            reads: self.reads(),
            writes: 1,
            ..domain.contact()
        };
        let queue = SendQueue::new(pair, self.depth, link);
        place(
            &mut self.connections,
            link,
            Connection { queue, first_psn: contact.secret, wake_every: 1, unsolicited: 0 },
        );
        self.open += 1;
        Ok(contact)
    }

    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()> {
        let (domain, reads) = (&self.queues.domain, self.reads());
        let connection = find(&mut self.connections, link).ok_or(Error::Invalid("the link is not open"))?;
        connection.wake_every = contact.wake_every;
        let attributes = ibv_qp_attr {
            ah_attr: domain.route(contact)?,
            path_mtu: domain.port.attributes.active_mtu.min(contact.mtu.into()),
            dest_qp_num: contact.queue,
            rq_psn: contact.secret,
            sq_psn: connection.first_psn,
            max_dest_rd_atomic: reads,
            max_rd_atomic: reads.min(contact.reads),
            min_rnr_timer: RNR_TIMER,
            rnr_retry: RNR_RETRIES,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        connection.queue.pair.enter(IBV_QPS_RTR, path | receiving, attributes)?;
        connection.queue.pair.enter(IBV_QPS_RTS, sending, attributes)
    }

    fn close(&mut self, link: LinkId, pool: &mut Pool) {
        let Some(Connection { mut queue, .. }) = take(&mut self.connections, link) else { return };
        if let Err(error) = queue.pair.enter(IBV_QPS_ERR, 0, ibv_qp_attr::default()) {
            tracing::debug!("a queue pair did not stop: {error}");
        }
        let flushing = queue.len();
        queue.abandon(pool);
        self.retired.push((queue.pair, flushing));
        self.open -= 1;
    }

    #[inline]
    fn room(&self, link: LinkId) -> usize {
        self.connection(link).map_or(0, |Connection { queue, .. }| {
            let beyond_share = (self.completions / 2).saturating_sub(self.posted);
            let within_share = SHARE.saturating_sub(queue.len()).min(self.completions - self.posted);
            queue.room().min(beyond_share.max(within_share))
        })
    }

    fn send(&mut self, link: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()> {
        let Some(Connection { queue, wake_every, unsolicited, .. }) = find(&mut self.connections, link) else {
            return Ok(());
        };
        self.posted += packets.len();
        queue.send(packets, pool, |packet, request| {
            *unsolicited += 1;
            if packet.wake || unsolicited >= wake_every {
                request.send_flags |= IBV_SEND_SOLICITED;
                *unsolicited = 0;
            }
        })
    }

    fn copy(&mut self, link: LinkId, transfer: Transfer, local: Span, remote: Span) -> Result<()> {
        let connection = find(&mut self.connections, link).ok_or(Error::Invalid("the link is not open"))?;
        self.posted += 1;
        connection.queue.copy(transfer, local, remote)
    }

    fn is_quiet(&self, link: LinkId) -> bool {
        self.connection(link).is_none_or(|connection| connection.queue.is_quiet())
    }

    fn poll(&mut self, pool: &mut Pool, report: &mut dyn FnMut(Report)) -> bool {
        let received = self.queues.receive(Intake::Shared(&self.shared), report);
        let sent = self.queues.sent.take();
        for completion in sent {
            let link = SendQueue::tag_of(completion);
            // The link's index may have been given to a new connection since.
            let connection = find(&mut self.connections, link).filter(|it| it.queue.pair.number() == completion.qp_num);
            let Some(Connection { queue, .. }) = connection else { continue };
            if completion.status != IBV_WC_SUCCESS {
                report(Report::Outcome(link, Outcome::Broken(failure(completion))));
                continue;
            }
            queue.complete(completion, pool, |work| {
                self.posted -= 1;
                let outcome = match work {
                    Work::Send { sequence, .. } => Outcome::Delivered(sequence),
                    Work::Copy(transfer) => Outcome::Copied(transfer),
                };
                report(Report::Outcome(link, outcome));
            });
        }
        if received || !sent.is_empty() {
            return true;
        }
        let any_retired = !self.retired.is_empty();
        self.posted -= self.retired.drain(..).map(|(_, flushed)| flushed).sum::<usize>();
        any_retired
    }

    fn arm(&mut self) -> bool {
        // Unsolicited packets must not be able to use up the buffers while we sleep.
        let solicited_only = self.open * (self.wake_every() - 1) < self.queues.depth;
        self.retired.is_empty() && self.queues.arm(solicited_only)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.descriptor()
    }
}
