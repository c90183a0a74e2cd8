//! The links of all workers, and what lies between them.

use std::collections::BTreeMap;
use std::rc::Weak;

use fastrand::Rng;

use crate::channel::Channel;
use crate::coverage::{Coverage, Seen};
use crate::handshake::{Call, Commit};
use crate::link::{Key, Link, Open};
use crate::rail::{Rail, Wire};
use crate::scenario::{Dice, Temper};

pub struct Network {
    pub links: BTreeMap<Key, Link>,
    /// The wires that are not local.
    pub wires: Vec<Weak<Wire>>,
    pub commits: Vec<Commit>,
    /// By endpoint and peer.
    pub claims: BTreeMap<(usize, usize), Weak<()>>,
    /// The number of the last call or claim.
    pub serial: u64,
    /// Counts what may let a call succeed that was refused.
    pub changes: u64,
    /// That count at the last refusal, and how many there have been at it.
    pub refusals: (u64, usize),
    pub luck: Luck,
}

/// Decides what the links do.
pub struct Luck {
    pub temper: Temper,
    pub rng: Rng,
    /// Set when something is put off by chance, so that another try may do more.
    pub stirred: bool,
    pub coverage: Coverage,
}

impl Network {
    pub fn new(temper: Temper, rng: Rng) -> Self {
        let luck = Luck { temper, rng, stirred: false, coverage: Default::default() };
        Self {
            links: BTreeMap::new(),
            wires: Vec::new(),
            commits: Vec::new(),
            claims: BTreeMap::new(),
            serial: 0,
            changes: 0,
            refusals: (0, 0),
            luck,
        }
    }

    pub fn open(&mut self, key: Key) -> Option<&mut Open> {
        self.links.get_mut(&key)?.open()
    }

    pub fn rail(&mut self, key: Key) -> Option<&Rail> {
        self.open(key)?.rail.as_ref()
    }

    pub fn call(&mut self, key: Key) -> &mut Call {
        self.links.get_mut(&key).and_then(Link::call).expect("the link is calling")
    }

    /// Sends on what a worker's links hold. Returns whether anything happened.
    pub fn flush(&mut self, worker: usize) -> bool {
        self.links
            .range_mut((worker, 0)..(worker + 1, 0))
            .fold(false, |any, (_, link)| any | link.flush(&mut self.luck))
    }
}

impl Luck {
    pub fn puts_off(&mut self, chance: u8) -> bool {
        let puts_off = self.rng.percent(chance);
        self.stirred |= puts_off;
        puts_off
    }

    /// Whether a rail that has room takes nothing this time.
    pub fn balks(&mut self) -> bool {
        self.puts_off(self.temper.busy)
    }

    pub fn has_room(&mut self, channel: &Channel) -> bool {
        let room = channel.has_room(&self.temper) && !self.balks();
        if !room {
            self.coverage.note(Seen::BusyLink);
        }
        room
    }

    pub fn cuts_handshake(&mut self) -> bool {
        self.rng.percent(self.temper.handshake_cuts)
    }

    pub fn fails_copy(&mut self) -> bool {
        self.rng.percent(self.temper.direct_failures)
    }
}
