//! Every libfabric object behind `fi_fabric`. Each call converts its arguments and calls the endpoint layer.
//!
//! Endpoints that share a completion queue or a counter share one worker. The worker's face is a `CompletionTable`,
//! which turns outcomes into completions and counts. Completions wait in the completion table, so the session that
//! polls also reads them.
//!
//! Locks are taken in this order: a domain's deferred work or its set-up, an endpoint, a port, a worker's session, and
//! last an address vector, an event queue or a bell.
//!
//! # Safety
//! Unless it says more, an `unsafe fn` here has one contract: its pointers are what the man page of the libfabric call
//! asks for. Those that may be wrong by being null are checked. An object whose table led to a call is of that table's
//! type, and every object that a call names stays open until it returns.

pub mod abi;
mod av;
mod call;
mod chain;
mod completion_table;
mod counter;
mod cq;
mod deferred;
mod descriptor;
pub mod discovery;
mod domain;
mod endpoint;
mod eq;
mod events;
mod fabric;
mod object;
mod region;
mod report;
mod sets;
mod transfer;
mod wait;

pub use fabric::open_fabric;
