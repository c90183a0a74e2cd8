//! A worker's face: it turns the engine's outcomes into completions, counts and events.

mod cq_buffer;
mod ports;
mod route;

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::abi::*;
use crate::discovery::address::Format;
use selvedge_worker::{Access, Error, Face, Loss, NO_LABEL, PeerEvent, PeerId, PortId, QueueId, Work};
use selvedge_worker::{Received, Result, Rights, Source};
use slab::Slab;

pub use cq_buffer::{Completion, CqBuffer, Failure};
pub use ports::{Connection, Phase, PortState};
pub use route::{COUNTED, CqId, Route, RouteId, Token, mark};

use crate::call::Errno;
use crate::counter::Tally;
use crate::report::Report;
use ports::Senders;

/// What does not fit in a token.
struct Extension {
    token: Token,
    /// The counter of deferred work.
    counter: Option<Arc<Tally>>,
    /// The address of a multi-receive buffer.
    start: usize,
}

#[derive(Default)]
pub struct CompletionTable {
    cqs: Vec<CqBuffer>,
    free_cqs: Vec<CqId>,
    routes: Slab<Route>,
    ports: Vec<PortState>,
    extensions: Slab<Extension>,
    senders: Senders,
    /// The queues that shared receive contexts have borrowed from endpoints.
    loans: BTreeSet<(CqId, RouteId)>,
    /// Each shared queue with each port that receives from it.
    sharers: BTreeSet<(u32, u32)>,
    /// At least the queues that hold completions which peers caused by themselves, and how many did at the last look.
    unsolicited_cqs: BTreeSet<CqId>,
    unsolicited_before: usize,
}

impl CompletionTable {
    pub fn open_cq(&mut self) -> CqId {
        self.free_cqs.pop().unwrap_or_else(|| {
            self.cqs.push(CqBuffer::default());
            CqId(self.cqs.len() as u32 - 1)
        })
    }

    pub fn close_cq(&mut self, cq: CqId) {
        *self.cq(cq) = CqBuffer::default();
        self.free_cqs.push(cq);
        for (_, route) in self.loans.extract_if((cq, RouteId(0))..=(cq, RouteId(u32::MAX)), |_| true) {
            if let Some(route) = self.routes.get_mut(route.0 as usize).filter(|route| route.rx_cq == cq) {
                route.rx_cq = CqId::NONE;
            }
        }
    }

    /// Lets a shared receive context report to an endpoint's queue, unless it has one.
    pub fn lend_cq(&mut self, cq: CqId, shared: RouteId) {
        if self.route(shared).rx_cq == CqId::NONE {
            self.route(shared).rx_cq = cq;
            self.loans.insert((cq, shared));
        }
    }

    #[inline(always)]
    pub fn cq(&mut self, cq: CqId) -> &mut CqBuffer {
        &mut self.cqs[cq.0 as usize]
    }

    #[inline(always)]
    pub fn try_cq(&self, cq: CqId) -> Option<&CqBuffer> {
        self.cqs.get(cq.0 as usize)
    }

    pub fn open_route(&mut self, route: Route) -> RouteId {
        assert!(self.routes.vacant_key() < Token::LIMIT, "a worker has too many endpoints");
        RouteId(self.routes.insert(route) as u32)
    }

    /// No operation may still carry the route.
    pub fn close_route(&mut self, route: RouteId) {
        self.routes.remove(route.0 as usize);
    }

    #[inline(always)]
    pub fn route(&mut self, route: RouteId) -> &mut Route {
        &mut self.routes[route.0 as usize]
    }

    pub fn port(&mut self, port: PortId) -> &mut PortState {
        let index = port.0 as usize;
        if self.ports.len() <= index {
            self.ports.resize_with(index + 1, PortState::default);
        }
        &mut self.ports[index]
    }

    /// The peer at an index of a port's address vector, if it has been used before.
    #[inline(always)]
    pub fn peer(&self, port: PortId, index: usize) -> Option<PeerId> {
        self.ports.get(port.0 as usize)?.peer(index)
    }

    pub fn open_port(&mut self, port: PortId, state: PortState) {
        self.sharers.extend(state.shared_queue.map(|queue| (queue.0, port.0)));
        *self.port(port) = state;
    }

