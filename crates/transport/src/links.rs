//! The links of one worker, and how the engine sends on them.

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use rustix::event::epoll;
use selvedge_error::{Error, Result};
use selvedge_memory::{Extent, Grip};
use selvedge_settings::{Path, Settings};
use selvedge_wire::{Head, Identity, LinkId, Outbox, PortId, Pulled, Transfer};

use crate::carried::Carried;
use crate::generation::Generation;
use crate::handshake::LinkClaim;
use crate::link::{BAD_SOURCE, Link};
use crate::mailbox::Mail;
use crate::poll::{LinkSet, Rings, Sockets};
use crate::ports::Port;
use crate::service::Service;
use crate::{Handshake, Mailbox, Traffic};

/// Something that the worker must tell its engine.
pub enum Event {
    /// The engine has asked for this link. Answer with [`Links::start_dialling`].
    Wanted(LinkId),
    /// A handshake has ended well. Answer with [`Links::install`].
    Connected {
        /// Our port.
        port: PortId,
        /// The link for which we dialled or accepted, unless the peer called the port.
        attempt: Option<LinkId>,
        /// The handshake's result.
        handshake: Box<Handshake>,
    },
    /// Dialling reached an endpoint that has a link with us. Answer with [`Links::remove`] or [`Links::dial_again`].
    Linked(LinkId, Identity),
    /// A link has ended, or could not be made. A rejection comes with its data.
    Down(LinkId, Error, Vec<u8>),
}

/// The links of one worker, by the index of their peer.
pub struct Links {
    pub(crate) table: Vec<Link>,
    pub(crate) rings: Rings,
    pub(crate) mailbox: Arc<Mailbox>,
    /// Whether a poll has more to do than to look at the rings and the doorbell.
    pub(crate) errands: bool,
    pub(crate) sockets: Sockets,
    pub(crate) carried: Option<Box<Carried>>,
    /// The loopback links that hold frames.
    pub(crate) loops: LinkSet,
    /// The links that are wanted or have ended.
    pub(crate) changed: VecDeque<LinkId>,
    pub(crate) mail: VecDeque<Mail>,
    pub(crate) ports: HashMap<PortId, Port>,
    pub(crate) claims: HashMap<LinkId, LinkClaim>,
    pub(crate) settings: Settings,
    pub(crate) service: Service,
    pub(crate) last_serial: u64,
    pub(crate) next_chores: Instant,
    pub(crate) chores_done: bool,
    /// What the links that have ended carried, by path.
    past: [Traffic; Path::ALL.len()],
}

impl Links {
    /// No links, and no ports.
    pub fn new(settings: &Settings) -> Result<Self> {
        if settings.allow_ptrace {
            crate::shm::allow_ptrace();
        }
        Ok(Self {
            service: Service::get()?,
            table: Vec::new(),
            rings: Rings::default(),
            mailbox: Arc::new(Mailbox::new()?),
            errands: false,
            sockets: Sockets::default(),
            carried: None,
            loops: LinkSet::default(),
            changed: VecDeque::new(),
            mail: VecDeque::new(),
            ports: HashMap::new(),
            claims: HashMap::new(),
            settings: settings.clone(),
            last_serial: 0,
            next_chores: Instant::now(),
            chores_done: false,
            past: Default::default(),
        })
    }

    /// The part that other threads may use.
    pub fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    /// What each path has carried, in the order of [`Path::ALL`].
    pub fn traffic(&self) -> [Traffic; Path::ALL.len()] {
        let mut total = self.past;
        self.table.iter().filter_map(Link::traffic).for_each(|(path, link)| total[path as usize].add(link));
        total
    }

    /// Puts a link in the table, and lets go of what was there.
    pub(crate) fn replace(&mut self, id: LinkId, new: Link) -> Link {
        if self.table.len() <= id as usize {
            self.table.resize_with(id as usize + 1, Link::default);
        }
        if matches!(new, Link::Wanted | Link::Ended(..)) {
            self.changed.push_back(id);
            self.errands = true;
        }
        let old = std::mem::replace(&mut self.table[id as usize], new);
        match &old {
            Link::Shm(link) => {
                _ = epoll::delete(&self.mailbox.epoll, link.as_fd());
                self.rings.remove(id, link.bell);
            }
            Link::Tcp(link) => {
                _ = epoll::delete(&self.mailbox.epoll, link.as_fd());
                self.sockets.remove(id);
                self.carried.iter_mut().filter(|_| link.lane.is_some()).for_each(|carried| carried.remove(id));
            }
            _ => {}
        }
        if let Some((path, traffic)) = old.traffic() {
            self.past[path as usize].add(traffic);
            self.claims.remove(&id);
        }
        old
    }

    /// Drops a link, or stops dialling it, without an event.
    pub fn remove(&mut self, id: LinkId) {
        self.replace(id, Link::Absent);
    }

    /// Drops a link that has ended, and says why it did in place of an event.
    pub fn take_end(&mut self, id: LinkId) -> Error {
        if let Link::Ended(error, _) = self.replace(id, Link::Absent) { error } else { Error::PeerDied }
    }

    #[cold]
    pub(crate) fn end(&mut self, id: LinkId, error: Error) {
        self.replace(id, Link::Ended(error, Vec::new()));
    }

    #[inline(never)]
    fn put_elsewhere(&mut self, id: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        let taken = match self.table.get_mut(id as usize) {
            Some(Link::Tcp(link)) if link.lane.is_some() => return self.put_carried(id, head, first, second),
            Some(Link::Tcp(link)) => link.put(head, first, second, self.sockets.round),
            Some(Link::Loopback(link)) => link.put(head, first, second),
            _ => false,
        };
        self.sent_on(id);
        taken
    }

