//! A worker's links, as its engine sends on them.

use selvedge_base::settings::Path;
use selvedge_domain::{Extent, Registration, Rights};
use selvedge_wire::{Copying, Head, Keys, LinkId, Loan, Name, Outbox, Pulled, Purpose, Recall, Transfer, WHOLE_MAX};

use crate::coverage::Seen;
use crate::link::{Link, Open};
use crate::network::{Luck, Network};
use crate::rail::Rail;
use crate::scenario::Dice;

/// A ticket has the number of its rail above these bits.
const TICKET_BITS: u32 = 32;

pub struct Out<'a> {
    pub network: &'a mut Network,
    pub worker: usize,
}

impl Out<'_> {
    fn link(&mut self, link: LinkId) -> (&mut Link, &mut Luck) {
        let Network { links, luck, .. } = self.network;
        (links.get_mut(&(self.worker, link)).expect("the engine uses only links that it has"), luck)
    }

    fn open(&mut self, link: LinkId) -> Option<(&mut Open, &mut Luck)> {
        let (link, luck) = self.link(link);
        Some((link.open()?, luck))
    }

    /// A link that has a rail.
    fn railed(&mut self, link: LinkId) -> Option<(&mut Open, &mut Luck)> {
        let (open, luck) = self.open(link).filter(|(open, _)| open.rail.is_some())?;
        assert!(!open.leaving, "a frame was sent after hanging up");
        Some((open, luck))
    }

    /// A link's rail and its number, if it is on one of the `paths`.
    fn rail(&mut self, link: LinkId, paths: &[Path]) -> Option<(&Rail, u64, &mut Luck)> {
        let (open, luck) = self.open(link)?;
        Some((open.rail.as_ref().filter(|rail| paths.contains(&rail.wire.path))?, open.number, luck))
    }

    fn ring(&mut self, link: LinkId) -> Option<(&Rail, u64, &mut Luck)> {
        self.rail(link, &[Path::Shm, Path::Loopback])
    }

    fn nic(&mut self, link: LinkId) -> Option<(&Rail, u64, &mut Luck)> {
        self.rail(link, &[Path::Rc])
    }

    /// Adds a frame to a ring, with all its payload or none.
    fn push_frame(&mut self, link: LinkId, head: &Head, payload: Vec<u8>, whole: bool) -> bool {
        let Some((open, luck)) = self.railed(link).filter(|(open, _)| open.end.is_local) else { return false };
        let frames = &mut open.rail.as_ref().expect("it is railed").near().frames;
        let room = luck.has_room(frames);
        if room {
            let mut sent = open.end.sent().borrow_mut();
            sent.begin(head);
            sent.extend(&payload);
            frames.push(head, payload, whole);
        }
        room
    }

    /// Lets `add` add to the log of a link on a network. That is written now, or at the next progress.
    fn add_to_log<R>(&mut self, link: LinkId, add: impl FnOnce(&mut Open) -> Option<R>) -> Option<R> {
        let (open, luck) = self.railed(link)?;
        let added = if luck.balks() { None } else { add(open) };
        if !luck.rng.percent(30) {
            luck.stirred |= open.write(luck);
        }
        added
    }
}

