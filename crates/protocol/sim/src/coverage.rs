//! Counts what runs have met, so that a test can tell when they stop meeting something.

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
    Write Read GatheredWrites GatheredReads Batch Atomic Flush RefusedAccess RegionClosed DeviceFailure
    TakenByShortcut PostedByShortcut ReceivedByShortcut
    BusyCaller BusyLink PutInPieces LateTaking Landed DirectPull DirectPush DirectFailure
    NicReceived NicWrote NicRead NicFailure OneSidedWrite OneSidedRead OneSidedInTurn OneSidedFailure
    Merge SimultaneousConnect Connection Death Disconnect PortClosed Restart FailedByPeer DirectedFailure
    RailBroken BrokenAtOneEnd Stall Silence LostInFrame ReplayedAsBytes ReplayedAsFrames RailReplaced LateFromOldRail
    StaleRail StaleName Loan LoanCopied CallsCrossed CommitLost WelcomeLost LateCommit Unmade LinkReplaced
    Stop CalledWhileStopped ClockJump ParkedLocally ParkedOnNetwork ParkedWithWork Woken GivenUp TriedAfresh
}

/// How often each thing was seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coverage([u64; Seen::ALL.len()]);

impl Default for Coverage {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Coverage {
    pub(crate) fn note(&mut self, seen: Seen) {
        self.0[seen as usize] += 1;
    }

    /// What was never seen.
    pub fn gaps(&self) -> Vec<Seen> {
        Seen::ALL.iter().copied().filter(|&seen| self.0[seen as usize] == 0).collect()
    }
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        for (total, count) in self.0.iter_mut().zip(other.0) {
            *total += count;
        }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        Seen::ALL.iter().zip(self.0).try_for_each(|(seen, count)| writeln!(out, "{count:>12}  {seen:?}"))
    }
}
