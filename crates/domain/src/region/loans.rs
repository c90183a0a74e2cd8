//! Lets a link send a region's bytes after the access that found them has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Domain;

/// While one exists, closing any region of its domain calls [`Holder::abort`](super::Holder::abort) on each holder,
/// which must then take back what it has lent of any region.
pub struct RegionLoan(Arc<Domain>);

impl RegionLoan {
    /// It must come before the access.
    pub fn new(domain: &Arc<Domain>) -> Self {
        domain.loans.fetch_add(1, SeqCst);
        Self(domain.clone())
    }
}

impl Drop for RegionLoan {
    fn drop(&mut self) {
        self.0.loans.fetch_sub(1, SeqCst);
    }
}

impl Domain {
    /// Follows the removal of a region.
    pub(super) fn recall_loans(&self) {
        if self.loans.load(SeqCst) > 0 {
            self.abort(&|_| false);
        }
    }
}
