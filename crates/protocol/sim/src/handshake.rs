//! The calls that make links and their rails, around the real `Arbiter`. They run beside the workers, in three steps
//! that may each be late or lost: the caller commits, the callee answers, and the caller reads the answer.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use selvedge_base::error::Error;
use selvedge_base::settings::Path;
use selvedge_wire::replay::Arbiter;
use selvedge_wire::{Address, LinkId};

use crate::coverage::Seen;
use crate::link::{Key, Link};
use crate::rail::Rail;
use crate::scenario::Dice;
use crate::transcript::Transcript;
use crate::world::{Life, World};

/// How a call for a next rail ends if the peer lives, but does not have the link.
pub const FORGOTTEN: Error = Error::NoAnswer("it has forgotten the link");

/// Of two endpoints, the one with the lower identity holds this for their one link.
pub type Claim = Option<Rc<()>>;

/// What the ends of a link share. The first leads.
#[derive(Default)]
pub struct Pair {
    /// The number of the claim that it was made under.
    serial: Cell<u64>,
    ends: [RefCell<Weak<End>>; 2],
    transcripts: [RefCell<Transcript>; 2],
}

/// One end of a link. It can be called while it exists.
pub struct End {
    pair: Rc<Pair>,
    /// Its place in the pair, and the far end's.
    sides: (usize, usize),
    pub endpoint: usize,
    pub far: usize,
    pub is_local: bool,
    pub is_connection: bool,
    pub link: Cell<Option<LinkId>>,
    arbiter: RefCell<Arbiter>,
    /// The last number that the arbiter gave.
    granted: Cell<u64>,
}

impl End {
    pub fn sent(&self) -> &RefCell<Transcript> {
        &self.pair.transcripts[self.sides.0]
    }

    pub fn received(&self) -> &RefCell<Transcript> {
        &self.pair.transcripts[self.sides.1]
    }

    pub fn serial(&self) -> u64 {
        self.pair.serial.get()
    }

    fn leads(&self) -> bool {
        self.sides.0 == 0
    }

    fn grant(self: &Rc<Self>, last: u64) -> Option<Turn> {
        let number = self.arbiter.borrow_mut().grant(last)?;
        assert!(self.granted.replace(number) < number, "rail {number} was granted twice");
        Some(Turn { end: self.clone(), number })
    }
}

/// The right to be a link's rail.
pub struct Turn {
    pub end: Rc<End>,
    pub number: u64,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.end.arbiter.borrow_mut().release(self.number);
    }
}

pub struct Handshake {
    pub rail: Rail,
    pub turn: Turn,
    pub claim: Claim,
}

/// How a call has ended, or what a callee has to tell its worker.
pub enum Ending {
    Connected(Handshake),
    Resumed(Handshake),
    /// There is a link with this endpoint already.
    Linked(usize),
    /// This endpoint has called as if there were none.
    Doubted(usize),
    Failed(Error),
}

pub struct Mail {
    pub endpoint: usize,
    /// The link and the serial of the call.
    pub attempt: Option<(LinkId, u64)>,
    pub ending: Ending,
}

pub struct Call {
    pub serial: u64,
    step: Step,
}

enum Step {
    /// With the count of the network's changes at a try that was refused. Until that moves, so would the next be.
    Start(Option<u64>),
    Committed(Box<Committed>),
    Over,
}

struct Committed {
    rail: Rail,
    end: Rc<End>,
    turn: Option<Turn>,
    claim: Claim,
    answer: Rc<Cell<Option<Answer>>>,
}

#[derive(Clone, Copy)]
enum Answer {
    Welcome(u64),
    Linked,
}

/// A commit on its way to the callee.
pub struct Commit {
    rail: Rail,
    from: usize,
    pub to: usize,
    goal: Goal,
    answer: Rc<Cell<Option<Answer>>>,
}

enum Goal {
    Link(Rc<Pair>),
    /// With the rail's number if the caller leads, and else that of its last.
    Rail(Rc<End>, u64),
}

impl World {
    /// A call that waits for something to change if it follows one that was `refused`.
    pub fn new_call(&mut self, refused: Option<u64>) -> Call {
        self.network.serial += 1;
        Call { serial: self.network.serial, step: Step::Start(refused) }
    }

    fn new_rail(&mut self, near: usize, far: usize, connection: bool) -> Rail {
        let path = match self.scenario.are_neighbours(self.endpoints[near].slot, self.endpoints[far].slot) {
            _ if near == far && !connection => Path::Loopback,
            true => Path::Shm,
            false if self.rng.percent(self.scenario.temper.packets) => Path::Rc,
            false => Path::Tcp,
        };
        let rail = Rail::new(path, self.rng.fork());
        if !rail.wire.is_local() {
            self.network.wires.retain(|wire| wire.strong_count() > 0);
            self.network.wires.push(Rc::downgrade(&rail.wire));
        }
        rail
    }

