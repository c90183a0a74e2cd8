//! The survey with which MPICH and Intel MPI start: `fi_getinfo` with version 0 and no hints. They then ask for every
//! capability that it listed, so the list decides what they use.

use crate::abi::*;

/// They have no use for these, which cost time.
const UNUSED: u64 = FI_TRIGGER | FI_SOURCE | FI_RMA_EVENT;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

/// The capabilities to leave out of a survey.
///
/// On any provider with RMA, Intel MPI 2021.19 gives its dynamic windows an `MPI_WIN_SIZE` of -1. Without RMA it builds
/// windows on messages, and they are right. A user who sets its own switch for RMA has chosen already.
pub fn withheld() -> u64 {
    if is_intel_mpi() && std::env::var_os("MPIR_CVAR_CH4_OFI_ENABLE_RMA").is_none() {
        tracing::info!("Intel MPI is not shown FI_RMA; MPIR_CVAR_CH4_OFI_ENABLE_RMA=1 changes that");
        return UNUSED | ONE_SIDED;
    }
    UNUSED
}

fn is_intel_mpi() -> bool {
    // SAFETY: `RTLD_NOLOAD` only finds a library that is loaded already, and the handle is closed once.
    unsafe {
        let library = libc::dlopen(c"libmpi.so.12".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return false;
        }
        let found = !libc::dlsym(library, c"I_MPI_Check_image_status".as_ptr()).is_null();
        libc::dlclose(library);
        found
    }
}
