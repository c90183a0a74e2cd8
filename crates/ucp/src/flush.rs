//! Flushes and fences.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{Ordering::SeqCst, fence};

use selvedge_endpoint::{How, SHORT_READ};
use selvedge_error::Error;
use selvedge_ucp_abi::*;

use crate::endpoint::Endpoint;
use crate::export::Reply;
use crate::fault::{Result, Status};
use crate::operation::{Group, Param, queued};
use crate::peer::Peer;
use crate::request::{Kind, Request};
use crate::worker::Worker;

/// What the engine was given for one peer since a flush last confirmed everything.
///
/// The engine keeps its own operations in order, except a write after a long read. Loads and stores in mapped memory
/// would pass them all. So a fence sends later accesses through the engine too, until the earlier ones are confirmed.
#[derive(Default)]
pub struct Unconfirmed {
    /// Whether mapped memory must not be touched directly.
    indirect: Cell<bool>,
    /// Whether the peer is in the worker's list.
    listed: Cell<bool>,
    accessed: Cell<bool>,
    long_read: Cell<bool>,
    /// Whether the next access must wait for all before it.
    barrier: Cell<bool>,
    posted: Cell<u64>,
    confirmed: Cell<u64>,
    /// Unfinished sends that callers take to be eager, each with the flushes that wait for it. The engine may have
    /// announced them after all, and its own flush does not wait for that.
    eager: RefCell<BTreeMap<u64, Vec<Waiter>>>,
}

type Waiter = Box<dyn FnOnce(&Worker, Status)>;

impl Unconfirmed {
    #[inline(always)]
    pub fn allows_direct_access(&self) -> bool {
        !self.indirect.get()
    }

    pub fn bar_direct_access(&self) {
        self.indirect.set(true);
    }

    #[inline(always)]
    pub fn has_barrier(&self) -> bool {
        self.barrier.get()
    }

    fn is_empty(&self) -> bool {
        self.posted == self.confirmed && self.eager.borrow().is_empty()
    }

    fn fence(&self) {
        self.indirect.update(|indirect| indirect || self.accessed.get());
        self.barrier.set(self.long_read.get());
    }
}

impl Peer {
    /// Notes an operation that a flush of the worker must wait for.
    #[inline(always)]
    pub fn note_posted(self: &Rc<Self>, worker: &Worker) {
        self.unconfirmed.posted.update(|posted| posted + 1);
        if !self.unconfirmed.listed.replace(true) {
            worker.peers.listed.borrow_mut().push(Rc::clone(self));
        }
    }

    /// Makes flushes wait until the send that was noted last has completed.
    pub fn note_eager(self: &Rc<Self>, request: Request) {
        let (peer, number) = (Rc::clone(self), self.unconfirmed.posted.get());
        self.unconfirmed.eager.borrow_mut().insert(number, Vec::new());
        request.set_epilogue(move |worker, _, status| {
            let waiters = peer.unconfirmed.eager.borrow_mut().remove(&number);
            waiters.into_iter().flatten().for_each(|waiter| waiter(worker, status));
            status
        });
    }

    /// Notes a write, read or atomic that goes through the engine.
    #[inline(always)]
    pub fn note_access(self: &Rc<Self>, worker: &Worker) {
        self.unconfirmed.accessed.set(true);
        self.note_posted(worker);
    }

    /// Notes an access that reads `reads` bytes, and says how to post it.
    pub fn order_access(self: &Rc<Self>, worker: &Worker, reads: usize) -> How {
        self.note_access(worker);
        let (fence, long_read) = (self.unconfirmed.barrier.take(), &self.unconfirmed.long_read);
        long_read.update(|earlier| earlier && !fence || reads > SHORT_READ);
        How { fence, ..queued() }
    }

    /// Flushes the peer as a part of `group`. With `lenient`, its goodbye is no error unless an access is in doubt.
    pub fn flush(self: &Rc<Self>, worker: &Worker, group: &Rc<Group>, lenient: bool) {
        for waiters in self.unconfirmed.eager.borrow_mut().values_mut() {
            waiters.push(Box::new(group.part()));
        }
        let (peer, posted, part_ended) = (Rc::clone(self), self.unconfirmed.posted.get(), group.part());
        let then = move |worker: &Worker, mut status| {
            if lenient && status != UCS_OK && !peer.unconfirmed.accessed.get() && peer.said_goodbye(worker) {
                status = UCS_OK;
            }
            peer.confirm(posted);
            part_ended(worker, status);
        };
        worker.post_internal(|session, request| session.flush(self.id, request), then);
    }

    /// Confirms everything if that needs no word from the peer, and says whether it did.
    fn confirm_at_once(&self, worker: &Worker) -> bool {
        let flushed = self.unconfirmed.eager.borrow().is_empty()
            && worker.engine.enter().is_ok_and(|session| session.is_flushed(self.id));
        if flushed {
            self.confirm(self.unconfirmed.posted.get());
        }
        flushed
    }

    fn said_goodbye(&self, worker: &Worker) -> bool {
        let failure = self.failure.get().or_else(|| worker.engine.enter().ok()?.peer_error(self.id));
        failure == Some(Error::PeerClosed)
    }

    fn confirm(&self, posted: u64) {
        let state = &self.unconfirmed;
        state.confirmed.update(|confirmed| confirmed.max(posted));
        if state.confirmed == state.posted {
            state.indirect.set(self.failure.get().is_some());
            [&state.accessed, &state.long_read, &state.barrier].into_iter().for_each(|flag| flag.set(false));
        }
    }
}

impl Worker {
    /// Drops the peers with nothing unconfirmed from the list, and returns the others.
    fn unconfirmed_peers(&self) -> Vec<Rc<Peer>> {
        let mut listed = self.peers.listed.borrow_mut();
        listed.retain(|peer| {
            peer.unconfirmed.listed.set(!(peer.unconfirmed.is_empty() || peer.confirm_at_once(self)));
            peer.unconfirmed.listed.get()
        });
        listed.clone()
    }
}

pub fn flush_worker(worker: &Worker, param: Param) -> Result<Reply> {
    let _held = worker.hold();
    fence(SeqCst);
    let peers = worker.unconfirmed_peers();
    if peers.is_empty() {
        return worker.finished(param);
    }
    let request = worker.begin(param, Kind::Plain)?;
    Ok(Group::run(worker, param, request, |group| peers.iter().for_each(|peer| peer.flush(worker, group, true))))
}

pub fn flush_endpoint(ep: &Endpoint, param: Param) -> Result<Reply> {
    let worker = ep.worker();
    let _held = worker.hold();
    fence(SeqCst);
    if ep.peer.confirm_at_once(worker) {
        return worker.finished(param);
    }
    let request = worker.begin(param, Kind::Plain)?;
    Ok(Group::run(worker, param, request, |group| ep.peer.flush(worker, group, false)))
}

exports! {
    fn ucp_worker_flush_nbx(worker: &Worker, param: Param) -> Reply {
        flush_worker(worker, param)
    }

    fn ucp_ep_flush_nbx(ep: &Endpoint, param: Param) -> Reply {
        flush_endpoint(ep, param)
    }

    fn ucp_worker_fence(worker: &Worker) -> Status {
        let _held = worker.hold();
        fence(SeqCst);
        worker.peers.listed.borrow().iter().for_each(|peer| peer.unconfirmed.fence());
        Ok(UCS_OK)
    }
}
