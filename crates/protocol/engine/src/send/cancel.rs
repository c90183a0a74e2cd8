//! Cancels queued operations by the names that their face gives them.

use std::collections::{HashMap, VecDeque};

use selvedge_base::error::Error;
use selvedge_wire::PortId;

use crate::ids::OperationId;
use crate::send::operation::{Operation, Stage};
use crate::{Engine, Face};

/// It exists only from a cancellation until most of its entries have ended, so posting usually pays nothing.
/// An entry has its operation's sequence, since the slot may have another by now.
#[derive(Default)]
pub struct CancelIndex {
    operations: HashMap<(PortId, u64), VecDeque<(OperationId, u64)>>,
    added: usize,
    /// How many it began with.
    first: usize,
}

impl<F: Face> Engine<F> {
    fn add_name(&self, by_name: &mut CancelIndex, id: OperationId, token: &F::Token) {
        let Operation { link, sequence, .. } = &self.sender.operations[id];
        by_name.operations.entry((self.peers[*link].port(), F::name_of(token))).or_default().push_back((id, *sequence));
        by_name.added += 1;
    }

    /// Keeps the index, which exists, up to date with an operation that is new, or that another has just joined.
    #[cold]
    pub(super) fn note_name(&mut self, id: OperationId) {
        // Once as many have been added as it began with, making it afresh costs no more than they did.
        if let Some(mut by_name) = self.sender.cancel_index.take().filter(|by_name| by_name.added <= 2 * by_name.first)
        {
            self.sender.operations[id].tokens().next_back().inspect(|token| self.add_name(&mut by_name, id, token));
            self.sender.cancel_index = Some(by_name);
        }
    }

    /// Cancels a port's oldest operation that [`Face::name_of`] gives this name, unless some of it has left.
    pub fn cancel_queued(&mut self, port: PortId, name: u64) -> bool {
        let mut by_name = self.sender.cancel_index.take().unwrap_or_else(|| {
            let (mut by_name, mut queued) =
                (Box::<CancelIndex>::default(), self.sender.operations.select(is_cancellable));
            queued.sort_unstable_by_key(|&id| self.sender.operations[id].sequence);
            for id in queued {
                for token in self.sender.operations[id].tokens() {
                    self.add_name(&mut by_name, id, token);
                }
            }
            by_name.first = self.sender.operations.capacity().max(by_name.added);
            by_name
        });
        let find = |(id, sequence): (OperationId, u64)| {
            let operation =
                self.sender.operations.get(id).filter(|it| it.sequence == sequence && is_cancellable(it))?;
            Some((id, operation.tokens().position(|token| F::name_of(token) == name)?))
        };
        let named = by_name.operations.get_mut(&(port, name));
        let oldest = named.and_then(|named| std::iter::from_fn(|| named.pop_front()).find_map(find));
        self.sender.cancel_index = Some(by_name);
        match oldest {
            Some((id, index)) if self.sender.operations[id].joined() > 0 => self.cancel_joined(id, index),
            Some((id, _)) => self.abort(id, false, Error::Cancelled),
            None => return false,
        }
        true
    }
}

fn is_cancellable<T>(operation: &Operation<T>) -> bool {
    operation.stage() == Stage::Queued && operation.lending.exposed().is_none() && operation.route.is_open()
}
