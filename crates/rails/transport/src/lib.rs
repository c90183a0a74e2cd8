//! Moves frames between workers. It holds no protocol of the engine's.
//!
//! The service thread makes links and hands them to a worker's [`Links`], whose owner then drives them alone.

mod crowding;
mod fault;
mod generation;
mod handshake;
mod interfaces;
mod limits;
mod link;
mod link_set;
mod links;
#[cfg(all(test, loom))]
mod loom_models;
mod loopback;
mod mailbox;
mod packet_rail;
mod rail;
pub mod service;
mod shm;
mod socket;
mod striping;
mod sync;
mod tally;
mod tcp;
mod traffic;

pub use handshake::{Binding, CONNECT_DATA_MAX, ConnectRequest, Handshake, Listener, PortOptions, check_source};
pub use interfaces::{Interface, interfaces, is_slow};
pub use limits::limits;
pub use links::{Event, Links, Owed, Polled, SHORT_MAX, Sleep};
pub use mailbox::Mailbox;
pub use selvedge_packet::best_device;
pub use shm::direct_copy_allowed;
pub use socket::{LocalName, Socket};
pub use tally::Tally;
pub use traffic::Traffic;
#[cfg(fuzzing)]
pub use {handshake::fuzz::HANDSHAKE, shm::RING, tcp::fuzz::STREAM};
