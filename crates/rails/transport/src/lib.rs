//! Moves frames between workers. It holds no protocol of the engine's.
//!
//! The service thread makes links and hands them to a worker's [`Links`], whose owner then drives them alone.

mod crowding;
mod events;
mod failover;
mod fault;
mod generation;
mod handshake;
mod install;
mod interfaces;
mod limits;
mod link;
mod links;
#[cfg(all(test, loom))]
mod loom_models;
mod loopback;
mod mailbox;
mod outbox;
mod packet;
mod parking;
mod poll;
mod ports;
mod rail;
pub mod service;
mod shm;
mod shortcut;
mod socket;
mod striping;
mod sync;
mod tally;
mod tcp;
mod traffic;

pub use events::Event;
pub use handshake::{Binding, CONNECT_DATA_MAX, ConnectRequest, Handshake, Listener, PortOptions, check_source};
pub use interfaces::{Interface, interfaces, is_slow};
pub use limits::limits;
pub use links::Links;
pub use mailbox::Mailbox;
pub use poll::Sleep;
pub use selvedge_packet::best_device;
pub use shm::direct_copy_allowed;
pub use shortcut::{Owed, Polled, SHORT_MAX};
pub use socket::{LocalName, Socket};
pub use tally::Tally;
pub use traffic::Traffic;
