//! An endpoint and its peers.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use selvedge_domain::Domain;
use selvedge_worker::{Binding, Owed, PeerId, PortId, PortOptions, QueueId, Shortcut, Worker};

use crate::completion_table::{CompletionTable, Session};
use crate::operation::State;
use crate::slots::Party;
use crate::waiter::Sleepers;
use crate::{Address, Builder, Error, Limits, Next, Operation, Path, Result, Settings, ToAddress};

/// One party to communication. It reaches local peers by shared memory and others by the best network.
///
/// Clones are cheap, name the same endpoint, and may go to any thread. Dropping the last one closes it, which first
/// lets finished sends leave; the process's exit does the same. Only [`close`](Self::close) says whether they arrived.
#[derive(Clone)]
pub struct Endpoint {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub worker: Worker<CompletionTable>,
    pub regions: Arc<Domain>,
    pub queue: QueueId,
    pub replies: QueueId,
    /// The number of the next call.
    pub calls: AtomicU64,
    pub sleepers: Sleepers,
    pub timeout: Option<Duration>,
    pub allows_shm: bool,
    close_timeout: Duration,
    /// Tells this endpoint's peers from those of others.
    number: u32,
    port: PortId,
    address: Address,
    socket: SocketAddr,
}

/// Another endpoint, as one [`Endpoint`] knows it. It comes from [`Endpoint::connect`] or with a message.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer {
    pub(crate) id: PeerId,
    pub(crate) endpoint: u32,
}

/// A change in a peer's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A link to the peer was made, by either side.
    PeerUp(Peer),
    /// The peer is gone, and its unfinished operations have failed. [`Error::PeerClosed`] means that it said goodbye.
    PeerDown(Peer, Error),
}

impl Endpoint {
    /// Starts choosing the settings of an endpoint.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// [`Builder::open`] with the default settings.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// [`Builder::listen`] with the default settings.
    pub fn listen(at: impl ToSocketAddrs) -> Result<Self> {
        Self::builder().listen(at)
    }

    pub(crate) fn new(settings: &Settings, options: &PortOptions, timeout: Option<Duration>) -> Result<Self> {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let number = OPENED.fetch_add(1, Relaxed);
        let binding = Binding::open(settings, options)?;
        let (address, socket) = (Address(binding.address()), binding.socket_addr());
        let regions = Arc::new(Domain::default());
        let worker = Worker::new(settings, regions.clone(), CompletionTable::new(number))?;
        let mut session = worker.enter()?;
        let (queue, replies) = (session.open_queue(), session.open_queue());
        let port = session.open_port(binding, &[queue, replies])?;
        drop(session);
        let (sleepers, close_timeout) = (Sleepers::default(), settings.close_timeout);
        let allows_shm = settings.transports.contains(Path::Shm);
        Ok(Self {
            shared: Arc::new(Shared {
                worker,
                regions,
                queue,
                replies,
                calls: AtomicU64::new(0),
                sleepers,
                timeout,
                allows_shm,
                close_timeout,
                number,
                port,
                address,
                socket,
            }),
        })
    }

    /// The full address, which is all that a peer needs in order to connect.
    pub fn address(&self) -> Address {
        self.shared.address
    }

    /// Where the endpoint listens. Peers can connect by this only if it was opened with [`listen`](Self::listen).
    pub fn socket_addr(&self) -> SocketAddr {
        self.shared.socket
    }

    /// Names the peer at `address` and starts linking to it. Operations may be started at once.
    ///
    /// If the peer cannot be reached, they fail and there is an [`Event::PeerDown`]. A `host:port` where nobody
    /// listens yet is tried again until the [network timeout](Builder::network_timeout).
    pub fn connect(&self, address: impl ToAddress) -> Result<Peer> {
        let address = address.to_address()?;
        let mut session = self.enter()?;
        let id = session.resolve(self.shared.port, &address.0)?;
        if !session.face().connected.insert(id) {
            session.release(id);
        }
        session.dial(id);
        Ok(Peer { id, endpoint: self.shared.number })
    }

    /// Undoes [`connect`](Self::connect): once the peer is gone, the endpoint keeps nothing of it.
    pub fn forget(&self, peer: Peer) {
        if let Ok((mut session, id)) = self.enter_for(peer)
            && session.face().connected.remove(&id)
        {
            session.release(id);
        }
    }

