//! A lock that its usual holder passes with plain loads and stores.
//!
//! The favourite says that it is inside, and then checks that its pass is still valid. Anybody else takes a mutex,
//! withdraws the pass, raises a barrier, and waits until the favourite is outside. Without the barrier there is no pass.
//!
//! A former favourite may say that it is inside long after it has lost its pass. So each says it in a slot of its own.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::*;
use std::sync::{PoisonError, TryLockError};
use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::barrier;

use crate::sync::{AtomicBool, AtomicU32, AtomicUsize, Mutex, MutexGuard, compiler_fence, this_thread, yield_now};

/// A pass is a thread's number plus that of its slot.
const SLOTS: usize = 8;
const NOBODY: usize = 0;
/// The pass of a gate whose callers take turns by themselves. The first slot is theirs alone.
const ANY_CALLER: usize = SLOTS;
/// A thread gets the pass after entering this many times in a row. So withdrawals are rare, however threads mix.
const STREAK: u32 = if cfg!(loom) { 1 } else { 128 };

#[repr(C)]
pub struct Gate<T> {
    pass: AtomicUsize,
    inside: [AtomicBool; SLOTS],
    /// Free for the holder. It is here to share the line that every entry touches.
    pub polled: AtomicBool,
    value: UnsafeCell<T>,
    /// The pass that was given last.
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
    /// The thread that has each slot.
    holders: [usize; SLOTS],
}

impl Streak {
    /// The pass for its thread, if that has earned one and there is a slot for it.
    fn earned_pass(&mut self) -> Option<usize> {
        let slot_of = |thread| (1..SLOTS).find(|&slot| self.holders[slot] == thread);
        let slot = slot_of(self.thread).or(slot_of(NOBODY)).filter(|_| self.entries >= STREAK)?;
        self.holders[slot] = self.thread;
        Some(self.thread + slot)
    }
}

// SAFETY: the value and the guard are touched by one thread at a time, and a guard is dropped by the thread that took it.
unsafe impl<T: Send> Sync for Gate<T> {}
// SAFETY: no guard is held while the gate can move.
unsafe impl<T: Send> Send for Gate<T> {}

/// The right to the value. It must end with [`leave`](Self::leave).
pub struct Entry<'a, T> {
    gate: &'a Gate<T>,
    /// It has none if it came by the mutex.
    slot: Option<&'a AtomicBool>,
    on_this_thread: PhantomData<*mut ()>,
}

/// The right to the value, by the pass.
pub struct Passage<'a, T> {
    value: &'a UnsafeCell<T>,
    slot: &'a AtomicBool,
}

impl<T> Gate<T> {
    /// # Safety
    /// If `serial`, no two calls of [`enter`](Self::enter), with their entries, may overlap on different threads.
    pub unsafe fn new(value: T, serial: bool) -> Self {
        Self {
            pass: NOBODY.into(),
            inside: Default::default(),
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

    /// Enters, if this thread has the pass and is not inside.
    #[inline(always)]
    pub fn pass(&self) -> Option<Passage<'_, T>> {
        let pass = self.pass.load(Relaxed);
        self.show(pass, self.inside.get(if pass == ANY_CALLER { 0 } else { pass ^ this_thread() })?)
    }

    /// As [`pass`](Self::pass), for a gate that is serial. No other has this pass, or heeds its slot.
    #[inline(always)]
    pub fn pass_as_any_caller(&self) -> Option<Passage<'_, T>> {
        self.show(ANY_CALLER, &self.inside[0])
    }

    #[inline(always)]
    fn show<'a>(&'a self, pass: usize, slot: &'a AtomicBool) -> Option<Passage<'a, T>> {
        if slot.load(Relaxed) {
            return None;
        }
        slot.store(true, Relaxed);
        compiler_fence(SeqCst);
        Some(Passage { value: &self.value, slot }).filter(|_| self.pass.load(Acquire) == pass)
    }

    #[inline(always)]
    pub fn enter(&self) -> Result<Entry<'_, T>> {
        if let Some(passage) = self.pass() {
            let slot = Some(ManuallyDrop::new(passage).slot);
            return Ok(Entry { gate: self, slot, on_this_thread: PhantomData });
        }
        std::hint::cold_path();
        match self.enter_slowly() {
            Turn::Taken => Ok(Entry { gate: self, slot: None, on_this_thread: PhantomData }),
            Turn::Forked => Err(Error::Forked),
            Turn::Nested => Err(Error::Invalid("the endpoint was called from inside one of its own calls")),
        }
    }

    #[cold]
    fn enter_slowly(&self) -> Turn {
        let me = this_thread();
        let is_mine = |pass: usize| pass == ANY_CALLER || pass ^ me < SLOTS;
        let favourite = self.favourite.load(Relaxed);
        if self.forked.load(Relaxed) {
            return Turn::Forked;
        } else if self.holder.load(Relaxed) == me || is_mine(favourite) && self.inside[favourite % SLOTS].load(Relaxed)
        {
            return Turn::Nested;
        }
        let mut streak = self.mutex.try_lock().unwrap_or_else(|error| {
            drop(error);
            self.knocking.fetch_add(1, Relaxed);
            let streak = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
            self.knocking.fetch_sub(1, Relaxed);
            streak
        });
        streak.entries = if streak.thread == me { streak.entries.saturating_add(1) } else { 1 };
        streak.thread = me;
        let favoured = is_mine(self.favourite.load(Relaxed));
        if !favoured {
            // It is here, so no store of its own is still to come.
            streak.holders.iter_mut().filter(|holder| **holder == me).for_each(|holder| *holder = NOBODY);
        }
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
            Entry { gate: self, slot: None, on_this_thread: PhantomData }
        })
    }

    /// Called with the mutex. Says whether the favourite is outside.
    fn withdraw_pass(&self, favoured: bool, deadline: Option<Instant>) -> bool {
        if self.pass.load(Acquire) != NOBODY {
            self.pass.store(NOBODY, Relaxed);
            if !favoured {
                barrier::raise();
            }
        }
        while self.inside[self.favourite.load(Relaxed) % SLOTS].load(Acquire) {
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
        self.slot.is_none()
    }

    /// Leaves. If `watched`, everybody must come by the mutex until somebody leaves without it.
    ///
    /// # Safety
    /// It must not be used again.
    #[inline(always)]
    pub unsafe fn leave(&mut self, watched: bool) {
        let Some(slot) = self.slot else { return self.gate.unlock(watched) };
        if watched {
            self.gate.pass.store(NOBODY, Release);
        }
        slot.store(false, Release);
    }
}

impl<T> Gate<T> {
    fn unlock(&self, watched: bool) {
        // SAFETY: the caller is the entry that has the mutex.
        let Some(mut streak) = (unsafe { &mut *self.guard.get() }).take() else { return };
        let favourite = match self.favourite.load(Relaxed) {
            _ if watched || !barrier::works() => None,
            ANY_CALLER => Some(ANY_CALLER),
            _ if streak.thread == self.holder.load(Relaxed) => streak.earned_pass(),
            _ => None,
        };
        if let Some(favourite) = favourite {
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

impl<T> Deref for Passage<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is one entry or passage at a time.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Passage<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one entry or passage at a time.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for Passage<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.slot.store(false, Release);
    }
}

#[cfg(all(test, loom))]
mod loom_models;
