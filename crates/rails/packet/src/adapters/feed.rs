//! Takes a link's frames from its log.

use selvedge_wire::replay::{FrameRail, Replay};
use selvedge_wire::{Head, LinkId};

use super::Adapters;

impl Adapters {
    /// Sends what the link takes of `replay`, so that frames which go together share a packet. Says whether it took any.
    ///
    /// # Safety
    /// The link always gets the same log, and nothing else feeds from that. It must be revoked or removed before the
    /// log returns its loans early, changes rails or is dropped.
    #[inline]
    pub unsafe fn feed(&mut self, link: LinkId, replay: &mut Replay) -> bool {
        let has_unsent = replay.has_unsent();
        let took = replay.feed(&mut Feeder(self, link));
        if has_unsent {
            self.dispatch(link);
        }
        took
    }
}

/// It exists only under the contract of [`Adapters::feed`].
struct Feeder<'a>(&'a mut Adapters, LinkId);

impl FrameRail for Feeder<'_> {
    #[inline]
    fn put(&mut self, head: &Head, payload: &[u8]) -> bool {
        self.0.put(self.1, head, payload)
    }

    fn begin(&mut self, head: &Head, part: &[u8], stable: bool) -> Option<usize> {
        // SAFETY: a stable frame is a loan, which is returned only once it is taken, or the link is revoked or removed.
        unsafe { self.0.begin(self.1, head, part, stable) }
    }

    fn extend(&mut self, part: &[u8]) -> usize {
        // SAFETY: as in `begin`.
        unsafe { self.0.extend(self.1, part) }
    }
}
