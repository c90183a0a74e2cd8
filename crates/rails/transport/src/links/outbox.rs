//! How the engine sends on its links.

use std::time::Duration;

use selvedge_domain::{Extent, MappedRegion, Registration, RemoteKey, Rights};
use selvedge_wire::replay::Replay;
use selvedge_wire::{Copying, Head, Keys, LinkId, Loan, Name, Outbox, Pulled, Recall, Transfer};

use crate::Links;
use crate::fault::BAD_SOURCE;
use crate::generation::Generation;
use crate::link::{self, Link};
use crate::rail::Rail;

/// For this long after a peer is lost, sends to it fail at once.
const FAIL_AT_ONCE_FOR: Duration = Duration::from_secs(1);
/// A ticket has the number of its rail above these bits.
const TICKET_BITS: u32 = 16;

impl Links {
    /// Lets `add` add to the log of a link whose rail crosses a network, and sends that on.
    #[inline(always)]
    fn add_to_log<R>(&mut self, id: LinkId, add: impl FnOnce(&mut Replay) -> Option<Added<R>>) -> Option<R> {
        let replay = &mut link::open(&mut self.table, id)?.replay;
        let result = match &mut self.rails[id as usize] {
            Rail::Tcp(rail) => {
                rail.make_room(replay);
                let added = add(replay);
                if let Some(added) = &added {
                    rail.traffic.sent(added.begins, added.len);
                    rail.send(replay, added.is_lent, self.sockets.round);
                }
                added
            }
            Rail::Packet(rail) => {
                let packets = self.packets.as_mut()?;
                // SAFETY: it is the link's own log.
                let mut feed = |replay: &mut Replay| unsafe { packets.feed(id, replay) };
                if !replay.has_room() {
                    feed(replay);
                }
                replay.acknowledge_in_passing();
                let added = add(replay).inspect(|added| rail.traffic.sent(added.begins, added.len));
                feed(replay);
                added
            }
            _ => return None,
        };
        self.sent_on(id);
        result.map(|added| added.result)
    }

    /// Makes sure that what a link holds moves on soon.
    #[inline]
    pub(crate) fn sent_on(&mut self, id: LinkId) {
        let Some(link) = link::open(&mut self.table, id) else { return };
        if matches!(&self.rails[id as usize], Rail::Tcp(rail) if rail.striped().is_some()) {
            self.sockets.striped.push(id);
        }
        let waits = match &self.rails[id as usize] {
            Rail::Tcp(rail) if rail.holds_bytes(&link.replay) => {
                self.sockets.unflushed.push(id);
                true
            }
            Rail::Packet(rail) if rail.notes.holds_bytes() => {
                self.sockets.unflushed.push(id);
                true
            }
            Rail::Packet(_) => self.packets.as_ref().is_some_and(|packets| packets.is_gathering()),
            Rail::Tcp(_) => false,
            _ => return,
        };
        self.sockets.active.push(id);
        if waits && !self.sockets.round.corked {
            self.mailbox.hurry();
        }
    }

    #[inline(never)]
    fn put_elsewhere(&mut self, id: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        second.is_empty() && self.put_alone(id, head, first) || self.put_behind(id, head, first, second)
    }

    /// Gives a NIC a short frame before the log has it, if it can leave now in a packet of its own.
    #[inline(always)]
    fn put_alone(&mut self, id: LinkId, head: &Head, payload: &[u8]) -> bool {
        let (Some(Rail::Packet(rail)), Some(link), Some(packets)) =
            (self.rails.get_mut(id as usize), link::open(&mut self.table, id), &mut self.packets)
        else {
            return false;
        };
        let is_sent = link.replay.put_through(
            head,
            payload,
            #[inline(always)]
            || packets.adapters.send_alone(id, head, payload),
        );
        if is_sent {
            rail.traffic.sent(true, payload.len());
            self.sockets.active.push(id);
        }
        is_sent
    }

    #[inline(never)]
    fn put_behind(&mut self, id: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        if let Some(Rail::Loopback(rail)) = self.rails.get_mut(id as usize) {
            let taken = rail.put(head, first, second);
            self.looped(id);
            return taken;
        }
        let added = Added { result: (), begins: true, len: head.len as usize, is_lent: false };
        self.add_to_log(id, |replay| replay.put(head, first, second).then_some(added)).is_some()
    }

    pub(crate) fn looped(&mut self, id: LinkId) {
        self.loops.push(id);
        self.slow_work = true;
    }

