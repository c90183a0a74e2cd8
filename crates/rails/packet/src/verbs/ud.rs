//! Unreliable datagrams: one queue pair for any number of links.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use selvedge_base::error::Result;
use selvedge_wire::LinkId;

use super::abi::*;
use super::domain::Domain;
use super::ordered::SendQueue;
use super::owned::Owned;
use super::provider::{Receives, Sends};
use super::queues::{Queues, Sizes};
use super::rings::CompletionRing;
use crate::datagram::Recovery;
use crate::device::{Abilities, Contact, Device, Packet, Report};
use crate::pool::Pool;
use crate::table::Table;

/// Every receive starts with room for a global route header.
const GRH_LEN: usize = 40;

struct Destination {
    address: Owned<ibv_ah>,
    queue: u32,
    key: u32,
}

pub(super) struct Ud {
    intake: Receives,
    queue: SendQueue<Sends>,
    key: u32,
    destinations: Table<Destination>,
    /// Addresses of closed links, each kept until `completed` has reached a count.
    retired: VecDeque<(u64, Owned<ibv_ah>)>,
    completed: u64,
    queues: Queues,
}

impl Ud {
    pub fn new(domain: Arc<Domain>, depth: usize) -> Result<Self> {
        let (device, mtu) = (domain.context.attributes, domain.port().mtu());
        let depth = depth.min(device.max_qp_wr.min(device.max_cqe) as usize);
        let sizes = Sizes { sends: depth, receives: depth, most_receives: depth, skip: GRH_LEN, packet: mtu };
        let mut queues: Queues = Queues::new(domain, sizes)?;
        let queue = queues.open_pair(depth, None)?;
        let (key, mut intake) = (queue.pair.start_datagrams(&queues.domain, None)?, Receives::Own(queue.pair.get()));
        queues.stock(&mut intake)?;
        Ok(Self { intake, queue, key, destinations: Table::default(), retired: VecDeque::new(), completed: 0, queues })
    }
}

impl Device for Ud {
    fn abilities(&self) -> Abilities {
        let packet = self.queues.sizes.packet;
        Abilities { recovery: Recovery::Peer, is_connected: false, packet, burst: 16, read: 0, write: 0 }
    }

    fn open(&mut self, _: LinkId, _: SocketAddr) -> Result<Contact> {
        let (queue, packet) = (self.queue.pair.number(), self.queues.sizes.packet as u32);
        Ok(Contact { queue, secret: self.key, packet, ..self.queues.domain.port().contact() })
    }

    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()> {
        let address = self.queues.domain.address(contact)?;
        self.destinations.insert(link, Destination { address, queue: contact.queue, key: contact.secret });
        Ok(())
    }

    fn close(&mut self, link: LinkId, _: &mut Pool) {
        if let Some(destination) = self.destinations.remove(link) {
            self.retired.push_back((self.completed + self.queue.len() as u64, destination.address));
        }
    }

    fn room(&self, _: LinkId) -> usize {
        self.queue.room()
    }

    fn send(&mut self, link: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()> {
        let Some(to) = self.destinations.get_mut(link) else { return Ok(()) };
        self.queue.send(packets, pool, |_, request| {
            request.address = to.address.get().expose_provenance() as u64;
            (request.key, request.queue_key) = (to.queue, to.key);
        })
    }

    fn poll(&mut self, pool: &mut Pool, report: &mut dyn FnMut(Report)) -> bool {
        let received = self.queues.receive(&mut self.intake, |_, bytes| report(Report::Packet(bytes)));
        let sent = self.queues.sent.ring.poll(|completion, _| {
            if completion.status != IBV_WC_SUCCESS && completion.status != IBV_WC_WR_FLUSH_ERR {
                // The packet is lost like any other, but the error has stopped the queue for all links.
                let restarted = self.queue.pair.enter(IBV_QPS_RTS, 0, ibv_qp_attr::default());
                tracing::warn!("a datagram was not sent: {}", restarted.err().unwrap_or(completion.failure()));
            }
            self.queue.complete(completion, true, pool, |_| self.completed += 1);
        });
        while self.retired.pop_front_if(|(until, _)| *until <= self.completed).is_some() {}
        received || sent
    }

    /// Any packet may need an acknowledgement, so any packet wakes.
    fn arm(&mut self) -> bool {
        self.queues.arm(false)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queues.descriptor()
    }
}
