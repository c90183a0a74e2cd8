//! Fails an MPI rank that has loaded Selvedge and never used it, if `SELVEDGE_STRICT` asks for that.

use std::sync::Once;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::settings::parse_switch;

/// A launcher gives each rank one of these.
pub const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];
pub const STRICT: &str = "SELVEDGE_STRICT";
/// The name of a mapping, which all of our libraries in a process can see, and its children too.
const MARK: &str = "selvedge-used";

fn is_strict() -> bool {
    std::env::var(STRICT).is_ok_and(|it| parse_switch(&it) == Some(true))
}

/// Notes that this process has opened an endpoint.
pub fn note_use() {
    static NOTED: Once = Once::new();
    NOTED.call_once(|| {
        if let Some(Ok(file)) = is_strict().then(|| memfd_create(MARK, MemfdFlags::CLOEXEC)) {
            // SAFETY: the kernel chooses the address, and the mapping is never touched.
            _ = unsafe { mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0) };
        }
    });
}

/// A preloaded library has this in its `.fini_array`.
pub extern "C" fn check_at_exit() {
    let rank = is_strict().then(|| RANK_VARIABLES.into_iter().find_map(|name| std::env::var(name).ok()));
    let Some(Some(rank)) = rank else { return };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    if maps.contains("/libmpi") && !maps.contains(MARK) {
        super::files::say(&format!("selvedge: rank {rank} never used Selvedge, and {STRICT} is on\n"));
        // SAFETY: the process is ending, and only its status changes.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
}
