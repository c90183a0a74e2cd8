//! Rails whose frames go by UDP or RDMA.
//!
//! Each keeps the socket of its handshake for [`Notes`], until it falls idle. The two ends first agree on a path. If that
//! is TCP, the socket becomes a TCP rail.

mod history;
mod notes;
mod packets;

use selvedge_base::settings::{Path, Settings};
use selvedge_wire::replay::Replay;

use crate::tcp::Stream;
use crate::{Traffic, limits};
use history::Looks;
pub use history::PathHistory;
use notes::Notes;
pub use packets::{LOOK_EVERY, Packets, TOKEN};

pub struct PacketRail {
    /// The path that is agreed, or on trial.
    pub path: Path,
    pub traffic: Traffic,
    pub notes: Notes,
    /// The NIC that carries its frames, and what each NIC has copied.
    pub nic: Option<String>,
    pub carried: Vec<Carried>,
    /// The best path that both ends allow.
    pub best: Path,
    is_attached: bool,
    pub looks: Looks,
}

/// What one NIC has copied for a rail.
pub struct Carried {
    pub nic: String,
    pub written: u64,
    pub read: u64,
    pub losses: u64,
}

impl PacketRail {
    /// It tries the `best` path first.
    pub fn new(stream: Stream, best: Path) -> Self {
        Self {
            path: best,
            traffic: Traffic::default(),
            notes: Notes::new(stream),
            nic: None,
            carried: Vec::new(),
            best,
            is_attached: false,
            looks: Looks::default(),
        }
    }

    #[inline]
    pub fn attach(&mut self, replay: &mut Replay, settings: &Settings) {
        if !std::mem::replace(&mut self.is_attached, true) {
            replay.attach(self.path, limits(settings, self.path));
        }
    }
}
