//! What befalls rails, processes and clocks. Only a peer that is given up may fail any work.

use std::rc::{Rc, Weak};
use std::time::Duration;

use selvedge_base::error::Error;
use selvedge_base::settings::Path;

use crate::coverage::Seen;
use crate::link::{Key, Link, Phase};
use crate::rail::{Rail, Wire};
use crate::scenario::Dice;
use crate::world::World;

impl World {
    fn wires(&self) -> Vec<Rc<Wire>> {
        self.network.wires.iter().filter_map(Weak::upgrade).collect()
    }

    fn some_wire(&mut self) -> Option<Rc<Wire>> {
        let wires = self.wires();
        self.rng.choice(wires).filter(|wire| !wire.broken.get())
    }

    /// One of the links of running workers that `wanted` accepts.
    pub fn some_link(&mut self, wanted: impl Fn(&Link) -> bool) -> Option<Key> {
        let links = self.network.links.iter().filter(|(key, link)| !self.workers[key.0].stopped && wanted(link));
        let at = self.rng.choice(0..links.clone().count())?;
        links.map(|(&key, _)| key).nth(at)
    }

    pub fn break_rail(&mut self) {
        let Some(wire) = self.some_wire() else { return };
        let unaware = [self.rng.percent(30), self.rng.percent(30)];
        trace!(self, "a rail breaks, unaware: {unaware:?}");
        self.note(if unaware[0] == unaware[1] { Seen::RailBroken } else { Seen::BrokenAtOneEnd });
        wire.cut(unaware);
    }

    /// Makes a rail stall, or lets those that do go on.
    pub fn stall(&mut self) {
        if self.rng.percent(65) {
            for wire in self.wires() {
                wire.stalled.set(false);
            }
        } else if let Some(wire) = self.some_wire() {
            self.note(Seen::Stall);
            wire.stalled.set(true);
        }
    }

    /// Drops a rail that has been silent for too long, or has left its NIC.
    pub fn abandon_rail(&mut self) {
        let is_spent = |rail: &Rail| rail.wire.stalled.get() || rail.is_dead() || rail.near().direct.halted;
        let is_silent = |link: &Link| match link {
            Link::Open(open) => open.network_rail().is_some_and(is_spent),
            _ => false,
        };
        if let Some(key) = self.some_link(is_silent) {
            self.note(Seen::Silence);
            self.network.rail(key).expect("it is silent").wire.cut([true; 2]);
            while self.network.rail(key).is_some_and(|rail| rail.is_ready()) {
                self.network.rail(key).expect("it is ready").wire.stalled.set(false);
                self.deliver(key, 1);
            }
            if self.network.rail(key).is_some_and(|rail| rail.is_dead() && !rail.wire.is_local()) {
                self.lose_rail(key);
            }
        }
    }

    /// Stops a worker's process, or lets those that are stopped go on.
    pub fn stop(&mut self) {
        if self.rng.percent(65) {
            for worker in &mut self.workers {
                worker.stopped = false;
            }
        } else if let Some(worker) = self.rng.index_where(&self.workers, |worker| worker.alive) {
            trace!(self, "worker {worker} is stopped");
            self.note(Seen::Stop);
            self.workers[worker].stopped = true;
        }
    }

    pub fn park(&mut self) {
        let can_park = |link: &Link| match link {
            Link::Open(open) => open.rail.as_ref().is_some_and(|rail| rail.wire.path != Path::Loopback),
            _ => false,
        };
        let Some(key) = self.some_link(can_park) else { return };
        let (engine, mut out) = self.engine(key.0);
        if engine.park(&mut out, key.1) {
            trace!(self, "link {key:?} asks to park");
            if self.workers[key.0].engine.depends_on()(key.1) {
                self.note(Seen::ParkedWithWork);
            }
        }
    }

    /// Calls the peer of a parked link, as is done now and then.
    pub fn probe(&mut self) {
        if let Some(open) = self.some_link(Link::is_parked).and_then(|key| self.network.open(key)) {
            open.wake();
        }
    }

    /// Lets the time-out of a call pass, or that of an outage which the peer sleeps through.
    pub fn give_up(&mut self) {
        let outage = self.rng.percent(20);
        let is_calling = |link: &Link| match link {
            Link::Open(open) => matches!(open.phase, Phase::Resuming(_)) || outage && open.network_rail().is_some(),
            _ => matches!(link, Link::Dialling(_)),
        };
        let Some(key) = self.some_link(is_calling).filter(|key| self.workers[key.0].engine.is_linked(key.1)) else {
            return;
        };
        trace!(self, "link {key:?} gives up");
        self.note(Seen::GivenUp);
        self.network.rail(key).inspect(|rail| rail.wire.cut([true; 2]));
        let (near, far) = self.slots_on(key);
        self.lossy.extend([(near, far), (far, near)]);
        let connection = self.names.iter().any(|name| {
            let worker = self.endpoints[name.owner].worker;
            name.connection && worker == key.0 && self.workers[worker].engine.link_of(name.peer) == Some(key.1)
        });
        self.end_link(key, Error::NetworkSilent, connection);
    }

    /// Moves the clock on by anything from an instant to days.
    pub fn jump_clock(&mut self) {
        let jump = Duration::from_millis(1 << self.rng.u32(..30));
        trace!(self, "the clock jumps by {jump:?}");
        self.note(Seen::ClockJump);
        for link in self.network.links.values_mut() {
            if let Link::Lost { may_redial } = link {
                *may_redial |= jump >= Duration::from_secs(1);
            }
        }
        self.pass_time(jump);
    }

    pub fn end_faults(&mut self) {
        for worker in &mut self.workers {
            worker.stopped = false;
        }
        for wire in self.wires() {
            wire.stalled.set(false);
        }
        let temper = &mut self.network.luck.temper;
        (temper.handshake_cuts, temper.resets) = (0, 0);
    }

    /// Lets kernels notice broken rails, and parked links lost peers. Returns whether there were any.
    ///
    /// No other parked link is called, since that would hide a wake-up that was missed.
    pub fn keep_alive(&mut self) -> bool {
        let noticed = self.wires().iter().fold(false, |any, wire| any | wire.keep_alive());
        let is_doubtful = |&(&key, link): &(&Key, &Link)| link.is_parked() && self.are_disturbed(self.slots_on(key));
        let doubtful: Vec<_> = self.network.links.iter().filter(is_doubtful).map(|(&key, _)| key).collect();
        for &key in &doubtful {
            self.network.open(key).expect("it is parked").wake();
        }
        noticed || !doubtful.is_empty()
    }
}
