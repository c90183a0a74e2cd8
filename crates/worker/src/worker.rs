//! A worker's life: opening, blocking, and closing.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Settings;
use selvedge_base::system::clock::RunTime;
use selvedge_base::system::process::{self, Member};
use selvedge_base::system::{lock, random, spawn_without_signals};
use selvedge_domain::{Buffer, Domain, Holder};
use selvedge_engine::{Engine, Face};
use selvedge_transport::service::{self, Service, Task};
use selvedge_transport::{Links, Mailbox, Sleep};
use selvedge_wire::PortId;

use crate::gate::Gate;
use crate::state::State;
use crate::wait::Signal;
use crate::{Session, background_task, inspect, pace};

/// How long `exit` and `inspect` wait for a caller to leave the worker.
const VISIT_PATIENCE: Duration = Duration::from_millis(200);
/// How soon a thread that cannot sleep on an event looks again.
const NAP: Duration = Duration::from_micros(200);

/// One engine with its links. Dropping the last handle closes every port, and so does `exit`.
pub struct Worker<F: Face> {
    pub(crate) shared: Arc<Shared<F>>,
    owner: Arc<Owner<F>>,
}

pub struct Shared<F: Face> {
    pub gate: Gate<State<F>>,
    pub mailbox: Arc<Mailbox>,
    pub settings: Settings,
    /// The service thread has taken over, and sleeps on the worker until a caller comes back.
    pub parked: AtomicBool,
    /// A watcher relies on the service thread to make progress.
    pub handed_over: AtomicBool,
    spare_signals: Mutex<Vec<Signal>>,
    exit_deadline: Mutex<Option<RunTime>>,
    reported: AtomicBool,
}

struct Owner<F: Face>(Option<(Arc<Shared<F>>, Tasks)>);

/// What the service thread does for a worker.
struct Tasks {
    _background_task: Task,
    _inspection: Option<Arc<Task>>,
}

impl<F: Face> Clone for Worker<F> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), owner: self.owner.clone() }
    }
}

impl<F: Face> Worker<F> {
    /// A worker that any thread may enter. One that enters it all the time pays for no lock.
    pub fn new(settings: &Settings, regions: Arc<Domain>, face: F) -> Result<Self> {
        // SAFETY: it is not serial.
        unsafe { Self::open(settings, regions, face, false) }
    }

    /// A worker whose callers take turns by themselves.
    ///
    /// # Safety
    /// No two threads may be in its calls or sessions at once, dropping its last handle included.
    pub unsafe fn serial(settings: &Settings, regions: Arc<Domain>, face: F) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::open(settings, regions, face, true) }
    }

    /// # Safety
    /// As [`Gate::new`].
    unsafe fn open(settings: &Settings, regions: Arc<Domain>, face: F, serial: bool) -> Result<Self> {
        let (service, links) = (Service::get()?, Links::new(settings)?);
        // SAFETY: the state keeps the two together, and drops the links first. The worker becomes a holder below.
        let engine = unsafe { Engine::new(settings, regions.clone(), face, random()?) };
        let mailbox = links.mailbox().clone();
        let state = State {
            pace: Default::default(),
            is_calm: false,
            links,
            engine,
            watchers: Vec::new(),
            ages: Default::default(),
            doom: None,
            posted_in_runs: 0,
        };
        let shared = Arc::new(Shared {
            // SAFETY: the caller's promise.
            gate: unsafe { Gate::new(state, serial) },
            mailbox,
            settings: settings.clone(),
            parked: false.into(),
            handed_over: false.into(),
            spare_signals: Mutex::default(),
            exit_deadline: Mutex::default(),
            reported: false.into(),
        });
        crate::stats::note_use(settings);
        regions.add_holder(Arc::downgrade(&shared) as _);
        process::enrol(Arc::downgrade(&shared) as _);
        let tasks = Tasks {
            _inspection: inspect::serve(&service),
            _background_task: service.spawn(background_task::stand_in(shared.clone())),
        };
        Ok(Self { owner: Arc::new(Owner(Some((shared.clone(), tasks)))), shared })
    }

    /// Becomes the owner until the session is dropped. It fails in the child of a `fork`, and inside a session.
    #[inline(always)]
    pub fn enter(&self) -> Result<Session<'_, F>> {
        self.shared.enter()
    }

    /// Whether it belongs to the parent of this process.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.shared.gate.is_abandoned()
    }

    /// Cancels a port's unfinished work, and waits up to the time for closing until what was promised has left.
    /// The port is closed even if this fails, which says that some of that was lost.
    pub fn close_port(&self, port: PortId) -> Result<()> {
        self.shared.close_ports(&[port])
    }

    /// Makes progress until `ready` gives a value. It spins briefly, and then sleeps.
    #[inline]
    pub fn block_on<R>(&self, deadline: Option<Instant>, ready: impl FnMut(&mut Session<F>) -> Option<R>) -> Result<R> {
        self.shared.block_on(deadline, ready)
    }
}

