//! A lock that its usual holder passes with plain loads and stores.
//!
//! The favourite says that it is inside, and then checks that its pass is still valid. Anybody else takes a mutex,
//! withdraws the pass, raises a barrier, and waits until the favourite is outside. Without the barrier there is no pass.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::*;
use std::sync::{PoisonError, TryLockError};
use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::Barrier;

use crate::sync::{AtomicBool, AtomicU32, AtomicUsize, Mutex, MutexGuard, compiler_fence, this_thread, yield_now};

const NOBODY: usize = 0;
/// The favourite of a gate whose callers take turns by themselves.
const ANY_CALLER: usize = 1;
/// A thread gets the pass after entering this many times in a row. So withdrawals are rare, however threads mix.
const STREAK: u32 = if cfg!(loom) { 1 } else { 128 };

#[repr(C)]
pub struct Gate<T> {
    pass: AtomicUsize,
    inside: AtomicBool,
    /// Free for the holder. It is here to share the line that every entry touches.
    pub polled: AtomicBool,
    value: UnsafeCell<T>,
    /// Set once. A second favourite could not tell its own `inside` from a late store of the first.
    favourite: AtomicUsize,
    /// The thread that has the mutex.
    holder: AtomicUsize,
    /// How many callers wait for the mutex.
    knocking: AtomicU32,
    forked: AtomicBool,
    mutex: Mutex<Streak>,
    guard: UnsafeCell<Option<MutexGuard<'static, Streak>>>,
}

#[derive(Default)]
struct Streak {
    thread: usize,
    entries: u32,
}

// SAFETY: the value and the guard are touched by one thread at a time, and a guard is dropped by the thread that took it.
unsafe impl<T: Send> Sync for Gate<T> {}
// SAFETY: no guard is held while the gate can move.
unsafe impl<T: Send> Send for Gate<T> {}

/// The right to the value. It must end with [`leave`](Self::leave).
pub struct Entry<'a, T> {
    gate: &'a Gate<T>,
    locked: bool,
    on_this_thread: PhantomData<*mut ()>,
}

impl<T> Gate<T> {
    /// # Safety
    /// If `serial`, no two calls of [`enter`](Self::enter), with their entries, may overlap on different threads.
    pub unsafe fn new(value: T, serial: bool) -> Self {
        Self {
            pass: NOBODY.into(),
            inside: false.into(),
            polled: false.into(),
            value: value.into(),
            favourite: if serial { ANY_CALLER } else { NOBODY }.into(),
            holder: NOBODY.into(),
            knocking: 0.into(),
            forked: false.into(),
            mutex: Mutex::default(),
            guard: None.into(),
        }
    }

