//! One registration, which any thread may end while others still refer to it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use selvedge_base::system::{lock, process};
use selvedge_domain::{Extent, NicPin};
use selvedge_wire::PortKey;

use crate::memory::{NicId, Pinned, Span};

pub(crate) struct Pin {
    nic: NicId,
    pub(super) memory: Extent,
    base: u64,
    local_key: u32,
    remote_key: u32,
    is_relaxed: bool,
    hold: Mutex<Option<Hold>>,
    has_ended: AtomicBool,
    /// The child of a `fork` would end its parent's registration.
    life: u32,
}

/// Counts in the process's total while it lasts.
struct Hold {
    _registration: Box<dyn Send + Sync>,
    len: usize,
    total: Arc<AtomicUsize>,
}

impl Pin {
    pub(super) fn new(nic: NicId, memory: Extent, pinned: Pinned, total: &Arc<AtomicUsize>) -> Self {
        let Pinned { base, local_key, remote_key, is_relaxed, hold } = pinned;
        total.fetch_add(memory.len, Relaxed);
        let hold = Mutex::new(Some(Hold { _registration: hold, len: memory.len, total: total.clone() }));
        let (has_ended, life) = (AtomicBool::new(false), process::watch_life());
        Self { nic, memory, base, local_key, remote_key, is_relaxed, hold, has_ended, life }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    pub fn covers(&self, part: Extent) -> bool {
        self.memory.contains(part) && !self.has_ended()
    }

    fn address(&self, part: Extent) -> u64 {
        self.base + (part.start - self.memory.start) as u64
    }

    /// Up to 4 GiB of a part, as our NIC names it.
    pub fn span(&self, part: Extent) -> Span {
        Span { address: self.address(part), len: part.len.try_into().unwrap_or(u32::MAX), key: self.local_key }
    }

    /// Where a span of it starts in our address space.
    pub fn start_of(&self, span: Span) -> usize {
        self.memory.start + (span.address - self.base) as usize
    }

    /// What a peer needs to reach a part.
    pub fn key(&self, part: Extent) -> PortKey {
        PortKey { address: self.address(part), key: self.remote_key, port: self.nic, relaxed: self.is_relaxed.into() }
    }
}

impl NicPin for Pin {
    fn end(&self) {
        if self.life == process::life() {
            self.has_ended.store(true, Relaxed);
            *lock(&self.hold) = None;
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.total.fetch_sub(self.len, Relaxed);
    }
}
