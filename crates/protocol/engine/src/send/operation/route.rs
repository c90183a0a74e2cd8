//! How far a NIC or a device has come with an operation's bytes.

use selvedge_wire::Transfer;

use crate::RemoteRange;

/// What an operation has to do with the NICs.
#[derive(Default)]
pub enum Route {
    #[default]
    Open,
    /// It has sent a ping, to learn that earlier accesses have been served.
    Probed,
    Nic(Box<Moving>),
    /// A NIC has moved its bytes, and only its notice or its outcome is left.
    Placed,
    /// As `Placed`, and it has sent a ping.
    PlacedAndProbed,
    Frames,
}

pub struct Moving {
    transfer: Transfer,
    ranges: Vec<RemoteRange>,
}

impl Route {
    /// The `ranges` are in the order of their keys and addresses.
    pub fn by_nic(transfer: Transfer, ranges: Vec<RemoteRange>) -> Self {
        Self::Nic(Box::new(Moving { transfer, ranges }))
    }

    /// The sorted ranges of the transfer that the NICs have.
    pub fn nic_ranges(&self) -> Option<&[RemoteRange]> {
        if let Self::Nic(moving) = self { Some(&moving.ranges) } else { None }
    }

    /// Whether no NIC has touched it.
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open | Self::Probed)
    }

    pub fn is_placed(&self) -> bool {
        matches!(self, Self::Placed | Self::PlacedAndProbed)
    }

    pub fn outcome(&self) -> Option<bool> {
        if let Self::Nic(moving) = self { moving.transfer.outcome() } else { None }
    }
}

/// How far a read has come with an offer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pull {
    None,
    Copying,
    Copied,
}