    #[inline(always)]
    pub fn enter(&self) -> Result<Entry<'_, T>> {
        let pass = self.pass.load(Relaxed);
        if (pass == this_thread() || pass == ANY_CALLER) && !self.inside.load(Relaxed) {
            self.inside.store(true, Relaxed);
            compiler_fence(SeqCst);
            if self.pass.load(Acquire) == pass {
                return Ok(Entry { gate: self, locked: false, on_this_thread: PhantomData });
            }
            self.inside.store(false, Release);
        }
        std::hint::cold_path();
        match self.enter_slowly() {
            Turn::Taken => Ok(Entry { gate: self, locked: true, on_this_thread: PhantomData }),
            Turn::Forked => Err(Error::Forked),
            Turn::Nested => Err(Error::Invalid("the endpoint was called from inside one of its own calls")),
        }
    }

    #[cold]
    fn enter_slowly(&self) -> Turn {
        let me = this_thread();
        let favoured = [ANY_CALLER, me].contains(&self.favourite.load(Relaxed));
        if self.forked.load(Relaxed) {
            return Turn::Forked;
        } else if self.holder.load(Relaxed) == me || favoured && self.inside.load(Relaxed) {
            return Turn::Nested;
        }
        let mut streak = self.mutex.try_lock().unwrap_or_else(|error| {
            drop(error);
            self.knocking.fetch_add(1, Relaxed);
            let streak = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
            self.knocking.fetch_sub(1, Relaxed);
            streak
        });
        *streak =
            Streak { thread: me, entries: if streak.thread == me { streak.entries.saturating_add(1) } else { 1 } };
        self.withdraw_pass(favoured, None);
        self.keep(streak);
        Turn::Taken
    }

    /// Enters for the service thread or for `exit`, unless a caller is inside for longer than `patience`.
    pub fn visit(&self, patience: Duration) -> Option<Entry<'_, T>> {
        let deadline = Instant::now() + patience;
        let streak = loop {
            match self.mutex.try_lock() {
                Ok(streak) => break streak,
                Err(TryLockError::Poisoned(poisoned)) => break poisoned.into_inner(),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => yield_now(),
                Err(TryLockError::WouldBlock) => return None,
            }
        };
        self.withdraw_pass(false, Some(deadline)).then(|| {
            self.keep(streak);
            Entry { gate: self, locked: true, on_this_thread: PhantomData }
        })
    }

    /// Called with the mutex. Says whether the favourite is outside.
    fn withdraw_pass(&self, favoured: bool, deadline: Option<Instant>) -> bool {
        if self.pass.load(Acquire) != NOBODY {
            self.pass.store(NOBODY, Relaxed);
            if !favoured {
                Barrier::Threads.raise();
            }
        }
        while self.inside.load(Acquire) {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return false;
            }
            yield_now();
        }
        true
    }

    fn keep(&self, streak: MutexGuard<'_, Streak>) {
        self.holder.store(this_thread(), Relaxed);
        // SAFETY: we have the mutex. The entry borrows the gate, and drops the guard when it leaves.
        unsafe {
            *self.guard.get() = Some(std::mem::transmute::<MutexGuard<'_, Streak>, MutexGuard<'static, Streak>>(streak))
        };
    }

    /// Whether a caller waits to enter.
    pub fn is_wanted(&self) -> bool {
        self.knocking.load(Relaxed) > 0
    }

    /// Refuses everybody from now on. It is for the child of a `fork`, which has no other thread.
    pub fn abandon(&self) {
        self.forked.store(true, Relaxed);
        self.pass.store(NOBODY, Relaxed);
    }

    pub fn is_abandoned(&self) -> bool {
        self.forked.load(Relaxed)
    }
}

enum Turn {
    Taken,
    Forked,
    Nested,
}

impl<T> Entry<'_, T> {
    /// Whether it came by the mutex.
    #[inline(always)]
    pub fn is_locked(&self) -> bool {
        self.locked
    }

    /// Leaves. If `watched`, everybody must come by the mutex until somebody leaves without it.
    ///
    /// # Safety
    /// It must not be used again.
    #[inline(always)]
    pub unsafe fn leave(&mut self, watched: bool) {
        if self.locked {
            return self.gate.unlock(watched);
        }
        if watched {
            self.gate.pass.store(NOBODY, Release);
        }
        self.gate.inside.store(false, Release);
    }
}

impl<T> Gate<T> {
    fn unlock(&self, watched: bool) {
        // SAFETY: the caller is the entry that has the mutex.
        let Some(streak) = (unsafe { &mut *self.guard.get() }).take() else { return };
        let (me, favourite) = (self.holder.load(Relaxed), self.favourite.load(Relaxed));
        let earned = streak.thread == me && streak.entries >= STREAK && [NOBODY, me].contains(&favourite);
        if !watched && (earned || favourite == ANY_CALLER) && Barrier::Threads.works() {
            let favourite = if favourite == NOBODY { me } else { favourite };
            self.favourite.store(favourite, Relaxed);
            self.pass.store(favourite, Release);
        }
        self.holder.store(NOBODY, Relaxed);
    }
}

impl<T> Deref for Entry<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is one entry at a time.
        unsafe { &*self.gate.value.get() }
    }
}

impl<T> DerefMut for Entry<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one entry at a time.
        unsafe { &mut *self.gate.value.get() }
    }
}

#[cfg(all(test, loom))]
mod loom_models;