    pub fn close_port(&mut self, port: PortId) -> PortState {
        let state = std::mem::take(self.port(port));
        state.shared_queue.inspect(|queue| _ = self.sharers.remove(&(queue.0, port.0)));
        state
    }

    /// The port that receives from a shared queue, if exactly one does.
    pub fn only_port_of(&self, queue: QueueId) -> Option<PortId> {
        let mut ports = self.sharers.range((queue.0, 0)..=(queue.0, u32::MAX)).map(|&(_, port)| PortId(port));
        ports.next().filter(|_| ports.next().is_none())
    }

    /// A token that stands for `token`, whose buffer starts at `start`. When it has ended, `counter` counts.
    pub fn extend(&mut self, token: Token, start: usize, counter: Option<Arc<Tally>>) -> Token {
        assert!(self.extensions.vacant_key() < Token::LIMIT, "a worker has too many unusual operations");
        let number = self.extensions.insert(Extension { token, counter, start });
        Token::new(token.context, number, token.route(), mark::EXTENDED)
    }

    /// Forgets a token from [`extend`](Self::extend) that was not posted.
    pub fn abandon(&mut self, extended: Token) {
        self.extensions.remove(extended.number());
    }

    #[inline(always)]
    pub fn complete(&mut self, cq: CqId, completion: Completion) {
        if let Some(cq) = self.cqs.get_mut(cq.0 as usize) {
            cq.push(completion);
        }
    }

    #[inline(always)]
    pub fn has_room(&self, cq: CqId) -> bool {
        self.try_cq(cq).is_some_and(CqBuffer::has_room)
    }

    /// As [`complete`](Self::complete), for a queue that [has room](Self::has_room).
    #[inline(always)]
    pub fn complete_in_room(&mut self, cq: CqId, completion: Completion) {
        if let Some(cq) = self.cqs.get_mut(cq.0 as usize) {
            cq.push_in_room(completion);
        }
    }

    /// The queue and the completion of a receive, if there is no more to do than to report its success.
    #[inline(always)]
    pub fn plain_completion(&mut self, token: Token, message: &Received) -> Option<(CqId, Completion)> {
        const PLAIN: u64 = mark::REPORT | mark::UNCOUNTED;
        let completion = completion_of(token, message);
        let is_plain = token.flags() & (mark::SHARED | mark::EXTENDED | PLAIN) == PLAIN
            && message.result.is_ok()
            && (completion.source != NO_LABEL || !token.has(mark::SOURCE));
        Some((self.routes.get(token.route().0 as usize).filter(|_| is_plain)?.rx_cq, completion))
    }

    /// Ends an operation that the engine never had.
    pub fn refused(&mut self, token: Token, Errno(number): Errno) {
        if token.has(mark::EXTENDED) {
            let Extension { token, counter, .. } = self.extensions.remove(token.number());
            self.refused(token, Errno(number));
            counter.inspect(|counter| counter.record(false));
            return;
        }
        let Route { tx_cq, rx_cq, .. } = *self.route(token.route());
        let cq = if token.has(FI_RECV) { rx_cq } else { tx_cq };
        let completion =
            Completion::bare(token.context, token.kind() | if token.has(mark::MANY) { FI_MULTI_RECV } else { 0 });
        self.fail(cq, completion, 0, Report::with_data(number, Vec::new()));
        if !token.has(mark::UNCOUNTED) {
            self.route(token.route()).counter(token.flags()).inspect(|counter| counter.record(false));
        }
    }

    /// Ends a peek that found no message.
    pub fn found_nothing(&mut self, token: Token, tag: u64) {
        let (cq, flags) = (self.route(token.route()).rx_cq, token.kind());
        let completion = Completion { tag, ..Completion::bare(token.context, flags) };
        self.fail(cq, completion, 0, Report::with_data(FI_ENOMSG, Vec::new()));
    }

    #[cold]
    fn fail(&mut self, cq: CqId, completion: Completion, olen: usize, report: Report) {
        if let Some(cq) = self.cqs.get_mut(cq.0 as usize) {
            cq.push_failure(Failure { completion, olen, report });
        }
    }

    #[cold]
    fn sent_extended(&mut self, extended: Token, result: Result<()>) {
        let Extension { token, counter, .. } = self.extensions.remove(extended.number());
        self.sent(token, result);
        counter.inspect(|counter| counter.record(result.is_ok()));
    }

