//! Triggered operations and deferred work (`fi_trigger(3)`). A request is decoded when it is queued, so its structs
//! need not last, and its buffers are not touched until it starts.

mod agenda;
mod scheduler;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use crate::abi::*;
use selvedge_worker::Class;

pub use scheduler::Scheduler;

use crate::call::*;
use crate::counter::{Counter, Tally};
use crate::domain::Domain;
use crate::endpoint::Handle;
use crate::object::*;
use crate::transfer::{self, Channel, Operation};
use agenda::{Task, Work};

/// # Safety
/// As [`AnyObject::new`].
unsafe fn counter_in<'a>(domain: &Arc<Domain>, counter: *mut fid_cntr) -> Result<&'a Counter> {
    // SAFETY: the caller's promise.
    let counter = unsafe { expect::<Counter>(counter) }?;
    domain.check_same(&counter.domain).map(|()| counter.as_ref())
}

/// # Safety
/// `counter` is null or an open object.
unsafe fn queue(domain: &Arc<Domain>, counter: *mut fid_cntr, threshold: u64, work: Work) -> Result {
    if domain.is_serial() {
        return refuse(FI_ENOSYS, "triggers need a domain that was opened with FI_TRIGGER");
    }
    // SAFETY: the caller's promise.
    let counter = unsafe { counter_in(domain, counter) }?;
    domain.scheduler.queue(&counter.tally, threshold, work)
}

/// Queues an operation that has `FI_TRIGGER`. Its context says what it waits for.
///
/// # Safety
/// The operation's context is null or an `fi_triggered_context`, whose counter is null or open.
pub unsafe fn queue_triggered(domain: &Arc<Domain>, channel: &Channel, mut operation: Operation) -> Result {
    // SAFETY: the caller's promise.
    let context = unsafe { required(ptr::with_exposed_provenance::<fi_triggered_context>(operation.context())) }?;
    if context.event_type != FI_TRIGGER_THRESHOLD {
        return refuse(FI_ENOSYS, "only thresholds trigger operations");
    }
    if let Operation::Transmit(transmit) = &mut operation {
        transmit.keep_injected()?;
    }
    let work = Work { task: Task::Transfer(Box::new((channel.clone(), operation)), None), request: None };
    // SAFETY: the counter is null or open.
    unsafe { queue(domain, context.threshold.cntr, context.threshold.threshold as u64, work) }
}

/// A deferred message and its flags.
///
/// # Safety
/// `op` is an `fi_op_msg` for a plain message, and an `fi_op_tagged` for a tagged one.
unsafe fn read_message(class: Class, op: *const c_void) -> (fi_msg_tagged, u64) {
    match class {
        Class::Plain => {
            // SAFETY: the caller's promise.
            let op = unsafe { &*op.cast::<fi_op_msg>() };
            (transfer::as_tagged(&op.msg), op.flags)
        }
        Class::Tagged => {
            // SAFETY: the caller's promise.
            let op = unsafe { &*op.cast::<fi_op_tagged>() };
            (op.msg, op.flags)
        }
    }
}

