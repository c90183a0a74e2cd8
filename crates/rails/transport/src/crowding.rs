//! Keeps a process within its share of descriptors, by having its workers park rails.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use selvedge_base::system::process::descriptor_use;
use selvedge_base::system::{Singleton, lock, push_weak};

use crate::service::{sleep, within};

/// If nothing can be parked for this long, a handshake goes beyond the share, and does not hang.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(2);
/// What one handshake may hold beside its socket and its memory's file.
const MARGIN: usize = 4;

/// How one worker is asked to park rails.
pub(crate) struct Crowding {
    /// Whether it has a rail that it could park, and whether descriptors are so short that it should.
    has_rails: AtomicBool,
    crowded: AtomicBool,
    alert: Box<dyn Fn() + Send + Sync>,
    _workers: Arc<Workers>,
}

impl Crowding {
    /// Adds a worker for as long as it keeps the result. `alert` makes it look at that soon.
    pub fn join(alert: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        let workers = Workers::get();
        let crowding = Arc::new(Self {
            has_rails: false.into(),
            crowded: false.into(),
            alert: Box::new(alert),
            _workers: workers.clone(),
        });
        push_weak(&mut lock(&workers.0), Arc::downgrade(&crowding));
        crowding
    }

    fn has_rails(&self) -> bool {
        self.has_rails.load(Relaxed)
    }

    pub fn set_has_rails(&self, has_rails: bool) {
        self.has_rails.store(has_rails, Relaxed);
    }

    /// Whether descriptors are short, so that the worker should park rails.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    pub fn set_crowded(&self, crowded: bool) {
        self.crowded.store(crowded, Relaxed);
    }
}

/// The workers of this process.
#[derive(Default)]
struct Workers(Mutex<Vec<Weak<Crowding>>>);

impl Workers {
    fn get() -> Arc<Self> {
        static WORKERS: Singleton<Workers> = Singleton::new();
        let Ok(workers) = WORKERS.get_or_make(|| Ok::<_, Infallible>(Self::default()));
        workers
    }

    /// Says whether any has a rail.
    fn ask_to_park(&self) -> bool {
        let all: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).filter(|it| it.has_rails()).collect();
        for worker in &all {
            worker.set_crowded(true);
            (worker.alert)();
        }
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
