//! The lines that are printed although nobody asked for a log: faults, and falls to slower paths.

use std::fmt::Arguments;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::system::{PerProcess, lock};
use tracing::subscriber::NoSubscriber;

/// Beyond this many kinds, all others count as the last.
const KINDS_MAX: usize = 64;

static SILENCED: AtomicBool = AtomicBool::new(false);
static KINDS: PerProcess<Mutex<Vec<Kind>>> = PerProcess::new();

/// Faults whose lines differ only in numbers, such as addresses.
struct Kind {
    words: String,
    /// The latest of them, and how many have not been printed or counted.
    latest: String,
    unprinted: u64,
}

/// Tells of a fault, with arguments as for `format!`. The text names the peer, if there is one, and the cause.
///
/// With a log it is a warning. Without one, the first of each kind is printed, and the others are counted.
#[macro_export]
macro_rules! fault {
    ($($arguments:tt)*) => { $crate::settings::report_fault(format_args!($($arguments)*)) };
}

#[doc(hidden)]
#[cold]
pub fn report_fault(text: Arguments) {
    if !tracing::dispatcher::get_default(|log| log.is::<NoSubscriber>()) {
        return tracing::warn!("{text}");
    } else if SILENCED.load(Relaxed) {
        return;
    }
    let text = text.to_string();
    let words = text.split(' ').filter(|word| !word.contains(|it: char| it.is_ascii_digit())).collect();
    let mut kinds = lock(KINDS.get());
    match kinds.iter().position(|kind| kind.words == words).or((kinds.len() == KINDS_MAX).then_some(KINDS_MAX - 1)) {
        Some(at) => (kinds[at].latest, kinds[at].unprinted) = (text, kinds[at].unprinted + 1),
        None => {
            print_line(&text);
            kinds.push(Kind { words, latest: String::new(), unprinted: 0 });
        }
    }
}

/// Says how many faults of each kind have not been printed since the last call.
pub fn count_faults() {
    for kind in lock(KINDS.get()).iter_mut().filter(|kind| kind.unprinted > 0) {
        print_line(&format!("{} more like: {}", std::mem::take(&mut kind.unprinted), kind.latest));
    }
}

pub(crate) fn silence() {
    SILENCED.store(true, Relaxed);
}

/// Writes one line to standard error, with the host and the process.
pub fn print_line(text: &str) {
    let host = rustix::system::uname();
    crate::system::files::say(&format!(
        "selvedge[{}:{}] {text}\n",
        host.nodename().to_string_lossy(),
        std::process::id()
    ));
}