    /// Makes sure that what a link holds moves on soon.
    #[inline]
    pub(crate) fn sent_on(&mut self, id: LinkId) {
        match self.table.get_mut(id as usize) {
            Some(Link::Tcp(link)) => {
                self.sockets.unacknowledged.push(id);
                if link.holds_bytes() || link.is_blocked() {
                    self.sockets.unflushed.push(id);
                    if !self.sockets.round.corked {
                        self.mailbox.hurry();
                    }
                }
            }
            Some(Link::Loopback(_)) => {
                self.loops.push(id);
                self.errands = true;
            }
            _ => {}
        }
    }
}

impl Outbox for Links {
    #[inline(always)]
    fn put(&mut self, id: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        match self.table.get_mut(id as usize) {
            Some(Link::Shm(link)) => link.put(head, first, second),
            _ => {
                std::hint::cold_path();
                self.put_elsewhere(id, &{ *head }, first, second)
            }
        }
    }

    fn put_in_pieces(&mut self, id: LinkId, head: &Head, payload: &[u8]) -> bool {
        let Some(Link::Shm(link)) = self.table.get_mut(id as usize) else { return false };
        link.put_in_pieces(head, payload, self.settings.fragment_size)
    }

    fn begin(&mut self, id: LinkId, head: &Head, part: &[u8]) -> Option<usize> {
        let taken = match self.table.get_mut(id as usize)? {
            Link::Shm(link) if link.direct.is_bad_source(part) => {
                self.end(id, BAD_SOURCE);
                None
            }
            Link::Shm(link) => return link.begin(head, part, self.settings.fragment_size),
            Link::Tcp(link) if link.lane.is_some() => return self.begin_carried(id, head, part),
            Link::Tcp(link) => link.begin(head, part, self.sockets.round),
            Link::Loopback(link) => link.begin(head, part),
            _ => None,
        };
        self.sent_on(id);
        taken
    }

    fn extend(&mut self, id: LinkId, part: &[u8]) -> usize {
        let taken = match self.table.get_mut(id as usize) {
            Some(Link::Shm(link)) if link.direct.is_bad_source(part) => {
                self.end(id, BAD_SOURCE);
                0
            }
            Some(Link::Shm(link)) => return link.extend(part),
            Some(Link::Tcp(link)) if link.lane.is_some() => return self.extend_carried(id, part),
            Some(Link::Tcp(link)) => link.extend(part, self.sockets.round),
            Some(Link::Loopback(link)) => link.begin(&Head::default(), part).unwrap_or(0),
            _ => 0,
        };
        self.sent_on(id);
        taken
    }

    fn dial(&mut self, id: LinkId) {
        self.replace(id, Link::Wanted);
    }

    fn hang_up(&mut self, id: LinkId) {
        match self.table.get_mut(id as usize) {
            Some(Link::Tcp(link)) if link.lane.is_some() => self.hang_up_carried(id),
            Some(Link::Tcp(link)) => {
                link.draining = true;
                self.sockets.drain(id);
            }
            Some(Link::Ended(..)) => {}
            // The peer has its own mapping of a ring, so what is in it has left.
            _ => self.end(id, Error::Cancelled),
        }
    }

    fn expose(&mut self, id: LinkId, bytes: &[u8]) -> Option<u64> {
        match self.table.get_mut(id as usize)? {
            Link::Shm(link) => link.direct.expose(bytes),
            Link::Loopback(link) => link.generation.name(bytes),
            _ => None,
        }
    }

    fn offer(&mut self, id: LinkId, memory: Extent, writable: bool) -> Option<u64> {
        self.offer_carried(id, memory, writable)
    }

    fn start_transfer(&mut self, id: LinkId, transfer: Transfer, memory: Extent, name: u64) -> Option<Weak<dyn Grip>> {
        self.start_carried(id, transfer, memory, name)
    }

    fn poll_transfer(&mut self, id: LinkId, transfer: Transfer) -> Pulled {
        self.advance_carried(id, transfer)
    }

    fn conceal(&mut self, id: LinkId, name: u64) {
        self.conceal_carried(id, name);
    }

    fn grant(&mut self, id: LinkId, len: usize) -> Option<u64> {
        let Link::Shm(link) = self.table.get_mut(id as usize)? else { return None };
        link.grant(len, self.settings.direct_threshold.is_none())
    }

    fn pull(&mut self, id: LinkId, to: &mut [u8], from: u64) -> Pulled {
        let Some(Link::Shm(link)) = self.table.get_mut(id as usize) else { return Pulled::Failed };
        link.pull(to, from).unwrap_or_else(|error| {
            self.end(id, error);
            Pulled::Failed
        })
    }

    fn push(&mut self, id: LinkId, ticket: u64, from: &[u8], to: u64) -> bool {
        let Some(Link::Shm(link)) = self.table.get_mut(id as usize) else { return false };
        link.push(ticket, from, to)
    }

    fn is_revoked(&mut self, id: LinkId, name: u64) -> bool {
        match self.table.get(id as usize) {
            Some(Link::Shm(link)) => link.direct.is_revoked(name),
            Some(Link::Loopback(link)) => !Generation::is_current(name, link.generation.number()),
            _ => true,
        }
    }

    fn revoke(&mut self, id: LinkId) {
        match self.table.get_mut(id as usize) {
            Some(Link::Shm(link)) => link.revoke(),
            Some(Link::Loopback(link)) => _ = link.generation.advance(),
            _ => {}
        }
        self.revoke_carried(id);
    }
}
