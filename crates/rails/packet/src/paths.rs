//! Which paths this host can use, and which of them is best.

use selvedge_base::settings::{Path, Paths, Settings};

use crate::verbs::{self, DeviceInfo};

/// The paths between hosts, best first.
const RANKING: [Path; 6] = [Path::Efa, Path::Mlx5, Path::Rc, Path::Ud, Path::Tcp, Path::Udp];

/// The paths that the settings allow, less those for which this host has no device.
pub fn usable_paths(settings: &Settings) -> Paths {
    let served = if settings.transports.iter().any(Path::is_rdma) { verbs::served(settings) } else { Paths::default() };
    settings.transports.iter().filter(|&path| !path.is_rdma() || served.contains(path)).collect()
}

/// The best of `paths` between hosts.
pub fn best_path(paths: Paths) -> Option<Path> {
    RANKING.into_iter().find(|&path| paths.contains(path))
}

/// The port that the calling thread's frames would go through, if the settings allow any.
pub fn best_device(settings: &Settings) -> Option<DeviceInfo> {
    let path = best_path(usable_paths(settings)).filter(|path| path.is_rdma())?;
    verbs::best_serving(settings, path)
}
