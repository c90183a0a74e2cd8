//! A set of links in which adding and removing cost a constant.

use std::ops::Deref;

use selvedge_wire::LinkId;

/// Removing a link moves the last one to its place. So a loop that may remove the current one runs backwards.
#[derive(Default)]
pub(crate) struct LinkSet {
    members: Vec<LinkId>,
    /// By link: its place among the members, if it is one.
    places: Vec<u32>,
}

impl LinkSet {
    #[inline(always)]
    fn place(&self, id: LinkId) -> Option<usize> {
        let place = *self.places.get(id as usize)? as usize;
        (self.members.get(place) == Some(&id)).then_some(place)
    }

    pub fn contains(&self, id: LinkId) -> bool {
        self.place(id).is_some()
    }

    /// Adds a link, unless it is there.
    #[inline(always)]
    pub fn push(&mut self, id: LinkId) {
        if self.place(id).is_none() {
            self.add(id);
        }
    }

    fn add(&mut self, id: LinkId) {
        if self.places.len() <= id as usize {
            self.places.resize(id as usize + 1, 0);
        }
        self.places[id as usize] = self.members.len() as u32;
        self.members.push(id);
    }

    pub fn pop(&mut self) -> Option<LinkId> {
        self.members.pop()
    }

    pub fn remove(&mut self, id: LinkId) {
        let Some(place) = self.place(id) else { return };
        self.members.swap_remove(place);
        if let Some(&moved) = self.members.get(place) {
            self.places[moved as usize] = place as u32;
        }
    }

    /// Visits the links in their order, and keeps that order among those that stay.
    pub fn retain(&mut self, mut keep: impl FnMut(LinkId) -> bool) {
        self.members.retain(|&id| keep(id));
        for (place, &id) in self.members.iter().enumerate() {
            self.places[id as usize] = place as u32;
        }
    }
}

impl Deref for LinkSet {
    type Target = [LinkId];

    #[inline]
    fn deref(&self) -> &[LinkId] {
        &self.members
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    proptest::proptest! {
            #[test]
            fn it_holds_what_a_plain_set_does(steps: Vec<(u8, u8)>) {
                let (mut set, mut model) = (LinkSet::default(), BTreeSet::new());
                for (step, id) in steps.into_iter().map(|(step, id)| (step % 6, LinkId::from(id % 12))) {
                    match step {
                        0 => _ = (set.remove(id), model.remove(&id)),
                        1 => _ = (set.retain(|other| other % 5 != id), model.retain(|other| other % 5 != id)),
                        2 => assert!(set.pop().is_none_or(|last| model.remove(&last))),
                        _ => _ = (set.push(id), model.insert(id)),
                    }
                    assert!(set.len() == model.len() && set.iter().all(|id| model.contains(id)));
    assert_eq!(set.contains(id), model.contains(&id));
                }
            }
        }
}
