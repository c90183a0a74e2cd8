//! Reliable, ordered delivery over datagrams. Nothing here does I/O or reads a clock.
//!
//! A link has a [`Sender`] and a [`Receiver`] at each end. On a network that loses packets the receiver
//! acknowledges, and the sender retransmits within a congestion window. On one that does not, the device's
//! completions stand in for acknowledgements, and the receiver only restores the order.

mod congestion;
mod header;
mod receiver;
mod sender;
mod watchdog;

pub use header::{Header, Selective, WINDOW_LIMIT};
pub use receiver::{NotKept, Receiver};
pub use sender::{Recovery, Sender};
pub use watchdog::{Verdict, Watchdog};

/// Microseconds since a moment of the caller's choice.
pub type Micros = u64;
