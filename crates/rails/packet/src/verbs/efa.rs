//! The Elastic Fabric Adapter's reliable datagrams: one queue pair for any number of links, in no order.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use selvedge_base::error::{Error, Result};
use selvedge_wire::LinkId;
use slab::Slab;

use super::abi::*;
use super::domain::Domain;
use super::ordered::Work;
use super::owned::{Owned, check};
use super::pair::{QueuePair, ranges};
use super::provider::Receives;
use super::queues::{Queues, Sizes};
use super::rings::CompletionRing;
use crate::datagram::Recovery;
use crate::device::{Abilities, Contact, Device, PACKET_MAX, Packet, Piece, Report, WorkCompletion};
use crate::memory::Span;
use crate::nics::Role;
use crate::pool::Pool;
use crate::table::Table;

/// After so many tries the device hands back a packet for which the peer has no buffer, and we back off.
const RNR_RETRIES: u8 = 3;
/// The device may try a request for ever, so a lane is judged by its completions, and those must be frequent.
const PIECE_MAX: usize = 1 << 20;
/// The device's status for a refused remote key. Older releases of `libefa` call that a general error.
const BAD_ADDRESS: u32 = 7;

struct Destination {
    address: Arc<Owned<ibv_ah>>,
    queue: u32,
    key: u32,
    posted: usize,
}

/// A request that the device has. Its id is its key in the slab.
struct Request {
    work: Work,
    /// Nobody waits for the requests of a closed link.
    link: Option<LinkId>,
    _address: Arc<Owned<ibv_ah>>,
}

/// The calls that build work requests.
struct Builder(*mut ibv_qp_ex);

// SAFETY: it is used by one thread at a time, together with its queue pair.
unsafe impl Send for Builder {}

/// Calls a member of `ibv_qp_ex`. The provider has those that the queue pair was made for.
macro_rules! call {
    ($builder:expr, $name:ident($($argument:expr),*)) => {
        (*$builder.0).$name.unwrap_unchecked()($builder.0, $($argument),*)
    };
}

pub(super) struct Efa {
    pair: QueuePair,
    builder: Builder,
    key: u32,
    destinations: Table<Destination>,
    /// The device has few address handles, so links to one host share one.
    hosts: HashMap<[u8; 16], Weak<Owned<ibv_ah>>>,
    requests: Slab<Request>,
    /// The most requests that the device takes.
    depth: usize,
    /// Space for the ids of one call to the device.
    batch: Vec<usize>,
    packet: usize,
    read: usize,
    write: usize,
    queues: Queues,
}

impl Efa {
    pub fn new(domain: Arc<Domain>, role: Role, depth: usize) -> Result<Self> {
        let (Some(library), Some(efa)) = (domain.context.libraries.efa, domain.context.efa) else {
            return Err(Error::Device("this is not an EFA device"));
        };
        let has = |capability| efa.device_caps & capability != 0;
        let [read, write] = [EFADV_DEVICE_ATTR_CAPS_RDMA_READ, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE]
            .map(|capability| if has(capability) { PIECE_MAX.min(efa.max_rdma_size as usize) } else { 0 });
        let with = |longest: usize, operation| if longest > 0 { operation } else { 0 };
        let operations = with(read, IBV_QP_EX_WITH_RDMA_READ) | with(write, IBV_QP_EX_WITH_RDMA_WRITE);
        let (sends, packet) = (depth.min(efa.max_sq_wr as usize), domain.port().mtu().min(PACKET_MAX));
        let receives = if role == Role::Frames { depth.min(efa.max_rq_wr as usize) } else { 1 };
        let mut queues: Queues =
            Queues::new(domain, Sizes { sends, receives, most_receives: receives, skip: 0, packet })?;
        let domain = &queues.domain;
        let mut attributes = ibv_qp_init_attr_ex {
            sq_sig_all: 1,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: domain.pd(),
            send_ops_flags: (IBV_QP_EX_WITH_SEND | operations).into(),
            ..queues.attributes(IBV_QPT_DRIVER, sends)
        };
        let mut kind = efadv_qp_init_attr { driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD, ..Default::default() };
        // SAFETY: the attributes name open queues of the domain, and ask for the builder's calls.
        let (pair, builder) = unsafe {
            let size = size_of::<efadv_qp_init_attr>() as u32;
            let pair = (library.efadv_create_qp_ex)(domain.context.get(), &mut attributes, &mut kind, size);
            (QueuePair::adopt(domain, pair, 0)?, Builder((domain.verbs().ibv_qp_to_qp_ex)(pair)))
        };
        let key = pair.start_datagrams(domain, has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY).then_some(RNR_RETRIES))?;
        queues.stock(&mut Receives::Own(pair.get()))?;
        let (requests, batch) = (Slab::with_capacity(sends), Vec::with_capacity(sends));
        let (destinations, hosts) = Default::default();
        Ok(Self { pair, builder, key, destinations, hosts, requests, depth: sends, batch, packet, read, write, queues })
    }

    fn contact(&self) -> Contact {
        let (queue, packet) = (self.pair.number(), self.packet as u32);
        let [reads, writes] = [self.read, self.write].map(|longest| u8::from(longest > 0));
        Contact { queue, secret: self.key, packet, reads, writes, ..self.queues.domain.port().contact() }
    }

    /// Posts requests with one doorbell.
    fn post(
        &mut self,
        link: LinkId,
        requests: impl Iterator<Item = (Work, ([Span; 2], usize), Option<Piece>)>,
    ) -> Result<()> {
        let to = self.destinations.get_mut(link).ok_or(Error::Invalid("the link is not connected"))?;
        let builder = &self.builder;
        self.batch.clear();
        // SAFETY: the calls follow ibv_wr_post(3), and memory and address are held until their request completes.
        let code = unsafe {
            call!(builder, wr_start());
            for (work, (list, count), piece) in requests.take(self.depth - self.requests.len()) {
                let id = self.requests.insert(Request { work, link: Some(link), _address: to.address.clone() });
                self.batch.push(id);
                ((*builder.0).wr_id, (*builder.0).wr_flags) = (id as u64, IBV_SEND_SIGNALED);
                match piece.map(|piece| (piece.writes, piece.remote)) {
                    Some((true, at)) => call!(builder, wr_rdma_write(at.key, at.address)),
                    Some((false, at)) => call!(builder, wr_rdma_read(at.key, at.address)),
                    None => call!(builder, wr_send()),
                }
                call!(builder, wr_set_sge_list(count, list.map(ibv_sge::from).as_ptr()));
                call!(builder, wr_set_ud_addr(to.address.get(), to.queue, to.key));
            }
            call!(builder, wr_complete())
        };
        // A batch is taken whole or not at all.
        if code == 0 {
            to.posted += self.batch.len();
        } else {
            for &id in &self.batch {
                self.requests.remove(id);
            }
        }
        check(code, "posting a send")
    }
}