    fn rail_number(&self, id: LinkId) -> Option<u64> {
        if let Link::Open(link) = self.table.get(id as usize)? { Some(link.rail) } else { None }
    }

    fn name(&self, id: LinkId, bits: u64) -> Option<Name> {
        Some(Name { rail: self.rail_number(id)?, bits })
    }

    /// What the link's rail calls the memory, unless the name is from an earlier rail.
    pub(crate) fn bits(&self, id: LinkId, name: Name) -> Option<u64> {
        (self.rail_number(id)? == name.rail).then_some(name.bits)
    }
}

/// What a call has added to a log.
struct Added<R> {
    result: R,
    begins: bool,
    len: usize,
    is_lent: bool,
}

impl Outbox for Links {
    #[inline(always)]
    fn put(&mut self, id: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        match self.rails.get_mut(id as usize) {
            Some(Rail::Shm(rail)) => rail.put(head, first, second),
            _ => {
                std::hint::cold_path();
                self.put_elsewhere(id, &{ *head }, first, second)
            }
        }
    }

    fn put_in_pieces(&mut self, id: LinkId, head: &Head, payload: &[u8]) -> bool {
        let Some(Rail::Shm(rail)) = self.rails.get_mut(id as usize) else { return false };
        rail.put_in_pieces(head, payload, self.settings.fragment_size)
    }

    fn begin(&mut self, id: LinkId, head: &Head, part: &[u8]) -> Option<usize> {
        match self.rails.get_mut(id as usize)? {
            Rail::Shm(rail) if rail.direct.is_bad_source(part) => {
                self.end(id, BAD_SOURCE);
                None
            }
            Rail::Shm(rail) => rail.begin(head, part, self.settings.fragment_size),
            Rail::Loopback(rail) => {
                let taken = rail.begin(head, part);
                self.looped(id);
                taken
            }
            _ => self.add_to_log(id, |replay| {
                let len = replay.begin(head).then(|| replay.extend(part))?;
                Some(Added { result: len, begins: true, len, is_lent: false })
            }),
        }
    }

    fn extend(&mut self, id: LinkId, part: &[u8]) -> usize {
        match self.rails.get_mut(id as usize) {
            Some(Rail::Shm(rail)) if rail.direct.is_bad_source(part) => {
                self.end(id, BAD_SOURCE);
                0
            }
            Some(Rail::Shm(rail)) => rail.extend(part),
            Some(Rail::Loopback(_)) => self.begin(id, &Head::default(), part).unwrap_or(0),
            _ => {
                let add = |replay: &mut Replay| {
                    let len = replay.extend(part);
                    Some(Added { result: len, begins: false, len, is_lent: false })
                };
                self.add_to_log(id, add).unwrap_or(0)
            }
        }
    }

    unsafe fn lend(&mut self, id: LinkId, part: &[u8]) -> (usize, Option<Loan>) {
        if matches!(self.rails.get(id as usize), Some(Rail::Shm(_) | Rail::Loopback(_))) {
            return (self.extend(id, part), None);
        }
        let add = |replay: &mut Replay| {
            // SAFETY: the caller's promise.
            let (len, loan) = unsafe { replay.lend(part) };
            Some(Added { result: (len, loan), begins: false, len, is_lent: loan.is_some() })
        };
        self.add_to_log(id, add).unwrap_or_default()
    }

    fn recall(&mut self, id: LinkId, loan: Loan, urgent: bool) -> Recall {
        // If the link has ended, the engine is about to hear so, and the operation must fail.
        link::open(&mut self.table, id).map_or(Recall::Later, |link| link.replay.recall(loan, urgent))
    }

    fn may_redial(&self, id: LinkId) -> bool {
        matches!(self.table.get(id as usize), Some(Link::Lost(since)) if since.elapsed() >= FAIL_AT_ONCE_FOR)
    }

    fn park(&mut self, id: LinkId) {
        self.start_parking(id);
    }

    fn wake(&mut self, id: LinkId) {
        self.unpark(id);
    }

    fn dial(&mut self, id: LinkId) {
        self.replace(id, Link::Wanted);
    }

    fn hang_up(&mut self, id: LinkId) {
        let greeted = self.rail_number(id).is_some() && self.is_greeted(id);
        match (self.table.get_mut(id as usize), self.rails.get(id as usize)) {
            (Some(Link::Ended(_)), _) => {}
            // The peer may think the link up, and is owed a goodbye. The engine hangs up again when it has said that.
            (Some(Link::Open(link)), Some(rail)) if !(greeted || link.was_up || matches!(rail, Rail::None)) => {}
            (Some(Link::Open(link)), Some(Rail::Tcp(_) | Rail::Packet(_))) => {
                link.leaving = true;
                self.start_draining(id);
            }
            (Some(Link::Open(link)), _) if !link.replay.is_acknowledged() => link.leaving = true,
            // The peer has its own mapping of a ring, so what is in it has left.
            _ => self.end(id, selvedge_base::error::Error::Cancelled),
        }
    }

