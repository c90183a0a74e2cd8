//! Atomics that lie in zeroed shared memory, as the real ones do, and that loom sees.
//!
//! Loom's atomics cannot be mapped. So a word in memory holds the number of one, which it gets at its first use.

#![allow(dead_code, reason = "only the models use all of it")]

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

pub use loom::sync::atomic::fence;

const WORDS_MAX: usize = 48;

// Loom runs all the threads of a model on one real thread.
thread_local! {
    static WORDS: RefCell<Vec<Rc<loom::sync::atomic::AtomicU64>>> = const { RefCell::new(Vec::new()) };
    static WORDS_USED: Cell<u32> = const { Cell::new(0) };
}

/// Starts one run of a model, before it has threads.
pub fn reset() {
    WORDS.set((0..WORDS_MAX).map(|_| Rc::default()).collect());
    WORDS_USED.set(0);
}

/// It orders nothing between threads.
pub fn compiler_fence(_: Ordering) {}

macro_rules! word {
    ($name:ident, $integer:ty) => {
        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        impl $name {
            fn word(&self) -> Rc<loom::sync::atomic::AtomicU64> {
                if self.0.load(Relaxed) == 0 {
                    WORDS_USED.set(WORDS_USED.get() + 1);
                    self.0.store(WORDS_USED.get().into(), Relaxed);
                }
                WORDS.with_borrow(|words| words[self.0.load(Relaxed) as usize - 1].clone())
            }

            pub fn load(&self, order: Ordering) -> $integer {
                self.word().load(order) as $integer
            }

            pub fn store(&self, value: $integer, order: Ordering) {
                self.word().store(value.into(), order);
            }

            pub fn swap(&self, value: $integer, order: Ordering) -> $integer {
                self.word().swap(value.into(), order) as $integer
            }

            pub fn fetch_or(&self, bits: $integer, order: Ordering) -> $integer {
                self.word().fetch_or(bits.into(), order) as $integer
            }

            pub fn try_update(
                &self,
                set: Ordering,
                fetch: Ordering,
                change: impl Fn($integer) -> Option<$integer>,
            ) -> Result<$integer, $integer> {
                let result = self.word().fetch_update(set, fetch, |old| change(old as $integer).map(u64::from));
                // An update that changes nothing is one turn of a wait.
                if result.is_ok_and(|old| change(old as $integer) == Some(old as $integer)) {
                    loom::thread::yield_now();
                }
                result.map(|old| old as $integer).map_err(|old| old as $integer)
            }
        }
    };
}

word!(AtomicU32, u32);
word!(AtomicU64, u64);
