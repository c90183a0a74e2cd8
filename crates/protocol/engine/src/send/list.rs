//! What an operation over a list of ranges has beside the usual.

use selvedge_base::error::Result;

use crate::RemoteRange;
use crate::frame::{Failed, Listing};

pub struct List<T> {
    pub ranges: Vec<RemoteRange>,
    pub context: u16,
    pub listing: Listing,
    /// The tokens of the operations that have joined the first.
    pub joined: Vec<T>,
    /// The ranges to which a failure applies.
    pub failed: Failed,
}

impl<T> List<T> {
    pub fn new(ranges: Vec<RemoteRange>, context: u16, listing: Listing) -> Box<Self> {
        Box::new(Self { ranges, context, listing, joined: Vec::new(), failed: Failed::ALL })
    }

    /// What the list's outcome means for the operation at `index`.
    pub fn outcome(&self, index: usize, of_list: Result<()>) -> Result<()> {
        if self.failed.contains(index) { of_list } else { Ok(()) }
    }
}
