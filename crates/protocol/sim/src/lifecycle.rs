//! Starts, names, closes and kills endpoints, as a worker's owner would.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use selvedge_base::error::Error;
use selvedge_domain::Domain;
use selvedge_engine::Engine;
use selvedge_wire::{Address, Incarnation, PeerId};

use crate::coverage::Seen;
use crate::link::{Key, Link};
use crate::recorder::Recorder;
use crate::scenario::Dice;
use crate::world::{Endpoint, Life, Name, Worker, World};

/// Endpoints tell their peers of the first host. The second reaches them too, which only dialling it reveals.
const HOSTS: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

pub fn socket(host: usize, slot: usize) -> SocketAddr {
    (HOSTS[host], slot as u16).into()
}

impl World {
    /// Opens an endpoint, on a new worker or beside others.
    pub fn start(&mut self, slot: usize) {
        let shared = self.rng.index_where(&self.workers, |worker| worker.alive && worker.queues[1].is_some());
        let worker = shared.filter(|_| self.rng.percent(25)).unwrap_or_else(|| self.start_worker());
        let Worker { engine, queues, .. } = &mut self.workers[worker];
        let port = engine.open_port(&queues.map(Option::unwrap)).unwrap();
        let address = Address::full(Incarnation(self.rng.u64(..).into()), slot as u16, &[HOSTS[0].into()]);
        trace!(self, "endpoint {} starts in slot {slot} on worker {worker}", self.endpoints.len());
        self.endpoints.push(Endpoint { worker, port, slot, address, life: Life::Open });
    }

    fn start_worker(&mut self) -> usize {
        let regions = Arc::<Domain>::default();
        let (settings, seed) = (self.scenario.settings(), self.rng.u64(..));
        // SAFETY: the world ends a worker's links with its engine, and tells it of each region that closes.
        let mut engine = unsafe { Engine::new(&settings, regions.clone(), Recorder::default(), seed) };
        let queues = std::array::from_fn(|_| Some(engine.open_queue()));
        self.workers.push(Worker {
            engine,
            regions,
            alive: true,
            stopped: false,
            was_called: false,
            mail: Default::default(),
            queues,
            matching: Default::default(),
            links_made: 0,
        });
        self.workers.len() - 1
    }

    pub fn restart(&mut self) {
        let slot = self.rng.usize(..self.scenario.endpoints);
        if self.occupant(slot).is_none() {
            self.note(Seen::Restart);
            self.start(slot);
            self.resolve();
        }
    }

    /// The endpoint that listens in an address slot.
    pub fn occupant(&self, slot: usize) -> Option<usize> {
        self.endpoints.iter().position(|endpoint| endpoint.slot == slot && endpoint.life == Life::Open)
    }

    pub fn resolve(&mut self) {
        let Some(owner) = self.some_endpoint(Life::Open) else { return };
        let target = self.rng.usize(..self.endpoints.len());
        let Endpoint { slot, address, .. } = self.endpoints[target];
        let (address, only) = match self.rng.usize(..4) {
            host @ 0..2 => (Address::plain(socket(host, slot)), None),
            _ => (address, Some(target)),
        };
        let Endpoint { worker, port, .. } = self.endpoints[owner];
        let peer = self.workers[worker].engine.resolve(port, &address).unwrap();
        self.add_name(owner, peer, slot, only, false);
    }

    pub fn add_name(&mut self, owner: usize, peer: PeerId, slot: usize, only: Option<usize>, connection: bool) {
        trace!(self, "name {} of endpoint {owner} is {peer:?}: slot {slot}, endpoint {only:?}", self.names.len());
        self.names.push(Name {
            owner,
            peer,
            channel: peer.into(),
            flush_record: Default::default(),
            slot,
            only,
            connection,
            released: false,
            last_arrived: [].into(),
            window: None,
        });
    }