    #[cold]
    fn transmit_failed(&mut self, token: Token, error: Error) {
        let Route { port, tx_cq, .. } = *self.route(token.route());
        if tx_cq != CqId::NONE {
            let report = Report::new(error, self.port(port).name(token.number()));
            self.fail(tx_cq, Completion::bare(token.context, token.kind()), 0, report);
        }
    }

    #[cold]
    pub fn received_unusually(&mut self, token: Token, message: &Received) {
        if !token.has(mark::EXTENDED) {
            return self.report_receive(token, 0, message);
        }
        let Extension { token: inner, start, .. } = self.extensions[token.number()];
        self.report_receive(inner, start, message);
        if message.last {
            self.extensions.remove(token.number()).counter.inspect(|counter| counter.record(message.result.is_ok()));
        }
    }

    fn report_receive(&mut self, token: Token, start: usize, message: &Received) {
        let arrived_at = message.source.filter(|_| token.has(mark::SHARED));
        let route = arrived_at.and_then(|source| self.port(source.port).route(0));
        let flags = token.flags() | route.map_or(0, |route| self.route(route).rx_flags);
        let route = route.unwrap_or(token.route());
        let cq = self.route(route).rx_cq;

        let mut completion = completion_of(token, message);
        let released = token.has(mark::MANY) && message.last;
        if token.has(mark::MANY) {
            completion.buffer = start + message.offset;
            completion.flags |= if released { FI_MULTI_RECV } else { 0 };
            self.expect_unsolicited(cq);
        }
        match message.result {
            Ok(()) if flags & mark::REPORT == 0 && !released => {}
            Ok(()) => self.complete_from(cq, completion, message.source, flags),
            Err(_) if cq == CqId::NONE => {}
            Err(error) => {
                completion.source = message.source.and_then(|source| self.look_up(source, flags)).unwrap_or(NO_LABEL);
                let olen = if error == Error::Truncated { message.full_len - message.len } else { 0 };
                let peer = message.source.and_then(|source| self.senders.name(source.peer));
                self.fail(cq, completion, olen, Report::new(error, peer));
            }
        }
        if !token.has(mark::UNCOUNTED) {
            self.route(route).counter(FI_RECV).inspect(|counter| counter.record(message.result.is_ok()));
        }
    }

    /// What a completion calls a sender.
    fn look_up(&mut self, source: Source, flags: u64) -> Option<fi_addr_t> {
        if source.label != NO_LABEL || flags & mark::SOURCE == 0 {
            return Some(source.label);
        }
        match &self.ports.get(source.port.0 as usize)?.addresses {
            Some(addresses) => addresses.label_of(self.senders.get(source.peer)?),
            None => Some(FI_ADDR_NOTAVAIL),
        }
    }

    /// Reports a success, as an error if the caller asked to hear so of a sender that is not in the address vector.
    fn complete_from(&mut self, cq: CqId, mut completion: Completion, source: Option<Source>, flags: u64) {
        let Some(source) = source else { return self.complete(cq, completion) };
        let label = self.look_up(source, flags);
        completion.source = label.unwrap_or(FI_ADDR_NOTAVAIL);
        if label.is_none()
            && flags & mark::SOURCE_ERR != 0
            && let Some(format) = self.port(source.port).addresses.as_ref().map(|addresses| addresses.format)
            && let Some(address) = self.senders.address(source.peer, format != Format::Full)
        {
            return self.fail(cq, completion, 0, Report::with_data(FI_EADDRNOTAVAIL, format.encode(&address)));
        }
        self.complete(cq, completion);
    }

    fn expect_unsolicited(&mut self, cq: CqId) {
        if cq != CqId::NONE {
            self.cq(cq).expect_unsolicited();
            if self.unsolicited_cqs.insert(cq) && self.unsolicited_cqs.len() > 2 * self.unsolicited_before + 8 {
                self.unsolicited_cqs.retain(|other| *other == cq || self.cqs[other.0 as usize].unsolicited() > 0);
                self.unsolicited_before = self.unsolicited_cqs.len();
            }
        }
    }
}

