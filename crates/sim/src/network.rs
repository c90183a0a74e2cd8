//! The links between the engines, as each engine's [`Outbox`].

use std::collections::BTreeMap;
use std::sync::Weak;

use fastrand::Rng;
use selvedge_memory::{Extent, Grip};
use selvedge_wire::{Head, LinkId, Name, Outbox, Pulled, Transfer};

use crate::card::Card;
use crate::channel::Channel;
use crate::coverage::{Coverage, Seen};
use crate::direct::Direct;
use crate::scenario::{Dice, Scenario, Temper};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndState {
    /// Its engine has not heard of it yet.
    Pending,
    Up(LinkId),
    Down,
}

/// One end of a link. An endpoint's link to itself has only one.
pub struct End {
    pub endpoint: usize,
    pub far: usize,
    pub state: EndState,
    /// Whether it is a connection, which no address resolves to.
    pub connection: bool,
    /// Whether it gets nothing but what is in the far end's channel already.
    pub broken: bool,
    pub outgoing: Channel,
    pub direct: Direct,
    pub card: Card,
}

/// A link that an engine has, or has asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// `None` until dialling has reached somebody.
    pub end: Option<usize>,
    /// Whether the caller has taken leave.
    pub leaving: bool,
    pub hung_up: bool,
}

pub struct Network {
    pub ends: Vec<End>,
    /// By worker and link.
    pub links: BTreeMap<(usize, LinkId), Link>,
    /// Set when a link puts something off by chance, so that another try may do more.
    pub stirred: bool,
    pub coverage: Coverage,
    temper: Temper,
    rng: Rng,
}

impl Network {
    pub fn new(scenario: &Scenario, rng: Rng) -> Self {
        let (ends, links, stirred, coverage) = Default::default();
        Self { ends, links, stirred, coverage, temper: scenario.temper, rng }
    }

    /// Joins two endpoints, and returns the first one's end.
    pub fn join(&mut self, near: usize, far: usize, connection: bool) -> usize {
        let first = self.ends.len();
        let ends = if near == far && !connection { &[(near, first)][..] } else { &[(near, first + 1), (far, first)] };
        for &(endpoint, far) in ends {
            let (broken, outgoing, direct, card) = Default::default();
            self.ends.push(End { endpoint, far, state: EndState::Pending, connection, broken, outgoing, direct, card });
        }
        first
    }

    /// Takes an end out of use. The far end still gets what was sent.
    pub fn shut(&mut self, end: usize) {
        let far = self.ends[end].far;
        (self.ends[end].state, self.ends[end].direct.halted) = (EndState::Down, true);
        self.ends[far].broken = true;
    }

    pub fn outbox(&mut self, worker: usize) -> Out<'_> {
        Out { network: self, worker }
    }

    /// Whether a link that has room takes nothing this time.
    fn balks(&mut self) -> bool {
        let balks = self.rng.percent(self.temper.busy);
        self.stirred |= balks;
        balks
    }
}

pub struct Out<'a> {
    network: &'a mut Network,
    worker: usize,
}

impl Out<'_> {
    fn link(&mut self, link: LinkId) -> &mut Link {
        self.network.links.get_mut(&(self.worker, link)).expect("the engine uses only links that it has")
    }

    fn end(&mut self, link: LinkId) -> usize {
        let end = self.link(link).end.filter(|&end| self.network.ends[end].state == EndState::Up(link));
        end.expect("the engine sends only on links that are up")
    }

    fn direct(&mut self, link: LinkId) -> &mut Direct {
        let end = self.end(link);
        &mut self.network.ends[end].direct
    }

    /// The channel of a link, unless it is busy.
    fn channel(&mut self, link: LinkId) -> Option<&mut Channel> {
        assert!(!self.link(link).hung_up, "a frame was sent after hanging up");
        let (end, network) = (self.end(link), &mut *self.network);
        // A broken link loses what it is given, or stays busy. This one stays busy.
        if network.ends[end].broken || !network.ends[end].outgoing.has_room(&network.temper) || network.balks() {
            network.coverage.note(Seen::BusyLink);
            return None;
        }
        Some(&mut network.ends[end].outgoing)
    }

    fn may_copy(&self, end: usize) -> bool {
        let ends = &self.network.ends;
        !ends[end].direct.halted && !ends[ends[end].far].direct.halted
    }
}

