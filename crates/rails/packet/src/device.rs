//! What an adapter needs from a network: packets out, packets in, and perhaps reads and writes of remote memory.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::datagram::Recovery;
use selvedge_base::error::{Error, Result};
use selvedge_wire::{LinkId, Transfer};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::pool::{Pool, Slot};
use crate::verbs::Domain;

/// The longest packet on any path. It fits in a note, so that the socket can carry it too.
pub(crate) const PACKET_MAX: usize = 8192 + 32;
/// The most packets in one call of [`Device::send`].
pub(crate) const BATCH: usize = 64;

/// What a device can do.
#[derive(Clone)]
pub(crate) struct Abilities {
    pub recovery: Recovery,
    /// The longest packet.
    pub packet: usize,
    /// How many sends between two polls leave at once. Later ones are gathered.
    pub burst: u32,
    /// The longest read and write of remote memory, or zero.
    pub read: usize,
    pub write: usize,
    /// Where memory has to be registered, if it has to.
    pub domain: Option<Arc<Domain>>,
}

impl Abilities {
    /// The longest piece of a transfer, or zero.
    pub fn longest(&self, transfer: Transfer) -> usize {
        if transfer == Transfer::FromRegion { self.write } else { self.read }
    }
}

/// How to reach one end of a link. Each path uses the fields that it needs.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Contact {
    pub gid: [u8; 16],
    /// A queue pair's number, or a UDP port.
    pub queue: u32,
    /// The first packet sequence number of a connection, or the key of a datagram queue.
    pub secret: u32,
    /// The longest packet that this end takes.
    pub packet: u32,
    pub lid: u16,
    /// This end must be woken at least once in so many packets.
    pub wake_every: u16,
    pub mtu: u8,
    pub link_layer: u8,
    /// How many reads this end serves at once.
    pub reads: u8,
    /// Whether this end takes writes.
    pub writes: u8,
    pub reserved: [u8; 4],
}

/// Registered memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// One packet: the first `len` bytes of a slot, and then perhaps some of the user's memory.
#[derive(Clone, Copy)]
pub(crate) struct Packet {
    pub slot: Slot,
    pub len: u32,
    pub lent: Option<Span>,
    /// Its place in the link's stream.
    pub sequence: u32,
    /// A frame ends in it, so a sleeping peer has something to do.
    pub wake: bool,
}

/// What a device has to tell.
#[derive(Clone, Copy)]
pub(crate) enum Report<'a> {
    /// A packet has come, from anyone.
    Packet(&'a [u8]),
    Outcome(LinkId, Outcome),
}

/// What became of a send or a copy.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    /// The packet with this sequence number is in the peer's memory.
    Delivered(u32),
    /// The peer had no buffer for the packet with this sequence number.
    Refused(u32),
    /// A piece of this transfer has been read or written.
    Copied(Transfer),
    /// The device cannot serve the link any more.
    Broken(Error),
}

/// One network interface, serving all links of a worker.
pub(crate) trait Device: Send {
    fn abilities(&self) -> Abilities;

    /// Prepares a link to the peer whose socket is at `peer`.
    fn open(&mut self, link: LinkId, peer: SocketAddr) -> Result<Contact>;

    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()>;

    /// Stops serving a link, and reports no more about its sends and copies.
    fn close(&mut self, link: LinkId, pool: &mut Pool);

    /// How many sends or copies the link may start now. If none, a later poll will find something.
    fn room(&self, link: LinkId) -> usize;

    /// Transmits up to [`BATCH`] packets for which there is room, and holds their slots while it needs them.
    fn send(&mut self, link: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()>;

    /// Starts a piece of a transfer, for which there is room.
    fn copy(&mut self, _link: LinkId, _: Transfer, _local: Span, _remote: Span) -> Result<()> {
        Err(Error::Device("this device cannot reach remote memory"))
    }

    /// Whether the device will report on the link's packets only after more have been sent.
    fn is_quiet(&self, _link: LinkId) -> bool {
        false
    }

    /// Reports some of what has happened, and says whether there was anything.
    fn poll(&mut self, pool: &mut Pool, report: &mut dyn FnMut(Report)) -> bool;

    /// Makes the descriptor readable at the next event. False means that there is one already.
    fn arm(&mut self) -> bool {
        true
    }

    fn descriptor(&self) -> BorrowedFd<'_>;
}
