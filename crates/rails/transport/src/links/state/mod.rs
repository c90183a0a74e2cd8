//! The parts of [`Links`](super::Links) that have a type of their own. None of them knows the whole.

mod parking;
mod rings;
mod sockets;

pub(super) use parking::{ANSWER_WITHIN, Parking};
pub(super) use rings::Rings;
pub(super) use sockets::Sockets;
