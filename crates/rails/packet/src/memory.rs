//! Memory as a NIC knows it.

use std::sync::Arc;

use selvedge_base::error::Result;
use selvedge_domain::{Extent, Rights};

/// A NIC's number among those of its process. Hosts that are built alike number theirs alike.
pub(crate) type NicId = u16;

/// What a NIC may do with registered memory, besides reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Nothing more.
    Send,
    /// Write it.
    Fill,
    /// Let peers read it.
    PeerReads,
    /// Let peers write it.
    PeerFills,
    /// Let peers do both.
    PeerShares,
}

impl Access {
    pub(crate) fn granting(rights: Rights) -> Option<Self> {
        match (rights.contains(Rights::READ), rights.contains(Rights::WRITE)) {
            (true, true) => Some(Self::PeerShares),
            (true, false) => Some(Self::PeerReads),
            (false, true) => Some(Self::PeerFills),
            (false, false) => None,
        }
    }

    /// The kinds that will do for it. A key that a peer gets allows no more than was asked.
    pub(crate) fn served_by(self) -> &'static [Self] {
        use Access::*;
        match self {
            Send => &[Send, Fill, PeerReads, PeerFills, PeerShares],
            Fill => &[Fill, PeerFills, PeerShares],
            PeerReads => &[PeerReads],
            PeerFills => &[PeerFills],
            PeerShares => &[PeerShares],
        }
    }
}

/// Memory that a NIC may use until this is dropped.
pub struct Pinned {
    /// What the NIC calls the first byte.
    pub base: u64,
    /// The key for our own requests.
    pub local_key: u32,
    /// The key for a peer's.
    pub remote_key: u32,
    /// Whether writes to it may pass each other on their way to memory.
    pub is_relaxed: bool,
    /// Dropping it ends the registration.
    pub hold: Box<dyn Send + Sync>,
}

/// Registered memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// The part of a NIC that pins memory.
pub trait Registrar: Send + Sync {
    /// Pins memory of the host or of a GPU.
    ///
    /// # Safety
    /// The NIC must be made to touch the memory only while it is the caller's to read or write in that way.
    unsafe fn register(self: Arc<Self>, memory: Extent, access: Access) -> Result<Pinned>;
}
