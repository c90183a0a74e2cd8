//! What every face is built on: a [`Worker`] joins one engine to its links, and has one owner at a time.
//!
//! A worker has ports, which are local identities, and receive queues. A peer belongs to one port. A face calls
//! [`Worker::enter`], does its work through the [`Session`], and hears of outcomes as a [`Face`].
//!
//! Operations to one peer start in order. A read or write follows earlier writes. A read of up to 4096 bytes is not
//! affected by later writes, and a fence waits for everything before it that does not wait for a receive.

mod ages;
mod background_task;
mod gate;
mod inspect;
mod lost;
mod pace;
mod session;
mod shortcut;
mod state;
mod stats;
mod sync;
mod wait;
mod worker;

pub use inspect::{inspect, inspectable};
pub use pace::{has_spun_enough, note_armed};
pub use selvedge_base::error::{Error, Result};
pub use selvedge_base::settings::{Path, Paths, Settings};
pub use selvedge_domain::*;
pub use selvedge_engine::{
    ACTIVE_HEADER_MAX, ATOMIC_MAX, Access, Active, AtomicRequest, BATCH_MAX, Batch, ChannelId, Class, Completion,
    Envelope, Face, Fetched, Gather, GroupId, How, INJECT_MAX, Level, Loss, MessageId, NO_LABEL, Pattern, PeerEvent,
    Posted, Protocol, QueueId, ReceiveId, Received, Receiving, Remote, RemoteRange, SHORT_READ, ShortActive, Source,
    Taken, Usage, Work,
};
pub use selvedge_transport::service::{Timer, is_current as is_service_thread};
pub use selvedge_transport::{
    Binding, CONNECT_DATA_MAX, ConnectRequest, Interface, Listener, Owed, Polled, PortOptions, SHORT_MAX, Tally,
    Traffic, best_device, direct_copy_allowed, interfaces, is_slow, limits,
};
pub use selvedge_wire::{ADDRESS_LEN, Address, Identity, Limits, PeerId, PeerInfo, PortId};
pub use session::Session;
pub use shortcut::Shortcut;
pub use stats::{PASSING_STATS, Stats, UNUSED_MARK};
pub use wait::WaitSet;
pub use worker::Worker;
