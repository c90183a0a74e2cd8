//! A fence that one thread pays for on behalf of the others in its process, so that their fast paths need none.

#[cfg(not(loom))]
use std::sync::atomic::fence;
use std::sync::atomic::{AtomicU64, Ordering};

#[cfg(loom)]
use loom::sync::atomic::fence;
use rustix::thread::{MembarrierCommand, membarrier};

use crate::system::process;

/// Whether the kernel allows it. The first call registers the process, which is quick while it has one thread.
pub fn works() -> bool {
    /// The process's life plus one, shifted, and the answer in the lowest bit.
    static KNOWN: AtomicU64 = AtomicU64::new(0);
    let life = u64::from(process::life()) + 1;
    if KNOWN.load(Ordering::Acquire) >> 1 != life {
        let is_registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        KNOWN.store(life << 1 | u64::from(is_registered), Ordering::Release);
    }
    KNOWN.load(Ordering::Acquire) & 1 == 1
}

/// Acts as a full fence in this thread, and in the others if the barrier [`works`].
pub fn raise() {
    fence(Ordering::SeqCst);
    if !cfg!(loom) && works() && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A filter has come since. Stores leave a processor's buffer in far less time than this.
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    fence(Ordering::SeqCst);
}
