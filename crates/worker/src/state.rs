//! What a worker's owner has to itself, and one round of its progress.

use std::task::Waker;
use std::time::Instant;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_base::system::clock::{self, RunTime};
use selvedge_engine::{Engine, Face};
use selvedge_transport::{Event, Handshake, Links, Sleep};
use selvedge_wire::{Identity, LinkId, Outbox, PortId};

use crate::ages::Ages;
use crate::lost::{self, Doom};
use crate::pace::Pace;

pub struct State<F: Face> {
    pub pace: Pace,
    /// Whether a poll had only the hot rings to look at when that was last checked. Every session may end this.
    pub is_calm: bool,
    pub links: Links,
    pub engine: Engine<F>,
    /// Those who sleep until something happens.
    pub watchers: Vec<Waker>,
    pub ages: Ages,
    pub doom: Option<Doom>,
    /// The bytes of accesses that promised more, since one of those made progress.
    pub posted_in_runs: usize,
}

impl<F: Face> State<F> {
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        let delivered = self.links.poll_hot(&mut self.engine);
        delivered | if self.links.has_slow_work() { self.run_slow_work() } else { self.engine.flush(&mut self.links) }
    }

    #[inline(never)]
    fn run_slow_work(&mut self) -> bool {
        let mut any = self.links.poll_rest(&mut self.engine);
        while self.links.has_events()
            && let Some(event) = self.links.next_event()
        {
            self.handle(event);
            any = true;
        }
        if self.links.take_housekeeping_done() {
            if self.links.has_parking() {
                self.park_rails();
            }
            self.links.look_at_nics(self.engine.depends_on());
            self.ages.mark(self.engine.sequence());
            if self.engine.needs_ticks() {
                self.engine.tick(&mut self.links, RunTime::default().elapsed());
                any |= !self.engine.needs_ticks();
            }
        }
        any | self.engine.flush(&mut self.links) | self.links.finish_poll()
    }

    #[cold]
    fn park_rails(&mut self) {
        let Self { engine, links, .. } = self;
        links.park_idle(|links, link| engine.park(links, link));
        links.park_unused(|links, link, idle| !engine.is_unused(link) || idle && engine.park(links, link));
        links.probe_parked(engine.depends_on());
    }

    /// Makes every link wake the worker's descriptor, and says whether and how long the worker may sleep on it.
    pub fn arm(&mut self) -> Sleep {
        match self.links.arm() {
            Sleep::Until(alarm) if self.engine.needs_ticks() => {
                Sleep::Until(alarm.into_iter().chain([Instant::now() + clock::TICK]).min())
            }
            sleep => sleep,
        }
    }

    /// Starts the handshakes that the engine has asked for. It reports no outcome, so it may follow any call.
    #[inline]
    pub fn dial_wanted(&mut self) {
        while self.links.has_events()
            && let Some(link) = self.links.next_wanted()
        {
            self.dial(link);
        }
    }

    #[cold]
    fn dial(&mut self, link: LinkId) {
        let Some(never_answered) = self.engine.dialling(link) else { return self.links.remove(link) };
        let (port, address) = self.engine.dial_target(link);
        let (known, watched) = (self.engine.known_candidates(link), self.engine.is_watched(link));
        self.links.start_dialling(link, port, address, known, never_answered, watched);
    }

    #[cold]
    fn handle(&mut self, event: Event) {
        match event {
            Event::Wanted(link) => self.dial(link),
            Event::Connected { port, attempt, handshake } => self.connected(port, attempt, *handshake),
            Event::Linked(link, identity) => self.linked(link, identity),
            Event::Doubted(port, identity) => {
                self.engine.link_with(port, identity).inspect(|&link| self.links.probe(link));
            }
            Event::Stranded(link) if !self.engine.needs_rail(link) => self.links.park(link),
            Event::Stranded(link) | Event::Woken(link) => self.links.resume(link, self.engine.is_watched(link)),
            Event::Resumed(handshake) => self.links.change_rail(*handshake, &mut self.engine),
            Event::Unmade(link) => self.engine.link_unmade(&mut self.links, link),
            Event::Down(link, error, data) => self.down(link, error, &data),
        }
    }

    /// Dialling `link` has reached an endpoint that has a link with us.
    fn linked(&mut self, link: LinkId, identity: Identity) {
        if self.engine.dialling(link).is_none() || self.engine.found_linked(link, identity) {
            self.links.remove(link);
        } else {
            self.links.dial_again(link);
        }
    }

    fn connected(&mut self, port: PortId, attempt: Option<LinkId>, handshake: Handshake) {
        if let Some(identity) = handshake.info.address.identity().filter(|_| !handshake.connection)
            && let Some(old) = self.engine.link_with(port, identity)
            && !self.make_way(old, &handshake)
        {
            if let Some(link) = attempt {
                self.linked(link, identity);
            }
            return;
        }
        if let Some(link) = attempt {
            self.links.remove(link);
        }
        let attempt = attempt.filter(|&link| self.engine.dialling(link).is_some());
        let link = match handshake.connection {
            true => attempt,
            false => {
                let admitted = self.engine.admit(port, &handshake.info, attempt);
                if let (Some(link), &Err(error)) = (attempt, &admitted) {
                    self.down(link, error, &[]);
                }
                admitted.ok()
            }
        };
        let Some(link) = link else { return };
        let (info, data) = self.links.install(link, handshake);
        self.engine.link_opening(link, info, data);
    }

    /// Ends the link that a peer has, so that it can have a new one. Returns false if the old one is to stay.
    fn make_way(&mut self, old: LinkId, handshake: &Handshake) -> bool {
        if handshake.info.path == Path::Loopback {
            return !self.engine.is_up(old);
        } else if self.links.is_overtaken(old, handshake) {
            return false;
        }
        // The peer may have used the old link and left it before we ever looked at it.
        self.links.drain(old, &mut self.engine);
        if self.engine.is_up(old) {
            let error = self.links.take_end(old);
            self.down(old, error, &[]);
        }
        true
    }

    pub fn down(&mut self, link: LinkId, error: Error, data: &[u8]) {
        let local_pid = self.engine.local_peer(link).map(|peer| peer.pid);
        if self.links.settings().exit_on_lost_peer && self.doom.is_none() && !self.engine.is_leaving(link) {
            self.doom = lost::exit_for(self.engine.dial_target(link).1, error);
        }
        self.engine.link_down(link, error, data);
        if let Some(pid) = local_pid {
            selvedge_domain::release_shared_with(pid);
        }
    }

    /// Starts to close a port.
    pub fn begin_close(&mut self, port: PortId) {
        self.doom = None;
        self.links.stop_admitting(port);
        self.engine.begin_close(&mut self.links, port);
    }

    /// Names the peers that may miss something, since the time for closing is over.
    pub fn report_unclosed(&self, port: PortId) {
        for link in self.engine.links_of(port) {
            selvedge_base::fault!("closing without waiting longer for {:?}", self.engine.dial_target(link).1);
        }
    }

    /// Drops the links that a closing port still has, and forgets it. It fails if that loses what was promised.
    pub fn end_close(&mut self, port: PortId) -> Result<()> {
        self.report_unclosed(port);
        for link in self.engine.links_of(port) {
            self.links.remove(link);
            self.down(link, Error::Cancelled, &[]);
        }
        self.links.detach(port);
        self.engine.end_close(port)
    }

    pub fn ports(&self) -> Vec<PortId> {
        self.links.addresses().map(|(port, _)| port).collect()
    }
}
