//! The descriptors of our own pieces of virtual memory. Making and closing one takes CUDA a millisecond, so they are kept.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rustix::process::{Resource, getrlimit};
use selvedge_base::error::Result;
use selvedge_base::system::{PerProcess, lock};

use super::gpu::Gpu;
use super::mappings;
use crate::driver::{Allocation, Export};

/// Like the peer's mapping, it keeps its piece alive after that is freed.
struct Kept {
    end: usize,
    export: Arc<Export>,
}

/// By the start of each piece.
static KEPT: PerProcess<Mutex<BTreeMap<usize, Kept>>> = PerProcess::new();

pub(super) fn export(gpu: &Gpu, allocation: &Allocation) -> Result<Arc<Export>> {
    let mut kept = lock(KEPT.get());
    if let Some(Kept { end, export }) = kept.get(&allocation.start)
        && (*end, export.id) == (allocation.end(), gpu.context().allocation_id(allocation)?)
    {
        return Ok(export.clone());
    }
    // Whatever had these addresses has been freed.
    while let Some((&start, _)) = kept.range(..allocation.end()).next_back().filter(|(_, it)| it.end > allocation.start)
    {
        kept.remove(&start);
    }
    let export = Arc::new(gpu.context().export(allocation)?);
    if export.descriptor.is_some() && kept.len() < room() {
        kept.insert(allocation.start, Kept { end: allocation.end(), export: export.clone() });
    }
    Ok(export)
}

/// Half of the descriptors that may be lent, so that offers of other pieces still get theirs.
fn room() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |most| most as usize / 8).min(mappings::KEPT)
}

/// Lets all go. Any can be made again.
pub(super) fn release() {
    lock(KEPT.get()).clear();
}