    pub fn open_connection(&mut self) {
        let (Some(near), Some(far)) = (self.some_endpoint(Life::Open), self.some_endpoint(Life::Open)) else { return };
        let ends = [(near, far), (far, near)].map(|(owner, other)| {
            let (Endpoint { worker, port, .. }, slot) = (self.endpoints[owner], self.endpoints[other].slot);
            let peer = self.workers[worker].engine.open_connection(port, socket(0, slot)).unwrap();
            self.add_name(owner, peer, slot, Some(other), true);
            (owner, peer.index)
        });
        self.connect(ends);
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
        self.check_events(worker);
    }

    pub fn watch(&mut self, name: usize) {
        let worker = self.worker_of(name);
        self.workers[worker].engine.watch(self.names[name].peer);
    }

    /// Forgets the closing ports that have no link left. Returns whether there were any.
    pub fn end_closes(&mut self) -> bool {
        let mut any = false;
        for (number, endpoint) in self.endpoints.iter_mut().enumerate() {
            let Worker { engine, stopped, .. } = &mut self.workers[endpoint.worker];
            if endpoint.life == Life::Closing && !*stopped && !engine.has_links(endpoint.port) {
                // Each loss has been reported on its own.
                _ = engine.end_close(endpoint.port);
                self.network.links.retain(|_, link| !matches!(link, Link::Dialling(it) if it.endpoint == number));
                (endpoint.life, any) = (Life::Gone, true);
                self.network.changes += 1;
            }
        }
        any
    }

    /// The endpoint that a link belongs to.
    pub fn owner_of(&self, (worker, link): Key) -> usize {
        let (port, _) = self.workers[worker].engine.dial_target(link);
        let owns = |it: &Endpoint| it.worker == worker && it.port == port && it.life != Life::Gone;
        self.endpoints.iter().position(owns).expect("a link has a port")
    }

    pub fn disconnect(&mut self, name: usize) {
        trace!(self, "name {name} disconnects");
        let (worker, peer, (near, far)) = (self.worker_of(name), self.names[name].peer, self.slots_of(name));
        self.note(Seen::Disconnect);
        self.lossy.insert((far, near));
        self.left.insert((near, far));
        let link = self.workers[worker].engine.link_of(peer).expect("a retained peer is known");
        self.forget_incomplete(worker, link);
        let (engine, mut out) = self.engine(worker);
        engine.disconnect(&mut out, peer);
        self.check_events(worker);
    }

    pub fn close_port(&mut self, endpoint: usize) {
        trace!(self, "endpoint {endpoint} closes");
        let Endpoint { worker, port, slot, .. } = self.endpoints[endpoint];
        self.note(Seen::PortClosed);
        self.endpoints[endpoint].life = Life::Closing;
        self.lossy.extend((0..self.scenario.endpoints).map(|other| (other, slot)));
        self.left.extend((0..self.scenario.endpoints).map(|other| (slot, other)));
        self.forget_messages_for(endpoint);
        let (engine, mut out) = self.engine(worker);
        engine.begin_close(&mut out, port);
        self.check_events(worker);
    }

    pub fn give_up_closing(&mut self, endpoint: usize) {
        let Endpoint { worker, port, .. } = self.endpoints[endpoint];
        for link in self.workers[worker].engine.links_of(port) {
            self.lossy.insert(self.slots_on((worker, link)));
            self.network.links.remove(&(worker, link));
            self.link_down((worker, link), Error::Cancelled);
        }
        self.network.changes += 1;
    }

    pub fn kill(&mut self, worker: usize) {
        trace!(self, "worker {worker} dies");
        self.note(Seen::Death);
        self.workers[worker].alive = false;
        self.workers[worker].mail.clear();
        self.network.changes += 1;
        self.network.links.retain(|&(owner, _), _| owner != worker);
        for endpoint in self.endpoints.iter_mut().filter(|endpoint| endpoint.worker == worker) {
            endpoint.life = Life::Gone;
            let slot = endpoint.slot;
            self.lossy.extend((0..self.scenario.endpoints).flat_map(|other| [(other, slot), (slot, other)]));
        }
    }
}
