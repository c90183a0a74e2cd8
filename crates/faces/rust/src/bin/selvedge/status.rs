//! How the tool ends.

use std::fmt;
use std::process::ExitCode;

/// An exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    Failed = 1,
    Usage = 2,
    /// The other side was not found, died or stalled.
    Lost = 3,
    Interrupted = 130,
}

#[derive(Debug)]
struct Stop(Status, String);

impl Status {
    /// An error that ends the tool with this status.
    pub fn because(self, reason: impl fmt::Display) -> anyhow::Error {
        Stop(self, reason.to_string()).into()
    }

    pub fn of(error: &anyhow::Error) -> Self {
        match (error.downcast_ref::<Stop>(), error.downcast_ref::<selvedge::Error>()) {
            (Some(Stop(status, _)), _) => *status,
            (_, Some(error)) if error.is_peer_failure() => Self::Lost,
            _ => Self::Failed,
        }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.1)
    }
}

impl std::error::Error for Stop {}
