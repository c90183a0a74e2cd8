//! Gives a TCP rail further sockets while bulk data waits: on each pair of interfaces, and more on one if that helps.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use selvedge_wire::{Inbox, LinkId};

use crate::fault::Loss;
use crate::handshake::{Joined, NotJoined, Route, join};
use crate::link::{self, Open, Phase};
use crate::mailbox::{AttemptId, Ending};
use crate::rail::Rail;
use crate::striping::{IDLE, STALLED_AFTER, Striping};
use crate::tcp::{Stage, Stream, TcpRail};
use crate::{Links, crowding};

/// The most sockets for one peer, unless the settings say.
const SOCKETS_MAX: usize = 32;
/// A worker that sends bulk to more peers at once than this keeps its NICs busy without further sockets.
const LINKS_MAX: usize = 16;
/// Calls begin once bytes have waited for this long.
const WAITED: Duration = Duration::from_millis(1);
const TEND_EVERY: Duration = Duration::from_micros(500);
/// How often a sleeper looks at a striped rail, since no event announces that a socket is late.
const SLEEPERS_LOOK: Duration = Duration::from_millis(25);

impl Open {
    /// Within a host there is only one way, and more sockets would only cost.
    fn could_stripe(&self, rail: &TcpRail) -> bool {
        let is_remote = |route: &Route| {
            route.link.port.settings.rails != Some(1) && !route.link.port.is_local(rail.subflows()[0].ends.1)
        };
        self.route.as_ref().is_some_and(is_remote)
    }

    /// Says whether a rail turns to stripes when bulk data waits.
    pub(crate) fn allow_stripes(&self, rail: &mut TcpRail, now: Instant) {
        rail.may_stripe = self.could_stripe(rail) && self.striping.as_ref().is_none_or(|it| now >= it.single_until);
    }

    fn is_staying(&self) -> bool {
        !self.leaving && matches!(self.phase, Phase::Railed(_))
    }

    /// Whether its first socket gets no answer. Then even a link that leaves, or is short of descriptors, needs another.
    fn is_stalled(&self) -> bool {
        matches!(self.phase, Phase::Railed(_)) && self.striping.as_ref().is_some_and(|it| it.is_stalled)
    }
}

impl Links {
    fn tcp(&mut self, id: LinkId) -> Option<(&mut Open, &mut TcpRail)> {
        let Rail::Tcp(rail) = self.rails.get_mut(id as usize)? else { return None };
        Some((link::open(&mut self.table, id)?, rail))
    }

    fn sockets_max(&self) -> usize {
        self.settings.rails.unwrap_or(SOCKETS_MAX)
    }

    /// When a sleeper must look at the striped rails. A stopped peer may hold one up for any time, so the pauses grow.
    pub(crate) fn next_look_at_stripes(&self, longest: Duration) -> Option<Instant> {
        let pause = |&id: &LinkId| match &self.table[id as usize] {
            link::Link::Open(link) if let Some(it) = &link.striping => it.sent.0.max(it.received.0).elapsed() / 8,
            _ => Duration::ZERO,
        };
        self.sockets.striped.iter().map(pause).min().map(|pause| Instant::now() + pause.min(longest).max(SLEEPERS_LOOK))
    }

    /// Opens and closes the sockets of the rails that are striped.
    #[inline(never)]
    pub(crate) fn tend_stripes(&mut self) {
        let now = Instant::now();
        for at in (0..self.sockets.striped.len()).rev() {
            let id = self.sockets.striped[at];
            let Some((link, rail)) = self.tcp(id) else { continue };
            let striping = link.striping.get_or_insert_with(|| Striping::new(now));
            if now >= striping.next_look || rail.has_lost() {
                striping.next_look = now + TEND_EVERY;
                self.remove_lost_sockets(id, now);
                self.tend(id, now);
            }
        }
    }

    fn tend(&mut self, id: LinkId, now: Instant) {
        let (most, is_crowded, is_one_of_many) =
            (self.sockets_max(), self.parking.crowding.is_crowded(), self.sockets.striped.len() > LINKS_MAX);
        let Some((link, rail)) = self.tcp(id) else { return };
        let stays = link.is_staying() && !is_crowded || link.is_stalled();
        let Open { striping: Some(striping), route: Some(route), replay, rail: number, tallies, .. } = link else {
            return;
        };
        rail.look(replay, now);
        striping.plan.prepare(*number, rail, route);
        rail.newly_open().for_each(|ends| striping.plan.note_success(ends));
        rail.shun(|ends| striping.plan.is_slow(ends));
        let is_held_up =
            striping.is_stalled || replay.stream_len() - replay.confirmed() >= IDLE.0 && !rail.has_delivered(replay);
        let (sends, is_active) = striping.activity(rail, is_held_up, now);
        let (plan, is_stalled) = (&mut striping.plan, striping.is_stalled);
        if let Some(carried) = rail.striped().filter(|_| sends) {
            tallies.note_rates(rail.subflows(), carried);
        }
        let is_alone = rail.subflows().len() == 1 && !plan.has_calls();
        let single_until = if is_one_of_many && is_alone { Some(now + IDLE.1) } else { plan.is_single_until(now) };
        let has_waited = rail.striped().is_some_and(|carried| carried.busy >= WAITED);
        if !(stays && is_active) {
            plan.rest();
            (1..rail.subflows().len()).for_each(|at| rail.retire(at));
        } else if sends && has_waited {
            plan.observe(rail, most, now);
        }
        while let Some(at) = plan.surplus(rail, is_stalled) {
            rail.retire(at);
        }
        let wants_more = stays && is_active && (is_stalled || single_until.is_none());
        if !wants_more && !plan.has_calls() && rail.stop_stripes(replay) {
            plan.rest();
            striping.single_until = single_until.unwrap_or(if stays { now } else { now + IDLE.1 });
            link.allow_stripes(rail, now);
            self.sockets.striped.remove(id);
        } else if wants_more && (sends && has_waited || is_stalled) {
            self.call_for_sockets(id, now);
        }
        self.sent_on(id);
    }

