//! Reliable connections: a queue pair for each link, and one receive queue for all.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::random;
use selvedge_wire::LinkId;

use super::abi::*;
use super::domain::Domain;
use super::ordered::{SendQueue, Work};
use super::owned::Owned;
use super::pair::QueuePair;
use super::queues::{Queues, Sizes};
use super::rings::{CompletionRing, Opcode, QueueAccess};
use crate::datagram::Recovery;
use crate::device::{Abilities, Contact, Device, PACKET_MAX, Packet, Piece, Report, WorkCompletion};
use crate::nics::Role;
use crate::pool::Pool;
use crate::table::Table;

/// The longest send queues, for frames and for copies.
const LONGEST_SEND_QUEUE: [usize; 2] = [128, 512];
/// The receive queue may grow to this many times its first depth.
const GROWTH: usize = 8;
/// The most requests of all links together. A queue pair in error completes every one.
const COMPLETIONS: usize = 8192;
/// A link with this many requests may take no more than half the completions, so stalled peers stall no others.
const SHARE: usize = 8;
const READS: i32 = 16;
/// 4.096 µs × 2^18, about 1 s, for each of 7 tries, since a congested fabric may pause that long.
const ACK_TIMEOUT: u8 = 18;
/// A NIC in software has a network that drops packets and never pauses, so it tries again after 67 ms.
const SOFTWARE_ACK_TIMEOUT: u8 = 14;
/// A count of 7 would mean for ever to some devices.
const RETRIES: u8 = 6;
/// A peer with no buffers is slow and not dead, so this is tried for ever, every 0.64 ms.
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;
const FIRST_WINDOW: usize = 16;
/// How long a stopped queue pair waits for its last event. Soft-RoCE sends none.
const DRAINING: Duration = Duration::from_secs(1);

struct Connection<A: QueueAccess> {
    queue: SendQueue<A::Sends>,
    first_psn: u32,
    /// How often the peer has to be woken, and how many packets have not done so.
    wake_every: u16,
    unsolicited: u16,
}

/// A queue pair that has stopped. Destroying it too early would lose the buffers that it has taken.
struct Retired {
    pair: QueuePair,
    since: Instant,
    /// Whether its completions have all come, and whether they have been polled since.
    is_drained: bool,
    is_polled: bool,
}

pub(super) struct Rc<A: QueueAccess> {
    connections: Table<Connection<A>>,
    open: usize,
    /// The link of each queue pair, until that is destroyed.
    links: BTreeMap<u32, LinkId>,
    retired: Vec<Retired>,
    intake: A::Receives,
    shared: Owned<ibv_srq>,
    queues: Queues<A>,
    depth: usize,
    ack_timeout: u8,
    completions: usize,
    posted: usize,
    /// How many of those belong to queue pairs that have stopped.
    flushing: usize,
    needs_poll: bool,
}

impl<A: QueueAccess> Rc<A> {
    pub fn new(domain: Arc<Domain>, role: Role, depth: usize) -> Result<Self> {
        let (verbs, device) = (*domain.verbs(), domain.context.attributes);
        let most =
            if role == Role::Frames { GROWTH * depth } else { 1 }.min(device.max_srq_wr.min(device.max_cqe) as usize);
        let completions = COMPLETIONS.min(device.max_cqe as usize);
        let ack_timeout = if domain.is_software() { SOFTWARE_ACK_TIMEOUT } else { ACK_TIMEOUT };
        let sizes =
            Sizes { sends: completions, receives: depth.min(most), most_receives: most, skip: 0, packet: PACKET_MAX };
        let mut queues = Queues::<A>::new(domain, sizes)?;
        let mut attributes = ibv_srq_init_attr { max_wr: most as u32, max_sge: 1, ..Default::default() };
        // SAFETY: the domain is open, and outlives the queue, as that does its ring.
        let (mut intake, shared) = unsafe {
            let queue = (verbs.ibv_create_srq)(queues.domain.pd(), &mut attributes);
            let queue = Owned::new(queue, verbs.ibv_destroy_srq, "making a shared receive queue")?;
            (queues.access.receives(queue.get())?, queue)
        };
        queues.stock(&mut intake)?;
        let depth = depth.min(LONGEST_SEND_QUEUE[role as usize]).min(device.max_qp_wr as usize);
        let (connections, open, links, retired, posted, flushing, needs_poll) = Default::default();
        Ok(Self {
            connections,
            open,
            links,
            retired,
            intake,
            shared,
            queues,
            depth,
            ack_timeout,
            completions,
            posted,
            flushing,
            needs_poll,
        })
    }

