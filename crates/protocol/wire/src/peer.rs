//! The names of peers and ports.

use std::net::SocketAddr;
use std::num::NonZeroU32;

use selvedge_base::settings::Path;

use crate::{Address, LinkId};

/// Names a peer of one worker. It goes stale when the peer is gone and nothing retains it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C, align(8))]
pub struct PeerId {
    /// A small number that a later peer may reuse.
    pub index: LinkId,
    /// Tells the peers of one index apart.
    pub generation: NonZeroU32,
}

impl PeerId {
    /// The name as one number, never zero.
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation.get()) << 32 | u64::from(self.index)
    }

    /// The reverse of [`to_bits`](Self::to_bits).
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Option<Self> {
        Some(Self { index: bits as u32, generation: NonZeroU32::new((bits >> 32) as u32)? })
    }
}

/// Names one local identity of a worker. A closed port's number is reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortId(pub u32);

/// What is known of a peer that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerInfo {
    /// An address that resolves to this peer. It has the identity of the peer's own address, but not its secret.
    pub address: Address,
    /// The plain socket addresses that may stand for this peer, best first. None if it does not listen.
    pub aliases: Vec<SocketAddr>,
    /// Every socket address that it says it listens on, with the one that has worked first. They are where to dial it
    /// again, since its address holds only some.
    pub candidates: Vec<SocketAddr>,
    /// Our end and the peer's end of the socket over which we met. On shm they are nominal, but no two live connections
    /// have the same client's end.
    pub ends: (SocketAddr, SocketAddr),
    /// The peer's process, if it is local and we can see it.
    pub pid: Option<u32>,
    /// What carries the frames.
    pub path: Path,
}
