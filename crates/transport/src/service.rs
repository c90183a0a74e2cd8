//! The process's one service thread: a small executor that sleeps in `epoll` with every signal blocked.
//!
//! Its waits may end early. A task tries its system call, and waits again if that is not ready.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use selvedge_error::{Error, Result};
use selvedge_system::process::{self, Descriptor};
use selvedge_system::{Barrier, lock, spawn_without_signals};

type Job = Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>;

/// The thread, and what other threads tell it.
pub struct Service {
    epoll: Descriptor,
    nudge: Descriptor,
    /// Given up for a moment when there are no descriptors, so that a caller can be told so.
    spare: Mutex<Option<Descriptor>>,
    /// Tasks to run. New ones come with their job.
    ready: Mutex<Vec<(u64, Option<Arc<Job>>)>>,
    last_id: AtomicU64,
}

/// Dropping it ends the task, and waits if the task is running.
pub struct Task {
    job: Arc<Job>,
    waker: Waker,
    life: u32,
}

struct TaskWaker(&'static Service, u64);

thread_local! {
    /// The task that is running, and the earliest time for which it has asked.
    static RUNNING: Cell<Option<(&'static Service, u64)>> = const { Cell::new(None) };
    static ALARM: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Service {
    /// The service of this process. It starts at the first call.
    pub fn get() -> Result<&'static Self> {
        // A child must not find a lock that another thread held at the fork, so each life has its own.
        static SERVICES: [Mutex<Option<(u32, &Service)>>; 8] = [const { Mutex::new(None) }; 8];
        let life = process::life();
        let mut known = lock(&SERVICES[life as usize % SERVICES.len()]);
        match *known {
            Some((born, service)) if born == life => Ok(service),
            _ => Ok(known.insert((life, Self::start()?)).1),
        }
    }

    fn start() -> Result<&'static Self> {
        Barrier::Threads.works();
        Barrier::Processes.works();
        let failed = Error::system("starting the service thread");
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map_err(&failed)?;
        let nudge = open_event().map_err(&failed)?;
        epoll::add(&epoll, &nudge, EventData::new_u64(0), EventFlags::IN).map_err(&failed)?;
        let spare = Mutex::new(open_event().ok());
        let service: &Self =
            Box::leak(Box::new(Self { epoll, nudge, spare, ready: Mutex::default(), last_id: 0.into() }));
        spawn_without_signals("selvedge", || service.run())?;
        Ok(service)
    }

    /// Runs a task until it ends or the result is dropped.
    pub fn spawn(&'static self, future: impl Future<Output = ()> + Send + 'static) -> Task {
        let (job, id) = self.submit(Box::pin(future));
        Task { job, waker: Arc::new(TaskWaker(self, id)).into(), life: process::life() }
    }

    /// Runs a task until it ends.
    pub fn detach(&'static self, future: impl Future<Output = ()> + Send + 'static) {
        self.submit(Box::pin(future));
    }

    fn submit(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) -> (Arc<Job>, u64) {
        let (job, id) = (Arc::new(Mutex::new(Some(future))), self.last_id.fetch_add(1, Ordering::Relaxed) + 1);
        self.schedule(id, Some(job.clone()));
        (job, id)
    }

    fn schedule(&self, id: u64, job: Option<Arc<Job>>) {
        if self.nudge.is_inherited() {
            return;
        }
        let mut ready = lock(&self.ready);
        ready.push((id, job));
        let first = ready.len() == 1;
        drop(ready);
        if first && !is_current() {
            _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
        }
    }

    /// Calls `with` while one more descriptor is free.
    pub(crate) fn with_spare_descriptor(&self, with: impl FnOnce()) {
        let mut spare = lock(&self.spare);
        *spare = None;
        with();
        *spare = open_event().ok();
    }

    fn run(&'static self) {
        let mut tasks = HashMap::<u64, (Arc<Job>, Waker, Option<Instant>)>::new();
        let mut alarms = BTreeSet::<(Instant, u64)>::new();
        let mut due = Vec::new();
        loop {
            self.wait(&alarms, &mut due);
            for (id, job) in due.drain(..) {
                tasks.extend(job.map(|job| (id, (job, Arc::new(TaskWaker(self, id)).into(), None))));
                let Some((job, waker, alarm)) = tasks.get_mut(&id) else { continue };
                alarm.map(|at| alarms.remove(&(at, id)));
                RUNNING.set(Some((self, id)));
                let mut job = lock(job);
                let mut poll =
                    || job.as_mut().is_some_and(|it| it.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
                let pending = catch_unwind(AssertUnwindSafe(&mut poll)).unwrap_or(false);
                *alarm = ALARM.take();
                if pending {
                    alarms.extend(alarm.map(|at| (at, id)));
                } else {
                    *job = None;
                    drop(job);
                    tasks.remove(&id);
                }
            }
        }
    }

    /// Sleeps until some tasks should run, and adds them to `due`. Once warm, it and those who wake it allocate nothing.
    fn wait(&self, alarms: &BTreeSet<(Instant, u64)>, due: &mut Vec<(u64, Option<Arc<Job>>)>) {
        let until = alarms.first().map(|(at, _)| at.saturating_duration_since(Instant::now()));
        let timeout = if lock(&self.ready).is_empty() { until } else { Some(Duration::ZERO) };
        let mut space = [MaybeUninit::uninit(); 64];
        let events = epoll::wait(&self.epoll, &mut space, timeout.map(timespec).as_ref());
        if matches!(events, Err(rustix::io::Errno::BADF | rustix::io::Errno::INVAL)) {
            // The program has closed our descriptor. Timers still work.
            std::thread::sleep(Duration::from_millis(10));
        }
        let ids = events.iter().flat_map(|(events, _)| events.iter()).map(|event| event.data.u64());
        if ids.clone().any(|id| id == 0) {
            _ = rustix::io::read(&self.nudge, &mut [0; 8]);
        }
        due.append(&mut lock(&self.ready));
        let rung = alarms.range(..(Instant::now(), u64::MAX)).map(|&(_, id)| id);
        due.extend(ids.chain(rung).map(|id| (id, None)));
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.0.schedule(self.1, None);
    }
}

impl Task {
    pub(crate) fn is_finished(&self) -> bool {
        self.job.try_lock().is_ok_and(|job| job.is_none())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.life == process::life() {
            *lock(&self.job) = None;
            self.waker.wake_by_ref();
        }
    }
}

/// Whether this is the service thread.
pub fn is_current() -> bool {
    RUNNING.get().is_some()
}

/// Opens an `eventfd` that never blocks.
pub fn open_event() -> rustix::io::Result<Descriptor> {
    Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
}

/// A timeout for a system call, cut to what every kernel takes.
pub fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(1 << 20) as _, tv_nsec: duration.subsec_nanos().into() }
}

