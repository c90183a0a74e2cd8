//! All adapters of one worker, and what their links say through their sockets.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Weak;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths, Settings};
use selvedge_domain::{Extent, NicPin};
use selvedge_wire::{Head, Inbox, LinkId, Transfer};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use crate::adapter::{Adapter, Offer};
use crate::link::Signal;
use crate::negotiation::{Negotiation, Step};
use crate::{find, place, take};

/// Enough polls to empty any receive queue, and few enough to end while other peers keep sending.
const DRAIN_POLLS: usize = 4096;

/// What one end tells the other through their socket. Its payload is at most [`WHOLE_MAX`](selvedge_wire::WHOLE_MAX).
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Note {
    /// How a step of the negotiation went. The payload is empty if it failed.
    Step = 1,
    /// Do you run?
    Ask,
    /// I run, and am not about to close.
    Answer,
    /// I have left the device. Send through the socket.
    Halt,
    /// A packet of a halted link.
    Packet,
}

impl Note {
    /// The reverse of `note as u8`.
    pub fn from_byte(byte: u8) -> Result<Self> {
        Self::try_read_from_bytes(&[byte]).map_err(|_| Error::Malformed("a note is of no known kind"))
    }
}

/// A change in a link's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The path is agreed, and the link takes frames. If it is TCP, remove the link and use its socket.
    Up(Path),
    /// The link is over. Remove it.
    Down(Error),
}

struct Peer {
    socket: SocketAddr,
    /// The path in use or on trial.
    path: Path,
    negotiation: Option<Negotiation>,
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
    adapters: [Option<Box<Adapter>>; Path::ALL.len()],
    peers: Vec<Option<Peer>>,
    /// The peers that may have notes to send, or a probe to watch.
    talking: Vec<LinkId>,
    events: VecDeque<(LinkId, Event)>,
    epoll: OwnedFd,
    timer: OwnedFd,
}

