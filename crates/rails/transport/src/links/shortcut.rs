//! Sends and receives one frame on a ring, with no call on the usual way.

use selvedge_wire::{Arrival, Head, LinkId};

use crate::Links;
use crate::rail::Rail;

/// The longest payload that [`Links::put_short`] takes.
pub const SHORT_MAX: usize = crate::shm::INLINE;

/// What the sender of a short frame has left to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Owed {
    /// The peer polls the ring.
    Nothing,
    /// The peer may not be looking, so its bell must be [rung](Links::ring).
    Bell,
}

/// What a look at the hot rings has found.
pub enum Polled<T> {
    /// They are empty.
    Nothing,
    /// One frame, which is dealt with.
    Taken(T),
    /// Something that needs a whole poll.
    More,
}

impl<T> Polled<T> {
    /// What was taken, or `nothing`, unless a whole poll is needed.
    #[inline(always)]
    pub fn or(self, nothing: T) -> Option<T> {
        match self {
            Self::Nothing => Some(nothing),
            Self::Taken(taken) => Some(taken),
            Self::More => None,
        }
    }
}

impl Links {
    /// Sends a frame that fits one slot of a ring, or does nothing.
    #[inline(always)]
    pub fn put_short(&mut self, id: LinkId, head: &Head, first: &[u8], second: &[u8]) -> Option<Owed> {
        let Rail::Shm(rail) = self.rails.get_mut(id as usize)? else { return None };
        rail.put_short(head, first, second).map(|is_watched| if is_watched { Owed::Nothing } else { Owed::Bell })
    }

    /// Tells the peer of the frames in its ring.
    pub fn ring(&mut self, id: LinkId) {
        if let Some(Rail::Shm(rail)) = self.rails.get_mut(id as usize) {
            rail.ring();
        }
    }

    /// Whether somebody has asked for a whole poll.
    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.mailbox.doorbell.has_rung()
    }

    /// Lends `take` the next frame of the hot rings, which have turns, if it is whole, and with `SHORT` only if it fits
    /// its slot. The frame stays unless `take` gives a value.
    #[inline(always)]
    pub fn take_one<const SHORT: bool, T>(&mut self, take: impl FnOnce(Arrival) -> Option<T>) -> Polled<T> {
        let link = match self.rings.hot[..] {
            [(only, _)] => only,
            _ => match self.next_busy_ring() {
                Some(link) => link,
                None => return Polled::Nothing,
            },
        };
        let Some(Rail::Shm(rail)) = self.rails.get_mut(link as usize) else { return Polled::More };
        let Some(next) = rail.consumer.next_frame() else { return Polled::Nothing };
        // SAFETY: it has just been found.
        let taken = unsafe {
            rail.take_one::<SHORT, T>(
                next,
                #[inline(always)]
                |head, payload, is_answer| take(Arrival { link, head, payload, is_answer }),
            )
        };
        taken.map_or(Polled::More, Polled::Taken)
    }

    #[inline(always)]
    fn next_busy_ring(&mut self) -> Option<LinkId> {
        let (hot, mut at) = (&self.rings.hot[..], self.rings.turn);
        for _ in hot {
            at = if at + 1 < hot.len() { at + 1 } else { 0 };
            let link = hot.get(at)?.0;
            if matches!(self.rails.get(link as usize), Some(Rail::Shm(rail)) if rail.consumer.has_frame()) {
                self.rings.turn = at;
                return Some(link);
            }
        }
        None
    }
}
