//! A link's lanes. Each end opens those that its own transfers need, by messages among the link's frames.

use std::time::Instant;

use arrayvec::ArrayVec;
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_domain::Place;
use selvedge_wire::{Keys, LinkId, PORTS_MAX};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::lane::{Lane, State};
use super::queues::{CopyQueues, End};
use crate::device::Contact;
use crate::memory::NicId;
use crate::nics::{Locality, Order};
use crate::table::Table;

const LANES_MAX: usize = 64;
/// A striped transfer gives a lane no more while it has this much, so that unequal lanes end together.
const LANE_BYTES: usize = 1 << 20;

const OPEN: u8 = 1;
const ACCEPT: u8 = 2;
const DECLINE: u8 = 3;

/// What the two ends say about a lane.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Control {
    kind: u8,
    /// The opener's number for it. Opening it again replaces the other end.
    lane: u8,
    /// The NIC of the end that is asked.
    nic: NicId,
    serial: u32,
    contact: Contact,
}

/// What a link's frames go through.
#[derive(Clone, Copy)]
pub struct Home {
    pub path: Path,
    pub ours: NicId,
    pub theirs: NicId,
    /// The longest read and write that both ends can make, or zero.
    pub read: usize,
    pub write: usize,
}

/// The lanes that may carry some memory, best first.
pub type Route = ArrayVec<usize, PORTS_MAX>;

pub enum Choice {
    Lane(usize),
    Wait,
    /// None works.
    Nothing,
}

pub struct Lanes {
    link: LinkId,
    pub home: Home,
    locality: Locality,
    pub all: Vec<Lane>,
    /// Our ends of the peer's lanes, by its numbers.
    targets: Table<End>,
    orders: Vec<(Place, Order)>,
    /// What the peer is to be told.
    pub untold: Vec<Control>,
}

impl Lanes {
    pub fn new(link: LinkId, home: Home, locality: Locality) -> Self {
        let all = vec![Lane::new(home.ours, home.theirs)];
        Self { link, home, locality, all, targets: Table::default(), orders: Vec::new(), untold: Vec::new() }
    }

    /// Our NICs that are up, for memory in `place`.
    pub fn nics_for(&mut self, queues: &CopyQueues, place: Place) -> Order {
        let known = self.orders.iter().position(|(known, _)| *known == place).unwrap_or_else(|| {
            self.orders.push((place, queues.nics.order(place, self.home.ours, self.locality)));
            self.orders.len() - 1
        });
        self.orders[known].1.iter().copied().filter(|&nic| queues.nics.is_active(nic)).collect()
    }

    /// Pairs our NICs with the ports of `keys`: the link's own two, then those of one number, and then the rest.
    pub fn route(&mut self, queues: &CopyQueues, place: Place, keys: &Keys) -> Route {
        let (mut ours, mut theirs) =
            (self.nics_for(queues, place), keys.all().iter().map(|key| key.port).collect::<Order>());
        let home = (self.home.ours, self.home.theirs);
        let rules: [&dyn Fn((NicId, NicId)) -> bool; 3] = [&|pair| pair == home, &|(a, b)| a == b, &|_| true];
        let mut route = Route::new();
        for matches in rules {
            ours.retain(|&mut nic| {
                let Some(at) = theirs.iter().position(|&port| matches((nic, port))) else { return true };
                route.extend(self.lane(nic, theirs.remove(at)));
                false
            });
        }
        route
    }

    fn lane(&mut self, ours: NicId, theirs: NicId) -> Option<usize> {
        self.all.iter().position(|lane| (lane.ours, lane.theirs) == (ours, theirs)).or_else(|| {
            (self.all.len() < LANES_MAX).then(|| {
                self.all.push(Lane::new(ours, theirs));
                self.all.len() - 1
            })
        })
    }

