//! What the engine and a link say about copies that NICs make.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use selvedge_domain::{Extent, Registration};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Name;

/// The most ports by which one range can be reached.
pub const PORTS_MAX: usize = 8;

/// How a range is reached through one of its owner's ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PortKey {
    /// What the NIC calls the first byte.
    pub address: u64,
    /// The NIC's key.
    pub key: u32,
    /// The owner's number for the port.
    pub port: u16,
    /// Not zero if writes through the key may pass each other on their way to memory.
    pub relaxed: u16,
}

/// The keys to one range, best port first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    all: [PortKey; PORTS_MAX],
    len: usize,
}

impl Keys {
    /// Those in the body of a frame. What is left over means nothing.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        bytes.as_chunks::<{ size_of::<PortKey>() }>().0.iter().map(|key| zerocopy::transmute!(*key)).collect()
    }

    /// The keys.
    pub fn all(&self) -> &[PortKey] {
        &self.all[..self.len]
    }

    /// The body of a frame.
    pub fn bytes(&self) -> &[u8] {
        self.all().as_bytes()
    }
}

impl FromIterator<PortKey> for Keys {
    fn from_iter<I: IntoIterator<Item = PortKey>>(keys: I) -> Self {
        let mut all = [PortKey::default(); PORTS_MAX];
        let len = all.iter_mut().zip(keys).map(|(place, key)| *place = key).count();
        Self { all, len }
    }
}

/// One range of ours, and where it lies in the peer's memory.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// Ours. It is not empty.
    pub local: Extent,
    /// The keys to the peer's range.
    pub keys: &'a Keys,
    /// Where in that range it starts.
    pub offset: u64,
}

/// What a transfer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It reads a message that the peer has offered.
    Message(Name),
    /// It serves the peer's write or read, from or to what that has offered. It stops when our region's handle ends.
    Serving(Name),
    /// It is our own write or read in the peer's regions.
    Access {
        /// It takes effect after all earlier accesses, and fails if one has whose [`Transfer`] is still held.
        waits: bool,
    },
}

/// Asks a link's NICs to copy.
#[derive(Clone, Copy)]
pub struct Copying<'a> {
    /// What for.
    pub purpose: Purpose,
    /// Whether the bytes go to the peer.
    pub writes: bool,
    /// The handle of our memory.
    pub handle: Option<&'a Registration>,
    /// What to copy, in any order.
    pub spans: &'a [Span<'a>],
}

const MOVING: u8 = 0;
const DONE: u8 = 1;
const FAILED: u8 = 2;

/// The engine's end of a copy that has started.
#[derive(Debug)]
pub struct Transfer(Arc<AtomicU8>);

/// The link's end. Dropping it fails a transfer that has not ended.
pub struct Completer(Arc<AtomicU8>);

impl Transfer {
    /// Both ends of a new one.
    pub fn begin() -> (Self, Completer) {
        let state = Arc::new(AtomicU8::new(MOVING));
        (Self(state.clone()), Completer(state))
    }

    /// Whether all bytes are in place, once it has ended. Nothing touches our memory then.
    pub fn outcome(&self) -> Option<bool> {
        Some(self.0.load(Relaxed)).filter(|&state| state != MOVING).map(|state| state == DONE)
    }
}

impl Completer {
    /// Gives the transfer its outcome, unless it has one.
    pub fn end(&self, is_done: bool) {
        if !self.has_ended() {
            self.0.store(if is_done { DONE } else { FAILED }, Relaxed);
        }
    }

    /// Whether it has an outcome.
    pub fn has_ended(&self) -> bool {
        self.0.load(Relaxed) != MOVING
    }

    /// Whether the engine still holds its end.
    pub fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Drop for Completer {
    fn drop(&mut self) {
        self.end(false);
    }
}
