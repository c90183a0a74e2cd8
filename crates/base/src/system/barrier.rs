//! A fence that one thread pays for on behalf of others, so that their fast paths need none.

#[cfg(not(loom))]
use std::sync::atomic::fence;
use std::sync::atomic::{AtomicU64, Ordering};

#[cfg(loom)]
use loom::sync::atomic::fence;
use rustix::thread::{MembarrierCommand, membarrier};

use crate::system::process;

/// Whom a fence reaches.
#[derive(Clone, Copy)]
pub enum Barrier {
    /// The threads of this process.
    Threads,
    /// Every process for which this barrier [`works`](Self::works).
    Processes,
}

impl Barrier {
    fn commands(self) -> (MembarrierCommand, MembarrierCommand) {
        match self {
            Self::Threads => (MembarrierCommand::RegisterPrivateExpedited, MembarrierCommand::PrivateExpedited),
            Self::Processes => (MembarrierCommand::RegisterGlobalExpedited, MembarrierCommand::GlobalExpedited),
        }
    }

    /// Whether the kernel allows it. The first call registers the process, which is quick while it has one thread.
    pub fn works(self) -> bool {
        /// The process's life plus one, shifted, and the answer in the lowest bit.
        static KNOWN: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
        let (known, life) = (&KNOWN[self as usize], u64::from(process::life()) + 1);
        if known.load(Ordering::Acquire) >> 1 != life {
            known.store(life << 1 | u64::from(membarrier(self.commands().0).is_ok()), Ordering::Release);
        }
        known.load(Ordering::Acquire) & 1 == 1
    }

    /// Acts as a full fence in this thread, and in the others if the barrier works.
    pub fn raise(self) {
        fence(Ordering::SeqCst);
        if !cfg!(loom) && self.works() && membarrier(self.commands().1).is_err() {
            // A filter has come since. Stores leave a processor's buffer in far less time than this.
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        fence(Ordering::SeqCst);
    }
}
