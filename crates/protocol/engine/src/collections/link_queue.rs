//! A queue of links in which each stands at most once.

use std::collections::VecDeque;

use selvedge_wire::LinkId;

#[derive(Default)]
pub struct LinkQueue {
    order: VecDeque<LinkId>,
    /// By link.
    queued: Vec<bool>,
}

impl LinkQueue {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.order.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    #[inline]
    pub fn contains(&self, link: LinkId) -> bool {
        self.queued.get(link as usize) == Some(&true)
    }

    /// A link that is in the queue keeps its place.
    #[inline]
    pub fn push(&mut self, link: LinkId) {
        if self.queued.len() <= link as usize {
            self.queued.resize(link as usize + 1, false);
        }
        if !std::mem::replace(&mut self.queued[link as usize], true) {
            self.order.push_back(link);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<LinkId> {
        let link = self.order.pop_front()?;
        self.queued[link as usize] = false;
        Some(link)
    }
}
