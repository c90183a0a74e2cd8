//! What decides when a packet rail rests, and when its link tries for a better path.

use std::time::Instant;

use selvedge_base::settings::Path;

/// What the looks at one rail have seen.
#[derive(Default)]
pub struct Looks {
    pub count: u32,
    /// How many in a row have found it idle, and busy.
    pub idle: u32,
    pub busy: u32,
    pub weight: u64,
    /// Its connection is wanted for a busier link, or it needs a socket again.
    pub must_go: bool,
}

/// What a link keeps of the paths that its rails have had.
#[derive(Default)]
pub struct PathHistory {
    /// Since when its rail has been worse than it might be.
    pub demoted_at: Option<Instant>,
    /// Whether the path that was last agreed on is below the best that both ends allow.
    pub is_second_best: bool,
    pub has_had_nic: bool,
    /// How many rails it has given up for a better one.
    pub renewals: u32,
    pub is_busy: bool,
}

impl PathHistory {
    pub fn note_path(&mut self, path: Path, best: Path) {
        // Between `efa` and `rc` there is little to gain.
        self.is_second_best = path != best && !path.has_copies();
        self.has_had_nic |= path.is_rdma();
        self.demoted_at = None;
    }
}