    /// The turn of a new link's first rail.
    fn open_end(pair: &Rc<Pair>, side: usize, (endpoint, far): (usize, usize), rail: &Rail, connection: bool) -> Turn {
        let sides = (side, if rail.wire.path == Path::Loopback { side } else { 1 - side });
        let is_local = rail.wire.is_local();
        let end = Rc::new(End {
            pair: pair.clone(),
            sides,
            endpoint,
            far,
            is_local,
            is_connection: connection,
            link: Cell::new(None),
            arbiter: RefCell::default(),
            granted: Cell::new(0),
        });
        pair.ends[side].replace(Rc::downgrade(&end));
        Turn { end, number: 0 }
    }

    /// Makes a connection whose handshake has ended, and whose workers have yet to hear so.
    pub fn connect(&mut self, ends: [(usize, LinkId); 2]) {
        let (rail, pair) = (self.new_rail(ends[0].0, ends[1].0, true), Rc::default());
        for (side, rail) in [rail.other_end(), rail].into_iter().enumerate() {
            let ((endpoint, link), far) = (ends[side], ends[1 - side].0);
            let call = Call { step: Step::Over, ..self.new_call(None) };
            let handshake =
                Handshake { turn: Self::open_end(&pair, side, (endpoint, far), &rail, true), rail, claim: None };
            self.post_mail(endpoint, Some((link, call.serial)), Ending::Connected(handshake));
            self.start_dialling((self.endpoints[endpoint].worker, link), call);
        }
    }

    fn claim(&mut self, endpoint: usize, peer: usize, pair: &Pair) -> Result<Claim, ()> {
        let identity = |endpoint: usize| self.endpoints[endpoint].address.identity();
        if identity(endpoint) > identity(peer) {
            return Ok(None);
        }
        let (place, claim) = (self.network.claims.entry((endpoint, peer)).or_default(), Rc::new(()));
        if place.strong_count() > 0 {
            return Err(());
        }
        *place = Rc::downgrade(&claim);
        self.network.serial += 1;
        pair.serial.set(self.network.serial);
        Ok(Some(claim))
    }

    fn post_mail(&mut self, endpoint: usize, attempt: Option<(LinkId, u64)>, ending: Ending) {
        self.workers[self.endpoints[endpoint].worker].mail.push_back(Mail { endpoint, attempt, ending });
    }

    fn is_stopped(&self, endpoint: usize) -> bool {
        self.workers[self.endpoints[endpoint].worker].stopped
    }

    /// Takes the next step of each handshake, with some chance. Returns whether any had one to take.
    pub fn advance_calls(&mut self, chance: u8) -> bool {
        let calling = self.network.links.iter_mut().filter_map(|(&key, link)| link.call().map(|_| key));
        let mut any = !self.network.commits.is_empty();
        for key in calling.collect::<Vec<_>>() {
            any |= self.workers[key.0].stopped
                || !self.rng.percent(chance) && self.may_advance(key)
                || self.advance_call(key);
        }
        for commit in std::mem::take(&mut self.network.commits) {
            if self.is_stopped(commit.to) || commit.rail.wire.stalled.get() || !self.rng.percent(chance) {
                self.network.commits.push(commit);
            } else if self.endpoints[commit.to].life != Life::Gone {
                self.answer(commit);
            }
        }
        any
    }

    fn may_advance(&mut self, key: Key) -> bool {
        let changes = self.network.changes;
        match self.network.call(key).step {
            Step::Start(refused) => refused != Some(changes),
            Step::Committed(_) => true,
            Step::Over => false,
        }
    }

    fn advance_call(&mut self, key: Key) -> bool {
        if !self.may_advance(key) {
            return false;
        }
        let step = std::mem::replace(&mut self.network.call(key).step, Step::Over);
        let (endpoint, next) = match (step, &self.network.links[&key]) {
            (Step::Committed(committed), link) => {
                let first = matches!(link, Link::Dialling(_));
                (committed.end.endpoint, self.read_answer(committed, first))
            }
            (_, Link::Dialling(dialling)) => {
                (dialling.endpoint, self.call_for_link(dialling.endpoint, dialling.address))
            }
            (_, Link::Open(open)) => (open.end.endpoint, self.call_for_rail(open.end.clone(), open.number)),
            _ => unreachable!("only those have calls"),
        };
        let call = self.network.call(key);
        match next {
            Ok(step) => call.step = step,
            Err(ending) => {
                let attempt = Some((key.1, call.serial));
                self.post_mail(endpoint, attempt, ending);
            }
        }
        true
    }

    fn call_for_link(&mut self, near: usize, address: Address) -> Result<Step, Ending> {
        let far = match self.occupant(address.port().into()) {
            _ if address.identity() == self.endpoints[near].address.identity() => near,
            Some(far) if address.is_plain() || address.identity() == self.endpoints[far].address.identity() => far,
            Some(_) => return Err(Ending::Failed(Error::PeerReplaced)),
            None => return Err(Ending::Failed(Error::NobodyListens)),
        };
        if self.is_stopped(far) {
            self.note(Seen::CalledWhileStopped);
            return Ok(Step::Start(None));
        }
        let pair = Rc::default();
        let claim = if near == far { None } else { self.claim(near, far, &pair).map_err(|()| Ending::Linked(far))? };
        let rail = self.new_rail(near, far, false);
        let turn = Self::open_end(&pair, 0, (near, far), &rail, false);
        if near == far {
            return Err(Ending::Connected(Handshake { rail, turn, claim }));
        }
        trace!(self, "endpoint {near} calls endpoint {far} for a link");
        Ok(self.commit(rail, turn.end.clone(), Some(turn), claim, Goal::Link(pair)))
    }

