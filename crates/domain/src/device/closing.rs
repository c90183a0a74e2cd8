//! Closes mappings on a thread of their own.
//!
//! CUDA closes one only when every kernel of the context has ended. A kernel may be waiting for a peer that has died, or
//! for one that waits for us, so progress must go on without that.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use selvedge_base::system::{PerProcess, lock, spawn_without_signals};

/// On an idle device a close ends well within this, and so does not race with the program's reset or exit.
const PATIENCE: Duration = Duration::from_secs(1);

type Close = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Closer {
    queue: Mutex<Queue>,
    finished: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: Vec<Close>,
    has_thread: bool,
}

static CLOSER: PerProcess<Closer> = PerProcess::new();

/// Has `close` run. It is waited for briefly, unless an earlier one is still held up.
pub(super) fn start(close: impl FnOnce() + Send + 'static) {
    let closer = CLOSER.get();
    let mut queue = lock(&closer.queue);
    queue.waiting.push(Box::new(close));
    if !queue.has_thread {
        // If no thread can be had, the next call tries again.
        queue.has_thread = spawn_without_signals("selvedge-unmap", || closer.run()).is_ok();
        drop(closer.finished.wait_timeout_while(queue, PATIENCE, |queue| queue.has_thread));
    }
}

impl Closer {
    fn run(&self) {
        let mut queue = lock(&self.queue);
        while let Some(close) = queue.waiting.pop() {
            drop(queue);
            close();
            queue = lock(&self.queue);
        }
        queue.has_thread = false;
        self.finished.notify_all();
    }
}
