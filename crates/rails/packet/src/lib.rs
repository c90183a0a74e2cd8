//! Links over UDP, InfiniBand, RoCE and EFA.
//!
//! Peers meet over a socket that the caller owns. [`Adapters`] exchanges [`Note`]s through it to agree on a path,
//! and then carries the link's frames as packets. The four paths share everything but a small device: framing,
//! ordering, zero-copy sends, transfers and closing are written once.

mod adapter;
mod adapters;
pub mod datagram;
mod device;
mod direct;
mod framing;
mod link;
mod negotiation;
mod pool;
mod udp;
mod verbs;

pub use adapter::limits;
pub use adapters::{Adapters, Event, Note};
pub use negotiation::{best_path, usable_paths};
pub use verbs::{DeviceInfo, devices};

/// Sets `table[index]`, growing the table as needed.
fn place<T>(table: &mut Vec<Option<T>>, index: u32, value: T) {
    let index = index as usize;
    if table.len() <= index {
        table.resize_with(index + 1, || None);
    }
    table[index] = Some(value);
}

#[inline]
fn find<T>(table: &mut [Option<T>], index: u32) -> Option<&mut T> {
    table.get_mut(index as usize)?.as_mut()
}

fn take<T>(table: &mut [Option<T>], index: u32) -> Option<T> {
    table.get_mut(index as usize)?.take()
}
