//! The receives that wait for a message.

use std::ops::ControlFlow;

use selvedge_wire::LinkId;

use crate::collections::slab::{List, Slab};
use crate::ids::PostedId;
use crate::receive::matching::chains::Chains;
use crate::receive::matching::entries::{Mask, Receive, SHORT};

#[derive(Default)]
pub struct PostedQueue {
    pub order: List<PostedId>,
    chains: Chains<PostedId>,
    /// The masks of the hashed receives, each with their number. A lone one is not kept up to date, and may be stale.
    masks: Vec<(Mask, u32)>,
}

impl PostedQueue {
    /// Whether the oldest receive may be taken off the list with no more ado.
    #[inline(always)]
    pub fn is_unhashed(&self) -> bool {
        self.chains.len == 0
    }

    /// The oldest receive that takes the message.
    #[inline(always)]
    pub fn find<T>(&mut self, receives: &Slab<PostedId, Receive<T>>, link: LinkId, tag: u64) -> Option<PostedId> {
        if self.chains.len == 0 && receives.get(self.order.first)?.filter.matches(link, tag) {
            return Some(self.order.first);
        }
        if let [(mask, _)] = self.masks[..]
            && let Some(index) =
                self.chains.find(mask.key(link, tag), |index| receives[index].filter.matches(link, tag))
        {
            return Some(index);
        }
        self.search(receives, link, tag)
    }

    #[inline(never)]
    fn search<T>(&mut self, receives: &Slab<PostedId, Receive<T>>, link: LinkId, tag: u64) -> Option<PostedId> {
        if self.order.len <= SHORT {
            return receives.walk(self.order).find(|(_, it)| it.filter.matches(link, tag)).map(|(index, _)| index);
        }
        let mut best = None;
        for (mask, _) in &self.masks {
            let found = self.chains.find(mask.key(link, tag), |index| receives[index].filter.matches(link, tag));
            if found.is_some_and(|new| best.is_none_or(|old| receives[new].sequence < receives[old].sequence)) {
                best = found;
            }
        }
        if best.is_some() {
            return best;
        }
        self.chains.fit(self.order.len);
        loop {
            // A table that has started again counts its masks again.
            if self.chains.len == 0 {
                self.masks.clear();
            }
            if let ControlFlow::Break(found) = self.hash_until(receives, link, tag) {
                return found;
            }
        }
    }

    /// Hashes the receives beyond the frontier, as far as one that takes the message, unless the table starts again.
    #[inline(always)]
    fn hash_until<T>(
        &mut self,
        receives: &Slab<PostedId, Receive<T>>,
        link: LinkId,
        tag: u64,
    ) -> ControlFlow<Option<PostedId>> {
        let rest = List { first: receives.after(&self.order, self.chains.frontier), ..self.order };
        for (index, Receive { filter, .. }) in receives.walk(rest) {
            if filter.matches(link, tag) {
                return ControlFlow::Break(Some(index));
            }
            let mask = filter.mask();
            if !matches!(self.masks[..], [(only, _)] if only == mask) {
                self.count_mask(mask);
            }
            if !self.chains.advance(index, mask.key(filter.from, filter.tag)) {
                return ControlFlow::Continue(());
            }
        }
        ControlFlow::Break(None)
    }

    #[cold]
    fn count_mask(&mut self, mask: Mask) {
        if let [(_, count)] = &mut self.masks[..] {
            *count = self.chains.len as u32;
        }
        match self.masks.iter_mut().find(|(known, _)| *known == mask) {
            Some((_, count)) => *count += 1,
            None => self.masks.push((mask, 1)),
        }
    }

    #[cold]
    fn uncount_mask(&mut self, mask: Mask) {
        let at = self.masks.iter().position(|(known, _)| *known == mask).expect("a hashed receive has its mask");
        self.masks[at].1 -= 1;
        if self.masks[at].1 == 0 {
            self.masks.swap_remove(at);
        }
    }

    #[inline(always)]
    pub fn remove<T>(&mut self, receives: &mut Slab<PostedId, Receive<T>>, index: PostedId) -> Receive<T> {
        let (receive, before) = receives.extract(&mut self.order, index);
        if self.chains.len > 0 && self.chains.remove(index, before) && self.masks.len() > 1 {
            self.uncount_mask(receive.filter.mask());
        }
        receive
    }

    /// Forgets the hashes, because filters have changed.
    pub fn rehash(&mut self) {
        self.chains = Chains::default();
        self.masks.clear();
    }
}