    /// The lane for the next piece: the first that is up, or with `stripes` the least loaded. It opens those it needs.
    pub fn choose(&mut self, queues: &mut CopyQueues, route: &Route, stripes: bool) -> Choice {
        let (mut best, mut any) = (None::<usize>, false);
        for &index in route {
            if stripes || !any {
                self.open_if_due(queues, index);
            }
            let lane = &self.all[index];
            any |= !matches!(lane.state, State::Closed(_));
            let is_lighter = lane.bytes < best.map_or(LANE_BYTES, |best| self.all[best].bytes);
            if !stripes && matches!(lane.state, State::Up(_)) {
                return if lane.has_room(queues) { Choice::Lane(index) } else { Choice::Wait };
            } else if is_lighter && lane.has_room(queues) {
                best = Some(index);
            }
        }
        best.map_or(if any { Choice::Wait } else { Choice::Nothing }, Choice::Lane)
    }

    pub fn open_if_due(&mut self, queues: &mut CopyQueues, index: usize) {
        let lane = &mut self.all[index];
        if !matches!(lane.state, State::Closed(from) if from.is_none_or(|from| from <= Instant::now())) {
            return;
        }
        match queues.open(lane.ours, self.home.path, (self.link, Some(index))) {
            Ok((end, contact)) => {
                (lane.state, lane.serial) = (State::Opening(end), lane.serial.wrapping_add(1));
                self.untold.push(Control {
                    kind: OPEN,
                    lane: index as u8,
                    nic: lane.theirs,
                    serial: lane.serial,
                    contact,
                });
            }
            Err(error) => {
                warn(error);
                lane.close(queues, true);
            }
        }
    }

    pub fn handle_control(&mut self, queues: &mut CopyQueues, control: Control) -> Result<()> {
        let index = usize::from(control.lane);
        if index >= LANES_MAX || !matches!(control.kind, OPEN | ACCEPT | DECLINE) {
            return Err(Error::Malformed("a message about a lane makes no sense"));
        } else if control.kind == OPEN {
            let answer = self.accept(queues, &control).inspect_err(|&error| warn(error));
            let kind = if answer.is_ok() { ACCEPT } else { DECLINE };
            self.untold.push(Control { kind, contact: answer.unwrap_or_default(), ..control });
            return Ok(());
        }
        let Some(lane) = self.all.get_mut(index).filter(|lane| lane.serial == control.serial) else { return Ok(()) };
        let State::Opening(end) = lane.state else { return Ok(()) };
        let nic_queues = queues.get(end.nic);
        // The link's frames have proved its own pair of NICs.
        let probes = nic_queues.abilities.is_connected && (index > 0 || lane.failures > 0);
        let accepted = if control.kind == ACCEPT { Ok(()) } else { Err(Error::Busy) };
        let connected = accepted.and_then(|()| nic_queues.device.connect(end.index, &control.contact));
        match connected.and_then(|()| if probes { nic_queues.device.probe(end.index) } else { Ok(()) }) {
            Ok(()) => lane.state = if probes { State::Probing(end) } else { State::Up(end) },
            Err(error) => {
                warn(error);
                lane.close(queues, true);
            }
        }
        Ok(())
    }

    fn accept(&mut self, queues: &mut CopyQueues, control: &Control) -> Result<Contact> {
        if let Some(end) = self.targets.remove(control.lane.into()) {
            queues.close(end);
        }
        let (end, contact) = queues.open(control.nic, self.home.path, (self.link, None))?;
        self.targets.insert(control.lane.into(), end);
        queues.get(end.nic).device.connect(end.index, &control.contact).map(|()| contact)
    }

    /// Whether either end has opened any.
    pub fn are_used(&self) -> bool {
        self.targets.bound() > 0 || self.all.iter().any(|lane| lane.serial > 0)
    }

    pub fn close_targets(&mut self, queues: &mut CopyQueues) {
        self.targets.drain().for_each(|end| queues.close(end));
    }
}

fn warn(error: Error) {
    if error != Error::Busy {
        selvedge_base::fault!("a NIC cannot make reads and writes for now: {error}");
    }
}
