//! What a worker does for its links: it delivers their frames, and passes their news to its engine.

use selvedge_base::error::Error;
use selvedge_base::settings::Path;
use selvedge_wire::{Identity, Inbox, Limits, PeerInfo};

use crate::coverage::Seen;
use crate::handshake::{Call, End, Ending, FORGOTTEN, Handshake, Mail};
use crate::lifecycle::socket;
use crate::link::{Dialling, Key, Link, Open, Phase};
use crate::receives::fails_receives;
use crate::scenario::Dice;
use crate::transcript::Witness;
use crate::world::{Endpoint, Life, Worker, World};

impl World {
    /// Delivers up to `pieces` on a link, or notices that its rail has gone. Returns whether there was anything.
    pub fn deliver(&mut self, key: Key, pieces: usize) -> bool {
        if self.network.rail(key).is_none_or(|rail| rail.wire.stalled.get()) {
            return false;
        }
        let count = (0..pieces).take_while(|_| self.deliver_piece(key)).count();
        let lost = count < pieces && self.network.rail(key).is_some_and(|rail| rail.is_known_dead());
        if lost {
            self.lose_rail(key);
        }
        if matches!(self.network.links.get(&key), Some(Link::Ended { .. })) || lost && self.rng.percent(70) {
            self.handle_events(key.0);
        }
        count > 0 || lost
    }

    pub fn lose_rail(&mut self, key: Key) {
        trace!(self, "link {key:?} loses its rail");
        self.network.changes += 1;
        if self.network.open(key).is_some_and(|open| open.end.received().borrow().is_in_frame()) {
            self.note(Seen::LostInFrame);
        }
        self.network.links.get_mut(&key).expect("it had a rail").lose_rail();
    }

    fn deliver_piece(&mut self, key @ (worker, link): Key) -> bool {
        let Some(open) = self.network.links.get_mut(&key).and_then(Link::open) else { return false };
        let (Some(rail), engine) = (&open.rail, &mut self.workers[worker].engine) else { return false };
        if open.end.is_local && !open.greeted && rail.far().installed {
            open.greeted = true;
            engine.rail_up(link, rail.wire.path, Limits { local: true, ..self.scenario.limits });
            trace!(self, "link {key:?} is greeted");
            self.network.changes += 1;
            return true;
        } else if !rail.is_ready() {
            return false;
        }
        let (end, luck, was_resumed) = (open.end.clone(), &mut self.network.luck, open.replay.is_resumed());
        let mut transcript = end.received().borrow_mut();
        let mut witness = Witness { engine, transcript: &mut transcript, piece: None };
        let result = match end.is_local {
            true => rail.deliver(&mut witness, link, luck),
            false => rail.deliver(&mut open.replay.arrivals(&mut witness), link, luck),
        };
        let piece = witness.piece;
        if piece.as_ref().is_some_and(|piece| piece.by_shortcut) {
            luck.coverage.note(Seen::TakenByShortcut);
        }
        drop(transcript);
        if !end.is_local {
            open.replay.acknowledge_if_due();
            if piece.as_ref().is_some_and(|piece| piece.first && !piece.last) && luck.rng.percent(luck.temper.resets) {
                rail.wire.cut([luck.rng.bool(), false]);
            }
        }
        if open.replay.is_resumed() && !was_resumed {
            if open.replay.has_unsent() && open.was_up {
                luck.coverage.note(if rail.wire.path == Path::Tcp {
                    Seen::ReplayedAsBytes
                } else {
                    Seen::ReplayedAsFrames
                });
            }
            trace!(self, "link {key:?} is resumed");
            self.network.changes += 1;
        }
        if let Err(error) = result {
            assert_eq!(error, Error::PeerClosed, "an end refused what the other sent");
            if !end.is_local {
                open.replay.acknowledge();
                open.write(luck);
            }
            self.network.links.insert(key, Link::Ended { error, is_final: true });
        }
        if let Some(piece) = piece {
            trace!(self, "link {key:?} gets {:?}, last: {}", piece.head, piece.last);
            if piece.landed {
                self.note(Seen::Landed);
            }
            self.observe(end.endpoint, link, &piece);
            self.check_events(worker);
        }
        true
    }

    /// Delivers what has reached a rail that is about to be dropped.
    fn drain(&mut self, key: Key) {
        if let Some(rail) = self.network.open(key).and_then(|open| open.network_rail()) {
            rail.wire.cut([false; 2]);
        }
        while self.deliver_piece(key) {
            self.note(Seen::LateFromOldRail);
        }
    }

