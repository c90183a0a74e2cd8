//! What the library holds for the whole process, and what becomes of it at `fork` and `exit`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use crate::system::{lock, push_weak};

/// A worker, as the process sees it.
pub trait Member: Send + Sync {
    /// Runs in the child of a `fork`, where only stores are safe.
    fn forked(&self);

    /// Starts to close every port, because the process is ending.
    fn begin_exit(&self);

    /// Waits until what was promised has left, or the time for closing is over.
    fn end_exit(&self);

    /// A JSON object that says what it holds.
    fn describe(&self) -> String;
}

struct Process {
    descriptors: BTreeSet<RawFd>,
    members: Vec<Weak<dyn Member>>,
}

static PROCESS: Mutex<Process> = Mutex::new(Process { descriptors: BTreeSet::new(), members: Vec::new() });
static LIFE: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Holds the lock across `fork`, so that the child finds every descriptor listed.
    static FORKING: RefCell<Option<MutexGuard<'static, Process>>> = const { RefCell::new(None) };
}

/// Runs after the handlers of `atexit`, in which programs still communicate.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

fn process() -> MutexGuard<'static, Process> {
    watch_life();
    lock(&PROCESS)
}

/// As [`life`], for one who notes it in order to compare later. Forks are counted only from the first such call.
pub fn watch_life() -> u32 {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers live as long as the process, since our libraries are never unloaded.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
    life()
}

/// How many times `fork` has made this process a child. What was made in an earlier life is not ours.
#[inline]
pub fn life() -> u32 {
    LIFE.load(Ordering::Relaxed)
}

/// How many children `fork` has made of this process, as far as it has been [watched](watch_life).
pub fn forks() -> u32 {
    watch_life();
    FORKS.load(Ordering::Relaxed)
}

/// Whether `exit` has run the program's own handlers, and is closing what is left.
pub fn is_exiting() -> bool {
    EXITING.load(Ordering::Relaxed)
}

/// Lists a worker for as long as it lives.
pub fn enrol(member: Weak<dyn Member>) {
    let members = &mut process().members;
    push_weak(members, member);
}

/// Every worker that lives.
pub fn members() -> Vec<Arc<dyn Member>> {
    lock(&PROCESS).members.iter().filter_map(Weak::upgrade).collect()
}

extern "C" fn before_fork() {
    _ = FORKING.try_with(|held| held.replace(Some(lock(&PROCESS))));
}

extern "C" fn in_parent() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    LIFE.fetch_add(1, Ordering::Relaxed);
    let Ok(Some(mut process)) = FORKING.try_with(RefCell::take) else { return };
    for descriptor in std::mem::take(&mut process.descriptors) {
        // SAFETY: it is ours, and its `Descriptor` never closes it in this life.
        unsafe { libc::close(descriptor) };
    }
    for member in std::mem::take(&mut process.members).iter().filter_map(Weak::upgrade) {
        member.forked();
        std::mem::forget(member);
    }
}

extern "C" fn at_exit() {
    EXITING.store(true, Ordering::Relaxed);
    _ = std::panic::catch_unwind(|| {
        let members = members();
        members.iter().for_each(|member| member.begin_exit());
        members.iter().for_each(|member| member.end_exit());
    });
}

/// The library's share of the process's descriptors.
#[derive(Clone, Copy, Debug)]
pub struct DescriptorUse {
    /// How many [`Descriptor`]s are open.
    pub held: usize,
    /// How many may be: half of `RLIMIT_NOFILE`. The other half is the program's.
    pub allowed: usize,
}

/// How many descriptors we hold, and how many we may. The program can change the limit, so this asks the kernel.
pub fn descriptor_use() -> DescriptorUse {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    DescriptorUse { held: process().descriptors.len(), allowed: (limit / 2) as usize }
}

/// A descriptor that the child of a `fork` does not keep. If it did, our death would go unnoticed.
pub struct Descriptor {
    inner: ManuallyDrop<OwnedFd>,
    life: u32,
}

impl Descriptor {
    /// Takes the descriptor that `make` opens. No `fork` comes in between, so `make` must not block.
    pub fn open<E>(make: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut process = process();
        let inner = make()?;
        process.descriptors.insert(inner.as_raw_fd());
        Ok(Self { inner: ManuallyDrop::new(inner), life: life() })
    }

    /// Whether it was the parent's, and is closed here.
    pub fn is_inherited(&self) -> bool {
        self.life != life()
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let mut process = lock(&PROCESS);
            process.descriptors.remove(&self.inner.as_raw_fd());
            // SAFETY: this is the last use.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
