//! The messages that wait for a receive.

use selvedge_wire::LinkId;

use crate::collections::slab::{List, Slab};
use crate::ids::UnexpectedId;
use crate::receive::matching::chains::Chains;
use crate::receive::matching::entries::{Filter, Mask, SHORT, Summary, Unexpected};

/// Each mask needs a table of its own. MPI uses four: with and without a source, and with and without a tag.
const TABLES: usize = 6;

#[derive(Default)]
pub struct UnexpectedQueue {
    pub order: List<UnexpectedId>,
    /// The one used last comes first.
    tables: Vec<(Mask, Chains<UnexpectedId>)>,
}

/// Peers choose these tags, and must not be able to make them collide.
#[inline(always)]
fn key(mask: Mask, seed: u64, link: LinkId, tag: u64) -> u64 {
    mask.key(link, tag ^ seed)
}

#[inline(always)]
fn takes(messages: &Slab<UnexpectedId, Unexpected>, filter: Filter) -> impl Fn(UnexpectedId) -> bool + Copy {
    #[inline(always)]
    move |index| messages.get(index).is_some_and(|it| filter.matches(it.summary.link, it.summary.tag))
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
            return Some(self.order.first);
        }
        if let Some((mask, chains)) = self.tables.first()
            && *mask == filter.mask()
            && let Some(index) = chains.find(key(*mask, seed, filter.from, filter.tag), takes(messages, filter))
        {
            return Some(index);
        }
        self.search(messages, seed, &{ filter })
    }

    #[inline(never)]
    fn search(
        &mut self,
        messages: &Slab<UnexpectedId, Unexpected>,
        seed: u64,
        filter: &Filter,
    ) -> Option<UnexpectedId> {
        let takes = takes(messages, *filter);
        if self.order.len <= SHORT {
            return messages.walk(self.order).map(|(index, _)| index).find(|&index| takes(index));
        }
        let mask = filter.mask();
        match self.tables.iter().position(|(known, _)| *known == mask) {
            Some(at) => self.tables[..=at].rotate_right(1),
            None => {
                self.tables.truncate(TABLES - 1);
                self.tables.insert(0, (mask, Chains::default()));
            }
        }
        let chains = &mut self.tables[0].1;
        if let Some(index) = chains.find(key(mask, seed, filter.from, filter.tag), takes) {
            return Some(index);
        }
        chains.fit(self.order.len);
        'again: loop {
            let rest = List { first: messages.after(&self.order, chains.frontier), ..self.order };
            for (index, Unexpected { summary: Summary { link, tag, .. }, .. }) in messages.walk(rest) {
                if filter.matches(*link, *tag) {
                    return Some(index);
                } else if !chains.advance(index, key(mask, seed, *link, *tag)) {
                    continue 'again;
                }
            }
            return None;
        }
    }

    /// As [`Slab::forget_from`].
    #[inline(always)]
    pub fn forget<R>(
        &mut self,
        messages: &mut Slab<UnexpectedId, Unexpected>,
        index: UnexpectedId,
        consume: impl FnOnce(&mut Unexpected) -> Option<R>,
    ) -> Option<R> {
        let (result, before) = messages.forget_from(&mut self.order, index, consume)?;
        for (_, chains) in &mut self.tables {
            chains.remove(index, before);
        }
        Some(result)
    }

    /// Takes a message out of matching. It stays in the slab.
    #[inline]
    pub fn unlink(&mut self, messages: &mut Slab<UnexpectedId, Unexpected>, index: UnexpectedId) {
        for (_, chains) in &mut self.tables {
            chains.remove(index, messages.before(index));
        }
        messages.unlink(&mut self.order, index);
    }
}
