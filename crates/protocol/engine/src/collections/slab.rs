//! Values in one vector, named by typed ids, and lists threaded through them.

use std::ops::{Index, IndexMut};

use selvedge_base::error::{Error, Result};

use crate::ids::{Id, WireId};

struct Slot<I, T> {
    value: Option<T>,
    previous: I,
    /// The next in a list, or the next free slot.
    next: I,
}

pub struct Slab<I, T> {
    slots: Vec<Slot<I, T>>,
    free: I,
}

/// Some values of one slab, in order. A value is in at most one list.
#[derive(Clone, Copy)]
pub struct List<I> {
    pub first: I,
    pub last: I,
    pub len: u32,
}

impl<I: Id> List<I> {
    pub const EMPTY: Self = Self { first: I::NONE, last: I::NONE, len: 0 };

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == I::NONE
    }

    #[inline(always)]
    fn link<T>(&mut self, slots: &mut [Slot<I, T>], id: I) {
        let previous = std::mem::replace(&mut self.last, id);
        let slot = &mut slots[id.index()];
        slot.previous = previous;
        slot.next = I::NONE;
        match slots.get_mut(previous.index()) {
            Some(before) => before.next = id,
            None => self.first = id,
        }
        self.len += 1;
    }

    /// As [`close_gap`](Self::close_gap), where the first has gone.
    #[inline(always)]
    fn close_front<T>(&mut self, slots: &mut [Slot<I, T>], next: I) {
        (self.first, self.len) = (next, self.len - 1);
        if next == I::NONE {
            self.last = I::NONE;
        } else if let Some(after) = slots.get_mut(next.index()) {
            after.previous = I::NONE;
        }
    }

    #[inline(always)]
    fn close_gap<T>(&mut self, slots: &mut [Slot<I, T>], previous: I, next: I) {
        match slots.get_mut(previous.index()) {
            Some(before) => before.next = next,
            None => self.first = next,
        }
        match slots.get_mut(next.index()) {
            Some(after) => after.previous = previous,
            None => self.last = previous,
        }
        self.len -= 1;
    }
}

impl<I: Id> Default for List<I> {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<I: Id, T> Default for Slab<I, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<I: Id, T> Slab<I, T> {
    pub const fn new() -> Self {
        Self { slots: Vec::new(), free: I::NONE }
    }

    /// The most values that it has held, and so the cost of looking at all.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Makes sure that the next [`insert`](Self::insert) has room.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.free == I::NONE && !self.grow() { Err(Error::OutOfMemory) } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let grown = self.slots.len() < I::NONE.index() && self.slots.try_reserve(1).is_ok();
        if grown {
            self.free = I::from_index(self.slots.len() as u32);
            self.slots.push(Slot { value: None, previous: I::NONE, next: I::NONE });
        }
        grown
    }

