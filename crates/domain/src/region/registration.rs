//! A promise that some memory stays as it is mapped. A NIC may keep it pinned for that long.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use selvedge_base::system::{lock, push_weak};

use super::{Domain, NicPin};
use crate::{Buffer, Extent};

/// A caller's handle on local memory, or a region's own. Buffers that [carry](Buffer::carry) it are given up when it is
/// closed, and its pins end with its last clone.
#[derive(Clone)]
pub struct Registration(Arc<Promise>);

struct Promise {
    id: u64,
    memory: Vec<Extent>,
    /// In the order of their addresses.
    parts: Vec<Registration>,
    /// `None` once it has ended.
    pins: Mutex<Option<Vec<Weak<dyn NicPin>>>>,
}

impl Registration {
    /// One for `memory`.
    pub fn new(memory: Vec<Extent>) -> Self {
        Self::of(memory, Vec::new())
    }

    /// One that stands for all of `parts`, for a vector whose ranges have different handles.
    pub fn joint(mut parts: Vec<Self>) -> Self {
        parts.sort_by_key(Self::start);
        Self::of(Vec::new(), parts)
    }

    fn of(memory: Vec<Extent>, parts: Vec<Self>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(Promise { id: NEXT.fetch_add(1, Relaxed), memory, parts, pins: Mutex::new(Some(Vec::new())) }))
    }

    fn start(&self) -> usize {
        self.0.memory.first().map_or(0, |first| first.start)
    }

    /// No other has had it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Itself or one of its parts, with the range of it in which `memory` lies.
    pub fn covering(&self, memory: Extent) -> Option<(&Self, Extent)> {
        let own = self.0.memory.iter().find(|whole| whole.contains(memory));
        own.map(|&whole| (self, whole)).or_else(|| {
            let before = self.0.parts.partition_point(|part| part.start() <= memory.start);
            self.0.parts[..before].last()?.covering(memory)
        })
    }

    /// Makes `pin` end with it. False means that it has ended already.
    pub fn keep(&self, pin: Weak<dyn NicPin>) -> bool {
        lock(&self.0.pins).as_mut().map(|pins| push_weak(pins, pin)).is_some()
    }

    /// Ends its pins now, and takes no more.
    pub(super) fn end(&self) {
        self.0.end();
    }

    /// Whether a buffer may carry it. The caller has its only other clone.
    pub fn is_carried(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Whether `buffer` carries it, alone or with others.
    pub fn is_on(&self, buffer: &Buffer) -> bool {
        buffer.registration().is_some_and(|carried| carried == self || carried.0.parts.contains(self))
    }
}

impl Promise {
    fn end(&self) {
        let pins = lock(&self.pins).take();
        pins.iter().flatten().filter_map(Weak::upgrade).for_each(|pin| pin.end());
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.end();
    }
}

impl PartialEq for Registration {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Something that holds the buffers of unfinished operations.
pub trait Holder: Send + Sync {
    /// Cancels the operations whose buffers `doomed` picks. When it returns, nothing touches those.
    fn abort(&self, doomed: &dyn Fn(&Buffer) -> bool);
}

impl Domain {
    /// Lists a holder for as long as it lives.
    pub fn add_holder(&self, holder: Weak<dyn Holder>) {
        push_weak(&mut lock(&self.locked.get().holders), holder);
    }

    /// Cancels the operations whose buffers carry `registration`. The caller is inside no worker.
    pub fn close_registration(&self, registration: &Registration) {
        if registration.is_carried() {
            self.abort(&|buffer| registration.is_on(buffer));
        }
    }

    /// Cancels the operations whose buffers `doomed` picks. The caller is inside no worker.
    pub fn abort(&self, doomed: &dyn Fn(&Buffer) -> bool) {
        let holders: Vec<_> = lock(&self.locked.get().holders).iter().filter_map(Weak::upgrade).collect();
        holders.iter().for_each(|holder| holder.abort(doomed));
    }
}
