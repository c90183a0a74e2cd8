//! The links of one worker, and their rails. Each module here but `state` adds one job to [`Links`].

mod events;
mod failover;
mod install;
mod outbox;
mod packet_rail;
mod parking;
mod poll;
mod ports;
mod shortcut;
mod state;
mod striping;
mod ways;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll;
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_wire::{LinkId, PortId};

use crate::crowding::Crowding;
use crate::handshake::LocalPort;
use crate::link::{End, Link};
use crate::link_set::LinkSet;
use crate::mailbox::Mail;
use crate::packet_rail::Packets;
use crate::rail::Rail;
use crate::service::{Service, Task};
use crate::tally::Tallies;
use crate::{Mailbox, Traffic};
pub use events::Event;
pub use poll::Sleep;
pub use shortcut::{Owed, Polled, SHORT_MAX};
use state::{Parking, Rings, Sockets};

/// The links of one worker, by the index of their peer.
pub struct Links {
    pub(crate) rails: Vec<Rail>,
    pub(crate) rings: Rings,
    pub(crate) mailbox: Arc<Mailbox>,
    /// Whether a poll has more to do than to look at the rings and the doorbell.
    pub(crate) slow_work: bool,
    /// As long as `rails`.
    pub(crate) table: Vec<Link>,
    pub(crate) sockets: Sockets,
    pub(crate) packets: Option<Box<Packets>>,
    /// The loopback rails that hold frames.
    pub(crate) loops: LinkSet,
    pub(crate) parking: Parking,
    /// The links that are wanted, are stranded or have ended.
    pub(crate) changed: VecDeque<LinkId>,
    pub(crate) mail: VecDeque<Mail>,
    pub(crate) ports: HashMap<PortId, Port>,
    pub(crate) settings: Settings,
    pub(crate) service: Service,
    pub(crate) last_serial: u64,
    pub(crate) next_housekeeping: Instant,
    pub(crate) housekeeping_done: bool,
    /// What the rails that have gone carried, by path.
    past: [Traffic; Path::ALL.len()],
    /// And the links that have gone, by our address.
    pub(crate) past_ways: Tallies,
}

pub(crate) struct Port {
    pub local: Arc<LocalPort>,
    _listening: Vec<Task>,
}

impl Links {
    /// No links, and no ports.
    pub fn new(settings: &Settings) -> Result<Self> {
        if settings.allow_ptrace {
            crate::shm::allow_ptrace();
        }
        let (service, mailbox) = (Service::get()?, Arc::new(Mailbox::new()?));
        let to_alert = Arc::downgrade(&mailbox);
        let crowding = Crowding::join(move || {
            if let Some(mailbox) = to_alert.upgrade() {
                mailbox.alert();
            }
        });
        Ok(Self {
            service,
            rails: Vec::new(),
            table: Vec::new(),
            rings: Rings::default(),
            mailbox,
            slow_work: false,
            sockets: Sockets::default(),
            packets: None,
            loops: LinkSet::default(),
            parking: Parking::new(crowding),
            changed: VecDeque::new(),
            mail: VecDeque::new(),
            ports: HashMap::new(),
            settings: settings.clone(),
            last_serial: 0,
            next_housekeeping: Instant::now(),
            housekeeping_done: false,
            past: Default::default(),
            past_ways: Tallies::default(),
        })
    }

    /// The part that other threads may use.
    pub fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    /// The worker's settings.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What each path has carried, in the order of [`Path::ALL`].
    pub fn traffic(&self) -> [Traffic; Path::ALL.len()] {
        let mut total = self.past;
        for (id, rail) in (0..).zip(&self.rails) {
            if let (Some((path, traffic)), Link::Open(link)) = (rail.traffic(), &self.table[id as usize]) {
                total[path as usize].add(traffic, !link.was_up && self.is_greeted(id));
            }
        }
        total
    }

    /// Whether a link has a rail on which the peer has spoken, which shows that its worker has that rail too.
    pub(crate) fn is_greeted(&self, id: LinkId) -> bool {
        match (&self.rails[id as usize], &self.table[id as usize]) {
            (Rail::Shm(rail), _) => rail.greeted,
            (Rail::Loopback(rail), _) => rail.greeted,
            (_, Link::Open(link)) => link.replay.is_resumed(),
            _ => false,
        }
    }

    /// Takes a link's rail out of every list. Once it is dropped, nothing touches the link's buffers.
    pub(crate) fn take_rail(&mut self, id: LinkId) -> Rail {
        let greeted = self.is_greeted(id);
        let mut rail = std::mem::take(&mut self.rails[id as usize]);
        if let Some(socket) = rail.socket() {
            _ = epoll::delete(&self.mailbox.epoll, socket);
        }
        rail.streams().skip(1).for_each(|further| _ = epoll::delete(&self.mailbox.epoll, further));
        match (&rail, &mut self.packets) {
            (Rail::Shm(rail), _) => self.rings.remove(id, rail.bell),
            (Rail::Packet(_), Some(packets)) => packets.remove(id),
            _ => {}
        }
        self.sockets.remove(id);
        self.parking.remove(id);
        if let (Some((path, traffic)), Link::Open(link)) = (rail.traffic(), &mut self.table[id as usize]) {
            self.past[path as usize].add(traffic, !link.was_up && greeted);
            link.was_up |= greeted;
            link.replay.detach();
            link.tallies.add_rail(&rail, false);
            if let Some(striping) = &mut link.striping {
                striping.rest();
            }
        }
        rail
    }

    /// Puts a link in the table, and lets go of what was there.
    pub(crate) fn replace(&mut self, id: LinkId, new: Link) -> Link {
        if self.table.len() <= id as usize {
            self.table.resize_with(id as usize + 1, Link::default);
            self.rails.resize_with(id as usize + 1, Rail::default);
        }
        if matches!(new, Link::Wanted | Link::Ended(_)) {
            self.note_change(id);
        }
        self.take_rail(id);
        self.past_ways.add_link(self.ways_of(id));
        std::mem::replace(&mut self.table[id as usize], new)
    }

    pub(crate) fn note_change(&mut self, id: LinkId) {
        self.changed.push_back(id);
        self.slow_work = true;
    }

    /// Drops a link, or stops dialling it, without an event.
    pub fn remove(&mut self, id: LinkId) {
        self.replace(id, Link::Absent);
    }

    /// Drops a link whose peer has let go of it, and says why in place of an event.
    pub fn take_end(&mut self, id: LinkId) -> Error {
        if let Link::Ended(end) = self.replace(id, Link::Absent) { end.error } else { Error::PeerDied }
    }

    /// Ends a link for good.
    #[cold]
    pub(crate) fn end(&mut self, id: LinkId, error: Error) {
        self.replace(id, Link::Ended(Box::new(End { error, data: Vec::new(), is_final: true })));
    }
}
