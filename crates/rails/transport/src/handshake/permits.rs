//! Bounds the sockets of a process's unfinished handshakes.
//!
//! Each needs a permit. One that has had its permit for the time it asked is recalled as soon as another waits, so a
//! slow peer keeps nobody out. Diallers and acceptors have separate permits, so two processes that dial each other
//! never wait for each other's.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use selvedge_base::system::clock::RunTime;

use selvedge_base::system::{Singleton, lock};

use crate::crowding::{handshakes_max, make_room};
use crate::service::has_passed;

/// A handshake that asks for a long time is overtaken by newer ones for this many times as long.
const OVERTAKING: u32 = 8;

#[derive(Default)]
pub struct AllPermits {
    pub dialling: Arc<Permits>,
    pub accepting: Arc<Permits>,
}

impl AllPermits {
    /// Those of this process.
    pub fn get() -> Arc<Self> {
        static PERMITS: Singleton<AllPermits> = Singleton::new();
        let Ok(permits) = PERMITS.get_or_make(|| Ok::<_, Infallible>(Self::default()));
        permits
    }
}

/// Whether a socket may go on waiting without a permit, and still leave room for all that have one.
pub fn has_spare_descriptors() -> bool {
    crate::crowding::excess() == 0
}

#[derive(Default)]
pub struct Permits(Mutex<Holders>);

/// A place in the queue.
type Ticket = (RunTime, u64);

#[derive(Default)]
struct Holders {
    count: usize,
    last_number: u64,
    waiting: BTreeMap<Ticket, Waker>,
    /// The holders whose time is over, and who would give way.
    overdue: BTreeMap<Ticket, Waker>,
}

/// Dropping it passes it on, or leaves the queue.
pub struct Permit {
    permits: Arc<Permits>,
    ticket: Ticket,
    due: RunTime,
}

impl Permits {
    /// Waits for a permit, which is not recalled for `time`.
    pub async fn take(self: &Arc<Self>, time: Duration) -> Permit {
        let mut permit = poll_fn(|context| Poll::Ready(self.ask(time, handshakes_max(), context.waker()))).await;
        poll_fn(|_| if permit.is_granted() { Poll::Ready(()) } else { Poll::Pending }).await;
        make_room().await;
        permit.due = RunTime::now() + time;
        permit
    }

    fn ask(self: &Arc<Self>, time: Duration, most: usize, waker: &Waker) -> Permit {
        let (now, mut holders) = (RunTime::now(), lock(&self.0));
        holders.last_number += 1;
        let ticket = (now + OVERTAKING * time, holders.last_number);
        if holders.count < most {
            holders.count += 1;
        } else {
            holders.waiting.insert(ticket, waker.clone());
            if let Some((_, holder)) = holders.overdue.pop_first() {
                holder.wake();
            }
        }
        Permit { permits: self.clone(), ticket, due: now }
    }
}

impl Permit {
    fn is_granted(&self) -> bool {
        !lock(&self.permits.0).waiting.contains_key(&self.ticket)
    }

    /// The result of `work`, unless the permit is recalled first. Then the caller must drop it.
    pub async fn unless_recalled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Ready(value) => Poll::Ready(Some(value)),
            Poll::Pending if self.is_recalled(context) => Poll::Ready(None),
            Poll::Pending => Poll::Pending,
        })
        .await
    }

    fn is_recalled(&self, context: &Context) -> bool {
        if !has_passed(self.due) {
            return false;
        }
        let mut holders = lock(&self.permits.0);
        holders.overdue.insert(self.ticket, context.waker().clone());
        !holders.waiting.is_empty()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut holders = lock(&self.permits.0);
        holders.overdue.remove(&self.ticket);
        if holders.waiting.remove(&self.ticket).is_none() {
            match holders.waiting.pop_first() {
                Some((_, next)) => next.wake(),
                None => holders.count -= 1,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_is_recalled_only_for_a_waiter_and_goes_to_the_briefest() {
        let (permits, context) = (Arc::<Permits>::default(), Context::from_waker(Waker::noop()));
        let ask = |seconds| permits.ask(Duration::from_secs(seconds), 1, Waker::noop());
        let first = ask(0);
        assert!(first.is_granted() && !first.is_recalled(&context));
        let (slow, gone, quick) = (ask(100), ask(0), ask(1));
        drop(gone);
        assert!(first.is_recalled(&context) && !slow.is_granted() && !quick.is_granted());
        drop(first);
        assert!(quick.is_granted() && !slow.is_granted());
        drop(quick);
        assert!(slow.is_granted());
        drop(slow);
        assert!(ask(0).is_granted());
    }
}
