//! Values in one vector, named by their index, and lists threaded through them.

use std::ops::{Index, IndexMut};

use selvedge_error::{Error, Result};

/// The index of no value.
pub const NONE: u32 = u32::MAX;

struct Slot<T> {
    value: Option<T>,
    previous: u32,
    /// The next in a list, or the next free slot.
    next: u32,
}

pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    free: u32,
}

/// Some values of one slab, in order. A value is in at most one list.
#[derive(Clone, Copy)]
pub struct List {
    pub first: u32,
    pub last: u32,
    pub len: u32,
}

impl List {
    pub const EMPTY: Self = Self { first: NONE, last: NONE, len: 0 };

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }

    #[inline(always)]
    fn link<T>(&mut self, slots: &mut [Slot<T>], index: u32) {
        let previous = std::mem::replace(&mut self.last, index);
        let slot = &mut slots[index as usize];
        (slot.previous, slot.next) = (previous, NONE);
        match slots.get_mut(previous as usize) {
            Some(before) => before.next = index,
            None => self.first = index,
        }
        self.len += 1;
    }

    #[inline(always)]
    fn close_gap<T>(&mut self, slots: &mut [Slot<T>], previous: u32, next: u32) {
        match slots.get_mut(previous as usize) {
            Some(before) => before.next = next,
            None => self.first = next,
        }
        match slots.get_mut(next as usize) {
            Some(after) => after.previous = previous,
            None => self.last = previous,
        }
        self.len -= 1;
    }
}

impl Default for List {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<T> Slab<T> {
    pub const fn new() -> Self {
        Self { slots: Vec::new(), free: NONE }
    }

    /// The most values that it has held, and so the cost of looking at all.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Makes sure that the next [`insert`](Self::insert) has room.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.free == NONE && !self.grow() { Err(Error::OutOfMemory) } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let grown = self.slots.len() < NONE as usize && self.slots.try_reserve(1).is_ok();
        if grown {
            self.free = self.slots.len() as u32;
            self.slots.push(Slot { value: None, previous: NONE, next: NONE });
        }
        grown
    }

    /// Takes the slot that [`reserve`](Self::reserve) made.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> u32 {
        let index = self.free;
        let slot = &mut self.slots[index as usize];
        self.free = slot.next;
        // A free slot holds nothing, which the compiler cannot know.
        std::mem::forget(slot.value.replace(value));
        index
    }

    /// Takes out a value that is in no list.
    #[inline(always)]
    pub fn remove(&mut self, index: u32) -> T {
        let slot = &mut self.slots[index as usize];
        slot.next = std::mem::replace(&mut self.free, index);
        slot.value.take().expect("the slot is in use")
    }

    /// As [`remove`](Self::remove), but drops the value where it lies, which spares copying a large one.
    #[inline(always)]
    pub fn discard(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        assert!(slot.value.is_some(), "the slot is in use");
        (slot.value, slot.next) = (None, std::mem::replace(&mut self.free, index));
    }

    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.slots.get(index as usize)?.value.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.slots.get_mut(index as usize)?.value.as_mut()
    }

    /// Inserts a value at the end of a list.
    #[inline(always)]
    pub fn append(&mut self, list: &mut List, value: T) -> u32 {
        let (slots, index) = (&mut self.slots[..], self.free);
        let slot = &mut slots[index as usize];
        self.free = slot.next;
        std::mem::forget(slot.value.replace(value));
        list.link(slots, index);
        index
    }

    /// Takes a value out of its list and of the slab.
    #[inline(always)]
    pub fn extract(&mut self, list: &mut List, index: u32) -> T {
        let slots = &mut self.slots[..];
        let slot = &mut slots[index as usize];
        let value = slot.value.take().expect("the slot is in use");
        let (previous, next) = (slot.previous, std::mem::replace(&mut slot.next, self.free));
        self.free = index;
        list.close_gap(slots, previous, next);
        value
    }

    #[inline(always)]
    pub fn push(&mut self, list: &mut List, index: u32) {
        list.link(&mut self.slots, index);
    }

    #[inline(always)]
    pub fn unlink(&mut self, list: &mut List, index: u32) {
        let Slot { previous, next, .. } = self.slots[index as usize];
        list.close_gap(&mut self.slots, previous, next);
    }

    #[inline(always)]
    pub fn before(&self, index: u32) -> u32 {
        self.slots[index as usize].previous
    }

    /// The value of `list` that follows `index`, or its first if `index` is [`NONE`].
    #[inline(always)]
    pub fn after(&self, list: &List, index: u32) -> u32 {
        self.slots.get(index as usize).map_or(list.first, |slot| slot.next)
    }

    /// The values of `list`, in order.
    #[inline]
    pub fn walk(&self, list: List) -> impl Iterator<Item = (u32, &T)> {
        let mut next = list.first;
        std::iter::from_fn(move || {
            let slot = self.slots.get(next as usize)?;
            Some((std::mem::replace(&mut next, slot.next), slot.value.as_ref()?))
        })
    }

    /// The indices in `list`, for a caller that changes it on the way.
    pub fn indices(&self, list: List) -> Vec<u32> {
        self.walk(list).map(|(index, _)| index).collect()
    }

    /// Every value, in no useful order.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.slots).filter_map(|(index, slot)| Some((index, slot.value.as_ref()?)))
    }

    /// The indices of the values that `wanted` picks.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        self.iter().filter(|(_, value)| wanted(value)).map(|(index, _)| index).collect()
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        self.get(index).expect("the slot is in use")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.get_mut(index).expect("the slot is in use")
    }
}
