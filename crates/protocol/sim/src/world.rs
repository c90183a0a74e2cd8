//! The workers and endpoints of one run, and its random steps.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use selvedge_base::error::Error;
use selvedge_domain::Domain;
use selvedge_engine::{BYTE_FLOOR, ChannelId, Engine, FRAME_WINDOW_MAX, QueueId};
use selvedge_wire::{Address, PeerId, PortId};

use crate::coverage::{Coverage, Seen};
use crate::flushes::{Flush, FlushRecord};
use crate::handshake::Mail;
use crate::link::Link;
use crate::matching::Matching;
use crate::memory::Arena;
use crate::messages::Message;
use crate::network::Network;
use crate::outbox::Out;
use crate::receives::Receive;
use crate::recorder::{Event, Recorder, Token};
use crate::remote::{Request, Window};
use crate::scenario::{Action, Dice, Scenario};

/// The queues of a worker. Each of its ports has them as its contexts.
pub const QUEUES: usize = 2;

pub struct Worker {
    pub engine: Engine<Recorder>,
    pub regions: Arc<Domain>,
    pub alive: bool,
    pub stopped: bool,
    /// Whether its engine has been called since its invariants were checked.
    pub was_called: bool,
    /// What its handshakes have to tell it.
    pub mail: VecDeque<Mail>,
    pub queues: [Option<QueueId>; QUEUES],
    pub matching: Matching,
    /// The links that it has had. Each may overdraw the budgets by one window.
    pub links_made: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Open,
    Closing,
    Gone,
}

/// One port. When it is gone, another may take its address slot, which stands for its socket addresses.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub worker: usize,
    pub port: PortId,
    pub slot: usize,
    pub address: Address,
    pub life: Life,
}

/// What one endpoint calls another. It may have several names for it.
pub struct Name {
    pub owner: usize,
    pub peer: PeerId,
    /// The peer's first channel, or one of the name's own.
    pub channel: ChannelId,
    pub flush_record: FlushRecord,
    pub slot: usize,
    /// The one endpoint that it can stand for, unless it is a plain address.
    pub only: Option<usize>,
    pub connection: bool,
    pub released: bool,
    /// The last message that arrived under it, by endpoint.
    pub last_arrived: BTreeMap<usize, usize>,
    pub window: Option<usize>,
}

pub struct World {
    pub traced: bool,
    pub rng: Rng,
    pub now: Duration,
    pub scenario: Scenario,
    pub network: Network,
    pub workers: Vec<Worker>,
    pub endpoints: Vec<Endpoint>,
    pub names: Vec<Name>,
    pub messages: Vec<Message>,
    pub receives: Vec<Receive>,
    pub requests: Vec<Request>,
    pub flushes: Vec<Flush>,
    pub windows: Vec<Window>,
    /// Pairs of address slots, from sender to receiver, between which even completed work may have been lost.
    pub lossy: BTreeSet<(usize, usize)>,
    /// Pairs between which something was refused that asked for no answer.
    pub refused: BTreeSet<(usize, usize)>,
    /// Pairs of address slots of which the first has taken leave of the second.
    pub left: BTreeSet<(usize, usize)>,
    /// It comes after the workers, so that it is dropped after them.
    pub arena: Arena,
}

