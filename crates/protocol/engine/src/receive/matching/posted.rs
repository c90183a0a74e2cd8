//! The receives that wait for a message.

use selvedge_wire::LinkId;

use crate::collections::slab::{List, Slab};
use crate::ids::PostedId;
use crate::receive::matching::chains::Chains;
use crate::receive::matching::{Mask, Receive, SHORT};

#[derive(Default)]
pub struct PostedQueue {
    pub order: List<PostedId>,
    chains: Chains<PostedId>,
    /// The masks of the hashed receives, each with their number.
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
        let rest = List { first: receives.after(&self.order, self.chains.frontier), ..self.order };
        for (index, Receive { filter, .. }) in receives.walk(rest) {
            if filter.matches(link, tag) {
                return Some(index);
            }
            let mask = filter.mask();
            self.chains.advance(index, mask.key(filter.from, filter.tag));
            match self.masks.iter_mut().find(|(known, _)| *known == mask) {
                Some((_, count)) => *count += 1,
                None => self.masks.push((mask, 1)),
            }
        }
        None
    }

    #[inline(always)]
    pub fn remove<T>(&mut self, receives: &mut Slab<PostedId, Receive<T>>, index: PostedId) -> Receive<T> {
        if self.chains.len > 0 {
            self.unhash(receives, index);
        }
        receives.extract(&mut self.order, index)
    }

    #[inline(always)]
    fn unhash<T>(&mut self, receives: &Slab<PostedId, Receive<T>>, index: PostedId) {
        if !self.chains.remove(index, receives.before(index)) {
            return;
        }
        let at = match self.masks[..] {
            [_] => 0,
            _ => self.masks.iter().position(|(mask, _)| *mask == receives[index].filter.mask()).unwrap_or(0),
        };
        self.masks[at].1 -= 1;
        if self.masks[at].1 == 0 {
            self.masks.swap_remove(at);
        }
    }

    /// Forgets the hashes, because filters have changed.
    pub fn rehash(&mut self) {
        self.chains = Chains::default();
        self.masks.clear();
    }
}
