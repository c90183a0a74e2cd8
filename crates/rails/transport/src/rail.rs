//! One way to a peer. A link has one rail at a time, and outlives it.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use selvedge_base::error::Error;
use selvedge_base::settings::Path;

use crate::Traffic;
use crate::loopback::LoopbackRail;
use crate::packet::PacketRail;
use crate::shm::ShmRail;
use crate::tcp::{Stream, TcpRail};

/// Why a link ends when the kernel cannot reach a caller's buffer. A frame is then half done, and cannot be finished.
pub(crate) const BAD_SOURCE: Error = Error::System("sending from a bad buffer", libc::EFAULT);
pub(crate) const BAD_TARGET: Error = Error::System("receiving into a bad buffer", libc::EFAULT);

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

/// Why a rail has gone, though its peer may live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    /// The peer's kernel closed it in good order.
    HungUp,
    Broken(Errno),
    Silent,
    Device(Error),
}

/// What a failure ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Rail(Loss),
    Link(Error),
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

impl From<Errno> for Loss {
    fn from(error: Errno) -> Self {
        match error {
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN => Self::Silent,
            _ => Self::Broken(error),
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::HungUp => out.write_str("the peer hung up"),
            Self::Broken(Errno::CONNRESET | Errno::PIPE | Errno::CONNABORTED) => out.write_str("it had been reset"),
            Self::Broken(error) => error.fmt(out),
            Self::Silent => out.write_str("the network had gone silent"),
            Self::Device(error) => error.fmt(out),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}
