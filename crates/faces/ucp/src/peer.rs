//! The workers and connections at the far ends of a worker's endpoints.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ffi::CString;
use std::rc::Rc;

use selvedge_base::error::Error;
use selvedge_worker::PeerId;

use crate::endpoint::Endpoint;

use crate::progress::Session;
use crate::worker::Worker;

/// Marks the numbers of a worker's endpoints to itself that are joined in twos, instead of each to itself.
const TWIN: u32 = 1 << 31;

/// A handler may keep its `reply_ep`, and is not told when the peer goes. So this many stay, and fail every operation.
const DEPARTED_KEPT: usize = 16_384;

/// One peer of the engine, retained while it is in [`Peers`].
///
/// Streams and replies go from endpoint to endpoint, so endpoints are numbered: the nth that one worker creates to
/// another is joined to the nth that comes back. A connection has one endpoint, whose number is zero.
pub struct Peer {
    pub id: PeerId,
    pub is_connection: bool,
    pub endpoints: RefCell<BTreeMap<u32, Rc<Endpoint>>>,
    pub failure: Cell<Option<Error>>,
    /// The worker's count of fences at the oldest access that the engine carries and the peer may not have served.
    /// Loads and stores in mapped memory would pass that, so after one more fence they go through the engine too.
    oldest_access: Cell<u64>,
    /// The names of its transport and device, once the caller has asked.
    pub route: OnceCell<Box<(CString, CString)>>,
    created: Cell<u32>,
    twins_created: Cell<u32>,
}

impl Peer {
    /// Whether mapped memory may be touched directly.
    #[inline(always)]
    pub fn allows_direct_access(&self, worker: &Worker) -> bool {
        self.oldest_access.get() >= worker.fences.get()
    }

    /// Notes a write, read or atomic that goes through the engine.
    #[inline(always)]
    pub fn note_access(&self, worker: &Worker) {
        self.oldest_access.update(|oldest| oldest.min(worker.fences.get()));
    }

    /// Allows direct access again if the peer has caught up, and says whether it has.
    #[cold]
    pub fn catch_up(&self, worker: &Worker) -> bool {
        let _held = worker.hold();
        let served = worker.engine.enter().is_ok_and(|session| session.has_served_accesses(self.id.into()));
        if served {
            self.oldest_access.set(u64::MAX);
        }
        served
    }

    /// Whether it has failed, and the engine has tried it afresh since.
    pub fn is_outlived(&self, session: &Session) -> bool {
        self.failure.get().is_some() && session.peer_error(self.id).is_none()
    }

    /// The number of the caller's next endpoint.
    pub fn next_number(&self, twin: bool) -> u32 {
        let (counter, mark) = if twin { (&self.twins_created, TWIN) } else { (&self.created, 0) };
        counter.replace((counter.get() + 1) & !TWIN) | mark
    }

    /// Whether the caller has created the endpoint with this number. It may have closed it since.
    pub fn has_created(&self, number: u32) -> bool {
        number & !TWIN < if number & TWIN == 0 { self.created.get() } else { self.twins_created.get() }
    }

    /// The number at the far end of the endpoint with this one.
    pub fn far_number(number: u32) -> u32 {
        number ^ u32::from(number & TWIN != 0)
    }
}

#[derive(Default)]
pub struct Peers {
    /// By the index of their id.
    table: RefCell<Vec<Option<Rc<Peer>>>>,
    /// Peers that have failed and come back as new ones, while the caller has endpoints to them.
    outlived: RefCell<Vec<Rc<Peer>>>,
    /// The endpoints that were made for replies to peers that have gone, oldest first.
    departed: RefCell<VecDeque<Rc<Endpoint>>>,
}

impl Peers {
    pub fn find(&self, id: PeerId) -> Option<Rc<Peer>> {
        self.table.borrow().get(id.index as usize)?.as_ref().filter(|peer| peer.id == id).cloned()
    }

    /// The peer with this id, which the caller has just retained.
    pub fn adopt(&self, session: &mut Session, id: PeerId, is_connection: bool) -> Rc<Peer> {
        match self.find(id) {
            // Both workers number their endpoints from the start on a new link.
            Some(known) if known.is_outlived(session) => self.outlived.borrow_mut().push(known),
            Some(known) => {
                session.release(id);
                return known;
            }
            None => {}
        }
        let peer = Rc::new(Peer {
            id,
            is_connection,
            endpoints: RefCell::default(),
            failure: Cell::new(None),
            oldest_access: Cell::new(u64::MAX),
            route: OnceCell::new(),
            created: Cell::new(0),
            twins_created: Cell::new(0),
        });
        let (mut table, index) = (self.table.borrow_mut(), id.index as usize);
        if table.len() <= index {
            table.resize(index + 1, None);
        }
        table[index] = Some(Rc::clone(&peer));
        peer
    }

    /// Forgets a peer without endpoints, unless it is a live worker, with which the numbering must go on.
    pub fn prune(&self, session: &mut Session, peer: &Rc<Peer>) {
        let over = peer.is_connection || peer.failure.get().is_some();
        if !(over && peer.endpoints.borrow().is_empty()) {
            return;
        } else if self.find(peer.id).is_some_and(|current| Rc::ptr_eq(&current, peer)) {
            self.table.borrow_mut()[peer.id.index as usize] = None;
        } else if self.outlived.borrow_mut().extract_if(.., |old| Rc::ptr_eq(old, peer)).count() == 0 {
            return;
        }
        // An emptied map keeps its last node.
        peer.endpoints.take();
        session.release(peer.id);
    }

    /// Takes an endpoint that the caller has not created away from its peer, which has gone.
    fn retire(&self, ep: Rc<Endpoint>) {
        let mut departed = self.departed.borrow_mut();
        if departed.len() == DEPARTED_KEPT {
            departed.pop_front();
        }
        departed.push_back(ep);
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // Peers and their endpoints refer to each other.
        self.table
            .take()
            .into_iter()
            .flatten()
            .chain(self.outlived.take())
            .for_each(|peer| drop(peer.endpoints.take()));
    }
}

impl Worker {
    /// Tells each endpoint of a peer that it has failed.
    pub fn peer_failed(&self, id: PeerId, error: Error) {
        let Some(peer) = self.peers.find(id) else { return };
        peer.failure.set(Some(error));
        peer.oldest_access.set(0);
        let endpoints: Vec<_> = peer.endpoints.borrow().values().cloned().collect();
        for ep in endpoints {
            ep.fail(error);
            // The caller may still create the endpoint for which unread stream data waits.
            if !ep.is_created() && !ep.has_unread_stream() && ep.detach() {
                self.peers.retire(ep);
            }
        }
        if let Ok(mut session) = self.engine.enter() {
            self.peers.prune(&mut session, &peer);
        }
    }
}