    fn first_window(&self) -> usize {
        FIRST_WINDOW.min(self.queues.sizes.receives)
    }

    fn reads(&self) -> u8 {
        let device = &self.queues.domain.context.attributes;
        READS.min(device.max_qp_rd_atom).min(device.max_qp_init_rd_atom) as u8
    }

    fn connection(&self, link: LinkId) -> Option<&Connection<A>> {
        self.connections.get(link)
    }

    /// The send queue of a link that is about to post `count` requests.
    fn posting(&mut self, link: LinkId, count: usize) -> Result<&mut Connection<A>> {
        let connection = self.connections.get_mut(link).ok_or(Error::Invalid("the link is not open"))?;
        self.posted += count;
        Ok(connection)
    }

    /// Only the target of a lane lets the peer's NIC reach memory.
    fn open_pair(&mut self, link: LinkId, depth: usize, qp_access_flags: u32) -> Result<Contact> {
        let (domain, port) = (&self.queues.domain, self.queues.domain.port());
        let queue = self.queues.open_pair(depth, Some(&self.shared))?;
        let pair = &queue.pair;
        domain.context.note_new_pair(pair.number());
        let attributes =
            ibv_qp_attr { port_num: port.number, pkey_index: port.pkey_index, qp_access_flags, ..Default::default() };
        pair.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, attributes)?;
        let contact = Contact {
            queue: pair.number(),
            secret: random::<u32>()? & 0xff_ffff,
            packet: PACKET_MAX as u32,
            window: self.first_window() as u16,
            reads: self.reads(),
            writes: 1,
            ..port.contact()
        };

        self.connections.insert(link, Connection { queue, first_psn: contact.secret, wake_every: 1, unsolicited: 0 });
        self.links.insert(contact.queue, link);
        self.open += 1;
        Ok(contact)
    }

    /// Call this when the completion queues are empty. Says whether that has made room.
    #[cold]
    fn note_polled(&mut self) -> bool {
        self.needs_poll = false;
        self.retired.iter_mut().for_each(|retired| retired.is_polled = retired.is_drained);
        self.posted -= self.flushing;
        std::mem::take(&mut self.flushing) > 0
    }
}

impl<A: QueueAccess> Device for Rc<A> {
    fn abilities(&self) -> Abilities {
        let write = (self.queues.domain.port().attributes.max_msg_sz as usize).min(1 << 30);
        let read = if self.reads() > 0 { write } else { 0 };
        Abilities { recovery: Recovery::Device, is_connected: true, packet: PACKET_MAX, burst: 16, read, write }
    }

    fn open(&mut self, link: LinkId, _: SocketAddr) -> Result<Contact> {
        // A probe is an empty write.
        self.open_pair(link, self.depth, IBV_ACCESS_REMOTE_WRITE)
    }

