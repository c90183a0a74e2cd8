//! A worker's queues for reads and writes: one device on each card that it has needed.

use std::sync::Arc;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_wire::LinkId;
use slab::Slab;

use crate::cards::{Cards, Role};
use crate::device::{Abilities, Contact, Device, PACKET_MAX, Report, WorkCompletion};
use crate::memory::CardId;
use crate::pool::{Pool, Slot};
use crate::table::Table;

/// One end of a lane.
#[derive(Clone, Copy)]
pub struct End {
    pub card: CardId,
    /// What the device calls it.
    pub index: u32,
}

/// Whose an end is: a link, and the lane unless it is the peer's.
pub type Owner = (LinkId, Option<usize>);

/// One card's queues.
pub struct CardQueues {
    pub device: Box<dyn Device>,
    /// For memory that is copied rather than pinned.
    pub pool: Pool,
    /// Where reads land whose bytes nobody wants.
    pub sink: Slot,
    pub abilities: Abilities,
    /// How many requests lanes have made ready, and not yet posted.
    pub chained: usize,
    owners: Slab<Owner>,
}

/// Those of all cards.
pub struct CopyQueues {
    pub cards: Arc<Cards>,
    settings: Settings,
    all: Table<CardQueues>,
    /// The cards whose devices are new, so that nobody waits on their descriptors yet.
    pub fresh: Vec<CardId>,
}

impl CopyQueues {
    pub fn new(cards: Arc<Cards>, settings: &Settings) -> Self {
        Self { cards, settings: settings.clone(), all: Table::default(), fresh: Vec::new() }
    }

    /// The queues on the card of an end that is open.
    pub fn get(&mut self, card: CardId) -> &mut CardQueues {
        self.all.get_mut(card.into()).expect("the queues stay open")
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut CardQueues> {
        self.all.values_mut()
    }

    pub fn open(&mut self, card: CardId, path: Path, owner: Owner) -> Result<(End, Contact)> {
        let usable = self.cards.get(card).filter(|card| card.is_active() && card.paths().contains(path));
        let usable = usable.ok_or(crate::cards::PORT_DOWN)?;
        if self.all.get_mut(card.into()).is_none() {
            let device = usable.clone().open(path, Role::Copies, &self.settings)?;
            let mut pool = Pool::new(PACKET_MAX, Some(usable.clone()))?;
            let (sink, abilities) = (pool.take().ok_or(Error::OutOfMemory)?, device.abilities());
            self.all.insert(card.into(), CardQueues { device, pool, sink, abilities, chained: 0, owners: Slab::new() });
            self.fresh.push(card);
        }
        let most = 2 * self.settings.rdma_connections;
        let card_queues = self.get(card);
        let index = card_queues.owners.vacant_key();
        if index >= most && card_queues.abilities.is_connected {
            return Err(Error::Busy);
        }
        let contact = card_queues.device.open_lane(index as u32, owner.1.is_some())?;
        card_queues.owners.insert(owner);
        Ok((End { card, index: index as u32 }, contact))
    }

    pub fn close(&mut self, end: End) {
        let card_queues = self.get(end.card);
        card_queues.owners.try_remove(end.index as usize);
        card_queues.device.close(end.index, &mut card_queues.pool);
    }

    /// Adds what has become of requests to `completions`. Says whether anything happened.
    #[inline]
    pub fn poll(&mut self, completions: &mut Vec<(Owner, WorkCompletion)>) -> bool {
        let mut any = false;
        for CardQueues { device, pool, owners, .. } in self.iter_mut().filter(|it| !it.device.is_idle()) {
            any |= device.poll(pool, &mut |report| {
                if let Report::Completion(index, completion) = report {
                    completions.extend(owners.get(index as usize).map(|owner| (*owner, completion)));
                }
            });
        }
        any
    }
}
