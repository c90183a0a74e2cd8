//! Writes that fail where they would otherwise end the process: at a file-size limit, or on a pipe without a reader.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::process::{Resource, getrlimit};

/// The length beyond which this process may grow no file, not even one in memory.
pub fn size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Runs `write`, and discards the `SIGXFSZ` or `SIGPIPE` that it raises.
pub fn without_signals<R>(write: impl FnOnce() -> R) -> R {
    const SIGNALS: [libc::c_int; 2] = [libc::SIGXFSZ, libc::SIGPIPE];
    let [mut set, mut mask, mut pending] = [MaybeUninit::<libc::sigset_t>::uninit(); 3];
    let (set, mask, pending) = (set.as_mut_ptr(), mask.as_mut_ptr(), pending.as_mut_ptr());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigemptyset(set);
        for signal in SIGNALS {
            libc::sigaddset(set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, set, mask);
        // One that is pending already is the program's.
        libc::sigpending(pending);
        for signal in SIGNALS.into_iter().filter(|&signal| libc::sigismember(pending, signal) == 1) {
            libc::sigdelset(set, signal);
        }
        let result = write();
        while libc::sigtimedwait(set, ptr::null_mut(), &std::mem::zeroed()) > 0 {}
        libc::pthread_sigmask(libc::SIG_SETMASK, mask, ptr::null_mut());
        result
    }
}

/// Writes to standard error as far as it can. It takes no lock, so it also works in the child of a `fork`.
pub fn say(text: &str) {
    // SAFETY: a descriptor that is closed only makes the write fail.
    let (stderr, mut rest) = (unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) }, text.as_bytes());
    without_signals(|| {
        while let Ok(written @ 1..) = rustix::io::retry_on_intr(|| rustix::io::write(stderr, rest)) {
            rest = &rest[written..];
            if rest.is_empty() {
                break;
            }
        }
    });
}