fn set_alarm(at: Instant) {
    ALARM.set(Some(ALARM.get().map_or(at, |earlier| earlier.min(at))));
}

/// Waits until the task runs again, which is at `alarm` at the latest.
pub async fn pause(alarm: Option<Instant>) {
    let mut paused = false;
    alarm.into_iter().for_each(set_alarm);
    poll_fn(|_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending }).await
}

/// Waits for the whole of `duration`.
pub async fn sleep(duration: Duration) {
    let end = Instant::now() + duration;
    while Instant::now() < end {
        pause(Some(end)).await;
    }
}

/// Waits until a descriptor may be readable, or until `alarm`.
pub async fn readable(descriptor: BorrowedFd<'_>, alarm: Option<Instant>) {
    watch(descriptor, EventFlags::IN, alarm).await
}

pub(crate) async fn writable(descriptor: BorrowedFd<'_>) {
    watch(descriptor, EventFlags::OUT, None).await
}

async fn watch(descriptor: BorrowedFd<'_>, interest: EventFlags, alarm: Option<Instant>) {
    struct Watch<'a>(&'static Service, BorrowedFd<'a>);
    impl Drop for Watch<'_> {
        fn drop(&mut self) {
            _ = epoll::delete(&self.0.epoll, self.1);
        }
    }
    let (service, id) = RUNNING.get().expect("only tasks wait");
    let _watch = Watch(service, descriptor);
    if epoll::add(&service.epoll, descriptor, EventData::new_u64(id), interest | EventFlags::ONESHOT).is_err() {
        set_alarm(Instant::now() + Duration::from_millis(5));
    }
    pause(alarm).await
}

/// The result of `future`, unless `deadline` comes first.
pub async fn until<T>(deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending if Instant::now() >= deadline => Poll::Ready(None),
        Poll::Pending => {
            set_alarm(deadline);
            Poll::Pending
        }
    })
    .await
}
