//! Binding objects to an endpoint, and enabling it (`fi_endpoint(3)`).

use std::sync::Arc;

use crate::abi::*;
use selvedge_worker::{Passage, PortId, QueueId};

use super::{Endpoint, Handle, Role, SharedTransmit, Sizes};
use crate::av::AddressVector;
use crate::call::*;
use crate::completion_table::{COUNTED, CqId, Route, mark};
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::domain::Owner;
use crate::eq::EventQueue;
use crate::object::*;
use crate::transfer::{Channel, Locator, Memory};

struct BoundQueue {
    queue: Arc<CompletionQueue>,
    selective: bool,
}

/// What the caller chooses before enabling.
pub struct Setup {
    tx: Option<BoundQueue>,
    rx: Option<BoundQueue>,
    counters: [Option<Arc<Counter>>; COUNTED.len()],
    shared_tx: Option<Arc<SharedTransmit>>,
    shared_rx: Option<Arc<Endpoint>>,
    pub sizes: Sizes,
    pub peer_to_peer: std::ffi::c_int,
    pub shuns_cuda: bool,
}

impl Setup {
    pub fn new(sizes: Sizes) -> Self {
        let (counters, peer_to_peer) = (Default::default(), FI_HMEM_P2P_ENABLED);
        Self { tx: None, rx: None, counters, shared_tx: None, shared_rx: None, sizes, peer_to_peer, shuns_cuda: false }
    }

    pub fn passage(&self) -> Passage {
        let is_forbidden = std::env::var("FI_HMEM_DISABLE_P2P")
            .is_ok_and(|it| selvedge_base::settings::parse_switch(&it) == Some(true));
        match (is_forbidden || self.peer_to_peer == FI_HMEM_P2P_DISABLED, self.shuns_cuda) {
            (true, _) => Passage::Host,
            (false, true) => Passage::Nic,
            (false, false) => Passage::Best,
        }
    }

    /// The worker that some bound queue or counter has already.
    fn home(&self) -> Option<Owner> {
        let queues = [&self.rx, &self.tx].into_iter().flatten().filter_map(|bound| bound.queue.home());
        queues.chain(self.counters.iter().flatten().filter_map(|counter| counter.home())).next().cloned()
    }

    fn is_heard(&self) -> bool {
        self.tx.is_some() || self.rx.is_some() || self.counters.iter().any(Option::is_some)
    }
}

pub(super) fn fill<T>(slot: &mut Option<T>, value: T) -> Result {
    if slot.is_some() {
        return refuse(FI_EINVAL, "the endpoint has such an object bound already");
    }
    *slot = Some(value);
    Ok(())
}

impl Endpoint {
    pub(super) fn bind(&self, other: AnyObject, flags: u64) -> Result {
        if let Some(eq) = other.downcast::<EventQueue>() {
            return fill(&mut self.port()?.state().eq, eq.clone());
        }
        if let Some(av) = other.downcast::<AddressVector>() {
            return self.bind_vector(av);
        }
        let mut setup = lock(&self.setup);
        if self.channel.get().is_some() {
            return refuse(FI_EOPBADSTATE, "objects are bound before the endpoint is enabled");
        }
        match other.class()? {
            FI_CLASS_CQ
                if self.role != Role::Scalable
                    && let Some(queue) = other.downcast::<CompletionQueue>() =>
            {
                self.domain.check_same(&queue.domain)?;
                if flags & !(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) != 0
                    || flags & (FI_TRANSMIT | FI_RECV) == 0
                {
                    return refuse(FI_EBADFLAGS, "a completion queue is bound for FI_TRANSMIT, FI_RECV or both");
                }
                let Setup { tx, rx, .. } = &mut *setup;
                let selective = flags & FI_SELECTIVE_COMPLETION != 0;
                let mut slots = [(FI_TRANSMIT, tx), (FI_RECV, rx)].into_iter().filter(|(kind, _)| flags & kind != 0);
                slots.try_for_each(|(_, slot)| fill(slot, BoundQueue { queue: queue.clone(), selective }))
            }
            FI_CLASS_CNTR
                if self.role != Role::Scalable
                    && let Some(counter) = other.downcast::<Counter>() =>
            {
                self.domain.check_same(&counter.domain)?;
                if COUNTED.iter().fold(flags, |rest, kind| rest & !kind) != 0 {
                    return refuse(FI_EBADFLAGS, "a counter is bound for a flag that it cannot count");
                }
                let mut slots = COUNTED.iter().zip(&mut setup.counters).filter(|(kind, _)| flags & **kind != 0);
                slots.try_for_each(|(_, slot)| fill(slot, counter.clone()))
            }
            FI_CLASS_STX_CTX
                if self.role == Role::Whole
                    && let Some(shared) = other.downcast::<SharedTransmit>() =>
            {
                self.domain.check_same(&shared.domain).and_then(|()| fill(&mut setup.shared_tx, shared.clone()))
            }
            FI_CLASS_SRX_CTX
                if self.role == Role::Whole
                    && let Some(handle) = other.downcast::<Handle>() =>
            {
                let shared = &handle.endpoint;
                self.domain.check_same(&shared.domain).and_then(|()| fill(&mut setup.shared_rx, shared.clone()))
            }
            // Every endpoint of the domain serves every region.
            FI_CLASS_MR => Ok(()),
            _ => refuse(FI_EINVAL, "an object of this class cannot be bound to this endpoint"),
        }
    }

