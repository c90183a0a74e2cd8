//! An operation in flight, which owns its buffer.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use selvedge_worker::{Face, Posted, ReceiveId, Receiving, Taken, Worker};

use crate::buffer::Lend;
use crate::completion_table::{CompletionTable, Session};
use crate::slots::{Ended, Party, Stage, Watcher};
use crate::waiter::{Interest, Wait, Waiter};
use crate::{Endpoint, Error, Failure, Result, Source};

/// What an [`Operation`] gives when it succeeds: its buffer, a [`Message`](crate::Message) or a fetched number.
pub trait Outcome: Sized {
    /// What the operation owns meanwhile.
    type Buffer: Source;

    #[doc(hidden)]
    fn from_success(buffer: Self::Buffer, ended: &Ended) -> Self;
}

impl<B: Source> Outcome for B {
    type Buffer = B;

    #[inline]
    fn from_success(buffer: B, _: &Ended) -> B {
        buffer
    }
}

/// An operation that has started. [`wait`](Self::wait) for it, or `.await` it on any runtime.
///
/// It ends exactly once, whatever the peer does. Dropping it cancels a receive that has matched no message. Anything
/// else goes on unobserved, and the endpoint frees the buffer afterwards. Its failure goes to the next
/// [`flush`](Endpoint::flush) or to [`close`](Endpoint::close). So to keep a message that may be arriving,
/// put `&mut operation` in a `select!`, or use [`is_done`](Self::is_done).
#[must_use = "an operation reports its errors only if it is waited for or awaited"]
pub struct Operation<'a, T: Outcome> {
    waiter: Waiter<'a>,
    /// The engine may use its bytes while the state is pending.
    buffer: Option<T::Buffer>,
    state: State,
}

/// An operation without its endpoint. It must be attached to that again, even to be dropped.
pub(crate) struct Detached<T: Outcome> {
    wait: Wait,
    buffer: Option<T::Buffer>,
    state: State,
}

/// A message's header stays in its slot, so that an operation is cheap to move.
#[derive(Clone, Copy)]
pub(crate) enum State {
    /// It has succeeded with nothing more to tell, or its outcome has been taken.
    Done,
    Failed(Error),
    /// It has a slot, which may hold its outcome already.
    Pending(Pending),
}

#[derive(Clone, Copy)]
pub(crate) struct Pending {
    token: usize,
    receive: Option<ReceiveId>,
}

impl State {
    /// Runs `post`, which starts anything but a receive, with a new token.
    #[inline]
    pub fn posting(
        session: &mut Session,
        party: Party,
        post: impl FnOnce(&mut Session, usize) -> Result<Posted>,
    ) -> Self {
        let token = session.face().slots.open(party);
        session.face().unsent += 1;
        let posted = post(session, token);
        let face = session.face();
        if !matches!(posted, Ok(Posted::Pending)) {
            face.unsent -= 1;
            // A failure waits in the slot, so that it is not lost if the operation is dropped.
            let Err(error) = face.with_unheard(token, posted.map(drop)) else {
                face.slots.close(token);
                return Self::Done;
            };
            face.slots.end(token, Err(error).into());
        }
        Self::Pending(Pending { token, receive: None })
    }

    /// For an operation that ended without the engine.
    pub fn ended(session: &mut Session, ended: Ended) -> Self {
        let token = session.face().slots.open(Party::Anyone);
        session.face().slots.end(token, ended);
        Self::Pending(Pending { token, receive: None })
    }

    /// Takes the engine's answer to a receive with `token`.
    #[inline]
    pub fn receiving(session: &mut Session, token: usize, answer: Result<Receiving>) -> Self {
        let face = session.face();
        match answer {
            Ok(Receiving::Pending(id)) => return Self::posted(token, id),
            Ok(Receiving::Done(message)) => face.slots.end(token, face.describe(&message)),
            Err(error) => face.slots.end(token, Err(error).into()),
        }
        Self::Pending(Pending { token, receive: None })
    }

    #[inline(always)]
    pub fn posted(token: usize, receive: ReceiveId) -> Self {
        Self::Pending(Pending { token, receive: Some(receive) })
    }
}

impl Pending {
    /// Waits for a moment, while nothing comes but single messages.
    #[inline(always)]
    fn collect_by_shortcut(self, worker: &Worker<CompletionTable>) -> Option<Ended> {
        const POLLS: usize = 512;
        for _ in 0..POLLS {
            let mut shortcut = worker.shortcut()?;
            if let Some(ended) = shortcut.face().slots.collect(self.token) {
                return Some(ended);
            }
            shortcut.poll(CompletionTable::received, |_| None::<()>).or(Taken::Held)?;
        }
        None
    }
    /// Takes the outcome, if there is one.
    #[inline(always)]
    fn collect(self, session: &mut Session) -> Option<Ended> {
        session.face().slots.collect(self.token)
    }

    /// Ends a receive with `error`, unless it has matched a message.
    #[cold]
    fn cancel(self, session: &mut Session, error: Error) -> Option<Ended> {
        session.cancel(self.receive?).then(|| {
            session.face().slots.close(self.token);
            Err(error).into()
        })
    }

