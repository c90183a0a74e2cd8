//! What an adapter needs from a network: packets out, packets in, and perhaps reads and writes of remote memory.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use selvedge_base::error::{Error, Result};
use selvedge_wire::LinkId;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::datagram::Recovery;
use crate::memory::Span;
use crate::pool::{Pool, Slot};

/// The longest packet on any path. It fits in a note, so that the socket can carry it too.
pub const PACKET_MAX: usize = 8192 + 32;
/// The most packets in one call of [`Device::send`].
pub(crate) const BATCH: usize = 64;
const NO_COPIES: Error = Error::Device("this device cannot reach remote memory");

/// What a device can do.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub recovery: Recovery,
    /// Each link is a connection: it keeps the order, names the sender, notices silence, and can be stopped alone.
    pub is_connected: bool,
    /// The longest packet.
    pub packet: usize,
    /// How many sends between two polls leave at once. Later ones are gathered.
    pub burst: u32,
    /// The longest read and write of remote memory, or zero.
    pub read: usize,
    pub write: usize,
}

/// How to reach one end of a link. Each path uses the fields that it needs.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Contact {
    pub gid: [u8; 16],
    /// A queue pair's number, or a UDP port.
    pub queue: u32,
    /// The first packet sequence number of a connection, or the key of a datagram queue.
    pub secret: u32,
    /// The longest packet that this end takes.
    pub packet: u32,
    pub lid: u16,
    /// How many packets a connection takes before it has said more. It must be woken once in so many.
    pub window: u16,
    pub mtu: u8,
    pub link_layer: u8,
    /// How many reads this end serves at once.
    pub reads: u8,
    /// Whether this end takes writes.
    pub writes: u8,
    /// Its number among the NICs of its process.
    pub nic: u16,
    pub reserved: [u8; 2],
}

/// One packet: the first `len` bytes of a slot, and then perhaps some of the user's memory.
#[derive(Clone, Copy)]
pub struct Packet {
    pub slot: Slot,
    pub len: u32,
    pub lent: Option<Span>,
    /// Its place in the link's stream.
    pub sequence: u32,
    /// What a connection carries beside it.
    pub word: u32,
    /// A sleeping peer has something to do.
    pub wake: bool,
    /// Its delivery is to be reported without delay.
    pub is_awaited: bool,
}

/// One read or write.
#[derive(Clone, Copy)]
pub struct Piece {
    pub id: u32,
    pub writes: bool,
    pub local: Span,
    /// The slot in which `local` lies, if it does.
    pub slot: Option<Slot>,
    pub remote: Span,
    /// Its end is to be reported without delay.
    pub is_awaited: bool,
}

/// What a device has to tell.
#[derive(Clone, Copy)]
pub enum Report<'a> {
    /// A packet has come, from anyone.
    Packet(&'a [u8]),
    /// The next packet has come on a connection, which may since have been closed.
    Next {
        link: LinkId,
        /// As in the connection's [`Contact`].
        queue: u32,
        word: u32,
        bytes: &'a [u8],
    },
    Completion(LinkId, WorkCompletion),
}

/// What became of a send or a copy.
#[derive(Clone, Copy)]
pub enum WorkCompletion {
    /// The packet with this sequence number is in the peer's memory.
    Delivered(u32),
    /// The peer had no buffer for the packet with this sequence number.
    Refused(u32),
    /// The piece with this id has been read or written.
    Copied(u32),
    /// One of the two NICs has refused a key of the piece with this id. That breaks a connection.
    Denied(u32),
    /// The peer's NIC has answered a probe.
    Reached,
    /// The device cannot serve the link any more.
    Broken(Error),
}

/// Queues on one network interface, for all links of a worker or for all its lanes.
pub trait Device: Send {
    fn abilities(&self) -> Abilities;

    /// Prepares a link to the peer whose socket is at `peer`.
    fn open(&mut self, link: LinkId, peer: SocketAddr) -> Result<Contact>;

    /// Prepares an end of a lane, which is then treated as a link is. It `starts` copies, or is their target.
    fn open_lane(&mut self, _lane: LinkId, _starts: bool) -> Result<Contact> {
        Err(NO_COPIES)
    }

    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()>;

    /// Stops serving a link, and reports no more about its sends and copies.
    fn close(&mut self, link: LinkId, pool: &mut Pool);

    /// How many sends or copies the link may start now. If none, a later poll will find something.
    fn room(&self, link: LinkId) -> usize;

    /// Transmits up to 64 packets for which there is room, and holds their slots while it needs them.
    fn send(&mut self, link: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()>;

    /// Starts pieces for which there is room, with one doorbell, and holds their slots while it needs them.
    fn copy(&mut self, _link: LinkId, _: &[Piece], _: &mut Pool) -> Result<()> {
        Err(NO_COPIES)
    }

    /// Has the peer's NIC answer on a connection that has room. It needs nothing of the peer's processor.
    fn probe(&mut self, _link: LinkId) -> Result<()> {
        Err(NO_COPIES)
    }

    /// Tries to have this many receive buffers, and says whether it has.
    fn stock(&mut self, _buffers: usize) -> bool {
        false
    }

    /// Whether the device will report on the link's packets only after more have been sent.
    fn is_quiet(&self, _link: LinkId) -> bool {
        false
    }

    /// Whether it has no request of any link.
    fn is_idle(&self) -> bool {
        false
    }

    /// Reports some of what has happened, and says whether there was anything.
    fn poll(&mut self, pool: &mut Pool, report: &mut dyn FnMut(Report)) -> bool;

    /// Frees what closed links have left behind, once that is safe.
    fn tidy(&mut self) {}

    /// Makes the descriptor readable at the next event. False means that there is one already.
    fn arm(&mut self) -> bool {
        true
    }

    /// A device without interrupts has none, and must be polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
