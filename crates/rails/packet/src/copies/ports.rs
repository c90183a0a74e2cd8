//! A worker's queues for reads and writes: one device on each card that it has needed.

use std::sync::Arc;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_wire::LinkId;

use crate::cards::{Cards, Role};
use crate::device::{Abilities, Contact, Device, Outcome, PACKET_MAX, Report};
use crate::memory::CardId;
use crate::pool::{Pool, Slot};
use crate::{find, place, take};

/// One end of a lane.
#[derive(Clone, Copy)]
pub struct End {
    pub card: CardId,
    /// What the device calls it.
    pub index: u32,
}

/// Whose an end is: a link, and the lane unless it is the peer's.
pub type Owner = (LinkId, Option<usize>);

pub struct Port {
    pub device: Box<dyn Device>,
    /// For memory that is copied rather than pinned.
    pub pool: Pool,
    /// Where reads land whose bytes nobody wants.
    pub sink: Slot,
    pub abilities: Abilities,
    /// How many requests lanes have made ready, and not yet posted.
    pub chained: usize,
    owners: Vec<Option<Owner>>,
}

pub struct Ports {
    pub cards: Arc<Cards>,
    settings: Settings,
    all: Vec<Option<Port>>,
    /// The cards whose devices are new, so that nobody waits on their descriptors yet.
    pub fresh: Vec<CardId>,
}

impl Ports {
    pub fn new(cards: Arc<Cards>, settings: &Settings) -> Self {
        Self { cards, settings: settings.clone(), all: Vec::new(), fresh: Vec::new() }
    }

    /// The port of an end that is open.
    pub fn get(&mut self, card: CardId) -> &mut Port {
        find(&mut self.all, card.into()).expect("a port stays open")
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Port> {
        self.all.iter_mut().flatten()
    }

    pub fn open(&mut self, card: CardId, path: Path, owner: Owner) -> Result<(End, Contact)> {
        let usable = self.cards.get(card).filter(|card| card.is_active() && card.paths().contains(path));
        let usable = usable.ok_or(crate::cards::PORT_DOWN)?;
        if find(&mut self.all, card.into()).is_none() {
            let device = usable.clone().open(path, Role::Copies, &self.settings)?;
            let mut pool = Pool::new(PACKET_MAX, Some(usable.clone()))?;
            let (sink, abilities) = (pool.take().ok_or(Error::OutOfMemory)?, device.abilities());
            place(&mut self.all, card.into(), Port { device, pool, sink, abilities, chained: 0, owners: Vec::new() });
            self.fresh.push(card);
        }
        let most = 2 * self.settings.rdma_connections;
        let port = self.get(card);
        let index = port.owners.iter().position(Option::is_none).unwrap_or(port.owners.len());
        if index >= most && port.abilities.is_connected {
            return Err(Error::Busy);
        }
        let contact = port.device.open_lane(index as u32, owner.1.is_some())?;
        place(&mut port.owners, index as u32, owner);
        Ok((End { card, index: index as u32 }, contact))
    }

    pub fn close(&mut self, end: End) {
        let port = self.get(end.card);
        take(&mut port.owners, end.index);
        port.device.close(end.index, &mut port.pool);
    }

    /// Adds what has become of requests to `outcomes`. Says whether anything happened.
    #[inline]
    pub fn poll(&mut self, outcomes: &mut Vec<(Owner, Outcome)>) -> bool {
        let mut any = false;
        for Port { device, pool, owners, .. } in self.iter_mut().filter(|port| !port.device.is_idle()) {
            any |= device.poll(pool, &mut |report| {
                if let Report::Outcome(index, outcome) = report {
                    outcomes.extend(find(owners, index).map(|owner| (*owner, outcome)));
                }
            });
        }
        any
    }
}
