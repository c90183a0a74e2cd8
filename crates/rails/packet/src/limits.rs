//! The sizes at which a link changes protocol.

use selvedge_base::settings::{Path, Settings};
use selvedge_wire::{INLINE_MAX, Limits};

/// From here a round trip costs less than copying at both ends, if the memory stays pinned.
const WORTH_KEEPING: usize = 16 << 10;
/// From here a registration that serves once costs less than copying.
const WORTH_REGISTERING: usize = 256 << 10;

/// The thresholds of a link on `path`.
pub fn limits(settings: &Settings, path: Path) -> Limits {
    let has_copies = path.has_copies();
    let pinned = |threshold: Option<usize>| if has_copies { Worth::new(threshold).keeping } else { usize::MAX };
    Limits {
        inline: settings.inline_limit.min(INLINE_MAX),
        zero_copy: pinned(settings.zero_copy_threshold),
        rendezvous: settings.rendezvous_threshold.unwrap_or(if has_copies { WORTH_KEEPING } else { 256 << 10 }),
        direct: pinned(settings.direct_threshold),
        local: false,
    }
}

/// From which lengths host memory is pinned rather than copied.
#[derive(Clone, Copy)]
pub(crate) struct Worth {
    /// If the pin can be kept for later.
    pub keeping: usize,
    pub once: usize,
}

impl Worth {
    pub fn new(threshold: Option<usize>) -> Self {
        Self { keeping: threshold.unwrap_or(WORTH_KEEPING), once: threshold.unwrap_or(WORTH_REGISTERING) }
    }
}
