//! The sizes at which each path changes protocol.

use selvedge_base::settings::{Path, Settings};
use selvedge_wire::{INLINE_MAX, Limits};

const NEVER: usize = usize::MAX;

/// The thresholds of a link on `path`.
pub fn limits(settings: &Settings, path: Path) -> Limits {
    let (zero_copy, rendezvous, direct) = match path {
        Path::Loopback => (NEVER, 64 << 10, NEVER),
        // Below this, two copies through the cache beat a system call that pins pages.
        Path::Shm => (NEVER, 128 << 10, if settings.direct_copy { 128 << 10 } else { NEVER }),
        // A round trip costs as much as copying a few hundred KiB.
        Path::Tcp => (32 << 10, 2 << 20, NEVER),
        Path::Udp | Path::Rc | Path::Ud | Path::Efa | Path::Mlx5 => return selvedge_packet::limits(settings, path),
    };
    let unless_never = |default, set: Option<usize>| if default == NEVER { NEVER } else { set.unwrap_or(default) };
    Limits {
        inline: settings.inline_limit.min(INLINE_MAX),
        zero_copy: unless_never(zero_copy, settings.zero_copy_threshold),
        rendezvous: settings.rendezvous_threshold.unwrap_or(rendezvous),
        direct: unless_never(direct, settings.direct_threshold),
        local: matches!(path, Path::Loopback | Path::Shm),
    }
}
