//! The ports that a process has open. Its workers share them, so that memory is pinned once for all.

mod choice;
mod nic;
mod site;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use selvedge_base::settings::{Path, Settings};
use selvedge_base::system::{lock, process};
use selvedge_domain::Place;

use crate::memory::NicId;
use crate::pins::Pins;
pub(crate) use choice::{Locality, Order, ranking};
pub(crate) use nic::PORT_DOWN;
pub use nic::{Nic, Role};
pub use site::Site;
use site::Slot;

/// Some NICs, and what is pinned for them.
pub struct Nics {
    pub(crate) pins: Pins,
    all: Vec<Arc<dyn Nic>>,
    /// Where the GPUs lie that have been asked about.
    gpus: Mutex<Vec<(selvedge_domain::Device, Option<Slot>)>>,
    forks_before: u32,
}

impl Nics {
    /// Takes NICs in the order of their names.
    pub fn new(all: Vec<Arc<dyn Nic>>, settings: &Settings) -> Self {
        let registrars = all.iter().map(|nic| nic.clone() as _).collect();
        Self { pins: Pins::new(registrars, settings), all, gpus: Mutex::default(), forks_before: process::forks() }
    }

    /// Whether a child may hold them open. They would then answer our peers after we have died.
    pub(crate) fn may_outlive_process(&self) -> bool {
        process::forks() != self.forks_before
    }

    pub(crate) fn get(&self, nic: NicId) -> Option<&Arc<dyn Nic>> {
        self.all.get(usize::from(nic))
    }

    pub(crate) fn is_active(&self, nic: NicId) -> bool {
        self.get(nic).is_some_and(|nic| nic.is_active())
    }

    fn sites(&self, picks: impl Fn(&dyn Nic) -> bool) -> Vec<(NicId, &Site)> {
        (0..).zip(&self.all).filter(|(_, nic)| picks(&***nic)).map(|(id, nic)| (id, nic.site())).collect()
    }

    /// The NICs to try for a link's frames, in turn. The best is first, and the peer then tries the same as we do.
    pub(crate) fn candidates(&self, path: Path, locality: Locality) -> Vec<NicId> {
        let active = self.sites(|nic| nic.paths().contains(path) && nic.is_active());
        let best = ranking(&active, locality).first().copied();
        let mut all = self.sites(|nic| nic.paths().contains(path));
        all.sort_by_key(|(_, site)| site.class());
        best.into_iter().chain(all.iter().map(|&(id, _)| id).filter(|_| all.len() > 1)).collect()
    }

    /// The NICs for memory in `place`, for a link whose frames go through `home`.
    pub(crate) fn order(&self, place: Place, home: NicId, locality: Locality) -> Order {
        let first = &self.all[usize::from(home)];
        let alike = self.sites(|nic| nic.paths() == first.paths() && nic.site().network == first.site().network);
        let gpu = if let Place::Device(gpu) = place { self.slot_of(gpu, first.site()) } else { None };
        match gpu {
            Some(gpu) => choice::for_gpu(&alike, &gpu, home),
            None => choice::for_host(&alike, locality, home),
        }
    }

    fn slot_of(&self, gpu: selvedge_domain::Device, beside: &Site) -> Option<Slot> {
        let mut gpus = lock(&self.gpus);
        if !gpus.iter().any(|(known, _)| *known == gpu) {
            gpus.push((gpu, gpu.pci_address().and_then(|address| beside.neighbour(&address))));
        }
        gpus.iter().find(|(known, _)| *known == gpu)?.1.clone()
    }

    /// What is readable when it is time to [`tend`](Self::tend) them.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.all.iter().filter_map(|nic| nic.events()).chain(self.pins.descriptor())
    }

    /// Reads events, and lets go of memory that its owner has freed.
    pub(crate) fn tend(&self) {
        self.all.iter().for_each(|nic| nic.read_events());
        self.pins.sweep();
    }
}