impl Outbox for Out<'_> {
    fn put(&mut self, link: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        let len = first.len() + second.len();
        assert!(len == head.len as usize && len <= WHOLE_MAX, "a whole frame has the wrong length");
        if self.ring(link).is_some() {
            return self.push_frame(link, head, [first, second].concat(), true);
        }
        let add = |open: &mut Open| {
            open.replay.put(head, first, second).then(|| {
                let mut sent = open.end.sent().borrow_mut();
                sent.begin(head);
                sent.extend(first);
                sent.extend(second);
            })
        };
        self.add_to_log(link, add).is_some()
    }

    fn put_in_pieces(&mut self, link: LinkId, head: &Head, payload: &[u8]) -> bool {
        assert!(payload.len() == head.len as usize, "a frame has the wrong length");
        let sent = self.push_frame(link, head, payload.to_vec(), false);
        if sent {
            self.network.luck.coverage.note(Seen::PutInPieces);
        }
        sent
    }

    fn begin(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Option<usize> {
        if self.ring(link).is_some() {
            self.push_frame(link, head, Vec::new(), false).then_some(())?;
        } else {
            self.add_to_log(link, |open| open.replay.begin(head).then(|| open.end.sent().borrow_mut().begin(head)))?;
        }
        Some(if part.is_empty() { 0 } else { self.extend(link, part) })
    }

    fn extend(&mut self, link: LinkId, part: &[u8]) -> usize {
        let taken = match self.ring(link) {
            Some((rail, _, luck)) => match luck.balks() {
                true => 0,
                false => rail.near().frames.extend(part, false, &luck.temper, &mut luck.rng),
            },
            None => self.add_to_log(link, |open| Some(open.replay.extend(part))).unwrap_or(0),
        };
        self.open(link).inspect(|(open, _)| open.end.sent().borrow_mut().extend(&part[..taken]));
        taken
    }

    unsafe fn lend(&mut self, link: LinkId, part: &[u8]) -> (usize, Option<Loan>) {
        if self.ring(link).is_some() {
            return (self.extend(link, part), None);
        }
        let add = |open: &mut Open| {
            // SAFETY: the arena keeps the bytes. If they change too early, the transcript tells.
            let (taken, loan) = unsafe { open.replay.lend(part) };
            open.end.sent().borrow_mut().extend(&part[..taken]);
            Some((taken, loan))
        };
        let lent = self.add_to_log(link, add).unwrap_or_default();
        lent.1.inspect(|_| self.network.luck.coverage.note(Seen::Loan));
        lent
    }

    fn recall(&mut self, link: LinkId, loan: Loan, urgent: bool) -> Recall {
        let Some((open, luck)) = self.open(link) else { return Recall::Later };
        let recall = open.replay.recall(loan, urgent);
        if recall == Recall::Returned && open.replay.acknowledged() < loan.0.get() {
            luck.coverage.note(Seen::LoanCopied);
        }
        recall
    }

    fn may_redial(&self, link: LinkId) -> bool {
        matches!(self.network.links.get(&(self.worker, link)), Some(Link::Lost { may_redial: true }))
    }

    fn park(&mut self, link: LinkId) {
        if let Some((open, luck)) = self.open(link) {
            open.park(luck);
        }
    }

    fn wake(&mut self, link: LinkId) {
        if let Some((open, luck)) = self.open(link) {
            luck.coverage.note(Seen::Woken);
            luck.stirred = true;
            open.wake();
        }
    }

    fn dial(&mut self, link: LinkId) {
        self.network.luck.stirred = true;
        match self.network.links.insert((self.worker, link), Link::Wanted) {
            Some(Link::Open(_)) => panic!("a link was dialled that is open"),
            Some(Link::Lost { may_redial: true }) => self.network.luck.coverage.note(Seen::TriedAfresh),
            _ => {}
        }
    }

    fn hang_up(&mut self, link: LinkId) {
        let (link, luck) = self.link(link);
        luck.stirred = true;
        link.hang_up();
    }

    fn expose(&mut self, link: LinkId, bytes: &[u8]) -> Option<Name> {
        let (rail, number, _) = self.ring(link).filter(|(_, _, luck)| luck.temper.direct || bytes.is_empty())?;
        Some(Name { rail: number, bits: rail.near().direct.expose(bytes) })
    }

    unsafe fn offer(&mut self, link: LinkId, memory: Extent, _: Option<&Registration>, writable: bool) -> Option<Name> {
        let (rail, number, luck) = self.nic(link).filter(|(_, _, luck)| luck.temper.direct)?;
        let bits = luck.rng.u64(..);
        rail.near().nic.open(bits, memory, if writable { Rights::WRITE } else { Rights::READ }, None);
        Some(Name { rail: number, bits })
    }

    fn keys(&mut self, _: LinkId, name: Name) -> Keys {
        crate::nic::keys(name.bits)
    }

    unsafe fn pin(&mut self, link: LinkId, memory: Extent, handle: &Registration, rights: Rights) -> Option<Keys> {
        let (rail, _, luck) = self.nic(link).filter(|(_, _, luck)| luck.temper.direct)?;
        let name = luck.rng.u64(..);
        rail.near().nic.open(name, memory, rights, Some(handle));
        luck.rng.percent(70).then(|| crate::nic::keys(name))
    }

    unsafe fn start_transfer(&mut self, link: LinkId, copying: Copying) -> Option<Transfer> {
        let (rail, number, luck) = self.nic(link)?;
        if matches!(copying.purpose, Purpose::Message(name) | Purpose::Serving(name) if name.rail != number) {
            luck.coverage.note(Seen::StaleName);
            return None;
        }
        (rail.may_copy() && !luck.fails_copy()).then(|| rail.near().nic.start(copying))?
    }

    fn advance_transfers(&mut self, link: LinkId) -> bool {
        let Some((rail, _, luck)) = self.nic(link) else { return false };
        let far = rail.may_copy().then(|| rail.far());
        rail.near().nic.advance(far.as_ref().map(|far| &far.nic), luck)
    }

    fn conceal(&mut self, link: LinkId, name: Name) {
        let Some((open, _)) = self.open(link).filter(|(open, _)| open.number == name.rail) else { return };
        match &open.rail {
            Some(rail) if open.end.is_local => rail.near().direct.conceal(name.bits),
            Some(rail) => rail.near().nic.conceal(name.bits),
            None => {}
        }
    }

    unsafe fn grant(&mut self, link: LinkId, len: usize, _: bool) -> Option<u64> {
        let (rail, number, luck) = self.ring(link)?;
        (!luck.fails_copy()).then(|| rail.near().direct.grant(len) | number << TICKET_BITS)
    }

    fn pull(&mut self, link: LinkId, to: &mut [u8], from: Name) -> Pulled {
        let revoked = self.is_revoked(link, from);
        let Some((rail, _, luck)) = self.ring(link) else { return Pulled::Failed };
        if revoked || rail.near().direct.ticket().is_none() || luck.fails_copy() {
            rail.near().direct.close();
            luck.coverage.note(Seen::DirectFailure);
            return Pulled::Failed;
        } else if luck.rng.percent(20) {
            return Pulled::Waiting;
        }
        let claimed = rail.near().direct.claim(luck.temper.piece);
        let Some(chunk) = claimed else {
            rail.near().direct.close();
            return Pulled::All;
        };
        to[chunk.clone()].copy_from_slice(&rail.far().direct.exposed(from.bits)[chunk]);
        luck.coverage.note(Seen::DirectPull);
        Pulled::Some
    }

    unsafe fn push(&mut self, link: LinkId, ticket: u64, from: &[u8], to: u64) -> bool {
        let Some((rail, number, luck)) = self.ring(link).filter(|(rail, ..)| rail.may_copy()) else { return false };
        let target = &mut rail.far().direct;
        if target.ticket().map(|open| open | number << TICKET_BITS) != Some(ticket) {
            return false;
        }
        let Some(chunk) = target.claim(luck.temper.piece) else { return false };
        let to = std::ptr::with_exposed_provenance_mut::<u8>(to as usize + chunk.start);
        // SAFETY: the receiver granted the range and has not revoked it.
        unsafe { to.copy_from(from[chunk.clone()].as_ptr(), chunk.len()) };
        luck.coverage.note(Seen::DirectPush);
        true
    }

    fn is_revoked(&mut self, link: LinkId, name: Name) -> bool {
        let Some((rail, number, _)) = self.ring(link) else { return true };
        name.rail != number || !rail.may_copy() || rail.far().direct.is_revoked(name.bits)
    }

    fn revoke(&mut self, link: LinkId) {
        let Some((open, luck)) = self.open(link) else { return };
        if let Some(rail) = &open.rail {
            let near = &mut *rail.near();
            near.direct.revoke();
            near.nic.revoke();
            if !near.frames.is_taking_late() && luck.rng.bool() && rail.wire.path == Path::Rc {
                return open.replay.return_loans();
            }
        }
        open.leave_nic();
        open.replay.return_loans();
    }
}
