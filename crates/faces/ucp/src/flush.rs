//! Flushes and fences, and the failures that flushes report because the caller has not heard of them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{Ordering::SeqCst, fence};

use crate::abi::*;
use selvedge_worker::{ChannelId, Face, Posted};

use crate::endpoint::Endpoint;
use crate::export::Reply;
use crate::fault::{Result, Status};
use crate::handle::Handle;
use crate::operation::Param;
use crate::progress::Session;
use crate::request::Request;
use crate::worker::Worker;

/// The failures of requests that were freed before anybody looked at them.
#[derive(Default)]
pub struct Unheard {
    /// The first for each open endpoint, or `UCS_OK`.
    by_channel: RefCell<BTreeMap<ChannelId, Status>>,
    /// That of a flush of the worker.
    of_worker: Cell<Status>,
    any: Cell<bool>,
}

impl Unheard {
    pub fn open(&self, channel: ChannelId) {
        self.by_channel.borrow_mut().insert(channel, UCS_OK);
    }

    /// Forgets an endpoint, and returns its failure.
    pub fn close(&self, channel: ChannelId) -> Status {
        self.by_channel.borrow_mut().remove(&channel).unwrap_or(UCS_OK)
    }

    /// Keeps the failure of a request on `channel`, or of the worker's own.
    #[cold]
    pub fn note(&self, channel: Option<ChannelId>, status: Status) {
        match channel {
            None => self.of_worker.update(|first| first_failure(first, status)),
            Some(channel) => {
                let mut by_channel = self.by_channel.borrow_mut();
                let Some(first) = by_channel.get_mut(&channel) else { return };
                *first = first_failure(*first, status);
            }
        }
        selvedge_base::fault!("a request that was freed has failed with status {status}, which the next flush reports");
        self.any.set(true);
    }

    fn take(&self, channel: ChannelId) -> Status {
        let any = self.any.get().then(|| self.by_channel.borrow_mut().get_mut(&channel).map(std::mem::take));
        any.flatten().unwrap_or(UCS_OK)
    }

    fn take_all(&self) -> Status {
        if !self.any.take() {
            return UCS_OK;
        }
        self.by_channel.borrow_mut().values_mut().map(std::mem::take).fold(self.of_worker.take(), first_failure)
    }
}

pub fn first_failure(first: Status, second: Status) -> Status {
    if first == UCS_OK { second } else { first }
}

impl Worker {
    /// Lets `start` post a flush or a close. It completes after every request that has ended before it, and `finish`
    /// then gets its status and may change it.
    pub fn post_flush(
        &self,
        param: Param,
        channel: Option<ChannelId>,
        start: impl FnOnce(&mut Session, Request) -> selvedge_base::error::Result<Posted>,
        finish: impl FnOnce(&Worker, Status) -> Status + 'static,
    ) -> Result<Reply> {
        // Stores to mapped memory are flushed too.
        fence(SeqCst);
        let request = self.begin_on(param, channel)?;
        let mut session = self.engine.enter().map_err(|error| request.abandon(self, error.into()))?;
        request.set_epilogue(|worker, _, status| finish(worker, status));
        let result = match start(&mut session, request) {
            Ok(Posted::Pending) => return Ok(request.handle()),
            ended => ended.map(drop),
        };
        if self.has_completions(&mut session) {
            session.face().sent(request, result);
            return Ok(request.handle());
        }
        drop(session);
        request.outcome.set(crate::fault::outcome_of(result));
        Ok(self.end_now(param, request))
    }
}

pub fn flush_worker(worker: &Worker, param: Param) -> Result<Reply> {
    let _held = worker.hold();
    let finish = |worker: &Worker, status| first_failure(status, worker.unheard.take_all());
    worker.post_flush(param, None, |session, request| session.flush_channels(request), finish)
}

pub fn flush_endpoint(ep: Handle<Endpoint>, param: Param) -> Result<Reply> {
    let (worker, channel) = (ep.worker(), ep.channel);
    let _held = worker.hold();
    let mut session = worker.engine.enter()?;
    if session.is_flushed(channel) && !worker.has_completions(&mut session) && !worker.unheard.any.get() {
        drop(session);
        fence(SeqCst);
        return worker.finished(param);
    }
    drop(session);
    let finish = move |worker: &Worker, status| first_failure(status, worker.unheard.take(channel));
    worker.post_flush(param, Some(channel), |session, request| session.flush(channel, request), finish)
}

exports! {
    fn ucp_worker_flush_nbx(worker: &Worker, param: Param) -> Reply {
        flush_worker(worker, param)
    }

    fn ucp_ep_flush_nbx(ep: Handle<Endpoint>, param: Param) -> Reply {
        flush_endpoint(ep, param)
    }

    fn ucp_worker_fence(worker: &Worker) -> Status {
        let _held = worker.hold();
        fence(SeqCst);
        worker.fences.update(|fences| fences + 1);
        worker.engine.enter()?.fence();
        Ok(UCS_OK)
    }
}
