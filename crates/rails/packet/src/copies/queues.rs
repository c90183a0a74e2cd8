//! A worker's queues for reads and writes: one device on each NIC that it has needed.

use std::sync::Arc;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_wire::LinkId;
use slab::Slab;

use crate::device::{Abilities, Contact, Device, PACKET_MAX, Report, WorkCompletion};
use crate::memory::NicId;
use crate::nics::{Nics, Role};
use crate::pool::{Pool, Slot};
use crate::table::Table;

/// One end of a lane.
#[derive(Clone, Copy)]
pub struct End {
    pub nic: NicId,
    /// What the device calls it.
    pub index: u32,
}

/// Whose an end is: a link, and the lane unless it is the peer's.
pub type Owner = (LinkId, Option<usize>);

/// One NIC's queues.
pub struct NicQueues {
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

/// Those of all NICs.
pub struct CopyQueues {
    pub nics: Arc<Nics>,
    settings: Settings,
    all: Table<NicQueues>,
    /// The NICs whose devices are new, so that nobody waits on their descriptors yet.
    pub fresh: Vec<NicId>,
}

impl CopyQueues {
    pub fn new(nics: Arc<Nics>, settings: &Settings) -> Self {
        Self { nics, settings: settings.clone(), all: Table::default(), fresh: Vec::new() }
    }

    /// The queues on the NIC of an end that is open.
    pub fn get(&mut self, nic: NicId) -> &mut NicQueues {
        self.all.get_mut(nic.into()).expect("the queues stay open")
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut NicQueues> {
        self.all.values_mut()
    }

    pub fn open(&mut self, nic: NicId, path: Path, owner: Owner) -> Result<(End, Contact)> {
        let usable = self.nics.get(nic).filter(|nic| nic.is_active() && nic.paths().contains(path));
        let usable = usable.ok_or(crate::nics::PORT_DOWN)?;
        if self.all.get_mut(nic.into()).is_none() {
            let device = usable.clone().open(path, Role::Copies, &self.settings)?;
            let mut pool = Pool::new(PACKET_MAX, Some(usable.clone()))?;
            let (sink, abilities) = (pool.take().ok_or(Error::OutOfMemory)?, device.abilities());
            self.all.insert(nic.into(), NicQueues { device, pool, sink, abilities, chained: 0, owners: Slab::new() });
            self.fresh.push(nic);
        }
        let most = 2 * self.settings.rdma_connections;
        let nic_queues = self.get(nic);
        let index = nic_queues.owners.vacant_key();
        if index >= most && nic_queues.abilities.is_connected {
            return Err(Error::Busy);
        }
        let contact = nic_queues.device.open_lane(index as u32, owner.1.is_some())?;
        nic_queues.owners.insert(owner);
        Ok((End { nic, index: index as u32 }, contact))
    }

    pub fn close(&mut self, end: End) {
        let nic_queues = self.get(end.nic);
        nic_queues.owners.try_remove(end.index as usize);
        nic_queues.device.close(end.index, &mut nic_queues.pool);
    }

    /// Adds what has become of requests to `completions`. Says whether anything happened.
    #[inline]
    pub fn poll(&mut self, completions: &mut Vec<(Owner, WorkCompletion)>) -> bool {
        let mut any = false;
        for NicQueues { device, pool, owners, .. } in self.iter_mut().filter(|it| !it.device.is_idle()) {
            any |= device.poll(pool, &mut |report| {
                if let Report::Completion(index, completion) = report {
                    completions.extend(owners.get(index as usize).map(|owner| (*owner, completion)));
                }
            });
        }
        any
    }
}
