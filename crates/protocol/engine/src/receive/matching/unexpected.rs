//! The messages that wait for a receive.

use crate::collections::slab::{List, Slab};
use crate::ids::UnexpectedId;
use crate::receive::matching::chains::Chains;
use crate::receive::matching::{Filter, Mask, SHORT, Unexpected};

/// Each mask needs a table of its own. MPI uses four: with and without a source, and with and without a tag.
const TABLES: usize = 6;

#[derive(Default)]
pub struct UnexpectedQueue {
    pub order: List<UnexpectedId>,
    /// The one used last comes first.
    tables: Vec<(Mask, Chains<UnexpectedId>)>,
}

impl UnexpectedQueue {
    /// The oldest message that the filter takes.
    #[inline(always)]
    pub fn find(
        &mut self,
        messages: &Slab<UnexpectedId, Unexpected>,
        seed: u64,
        filter: Filter,
    ) -> Option<UnexpectedId> {
        let oldest = &messages.get(self.order.first)?.summary;
        if filter.matches(oldest.link, oldest.tag) {
            Some(self.order.first)
        } else {
            self.search(messages, seed, &{ filter })
        }
    }

    #[inline(never)]
    fn search(
        &mut self,
        messages: &Slab<UnexpectedId, Unexpected>,
        seed: u64,
        filter: &Filter,
    ) -> Option<UnexpectedId> {
        let takes = |message: &Unexpected| filter.matches(message.summary.link, message.summary.tag);
        if self.order.len <= SHORT {
            return messages.walk(self.order).find(|(_, message)| takes(message)).map(|(index, _)| index);
        }
        let mask = filter.mask();
        match self.tables.iter().position(|(known, _)| *known == mask) {
            Some(at) => self.tables[..=at].rotate_right(1),
            None => {
                self.tables.truncate(TABLES - 1);
                self.tables.insert(0, (mask, Chains::default()));
            }
        }
        // Peers choose these tags, and must not be able to make them collide.
        let key = |link, tag| mask.key(link, tag ^ seed);
        let chains = &mut self.tables[0].1;
        if let Some(index) = chains.find(key(filter.from, filter.tag), |index| takes(&messages[index])) {
            return Some(index);
        }
        loop {
            let index = messages.after(&self.order, chains.frontier);
            let message = messages.get(index)?;
            if takes(message) {
                return Some(index);
            }
            chains.advance(index, key(message.summary.link, message.summary.tag));
        }
    }

    /// Takes a message out of matching. It stays in the slab.
    #[inline(always)]
    pub fn unlink(&mut self, messages: &mut Slab<UnexpectedId, Unexpected>, index: UnexpectedId) {
        for (_, chains) in &mut self.tables {
            chains.remove(index, messages.before(index));
        }
        messages.unlink(&mut self.order, index);
    }
}
