//! The process's one service thread: a small executor that sleeps in `epoll` with every signal blocked.
//!
//! It runs while anybody holds a [`Service`] or a [`Task`], so it keeps no process alive that has closed everything.
//!
//! Its waits may end early. A task tries its system call, and waits again if that is not ready.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use selvedge_base::error::{Error, Result};
use selvedge_base::system::clock::{RunTime, TICK};
use selvedge_base::system::process::Descriptor;
use selvedge_base::system::{Singleton, barrier, lock, spawn_without_signals};

type Job = Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>;

/// Keeps the thread running.
#[derive(Clone)]
pub struct Service(Arc<Thread>);

struct Thread {
    executor: Arc<Executor>,
    /// With a channel that the thread closes as it ends.
    handle: Mutex<Option<(JoinHandle<()>, Receiver<()>)>>,
}

/// What the thread shares with those who tell it things.
struct Executor {
    epoll: Descriptor,
    nudge: Descriptor,
    /// Given up for a moment when there are no descriptors, so that a caller can be told so.
    spare: Mutex<Option<Descriptor>>,
    orders: Mutex<Vec<(u64, Order)>>,
    last_id: AtomicU64,
    timekeepers: AtomicUsize,
    ending: AtomicBool,
}

/// What to do with a task.
enum Order {
    Start(Arc<Job>),
    Run,
    End,
}

/// Dropping it ends the task, and waits if the task is running.
pub struct Task {
    job: Arc<Job>,
    id: u64,
    service: Service,
}

/// Wakes a waker at a time, unless it is dropped first. Dropping it never waits, so the waker may do that.
pub struct Timer {
    id: u64,
    service: Service,
}

/// While a task holds one, the thread reads the [`RunTime`] clock often enough for it to keep time.
pub(crate) struct Timekeeper(Arc<Executor>);

struct TaskWaker(Arc<Executor>, u64);

thread_local! {
    /// Set on the service thread alone.
    static EXECUTOR: RefCell<Option<Arc<Executor>>> = const { RefCell::new(None) };
    /// The task that is running, and the earliest time for which it has asked.
    static RUNNING: Cell<Option<u64>> = const { Cell::new(None) };
    static ALARM: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Service {
    /// The service of this process. The thread starts if it does not run.
    pub fn get() -> Result<Self> {
        static THREAD: Singleton<Thread> = Singleton::new();
        THREAD.get_or_make(Thread::start).map(Self)
    }

    /// Runs a task until it ends or the result is dropped.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Task {
        let (job, id) = self.0.executor.submit(Box::pin(future));
        Task { job, id, service: self.clone() }
    }

    /// Runs a task until it ends, or the thread does.
    pub fn detach(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.0.executor.submit(Box::pin(future));
    }

    /// Calls `with` while one more descriptor is free.
    pub(crate) fn with_spare_descriptor(&self, with: impl FnOnce()) {
        let mut spare = lock(&self.0.executor.spare);
        *spare = None;
        with();
        *spare = open_event().ok();
    }
}

impl Thread {
    fn start() -> Result<Self> {
        barrier::works();
        let failed = Error::system("starting the service thread");
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map_err(&failed)?;
        let nudge = open_event().map_err(&failed)?;
        epoll::add(&epoll, &nudge, EventData::new_u64(0), EventFlags::IN).map_err(&failed)?;
        let spare = Mutex::new(open_event().ok());
        let (orders, last_id, timekeepers, ending) = Default::default();
        let executor = Arc::new(Executor { epoll, nudge, spare, orders, last_id, timekeepers, ending });
        let (running, (alive, ended)) = (executor.clone(), mpsc::channel());
        let handle = spawn_without_signals("selvedge", move || {
            running.run();
            drop(alive);
        })?;
        Ok(Self { executor, handle: Mutex::new(Some((handle, ended))) })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let Some((handle, ended)) = lock(&self.handle).take() else { return };
        if self.executor.is_inherited() {
            // A child has the handle, but not the thread.
            return std::mem::forget((handle, ended));
        }
        self.executor.ending.store(true, Ordering::SeqCst);
        self.executor.nudge();
        // If the program has closed our descriptors, the thread hears nothing.
        if !is_current() && ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Disconnected) {
            _ = handle.join();
        }
    }
}

impl Executor {
    fn is_inherited(&self) -> bool {
        self.nudge.is_inherited()
    }

    fn submit(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) -> (Arc<Job>, u64) {
        let (job, id) = (Arc::new(Mutex::new(Some(future))), self.last_id.fetch_add(1, Ordering::Relaxed) + 1);
        self.order(id, Order::Start(job.clone()));
        (job, id)
    }

    fn order(&self, id: u64, order: Order) {
        if self.is_inherited() {
            return;
        }
        let mut orders = lock(&self.orders);
        orders.push((id, order));
        let first = orders.len() == 1;
        drop(orders);
        if first && !is_current() {
            self.nudge();
        }
    }