/// # Safety
/// `kind` is that of a transfer, and `op` is null or its description, whose buffers last until it ends.
unsafe fn decode_transfer(domain: &Arc<Domain>, kind: u32, op: *mut c_void) -> Result<(Channel, Operation)> {
    // SAFETY: each description of a transfer starts with its endpoint, which is null or open.
    let endpoint = &unsafe { expect::<Handle>(*required(op.cast())?) }?.endpoint;
    domain.check_same(&endpoint.domain)?;
    let channel = endpoint.channel()?;
    let class = if matches!(kind, FI_OP_RECV | FI_OP_SEND) { Class::Plain } else { Class::Tagged };
    let mut transmit = match kind {
        FI_OP_RECV | FI_OP_TRECV => {
            // SAFETY: the kind says that `op` describes a message of this class.
            let (message, flags) = unsafe { read_message(class, op) };
            if flags & (FI_PEEK | FI_CLAIM) != 0 {
                return refuse(FI_ENOSYS, "a peek or a claim cannot be deferred");
            }
            // SAFETY: the message's buffers last until it ends.
            let mut receive = unsafe { transfer::decode_receive(endpoint, class, &message, flags) }?;
            receive.heard = flags & FI_COMPLETION != 0;
            return Ok((channel.clone(), Operation::Receive(receive)));
        }
        // SAFETY: the kind says what `op` is, and its buffers last until it ends.
        FI_OP_SEND | FI_OP_TSEND => unsafe {
            let (message, flags) = read_message(class, op);
            transfer::decode_send(channel, class, &message, flags)?
        },
        // SAFETY: as above.
        FI_OP_READ | FI_OP_WRITE => unsafe {
            let op = &*op.cast::<fi_op_rma>();
            transfer::decode_rma(channel, if kind == FI_OP_READ { FI_READ } else { FI_WRITE }, &op.msg, op.flags)?
        },
        // SAFETY: as above.
        FI_OP_ATOMIC => unsafe {
            let op = &*op.cast::<fi_op_atomic>();
            transfer::decode_atomic(channel, &op.msg, None, None, op.flags)?
        },
        // SAFETY: as above.
        FI_OP_FETCH_ATOMIC => unsafe {
            let op = &*op.cast::<fi_op_fetch_atomic>();
            transfer::decode_atomic(channel, &op.msg, Some(op.fetch), None, op.flags)?
        },
        // SAFETY: as above, and only `FI_OP_COMPARE_ATOMIC` is left.
        _ => unsafe {
            let op = &*op.cast::<fi_op_compare_atomic>();
            transfer::decode_atomic(channel, &op.msg, Some(op.fetch), Some(op.compare), op.flags)?
        },
    };
    transmit.counted = transmit.flags & FI_COMPLETION != 0;
    Ok((channel.clone(), Operation::Transmit(transmit)))
}

/// `FI_QUEUE_WORK`.
pub unsafe fn queue_work(domain: &Arc<Domain>, request: *const fi_deferred_work) -> Result {
    // SAFETY: the request is null or valid.
    let fi_deferred_work { threshold, triggering_cntr, completion_cntr, op_type, op, .. } =
        *unsafe { required(request) }?;
    // SAFETY: the counter is open.
    let counted = (!completion_cntr.is_null()).then(|| unsafe { counter_in(domain, completion_cntr) }).transpose()?;
    let task = match op_type {
        FI_OP_RECV..=FI_OP_COMPARE_ATOMIC => {
            // SAFETY: `op_type` says what `op` is, and a request's buffers last until it ends.
            let transfer = unsafe { decode_transfer(domain, op_type, op) }?;
            Task::Transfer(Box::new(transfer), counted.map(Counter::attach_all))
        }
        FI_OP_CNTR_SET | FI_OP_CNTR_ADD if counted.is_none() => {
            // SAFETY: `op_type` says what `op` is.
            let op = unsafe { required(op.cast::<fi_op_cntr>()) }?;
            let change = if op_type == FI_OP_CNTR_SET { Tally::set } else { Tally::add };
            // SAFETY: the counter is null or open.
            Task::Count(unsafe { counter_in(domain, op.cntr) }?.attach_all(), change, op.value)
        }
        FI_OP_CNTR_SET | FI_OP_CNTR_ADD => return refuse(FI_EINVAL, "a change to a counter has no completion counter"),
        _ => return refuse(FI_ENOSYS, "the type of deferred work is unknown"),
    };
    // SAFETY: the counter is null or open.
    unsafe { queue(domain, triggering_cntr, threshold, Work { task, request: Some(request.addr()) }) }
}

/// `FI_CANCEL_WORK`.
pub fn cancel_work(domain: &Domain, request: *const fi_deferred_work) -> Result {
    if domain.scheduler.cancel_request(request.addr()) { Ok(()) } else { Err(Errno(FI_ENOENT)) }
}

/// `FI_FLUSH_WORK`. The argument is null, or a request whose triggering counter picks the work.
pub unsafe fn flush_work(domain: &Arc<Domain>, request: *const fi_deferred_work) -> Result {
    // SAFETY: the request is null or valid.
    let counter =
        unsafe { request.as_ref() }.map(|request| request.triggering_cntr).filter(|counter| !counter.is_null());
    // SAFETY: the counter is open.
    let counter = counter.map(|counter| unsafe { counter_in(domain, counter) }).transpose()?;
    domain.scheduler.flush(counter.map(|counter| &counter.tally));
    Ok(())
}
