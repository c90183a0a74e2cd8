//! Starts, names, links, closes and kills endpoints, as a worker's owner and its transports would.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use selvedge_engine::Engine;
use selvedge_error::Error;
use selvedge_memory::Regions;
use selvedge_settings::Path;
use selvedge_wire::{Address, Incarnation, LinkId, PeerId, PeerInfo};

use crate::coverage::Seen;
use crate::matching::Matching;
use crate::network::{EndState, Link};
use crate::receives::fails_receives;
use crate::recorder::Recorder;
use crate::scenario::Dice;
use crate::world::{Endpoint, Life, Name, Worker, World};

/// Endpoints tell their peers of the first host. The second reaches them too, which only dialling it reveals.
const HOSTS: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

fn socket(host: usize, seat: usize) -> SocketAddr {
    (HOSTS[host], seat as u16).into()
}

impl World {
    /// Opens an endpoint, on a new worker or beside others.
    pub fn start(&mut self, seat: usize) {
        let shared = self.rng.index_where(&self.workers, |worker| worker.alive && worker.queues[1].is_some());
        let worker = shared.filter(|_| self.rng.percent(25)).unwrap_or_else(|| self.start_worker());
        let Worker { engine, queues, .. } = &mut self.workers[worker];
        let port = engine.open_port(&queues.map(Option::unwrap)).unwrap();
        let address = Address::full(Incarnation(self.rng.u64(..).into()), seat as u16, &[HOSTS[0].into()]);
        trace!(self, "endpoint {} starts in seat {seat} on worker {worker}", self.endpoints.len());
        self.endpoints.push(Endpoint { worker, port, seat, address, life: Life::Open });
    }

    fn start_worker(&mut self) -> usize {
        let regions = Arc::<Regions>::default();
        let mut engine = Engine::new(&self.scenario.settings(), regions.clone(), Recorder::default(), self.rng.u64(..));
        let queues = std::array::from_fn(|_| Some(engine.open_queue()));
        let matching = Matching::default();
        self.workers.push(Worker { engine, regions, alive: true, queues, matching, links_made: 0 });
        self.workers.len() - 1
    }

    pub fn restart(&mut self) {
        let seat = self.rng.usize(..self.scenario.endpoints);
        if self.occupant(seat).is_none() {
            self.note(Seen::Restart);
            self.start(seat);
            self.resolve();
        }
    }

    /// The endpoint that listens in a seat.
    pub fn occupant(&self, seat: usize) -> Option<usize> {
        self.endpoints.iter().position(|endpoint| endpoint.seat == seat && endpoint.life == Life::Open)
    }

    fn open_endpoint(&mut self) -> Option<usize> {
        self.rng.index_where(&self.endpoints, |endpoint| endpoint.life == Life::Open)
    }

    pub fn resolve(&mut self) {
        let Some(owner) = self.open_endpoint() else { return };
        let target = self.rng.usize(..self.endpoints.len());
        let Endpoint { seat, address, .. } = self.endpoints[target];
        let (address, only) = match self.rng.usize(..4) {
            host @ 0..2 => (Address::plain(socket(host, seat)), None),
            _ => (address, Some(target)),
        };
        let Endpoint { worker, port, .. } = self.endpoints[owner];
        let peer = self.workers[worker].engine.resolve(port, &address).unwrap();
        self.add_name(owner, peer, seat, only, false);
    }

    pub fn add_name(&mut self, owner: usize, peer: PeerId, seat: usize, only: Option<usize>, connection: bool) {
        trace!(self, "name {} of endpoint {owner} is {peer:?}: seat {seat}, endpoint {only:?}", self.names.len());
        self.names.push(Name {
            owner,
            peer,
            channel: peer.into(),
            ledger: Default::default(),
            seat,
            only,
            connection,
            released: false,
            last_arrived: [].into(),
            window: None,
        });
    }

    pub fn open_connection(&mut self) {
        let (Some(near), Some(far)) = (self.open_endpoint(), self.open_endpoint()) else { return };
        let first = self.network.join(near, far, true);
        for (end, owner, other) in [(first, near, far), (first + 1, far, near)] {
            let (Endpoint { worker, port, .. }, seat) = (self.endpoints[owner], self.endpoints[other].seat);
            let peer = self.workers[worker].engine.open_connection(port, socket(0, seat)).unwrap();
            self.network.links.insert((worker, peer.index), Link { end: Some(end), ..Link::default() });
            self.add_name(owner, peer, seat, Some(other), true);
        }
        self.note(Seen::Connection);
    }

    pub fn release(&mut self, name: usize) {
        let (worker, Name { peer, connection, .. }) = (self.worker_of(name), &self.names[name]);
        // The model follows mergers through the names that receives were posted with.
        let directed = |&receive: &usize| self.receives[receive].pattern.from == Some(*peer);
        if !connection && self.workers[worker].matching.posted.iter().any(directed) {
            return;
        }
        if self.has_own_channel(name) {
            return;
        }
        trace!(self, "name {name} is released");
        self.names[name].released = true;
        self.workers[worker].engine.release(self.names[name].peer);
    }