impl Outbox for Out<'_> {
    fn put(&mut self, link: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        self.channel(link).map(|channel| channel.put(head, [first, second].concat())).is_some()
    }

    fn put_in_pieces(&mut self, link: LinkId, head: &Head, payload: &[u8]) -> bool {
        let sent = self.channel(link).map(|channel| channel.put_in_pieces(head, payload)).is_some();
        if sent {
            self.network.coverage.note(Seen::PutInPieces);
        }
        sent
    }

    fn begin(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Option<usize> {
        self.channel(link)?.begin(head);
        Some(self.extend(link, part))
    }

    fn extend(&mut self, link: LinkId, part: &[u8]) -> usize {
        let (end, network) = (self.end(link), &mut *self.network);
        if network.ends[end].broken || network.balks() {
            return 0;
        }
        network.ends[end].outgoing.extend(part, &network.temper)
    }

    fn dial(&mut self, link: LinkId) {
        let before = self.network.links.insert((self.worker, link), Link::default());
        assert!(before.is_none(), "a link was dialled twice");
    }

    fn hang_up(&mut self, link: LinkId) {
        self.link(link).hung_up = true;
    }

    fn expose(&mut self, link: LinkId, bytes: &[u8]) -> Option<Name> {
        let Temper { direct, cards, .. } = self.network.temper;
        ((direct || bytes.is_empty()) && !cards).then(|| Name { rail: 0, bits: self.direct(link).expose(bytes) })
    }

    fn offer(&mut self, link: LinkId, memory: Extent, writable: bool) -> Option<Name> {
        let (Temper { direct, cards, .. }, end) = (self.network.temper, self.end(link));
        (direct && cards).then(|| Name { rail: 0, bits: self.network.ends[end].card.offer(memory, writable) })
    }

    fn start_transfer(
        &mut self,
        link: LinkId,
        transfer: Transfer,
        memory: Extent,
        name: Name,
    ) -> Option<Weak<dyn Grip>> {
        let (Temper { direct_failures, cards, .. }, end) = (self.network.temper, self.end(link));
        let starts = cards && self.may_copy(end) && !self.network.rng.percent(direct_failures);
        starts.then(|| self.network.ends[end].card.start(transfer, memory, name.bits))
    }

    fn poll_transfer(&mut self, link: LinkId, transfer: Transfer) -> Pulled {
        let end = self.end(link);
        let (allowed, network) = (self.may_copy(end), &mut *self.network);
        let (name, far) = (network.ends[end].card.name_in(transfer), network.ends[end].far);
        let works = allowed && !network.rng.percent(network.temper.direct_failures);
        let theirs = works.then(|| network.ends[far].card.offered(name, transfer));
        let pulled = network.ends[end].card.advance(transfer, theirs, network.rng.pick(&[0, network.temper.piece]));
        match (pulled, transfer) {
            (Pulled::All, Transfer::Message) => network.coverage.note(Seen::CardReceived),
            (Pulled::All, Transfer::IntoRegion) => network.coverage.note(Seen::CardWrote),
            (Pulled::All, Transfer::FromRegion) => network.coverage.note(Seen::CardRead),
            (Pulled::Failed, _) => network.coverage.note(Seen::CardFailure),
            _ => {}
        }
        pulled
    }

    fn conceal(&mut self, link: LinkId, name: Name) {
        let end = self.end(link);
        let End { card, direct, .. } = &mut self.network.ends[end];
        if self.network.temper.cards { card.conceal(name.bits) } else { direct.conceal(name.bits) }
    }

    fn grant(&mut self, link: LinkId, len: usize) -> Option<u64> {
        let refused = self.network.temper.cards || self.network.rng.percent(self.network.temper.direct_failures);
        (!refused).then(|| self.direct(link).grant(len))
    }

    fn pull(&mut self, link: LinkId, to: &mut [u8], from: Name) -> Pulled {
        let end = self.end(link);
        let (revoked, network) = (self.is_revoked(link, from), &mut *self.network);
        if revoked || network.ends[end].direct.ticket().is_none() || network.rng.percent(network.temper.direct_failures)
        {
            network.ends[end].direct.close();
            network.coverage.note(Seen::DirectFailure);
            return Pulled::Failed;
        } else if network.rng.percent(20) {
            return Pulled::Waiting;
        }
        let Some(chunk) = network.ends[end].direct.claim(network.temper.piece) else {
            network.ends[end].direct.close();
            return Pulled::All;
        };
        to[chunk.clone()].copy_from_slice(&network.ends[network.ends[end].far].direct.exposed(from.bits)[chunk]);
        network.coverage.note(Seen::DirectPull);
        Pulled::Some
    }

    fn push(&mut self, link: LinkId, ticket: u64, from: &[u8], to: u64) -> bool {
        let end = self.end(link);
        let (allowed, network) = (self.may_copy(end), &mut *self.network);
        let far = network.ends[end].far;
        let target = &mut network.ends[far].direct;
        if !allowed || target.ticket() != Some(ticket) {
            return false;
        }
        let Some(chunk) = target.claim(network.temper.piece) else { return false };
        let to = std::ptr::with_exposed_provenance_mut::<u8>(to as usize + chunk.start);
        // SAFETY: the receiver granted the range and has not revoked it.
        unsafe { to.copy_from(from[chunk.clone()].as_ptr(), chunk.len()) };
        network.coverage.note(Seen::DirectPush);
        true
    }

    fn is_revoked(&mut self, link: LinkId, name: Name) -> bool {
        let end = self.end(link);
        !self.may_copy(end) || self.network.ends[self.network.ends[end].far].direct.is_revoked(name.bits)
    }

    fn revoke(&mut self, link: LinkId) {
        if let Some(end) = self.link(link).end.filter(|&end| self.network.ends[end].state == EndState::Up(link)) {
            let direct = &mut self.network.ends[end].direct;
            direct.revoke();
            direct.halted |= self.network.temper.cards;
        }
    }
}
