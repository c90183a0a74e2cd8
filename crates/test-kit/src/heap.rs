//! Counts each thread's allocations, and keeps memory that is never freed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;

thread_local! {
    static BYTES: Cell<isize> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// It counts once a test makes it the `#[global_allocator]`.
pub struct Counting;

impl Counting {
    /// What this thread has allocated, less what it has freed.
    pub fn bytes(&self) -> isize {
        BYTES.get()
    }

    pub fn allocations(&self) -> usize {
        ALLOCATIONS.get()
    }
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.set(BYTES.get() + layout.size() as isize);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Gives up memory for good, as [`Vec::leak`] does, but where a leak checker still finds it.
pub fn keep<T: 'static>(values: Vec<T>) -> &'static mut [T] {
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let values = values.leak();
    KEPT.lock().unwrap().push(values.as_ptr().addr());
    values
}
