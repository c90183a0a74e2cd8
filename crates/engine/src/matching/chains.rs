//! A hash table over the oldest entries of a list. Entries with one hash keep their order.

use crate::slab::NONE;

#[derive(Clone, Copy)]
struct Bucket {
    first: u32,
    last: u32,
}

#[derive(Clone, Copy, Default)]
struct Node {
    previous: u32,
    next: u32,
    hash: u32,
    present: bool,
}

const EMPTY: Bucket = Bucket { first: NONE, last: NONE };

pub struct Chains {
    /// A power of two of them, or none.
    buckets: Vec<Bucket>,
    /// By the entry's index in its slab.
    nodes: Vec<Node>,
    pub len: usize,
    /// The table holds the list up to and including this entry.
    pub frontier: u32,
}

impl Default for Chains {
    fn default() -> Self {
        Self { buckets: Vec::new(), nodes: Vec::new(), len: 0, frontier: NONE }
    }
}

impl Chains {
    /// Adds the entry that follows the frontier.
    #[inline]
    pub fn advance(&mut self, index: u32, hash: u32) {
        if 2 * self.len >= self.buckets.len() || index as usize >= self.nodes.len() {
            self.grow(index);
        }
        self.append(index, hash);
        self.len += 1;
        self.frontier = index;
    }

    #[inline(always)]
    fn append(&mut self, index: u32, hash: u32) {
        let at = self.bucket_of(hash);
        let bucket = &mut self.buckets[at];
        self.nodes[index as usize] = Node { previous: bucket.last, next: NONE, hash, present: true };
        match self.nodes.get_mut(bucket.last as usize) {
            Some(before) => before.next = index,
            None => bucket.first = index,
        }
        bucket.last = index;
    }

    #[cold]
    fn grow(&mut self, index: u32) {
        if index as usize >= self.nodes.len() {
            self.nodes.resize((index as usize + 1).next_power_of_two(), Node::default());
        }
        if 2 * self.len >= self.buckets.len() {
            let larger = vec![EMPTY; (2 * self.buckets.len()).max(64)];
            for bucket in std::mem::replace(&mut self.buckets, larger) {
                let mut index = bucket.first;
                while let Some(&node) = self.nodes.get(index as usize) {
                    self.append(index, node.hash);
                    index = node.next;
                }
            }
        }
    }

    /// Takes an entry out, and says whether it was in. `before` is the entry before it in the list.
    #[inline]
    pub fn remove(&mut self, index: u32, before: u32) -> bool {
        let Some(node) = self.nodes.get_mut(index as usize).filter(|node| node.present) else { return false };
        node.present = false;
        let Node { previous, next, hash, .. } = *node;
        let at = self.bucket_of(hash);
        let bucket = &mut self.buckets[at];
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => bucket.first = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => bucket.last = previous,
        }
        if self.frontier == index {
            self.frontier = before;
        }
        self.len -= 1;
        true
    }

    /// The oldest entry with this hash that `wanted` accepts.
    #[inline]
    pub fn find(&self, hash: u32, wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let mut index = self.buckets.get(self.bucket_of(hash))?.first;
        loop {
            let node = self.nodes.get(index as usize)?;
            if node.hash == hash && wanted(index) {
                return Some(index);
            }
            index = node.next;
        }
    }

    #[inline(always)]
    fn bucket_of(&self, hash: u32) -> usize {
        hash as usize & self.buckets.len().wrapping_sub(1)
    }
}
