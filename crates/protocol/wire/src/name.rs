//! What a link calls the memory that its peer may copy.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Names memory that is exposed or offered to a peer. It means nothing once its rail has gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Name {
    /// The number of the rail among those that the link has had.
    pub rail: u64,
    /// What that rail calls the memory.
    pub bits: u64,
}
