//! Links over UDP, InfiniBand, RoCE and EFA.
//!
//! Peers meet over a socket that the caller owns. [`Carriers`] exchanges [`Note`]s through it to agree on a path,
//! and then carries the link's frames as packets. The four paths share everything but a small device: framing,
//! ordering, zero-copy sends, transfers and closing are written once.

mod carrier;
mod carriers;
mod device;
mod direct;
mod framing;
mod link;
mod meeting;
mod pool;
mod udp;
mod verbs;

pub use carrier::limits;
pub use carriers::{Carriers, Event, Note};
pub use meeting::{best_path, usable_paths};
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