    fn collect_or_watch(self, session: &mut Session, task: &Waker) -> Option<Ended> {
        let ended = self.collect(session);
        if ended.is_none() {
            let watcher = &mut session.face().slots[self.token].watcher;
            if !matches!(watcher, Some(Watcher::Task(known)) if known.will_wake(task)) {
                *watcher = Some(Watcher::Task(task.clone()));
            }
        }
        ended
    }
}

impl<'a, T: Outcome> Operation<'a, T> {
    /// `start` may lend the buffer to the engine only for an operation whose state it returns.
    #[inline(always)]
    pub(crate) fn start(
        endpoint: &'a Endpoint,
        buffer: T::Buffer,
        start: impl FnOnce(&mut T::Buffer) -> Result<State>,
    ) -> Self {
        let (state, buffer) = lend(buffer, start);
        Self::new(endpoint, buffer, state)
    }

    #[inline(always)]
    pub(crate) fn new(endpoint: &'a Endpoint, buffer: T::Buffer, state: State) -> Self {
        Self { waiter: Waiter::new(endpoint), buffer: Some(buffer), state }
    }

    /// As [`start`](Self::start), out of line. Nothing is passed by reference, so after a shortcut the operation stays in
    /// registers. Moving it through memory would wait for the store to the ring.
    #[inline(always)]
    pub(crate) fn start_apart(
        endpoint: &'a Endpoint,
        buffer: T::Buffer,
        start: impl FnOnce(&mut T::Buffer) -> Result<State>,
    ) -> Self {
        let (state, buffer) = apart(move || lend(buffer, start));
        Self::new(endpoint, buffer, state)
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        self.waiter.endpoint
    }

    /// Leaves one that has ended.
    pub(crate) fn detach(&mut self) -> Detached<T> {
        let (wait, state) = (std::mem::take(&mut self.waiter.wait), std::mem::replace(&mut self.state, State::Done));
        Detached { wait, buffer: self.buffer.take(), state }
    }

    /// Leaves one that has ended.
    pub(crate) fn attach(endpoint: &'a Endpoint, detached: &mut Detached<T>) -> Self {
        let (wait, state) = (std::mem::take(&mut detached.wait), std::mem::replace(&mut detached.state, State::Done));
        Self { waiter: Waiter { endpoint, wait }, buffer: detached.buffer.take(), state }
    }

    pub(crate) fn limit(&mut self, limit: Duration) {
        self.waiter.limit(limit);
    }

    /// Makes any timeout abort it, that of the endpoint too.
    pub(crate) fn aborting(mut self) -> Self {
        self.waiter.wait.aborts = true;
        self
    }

