//! Ends the process when a peer is lost, if `SELVEDGE_LOST_PEER` says so.

use std::time::Duration;

use selvedge_base::error::Error;
use selvedge_transport::service::{Service, Task, sleep};
use selvedge_wire::Address;

/// `EX_UNAVAILABLE`.
const STATUS: i32 = 69;
/// When a process dies, its launcher knows more than we do, and the program may be about to close anyway.
const GRACE: Duration = Duration::from_secs(1);

/// The process ends soon, unless this is dropped first.
pub struct Doom {
    _task: Task,
}

/// Ends the process, now or after a grace, unless `error` is the peer's own word.
pub fn exit_for(peer: Address, error: Error) -> Option<Doom> {
    let exit = move || -> ! {
        selvedge_base::settings::print_line(&format!("ending the process, since peer {peer:?} is lost: {error}"));
        // SAFETY: it has no conditions. Exit handlers would wait for the worker that we are inside.
        unsafe { libc::_exit(STATUS) }
    };
    match (error, Service::get()) {
        (Error::Cancelled | Error::PeerClosed | Error::Rejected, _) => None,
        (Error::PeerDied | Error::NobodyListens | Error::PeerReplaced, Ok(service)) => Some(Doom {
            _task: service.spawn(async move {
                sleep(GRACE).await;
                exit()
            }),
        }),
        _ => exit(),
    }
}
