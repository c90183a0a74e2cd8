//! How far a card or a device has come with an operation's bytes.

use selvedge_wire::Transfer;

use crate::RemoteRange;

/// What an operation has to do with the cards.
#[derive(Default)]
pub enum Route {
    #[default]
    Open,
    /// It has sent a ping, to learn that earlier accesses have been served.
    Probed,
    Card(Box<Moving>),
    /// A card has moved its bytes, and only its notice or its outcome is left.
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
    pub fn by_card(transfer: Transfer, ranges: Vec<RemoteRange>) -> Self {
        Self::Card(Box::new(Moving { transfer, ranges }))
    }

    /// The sorted ranges of the transfer that the cards have.
    pub fn card_ranges(&self) -> Option<&[RemoteRange]> {
        if let Self::Card(moving) = self { Some(&moving.ranges) } else { None }
    }

    /// Whether no card has touched it.
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open | Self::Probed)
    }

    pub fn is_placed(&self) -> bool {
        matches!(self, Self::Placed | Self::PlacedAndProbed)
    }

    pub fn outcome(&self) -> Option<bool> {
        if let Self::Card(moving) = self { moving.transfer.outcome() } else { None }
    }
}

/// How far a read has come with an offer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pull {
    None,
    Copying,
    Copied,
}