    /// Ends the wait with [`Error::TimedOut`] once `limit` has passed from now, and then acts as dropping does.
    /// [`Duration::MAX`] waits for ever.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit(limit);
        self
    }

    /// As [`timeout`](Self::timeout), but it then acts as [`abort`](Self::abort) does, so the buffer always comes back.
    pub fn abort_after(self, limit: Duration) -> Self {
        self.timeout(limit).aborting()
    }

    /// Ends it now, whatever the peer does, with [`Error::Cancelled`] and its buffer unless it has ended already.
    ///
    /// A write may have landed in part, and a send may yet arrive. A message that a receive had matched is lost.
    pub fn abort(mut self) -> std::result::Result<T, Failure<T::Buffer>> {
        let waited = match self.state {
            State::Done => Ok(Ok(()).into()),
            State::Failed(error) => Ok(Err(error).into()),
            State::Pending(_) => Err(Error::Cancelled),
        };
        self.waiter.wait.aborts = true;
        let (ended, buffer) = self.finish(waited);
        Self::outcome(ended, buffer)
    }

    /// Blocks this thread until the operation ends.
    #[inline(always)]
    pub fn wait(self) -> std::result::Result<T, Failure<T::Buffer>> {
        // Finishing leaves nothing to drop, and looking for something would cost a tenth of a small receive.
        let mut this = ManuallyDrop::new(self);
        let ended = match this.state {
            _ if this.waiter.is_asleep() => None,
            State::Done => Some(Ok(()).into()),
            State::Failed(_) => None,
            State::Pending(pending) => pending.collect_by_shortcut(&this.waiter.endpoint.shared.worker),
        };
        let (ended, buffer) = match ended {
            Some(ended) => (ended, this.buffer.take()),
            None => {
                let (ended, buffer) = apart(move || ManuallyDrop::into_inner(this).block());
                (ended, buffer)
            }
        };
        Self::outcome(ended, buffer)
    }

    fn block(mut self) -> (Ended, Option<T::Buffer>) {
        self.waiter.rise();
        let waited = match self.state {
            State::Done => Ok(Ok(()).into()),
            State::Failed(error) => Ok(Err(error).into()),
            State::Pending(pending) => self.waiter.block(|session| pending.collect(session)),
        };
        self.finish(waited)
    }

    /// Blocks for at most `limit`, and says whether the operation has ended. If not, it goes on undisturbed.
    pub fn is_done(&mut self, limit: Duration) -> bool {
        let State::Pending(pending) = self.state else { return true };
        let worker = &self.waiter.endpoint.shared.worker;
        let waited = worker.block_on(Instant::now().checked_add(limit), |session| {
            match session.face().slots[pending.token].stage {
                Stage::Ended => Some(self.state),
                _ => pending.collect(session).and_then(|ended| ended.result.err()).map(State::Failed),
            }
        });
        self.state = waited.unwrap_or(self.state);
        !matches!(waited, Err(Error::TimedOut))
    }

    /// Withdraws a receive that has matched no message, which then ends with [`Error::Cancelled`].
    /// It returns false, and changes nothing, for any other operation.
    pub fn cancel(&mut self) -> bool {
        let State::Pending(pending) = self.state else { return false };
        let ended = self.waiter.endpoint.enter().ok().and_then(|mut it| pending.cancel(&mut it, Error::Cancelled));
        ended.map(|_| self.state = State::Failed(Error::Cancelled)).is_some()
    }

    #[inline(always)]
    fn finish(&mut self, waited: Result<Ended>) -> (Ended, Option<T::Buffer>) {
        let ended = waited.unwrap_or_else(|error| self.abandon(error));
        self.state = State::Done;
        (ended, self.buffer.take())
    }

    #[inline(always)]
    fn outcome(ended: Ended, buffer: Option<T::Buffer>) -> std::result::Result<T, Failure<T::Buffer>> {
        match (ended.result, buffer) {
            (Ok(()), Some(buffer)) => Ok(T::from_success(buffer, &ended)),
            (Ok(()), None) => panic!("an operation was polled after it had ended"),
            (Err(error), buffer) => Err(Failure { error, buffer, header: ended.header }),
        }
    }

    #[cold]
    fn drop_pending(&mut self, pending: Pending) {
        let Ok(mut session) = self.waiter.endpoint.enter() else { return std::mem::forget(self.buffer.take()) };
        let ended = self.let_go(&mut session, pending, Error::Cancelled);
        if let Some(Ended { result: Err(error), .. }) = ended {
            session.face().failed_unheard(pending.token, error);
        }
    }

    /// Stops waiting because of `error`.
    #[cold]
    fn abandon(&mut self, error: Error) -> Ended {
        let State::Pending(pending) = self.state else { return Err(error).into() };
        let Ok(mut session) = self.waiter.endpoint.enter() else {
            std::mem::forget(self.buffer.take());
            return Err(error).into();
        };
        if let Some(ended) = pending.collect(&mut session).or_else(|| pending.cancel(&mut session, error)) {
            return ended;
        } else if self.waiter.wait.aborts {
            session.abort(|&token| token == pending.token);
        }
        // A flush goes on, and has no bytes to keep.
        let empty = self.buffer.take_if(|buffer| self.waiter.wait.aborts && buffer.size() == 0);
        let ended = self.let_go(&mut session, pending, error).unwrap_or(Err(error).into());
        self.buffer = self.buffer.take().or(empty);
        Ended { result: ended.result.or(Err(error)), ..ended }
    }

    /// The outcome, if there is one or cancelling gives one. Otherwise the slot takes the buffer over.
    fn let_go(&mut self, session: &mut Session, pending: Pending, error: Error) -> Option<Ended> {
        let ended = pending.collect(session).or_else(|| pending.cancel(session, error));
        if ended.is_none() {
            session.face().slots[pending.token].watcher = Some(Watcher::Orphan(Box::new(self.buffer.take())));
        }
        ended
    }
}

impl<T: Outcome> Future for Operation<'_, T> {
    type Output = std::result::Result<T, Failure<T::Buffer>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let task = context.waker();
        let waited = match self.state {
            State::Done => Ok(Ok(()).into()),
            State::Failed(error) => Ok(Err(error).into()),
            State::Pending(pending) => {
                ready!(
                    self.waiter.poll(context, Interest::Operation, |session| pending.collect_or_watch(session, task))
                )
            }
        };
        let (ended, buffer) = self.finish(waited);
        Poll::Ready(Self::outcome(ended, buffer))
    }
}

/// A panic leaks the buffer, since the engine may have it by then.
#[inline(always)]
fn lend<B>(buffer: B, start: impl FnOnce(&mut B) -> Result<State>) -> (State, B) {
    let mut buffer = ManuallyDrop::new(buffer);
    (start(&mut buffer).unwrap_or_else(State::Failed), ManuallyDrop::into_inner(buffer))
}

#[inline(never)]
fn apart<R>(run: impl FnOnce() -> R) -> R {
    run()
}

impl<T: Outcome> Drop for Operation<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let State::Pending(pending) = self.state {
            self.drop_pending(pending);
        }
    }
}

impl<T: Outcome> fmt::Debug for Operation<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Operation").field("collected", &matches!(self.state, State::Done)).finish_non_exhaustive()
    }
}
