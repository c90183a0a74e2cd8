//! All adapters of one worker, and the links that they serve.

mod adapter;
mod feed;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod negotiate;
mod negotiation;
mod notes;
mod transfers;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_wire::{Head, Inbox, LinkId};

use crate::copies::Copier;
use crate::link::{Link, Signal};
use crate::nics::{Locality, Nics};
use crate::table::Table;
use adapter::Adapter;
use negotiation::Negotiation;
pub use notes::Note;

/// Enough polls to empty any receive queue, and few enough to end while other peers keep sending.
const DRAIN_POLLS: usize = 4096;
/// How often the NICs are looked after, even if they have had no event.
const TEND_EVERY: Duration = Duration::from_secs(1);
/// How long a worker sleeps at a time if a device cannot wake it.
const NAP: Duration = Duration::from_millis(1);

/// A change in a link's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The path is agreed, and the link takes frames. If it is TCP, remove the link and use its socket.
    Up(Path),
    /// The link is over. Remove it.
    Down(Error),
    /// Both ends have done with the socket. Close it.
    Rested,
    /// The link has no socket, and cannot go on without one. Remove it, and meet the peer again.
    Stalled,
    /// A NIC has copied these bytes for the link, or has lost so many lanes.
    Carried {
        /// See [`Adapters::nic_name`].
        nic: u16,
        /// To the peer.
        written: usize,
        /// From the peer.
        read: usize,
        /// The lanes.
        losses: u32,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Socket {
    Open,
    /// We have asked to rest.
    Asked,
    /// We have agreed, so the peer may close it at any time.
    Agreed,
    Closed,
}

impl Socket {
    fn takes_notes(self) -> bool {
        matches!(self, Self::Open | Self::Asked)
    }
}

struct Peer {
    address: SocketAddr,
    /// The path in use or on trial, and the adapter for it.
    path: Path,
    adapter: Option<usize>,
    negotiation: Option<Negotiation>,
    socket: Socket,
    notes: VecDeque<(Note, Vec<u8>)>,
    /// Whether the socket may carry the frames for good.
    tcp_allowed: bool,
    /// Why the device gave up. That is an error only if the peer turns out not to be closing.
    broken: Option<Error>,
    leaving: bool,
}

/// The links of one worker that go by UDP or RDMA. Devices are opened when a link first needs them.
pub struct Adapters {
    settings: Settings,
    locality: Locality,
    /// It exists once a NIC has been needed.
    copier: Option<Box<Copier>>,
    adapters: Vec<Adapter>,
    peers: Table<Peer>,
    /// The peers that may have notes to send, or a probe to watch.
    talking: Vec<LinkId>,
    events: VecDeque<(LinkId, Event)>,
    epoll: OwnedFd,
    /// Readable when the NICs have events.
    nic_events: OwnedFd,
    tended_at: Instant,
    timer: OwnedFd,
}

impl Adapters {
    /// Starts with no links and no devices.
    pub fn new(settings: &Settings) -> Result<Self> {
        let failed = Error::system("making descriptors to wait on");
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(&failed)?;
        let nic_events = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(&failed)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).map_err(&failed)?;
        watch(&epoll, timer.as_fd())?;
        watch(&epoll, nic_events.as_fd())?;
        let (copier, adapters, peers, talking, events) = Default::default();
        let (settings, locality, tended_at) = (settings.clone(), Locality::here(), Instant::now());
        Ok(Self { settings, locality, copier, adapters, peers, talking, events, epoll, nic_events, tended_at, timer })
    }

    /// Uses these NICs, and not those of `libibverbs`. It must come before any link.
    pub fn use_nics(&mut self, nics: Arc<Nics>) -> Result<()> {
        nics.descriptors().try_for_each(|descriptor| watch(&self.nic_events, descriptor))?;
        self.copier = Some(Box::new(Copier::new(nics, self.locality, &self.settings)));
        Ok(())
    }

    /// The name of a NIC in an [`Event`].
    pub fn nic_name(&self, nic: u16) -> Option<&str> {
        Some(&self.copier.as_ref()?.nics().get(nic)?.site().name)
    }

    /// The NIC that carries a link's frames.
    pub fn nic_of(&mut self, link: LinkId) -> Option<u16> {
        self.adapter(link)?.nic()
    }

    /// The next change in a link's state.
    #[inline]
    pub fn next_event(&mut self) -> Option<(LinkId, Event)> {
        self.events.pop_front()
    }

    /// The path that the link has, or is trying.
    pub fn latest_path(&self, link: LinkId) -> Option<Path> {
        Some(self.peers.get(link)?.path)
    }

    /// The adapter of a link whose path is agreed.
    #[inline]
    fn agreed(&mut self, link: LinkId) -> Option<&mut Adapter> {
        let peer = self.peers.get_mut(link).filter(|peer| peer.negotiation.is_none())?;
        self.adapters.get_mut(peer.adapter?)
    }

    /// The adapter of a link, which may be on trial.
    #[inline]
    fn adapter(&mut self, link: LinkId) -> Option<&mut Adapter> {
        self.adapters.get_mut(self.peers.get_mut(link)?.adapter?)
    }

    fn end(&mut self, link: LinkId) -> Option<&mut Link> {
        self.adapter(link)?.link(link)
    }

    /// As [`Outbox::put`](selvedge_wire::Outbox::put). The frame leaves at [`dispatch`](Self::dispatch).
    #[inline]
    pub fn put(&mut self, link: LinkId, head: &Head, payload: &[u8]) -> bool {
        self.agreed(link).is_some_and(|adapter| adapter.put(link, head, payload))
    }

    /// Transmits a frame now, in a packet of its own, or does nothing. A burst is refused, since it is better gathered.
    #[inline(always)]
    pub fn send_alone(&mut self, link: LinkId, head: &Head, payload: &[u8]) -> bool {
        self.agreed(link).is_some_and(|adapter| adapter.send_alone(link, head, payload))
    }

    /// As [`Outbox::begin`](selvedge_wire::Outbox::begin). Only a `stable` frame may leave without a copy.
    ///
    /// # Safety
    /// As [`extend`](Self::extend).
    pub unsafe fn begin(&mut self, link: LinkId, head: &Head, part: &[u8], stable: bool) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.agreed(link)?.begin(link, head, part, stable) }
    }

    /// As [`Outbox::extend`](selvedge_wire::Outbox::extend). Without a copy, it takes nothing until all has arrived.
    ///
    /// # Safety
    /// In a stable frame, `part` must stay valid until it is reported taken, or the link is revoked, left or removed.
    pub unsafe fn extend(&mut self, link: LinkId, part: &[u8]) -> usize {
        // SAFETY: the caller's promise.
        self.agreed(link).map_or(0, |adapter| unsafe { adapter.extend(link, part) })
    }

    /// Transmits what a link has taken, or gathers it if it is part of a burst.
    #[inline]
    pub fn dispatch(&mut self, link: LinkId) {
        if let Some(adapter) = self.agreed(link) {
            adapter.dispatch(link);
        }
    }

    /// Delivers what the devices have already received. Call this before a link is given up.
    pub fn drain(&mut self, inbox: &mut dyn Inbox) {
        (0..DRAIN_POLLS).take_while(|_| self.poll_devices(inbox)).for_each(drop);
    }

    /// Forgets a link, its unsent packets and its transfers.
    pub fn remove(&mut self, link: LinkId) {
        self.leave_adapter(link);
        self.peers.remove(link);
        self.talking.retain(|&other| other != link);
        self.events.retain(|&(other, _)| other != link);
    }

    fn leave_adapter(&mut self, link: LinkId) {
        if let Some(copier) = &mut self.copier {
            copier.remove(link);
        }
        if let Some(adapter) = self.adapter(link) {
            adapter.close(link);
        }
        if let Some(peer) = self.peers.get_mut(link) {
            peer.adapter = None;
        }
    }

    /// Delivers what has come and sends what is due. Says whether anything happened.
    #[inline]
    pub fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        let happened = self.poll_devices(inbox);
        for index in 0..self.talking.len() {
            self.watch_probe(self.talking[index]);
        }
        // A peer that has closed counts what our NIC holds as delivered.
        if self.events.iter().any(|(_, event)| matches!(event, Event::Down(_) | Event::Stalled)) {
            self.drain(inbox);
        }
        happened
    }

    #[inline]
    fn poll_devices(&mut self, inbox: &mut dyn Inbox) -> bool {
        let mut happened = self.copier.as_mut().is_some_and(|copier| copier.poll());
        for adapter in &mut self.adapters {
            happened |= adapter.poll(inbox);
        }
        happened |= self.handle_signals();
        self.pass_news();
        happened
    }

    #[inline]
    fn handle_signals(&mut self) -> bool {
        let mut any = false;
        while let Some((link, signal)) = self.adapters.iter_mut().find_map(|it| it.next_signal()) {
            any = true;
            let met = self.peers.get_mut(link).is_some_and(|peer| peer.negotiation.is_none());
            match signal {
                // A goodbye says more than the device's error after it.
                Signal::Failed(error) => self.events.push_front((link, Event::Down(error))),
                Signal::Control(control) => self.handle_control(link, control),
                Signal::Ask if met => self.ask(link),
                Signal::Broken(error) if met => self.handle_break(link, error),
                // The probe decides.
                Signal::Ask | Signal::Broken(_) => {}
            }
        }
        any
    }

    /// Reads the NICs' events, and lets go of what nobody needs. Call it about ten times a second.
    pub fn tend(&mut self) {
        let Some(copier) = &mut self.copier else { return };
        let mut space = [std::mem::MaybeUninit::uninit(); 1];
        let ready = epoll::wait(&self.nic_events, &mut space, Some(&Timespec::default()));
        if ready.is_ok_and(|(events, _)| events.is_empty()) && self.tended_at.elapsed() < TEND_EVERY {
            return;
        }
        self.tended_at = Instant::now();
        copier.nics().tend();
        copier.look();
        self.adapters.iter_mut().for_each(Adapter::look);
        self.pass_news();
    }

    /// Whether the later sends of a burst wait for a poll or a [`flush`](Self::flush).
    #[inline]
    pub fn is_gathering(&self) -> bool {
        self.adapters.iter().any(|adapter| adapter.is_gathering())
    }

    /// Sends what has been gathered.
    #[inline]
    pub fn flush(&mut self) {
        self.adapters.iter_mut().filter(|adapter| adapter.is_gathering()).for_each(|it| it.flush());
    }

    /// Makes the descriptor readable when there is something to poll for, timers included. False means that there
    /// is something now.
    pub fn arm(&mut self) -> bool {
        self.tend();
        let idle = self.adapters.iter_mut().all(Adapter::arm) && self.copier.as_mut().is_none_or(|it| it.arm());
        let naps =
            self.adapters.iter().any(Adapter::needs_naps) || self.copier.as_mut().is_some_and(|it| it.needs_naps());
        let probes = self.talking.iter().filter_map(|&link| self.peers.get(link)?.negotiation.as_ref());
        let deadlines = self.adapters.iter().map(Adapter::deadline).chain([naps.then(|| Instant::now() + NAP)]);
        let first = deadlines.chain(probes.map(Negotiation::deadline)).flatten().min();
        // A time of zero stops the timer.
        let wait = first.map(|at| at.saturating_duration_since(Instant::now()).max(Duration::from_micros(1)));
        let it_value = wait.and_then(|wait| wait.try_into().ok()).unwrap_or_default();
        let time = Itimerspec { it_interval: Timespec::default(), it_value };
        let set = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time).is_ok();
        idle && set && self.events.is_empty()
    }
}

impl AsFd for Adapters {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// The ports of one device share a descriptor.
fn watch(epoll: &OwnedFd, descriptor: BorrowedFd) -> Result<()> {
    match epoll::add(epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        added => added.map_err(Error::system("watching a device")),
    }
}