    fn expose(&mut self, id: LinkId, bytes: &[u8]) -> Option<Name> {
        let bits = match self.rails.get_mut(id as usize)? {
            Rail::Shm(rail) => rail.direct.expose(bytes),
            Rail::Loopback(rail) => rail.generation.name(bytes),
            _ => None,
        };
        self.name(id, bits?)
    }

    fn map(&mut self, key: RemoteKey) -> Option<MappedRegion> {
        MappedRegion::new(key)
    }

    unsafe fn offer(
        &mut self,
        id: LinkId,
        memory: Extent,
        handle: Option<&Registration>,
        writable: bool,
    ) -> Option<Name> {
        // SAFETY: the caller's promise.
        let bits = self.on_nic(id, |adapters| unsafe { adapters.offer(id, memory, handle, writable) })?;
        self.name(id, bits?)
    }

    fn keys(&mut self, id: LinkId, name: Name) -> Keys {
        self.bits(id, name).and_then(|bits| self.on_nic(id, |adapters| adapters.keys(id, bits))).unwrap_or_default()
    }

    unsafe fn pin(&mut self, id: LinkId, memory: Extent, handle: &Registration, rights: Rights) -> Option<Keys> {
        // SAFETY: the caller's promise.
        self.on_nic(id, |adapters| unsafe { adapters.pin(id, memory, handle, rights) })?
    }

    fn prepare_transfers(&mut self, id: LinkId) {
        self.on_nic(id, |adapters| adapters.prepare_transfers(id));
    }

    unsafe fn start_transfer(&mut self, id: LinkId, copying: Copying) -> Option<Transfer> {
        // SAFETY: the caller's promise.
        unsafe { self.start_on_nic(id, copying) }
    }

    fn advance_transfers(&mut self, id: LinkId) -> bool {
        self.on_nic(id, |adapters| adapters.advance_transfers(id)).unwrap_or(false)
    }

    fn conceal(&mut self, id: LinkId, name: Name) {
        if let Some(bits) = self.bits(id, name) {
            self.on_nic(id, |adapters| adapters.conceal(id, bits));
        }
    }

    unsafe fn grant(&mut self, id: LinkId, len: usize, is_exchange: bool) -> Option<u64> {
        let number = self.rail_number(id)?;
        let Rail::Shm(rail) = &mut self.rails[id as usize] else { return None };
        Some(rail.grant(len, is_exchange, self.settings.direct_threshold.is_none())? | number << TICKET_BITS)
    }

    fn pull(&mut self, id: LinkId, to: &mut [u8], from: Name) -> Pulled {
        let bits = self.bits(id, from);
        let Some(Rail::Shm(rail)) = self.rails.get_mut(id as usize) else { return Pulled::Failed };
        rail.pull(to, bits.unwrap_or(Generation::STALE)).unwrap_or_else(|error| {
            self.end(id, error);
            Pulled::Failed
        })
    }

    unsafe fn push(&mut self, id: LinkId, ticket: u64, from: &[u8], to: u64) -> bool {
        let is_current = self.rail_number(id) == Some(ticket >> TICKET_BITS);
        let Some(Rail::Shm(rail)) = self.rails.get_mut(id as usize) else { return false };
        is_current && rail.push(ticket & ((1 << TICKET_BITS) - 1), from, to)
    }

    fn is_revoked(&mut self, id: LinkId, name: Name) -> bool {
        match (self.bits(id, name), self.rails.get(id as usize)) {
            (Some(bits), Some(Rail::Shm(rail))) => rail.direct.is_revoked(bits),
            (Some(bits), Some(Rail::Loopback(rail))) => !Generation::is_current(bits, rail.generation.number()),
            _ => true,
        }
    }

    fn revoke(&mut self, id: LinkId) {
        match self.rails.get_mut(id as usize) {
            Some(Rail::Shm(rail)) => rail.revoke(),
            Some(Rail::Loopback(rail)) => _ = rail.generation.advance(),
            _ => _ = self.on_nic(id, |adapters| adapters.revoke(id)),
        }
        if let Some(link) = link::open(&mut self.table, id) {
            link.replay.return_loans();
        }
    }
}
