//! Checks every interleaving of entries: one is inside at a time, and each sees what the last one did.

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::thread;

use super::{Entry, Gate};

/// Loom fails the model if two accesses to the cell are not ordered.
type Counter = UnsafeCell<u32>;

fn count(mut entry: Entry<Counter>, watched: bool) -> u32 {
    // SAFETY: loom checks that the access is exclusive, and the entry is not used after it leaves.
    unsafe {
        let before = entry.with_mut(|count| count.replace(*count + 1));
        entry.leave(watched);
        before
    }
}

fn call(gate: &Gate<Counter>) {
    count(gate.enter().unwrap(), false);
}

fn visit(gate: &Gate<Counter>) {
    count(gate.visit(Duration::from_secs(3600)).unwrap(), false);
}

/// Has the favourite enter twice while `other` enters once.
fn check(serial: bool, other: fn(&Gate<Counter>)) {
    for watched in [false, true] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            // SAFETY: on a serial gate, the other thread only visits.
            let gate = Arc::new(unsafe { Gate::new(Counter::new(0), serial) });
            call(&gate);
            let entry = gate.enter().unwrap();
            assert_eq!(entry.is_locked(), !selvedge_base::system::barrier::works(), "the pass was not earned");
            count(entry, false);

            let shared = gate.clone();
            let other = thread::spawn(move || other(&shared));
            count(gate.enter().unwrap(), watched);
            call(&gate);
            other.join().unwrap();
            assert_eq!(count(gate.enter().unwrap(), false), 5);
        });
    }
}

#[test]
fn another_caller_excludes_the_favourite() {
    check(false, call);
}

#[test]
fn a_new_favourite_excludes_the_old_one() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(|| {
        // SAFETY: it is not serial.
        let gate = Arc::new(unsafe { Gate::new(Counter::new(0), false) });
        call(&gate);
        let shared = gate.clone();
        let other = thread::spawn(move || (0..2).for_each(|_| call(&shared)));
        call(&gate);
        other.join().unwrap();
        assert_eq!(count(gate.enter().unwrap(), false), 4);
    });
}

#[test]
fn the_pass_goes_to_the_thread_that_took_over() {
    loom::model(|| {
        // SAFETY: it is not serial.
        let gate = Arc::new(unsafe { Gate::new(Counter::new(0), false) });
        call(&gate);
        let other = thread::spawn(move || {
            call(&gate);
            gate.pass().is_some()
        });
        assert_eq!(other.join().unwrap(), selvedge_base::system::barrier::works());
    });
}

#[test]
fn a_visitor_excludes_the_favourite() {
    check(false, visit);
}

#[test]
fn a_visitor_excludes_serial_callers() {
    check(true, visit);
}