    /// Takes the slot that [`reserve`](Self::reserve) made.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> I {
        let id = self.free;
        let slot = &mut self.slots[id.index()];
        self.free = slot.next;
        // A free slot holds nothing, which the compiler cannot know.
        std::mem::forget(slot.value.replace(value));
        id
    }

    /// Takes out a value that is in no list.
    #[inline(always)]
    pub fn remove(&mut self, id: I) -> T {
        let slot = &mut self.slots[id.index()];
        slot.next = std::mem::replace(&mut self.free, id);
        slot.value.take().expect("the slot is in use")
    }

    /// As [`remove`](Self::remove), but drops the value where it lies, which spares copying a large one.
    #[inline(always)]
    pub fn discard(&mut self, id: I) {
        let slot = &mut self.slots[id.index()];
        assert!(slot.value.is_some(), "the slot is in use");
        slot.value = None;
        slot.next = std::mem::replace(&mut self.free, id);
    }

    #[inline(always)]
    pub fn get(&self, id: I) -> Option<&T> {
        self.slots.get(id.index())?.value.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: I) -> Option<&mut T> {
        self.slots.get_mut(id.index())?.value.as_mut()
    }

    /// The id that a frame names, if it has a value that `belongs` to the frame's sender.
    #[inline]
    pub fn resolve(&self, named: WireId<I>, belongs: impl FnOnce(&T) -> bool) -> Option<I> {
        let id = I::from_index(named.to_bits());
        self.get(id).is_some_and(belongs).then_some(id)
    }

    /// Inserts a value at the end of a list.
    #[inline(always)]
    pub fn append(&mut self, list: &mut List<I>, value: T) -> I {
        let (slots, id) = (&mut self.slots[..], self.free);
        let slot = &mut slots[id.index()];
        self.free = slot.next;
        std::mem::forget(slot.value.replace(value));
        list.link(slots, id);
        id
    }

    /// As [`append`](Self::append), if there is room already and `make` then gives a value.
    #[inline(always)]
    pub fn try_append(&mut self, list: &mut List<I>, make: impl FnOnce() -> Option<T>) -> Option<(I, &mut T)> {
        let (slots, id) = (&mut self.slots[..], self.free);
        let slot = slots.get_mut(id.index())?;
        std::mem::forget(slot.value.replace(make()?));
        self.free = slot.next;
        list.link(slots, id);
        Some((id, slots[id.index()].value.as_mut()?))
    }

    /// Takes a value out of its list and of the slab without dropping it, if `consume` gives something for it.
    /// Returns that, and the id that was before it.
    #[inline(always)]
    pub fn forget_from<R>(
        &mut self,
        list: &mut List<I>,
        id: I,
        consume: impl FnOnce(&mut T) -> Option<R>,
    ) -> Option<(R, I)> {
        let slots = &mut self.slots[..];
        let slot = slots.get_mut(id.index())?;
        let result = consume(slot.value.as_mut()?)?;
        std::mem::forget(slot.value.take());
        let (previous, next) =
            (slot.previous, std::mem::replace(&mut slot.next, std::mem::replace(&mut self.free, id)));
        list.close_gap(slots, previous, next);
        Some((result, previous))
    }

    /// As [`forget_from`](Self::forget_from), for the first value.
    #[inline(always)]
    pub fn forget_first<R>(&mut self, list: &mut List<I>, consume: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let (slots, id) = (&mut self.slots[..], list.first);
        let slot = slots.get_mut(id.index())?;
        let result = consume(slot.value.as_mut()?)?;
        std::mem::forget(slot.value.take());
        let next = std::mem::replace(&mut slot.next, std::mem::replace(&mut self.free, id));
        list.close_front(slots, next);
        Some(result)
    }

    /// Takes a value out of its list and of the slab. Returns it, and the id that was before it.
    #[inline(always)]
    pub fn extract(&mut self, list: &mut List<I>, id: I) -> (T, I) {
        let slots = &mut self.slots[..];
        let slot = &mut slots[id.index()];
        let value = slot.value.take().expect("the slot is in use");
        let (previous, next) = (slot.previous, std::mem::replace(&mut slot.next, self.free));
        self.free = id;
        list.close_gap(slots, previous, next);
        (value, previous)
    }

    #[inline(always)]
    pub fn push(&mut self, list: &mut List<I>, id: I) {
        list.link(&mut self.slots, id);
    }

    /// Puts a value that is in no list at the front of `list`.
    pub fn push_front(&mut self, list: &mut List<I>, id: I) {
        let next = std::mem::replace(&mut list.first, id);
        (self.slots[id.index()].previous, self.slots[id.index()].next) = (I::NONE, next);
        match self.slots.get_mut(next.index()) {
            Some(after) => after.previous = id,
            None => list.last = id,
        }
        list.len += 1;
    }

    #[inline(always)]
    pub fn unlink(&mut self, list: &mut List<I>, id: I) {
        let Slot { previous, next, .. } = self.slots[id.index()];
        list.close_gap(&mut self.slots, previous, next);
    }

    #[inline(always)]
    pub fn before(&self, id: I) -> I {
        self.slots[id.index()].previous
    }

    /// The value of `list` that follows `id`, or its first if that is [`Id::NONE`].
    #[inline(always)]
    pub fn after(&self, list: &List<I>, id: I) -> I {
        self.slots.get(id.index()).map_or(list.first, |slot| slot.next)
    }

    /// The values of `list`, in order.
    #[inline]
    pub fn walk(&self, list: List<I>) -> impl Iterator<Item = (I, &T)> {
        let mut next = list.first;
        std::iter::from_fn(move || {
            let slot = self.slots.get(next.index())?;
            Some((std::mem::replace(&mut next, slot.next), slot.value.as_ref()?))
        })
    }

    /// The ids in `list`, for a caller that changes it on the way.
    pub fn ids(&self, list: List<I>) -> Vec<I> {
        self.walk(list).map(|(id, _)| id).collect()
    }

    /// Every value, in no useful order.
    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        (0..).zip(&self.slots).filter_map(|(id, slot)| Some((I::from_index(id), slot.value.as_ref()?)))
    }

    /// The ids of the values that `wanted` picks.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<I> {
        self.iter().filter(|(_, value)| wanted(value)).map(|(id, _)| id).collect()
    }
}

impl<I: Id, T> Index<I> for Slab<I, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: I) -> &T {
        self.get(id).expect("the slot is in use")
    }
}

impl<I: Id, T> IndexMut<I> for Slab<I, T> {
    #[inline(always)]
    fn index_mut(&mut self, id: I) -> &mut T {
        self.get_mut(id).expect("the slot is in use")
    }
}