    fn nudge(&self) {
        _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
    }

    fn run(self: Arc<Self>) {
        EXECUTOR.set(Some(self.clone()));
        let mut tasks = HashMap::<u64, (Arc<Job>, Waker, Option<Instant>)>::new();
        let mut alarms = BTreeSet::<(Instant, u64)>::new();
        let mut due = Vec::new();
        while !self.ending.load(Ordering::SeqCst) {
            self.wait(&alarms, &mut due);
            for (id, order) in due.drain(..) {
                if let Order::Start(job) = &order {
                    tasks.insert(id, (job.clone(), Arc::new(TaskWaker(self.clone(), id)).into(), None));
                }
                let Some((job, waker, alarm)) = tasks.get_mut(&id) else { continue };
                alarm.map(|at| alarms.remove(&(at, id)));
                RUNNING.set(Some(id));
                let mut job = lock(job);
                let mut poll =
                    || job.as_mut().is_some_and(|it| it.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
                let pending =
                    !matches!(order, Order::End) && catch_unwind(AssertUnwindSafe(&mut poll)).unwrap_or(false);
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
        // A task that never started may hold a waker, and through it the executor.
        due.append(&mut lock(&self.orders));
    }

    /// Sleeps until some tasks should run, and adds them to `due`. Once warm, it and those who wake it allocate nothing.
    fn wait(&self, alarms: &BTreeSet<(Instant, u64)>, due: &mut Vec<(u64, Order)>) {
        let mut until = alarms.first().map(|(at, _)| at.saturating_duration_since(Instant::now()));
        if self.timekeepers.load(Ordering::Relaxed) > 0 {
            RunTime::now();
            until = Some(until.map_or(TICK, |until| until.min(TICK)));
        }
        let timeout = if lock(&self.orders).is_empty() { until } else { Some(Duration::ZERO) };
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
        due.append(&mut lock(&self.orders));
        let rung = alarms.range(..(Instant::now(), u64::MAX)).map(|&(_, id)| id);
        due.extend(ids.chain(rung).map(|id| (id, Order::Run)));
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.0.order(self.1, Order::Run);
    }
}

impl Task {
    pub(crate) fn is_finished(&self) -> bool {
        self.job.try_lock().is_ok_and(|job| job.is_none())
    }

    /// Whether it was the parent's, before a `fork`.
    pub(crate) fn is_inherited(&self) -> bool {
        self.service.0.executor.is_inherited()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if !self.is_inherited() {
            *lock(&self.job) = None;
            self.service.0.executor.order(self.id, Order::End);
        }
    }
}

impl Timer {
    /// Has the service thread wake `waker` at `at`.
    pub fn start(at: Instant, waker: Waker) -> Result<Self> {
        let service = Service::get()?;
        let (_, id) = service.0.executor.submit(Box::pin(async move {
            sleep(at.saturating_duration_since(Instant::now())).await;
            waker.wake();
        }));
        Ok(Self { id, service })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.service.0.executor.order(self.id, Order::End);
    }
}

impl Timekeeper {
    pub fn start() -> Self {
        let executor = EXECUTOR.with_borrow(Clone::clone).expect("only tasks keep time");
        executor.timekeepers.fetch_add(1, Ordering::Relaxed);
        Self(executor)
    }
}

impl Drop for Timekeeper {
    fn drop(&mut self) {
        self.0.timekeepers.fetch_sub(1, Ordering::Relaxed);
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
    if let Some(alarm) = alarm {
        set_alarm(alarm);
    }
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
    struct Watch<'a>(Arc<Executor>, BorrowedFd<'a>);
    impl Drop for Watch<'_> {
        fn drop(&mut self) {
            _ = epoll::delete(&self.0.epoll, self.1);
        }
    }
    let (executor, id) = EXECUTOR.with_borrow(Clone::clone).zip(RUNNING.get()).expect("only tasks wait");
    let watch = Watch(executor, descriptor);
    if epoll::add(&watch.0.epoll, descriptor, EventData::new_u64(id), interest | EventFlags::ONESHOT).is_err() {
        set_alarm(Instant::now() + Duration::from_millis(5));
    }
    pause(alarm).await
}

/// Whether `deadline` has passed. If not, the task, which must hold a [`Timekeeper`], runs again by then.
pub(crate) fn has_passed(deadline: RunTime) -> bool {
    let left = deadline - RunTime::now();
    if let Some(at) = Instant::now().checked_add(left).filter(|_| !left.is_zero()) {
        set_alarm(at);
    }
    left.is_zero()
}

/// The result of `future`, unless the process first runs for `limit`.
pub async fn within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (_time, deadline, mut future) = (Timekeeper::start(), RunTime::now() + limit, pin!(future));
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending if has_passed(deadline) => Poll::Ready(None),
        Poll::Pending => Poll::Pending,
    })
    .await
}