    /// Returns whether there were any.
    pub fn handle_events(&mut self, worker: usize) -> bool {
        let has_changed = |link: &Link| match link {
            Link::Open(open) => matches!(open.phase, Phase::Stranded { .. } | Phase::Woken),
            _ => matches!(link, Link::Wanted | Link::Ended { .. }),
        };
        let mut any = false;
        loop {
            let mut links = self.network.links.range((worker, 0)..(worker + 1, 0));
            if let Some((&key, _)) = links.find(|(_, link)| has_changed(link)) {
                self.network.changes += 1;
                self.handle_change(key);
            } else if let Some(mail) = self.workers[worker].mail.pop_front() {
                self.open_mail(worker, mail);
            } else {
                return any;
            }
            any = true;
        }
    }

    fn handle_change(&mut self, key @ (worker, link): Key) {
        let (call, engine) = (self.new_call(None), &self.workers[worker].engine);
        match self.network.links.get_mut(&key).expect("it has changed") {
            Link::Wanted if engine.dialling(link).is_none() => _ = self.network.links.remove(&key),
            Link::Wanted => self.start_dialling(key, call),
            &mut Link::Ended { error, is_final } => {
                self.network.links.remove(&key);
                if !is_final {
                    self.network.links.insert(key, Link::Lost { may_redial: false });
                }
                self.link_down(key, error);
            }
            Link::Open(open) => match open.phase {
                Phase::Stranded { .. } if !engine.needs_rail(link) => open.park(&mut self.network.luck),
                // Nothing but the peer's end, or its word, breaks a rail within a host.
                Phase::Stranded { greeted: true } if open.end.is_local => self.end_link(key, Error::PeerDied, true),
                _ => {
                    trace!(self, "link {key:?} wants a rail");
                    open.phase = Phase::Resuming(call);
                }
            },
            _ => unreachable!("nothing else changes"),
        }
    }

    pub fn start_dialling(&mut self, key @ (worker, link): Key, call: Call) {
        let (endpoint, (_, address)) = (self.owner_of(key), self.workers[worker].engine.dial_target(link));
        self.network.links.insert(key, Link::Dialling(Dialling { endpoint, address, call }));
    }

    pub fn end_link(&mut self, key: Key, error: Error, is_final: bool) {
        self.network.links.insert(key, Link::Ended { error, is_final });
    }

    /// Most tries follow at once. The others wait for some change, so that a run in which none comes can rest.
    pub fn pause(&mut self) -> Option<u64> {
        let tried = std::mem::replace(&mut self.network.refusals, (self.network.changes, 0));
        let count = if tried.0 == self.network.changes { tried.1 + 1 } else { 0 };
        self.network.refusals.1 = count;
        (count > self.network.links.len()).then_some(self.network.changes)
    }

    fn open_mail(&mut self, worker: usize, Mail { endpoint, attempt, ending }: Mail) {
        let Endpoint { port, life, .. } = self.endpoints[endpoint];
        let is_current = |&(link, serial): &(_, u64)| {
            let call = self.network.links.get_mut(&(worker, link)).and_then(Link::call);
            call.is_some_and(|call| call.serial == serial)
        };
        let attempt = attempt.filter(is_current).map(|(link, _)| (worker, link));
        self.network.changes += u64::from(!matches!(ending, Ending::Linked(_) | Ending::Doubted(_)));
        let identity = |far: usize| self.endpoints[far].address.identity().expect("its address is full");
        match (ending, attempt) {
            _ if life == Life::Gone => {}
            (Ending::Connected(handshake), _) => self.connected(worker, attempt, handshake),
            (Ending::Resumed(handshake), _) => self.change_rail(worker, handshake),
            (Ending::Doubted(far), _) => {
                let link = self.workers[worker].engine.link_with(port, identity(far));
                if let Some(open) = link.and_then(|link| self.network.open((worker, link))) {
                    open.probe();
                }
            }
            (Ending::Linked(far), Some(key)) => self.linked(key, identity(far)),
            (Ending::Failed(error), Some(key)) => self.handle_failed_call(key, error),
            (_, None) => {}
        }
    }

    fn handle_failed_call(&mut self, key: Key, error: Error) {
        match (self.network.open(key).map(|open| (open.was_up, open.end.is_connection)), error) {
            (None, _) => self.end_link(key, error, error == Error::PeerReplaced),
            (Some((false, false)), FORGOTTEN) => {
                trace!(self, "link {key:?} is unmade");
                self.note(Seen::Unmade);
                self.network.links.remove(&key);
                let (engine, mut out) = self.engine(key.0);
                engine.link_unmade(&mut out, key.1);
                self.after_merging(key.0);
            }
            (Some((_, connection)), _) => {
                self.end_link(key, Error::PeerDied, connection || error == Error::PeerReplaced)
            }
        }
    }

