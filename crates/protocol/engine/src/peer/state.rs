//! Where a peer stands.

use selvedge_base::error::Error;
use selvedge_wire::LinkId;

use crate::machine::Transitions;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// The slot holds no peer.
    Free,
    /// Nobody has needed a link yet.
    #[default]
    Idle,
    Dialling,
    Up,
    Down(Error),
    /// It turned out to be another name for this peer.
    Merged(LinkId),
}

impl Transitions for State {
    fn may_become(self, next: Self) -> bool {
        use State::{Dialling, Down, Free, Idle, Merged, Up};
        match self {
            // The next peer in the slot starts afresh.
            Free => false,
            Idle | Down(_) => matches!(next, Dialling | Up | Down(_) | Merged(_) | Free),
            Dialling => matches!(next, Dialling | Up | Down(_) | Merged(_)),
            Up => matches!(next, Down(_)),
            // It follows the peer that it names into another merger, and goes down with its port.
            Merged(_) => matches!(next, Merged(_) | Down(_) | Free),
        }
    }
}
