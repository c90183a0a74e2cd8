//! A hash table over the oldest entries of a list. Entries with one key keep their order.
//!
//! A key's bucket is its remainder by a prime. So tags that count up never collide, whichever bits they lie in, and
//! the branches of a search stay predictable. Each bucket is a ring through a node of its own, so that neither adding nor
//! removing needs a branch.

use crate::ids::Id;

#[derive(Clone, Copy)]
struct Node {
    /// [`ABSENT`] if the entry is not in the table.
    previous: u32,
    next: u32,
}

const ABSENT: u32 = u32::MAX;

pub struct Chains<I> {
    /// One for each slot of the slab, and then one for each bucket.
    nodes: Vec<Node>,
    slots: usize,
    /// A prime, and `u64::MAX` divided by it, which spares a division.
    buckets: u64,
    reciprocal: u64,
    pub len: usize,
    /// The table holds the list up to and including this entry.
    pub frontier: I,
}

impl<I: Id> Default for Chains<I> {
    fn default() -> Self {
        Self { nodes: Vec::new(), slots: 0, buckets: 0, reciprocal: 0, len: 0, frontier: I::NONE }
    }
}

impl<I: Id> Chains<I> {
    /// Makes room for a list of `len` entries. If it has to grow, it starts again from the front of the list.
    #[inline]
    pub fn fit(&mut self, len: u32) {
        if u64::from(len) > self.buckets {
            self.reset(self.slots, prime_from(2 * len as usize + 64));
        }
    }

    #[cold]
    fn reset(&mut self, slots: usize, buckets: usize) {
        let heads = (slots..slots + buckets).map(|at| Node { previous: at as u32, next: at as u32 });
        let nodes = std::iter::repeat_n(Node { previous: ABSENT, next: ABSENT }, slots).chain(heads).collect();
        *self =
            Self { nodes, slots, buckets: buckets as u64, reciprocal: u64::MAX / buckets as u64, ..Self::default() };
    }

    /// Adds the entry that follows the frontier. False means that it has started again instead, to make room.
    #[inline(always)]
    pub fn advance(&mut self, id: I, key: u64) -> bool {
        if id.index() >= self.slots {
            self.reset((id.index() + 1).next_power_of_two(), self.buckets as usize);
            return false;
        }
        let (head, nodes) = (self.head_of(key), &mut self.nodes[..]);
        let previous = std::mem::replace(&mut nodes[head].previous, id.index() as u32);
        nodes[previous as usize].next = id.index() as u32;
        nodes[id.index()] = Node { previous, next: head as u32 };
        (self.len, self.frontier) = (self.len + 1, id);
        true
    }

    /// Takes an entry out, and says whether it was in. `before` is the entry before it in the list.
    #[inline(always)]
    pub fn remove(&mut self, id: I, before: I) -> bool {
        let nodes = &mut self.nodes[..];
        let Some(node) = nodes.get_mut(id.index()).filter(|node| id.index() < self.slots && node.previous != ABSENT)
        else {
            return false;
        };
        let (previous, next) = (std::mem::replace(&mut node.previous, ABSENT), node.next);
        nodes[previous as usize].next = next;
        nodes[next as usize].previous = previous;
        self.frontier = if self.frontier == id { before } else { self.frontier };
        self.len -= 1;
        true
    }

    /// The oldest entry that `wanted` accepts, which it does only for some with this key.
    #[inline(always)]
    pub fn find(&self, key: u64, wanted: impl Fn(I) -> bool) -> Option<I> {
        let mut at = self.head_of(key);
        loop {
            at = self.nodes.get(at)?.next as usize;
            if at >= self.slots {
                return None;
            } else if wanted(I::from_index(at as u32)) {
                return Some(I::from_index(at as u32));
            }
        }
    }

    #[inline(always)]
    fn head_of(&self, key: u64) -> usize {
        // The quotient is right or one too low.
        let quotient = (u128::from(key) * u128::from(self.reciprocal)) >> 64;
        let rest = key - quotient as u64 * self.buckets;
        self.slots.wrapping_add(rest.min(rest.wrapping_sub(self.buckets)) as usize)
    }
}

fn prime_from(least: usize) -> usize {
    (least..).find(|&number| (2..=number.isqrt()).all(|factor| number % factor != 0)).expect("primes never end")
}
