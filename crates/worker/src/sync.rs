//! What the gate is made of: the standard library's parts, or loom's when a model checks it.

#[cfg(not(loom))]
pub use std::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, compiler_fence},
    sync::{Mutex, MutexGuard},
    thread::yield_now,
};

// A barrier acts as a fence wherever the other thread stands, and a compiler fence marks the place that matters.
#[cfg(loom)]
pub use loom::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, fence as compiler_fence},
    sync::{Mutex, MutexGuard},
    thread::yield_now,
};

/// A multiple of 8, above 8, that no other living thread has.
#[cfg(not(loom))]
#[inline(always)]
pub fn this_thread() -> usize {
    let pointer: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread pointer at the start of the segment.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the ABI keeps the thread pointer in this register.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        thread_local!(static MARK: u64 = const { 0 });
        pointer = MARK.with(|mark| std::ptr::from_ref(mark).addr());
    }
    pointer
}

#[cfg(loom)]
pub fn this_thread() -> usize {
    loom::thread_local!(static MARK: Box<u64> = Box::new(0));
    MARK.with(|mark| std::ptr::from_ref(&**mark).addr())
}
