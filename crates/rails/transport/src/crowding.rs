//! Keeps a process within its share of descriptors, by having its workers park rails.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use selvedge_base::system::process::descriptor_use;
use selvedge_base::system::{Singleton, lock, push_weak};

use crate::Mailbox;
use crate::service::{sleep, within};

/// If nothing can be parked for this long, a handshake goes beyond the share, and does not hang.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(2);
/// What one handshake may hold beside its socket and its memory's file.
const MARGIN: usize = 4;

/// The workers of this process.
#[derive(Default)]
pub(crate) struct Workers(Mutex<Vec<Weak<Mailbox>>>);

impl Workers {
    fn get() -> Arc<Self> {
        static WORKERS: Singleton<Workers> = Singleton::new();
        let Ok(workers) = WORKERS.get_or_make(|| Ok::<_, Infallible>(Self::default()));
        workers
    }

    /// Adds a worker, which must keep the result.
    pub fn join(mailbox: &Arc<Mailbox>) -> Arc<Self> {
        let workers = Self::get();
        push_weak(&mut lock(&workers.0), Arc::downgrade(mailbox));
        workers
    }

    /// Says whether any has a rail.
    fn ask_to_park(&self) -> bool {
        let all: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).filter(|it| it.has_rails()).collect();
        all.iter().for_each(|mailbox| mailbox.ask_to_park());
        !all.is_empty()
    }
}

/// How many handshakes may dial at once, and how many may accept.
pub(crate) fn handshakes_max() -> usize {
    (descriptor_use().allowed / 8).clamp(2, 256)
}

/// How many descriptors must go for every handshake to have its socket.
pub(crate) fn excess() -> usize {
    let descriptors = descriptor_use();
    (descriptors.held + 2 * handshakes_max() + MARGIN).saturating_sub(descriptors.allowed)
}

/// How many sockets that are merely useful may be opened, and still leave half of the share for others.
pub(crate) fn spare() -> usize {
    let descriptors = descriptor_use();
    (descriptors.allowed / 2).saturating_sub(descriptors.held)
}

/// Waits until a handshake may open its socket.
pub(crate) async fn make_room() {
    let wait = async {
        while excess() > 0 && Workers::get().ask_to_park() && excess() > handshakes_max() {
            sleep(PAUSE).await;
        }
    };
    within(PATIENCE, wait).await;
}