#[inline(always)]
fn completion_of(token: Token, message: &Received) -> Completion {
    Completion {
        context: token.context,
        flags: token.kind() | if message.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 },
        len: message.len,
        buffer: 0,
        data: message.data.unwrap_or(0),
        tag: message.tag,
        source: message.source.map_or(FI_ADDR_NOTAVAIL, |source| source.label),
    }
}

impl Face for CompletionTable {
    type Token = Token;

    #[inline]
    fn sent(&mut self, token: Token, result: Result<()>) {
        if token.has(mark::EXTENDED) {
            return self.sent_extended(token, result);
        }
        match result {
            Ok(()) if token.has(mark::REPORT) => {
                let cq = self.route(token.route()).tx_cq;
                self.complete(cq, Completion::bare(token.context, token.kind()));
            }
            Ok(()) => {}
            Err(error) => self.transmit_failed(token, error),
        }
        if !token.has(mark::UNCOUNTED) {
            self.route(token.route()).counter(token.flags()).inspect(|counter| counter.record(result.is_ok()));
        }
    }

    #[inline(always)]
    fn received(&mut self, token: Token, message: &Received) {
        match self.plain_completion(token, message) {
            Some((cq, completion)) => self.complete(cq, completion),
            // A copy, so that the common case need not keep the message in memory.
            None => self.received_unusually(token, &{ *message }),
        }
    }

    /// An inject has no context, and has been counted as a success. It gets an error entry, and counts as an error too.
    fn lost(&mut self, loss: &Loss) {
        let (port, transmits) = (loss.source.port, |route: &Route| route.tx_cq != CqId::NONE);
        let own =
            self.port(port).route(0).map(|route| route.0 as usize).filter(|&route| transmits(&self.routes[route]));
        let other = || self.routes.iter().find(|(_, route)| route.port == port && transmits(route)).map(|(at, _)| at);
        let Some(route) = own.or_else(other).or_else(|| self.port(port).route(0).map(|route| route.0 as usize)) else {
            return;
        };
        let kind = match loss.work {
            Work::Send | Work::Flush => FI_SEND,
            Work::Write | Work::Read => FI_RMA | FI_WRITE,
            Work::Atomic => FI_ATOMIC | FI_WRITE,
        };
        let name = self.senders.name(loss.source.peer).or_else(|| self.port(port).name(loss.source.label as usize));
        self.fail(self.routes[route].tx_cq, Completion::bare(0, kind), 0, Report::new(loss.error, name));
        self.routes[route].counter(kind).inspect(|counter| counter.record(false));
    }

    fn name_of(token: &Token) -> u64 {
        token.context as u64
    }

    fn accessed(&mut self, access: &Access) {
        let Some(route) = self.port(access.source.port).route(access.context) else { return };
        if let Some(data) = access.notice {
            let Route { rx_cq, rx_flags, .. } = *self.route(route);
            let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
            let completion = Completion { len: access.len, data, ..Completion::bare(0, flags) };
            self.expect_unsolicited(rx_cq);
            self.complete_from(rx_cq, completion, Some(access.source), rx_flags);
        }
        // `fi_endpoint(3)` counts an atomic that fetches as a read.
        let kind = if access.rights.contains(Rights::READ) { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        self.route(route).counter(kind).inspect(|counter| counter.record(true));
    }

    fn shares_devices(&mut self, port: PortId) -> bool {
        !self.port(port).stages
    }

    fn counts_accesses(&mut self, port: PortId) -> bool {
        let routes = self.port(port).contexts.clone();
        let counts =
            |route| [FI_REMOTE_READ, FI_REMOTE_WRITE].iter().any(|&it| self.route(route).counter(it).is_some());
        routes.into_iter().flatten().any(counts)
    }

    fn peer_up(&mut self, event: &PeerEvent) {
        if let Some(info) = event.info {
            self.senders.remember(event.source.peer, info);
        }
        if let Some(connection) = &mut self.port(event.source.port).connection {
            connection.came_up(event.info.map(|info| info.ends.0), event.data);
        }
    }

    fn peer_down(&mut self, event: &PeerEvent, error: Error) {
        if let Some(connection) = &mut self.port(event.source.port).connection {
            connection.ended(error, event.data);
        }
    }

    #[inline]
    fn unread(&self) -> usize {
        self.unsolicited_cqs.iter().map(|cq| self.cqs[cq.0 as usize].unsolicited()).sum()
    }
}
