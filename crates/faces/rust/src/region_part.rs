//! Ranges of a region as the buffer of an operation.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use selvedge_domain::Extent;

use crate::buffer::{Lend, LendMut};
use crate::{Sink, Source};

/// Ranges of a [`Region`](crate::Region), laid end to end, as a source or a sink. It keeps the region's memory.
///
/// The region stays open meanwhile. As with its peers' accesses, operations on the same bytes may see each other half done.
#[derive(Clone)]
pub struct RegionPart {
    extents: Vec<Extent>,
    len: usize,
    _owner: Arc<dyn Send + Sync>,
}

impl RegionPart {
    /// `owner` keeps the extents, of which nobody has a reference.
    pub(crate) fn new(extents: Vec<Extent>, owner: Arc<dyn Send + Sync>) -> Self {
        Self { len: extents.iter().map(|extent| extent.len).sum(), extents, _owner: owner }
    }
}

impl Source for RegionPart {}
impl Sink for RegionPart {}

impl Lend for RegionPart {
    fn size(&self) -> usize {
        self.len
    }

    fn host(&self) -> Option<&[u8]> {
        None
    }

    fn extents(&self, range: Range<usize>, out: &mut Vec<Extent>) {
        out.extend(Extent::slice(&self.extents, range.start, range.len()));
    }
}

impl LendMut for RegionPart {
    const IS_EXCLUSIVE: bool = false;

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        None
    }

    fn extents_mut(&mut self, range: Range<usize>, out: &mut Vec<Extent>) {
        self.extents(range, out);
    }
}

impl fmt::Debug for RegionPart {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "RegionPart({} bytes in {} ranges)", self.len, self.extents.len())
    }
}
