//! The events that wait in an event queue.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::ptr;

use crate::abi::fid_t;
use crate::endpoint::Offer;
use crate::report::Report;

/// The address of a `fid` whose context a failure's entry repeats.
#[derive(Clone, Copy)]
pub struct Subject(usize);

impl Subject {
    /// # Safety
    /// The `fid` is not freed while a queue holds a failure that names it.
    pub unsafe fn new(object: fid_t) -> Self {
        Self(object.expose_provenance())
    }

    pub fn address(self) -> usize {
        self.0
    }
}

pub enum Event {
    /// `FI_CONNECTED` or `FI_SHUTDOWN`, with the peer's data.
    Connection(u32, Vec<u8>),
    Request(Box<Offer>),
    /// What `fi_eq_write` was given.
    Written(u32, Vec<u8>),
    Failure(Subject, Report),
}

#[derive(Default)]
pub struct Events {
    /// By number, each with the address of the `fid` that it concerns.
    all: BTreeMap<u64, (usize, Event)>,
    by_object: BTreeSet<(usize, u64)>,
    failures: BTreeSet<u64>,
    pushed: u64,
    /// How many the last sweep left.
    kept: usize,
}

impl Events {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn push(&mut self, about: usize, event: Event) {
        // While the program stays away, clients may come and go. Sweeping only at twice the size keeps that linear.
        if self.all.len() >= (2 * self.kept).max(4) {
            let abandoned = |event: &Event| matches!(event, Event::Request(offer) if offer.is_abandoned());
            for (number, (about, _)) in self.all.extract_if(.., |_, (_, event)| abandoned(event)) {
                self.by_object.remove(&(about, number));
            }
            self.kept = self.all.len();
        }
        self.pushed += 1;
        if let Event::Failure(..) = event {
            self.failures.insert(self.pushed);
        }
        self.by_object.insert((about, self.pushed));
        self.all.insert(self.pushed, (about, event));
    }

    pub fn first(&mut self) -> Option<&mut (usize, Event)> {
        self.all.values_mut().next()
    }

    pub fn drop_first(&mut self) {
        if let Some(&number) = self.all.keys().next() {
            self.take(number);
        }
    }

    /// The oldest failure, with its `fid` and that one's context. Once the queue is unlocked, the object may close.
    pub fn take_failure(&mut self) -> Option<(fid_t, *mut c_void, Report)> {
        let number = *self.failures.first()?;
        let (_, Event::Failure(subject, _)) = self.all.get(&number)? else { return None };
        let object: fid_t = ptr::with_exposed_provenance_mut(subject.0);
        // SAFETY: the queue still holds the failure.
        let context = unsafe { (*object).context };
        match self.take(number)? {
            (_, Event::Failure(_, report)) => Some((object, context, report)),
            _ => None,
        }
    }

    pub fn take_all_about(&mut self, object: usize) -> Vec<(usize, Event)> {
        let numbers: Vec<_> = self.by_object.range((object, 0)..=(object, u64::MAX)).map(|it| it.1).collect();
        numbers.into_iter().filter_map(|number| self.take(number)).collect()
    }

    fn take(&mut self, number: u64) -> Option<(usize, Event)> {
        let (about, event) = self.all.remove(&number)?;
        self.by_object.remove(&(about, number));
        self.failures.remove(&number);
        self.kept = self.kept.min(self.all.len());
        Some((about, event))
    }
}