    fn linked(&mut self, key @ (worker, link): Key, identity: Identity) {
        let engine = &mut self.workers[worker].engine;
        if engine.dialling(link).is_none() || engine.found_linked(link, identity) {
            trace!(self, "link {key:?} is merged");
            self.network.links.remove(&key);
            self.note(Seen::Merge);
            self.after_merging(worker);
        } else {
            let pause = self.pause();
            *self.network.call(key) = self.new_call(pause);
        }
    }

    fn connected(&mut self, worker: usize, attempt: Option<Key>, handshake: Handshake) {
        let end = handshake.turn.end.clone();
        let (near, Endpoint { slot, address, .. }) = (self.endpoints[end.endpoint], self.endpoints[end.far]);
        let ends = (socket(0, near.slot), socket(0, slot));
        let (aliases, candidates, path) = (vec![ends.1], vec![ends.1], handshake.rail.wire.path);
        let info = PeerInfo { address: address.public(), aliases, candidates, ends, pid: None, path };
        if let Some(identity) = address.identity().filter(|_| !end.is_connection)
            && let Some(old) = self.workers[worker].engine.link_with(near.port, identity)
            && !self.make_way((worker, old), &end, path)
        {
            if let Some(key) = attempt {
                self.linked(key, identity);
            }
            return;
        }
        attempt.inspect(|key| _ = self.network.links.remove(key));
        let engine = &mut self.workers[worker].engine;
        let attempt = attempt.filter(|key| engine.dialling(key.1).is_some());
        let key = match end.is_connection {
            true => attempt,
            false => engine.admit(near.port, &info, attempt.map(|key| key.1)).ok().map(|link| (worker, link)),
        };
        if let Some(key) = key {
            trace!(self, "link {key:?} opens to endpoint {} by {path}, dialled as {attempt:?}", end.far);
            let open = Open::new(handshake, key.1, self.scenario.limits);
            if let Some(Link::Dialling(_)) = self.network.links.insert(key, Link::Open(Box::new(open))) {
                self.note(Seen::SimultaneousConnect);
            }
            self.workers[worker].engine.link_opening(key.1, info, Vec::new());
            self.workers[worker].links_made += 1;
        }
        self.after_merging(worker);
    }

    /// Ends the link that a peer has, so that it can have a new one. Returns false if the old one is to stay.
    fn make_way(&mut self, old @ (worker, link): Key, new: &End, path: Path) -> bool {
        if path == Path::Loopback {
            return !self.workers[worker].engine.is_up(link);
        } else if self.network.open(old).is_some_and(|open| open.end.serial() > new.serial()) {
            return false;
        }
        self.drain(old);
        if self.workers[worker].engine.is_up(link) {
            self.note(Seen::LinkReplaced);
            let ended = self.network.links.remove(&old);
            self.link_down(old, if let Some(Link::Ended { error, .. }) = ended { error } else { Error::PeerDied });
        }
        true
    }

    fn change_rail(&mut self, worker: usize, handshake: Handshake) {
        let (end, number) = (&handshake.turn.end, handshake.turn.number);
        let Some(key) = end.link.get().map(|link| (worker, link)) else { return };
        if !self.network.open(key).is_some_and(|open| open.number < number && std::ptr::eq(&*open.end, &**end)) {
            return self.note(Seen::StaleRail);
        }
        trace!(self, "link {key:?} takes rail {number}, by {}", handshake.rail.wire.path);
        if self.network.rail(key).is_some() {
            self.note(Seen::RailReplaced);
        }
        self.drain(key);
        if let Some(open) = self.network.open(key) {
            open.set_rail(handshake, self.scenario.limits);
        }
    }

    /// Lets the receives of peers that turned out to be others match.
    fn after_merging(&mut self, worker: usize) {
        self.match_again(worker);
        self.check_events(worker);
    }

    /// The address slots at the two ends of a link that the engine has.
    pub fn slots_on(&self, key @ (worker, link): Key) -> (usize, usize) {
        (self.endpoints[self.owner_of(key)].slot, self.workers[worker].engine.dial_target(link).1.port().into())
    }

    pub fn link_down(&mut self, key @ (worker, link): Key, error: Error) {
        trace!(self, "link {key:?} is down: {error}");
        let Worker { engine, .. } = &self.workers[worker];
        if !engine.is_linked(link) {
            return;
        }
        let is_news = !engine.is_leaving(link);
        if is_news {
            let slots = self.slots_on(key);
            assert!(self.are_disturbed(slots), "a link ended with {error:?}, though nobody left and nobody was lost");
            self.lossy.insert(slots);
        }
        let directed = if is_news && fails_receives(error) { self.directed_at(worker, link) } else { Vec::new() };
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
}
