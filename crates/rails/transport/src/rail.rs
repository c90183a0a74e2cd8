//! One way to a peer. A link has one rail at a time, and outlives it.

use std::os::fd::{AsFd, BorrowedFd};

use selvedge_base::settings::Path;

use crate::Traffic;
use crate::loopback::LoopbackRail;
use crate::packet_rail::PacketRail;
use crate::shm::ShmRail;
use crate::tcp::{Stream, TcpRail};

#[expect(clippy::large_enum_variant, reason = "the fast path reaches a ring without following a pointer")]
#[derive(Default)]
#[repr(u8)]
pub(crate) enum Rail {
    Shm(ShmRail),
    Tcp(Box<TcpRail>),
    Packet(Box<PacketRail>),
    Loopback(Box<LoopbackRail>),
    #[default]
    None,
}

impl Rail {
    pub fn traffic(&self) -> Option<(Path, &Traffic)> {
        match self {
            Self::Shm(rail) => Some((Path::Shm, &rail.traffic)),
            Self::Tcp(rail) => Some((Path::Tcp, &rail.traffic)),
            Self::Packet(rail) => Some((rail.path, &rail.traffic)),
            Self::Loopback(rail) => Some((Path::Loopback, &rail.traffic)),
            Self::None => None,
        }
    }

    /// A number that changes whenever it carries something.
    pub fn mark(&self) -> u64 {
        self.traffic().map_or(0, |(_, it)| it.frames_sent + it.frames_received + it.bytes_sent + it.bytes_received)
    }

    pub fn crosses_network(&self) -> bool {
        matches!(self, Self::Tcp(_) | Self::Packet(_))
    }

    /// The socket whose end is the rail's.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Shm(rail) => Some(rail.as_fd()),
            Self::Tcp(rail) => Some(rail.subflows()[0].stream.as_fd()),
            Self::Packet(rail) => rail.notes.stream.as_ref().map(Stream::as_fd),
            Self::Loopback(_) | Self::None => None,
        }
    }

    /// That socket, if it crosses a network.
    pub fn stream(&mut self) -> Option<&mut Stream> {
        match self {
            Self::Tcp(rail) => rail.streams().next(),
            Self::Packet(rail) => rail.notes.stream.as_mut(),
            _ => None,
        }
    }

    /// That socket, and the further ones.
    pub fn streams(&mut self) -> impl Iterator<Item = &mut Stream> {
        let (tcp, notes) = match self {
            Self::Tcp(rail) => (Some(rail.streams()), None),
            Self::Packet(rail) => (None, rail.notes.stream.as_mut()),
            _ => (None, None),
        };
        tcp.into_iter().flatten().chain(notes)
    }
}