    /// Takes each step that the making or ending of a link waits for, with some chance. Returns whether any waits.
    pub fn advance_links(&mut self, chance: u8) -> bool {
        let mut any = false;
        for key @ (worker, link) in self.network.links.keys().copied().collect::<Vec<_>>() {
            let Some(&Link { end, hung_up, .. }) = self.network.links.get(&key) else { continue };
            if !hung_up && end.is_some() {
                continue;
            } else if !self.rng.percent(chance) {
                any = true;
            } else if hung_up {
                self.link_down(worker, link, Error::Cancelled);
                any = true;
            } else {
                any |= self.dial(worker, link);
            }
        }
        for end in 0..self.network.ends.len() {
            let pending = self.network.ends[end].state == EndState::Pending;
            any |= pending;
            if pending && self.rng.percent(chance) {
                self.bring_up(end);
            }
        }
        for endpoint in &mut self.endpoints {
            let engine = &mut self.workers[endpoint.worker].engine;
            if endpoint.life == Life::Closing && !engine.has_links(endpoint.port) {
                // Each loss has been reported on its own.
                _ = engine.end_close(endpoint.port);
                (endpoint.life, any) = (Life::Gone, true);
            }
        }
        any
    }

    /// The endpoint that a link belongs to.
    fn owner_of(&self, worker: usize, link: LinkId) -> usize {
        let (port, _) = self.workers[worker].engine.dial_target(link);
        let owns = |it: &Endpoint| it.worker == worker && it.port == port && it.life != Life::Gone;
        self.endpoints.iter().position(owns).expect("a link has a port")
    }

    /// The oldest end from one endpoint to another that is not down. An endpoint uses one at a time.
    fn end_between(&self, near: usize, far: usize) -> Option<usize> {
        let ends = &self.network.ends;
        ends.iter().position(|end| {
            (end.endpoint, ends[end.far].endpoint) == (near, far) && !end.connection && end.state != EndState::Down
        })
    }

    /// Returns false if the dialling must wait until a closing link has ended.
    fn dial(&mut self, worker: usize, link: LinkId) -> bool {
        let (near, (_, address)) = (self.owner_of(worker, link), self.workers[worker].engine.dial_target(link));
        let answers = |&far: &usize| address.is_plain() || address.identity() == self.endpoints[far].address.identity();
        let Some(far) = self.occupant(address.port().into()).filter(answers) else {
            self.link_down(worker, link, Error::Unreachable("nobody listens"));
            return true;
        };
        trace!(self, "worker {worker} link {link} reaches endpoint {far}");
        let end = self.end_between(near, far).unwrap_or_else(|| self.network.join(near, far, false));
        if self.network.ends[end].state != EndState::Pending {
            let identity = self.endpoints[far].address.identity().unwrap();
            let merged = self.workers[worker].engine.found_linked(link, identity);
            self.after_merging(worker);
            return merged;
        } else if self.dialler_of(end).is_none() {
            self.network.links.get_mut(&(worker, link)).unwrap().end = Some(end);
        }
        true
    }

    fn dialler_of(&self, end: usize) -> Option<LinkId> {
        self.network.links.iter().find(|(_, link)| link.end == Some(end)).map(|(&(_, link), _)| link)
    }

    fn bring_up(&mut self, end: usize) {
        let ends = &self.network.ends;
        let (near, far, connection) = (ends[end].endpoint, ends[ends[end].far].endpoint, ends[end].connection);
        if !connection && self.end_between(near, far) != Some(end) {
            return;
        }
        let (Endpoint { worker, port, life, .. }, dialled) = (self.endpoints[near], self.dialler_of(end));
        let Endpoint { seat, address, .. } = self.endpoints[far];
        let ends = (socket(0, self.endpoints[near].seat), socket(0, seat));
        let info = PeerInfo {
            address: address.public(),
            aliases: vec![ends.1],
            candidates: vec![ends.1],
            ends,
            pid: None,
            path: Path::Tcp,
        };
        let engine = &mut self.workers[worker].engine;
        let link = match dialled {
            Some(link) if connection => link,
            None if life != Life::Open => return self.network.shut(end),
            _ => engine.admit(port, &info, dialled).unwrap(),
        };
        engine.link_up(link, info, self.scenario.limits, &[]);
        trace!(self, "worker {worker} link {link} is up to endpoint {far}, dialled as {dialled:?}");
        let before = self.network.links.get(&(worker, link)).copied();
        if dialled.is_none() && before.is_some() {
            self.note(Seen::SimultaneousConnect);
        }
        let leaving = life != Life::Open || before.is_some_and(|link| link.leaving);
        self.network.links.insert((worker, link), Link { end: Some(end), leaving, hung_up: false });
        self.network.ends[end].state = EndState::Up(link);
        self.workers[worker].links_made += 1;
        self.after_merging(worker);
    }

