//! Ties operations to the handle by which their callers named their local memory.

use std::sync::{Arc, Weak};

use selvedge_base::system::{lock, push_weak};

use super::Domain;
use crate::Buffer;

/// A caller's handle on local memory. Buffers that [carry](Buffer::carry) it are given up when it is closed.
#[derive(Clone, Default)]
pub struct Registration(Arc<Vec<Registration>>);

impl Registration {
    /// One that stands for all of `parts`, for a vector whose ranges have different handles.
    pub fn joint(parts: Vec<Self>) -> Self {
        Self(Arc::new(parts))
    }

    /// Whether a buffer may carry it. The caller has its only other clone.
    pub fn is_carried(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Whether `buffer` carries it, alone or with others.
    pub fn is_on(&self, buffer: &Buffer) -> bool {
        buffer.registration().is_some_and(|carried| carried == self || carried.0.contains(self))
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