impl<F: Face> Shared<F> {
    #[inline(always)]
    pub fn enter(&self) -> Result<Session<'_, F>> {
        Ok(Session::new(self, self.gate.enter()?))
    }

    pub fn visit(&self, patience: Duration) -> Option<Session<'_, F>> {
        Some(Session::new(self, self.gate.visit(patience)?))
    }

    #[inline]
    fn block_on<R>(&self, deadline: Option<Instant>, mut ready: impl FnMut(&mut Session<F>) -> Option<R>) -> Result<R> {
        /// The clock is read once in this many polls.
        const POLLS_PER_LOOK: u32 = 32;
        let (mut polls, mut idle_since) = (0u32, None);
        let mut session = self.enter()?;
        if let Some(value) = ready(&mut session) {
            return Ok(value);
        }
        loop {
            if session.progress() {
                idle_since = None;
            }
            if let Some(value) = ready(&mut session) {
                return Ok(value);
            }
            polls = polls.wrapping_add(1);
            let mut tired = false;
            if polls % POLLS_PER_LOOK == 0 {
                let now = Instant::now();
                if deadline.is_some_and(|deadline| now >= deadline) {
                    return Err(Error::TimedOut);
                }
                tired = pace::has_spun_enough(*idle_since.get_or_insert(now));
            }
            if tired {
                session = self.sleep(session, deadline)?;
                // If the wake-up was for nothing, there is no point in spinning again.
                polls = POLLS_PER_LOOK - 1;
            } else {
                session.leave_idle();
                session = self.enter()?;
            }
        }
    }

    #[cold]
    fn sleep<'a>(&'a self, session: Session<'a, F>, deadline: Option<Instant>) -> Result<Session<'a, F>> {
        let spare = lock(&self.spare_signals).pop();
        let Ok(signal) = spare.map_or_else(Signal::new, Ok) else {
            session.leave_idle();
            std::thread::sleep(NAP);
            return self.enter();
        };
        match session.prepare_to_sleep(&signal.waker) {
            Sleep::Until(alarm) => signal.sleep(self.mailbox.as_fd(), alarm.into_iter().chain(deadline).min()),
            Sleep::No => {}
        }
        let mut session = self.enter()?;
        session.forget_watcher(&signal.waker);
        lock(&self.spare_signals).push(signal);
        Ok(session)
    }

    fn close_ports(&self, ports: &[PortId]) -> Result<()> {
        let mut session = self.enter()?;
        ports.iter().for_each(|&port| session.state().begin_close(port));
        drop(session);
        let deadline = RunTime::now() + self.settings.close_timeout;
        let closed =
            |session: &mut Session<F>| ports.iter().all(|&port| !session.state().engine.has_links(port)).then_some(());
        loop {
            let look = deadline.next_look();
            if self.block_on(look.or(Some(Instant::now())), closed) != Err(Error::TimedOut) || look.is_none() {
                break;
            }
        }
        let (mut session, mut result) = (self.enter()?, Ok(()));
        for &port in ports {
            result = result.and(session.state().end_close(port));
        }
        result
    }

    fn close(&self, tasks: Tasks) {
        let ports = self.enter().map(|mut session| session.state().ports());
        // Each loss has been logged.
        _ = self.close_ports(&ports.unwrap_or_default());
        drop(tasks);
        if let Ok(session) = self.enter() {
            self.report(&session);
        }
    }

    fn report(&self, session: &Session<F>) {
        selvedge_base::settings::count_faults();
        if (self.settings.stats || self.settings.stats_dir.is_some()) && !self.reported.swap(true, Relaxed) {
            session.stats().publish(&self.settings);
        }
    }
}

impl<F: Face> Drop for Owner<F> {
    fn drop(&mut self) {
        let Some((shared, tasks)) = self.0.take() else { return };
        if shared.gate.is_abandoned() {
            std::mem::forget((shared, tasks));
        } else if service::is_current() {
            // A waker that the service thread dropped held the last handle, and that thread must not wait.
            _ = spawn_without_signals("selvedge-close", move || shared.close(tasks));
        } else {
            shared.close(tasks);
        }
    }
}

impl<F: Face> Holder for Shared<F> {
    fn abort(&self, doomed: &dyn Fn(&Buffer) -> bool) {
        while !self.gate.is_abandoned() {
            if let Some(mut session) = self.visit(VISIT_PATIENCE) {
                let State { engine, links, .. } = session.state();
                return engine.abort_buffers(links, doomed);
            }
        }
    }
}

impl<F: Face> Member for Shared<F> {
    fn forked(&self) {
        self.gate.abandon();
    }

    fn begin_exit(&self) {
        if let Some(mut session) = self.visit(VISIT_PATIENCE) {
            session.state().ports().into_iter().for_each(|port| session.state().begin_close(port));
            session.progress();
            *lock(&self.exit_deadline) = Some(RunTime::now() + self.settings.close_timeout);
        }
    }

    fn end_exit(&self) {
        let Some(deadline) = *lock(&self.exit_deadline) else { return };
        while let Some(mut session) = self.visit(VISIT_PATIENCE) {
            let moved = session.progress();
            let state = session.state();
            if RunTime::now() >= deadline || state.ports().into_iter().all(|port| !state.engine.has_links(port)) {
                for port in state.ports() {
                    state.report_unclosed(port);
                }
                return self.report(&session);
            }
            drop(session);
            if !moved {
                std::thread::sleep(NAP);
            }
        }
    }

    fn describe(&self) -> String {
        let Some(mut session) = self.visit(VISIT_PATIENCE) else { return r#"{"busy": true}"#.to_owned() };
        let description = inspect::describe(session.state());
        session.leave_quietly();
        description
    }
}