impl Device for Efa {
    fn abilities(&self) -> Abilities {
        let Self { packet, read, write, .. } = *self;
        Abilities { recovery: Recovery::Device, is_connected: false, packet, burst: 16, read, write }
    }

    fn open(&mut self, _: LinkId, _: SocketAddr) -> Result<Contact> {
        Ok(self.contact())
    }

    fn open_lane(&mut self, _: LinkId, _: bool) -> Result<Contact> {
        Ok(self.contact())
    }

    /// The address handle also lets the peer reach what we offer.
    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()> {
        self.hosts.retain(|_, address| address.strong_count() > 0);
        let address = match self.hosts.get(&contact.gid).and_then(Weak::upgrade) {
            Some(address) => address,
            None => Arc::new(self.queues.domain.address(contact)?),
        };
        self.hosts.insert(contact.gid, Arc::downgrade(&address));
        self.destinations.insert(link, Destination { address, queue: contact.queue, key: contact.secret, posted: 0 });
        Ok(())
    }

    /// The link's requests cannot be withdrawn. Those on the user's memory fail once its registration has ended.
    fn close(&mut self, link: LinkId, _: &mut Pool) {
        self.destinations.remove(link);
        for (_, request) in &mut self.requests {
            request.link.take_if(|owner| *owner == link);
        }
    }

    /// No link takes more than a quarter of the queue.
    fn room(&self, link: LinkId) -> usize {
        let Some(to) = self.destinations.get(link) else { return 0 };
        (self.depth - self.requests.len()).min(self.depth.div_ceil(4) - to.posted)
    }

    fn send(&mut self, link: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()> {
        let work = |packet: &Packet| Work::Send { slot: packet.slot, sequence: packet.sequence };
        self.post(link, packets.iter().map(|packet| (work(packet), ranges(packet, pool), None)))?;
        packets.iter().for_each(|packet| pool.hold(packet.slot));
        Ok(())
    }

    fn copy(&mut self, link: LinkId, pieces: &[Piece], pool: &mut Pool) -> Result<()> {
        let request = |it: &Piece| (Work::Copy { slot: it.slot, id: it.id }, ([it.local; 2], 1), Some(*it));
        self.post(link, pieces.iter().map(request))?;
        pieces.iter().filter_map(|piece| piece.slot).for_each(|slot| pool.hold(slot));
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    fn poll(&mut self, pool: &mut Pool, report: &mut dyn FnMut(Report)) -> bool {
        let intake = &mut Receives::Own(self.pair.get());
        let received = self.queues.receive(intake, |_, bytes| report(Report::Packet(bytes)));
        let sent = self.queues.sent.ring.poll(|completion, _| {
            let Some(Request { work, link, .. }) = self.requests.try_remove(completion.id as usize) else { return };
            if let Some(slot) = work.slot() {
                pool.release(slot);
            }
            let Some(link) = link else { return };
            if let Some(to) = self.destinations.get_mut(link) {
                to.posted -= 1;
            }
            let ended = match (completion.status, work) {
                (IBV_WC_SUCCESS, _) => work.success(),
                (_, Work::Copy { id, .. }) if completion.is_denial() || completion.vendor_status == BAD_ADDRESS => {
                    WorkCompletion::Denied(id)
                }
                (IBV_WC_RNR_RETRY_EXC_ERR, Work::Send { sequence, .. }) => WorkCompletion::Refused(sequence),
                _ => WorkCompletion::Broken(completion.failure()),
            };
            report(Report::Completion(link, ended));
        });
        received || sent
    }

    /// The device has no solicited events.
    fn arm(&mut self) -> bool {
        self.queues.arm(false)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queues.descriptor()
    }
}