    fn open_lane(&mut self, lane: LinkId, starts: bool) -> Result<Contact> {
        let (depth, rights) =
            if starts { (self.depth, 0) } else { (1, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) };
        self.open_pair(lane, depth, rights)
    }

    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()> {
        let (port, reads) = (self.queues.domain.port(), self.reads());
        let connection = self.connections.get_mut(link).ok_or(Error::Invalid("the link is not open"))?;
        connection.wake_every = contact.window;
        let attributes = ibv_qp_attr {
            ah_attr: port.route(contact)?,
            path_mtu: port.attributes.active_mtu.min(contact.mtu.into()),
            dest_qp_num: contact.queue,
            rq_psn: contact.secret,
            sq_psn: connection.first_psn,
            max_dest_rd_atomic: reads,
            max_rd_atomic: reads.min(contact.reads),
            min_rnr_timer: RNR_TIMER,
            rnr_retry: RNR_RETRIES,
            timeout: self.ack_timeout,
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
        let Some(Connection { queue, .. }) = self.connections.remove(link) else { return };
        if let Err(error) = queue.pair.enter(IBV_QPS_ERR, 0, ibv_qp_attr::default()) {
            tracing::debug!("a queue pair did not stop: {error}");
        }
        (self.flushing, self.needs_poll) = (self.flushing + queue.len(), true);
        self.retired.push(Retired {
            pair: queue.abandon(pool),
            since: Instant::now(),
            is_drained: false,
            is_polled: false,
        });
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
        let Connection { queue, wake_every, unsolicited, .. } = self.posting(link, packets.len())?;
        queue.send(packets, pool, |packet, request| {
            (request.opcode, request.word) = (Opcode::SendWord, packet.word);
            request.is_solicited = packet.wake || *unsolicited + 1 >= *wake_every;
            *unsolicited = if request.is_solicited { 0 } else { *unsolicited + 1 };
        })
    }

    fn copy(&mut self, link: LinkId, pieces: &[Piece], pool: &mut Pool) -> Result<()> {
        self.posting(link, pieces.len())?.queue.copy(pieces, pool)
    }

    fn probe(&mut self, link: LinkId) -> Result<()> {
        self.posting(link, 1)?.queue.probe()
    }

    fn stock(&mut self, buffers: usize) -> bool {
        while self.queues.buffers() < buffers && self.queues.can_grow() {
            if let Err(error) = self.queues.stock(&mut self.intake) {
                selvedge_base::fault!("peers will share {} receive buffers: {error}", self.queues.buffers());
            }
        }
        self.queues.buffers() >= buffers
    }

    fn is_quiet(&self, link: LinkId) -> bool {
        self.connection(link).is_none_or(|connection| connection.queue.is_quiet())
    }

    fn is_idle(&self) -> bool {
        self.posted == 0 && !self.needs_poll
    }

    fn poll(&mut self, pool: &mut Pool, report: &mut dyn FnMut(Report)) -> bool {
        let received = self.queues.receive(&mut self.intake, |completion, bytes| {
            if let Some(&link) = self.links.get(&completion.pair) {
                report(Report::Next { link, queue: completion.pair, word: completion.word, bytes });
            }
        });
        let sent = self.queues.sent.ring.poll(|completion, _| {
            let Some(&link) = self.links.get(&completion.pair) else { return };
            // The link's index may have been given to a new connection since.
            let connection = self.connections.get_mut(link).filter(|it| it.queue.pair.number() == completion.pair);
            let Some(Connection { queue, .. }) = connection else { return };
            // What came before a refused request has been done.
            let refused = completion.is_denial().then(|| queue.work_of(completion)).flatten();
            if completion.status == IBV_WC_SUCCESS || completion.status == IBV_WC_REM_ACCESS_ERR {
                queue.complete(completion, refused.is_none(), pool, |work| {
                    self.posted -= 1;
                    report(Report::Completion(link, work.success()));
                });
            }
            match refused {
                _ if completion.status == IBV_WC_SUCCESS => {}
                Some(Work::Copy { id, .. }) => report(Report::Completion(link, WorkCompletion::Denied(id))),
                _ => report(Report::Completion(link, WorkCompletion::Broken(completion.failure()))),
            }
        });
        received || sent || self.needs_poll && self.note_polled()
    }

    fn tidy(&mut self) {
        for Retired { pair, .. } in self.retired.extract_if(.., |retired| retired.is_polled) {
            self.links.remove(&pair.number());
            self.queues.destroy(pair);
        }
        for retired in &mut self.retired {
            let has_had_event = self.queues.domain.context.is_drained(retired.pair.number());
            retired.is_drained |= has_had_event || retired.since.elapsed() >= DRAINING;
            self.needs_poll |= retired.is_drained;
        }
    }

    fn arm(&mut self) -> bool {
        // Unsolicited packets must not be able to use up the buffers while we sleep.
        let solicited_only = self.open * (self.first_window() - 1) < self.queues.buffers();
        !self.needs_poll && self.queues.arm(solicited_only)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queues.descriptor()
    }
}
