//! Links over UDP, InfiniBand, RoCE and EFA.
//!
//! Peers meet over a socket that the caller owns. [`Adapters`] exchanges [`Note`]s through it to agree on a path,
//! and then carries the link's frames as packets, and its transfers as reads and writes. The four paths share everything
//! but a small [`Device`](hardware::Device): framing, ordering, zero-copy sends, transfers and closing are written once.

mod adapters;
mod copies;
pub mod datagram;
mod device;
mod limits;
mod link;
mod memory;
mod nics;
mod paths;
mod pins;
mod pool;
mod table;
mod udp;
mod verbs;

#[cfg(fuzzing)]
pub use adapters::fuzz;
pub use adapters::{Adapters, Event, Note};
pub use limits::limits;
pub use nics::Site;
pub use paths::{best_device, best_path, usable_paths};
pub use verbs::{DeviceInfo, devices};

/// What a model of a NIC implements, in place of `libibverbs`.
pub mod hardware {
    pub use crate::device::{Abilities, Contact, Device, PACKET_MAX, Packet, Piece, Report, WorkCompletion};
    pub use crate::memory::{Access, Pinned, Registrar, Span};
    pub use crate::nics::{Nic, Nics, Role};
    pub use crate::pool::{Pool, Slot};
}