impl World {
    pub fn new(seed: u64, traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut rng);
        let network = Network::new(scenario.temper, rng.fork());
        Self {
            traced,
            rng,
            now: Duration::ZERO,
            scenario,
            network,
            workers: Vec::new(),
            endpoints: Vec::new(),
            names: Vec::new(),
            messages: Vec::new(),
            receives: Vec::new(),
            requests: Vec::new(),
            flushes: Vec::new(),
            left: BTreeSet::new(),
            windows: Vec::new(),
            lossy: BTreeSet::new(),
            refused: BTreeSet::new(),
            arena: Arena::default(),
        }
    }

    pub fn run(mut self) -> Coverage {
        trace!(self, "{:#?}", self.scenario);
        for slot in 0..self.scenario.endpoints {
            self.start(slot);
        }
        for _ in 0..self.scenario.endpoints {
            self.resolve();
        }
        for step in 0..self.scenario.steps {
            self.step();
            self.check_invariants();
            if step % 32 == 0 {
                self.check_budgets();
            }
        }
        self.end();
        self.network.luck.coverage
    }

    fn step(&mut self) {
        match self.scenario.action(&mut self.rng) {
            Action::Deliver => self.deliver_some(),
            Action::Progress => self.on_worker(|world, worker| _ = world.progress(worker)),
            Action::Connect => _ = self.advance_calls(50) | self.end_closes(),
            Action::Send => self.on_name(|world, name| world.send(name, false)),
            Action::SendActive => self.on_name(|world, name| world.send(name, true)),
            Action::Flood => self.on_name(Self::flood),
            Action::Receive => self.on_worker(|world, worker| world.receive(worker, false)),
            Action::ReceiveMany => self.on_worker(|world, worker| world.receive(worker, true)),
            Action::Peek => self.on_worker(Self::peek),
            Action::TakeClaimed => self.on_worker(|world, worker| _ = world.take_claimed(worker)),
            Action::Cancel => self.on_worker(Self::cancel),
            Action::Handle => self.on_worker(|world, worker| _ = world.handle_active(worker)),
            Action::ReadNotices => self.on_worker(|world, worker| _ = world.read_notices(worker)),
            Action::Write => self.on_name(|world, name| world.in_a_run(name, Self::write)),
            Action::Read => self.on_name(|world, name| world.in_a_run(name, Self::read)),
            Action::Atomic => self.on_name(Self::atomic),
            Action::Flush => self.on_name(Self::flush),
            Action::Fence => self.on_name(Self::fence),
            Action::OpenChannel => self.on_name(Self::open_channel),
            Action::CloseChannel => self.on_name(Self::close_channel),
            Action::CancelChannel => self.on_name(Self::cancel_channel),
            Action::CloseBuffer => self.on_worker(Self::close_buffer),
            Action::Resolve => self.resolve(),
            Action::OpenConnection => self.open_connection(),
            Action::Release => self.on_name(Self::release),
            Action::CloseRegion => self.on_name(Self::close_window),
            Action::CloseQueue => self.on_worker(|world, worker| world.close_queue(worker, QUEUES - 1)),
            Action::Disconnect => self.on_name(Self::disconnect),
            Action::ClosePort => self.on_endpoint(Life::Open, Self::close_port),
            Action::GiveUpClosing => self.on_endpoint(Life::Closing, Self::give_up_closing),
            Action::BreakRail => self.break_rail(),
            Action::Stall => self.stall(),
            Action::AbandonRail => self.abandon_rail(),
            Action::Stop => self.stop(),
            Action::Park => self.park(),
            Action::Probe => self.probe(),
            Action::Watch => self.on_name(Self::watch),
            Action::JumpClock => self.jump_clock(),
            Action::GiveUp => self.give_up(),
            Action::Kill => self.on_worker(Self::kill),
            Action::Restart => self.restart(),
        }
    }

    fn on_worker(&mut self, act: impl FnOnce(&mut Self, usize)) {
        if let Some(worker) = self.rng.index_where(&self.workers, |worker| worker.alive && !worker.stopped) {
            act(self, worker);
        }
    }

    fn on_endpoint(&mut self, life: Life, act: impl FnOnce(&mut Self, usize)) {
        if let Some(endpoint) = self.some_endpoint(life) {
            act(self, endpoint);
        }
    }

    pub fn some_endpoint(&mut self, life: Life) -> Option<usize> {
        self.rng.index_where(&self.endpoints, |it| it.life == life && !self.workers[it.worker].stopped)
    }

    fn on_name(&mut self, act: impl FnOnce(&mut Self, usize)) {
        let usable = |name: &Name| {
            let Endpoint { life, worker, .. } = self.endpoints[name.owner];
            !name.released && life == Life::Open && !self.workers[worker].stopped
        };
        if let Some(name) = self.rng.index_where(&self.names, usable) {
            act(self, name);
        }
    }

    pub fn engine(&mut self, worker: usize) -> (&mut Engine<Recorder>, Out<'_>) {
        self.workers[worker].was_called = true;
        (&mut self.workers[worker].engine, Out { network: &mut self.network, worker })
    }

    pub fn worker_of(&self, name: usize) -> usize {
        self.endpoints[self.names[name].owner].worker
    }

    pub fn running_workers(&self) -> Vec<usize> {
        (0..self.workers.len()).filter(|&worker| self.workers[worker].alive && !self.workers[worker].stopped).collect()
    }

    /// The address slots of a name's owner and of whom it names.
    pub fn slots_of(&self, name: usize) -> (usize, usize) {
        (self.endpoints[self.names[name].owner].slot, self.names[name].slot)
    }

    pub fn note(&mut self, seen: Seen) {
        self.network.luck.coverage.note(seen);
    }

    /// Whether one of the address slots of a name has left the other, died or given it up.
    pub fn is_disturbed(&self, name: usize) -> bool {
        self.are_disturbed(self.slots_of(name))
    }

    pub fn are_disturbed(&self, (near, far): (usize, usize)) -> bool {
        self.lossy.contains(&(near, far)) || self.lossy.contains(&(far, near))
    }

    /// Whether a fault explains that work under a name ended with `error`.
    pub fn fault_explains(&mut self, name: usize, error: Error) -> bool {
        let explains = self.is_disturbed(name) && (error.is_peer_failure() || error == Error::Cancelled);
        if explains {
            self.note(Seen::FailedByPeer);
        }
        explains
    }

    /// Checks the outcomes that a worker has reported. Every call of an engine is followed by this.
    pub fn check_events(&mut self, worker: usize) {
        self.workers[worker].was_called = true;
        self.forget_lost(worker, None);
        for event in std::mem::take(&mut self.workers[worker].engine.face.events) {
            trace!(self, "    worker {worker}: {event:?}");
            match event {
                Event::Sent(Token::Message(message), result) => self.message_ended(message, result),
                Event::Sent(Token::Request(request), result) => self.request_ended(request, result),
                Event::Received(Token::Receive(receive), received) => self.receive_ended(receive, &received),
                Event::Sent(Token::Flush(flush), result) => self.flush_ended(flush, result),
                Event::Lost(loss) => self.lost(worker, &loss),
                Event::Accessed(access) => self.accessed(&access),
                _ => panic!("{event:?} came with a token of another kind"),
            }
        }
    }

    /// Lets a worker send what it owes. Returns whether it did anything, or would not sleep for long.
    pub fn progress(&mut self, worker: usize) -> bool {
        let had_events = self.handle_events(worker);
        let (engine, mut out) = self.engine(worker);
        let busy = had_events | engine.flush(&mut out) | engine.needs_polling() | self.network.flush(worker);
        if busy {
            trace!(self, "worker {worker} makes progress");
        }
        self.check_events(worker);
        busy
    }

    fn deliver_some(&mut self) {
        if let Some(key) = self.some_link(|link| matches!(link, Link::Open(open) if open.rail.is_some())) {
            let pieces = self.rng.pick(&[1, 1, 4, 200]);
            self.deliver(key, pieces);
        }
    }

    pub fn check_invariants(&mut self) {
        for worker in &mut self.workers {
            if std::mem::take(&mut worker.was_called) {
                worker.engine.check_invariants();
            }
        }
    }

    pub fn check_budgets(&self) {
        /// A bounce buffer's least size, and what an active message adds.
        const OVERHEAD: usize = 128;
        let Scenario { header_budget, payload_budget, .. } = self.scenario;
        let window = header_budget.clamp(256, FRAME_WINDOW_MAX as usize) + 64;
        // An announced active message counts as two, and more if its header is long.
        let announced_active = |message: &&Message| message.announced && message.header.is_some();
        let headers = self.messages.iter().filter(announced_active).filter_map(|message| message.header);
        let heaviest = headers.map(|header| 2 + header.len() / OVERHEAD).max().unwrap_or(1);
        for worker in self.workers.iter().filter(|worker| worker.alive) {
            let usage = worker.engine.usage();
            let headers = header_budget + worker.links_made * window * heaviest;
            assert!(usage.messages <= headers, "the budget for headers is overdrawn: {usage:?}");
            let overhead = (usage.messages + worker.matching.lent.len() * heaviest + worker.links_made) * OVERHEAD;
            // Each peer may have one window on its way, and one more that is fetched for a handler.
            let fetched = self.messages.iter().filter(announced_active).map(|it| it.bytes.len() + 9000).max();
            let fetched = fetched.map_or(0, |longest| longest.max(BYTE_FLOOR as usize));
            let kept: usize = worker.matching.lent.iter().map(|(_, it)| it.payload().len() + it.header().len()).sum();
            // The headers of announced messages are charged to the other budget.
            let waiting = worker.matching.actives.iter().map(|&number| &self.messages[number]).filter(announced_active);
            let kept = kept + waiting.filter_map(|it| it.header).map(<[u8]>::len).sum::<usize>();
            let payloads = payload_budget + worker.links_made * (BYTE_FLOOR as usize + fetched) + kept + overhead;
            assert!(usage.payload_bytes <= payloads + payloads / 4, "the budget for payloads is overdrawn: {usage:?}");
        }
    }
}