    fn call_for_sockets(&mut self, id: LinkId, now: Instant) {
        let most = self.sockets_max();
        while let Some((Open { striping: Some(striping), route: Some(route), rail: number, .. }, rail)) = self.tcp(id)
            && let Some((ends, to)) = striping.plan.next_call(rail, most, striping.is_stalled, now)
            && crowding::spare().max(usize::from(striping.is_stalled && rail.subflows().len() == 1))
                > striping.plan.calls()
        {
            let (link, peer, number) = (route.link.clone(), route.address, *number);
            let (serial, task) = self.spawn_attempt(id, link.port.clone(), async move {
                let socket = join(&link, peer, number, ends.0, to).await;
                Ending::Joined(Joined { link, rail: number, socket })
            });
            if let Some(striping) = link::open(&mut self.table, id).and_then(|link| link.striping.as_mut()) {
                striping.plan.add_call(serial, ends, task);
            }
        }
    }

    /// Takes the outcome of a call for a further socket: ours if there is an `attempt`, and else the peer's.
    pub(crate) fn handle_join(
        &mut self,
        Joined { link: end, rail: number, socket }: Joined,
        attempt: Option<AttemptId>,
    ) {
        let (Some(&id), most, mailbox, now) = (end.id.get(), self.sockets_max(), self.mailbox.clone(), Instant::now())
        else {
            return;
        };
        let Some((link, rail)) = self.tcp(id) else { return };
        let is_its = link.rail == number && link.route.as_ref().is_some_and(|route| Arc::ptr_eq(&route.link, &end));
        // The peer may have read our goodbye on another socket, and the first cannot say so. A call for a rail finds out.
        if is_its && link.is_stalled() && matches!(socket, Err(NotJoined::Forgotten)) {
            return self.lose_rail(id, Loss::HungUp);
        }
        let is_wanted = link.is_staying() || link.is_stalled();
        let is_welcome = is_its && is_wanted && link.replay.is_resumed() && rail.subflows().len() < most;
        let socket = socket.ok().filter(|socket| is_welcome && mailbox.watch(socket.as_fd(), id).is_ok());
        let striping = link.striping.get_or_insert_with(|| Striping::new(now));
        match attempt.and_then(|attempt| striping.plan.end_call(attempt.serial)) {
            Some(ends) if socket.is_none() => striping.plan.note_failure(ends, now),
            _ => {}
        }
        if let Some(socket) = socket {
            striping.received.0 = now;
            rail.join(Stream::new(socket), attempt.is_some(), &mut link.replay, now);
            self.sent_on(id);
        }
    }

    fn remove_lost_sockets(&mut self, id: LinkId, now: Instant) {
        while let Some(subflow) = self.tcp(id).and_then(|(_, rail)| rail.remove_lost(now)) {
            _ = epoll::delete(&self.mailbox.epoll, &subflow.stream);
            let Some(link) = link::open(&mut self.table, id) else { return };
            let (ends, loss) = (subflow.ends, subflow.loss().filter(|_| link.is_staying()));
            link.tallies.add_socket(&subflow, loss.is_some());
            if let (Some(loss), Some(route)) = (loss, &link.route) {
                selvedge_base::fault!(
                    "lost a connection from {} to {:?} at {}, and others go on: {loss}",
                    ends.0,
                    route.address,
                    ends.1
                );
            }
            if subflow.stage != Stage::Lost(Loss::HungUp) {
                subflow.stream.abandon();
            }
            // A peer that closes what it has just taken has no room for it.
            if let Some(striping) = link.striping.as_mut().filter(|_| loss.is_some() || subflow.read == 0) {
                striping.plan.note_failure(ends, now);
            }
        }
    }

    /// Looks for sockets that get no answer. It is for housekeeping.
    pub(crate) fn check_sockets_of(&mut self, id: LinkId, now: Instant, inbox: &mut impl Inbox) {
        let silence = self.settings.silence_timeout();
        let Some((link, rail)) = self.tcp(id) else { return };
        link.allow_stripes(rail, now);
        let has_other_ways =
            link.route.as_ref().is_some_and(|route| route.adverts.len() > 1) && link.could_stripe(rail);
        let first = &rail.subflows()[0].stream;
        let is_stalled = (has_other_ways || rail.subflows().len() > 1)
            && link.replay.is_resumed()
            && !first.is_acknowledged()
            && first.is_unanswered(STALLED_AFTER);
        if is_stalled && matches!(link.phase, Phase::Railed(_)) {
            link.striping.get_or_insert_with(|| Striping::new(now));
            rail.start_stripes(&mut link.replay, now);
        }
        if let Some(striping) = &mut link.striping {
            striping.is_stalled = is_stalled;
        }
        let silent = rail.find_silent(silence);
        if let Some(ends) = silent {
            self.drain(id, inbox);
            if let Some((_, rail)) = self.tcp(id) {
                rail.lose(ends, Loss::Silent);
            }
        }
        if is_stalled || silent.is_some() {
            self.sent_on(id);
        }
    }
}
