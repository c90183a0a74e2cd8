//! State that the child of a `fork` must not touch, since threads that it does not have may hold its locks.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::system::process;

/// A value that starts as its default in each process. A child leaves its copy of the parent's undropped.
pub struct PerProcess<T> {
    current: AtomicPtr<(u32, T)>,
    shared: PhantomData<std::sync::Arc<T>>,
}

impl<T: Default> PerProcess<T> {
    /// It has no value yet.
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), shared: PhantomData }
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &T {
        let current = self.current.load(Acquire);
        // SAFETY: a value is freed only with `self`.
        match unsafe { current.as_ref() } {
            Some((life, value)) if *life == process::life() => value,
            _ => self.replace(current),
        }
    }

    #[cold]
    fn replace(&self, old: *mut (u32, T)) -> &T {
        let new = Box::into_raw(Box::new((process::watch_life(), T::default())));
        if self.current.compare_exchange(old, new, AcqRel, Acquire).is_err() {
            // SAFETY: nobody else has seen it.
            drop(unsafe { Box::from_raw(new) });
        }
        self.get()
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: it came from a box, and nothing borrows it any more.
        unsafe {
            if current.as_ref().is_some_and(|(life, _)| *life == process::life()) {
                drop(Box::from_raw(current));
            }
        }
    }
}
