//! UCX's `libucp.so.0` on Selvedge's engine. `docs/ucp.md` says what each function does here.
//!
//! A worker has two halves. The engine's half is reached through a session, perhaps by the service thread, and only
//! records what ended ([`progress::Outcomes`]). The other half ([`worker::Worker`]) belongs to the caller: requests,
//! endpoints, handlers. Callbacks run there, with no session open and no `RefCell` borrowed, so they may call back in.
//!
//! The comment "the caller's buffer" on an unsafe block means: `ucp.h` has the caller keep that memory valid until
//! the operation completes, and the operation is all that uses it.

#[macro_use]
mod export;
mod abi;

mod active;
mod atomic;
mod compat;
mod config;
mod connect;
mod context;
mod datatype;
mod device;
mod endpoint;
mod estimate;
mod fault;
mod flush;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod generic;
mod handle;
mod listener;
mod memory;
mod operation;
mod packed;
mod peer;
mod place;
mod print;
mod progress;
mod request;
mod rkey;
mod rma;
mod stream;
mod tag;
mod ucs;
mod wakeup;
mod worker;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = selvedge_base::system::strict::check_at_exit;
