//! The service thread's task for one worker. It watches the owner, and stands in when that stays away.
//!
//! While the owner polls, the background task ticks, and only points it to news that it would not look for by itself.
//! When it has not polled for a tick, the background task makes progress and sleeps on the worker, without ticks.

use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;
use std::time::{Duration, Instant};

use selvedge_engine::Face;
use selvedge_transport::Sleep;
use selvedge_transport::service::{pause, readable};

use crate::worker::Shared;

const TICK: Duration = Duration::from_millis(10);
const FAST_TICK: Duration = Duration::from_millis(1);
/// Ticks stay fast for this long after something was urgent, so that a run of bursts needs no wake-up for each.
const FAST_FOR: Duration = Duration::from_millis(20);
/// How long to wait for a caller to leave. If it has not, its next entry finds the way in by the mutex.
const PATIENCE: Duration = Duration::from_micros(50);
/// The most rounds of progress before other tasks get their turn.
const ROUNDS: usize = 32;

pub async fn stand_in<F: Face>(shared: Arc<Shared<F>>) {
    shared.mailbox.appoint(poll_fn(|context| Poll::Ready(context.waker().clone())).await);
    loop {
        watch(&shared).await;
        loop {
            let sleep = serve(&shared);
            match sleep {
                Some(Sleep::Until(alarm)) => readable(shared.mailbox.as_fd(), alarm).await,
                Some(Sleep::No) => pause(Some(Instant::now())).await,
                None => pause(Some(Instant::now() + FAST_TICK)).await,
            }
            // A caller that was in the way may only have been sending, and then its work is still ours.
            let back = if sleep.is_some() { !shared.parked.load(SeqCst) } else { shared.gate.polled.load(Relaxed) };
            if back {
                break;
            }
        }
    }
}

/// Returns when the worker needs progress that its owner does not make.
async fn watch<F: Face>(shared: &Shared<F>) {
    let (mailbox, start) = (&shared.mailbox, Instant::now());
    let (mut last_poll, mut last_look, mut fast_until) = (start, start, start);
    let mut urgent_since = None;
    loop {
        let now = Instant::now();
        if shared.gate.polled.swap(false, Relaxed) {
            (last_poll, urgent_since) = (now, None);
        }
        let ticks_fast = shared.settings.auto_progress || now < fast_until;
        if mailbox.take_urgency(ticks_fast) {
            urgent_since.get_or_insert(now);
            fast_until = now + FAST_FOR;
        }
        let absence = if shared.settings.auto_progress { FAST_TICK } else { TICK };
        let overdue = now - last_poll >= absence || urgent_since.is_some_and(|since| now - since >= FAST_TICK);
        if overdue || shared.handed_over.load(SeqCst) {
            return;
        }
        if now - last_look >= TICK {
            last_look = now;
            mailbox.check_sockets();
            mailbox.ask_for_housekeeping();
        }
        pause(Some(now + if ticks_fast || urgent_since.is_some() { FAST_TICK } else { TICK })).await;
    }
}

/// Makes progress and arms the worker, unless a caller is inside or wants to be.
fn serve<F: Face>(shared: &Shared<F>) -> Option<Sleep> {
    if shared.gate.is_wanted() {
        return None;
    }
    let mut session = shared.visit(PATIENCE)?;
    shared.mailbox.take_urgency(false);
    shared.mailbox.ask_for_housekeeping();
    shared.mailbox.check_sockets();
    let idle = (0..ROUNDS).take_while(|&round| round == 0 || !shared.gate.is_wanted()).any(|_| !session.progress());
    let state = session.state();
    state.ages.mark(state.engine.sequence());
    let sleep = match state.arm() {
        _ if !idle => Sleep::No,
        Sleep::Until(_) if state.engine.needs_polling() => Sleep::Until(Some(Instant::now() + FAST_TICK)),
        sleep => sleep,
    };
    shared.gate.polled.store(false, Relaxed);
    session.park();
    Some(sleep)
}
