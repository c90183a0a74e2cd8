//! A hash table over the oldest entries of a list. Entries with one key keep their order.
//!
//! A key's bucket is its remainder by a prime. So tags that count up never collide, whichever bits they lie in, and
//! the branches of a search stay predictable.

use crate::ids::Id;

#[derive(Clone, Copy)]
struct Bucket {
    first: u32,
    last: u32,
}

#[derive(Clone, Copy)]
struct Node {
    /// [`ABSENT`] if the entry is not in the table.
    previous: u32,
    next: u32,
    key: u64,
}

const NONE: u32 = u32::MAX;
const ABSENT: u32 = NONE - 1;
const EMPTY: Bucket = Bucket { first: NONE, last: NONE };

pub struct Chains<I> {
    /// A prime number of them, or none.
    buckets: Vec<Bucket>,
    /// `u64::MAX` divided by that number, which spares a division.
    reciprocal: u64,
    /// By the entry's index in its slab.
    nodes: Vec<Node>,
    pub len: usize,
    /// The table holds the list up to and including this entry.
    pub frontier: I,
}

impl<I: Id> Default for Chains<I> {
    fn default() -> Self {
        Self { buckets: Vec::new(), reciprocal: 0, nodes: Vec::new(), len: 0, frontier: I::NONE }
    }
}

impl<I: Id> Chains<I> {
    /// Adds the entry that follows the frontier.
    #[inline(always)]
    pub fn advance(&mut self, id: I, key: u64) {
        let index = id.index() as u32;
        if 2 * self.len >= self.buckets.len() || index as usize >= self.nodes.len() {
            self.grow(index);
        }
        self.append(index, key);
        self.len += 1;
        self.frontier = id;
    }

    #[inline(always)]
    fn append(&mut self, index: u32, key: u64) {
        let at = self.bucket_of(key);
        let bucket = &mut self.buckets[at];
        self.nodes[index as usize] = Node { previous: bucket.last, next: NONE, key };
        match self.nodes.get_mut(bucket.last as usize) {
            Some(before) => before.next = index,
            None => bucket.first = index,
        }
        bucket.last = index;
    }

    #[cold]
    fn grow(&mut self, index: u32) {
        if index as usize >= self.nodes.len() {
            self.nodes.resize((index as usize + 1).next_power_of_two(), Node { previous: ABSENT, next: NONE, key: 0 });
        }
        if 2 * self.len >= self.buckets.len() {
            let larger = vec![EMPTY; prime_from((2 * self.buckets.len()).max(64))];
            self.reciprocal = u64::MAX / larger.len() as u64;
            for bucket in std::mem::replace(&mut self.buckets, larger) {
                let mut index = bucket.first;
                while let Some(&node) = self.nodes.get(index as usize) {
                    self.append(index, node.key);
                    index = node.next;
                }
            }
        }
    }

    /// Takes an entry out, and says whether it was in. `before` is the entry before it in the list.
    #[inline(always)]
    pub fn remove(&mut self, id: I, before: I) -> bool {
        let Some(node) = self.nodes.get_mut(id.index()).filter(|node| node.previous != ABSENT) else {
            return false;
        };
        let Node { previous, next, key } = *node;
        node.previous = ABSENT;
        let at = self.bucket_of(key);
        let bucket = &mut self.buckets[at];
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => bucket.first = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => bucket.last = previous,
        }
        if self.frontier == id {
            self.frontier = before;
        }
        self.len -= 1;
        true
    }

    /// The oldest entry with this key that `wanted` accepts.
    #[inline(always)]
    pub fn find(&self, key: u64, wanted: impl Fn(I) -> bool) -> Option<I> {
        let mut index = self.buckets.get(self.bucket_of(key))?.first;
        loop {
            let node = self.nodes.get(index as usize)?;
            if node.key == key && wanted(I::from_index(index)) {
                return Some(I::from_index(index));
            }
            index = node.next;
        }
    }

    #[inline(always)]
    fn bucket_of(&self, key: u64) -> usize {
        // The quotient is right or one too low.
        let (prime, quotient) = (self.buckets.len() as u64, (u128::from(key) * u128::from(self.reciprocal)) >> 64);
        let rest = key - quotient as u64 * prime;
        rest.min(rest.wrapping_sub(prime)) as usize
    }
}

fn prime_from(least: usize) -> usize {
    (least..).find(|&number| (2..=number.isqrt()).all(|factor| number % factor != 0)).expect("primes never end")
}
