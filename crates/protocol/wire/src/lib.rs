//! What the engine and the transports agree on: frames, addresses, and the calls between them.

#![deny(unsafe_code)]

mod address;
mod head;
#[expect(unsafe_code, reason = "links go on using memory after the calls that name it")]
mod link;
mod name;
mod nic;
mod peer;
#[expect(unsafe_code, reason = "its log borrows its callers' bytes")]
pub mod replay;

pub use address::{ADDRESS_LEN, Address, Identity, Incarnation};
pub use head::{FRAME_MAX, HEAD_LEN, Head, INLINE_MAX, WHOLE_MAX};
pub use link::{Arrival, Inbox, Limits, LinkId, Loan, Outbox, Pulled, Recall};
pub use name::Name;
pub use nic::{Completer, Copying, Keys, PORTS_MAX, PortKey, Purpose, Span, Transfer};
pub use peer::{PeerId, PeerInfo, PortId};

/// The version of addresses, handshakes and frames. Peers must have the same.
pub const VERSION: u8 = 2;