impl Adapters {
    /// Starts with no links and no devices.
    pub fn new(settings: &Settings) -> Result<Self> {
        let failed = Error::system("making descriptors to wait on");
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(&failed)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).map_err(&failed)?;
        watch(&epoll, timer.as_fd())?;
        let (adapters, peers, talking, events) = Default::default();
        Ok(Self { settings: settings.clone(), adapters, peers, talking, events, epoll, timer })
    }

    /// Starts looking for a path to the peer whose socket is at `socket`. The peer must be given the same `shared`.
    pub fn meet(&mut self, link: LinkId, socket: SocketAddr, shared: Paths) {
        let peer = Peer {
            socket,
            path: Path::Tcp,
            negotiation: Some(Negotiation::new(shared)),
            notes: VecDeque::new(),
            tcp_allowed: shared.contains(Path::Tcp),
            broken: None,
            leaving: false,
        };
        place(&mut self.peers, link, peer);
        self.try_next_path(link);
    }

    fn try_next_path(&mut self, link: LinkId) {
        self.adapter(link).into_iter().for_each(|adapter| adapter.close(link));
        let Some(peer) = find(&mut self.peers, link) else { return };
        let Some(negotiation) = &mut peer.negotiation else { return };
        match negotiation.next_path() {
            None => self.events.push_back((link, Event::Down(negotiation.failure))),
            Some(Path::Tcp) => {
                peer.path = Path::Tcp;
                self.settle(link);
            }
            Some(path) => {
                peer.path = path;
                let socket = peer.socket;
                let offer = self.open(path).and_then(|adapter| adapter.open(link, socket));
                self.report_step(link, offer.map(|offer| offer.as_bytes().to_vec()));
            }
        }
    }

    fn open(&mut self, path: Path) -> Result<&mut Adapter> {
        Ok(match &mut self.adapters[path as usize] {
            Some(adapter) => adapter,
            missing => {
                let adapter = Box::new(Adapter::new(&self.settings, path)?);
                watch(&self.epoll, adapter.descriptor())?;
                missing.insert(adapter)
            }
        })
    }

    fn report_step(&mut self, link: LinkId, outcome: Result<Vec<u8>>) {
        let Some(Peer { negotiation: Some(negotiation), path, socket, .. }) = find(&mut self.peers, link) else {
            return;
        };
        negotiation.ours = Some(outcome.is_ok());
        if let Err(error) = outcome {
            selvedge_base::fault!("{path} cannot be used with {socket}: {error}");
            negotiation.failure = error;
        }
        self.say(link, Note::Step, outcome.unwrap_or_default());
        self.finish_step(link);
    }

    /// Moves on, if both ends have spoken.
    fn finish_step(&mut self, link: LinkId) {
        let Some(peer) = find(&mut self.peers, link) else { return };
        let Some(negotiation) = peer.negotiation.as_mut().filter(|it| it.ours.is_some() && !it.theirs.is_empty())
        else {
            return;
        };
        let (ours, theirs) =
            (negotiation.ours.take() == Some(true), negotiation.theirs.pop_front().unwrap_or_default());
        if ours && theirs.is_empty() {
            negotiation.failure = Error::Unreachable("it could not set up any path that we share");
        }
        if !ours || theirs.is_empty() {
            return self.try_next_path(link);
        }
        let Some(step) = negotiation.next_step() else { return self.settle(link) };
        negotiation.step = step;
        let Some(adapter) = self.adapter(link) else { return };
        if step == Step::Connect {
            let offer = Offer::read_from_bytes(&theirs).map_err(|_| Error::Malformed("an offer has the wrong size"));
            let connected = offer.and_then(|offer| adapter.connect(link, &offer));
            self.report_step(link, connected.map(|()| vec![1]));
        } else {
            adapter.greet(link);
            self.watch_probe(link);
        }
    }

    fn settle(&mut self, link: LinkId) {
        let Some(peer) = find(&mut self.peers, link) else { return };
        peer.negotiation = None;
        self.events.push_back((link, Event::Up(peer.path)));
        if std::mem::take(&mut peer.leaving) {
            self.leave(link);
        } else if self.adapter(link).and_then(|adapter| adapter.link(link)).is_some_and(|end| end.is_halted()) {
            self.handle_break(link, Error::NetworkSilent);
        }
    }

    fn watch_probe(&mut self, link: LinkId) {
        let deadline = find(&mut self.peers, link).and_then(|peer| peer.negotiation.as_ref()?.deadline());
        let (Some(deadline), Some(end)) = (deadline, self.adapter(link).and_then(|it| it.link(link))) else { return };
        if end.heard && !end.is_halted() {
            self.report_step(link, Ok(vec![1]));
        } else if end.is_halted() || Instant::now() >= deadline {
            self.report_step(link, Err(Error::Unreachable("no packet came through")));
        } else {
            self.attend(link);
        }
    }

    fn say(&mut self, link: LinkId, note: Note, payload: Vec<u8>) {
        if let Some(peer) = find(&mut self.peers, link) {
            peer.notes.push_back((note, payload));
            self.attend(link);
        }
    }

    fn attend(&mut self, link: LinkId) {
        if !self.talking.contains(&link) {
            self.talking.push(link);
        }
    }

    /// Takes a note from the peer's socket. After an error, remove the link.
    pub fn handle_note(&mut self, link: LinkId, note: Note, payload: &[u8], inbox: &mut dyn Inbox) -> Result<()> {
        let Some(peer) = find(&mut self.peers, link) else { return Ok(()) };
        match (note, &mut peer.negotiation) {
            // The peer needs our word on one step before it can speak of the one after the next.
            (Note::Step, Some(negotiation)) if negotiation.theirs.len() < 2 => {
                negotiation.theirs.push_back(payload.to_vec());
                self.finish_step(link);
            }
            (Note::Step, _) | (_, Some(_)) => return Err(Error::Malformed("a note came out of turn")),
            (Note::Ask, None) if peer.leaving || peer.notes.iter().any(|(note, _)| *note == Note::Answer) => {}
            (Note::Ask, None) => self.say(link, Note::Answer, Vec::new()),
            (Note::Answer, None) => match peer.broken.take() {
                Some(error) if peer.tcp_allowed => {
                    selvedge_base::fault!("{} to {} failed, so TCP takes over: {error}", peer.path, peer.socket);
                }
                Some(error) => {
                    selvedge_base::fault!("{} to {} failed: {error}", peer.path, peer.socket);
                    return Err(Error::NetworkSilent);
                }
                None => {
                    let end = self.adapter(link).and_then(|adapter| adapter.link(link));
                    end.into_iter().for_each(|end| end.watchdog.handle_answer());
                }
            },
            (Note::Halt, None) => self.halt(link),
            (Note::Packet, None) => {
                self.adapter(link).into_iter().for_each(|adapter| adapter.receive_spilled(payload, inbox));
                self.handle_signals();
            }
        }
        Ok(())
    }

    /// Offers waiting notes to `send`, which writes one whole to the link's socket or refuses it.
    #[inline]
    pub fn send_notes(&mut self, mut send: impl FnMut(LinkId, Note, &[u8]) -> bool) {
        self.talking.retain(|&link| {
            let Some(peer) = find(&mut self.peers, link) else { return false };
            while peer.notes.pop_front_if(|(note, payload)| send(link, *note, payload)).is_some() {}
            if !peer.notes.is_empty() || peer.negotiation.is_some() {
                return true;
            }
            let Some(adapter) = &mut self.adapters[peer.path as usize] else { return false };
            adapter.spill(link, |packet| send(link, Note::Packet, packet));
            adapter.link(link).is_some_and(|end| end.is_halted())
        });
    }

    /// The next change in a link's state.
    #[inline]
    pub fn next_event(&mut self) -> Option<(LinkId, Event)> {
        self.events.pop_front()
    }

    /// The link's path, once it is agreed. Frames may arrive a moment earlier.
    pub fn path(&self, link: LinkId) -> Option<Path> {
        self.peers.get(link as usize)?.as_ref().filter(|peer| peer.negotiation.is_none()).map(|peer| peer.path)
    }

    /// The path that the link has, or is trying.
    pub fn latest_path(&self, link: LinkId) -> Option<Path> {
        Some(self.peers.get(link as usize)?.as_ref()?.path)
    }

    /// Whether any link is negotiation or halted, or has notes to send.
    #[inline]
    pub fn needs_sockets(&self) -> bool {
        !self.talking.is_empty()
    }

    /// The adapter of a link whose path is agreed.
    #[inline]
    fn agreed(&mut self, link: LinkId) -> Option<&mut Adapter> {
        let peer = find(&mut self.peers, link).filter(|peer| peer.negotiation.is_none())?;
        self.adapters[peer.path as usize].as_deref_mut()
    }

    /// The adapter of a link, which may be on trial.
    #[inline]
    fn adapter(&mut self, link: LinkId) -> Option<&mut Adapter> {
        self.adapters[find(&mut self.peers, link)?.path as usize].as_deref_mut()
    }

    /// As [`Outbox::put`](selvedge_wire::Outbox::put).
    #[inline]
    pub fn put(&mut self, link: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        self.agreed(link).is_some_and(|adapter| adapter.put(link, head, [first, second]))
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
    /// In a stable frame, `part` must stay valid until it is reported taken, or the link is left or removed.
    pub unsafe fn extend(&mut self, link: LinkId, part: &[u8]) -> usize {
        // SAFETY: the caller's promise.
        self.agreed(link).map_or(0, |adapter| unsafe { adapter.extend(link, part) })
    }

    /// Lets the peer read or write this memory, and no other, with the handle that this returns.
    ///
    /// # Safety
    /// `memory` must stay valid until it is concealed, or the link is left or removed.
    pub unsafe fn offer(&mut self, link: LinkId, memory: Extent, writable: bool) -> Option<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.agreed(link)?.offer(link, memory, writable) }
    }

    /// Takes back what [`offer`](Self::offer) allowed.
    pub fn conceal(&mut self, link: LinkId, handle: u64) {
        self.agreed(link).into_iter().for_each(|adapter| adapter.conceal(link, handle));
    }

    /// As [`Outbox::start_transfer`](selvedge_wire::Outbox::start_transfer).
    ///
    /// # Safety
    /// `memory` must stay valid until the transfer is over, its NIC pin is ended, or the link is left or removed.
    pub unsafe fn start_transfer(
        &mut self,
        link: LinkId,
        transfer: Transfer,
        memory: Extent,
        handle: u64,
    ) -> Option<Weak<dyn NicPin>> {
        // SAFETY: the caller's promise.
        unsafe { self.agreed(link)?.start_transfer(link, transfer, memory, handle) }
    }

    /// Advances a transfer. It is ready with its length, or with nothing if it has failed.
    pub fn poll_transfer(&mut self, link: LinkId, transfer: Transfer) -> Poll<Option<usize>> {
        self.agreed(link).map_or(Poll::Ready(None), |adapter| adapter.poll_transfer(link, transfer))
    }

    /// Prepares to close a link. The device touches none of its memory from now on, and what may not have arrived
    /// leaves as notes. So closing depends neither on the peer polling nor on a lost packet being sent again.
    pub fn leave(&mut self, link: LinkId) {
        let Some(peer) = find(&mut self.peers, link) else { return };
        if !std::mem::replace(&mut peer.leaving, true) && self.agreed(link).is_some() {
            self.halt(link);
            self.say(link, Note::Halt, Vec::new());
        }
    }

    fn halt(&mut self, link: LinkId) {
        self.adapter(link).into_iter().for_each(|adapter| adapter.halt(link));
        self.attend(link);
    }

    /// Whether the link has left its device, so that its packets go as notes.
    pub fn is_halted(&mut self, link: LinkId) -> bool {
        self.agreed(link).and_then(|adapter| adapter.link(link)).is_some_and(|end| end.is_halted())
    }

    /// Whether everything that the link took has arrived or has gone into its socket.
    pub fn is_drained(&mut self, link: LinkId) -> bool {
        find(&mut self.peers, link).is_none_or(|peer| peer.notes.is_empty())
            && self.adapter(link).and_then(|adapter| adapter.link(link)).is_none_or(|end| end.is_drained())
    }

    /// Delivers what the devices have already received. Call this when a socket has hung up.
    pub fn drain(&mut self, inbox: &mut dyn Inbox) {
        (0..DRAIN_POLLS).take_while(|_| self.poll(inbox)).for_each(drop);
    }

    /// Forgets a link and its unsent packets.
    pub fn remove(&mut self, link: LinkId) {
        self.adapter(link).into_iter().for_each(|adapter| adapter.close(link));
        take(&mut self.peers, link);
        self.talking.retain(|&other| other != link);
        self.events.retain(|&(other, _)| other != link);
    }

    /// Delivers what has come and sends what is due. Says whether anything happened.
    #[inline]
    pub fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        let mut happened = false;
        for adapter in self.adapters.iter_mut().flatten() {
            happened |= adapter.poll(inbox);
        }
        happened |= self.handle_signals();
        for index in 0..self.talking.len() {
            self.watch_probe(self.talking[index]);
        }
        happened
    }

    #[inline]
    fn handle_signals(&mut self) -> bool {
        let mut any = false;
        while let Some((link, signal)) = self.adapters.iter_mut().flatten().find_map(|it| it.next_signal()) {
            any = true;
            let met = find(&mut self.peers, link).is_some_and(|peer| peer.negotiation.is_none());
            match signal {
                Signal::Failed(error) => self.events.push_back((link, Event::Down(error))),
                Signal::Ask if met => self.say(link, Note::Ask, Vec::new()),
                Signal::Broken(error) if met => self.handle_break(link, error),
                // The probe decides.
                Signal::Ask | Signal::Broken(_) => {}
            }
        }
        any
    }

    /// A device also gives up on a peer that is closing, whose last packets and goodbye are still in the socket.
    fn handle_break(&mut self, link: LinkId, error: Error) {
        find(&mut self.peers, link).into_iter().for_each(|peer| peer.broken = Some(error));
        self.say(link, Note::Ask, Vec::new());
        self.say(link, Note::Halt, Vec::new());
    }

    /// Whether the later sends of a burst wait for a poll or a [`flush`](Self::flush).
    #[inline]
    pub fn is_gathering(&self) -> bool {
        self.adapters.iter().flatten().any(|adapter| adapter.is_gathering())
    }

    /// Sends what has been gathered.
    #[inline]
    pub fn flush(&mut self) {
        self.adapters.iter_mut().flatten().filter(|adapter| adapter.is_gathering()).for_each(|it| it.flush());
    }

    /// Makes the descriptor readable when there is something to poll for, timers included. False means that there
    /// is something now.
    pub fn arm(&mut self) -> bool {
        let idle = self.adapters.iter_mut().flatten().all(|adapter| adapter.arm());
        let probes = self.talking.iter().filter_map(|&link| self.peers[link as usize].as_ref()?.negotiation.as_ref());
        let deadlines = self.adapters.iter().flatten().map(|adapter| adapter.deadline());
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

fn watch(epoll: &OwnedFd, descriptor: BorrowedFd) -> Result<()> {
    epoll::add(epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .map_err(Error::system("watching a device"))
}
