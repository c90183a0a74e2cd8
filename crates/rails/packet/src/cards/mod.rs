//! The ports that a process has open. Its workers share them, so that memory is pinned once for all.

mod choice;
mod site;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use arrayvec::ArrayVec;
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths, Settings};
use selvedge_base::system::{PerProcess, lock};
use selvedge_domain::{Extent, Place, Rights};
use selvedge_wire::PORTS_MAX;

use crate::device::Device;
use crate::pins::Pins;
use crate::verbs;
pub(crate) use choice::{Seat, ranking};
pub use site::Site;
use site::Slot;

pub(crate) const PORT_DOWN: Error = Error::Device("the port is not active: check its cable and the subnet manager");

/// A card's number among those of its process. Hosts that are built alike number theirs alike.
pub(crate) type CardId = u16;
/// The cards for some memory, best first.
pub(crate) type Order = ArrayVec<CardId, PORTS_MAX>;

/// What a card may do with registered memory, besides reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Nothing more.
    Send,
    /// Write it.
    Fill,
    /// Let peers read it.
    PeerReads,
    /// Let peers write it.
    PeerFills,
    /// Let peers do both.
    PeerShares,
}

impl Access {
    pub(crate) fn granting(rights: Rights) -> Option<Self> {
        match (rights.contains(Rights::READ), rights.contains(Rights::WRITE)) {
            (true, true) => Some(Self::PeerShares),
            (true, false) => Some(Self::PeerReads),
            (false, true) => Some(Self::PeerFills),
            (false, false) => None,
        }
    }

    /// The kinds that will do for it. A key that a peer gets allows no more than was asked.
    pub(crate) fn served_by(self) -> &'static [Self] {
        use Access::*;
        match self {
            Send => &[Send, Fill, PeerReads, PeerFills, PeerShares],
            Fill => &[Fill, PeerFills, PeerShares],
            PeerReads => &[PeerReads],
            PeerFills => &[PeerFills],
            PeerShares => &[PeerShares],
        }
    }
}

/// Memory that a card may use until this is dropped.
pub struct Pinned {
    /// What the card calls the first byte.
    pub base: u64,
    /// The key for our own requests.
    pub local_key: u32,
    /// The key for a peer's.
    pub remote_key: u32,
    /// Whether writes to it may pass each other on their way to memory.
    pub is_relaxed: bool,
    /// Dropping it ends the registration.
    pub hold: Box<dyn Send + Sync>,
}

/// What a device is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Packets.
    Frames,
    /// Reads and writes. They have queues of their own, so that a refused key or a long copy holds no frame up.
    Copies,
}

/// An open port with its protection domain.
pub trait Card: Send + Sync {
    /// Its name, speed and place.
    fn site(&self) -> &Site;

    /// The paths that it serves.
    fn paths(&self) -> Paths;

    /// Whether the port is up, as of the last events that were read.
    fn is_active(&self) -> bool {
        true
    }

    /// What is readable while there are events.
    fn events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Takes note of what has happened to the port and its queues.
    fn read_events(&self) {}

    /// Pins memory of the host or of a GPU.
    ///
    /// # Safety
    /// The card must be made to touch the memory only while it is the caller's to read or write in that way.
    unsafe fn register(self: Arc<Self>, memory: Extent, access: Access) -> Result<Pinned>;

    /// Makes queues for one worker.
    fn open(self: Arc<Self>, path: Path, role: Role, settings: &Settings) -> Result<Box<dyn Device>>;
}

/// Some cards, and what is pinned for them.
pub struct Cards {
    pub(crate) pins: Pins,
    all: Vec<Arc<dyn Card>>,
    /// Where the GPUs lie that have been asked about.
    gpus: Mutex<Vec<(selvedge_domain::Device, Option<Slot>)>>,
}

impl Cards {
    /// Takes cards in the order of their names.
    pub fn new(all: Vec<Arc<dyn Card>>, settings: &Settings) -> Self {
        Self { pins: Pins::new(all.clone(), settings), all, gpus: Mutex::default() }
    }

    /// Those that the settings allow. They stay open while any worker has them.
    pub(crate) fn shared(settings: &Settings) -> Result<Arc<Self>> {
        type Open = Vec<(verbs::Wishes, Weak<Cards>)>;
        static OPEN: PerProcess<Mutex<Open>> = PerProcess::new();

        let (mut open, wishes) = (lock(OPEN.get()), verbs::Wishes::of(settings));
        open.retain(|(_, cards)| cards.strong_count() > 0);
        if let Some(cards) = open.iter().filter(|(known, _)| *known == wishes).find_map(|(_, cards)| cards.upgrade()) {
            return Ok(cards);
        }
        let cards = Arc::new(Self::new(verbs::cards(&wishes)?, settings));
        open.push((wishes, Arc::downgrade(&cards)));
        Ok(cards)
    }

    pub(crate) fn get(&self, card: CardId) -> Option<&Arc<dyn Card>> {
        self.all.get(usize::from(card))
    }

    pub(crate) fn is_active(&self, card: CardId) -> bool {
        self.get(card).is_some_and(|card| card.is_active())
    }

    fn sites(&self, picks: impl Fn(&dyn Card) -> bool) -> Vec<(CardId, &Site)> {
        (0..).zip(&self.all).filter(|(_, card)| picks(&***card)).map(|(id, card)| (id, card.site())).collect()
    }

    /// The cards to try for a link's frames, in turn. The best is first, and the peer then tries the same as we do.
    pub(crate) fn candidates(&self, path: Path, seat: Seat) -> Vec<CardId> {
        let active = self.sites(|card| card.paths().contains(path) && card.is_active());
        let best = ranking(&active, seat).first().copied();
        let mut all = self.sites(|card| card.paths().contains(path));
        all.sort_by_key(|(_, site)| site.class());
        best.into_iter().chain(all.iter().map(|&(id, _)| id).filter(|_| all.len() > 1)).collect()
    }

    /// The cards for memory in `place`, for a link whose frames go through `home`.
    pub(crate) fn order(&self, place: Place, home: CardId, seat: Seat) -> Order {
        let first = &self.all[usize::from(home)];
        let alike = self.sites(|card| card.paths() == first.paths() && card.site().network == first.site().network);
        let gpu = if let Place::Device(gpu) = place { self.slot_of(gpu, first.site()) } else { None };
        match gpu {
            Some(gpu) => choice::for_gpu(&alike, &gpu, home),
            None => choice::for_host(&alike, seat, home),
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
        self.all.iter().filter_map(|card| card.events()).chain(self.pins.descriptor())
    }

    /// Reads events, and lets go of memory that its owner has freed.
    pub(crate) fn tend(&self) {
        self.all.iter().for_each(|card| card.read_events());
        self.pins.sweep();
    }
}
