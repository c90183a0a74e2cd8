//! What Selvedge needs of its process: forks, barriers, threads, a clock and random numbers.

pub mod barrier;
pub mod clock;
pub mod files;
pub mod foreign;
pub mod installation;
pub mod pages;
mod per_process;
pub mod process;
mod segment;
mod singleton;
pub mod strict;

use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{Builder, JoinHandle};

use crate::error::{Error, Result};
use zerocopy::{FromBytes, IntoBytes};

pub use per_process::PerProcess;
pub use segment::Segment;
pub use singleton::Singleton;

/// Locks a mutex whose data stays sound if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs code of the program's, such as a waker, where unwinding would leave an operation half done.
/// The panic hook has already reported a panic.
pub fn contain_panic(foreign: impl FnOnce()) {
    if let Err(payload) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(foreign)) {
        // Dropping it could panic again.
        std::mem::forget(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(payload))));
    }
}

/// Adds to a list, and now and then drops the entries that are dead. That costs a constant on average.
pub fn push_weak<T: ?Sized>(list: &mut Vec<Weak<T>>, entry: Weak<T>) {
    if list.len() == list.capacity() {
        list.retain(|entry| entry.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(entry);
}

/// A value from the kernel's generator.
pub fn random<T: FromBytes + IntoBytes>() -> Result<T> {
    let mut value = T::new_zeroed();
    getrandom::fill(value.as_mut_bytes())
        .map_err(|error| Error::System("getting random bytes", error.raw_os_error().unwrap_or(libc::EIO)))?;
    Ok(value)
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    let spawned = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        spawned
    };
    spawned.map_err(Error::system("starting a thread"))
}
