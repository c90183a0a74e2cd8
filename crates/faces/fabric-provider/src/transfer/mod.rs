//! Data transfers. The tables of calls decode their arguments into a [`Transmit`] or a [`Receive`], which a
//! [`Channel`] starts at once or when a trigger fires. Small messages skip that, and go straight to the engine.

#![allow(clippy::too_many_arguments, reason = "libfabric lays down the calls, and their helpers pass the arguments on")]

/// Declares entry points whose bodies each give a [`Transfer`].
macro_rules! transfers {
    ($(fn $name:ident($ep:ident, $($argument:ident: $type:ty),*) $transfer:block)*) => {$(
        unsafe extern "C" fn $name($ep: *mut fid_ep, $($argument: $type),*) -> isize {
            #[inline(never)]
            unsafe extern "C" fn general($ep: *mut fid_ep, $($argument: $type),*) -> isize {
                $crate::call::posted(move || {
                    let transfer = $transfer;
                    // SAFETY: the endpoint's table led here, and the transfer holds the caller's arguments.
                    unsafe { super::Transfer::post(transfer, $ep) }
                })
            }
            let answer = $crate::call::shortcut(#[inline(always)] move || {
                let transfer = $transfer;
                // SAFETY: as in `general`.
                unsafe { super::Transfer::by_shortcut(transfer, $ep) }
            });
            match answer {
                Some(answer) => answer,
                // SAFETY: the contract is the same.
                None => unsafe { general($ep, $($argument),*) },
            }
        }
    )*};
}

mod atomic;
mod collective;
mod memory;
mod message;
mod messaging;
mod receive;
mod rma;
mod tagged;
mod transmit;

use std::sync::Arc;

use crate::abi::*;
use selvedge_worker::{Owed, PeerId, PortId, QueueId, Registration, Session};

pub use atomic::{ATOMIC_OPS, decode as decode_atomic, query_atomic};
pub use collective::COLLECTIVE_OPS;
pub use memory::{Locator, Memory};
pub use message::{MSG_OPS, as_tagged};
pub use messaging::decode_send;
pub use receive::{Receive, decode_receive};
pub use rma::{RMA_OPS, decode as decode_rma};
pub use tagged::TAGGED_OPS;
pub use transmit::Transmit;

use crate::av;
use crate::call::*;
use crate::completion_table::{CompletionTable, CqId, RouteId};
use crate::counter::Tally;
use crate::deferred;
use crate::domain::Owner;
use crate::endpoint::{Handle, Sizes};

/// What an enabled endpoint needs for transfers. It never changes.
#[derive(Clone)]
pub struct Channel {
    pub owner: Owner,
    pub port: PortId,
    pub queue: QueueId,
    pub route: RouteId,
    pub tx_cq: CqId,
    pub rx_cq: CqId,
    /// `FI_COMPLETION`, unless completion is selective.
    pub tx_flags: u64,
    /// The marks that each receive's token gets.
    pub rx_flags: u64,
    /// The kinds of operation that have a counter.
    pub counted: u64,
    /// Zero for a connection, where every address means the one peer.
    pub index_mask: u64,
    pub context_bits: u32,
    /// Whether plain receives, and tagged ones, heed their address.
    pub directed: [bool; 2],
    /// The length from which a send, and an inject, leaves the fast path. Zero if all do.
    pub quick_send_below: [usize; 2],
    /// Likewise, for an injected write.
    pub quick_write_below: usize,
    pub quick_receive: bool,
    pub transmits: bool,
    pub receives: bool,
    pub memory: Memory,
    pub sizes: Sizes,
}

/// A call whose arguments have not been looked at.
trait Transfer: Copy {
    /// Does it if it is the usual kind, and gives what the call returns. It makes no call, so that its entry point
    /// needs no stack. If it gives nothing, it has done nothing.
    ///
    /// # Safety
    /// As [`post`](Self::post).
    unsafe fn by_shortcut(self, ep: *mut fid_ep) -> Option<isize>;

    /// # Safety
    /// `ep` is an open endpoint, and the pointers in `self` are what the call's man page asks for.
    unsafe fn post(self, ep: *mut fid_ep) -> Result;
}

impl Channel {
    /// The peer at an address that has been used before. One that names a receive context is beyond every index.
    #[inline(always)]
    fn known_peer(&self, completion_table: &CompletionTable, address: fi_addr_t) -> Option<PeerId> {
        completion_table.peer(self.port, (address & self.index_mask) as usize)
    }