    fn bind_vector(&self, av: &Arc<AddressVector>) -> Result {
        self.domain.check_same(&av.domain)?;
        let port = self.port()?;
        let mut state = port.state();
        match &state.av {
            // A connection needs no addresses, and callers bind a scalable endpoint's vector to its contexts too.
            _ if port.is_connected() => Ok(()),
            Some(bound) if Arc::ptr_eq(bound, av) => Ok(()),
            _ => fill(&mut state.av, av.clone()),
        }
    }

    pub fn enable(&self) -> Result {
        let _enabling = lock(&self.domain.enabling);
        self.enable_near(None)
    }

    /// `suggested` is the worker to use if nothing bound to this endpoint has one.
    fn enable_near(&self, suggested: Option<Owner>) -> Result {
        let setup = lock(&self.setup);
        if self.channel.get().is_some() {
            return Ok(());
        }
        let choose_owner = || setup.home().or(suggested).map_or_else(|| self.domain.new_owner(), Ok);
        let Some(port) = &self.port else {
            let owner = choose_owner()?;
            let queue = owner.enter()?.open_queue();
            return self.make_channel(&setup, &owner, None, queue).map(drop);
        };
        if self.role != Role::Scalable && !setup.is_heard() {
            return refuse(FI_ENOCQ, "the endpoint needs a completion queue or a counter");
        }
        let mut state = port.state();
        if state.open.is_none() {
            match &setup.shared_rx {
                Some(shared) => {
                    shared.enable_near(setup.home())?;
                    let Channel { owner, queue, .. } = shared.channel()?;
                    port.open(&mut state, owner, Some(*queue))?;
                }
                None => port.open(&mut state, &choose_owner()?, None)?,
            }
        }
        let context_bits = state.av.as_ref().map_or(0, |av| av.context_bits);
        let open = state.open.as_mut().expect("the port is open");
        let context = match self.role {
            Role::Scalable => return Ok(()),
            Role::Receive(context) => context,
            Role::Whole | Role::Transmit | Role::SharedReceive => 0,
        };
        let channel = self.make_channel(&setup, &open.owner, Some((open.id, context_bits)), open.queues[context])?;
        open.routes.push(channel.route);

        let mut session = open.owner.enter()?;
        let completion_table = session.face();
        completion_table.port(open.id).stages |= setup.passage() == Passage::Host;
        if self.role != Role::Transmit {
            completion_table.port(open.id).contexts[context] = Some(channel.route);
        }
        // A receive that no endpoint matched, such as a cancelled one, must still be reported somewhere.
        if let Some(shared) = &setup.shared_rx {
            completion_table.lend_cq(channel.rx_cq, shared.channel()?.route);
        }
        Ok(())
    }

    /// `place` is the port, and the bits of an address that name a receive context.
    fn make_channel(
        &self,
        setup: &Setup,
        owner: &Owner,
        place: Option<(PortId, u32)>,
        queue: QueueId,
    ) -> Result<&Channel> {
        let cq = |bound: &Option<BoundQueue>| bound.as_ref().map_or(Ok(CqId::NONE), |it| it.queue.attach(owner));
        let reports = |bound: &Option<BoundQueue>| flag(bound.as_ref().is_some_and(|it| !it.selective), FI_COMPLETION);
        let counters = setup.counters.each_ref().map(|counter| counter.as_ref().map(|it| it.attach(owner)));
        let counted = COUNTED.iter().zip(&counters).fold(0, |all, (&kind, it)| all | flag(it.is_some(), kind));

        let shared = place.is_none();
        let rx_flags = mark::report(reports(&setup.rx))
            | flag(self.has(FI_SOURCE), mark::SOURCE)
            | flag(self.has(FI_SOURCE_ERR), mark::SOURCE_ERR)
            | flag(shared, mark::SHARED);
        let port = place.map_or(PortId(u32::MAX), |(id, _)| id);
        let (tx_cq, rx_cq) = (cq(&setup.tx)?, cq(&setup.rx)?);
        let route = owner.enter()?.face().open_route(Route { port, tx_cq, rx_cq, rx_flags, counters });

        let connected = self.kind() == FI_EP_MSG;
        let locator = self.domain.locator;
        let transmits = !shared && !matches!(self.role, Role::Receive(_));
        let quick_below = |kind, limit: usize| {
            let is_quick = transmits && tx_cq != CqId::NONE && counted & kind == 0 && locator != Locator::Driver;
            if is_quick { limit + 1 } else { 0 }
        };
        let receives = self.role != Role::Transmit && setup.shared_rx.is_none();
        let channel = Channel {
            owner: owner.clone(),
            port,
            queue,
            route,
            tx_cq,
            rx_cq,
            tx_flags: reports(&setup.tx),
            rx_flags: rx_flags | flag(!shared && counted & FI_RECV == 0, mark::UNCOUNTED),
            counted,
            index_mask: if connected { 0 } else { u64::MAX },
            context_bits: place.map_or(0, |(_, bits)| bits),
            directed: [FI_DIRECTED_RECV, FI_DIRECTED_RECV | FI_TAGGED_DIRECTED_RECV]
                .map(|caps| self.has(caps) && !connected),
            quick_send_below: [false, true].map(|inject| quick_below(FI_SEND, setup.sizes.message_limit(inject))),
            quick_write_below: quick_below(FI_WRITE, setup.sizes.limit(super::Family::Rma, true)),
            quick_receive: receives && locator != Locator::Driver,
            transmits,
            receives,
            memory: Memory { locator, passage: setup.passage(), descriptors: self.domain.descriptors.clone() },
            sizes: setup.sizes,
        };
        Ok(self.channel.get_or_init(|| channel))
    }
}

fn flag(set: bool, flag: u64) -> u64 {
    if set { flag } else { 0 }
}
