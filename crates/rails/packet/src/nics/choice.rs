//! Chooses NICs by speed, and then by distance from the memory. Ranks on one host take equal NICs by turns.

use arrayvec::ArrayVec;
use selvedge_wire::PORTS_MAX;

use super::site::{Site, Slot};
use crate::memory::NicId;

/// Where launchers put a rank's number on its host.
const LOCAL_RANKS: [&str; 5] =
    ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "LOCAL_RANK", "SLURM_LOCALID"];

/// The NICs for some memory, best first.
pub(crate) type Order = ArrayVec<NicId, PORTS_MAX>;

/// Where a worker runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Locality {
    /// The NUMA node of its core.
    pub node: u32,
    pub local_rank: usize,
}

impl Locality {
    pub fn here() -> Self {
        let mut node = 0u32;
        // SAFETY: the call writes one word, and takes null for the other two.
        unsafe { libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize) };
        let named = LOCAL_RANKS.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        Self { node, local_rank: named.unwrap_or(std::process::id() as usize) }
    }
}

/// All of `sites`, best first for a worker's own memory.
pub(crate) fn ranking(sites: &[(NicId, &Site)], locality: Locality) -> Vec<NicId> {
    let merit = |site: &Site| (site.class(), site.is_on_other_node(locality.node));
    let mut sites = sites.to_vec();
    sites.sort_by_key(|(_, site)| merit(site));
    for equals in sites.chunk_by_mut(|a, b| merit(a.1) == merit(b.1)) {
        equals.rotate_left(locality.local_rank % equals.len());
    }
    sites.into_iter().map(|(id, _)| id).collect()
}

/// The link's own NIC, and then the others of the best class.
pub(super) fn for_host(sites: &[(NicId, &Site)], locality: Locality, home: NicId) -> Order {
    let best = sites.iter().map(|(_, site)| site.class()).min();
    let others: Vec<_> = sites.iter().copied().filter(|&(id, site)| id != home && Some(site.class()) == best).collect();
    [home].into_iter().chain(ranking(&others, locality)).take(PORTS_MAX).collect()
}

/// The fastest NICs that are nearest to a GPU. Any other would send its bytes through the processor's own bridges.
pub(super) fn for_gpu(sites: &[(NicId, &Site)], gpu: &Slot, home: NicId) -> Order {
    let merit = |site: &Site| (std::cmp::Reverse(site.rate), site.distance_to(gpu));
    let best = sites.iter().map(|(_, site)| merit(site)).min();
    let mut nearest: Vec<_> = sites.iter().filter(|(_, site)| Some(merit(site)) == best).map(|&(id, _)| id).collect();
    nearest.sort_by_key(|&id| id != home);
    nearest.into_iter().take(PORTS_MAX).collect()
}