    /// Cuts a peer off, whatever it is doing. Its unfinished operations end at once with [`Error::Cancelled`], and give
    /// their buffers back. What has ended still leaves.
    ///
    /// The peer sees [`Error::PeerClosed`]. It may connect again, so drop the regions that it is not to reach.
    pub fn disconnect(&self, peer: Peer) {
        if let Ok((mut session, id)) = self.enter_for(peer) {
            session.disconnect(id);
            session.fail_receives_from(id);
        }
    }

    /// Closes the endpoint. Success means that all its operations have ended, dropped ones too, that all it sent has
    /// arrived, and that no failure went unreported.
    ///
    /// It blocks, and gives up with [`Error::TimedOut`] if none of them ends for `SELVEDGE_CLOSE_TIMEOUT`. It fails
    /// without closing if a clone, a [`Region`](crate::Region), a stream or an owned operation is left.
    pub fn close(mut self) -> Result<()> {
        if Arc::get_mut(&mut self.shared).is_none() {
            return Err(Error::Invalid("a clone or a region keeps the endpoint open"));
        }
        let flush = |session: &mut Session, token| session.flush_channels(token);
        let flushed =
            Operation::<()>::start(&self, (), |_| Ok(State::posting(&mut self.enter()?, Party::Anyone, flush)));
        let drained = self.drain().and_then(|()| Ok(flushed.wait()?));
        let unheard = self.enter()?.face().unheard.any();
        unheard.and(drained).and(self.shared.worker.close_port(self.shared.port))
    }

    /// Waits until only receives are unfinished.
    fn drain(&self) -> Result<()> {
        let mut unsent = self.enter()?.face().unsent;
        while unsent > 0 {
            let deadline = Instant::now().checked_add(self.shared.close_timeout);
            let fewer = |session: &mut Session| Some(session.face().unsent).filter(|&now| now < unsent);
            unsent = self.shared.worker.block_on(deadline, fewer)?;
        }
        Ok(())
    }

    /// The next peer to come or go. The latest 65,536 events are kept.
    pub fn next_event(&self) -> Next<'_, Event> {
        Next::new(self, |session| session.face().events.pop_front())
    }

    /// What carries data to `peer`, once a link has been made.
    pub fn path(&self, peer: Peer) -> Option<Path> {
        let (session, id) = self.enter_for(peer).ok()?;
        session.peer_info(id).map(|info| info.path)
    }

    /// The sizes at which messages to `peer` change protocol, once a link has been made.
    pub fn limits(&self, peer: Peer) -> Option<Limits> {
        let (session, id) = self.enter_for(peer).ok()?;
        session.peer_limits(id)
    }

    /// The peer's end of the socket over which the two met, once they have. It is for logs.
    pub fn peer_addr(&self, peer: Peer) -> Option<SocketAddr> {
        let (session, id) = self.enter_for(peer).ok()?;
        session.peer_info(id).map(|info| info.ends.1)
    }

    /// Why `peer` is gone, if it is.
    pub fn peer_error(&self, peer: Peer) -> Option<Error> {
        self.enter_for(peer).map_or_else(Some, |(session, id)| session.peer_error(id))
    }

    #[inline]
    pub(crate) fn enter(&self) -> Result<Session<'_>> {
        self.shared.worker.enter()
    }

    #[inline]
    pub(crate) fn enter_for(&self, peer: Peer) -> Result<(Session<'_>, PeerId)> {
        let id = self.id_of(peer)?;
        Ok((self.enter()?, id))
    }

    /// Lets `send` use a shortcut to a peer, and says whether it has sent something.
    #[inline(always)]
    pub(crate) fn by_shortcut(
        &self,
        to: Peer,
        send: impl FnOnce(&mut Shortcut<CompletionTable>, PeerId) -> Option<Owed>,
    ) -> bool {
        let owed = self.id_of(to).ok().and_then(|id| send(&mut self.shared.worker.shortcut()?, id));
        if owed == Some(Owed::Bell) {
            self.shared.worker.ring(to.id);
        }
        owed.is_some()
    }

    #[inline]
    pub(crate) fn id_of(&self, peer: Peer) -> Result<PeerId> {
        if peer.endpoint == self.shared.number {
            Ok(peer.id)
        } else {
            Err(Error::Invalid("the peer belongs to another endpoint"))
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Endpoint").field(&self.shared.socket).finish()
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Peer({}.{})", self.id.index, self.id.generation)
    }
}