    /// What a call returns when a shortcut has sent to `peer`.
    #[inline(always)]
    fn settle(&self, peer: PeerId, owed: Owed) -> isize {
        /// It cannot unwind, so that its caller may jump to it.
        #[cold]
        #[inline(never)]
        extern "C" fn ring(channel: &Channel, peer: PeerId) -> isize {
            posted(|| {
                channel.owner.ring(peer);
                Ok(())
            })
        }
        if owed == Owed::Bell { ring(self, peer) } else { 0 }
    }
    /// The index and the receive context in an address.
    #[inline]
    fn split(&self, address: fi_addr_t) -> (usize, u16) {
        av::split(address & self.index_mask, self.context_bits)
    }
}

/// The peer at an index of a port's address vector.
#[inline]
fn peer_at(session: &mut Session<CompletionTable>, port: PortId, index: usize) -> Result<PeerId> {
    session.face().peer(port, index).map_or_else(|| meet(session, port, index), Ok)
}

/// Turns an entry of the address vector into a peer, on its first use.
#[cold]
fn meet(session: &mut Session<CompletionTable>, port: PortId, index: usize) -> Result<PeerId> {
    let Some(addresses) = &session.face().port(port).addresses else {
        return refuse(FI_ENOTCONN, "the endpoint has no connection");
    };
    let (address, label) = addresses.labelled(index).map_or_else(av::unknown_address, Ok)?;
    let peer = session.resolve(port, &address)?;
    session.set_label(peer, label);
    let peers = &mut session.face().port(port).peers;
    peers.resize(peers.len().max(index + 1), None);
    peers[index] = Some(peer);
    Ok(peer)
}

/// A transfer that has been checked, and whose memory has not been touched.
pub enum Operation {
    Transmit(Transmit),
    Receive(Receive),
}

impl Operation {
    pub fn context(&self) -> usize {
        match self {
            Self::Transmit(transmit) => transmit.context,
            Self::Receive(receive) => receive.context(),
        }
    }

    pub fn carries(&self, registration: &Registration) -> bool {
        match self {
            Self::Transmit(transmit) => transmit.buffers().any(|buffer| registration.is_on(buffer)),
            Self::Receive(receive) => registration.is_on(&receive.buffer),
        }
    }

    /// Starts it on behalf of a trigger. `counter` counts its end. There is no caller to refuse, so it waits in line
    /// if it must, and a failure becomes its outcome.
    pub fn fire(self, channel: &Channel, counter: Option<Arc<Tally>>) {
        match self {
            Self::Transmit(transmit) => transmit.fire(channel, counter),
            Self::Receive(receive) => receive.fire(channel, counter),
        }
    }

    /// Ends it, unstarted, with an error entry.
    pub fn fail(self, channel: &Channel, error: Errno) {
        let Ok(mut session) = channel.owner.enter() else { return };
        let token = match &self {
            Self::Transmit(transmit) => transmit.token(channel),
            Self::Receive(receive) => receive.token(channel),
        };
        session.face().refused(token, error);
    }
}

/// Starts a transmit for a caller, or hands it to its trigger.
///
/// # Safety
/// With `FI_TRIGGER`, as [`deferred::queue_triggered`].
#[inline]
unsafe fn transmit(handle: &Handle, channel: &Channel, transmit: Transmit) -> Result {
    if transmit.flags & FI_TRIGGER != 0 {
        // SAFETY: the caller's promise.
        return unsafe { deferred::queue_triggered(&handle.endpoint.domain, channel, Operation::Transmit(transmit)) };
    }
    transmit.start(channel)
}

/// Where a call gets its flags.
#[derive(Clone, Copy)]
pub enum Flags {
    Defaults,
    Inject,
    Given(u64),
}

impl Flags {
    #[inline(always)]
    fn to_transmit(self, handle: &Handle, channel: &Channel) -> u64 {
        match self {
            Self::Defaults => handle.tx_flags() | channel.tx_flags,
            // It has no context, so it neither reports success nor waits for a trigger.
            Self::Inject => handle.tx_flags() & !(FI_COMPLETION | FI_TRIGGER) | FI_INJECT,
            Self::Given(flags) => flags | channel.tx_flags,
        }
    }
}