    fn call_for_rail(&mut self, end: Rc<End>, last: u64) -> Result<Step, Ending> {
        let (far, callee) = (self.endpoints[end.far], end.pair.ends[end.sides.1].borrow().upgrade());
        if far.life == Life::Gone {
            return Err(Ending::Failed(self.occupant(far.slot).map_or(Error::NobodyListens, |_| Error::PeerReplaced)));
        } else if self.is_stopped(end.far) {
            self.note(Seen::CalledWhileStopped);
            return Ok(Step::Start(None));
        }
        let callee = callee.ok_or(Ending::Failed(FORGOTTEN))?;
        let turn = match end.leads().then(|| end.grant(last)) {
            Some(None) => return Ok(self.cross()),
            turn => turn.flatten(),
        };
        let number = turn.as_ref().map_or(last, |turn| turn.number);
        trace!(self, "endpoint {} calls endpoint {} with rail {number}, leads: {}", end.endpoint, end.far, end.leads());
        let rail = self.new_rail(end.endpoint, end.far, true);
        Ok(self.commit(rail, end, turn, None, Goal::Rail(callee, number)))
    }

    /// Stands back for the peer's own call.
    fn cross(&mut self) -> Step {
        self.note(Seen::CallsCrossed);
        Step::Start(self.pause())
    }

    fn commit(&mut self, rail: Rail, end: Rc<End>, turn: Option<Turn>, claim: Claim, goal: Goal) -> Step {
        let (from, to, answer) = (end.endpoint, end.far, Rc::<Cell<_>>::default());
        self.network.commits.push(Commit { rail: rail.other_end(), from, to, goal, answer: answer.clone() });
        Step::Committed(Box::new(Committed { rail, end, turn, claim, answer }))
    }

    fn answer(&mut self, Commit { rail, from, to, goal, answer }: Commit) {
        let (dead, is_first) = (rail.is_dead(), matches!(goal, Goal::Link(_)));
        if dead && self.rng.bool() || self.network.luck.cuts_handshake() {
            return self.note(Seen::CommitLost);
        }
        let made = match goal {
            Goal::Link(pair) => self
                .claim(to, from, &pair)
                .ok()
                .map(|claim| (Self::open_end(&pair, 1, (to, from), &rail, false), claim)),
            Goal::Rail(end, last) if end.leads() => end.grant(last).map(|turn| (turn, None)),
            Goal::Rail(end, number) => Some((Turn { end, number }, None)),
        };
        answer.set(Some(made.as_ref().map_or(Answer::Linked, |(turn, _)| Answer::Welcome(turn.number))));
        trace!(self, "endpoint {to} answers {from} with rail {:?}, dead: {dead}", made.as_ref().map(|it| it.0.number));
        match made {
            None if is_first => self.post_mail(to, None, Ending::Doubted(from)),
            None => {}
            // Only a local socket tells a writer at once that the other end has gone.
            Some(_) if dead && rail.wire.is_local() => self.network.changes += 1,
            Some((turn, claim)) => {
                if dead {
                    self.note(Seen::LateCommit);
                }
                let handshake = Handshake { rail, turn, claim };
                self.post_mail(to, None, if is_first { Ending::Connected } else { Ending::Resumed }(handshake));
            }
        }
    }

    fn read_answer(&mut self, committed: Box<Committed>, is_first: bool) -> Result<Step, Ending> {
        let (answer, dead) = (committed.answer.get(), committed.rail.is_dead());
        let lost = committed.rail.wire.broken.get() && matches!(answer, Some(Answer::Welcome(_))) && self.rng.bool();
        match answer {
            _ if committed.rail.wire.stalled.get() && !dead => Ok(Step::Committed(committed)),
            None if !dead => Ok(Step::Committed(committed)),
            Some(Answer::Linked) if is_first => Err(Ending::Linked(committed.end.far)),
            Some(Answer::Linked) => Ok(self.cross()),
            Some(Answer::Welcome(number)) if !lost && !self.network.luck.cuts_handshake() => {
                let Committed { rail, end, turn, claim, .. } = *committed;
                let handshake = Handshake { rail, turn: turn.unwrap_or_else(|| Turn { end, number }), claim };
                Err(if is_first { Ending::Connected } else { Ending::Resumed }(handshake))
            }
            _ => {
                trace!(self, "the call of endpoint {} to {} is cut", committed.end.endpoint, committed.end.far);
                if answer.is_some() {
                    self.note(Seen::WelcomeLost);
                }
                self.network.changes += 1;
                Ok(Step::Start(None))
            }
        }
    }
}
