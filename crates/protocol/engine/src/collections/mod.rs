//! Containers that know nothing of the protocol.

pub mod barriers;
pub mod link_queue;
pub mod slab;
