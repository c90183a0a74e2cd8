//! The work that waits for counters, and the ways to find a piece of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::abi::*;

use crate::call::Errno;
use crate::completion_table::RouteId;
use crate::counter::Tally;
use crate::transfer::{Channel, Operation};

pub enum Task {
    /// The counter, if any, counts its end.
    Transfer(Box<(Channel, Operation)>, Option<Arc<Tally>>),
    /// A change to a counter.
    Count(Arc<Tally>, fn(&Tally, u64), u64),
}

pub struct Work {
    pub task: Task,
    /// The address of the `fi_deferred_work`. A triggered operation has none.
    pub request: Option<usize>,
}

impl Work {
    pub fn transfer(&self) -> Option<&(Channel, Operation)> {
        if let Task::Transfer(transfer, _) = &self.task { Some(transfer) } else { None }
    }

    pub fn start(self) {
        match self.task {
            Task::Transfer(transfer, counter) => transfer.1.fire(&transfer.0, counter),
            Task::Count(tally, change, value) => change(&tally, value),
        }
    }

    /// Ends a transfer with an error entry.
    pub fn cancel(self) {
        if let Task::Transfer(transfer, counter) = self.task {
            transfer.1.fail(&transfer.0, Errno(FI_ECANCELED));
            counter.inspect(|counter| counter.record(false));
        }
    }

    fn names(&self) -> impl Iterator<Item = Name> {
        let transfer = self.transfer().map(|(on, it)| Name::transfer(on, self.request.is_none().then(|| it.context())));
        self.request.map(Name::Request).into_iter().chain(transfer)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Request(usize),
    /// A worker, an endpoint of it, and the context if the operation is a triggered one.
    Transfer(u64, RouteId, Option<usize>),
}

impl Name {
    pub fn transfer(channel: &Channel, context: Option<usize>) -> Self {
        Self::Transfer(channel.owner.id, channel.route, context)
    }
}

/// The work of one kind that waits for one counter.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    /// The address of the counter's tally.
    pub counter: usize,
    /// Deferred work counts errors too, and triggered operations do not.
    pub deferred: bool,
}

/// Work is in order of line, threshold and age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(Line, u64, u64);

#[derive(Default)]
pub struct Agenda {
    work: BTreeMap<Position, Work>,
    /// By name and age.
    names: BTreeMap<(Name, u64), Position>,
    queued: u64,
}

impl Agenda {
    pub fn add(&mut self, line: Line, threshold: u64, work: Work) {
        self.queued += 1;
        let position = Position(line, threshold, self.queued);
        self.names.extend(work.names().map(|name| ((name, self.queued), position)));
        self.work.insert(position, work);
    }

    pub fn take(&mut self, position: Position) -> Work {
        let work = self.work.remove(&position).expect("a position is that of work that waits");
        work.names().for_each(|name| _ = self.names.remove(&(name, position.2)));
        work
    }

    /// The first in a line, unless its threshold is above `reached`.
    pub fn first(&self, line: Line, reached: u64) -> Option<Position> {
        self.work.range(Position(line, 0, 0)..=Position(line, reached, u64::MAX)).next().map(|(&at, _)| at)
    }

    /// The oldest with the lowest name from `first` to `last`.
    pub fn named(&self, first: Name, last: Name) -> Option<Position> {
        self.names.range((first, 0)..=(last, u64::MAX)).next().map(|(_, &at)| at)
    }

    pub fn select(&self, wanted: impl Fn(&Work) -> bool) -> Vec<Position> {
        self.work.iter().filter(|(_, work)| wanted(work)).map(|(&at, _)| at).collect()
    }
}