    /// Stops dialling for peers that turned out to be others, and lets their receives match.
    fn after_merging(&mut self, worker: usize) {
        let (engine, before) = (&self.workers[worker].engine, self.network.links.len());
        self.network.links.retain(|&(owner, link), _| owner != worker || engine.is_linked(link));
        if self.network.links.len() < before {
            self.note(Seen::Merge);
        }

        self.match_again(worker);
        self.check_events(worker);
    }

    pub fn link_down(&mut self, worker: usize, link: LinkId, error: Error) {
        trace!(self, "worker {worker} link {link} is down: {error}");
        let (near, (_, far)) = (self.owner_of(worker, link), self.workers[worker].engine.dial_target(link));
        if !matches!(error, Error::Cancelled) {
            self.lossy.insert((self.endpoints[near].seat, far.port().into()));
        }
        if let Some(end) = self.network.links.remove(&(worker, link)).and_then(|link| link.end) {
            self.network.shut(end);
        }
        let fails = fails_receives(error) && !self.workers[worker].engine.is_leaving(link);
        let directed = if fails { self.directed_at(worker, link) } else { Vec::new() };
        self.workers[worker].engine.link_down(link, error, &[]);
        for number in directed {
            // A successor on the same socket address takes them over.
            let now = self.receives[number].pattern.from.and_then(|from| self.workers[worker].engine.link_of(from));
            if now.is_none_or(|now| now == link) {
                self.fail_receive(number, error);
            }
        }
        self.forget_incomplete(worker, link);
        self.forget_lost(worker, Some(link));
        self.after_merging(worker);
    }

    pub fn disconnect(&mut self, name: usize) {
        trace!(self, "name {name} disconnects");
        let (worker, peer, (near, far)) = (self.worker_of(name), self.names[name].peer, self.seats_of(name));
        self.note(Seen::Disconnect);
        self.lossy.insert((far, near));
        self.left.insert((near, far));
        let link = self.workers[worker].engine.link_of(peer).expect("a retained peer is known");
        self.leave(worker, link);
        let (engine, mut out) = self.engine(worker);
        engine.disconnect(&mut out, peer);
        self.check_events(worker);
    }

    fn leave(&mut self, worker: usize, link: LinkId) {
        if let Some(found) = self.network.links.get_mut(&(worker, link)) {
            found.leaving = true;
            self.forget_incomplete(worker, link);
        }
    }

    fn links_of(&self, endpoint: usize) -> Vec<LinkId> {
        let worker = self.endpoints[endpoint].worker;
        let links = self.network.links.keys().filter(|&&(owner, _)| owner == worker).map(|&(_, link)| link);
        links.filter(|&link| self.owner_of(worker, link) == endpoint).collect()
    }

    pub fn close_port(&mut self, endpoint: usize) {
        trace!(self, "endpoint {endpoint} closes");
        let Endpoint { worker, port, seat, .. } = self.endpoints[endpoint];
        self.note(Seen::PortClosed);
        self.endpoints[endpoint].life = Life::Closing;
        self.lossy.extend((0..self.scenario.endpoints).map(|other| (other, seat)));
        self.left.extend((0..self.scenario.endpoints).map(|other| (seat, other)));
        self.links_of(endpoint).into_iter().for_each(|link| self.leave(worker, link));
        self.forget_messages_for(endpoint);
        let (engine, mut out) = self.engine(worker);
        engine.begin_close(&mut out, port);
        self.check_events(worker);
    }

    pub fn give_up_closing(&mut self, endpoint: usize) {
        let worker = self.endpoints[endpoint].worker;
        while let Some(&link) = self.links_of(endpoint).first() {
            self.link_down(worker, link, Error::TimedOut);
        }
    }

    /// Breaks a link whose endpoints live on.
    pub fn cut(&mut self) {
        let Some(near) = self.rng.index_where(&self.network.ends, |end| end.state != EndState::Down) else { return };
        trace!(self, "end {near} is cut");
        self.note(Seen::Cut);
        let far = self.network.ends[near].far;
        let [near, far] = [near, far].map(|end| {
            let end = &mut self.network.ends[end];
            end.broken = true;
            end.outgoing.lose_tail(&mut self.rng);
            self.endpoints[end.endpoint].seat
        });
        self.lossy.extend([(near, far), (far, near)]);
    }

    pub fn kill(&mut self, worker: usize) {
        trace!(self, "worker {worker} dies");
        self.note(Seen::Death);
        self.workers[worker].alive = false;
        self.network.links.retain(|&(owner, _), _| owner != worker);
        for endpoint in self.endpoints.iter_mut().filter(|endpoint| endpoint.worker == worker) {
            endpoint.life = Life::Gone;
            let seat = endpoint.seat;
            self.lossy.extend((0..self.scenario.endpoints).flat_map(|other| [(other, seat), (seat, other)]));
        }
        for end in 0..self.network.ends.len() {
            if self.endpoints[self.network.ends[end].endpoint].worker == worker {
                self.network.shut(end);
                // Shared memory outlives a process. Its socket's buffer may not.
                if !self.scenario.limits.local {
                    self.network.ends[end].outgoing.lose_tail(&mut self.rng);
                }
            }
        }
    }
}
