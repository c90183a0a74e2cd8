//! Looks after packet rails now and then. Idle ones give up their sockets, and busy links get the better path.

use std::time::{Duration, Instant};

use selvedge_base::settings::Path;
use selvedge_wire::LinkId;

use crate::link::{self, Phase};
use crate::packet_rail::LOOK_EVERY;
use crate::rail::Rail;
use crate::{Links, Traffic};

/// A peer on which nothing depends is probed at one look in so many.
const SELDOM: u32 = 30;
/// A link is busy if it carries this much between two looks. A frame counts as a KiB more than it has.
const BUSY: u64 = 1 << 20;
/// A rail that has kept its device for so many looks makes up for earlier ones that did not.
const PROVEN: u32 = 5;
/// How long a link goes on with a worse path before it first tries again, and the most doublings of that.
/// It has left its device, or it is on TCP and has had a NIC, or it has never had one, which may be for good.
const RENEWALS: [(Duration, u32); 3] =
    [(Duration::from_millis(500), 7), (Duration::from_secs(2), 5), (Duration::from_secs(64), 4)];

fn weight(traffic: &Traffic) -> u64 {
    traffic.bytes_sent + traffic.bytes_received + ((traffic.frames_sent + traffic.frames_received) << 10)
}

impl Links {
    /// When a sleeper must wake for [`look_at_nics`](Self::look_at_nics).
    pub(crate) fn next_look_at_nics(&self) -> Option<Instant> {
        self.packets.as_ref().map(|packets| packets.next_look)
    }

    /// Without a socket only a probe tells of a death, so those are frequent where anything `depends_on` the peer.
    pub fn look_at_nics(&mut self, depends_on: impl Fn(LinkId) -> bool) {
        let Some(packets) = &mut self.packets else { return };
        packets.adapters.tend();
        if Instant::now() < packets.next_look {
            return;
        }
        packets.next_look = Instant::now() + LOOK_EVERY;
        if packets.all.is_empty() && std::mem::replace(&mut packets.was_unused, true) {
            // Nobody polls its devices now, and they hold locked memory.
            self.packets = None;
            return;
        }
        let mut waiting = 0usize;
        for &id in packets.all.iter() {
            let (Some(link), Rail::Packet(rail)) = (link::open(&mut self.table, id), &mut self.rails[id as usize])
            else {
                continue;
            };
            let (looks, weight) = (&mut rail.looks, weight(&rail.traffic));
            let gain = weight - std::mem::replace(&mut looks.weight, weight);
            let is_idle = gain == 0 && link.replay.is_resumed() && !packets.adapters.is_copying(id);
            looks.count += 1;
            looks.idle = if is_idle { looks.idle + 1 } else { 0 };
            looks.busy = if gain >= BUSY { looks.busy + 1 } else { 0 };
            link.history.is_busy = looks.busy > 0;
            if looks.count == PROVEN && !link.history.is_second_best && !packets.adapters.is_halted(id) {
                link.history.renewals = 0;
            }
            waiting += usize::from(looks.busy > 0 && rail.path == Path::Ud && link.history.is_second_best);
            if is_idle && !link.leaving && matches!(link.phase, Phase::Railed(_)) {
                packets.adapters.rest(id, link.leads());
            }
            if gain == 0 && (looks.count % SELDOM == 0 || depends_on(id)) {
                packets.adapters.keep_alive(id);
            }
            if packets.adapters.misses_socket(id) {
                looks.must_go = true;
                self.sockets.active.push(id);
            }
        }
        let lacking = waiting.saturating_sub(packets.adapters.spare_connections(true));
        self.displace(lacking);
    }

    /// Has the connections that have been idle for longest make way.
    fn displace(&mut self, count: usize) {
        let Some(packets) = &mut self.packets else { return };
        for _ in 0..count {
            let idleness = |&id: &LinkId| match &self.rails[id as usize] {
                Rail::Packet(rail) if rail.path.on_wire() == Path::Rc && rail.looks.idle > 0 && !rail.looks.must_go => {
                    Some(((!packets.adapters.has_lanes(id), rail.looks.idle), id))
                }
                _ => None,
            };
            let Some((_, id)) = packets.all.iter().filter_map(idleness).max() else { return };
            if let Rail::Packet(rail) = &mut self.rails[id as usize] {
                rail.looks.must_go = true;
                self.sockets.active.push(id);
            }
        }
    }

    /// Whether to let go of a rail, so that the two ends choose their path afresh.
    pub(crate) fn is_due_for_renewal(&mut self, id: LinkId, now: Instant) -> bool {
        let Some(link) = link::open(&mut self.table, id) else { return false };
        if link.leaving || !matches!(link.phase, Phase::Railed(_)) || !link.replay.is_resumed() {
            return false;
        }
        let (leads, history) = (link.leads(), &mut link.history);
        let (pause, doublings) = match &self.rails[id as usize] {
            Rail::Packet(rail) if rail.looks.must_go => return true,
            _ if !leads => return false,
            Rail::Packet(_) if self.packets.as_mut().is_some_and(|it| it.adapters.is_halted(id)) => RENEWALS[0],
            _ if !history.is_second_best => return false,
            // By the second look the peer has made room too.
            Rail::Packet(rail) if rail.path == Path::Ud && rail.looks.busy < 2 => return false,
            _ => RENEWALS[if history.has_had_nic { 1 } else { 2 }],
        };
        let is_due = now - *history.demoted_at.get_or_insert(now) >= pause * (1 << history.renewals.min(doublings));
        history.renewals += u32::from(is_due);
        is_due
    }
}
