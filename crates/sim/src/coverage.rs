//! Counts what runs have met, so that a test can tell when they stop meeting something.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

macro_rules! seen {
    ($($name:ident)*) => {
        /// Something that the simulator is there to exercise.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Seen { $($name,)* }

        impl Seen {
            const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

seen! {
    MessageReceived Announcement ShortOfCredit HeadersSpent Truncation PieceOfMany Claim Discard Cancel ActiveMessage
    Fetched Withdrawn Window Group Fence Loss ChannelClosed CloseTimedOut ChannelCancelled BufferClosed
Write Read Atomic Flush RefusedAccess RegionClosed DeviceFailure
    BusyCaller BusyLink PutInPieces Landed DirectPull DirectPush DirectFailure
    CardReceived CardWrote CardRead CardFailure
    Merge SimultaneousConnect Connection Death Cut Disconnect PortClosed Restart FailedByPeer DirectedFailure
}

/// How often each thing was seen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage(BTreeMap<Seen, u64>);

impl Coverage {
    pub(crate) fn note(&mut self, seen: Seen) {
        *self.0.entry(seen).or_default() += 1;
    }

    /// What was never seen.
    pub fn gaps(&self) -> Vec<Seen> {
        Seen::ALL.iter().copied().filter(|seen| !self.0.contains_key(seen)).collect()
    }
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        for (seen, count) in other.0 {
            *self.0.entry(seen).or_default() += count;
        }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(seen, count)| writeln!(out, "{count:>12}  {seen:?}"))
    }
}
