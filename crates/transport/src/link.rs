//! One link, in each stage of its life.

use std::net::SocketAddr;
use std::time::Duration;

use selvedge_error::Error;
use selvedge_settings::Path;

use crate::handshake::Call;
use crate::loopback::Loopback;
use crate::service::Task;
use crate::shm::ShmLink;
use crate::tcp::TcpLink;

/// Why a link ends when the kernel cannot reach a caller's buffer. A frame is then half done, and cannot be finished.
pub(crate) const BAD_SOURCE: Error = Error::System("sending from a bad buffer", libc::EFAULT);
pub(crate) const BAD_TARGET: Error = Error::System("receiving into a bad buffer", libc::EFAULT);

/// What a link or a path has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The links that have been made.
    pub peers: u64,
    /// The frames sent.
    pub frames_sent: u64,
    /// The bytes of payload sent, without those that the receiver copied directly.
    pub bytes_sent: u64,
    /// The frames received.
    pub frames_received: u64,
    /// The bytes of payload received.
    pub bytes_received: u64,
    /// The bytes, among those received, that were copied directly.
    pub bytes_direct: u64,
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn sent(&mut self, new_frame: bool, bytes: usize) {
        self.frames_sent += u64::from(new_frame);
        self.bytes_sent += bytes as u64;
    }

    #[inline(always)]
    pub(crate) fn received(&mut self, new_frame: bool, bytes: usize) {
        self.frames_received += u64::from(new_frame);
        self.bytes_received += bytes as u64;
    }

    /// Adds what one link has carried.
    pub(crate) fn add(&mut self, link: &Self) {
        self.peers += 1;
        self.frames_sent += link.frames_sent;
        self.bytes_sent += link.bytes_sent;
        self.frames_received += link.frames_received;
        self.bytes_received += link.bytes_received;
        self.bytes_direct += link.bytes_direct;
    }
}

#[expect(clippy::large_enum_variant, reason = "the fast path reaches a ring without following a pointer")]
#[derive(Default)]
#[repr(u8)]
pub(crate) enum Link {
    Shm(ShmLink),
    Tcp(Box<TcpLink>),
    Loopback(Box<Loopback>),
    #[default]
    Absent,
    /// The engine has asked for it, and an event says so.
    Wanted,
    Dialling(Box<Dialling>),
    /// It is over, and an event says so.
    Ended(Error, Vec<u8>),
}

pub(crate) struct Dialling {
    pub serial: u64,
    pub role: Role,
    pub _task: Task,
}

pub(crate) enum Role {
    /// With how long it has waited in all for the peer to let go of an older link.
    Dialler(Call, Duration),
    /// With our end of the connection and the client's.
    Acceptor((SocketAddr, SocketAddr)),
}

impl Link {
    pub fn traffic(&self) -> Option<(Path, &Traffic)> {
        match self {
            Self::Shm(link) => Some((Path::Shm, &link.traffic)),
            Self::Tcp(link) => Some(link.lane.as_ref().map_or((Path::Tcp, &link.traffic), |it| (it.path, &it.traffic))),
            Self::Loopback(link) => Some((Path::Loopback, &link.traffic)),
            _ => None,
        }
    }
}
